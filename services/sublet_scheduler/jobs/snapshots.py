"""The changes of a job's files, as pure functions: making snapshots of nodes' saves, and what an attempt starts from."""

from typing import Any

from msgspec.structs import replace

from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.contracts.jobs import Attempt, Job
from sublet.contracts.leases import LeaseEnded
from sublet.contracts.snapshots import Generation, JobFiles, NodeSave, Period, Resume, Snapshot

# A resumed attempt that fails this soon, having saved nothing, may have failed on its snapshot.
_AT_ONCE_SECONDS = 300
# How long one node's new work waits for the others': in a job's first snapshot, and if they wrote in the last.
_FIRST_WAIT_SECONDS, _WRITERS_WAIT_SECONDS = 5, 60
_MOST_PERIODS = 200
_MOST_RETRIES = 100
_NONE = JobFiles()


def changed(job: Job, **changes: Any) -> Job:
    files = replace(job.files or _NONE, **changes)
    return replace(job, files=None if files == _NONE else files)


def key_of(job: Job) -> str:
    """The name of the job's checkpoint folder. With the time in it, another cluster's job of this id has another."""
    return (job.files and job.files.key) or f"{job.id}-{int(job.submitted_at * 1000):x}"


def manifests_of(job: Job) -> list[str]:
    files = job.files or _NONE
    stored = [manifest for it in files.snapshots for manifest in it.manifests]
    return [it for it in (sent_manifest_of(job), *stored, *(it and it.manifest for it in files.saves)) if it]


def sent_manifest_of(job: Job) -> str | None:
    """The manifest of the folder that was sent with the job, while the store keeps it for this job."""
    return job.sync.manifest if job.sync and job.files and job.files.holds_sent else None


def size_of(job: Job) -> int:
    """The bytes in the job's newest snapshot, and in the folder that the store keeps for it."""
    sent = job.sync.size_bytes if job.sync and sent_manifest_of(job) else 0
    return sent + (job.snapshot.size_bytes if job.snapshot else 0)


def resume_of(job: Job) -> Resume | None:
    files = job.files or _NONE
    usable = files.snapshots[1:] if files.use_older else files.snapshots
    if not (usable or files.wrote):
        return None
    generations = tuple(Generation(it.generation, it.manifests) for it in usable)
    return Resume(generations=generations, wrote=files.wrote, is_older=files.use_older)


def inherited(old: Job, fresh: bool) -> JobFiles | None:
    """The files with which a retry begins. A fresh one still moves aside what the old job wrote."""
    files = old.files or _NONE
    if old.array:
        earlier = ((job_id, fresh or was_fresh) for job_id, was_fresh in files.retry_of[:_MOST_RETRIES])
        return JobFiles(retry_of=((old.id, fresh), *earlier))
    were_removed = files.kept_until and not files.snapshots
    were_not_kept = old.attempts and old.attempts[-1].reason == "not_kept"
    # In these two cases the user's own folder holds whole work that no snapshot has, so it is left as it stands.
    wrote = () if (were_removed or were_not_kept) and not fresh else files.wrote
    if fresh or not files.snapshots:
        return JobFiles(wrote=wrote) if wrote else None
    return JobFiles(snapshots=files.snapshots, wrote=wrote, key=key_of(old))


def with_save(job: Job, lease_id: str, save: NodeSave, store_id: str, at: float) -> Job:
    """The job after one node's save. It has a new snapshot if every node agrees that the save is whole."""
    attempt, files = job.attempts[-1], job.files or _NONE
    position = [it.lease_id for it in attempt.leases].index(lease_id)
    saves = list(files.saves or [None] * len(attempt.leases))
    base = _base(files, attempt, save)
    before = base.manifests if base and len(base.manifests) == len(saves) else (None,) * len(saves)
    if save.manifest != (earlier.manifest if (earlier := saves[position]) else before[position]):
        # The others may have begun to write since they last said that they were settled.
        saves = [it and replace(it, settled=it.settled and it.final) for it in saves]
    saves[position] = save
    differing = [n for n, it in enumerate(saves) if it and it.manifest != before[n]]
    since = (files.waiting_since or at) if differing else None
    job = changed(job, saves=tuple(saves), waiting_since=since)
    heard = [it for it in saves if it]
    complete = len(heard) == len(saves) and all(it.complete for it in heard)
    if since is None and complete and base:
        # The results are what it resumed from. A newer snapshot is one that was damaged, or that it failed on.
        return changed(job, snapshots=(base,), use_older=False)
    if since is None or len(heard) < len(saves):
        return job
    new_work = any(heard[n].work_at and heard[n].work_at != attempt.saved_at for n in differing)
    writers = tuple(n for n in differing if (heard[n].work_at or 0) > (attempt.saved_at or 0))
    if not (complete or len(saves) == 1 or _nodes_agree(heard, differing, writers, base, at - since)):
        return job
    advances = complete or (bool(writers) if len(saves) > 1 else new_work)
    newest = max((it.generation for it in files.snapshots), default=0)
    snapshot = Snapshot(
        generation=newest + 1 if advances else base.generation if base else 0,
        manifests=tuple(it.manifest for it in heard),
        size_bytes=sum(it.size_bytes for it in heard),
        file_count=sum(it.file_count for it in heard),
        saved_at=at,
        attempt=attempt.number,
        writers=writers if advances or not base else base.writers,
        store_id=store_id,
    )
    kept: tuple[Snapshot, ...]
    if advances:
        kept = (snapshot, base) if base and base.generation else (snapshot,)
        work_at = max((it.work_at for it in heard if it.work_at), default=attempt.saved_at)
        job = replace(job, attempts=(*job.attempts[:-1], replace(attempt, saved_at=work_at)))
        job = changed(job, use_older=False, suspect=None)
    else:  # only logs have grown, so it takes the place of the one that it grew from
        kept = tuple(snapshot if it is base else it for it in files.snapshots)
        kept = kept if base else (*kept[:1], snapshot)
    job = changed(job, snapshots=kept, waiting_since=None, saves=tuple(saves) if len(saves) > 1 else ())
    return replace(job, checkpoint=None if advances else job.checkpoint)


