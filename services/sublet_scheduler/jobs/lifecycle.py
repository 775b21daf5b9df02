"""The changes of one job's state, as pure functions.

    queued <-> running -> succeeded | failed | cancelled | expired          (or rejected, at once)

A job has at most one open attempt. It stays queued until a node reports that the command runs, and an
attempt that the node refused leaves no trace. Only the job's own failures use up its retries.
"""

from typing import get_args

from msgspec.structs import replace

from sublet.contracts.base import encode
from sublet.contracts.jobs import Attempt, Job, JobState
from sublet.contracts.leases import EndReason, LeaseEnded, Outcome
from sublet_scheduler.jobs import attempt_usage, missing_folder, snapshots

# An attempt that is evicted this soon achieved little. From the third in a row, the job waits.
QUICK_EVICTION_SECONDS = 10.0
_FREE_QUICK_EVICTIONS = 2
_MAX_BACKOFF_SECONDS = 60.0
KEPT_ATTEMPTS = 100
# Older attempts keep only their first node, so that a record fits in a message.
_KEPT_PARTS_BYTES = 2**17
# A job that dies with a GPU more often than this may be what breaks them.
_EXCUSED_FAILURES = 3
# A job that leaves its host short of disk or memory this many times in a row would do so for ever.
_SHORTAGES_IN_A_ROW = 5
# A reason from a newer node is judged by its status.
_LIKE_STATUS: dict[Outcome, EndReason] = {"preempted": "drained", "expired": "time_limit"}


def finish(job: Job, state: JobState, reason: str, at: float, exit_code: int | None = None) -> Job:
    return replace(job, state=state, reason=reason, ended_at=at, exit_code=exit_code, checkpoint=None)


def reject(job: Job, reason: str) -> Job:
    return finish(job, "rejected", reason, job.submitted_at)


def internal_error(error: Exception) -> str:
    """The reason given to a job whose handling raised an error that nothing expected.

    An error of the host's is raised again, since it is no fault of the job's. A library may read files when first used.
    """
    if isinstance(error, OSError | ImportError):
        raise error
    return f"the scheduler could not handle it ({ascii(error)[:200]}); check its options, and report this as a bug"


def granted(job: Job, attempt: Attempt) -> Job:
    attempts, size = [attempt], 0
    for older in reversed(job.attempts[1 - KEPT_ATTEMPTS :]):
        size += len(encode(older.parts))
        attempts.append(older if size <= _KEPT_PARTS_BYTES else replace(older, parts=()))
    return replace(job, attempts=tuple(reversed(attempts)), reason=f"starting on {attempt.place}")


def started(job: Job, at: float) -> Job:
    attempt = job.open_attempt
    if attempt is None or attempt.started_at is not None:
        return job
    return replace(
        job,
        state="running",
        reason=job.reason if job.cancel_reason else f"on {attempt.place}",
        attempts=(*job.attempts[:-1], replace(attempt, started_at=at)),
    )


def cancel(job: Job, reason: str, at: float) -> Job:
    """Cancel a job. One with an open attempt finishes only when that attempt has ended."""
    if job.finished or job.cancel_reason:
        return job
    if job.open_attempt:
        return replace(job, cancel_reason=reason, reason=f"stopping: {reason}")
    return finish(replace(job, cancel_reason=reason), "cancelled", reason, at)


def understood(outcome: LeaseEnded) -> LeaseEnded:
    """An outcome that is safe to act on. A status or a reason from a newer node never counts as success."""
    if outcome.status in get_args(Outcome) and outcome.reason in get_args(EndReason):
        return outcome
    status = outcome.status if outcome.status in ("preempted", "expired") else "failed"
    return replace(outcome, status=status, exit_code=outcome.exit_code or None)


