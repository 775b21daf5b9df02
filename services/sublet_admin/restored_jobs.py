"""How jobs' records change when they are restored into a new cluster. These are pure functions."""

import sys
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from sublet.config.schema import Storage
from sublet.contracts.base import Now
from sublet.contracts.jobs import Job
from sublet.contracts.leases import LeaseEnded
from sublet_scheduler.jobs import arrays, multi_node, snapshots
from sublet_scheduler.jobs.table import JobTable

_LOST = "it was running when the backup was made"
_GONE = "its saved files are gone, since it was restored from a backup without them (--no-files)"


def with_attempts_ended(jobs: Sequence[Job], made_at: float, now: Now) -> list[Job]:
    """End each open attempt as lost at the backup's time, with all that follows for arrays and dependants."""
    table = JobTable(sys.maxsize, sys.maxsize, lambda *_: None, Storage().keep)
    table.restore(jobs, now)
    for job in [it for it in table.jobs.values() if it.open_attempt]:
        attempt = job.attempts[-1]
        at = max(made_at, attempt.granted_at, attempt.started_at or 0, attempt.saved_at or 0)
        # It went on running in the old cluster, so it may have written to the user's own folders until now.
        wrote = (attempt.granted_at, max(at, now.wall)) if job.files and job.files.places else None
        for lease_id, part in job.open_parts.items():
            outcome = LeaseEnded(
                lease_id=lease_id,
                status="failed",
                reason="lost",
                detail=_LOST,
                node_clock=0,
                ended_at=at,
                wrote=wrote,
            )
            noted = snapshots.after_lease(table.jobs[job.id], part.node, outcome)
            table.put(multi_node.ended(noted, outcome), now)
    return list(({it.id: it for it in jobs} | table.jobs).values())


def in_store(job: Job, store_id: str, age_seconds: float) -> Job:
    """The job with its files in the new store. The time spent in the backup does not count towards their expiry."""
    if not (job.files and (job.files.snapshots or job.files.holds_sent)):
        return job
    return snapshots.changed(
        job,
        snapshots=tuple(replace(it, store_id=store_id) for it in job.files.snapshots),
        kept_until=job.files.kept_until and job.files.kept_until + age_seconds,
    )


def without_files(jobs: Iterable[Job], at: float) -> list[Job]:
    """Each job that had a snapshot says that it is gone, and so does its array."""
    by_id = {it.id: snapshots.changed(it, holds_sent=False) if it.sync else it for it in jobs}
    # An array shows its first task's problem. That of an unfinished task clears when the task saves again.
    for old in sorted((it for it in by_id.values() if it.snapshot), key=lambda it: it.finished):
        job = by_id[old.id] = snapshots.changed(
            old,
            snapshots=(),
            unsaved=_GONE,
            kept_until=at if old.finished else None,
            suspect=None,
            use_older=False,
        )
        if array := by_id.get(job.array_id or ""):
            by_id[array.id] = arrays.with_problem_of(array, job)
    return list(by_id.values())
