"""Attempts that have a lease on each of several nodes, as pure functions. One lasts until all its leases end.

All the leases are reserved before any starts. When one ends badly, the others are stopped. Ranks that lose a peer
usually crash, and their outcome can arrive first, so the attempt takes the outcome that blames the job least.
"""

from msgspec.structs import replace

from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.contracts.jobs import Attempt, Job, Part
from sublet.contracts.layouts import Layout, Ranks
from sublet.contracts.leases import LeaseEnded
from sublet_scheduler.jobs import attempt_usage, lifecycle


def ranks_of(layout: Layout, attempt: Attempt, part: Part) -> Ranks:
    nodes = {rank: number for number, it in enumerate(attempt.parts) for rank in it.ranks}
    return Ranks(
        own=part.ranks,
        threads=part.cores // len(part.ranks),
        gpu_ranks=attempt.gpu_ranks,
        gpus_per_rank=attempt.gpus_per_rank,
        node_rank=nodes[part.ranks[0]],
        node_of=tuple(nodes[rank] for rank in range(len(nodes))),
        mpi=layout.mpi,
        see_all_gpus=layout.see_all_gpus,
    )


def why_stop(job: Job) -> str | None:
    """Why the leases of the open attempt are no longer wanted."""
    if job.cancel_reason or not (attempt := job.open_attempt):
        return job.cancel_reason
    ended = (it for it in attempt.parts if it.outcome and (not _succeeded(it.outcome) or _leads_mpi(job, it)))
    return next((f"its part on {it.node} ended" for it in ended), None)


def ended(job: Job, outcome: LeaseEnded) -> Job:
    """The job after one lease's outcome."""
    attempt = job.attempts[-1]
    if not attempt.parts:
        return lifecycle.ended(job, outcome)
    parts = tuple(
        replace(it, outcome=outcome) if it.lease_id == outcome.lease_id else it for it in attempt.parts
    )
    outcomes = [(it, it.outcome) for it in parts if it.outcome]
    part, cause = min(outcomes, key=lambda it: (_precedence(job, *it), it[1].ended_at))
    parts = attempt_usage.with_lines_of_only(parts, part if len(outcomes) < len(parts) else None)
    job = replace(job, attempts=(*job.attempts[:-1], replace(attempt, parts=parts)))
    if len(outcomes) < len(parts):
        return job
    cause = replace(cause, usage=attempt_usage.of_parts(parts))
    starts = [at for at in (attempt.started_at, *(it.started_at for _, it in outcomes)) if at]
    if cause.reason == "refused" and starts:
        cause = replace(cause, status="preempted", reason="gang_broken")
    if len(parts) > 1 and not _succeeded(cause):
        cause = replace(cause, detail=f"on {part.node}, {cause.detail}"[:MAX_TEXT_CHARACTERS])
    times = {"started_at": min(starts, default=None), "ended_at": max(it.ended_at for _, it in outcomes)}
    return lifecycle.ended(job, replace(cause, output_chunks=outcomes[0][1].output_chunks, **times))


def _succeeded(outcome: LeaseEnded) -> bool:
    return (outcome.reason, outcome.exit_code) == ("exited", 0)


def _leads_mpi(job: Job, part: Part) -> bool:
    """Whether mpirun runs in this part. Its exit then stands for every rank."""
    return bool(job.layout and job.layout.mpi) and part.lease_id == job.attempts[-1].lease_id


def _precedence(job: Job, part: Part, outcome: LeaseEnded) -> int:
    """The rank of a part's outcome. The lowest becomes the attempt's."""
    if outcome.reason == "not_kept":
        return -1
    if _succeeded(outcome):
        return 0 if _leads_mpi(job, part) else 6
    if outcome.status == "preempted" or outcome.reason == "lost":
        return 1
    return 2 if outcome.reason == "refused" else {"expired": 3, "failed": 4, "released": 5}[outcome.status]