def _base(files: JobFiles, attempt: Attempt, save: NodeSave) -> Snapshot | None:
    """The snapshot from which an attempt's present files grew."""
    if attempt.saved_at is not None:
        return files.snapshots[0] if files.snapshots else None
    return next((it for it in files.snapshots if it.generation == (save.resumed_from or 0)), None)


def _nodes_agree(
    saves: list[NodeSave],
    differing: list[int],
    writers: tuple[int, ...],
    base: Snapshot | None,
    waited: float,
) -> bool:
    if not all(it.settled or differing == [n] for n, it in enumerate(saves)):
        return False
    if not writers or len(writers) == len(saves):
        return True
    if base and base.generation and len(base.manifests) == len(saves):
        return set(base.writers) <= set(writers) or waited >= _WRITERS_WAIT_SECONDS
    return waited >= _FIRST_WAIT_SECONDS or all(it.final for it in saves)


def with_problem(job: Job, node: str, problem: str | None) -> Job:
    """The job after a node has said why its files are not being saved, or that they are."""
    prefix = f"on {node}, " if len(job.attempts[-1].leases) > 1 else ""
    if job.unsaved and not job.unsaved.startswith(prefix) and job.unsaved.startswith("on "):
        return job
    unsaved = (prefix + problem)[:MAX_TEXT_CHARACTERS] if problem else None
    return job if unsaved == job.unsaved else changed(job, unsaved=unsaved)


def after_lease(job: Job, node: str, outcome: LeaseEnded) -> Job:
    """Take note of what one lease's outcome says of the files. A lost lease may have written until it was given up."""
    period = outcome.wrote
    if outcome.reason == "lost" and not period and job.files and job.files.places:
        period = job.attempts[-1].granted_at, outcome.ended_at
    if period:
        job = changed(job, wrote=_with_period((job.files or _NONE).wrote, period))
    return with_problem(job, node, outcome.unsaved) if outcome.started_at or outcome.unsaved else job


def _with_period(periods: tuple[Period, ...], period: Period) -> tuple[Period, ...]:
    if periods and period[0] <= periods[-1][1] and periods[-1][0] <= period[1]:  # another node of the attempt
        return *periods[:-1], (min(period[0], periods[-1][0]), max(period[1], periods[-1][1]))
    return *periods[1 - _MOST_PERIODS :], period


def is_incomplete(job: Job) -> bool:
    """Whether a node has files that no snapshot holds, because the other nodes never agreed."""
    files = job.files or _NONE
    # A node that has said nothing at all runs version 0.1, which keeps no results.
    return bool(files.waiting_since and (all(files.saves) or files.unsaved))


def after_attempt(job: Job) -> Job:
    return changed(job, saves=(), waiting_since=None) if job.files else job


def after_failure(job: Job) -> tuple[Job, bool]:
    """The job after its command has failed, and whether it is to be tried once more, from its older snapshot."""
    attempt, files = job.attempts[-1], job.files or _NONE
    if files.use_older:
        return changed(job, use_older=False), False
    at_once = (attempt.ended_at or 0) - (attempt.started_at or 0) < _AT_ONCE_SECONDS and not attempt.saved_at
    if at_once and job.requeue and len(files.snapshots) > 1 and files.suspect is None:
        return changed(job, use_older=True, suspect=files.snapshots[0].generation), True
    return job, False


def when_finished(job: Job, keep_seconds: float) -> Job:
    """What stays of a finished job's files. After a success, nothing will need the older snapshot."""
    files = job.files or _NONE
    kept = files.snapshots
    if job.state == "succeeded":
        kept = tuple(it for it in kept[int(files.use_older) :][:1] if it.file_count)
    elif job.state == "rejected":
        kept = ()
        job = changed(job, holds_sent=False)
    has_any = kept or sent_manifest_of(job)
    until = files.kept_until or ((job.ended_at or 0) + keep_seconds if has_any else None)
    return changed(
        job, snapshots=kept, kept_until=until, places=(), use_older=False, saves=(), waiting_since=None
    )


def discarded(job: Job, at: float) -> Job:
    return changed(job, snapshots=(), holds_sent=False, kept_until=at)