def _acts_like(job: Job, outcome: LeaseEnded) -> EndReason:
    """The reason that decides what becomes of the job."""
    if outcome.reason not in get_args(EndReason):
        return _LIKE_STATUS.get(outcome.status, "exited")
    deaths = sum(it.reason == "quarantined" and it.exit_code is not None for it in job.attempts)
    if outcome.reason == "quarantined" and outcome.exit_code is not None and deaths > _EXCUSED_FAILURES:
        return "exited"
    if [it.reason for it in job.attempts[-_SHORTAGES_IN_A_ROW:]] == ["host_short"] * _SHORTAGES_IN_A_ROW:
        return "over_limit"
    return outcome.reason


def ended(job: Job, outcome: LeaseEnded) -> Job:
    """The job after its open attempt's outcome."""
    if (outcome.reason, outcome.exit_code) == ("exited", 0) and snapshots.is_incomplete(job):
        detail = "exited with code 0, but one of its nodes was stopped before it had saved its last files"
        outcome = replace(outcome, status="failed", reason="not_kept", detail=detail, exit_code=None)
    job = snapshots.after_attempt(job)
    attempt, at, detail = job.attempts[-1], outcome.ended_at, outcome.detail
    attempt = replace(
        attempt,
        status="lost" if outcome.reason == "lost" else outcome.status,
        reason=outcome.reason,
        detail=detail,
        exit_code=outcome.exit_code,
        started_at=outcome.started_at or attempt.started_at,
        ended_at=at,
        owner_signal=outcome.owner_signal,
        output_chunks=outcome.output_chunks,
        usage=outcome.usage,
        stderr_tail=outcome.stderr_tail,
    )
    earlier = attempt_usage.earlier_attempts(job, outcome)
    never_ran = outcome.reason == "refused" or (outcome.reason == "cancelled" and attempt.started_at is None)
    job = replace(job, attempts=job.attempts[:-1] if never_ran else (*earlier, attempt))
    if job.cancel_reason:
        return finish(job, "cancelled", job.cancel_reason, at)
    if missing_folder.is_cause_of(outcome):  # placement fails it if no other node is left
        return replace(missing_folder.with_advice(job), state="queued", reason="")
    acts_like = _acts_like(job, outcome)
    if acts_like == "exited" and outcome.exit_code != 0:
        job, gets_older = snapshots.after_failure(job)
        if gets_older:
            return replace(job, state="queued", reason="")
    match acts_like:
        case "refused":
            return replace(job, state="queued", reason="")
        case "exited" if outcome.exit_code == 0:
            return finish(job, "succeeded", detail, at, 0)
        case "time_limit" | "lease_cap":
            return finish(job, "expired", detail, at)
        case "not_allowed" | "not_kept":
            return finish(job, "failed", detail, at, outcome.exit_code)
        case "exited" | "could_not_start" | "setup_failed" | "over_limit" | "wrong_gpu" | "keeper_died":
            if job.retries_used < job.retries:
                retries_used = job.retries_used + 1
                return replace(job, state="queued", reason="", retries_used=retries_used, quick_evictions=0)
            return finish(job, "failed", detail, at, outcome.exit_code)
    if not job.requeue:
        return finish(job, "failed", f"{detail}; it was submitted with --no-requeue", at)
    evicted = outcome.status == "preempted" and outcome.reason != "quarantined"
    quick = evicted and at - (attempt.started_at or at) < QUICK_EVICTION_SECONDS
    return replace(job, state="queued", reason="", quick_evictions=job.quick_evictions + 1 if quick else 0)


def handed_back(job: Job, node: str, lease_id: str, seconds: float) -> Job:
    """Record how long a hand-back took. Only the node that had the lease can say."""
    attempts = list(job.attempts)
    for position, attempt in enumerate(attempts):
        if any((part.node, part.lease_id) == (node, lease_id) for part in attempt.leases):
            attempts[position] = replace(attempt, handback_seconds=seconds)
    return replace(job, attempts=tuple(attempts))


def backoff_seconds(job: Job) -> float:
    over = job.quick_evictions - _FREE_QUICK_EVICTIONS
    return min(2.0 ** min(over - 1, 10), _MAX_BACKOFF_SECONDS) if over > 0 else 0.0
