"""Which jobs have stored files, when those expire, and which folders on nodes' disks are taken."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from sublet.contracts.jobs import Job

# Files that a waiting retry may yet take over are looked at again after this long.
_POSTPONED_SECONDS = 600


def _has_saved(job: Job | None) -> bool:
    return bool(job and job.files and (job.files.snapshots or job.files.saves))


def _has_files(job: Job | None) -> bool:
    return _has_saved(job) or bool(job and job.files and job.files.holds_sent)


class FileIndex:
    def __init__(self) -> None:
        # The ids of the jobs that have files, by user, each with the key that sorts it.
        self.by_user: defaultdict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
        self._tasks_with_files: Counter[str] = Counter()
        # The unfinished arrays that are retries, by user.
        self._retries: defaultdict[str, set[str]] = defaultdict(set)
        self._expiries: list[tuple[float, str, str]] = []
        self._places: dict[str, str] = {}

    def note(self, before: Job | None, job: Job) -> None:
        old, new = before.files if before else None, job.files
        if old is None and new is None:
            return
        had, has = _has_files(before), _has_files(job)
        if has:
            self.by_user[job.user][job.id] = job.order
        elif had:
            del self.by_user[job.user][job.id]
        if job.array_id and (change := _has_saved(job) - _has_saved(before)):
            self._tasks_with_files[job.array_id] += change
            if not self._tasks_with_files[job.array_id]:
                del self._tasks_with_files[job.array_id]
        if new and has and new.kept_until and not (old and old.kept_until):
            heapq.heappush(self._expiries, (new.kept_until, job.id, job.user))
        if job.array and new and new.retry_of:
            (self._retries[job.user].discard if job.finished else self._retries[job.user].add)(job.id)
        for place in old.places if old else ():
            self._places.pop(place, None)
        self._places.update(dict.fromkeys(new.places if new else (), job.id))

    def forget(self, job: Job) -> None:
        """History has dropped the job, so nothing can retry it, and the folder that was sent with it may go."""
        self.by_user[job.user].pop(job.id, None)

    def unfinished_retries(self, user: str) -> Collection[str]:
        return self._retries.get(user, ())

    def needs_record(self, job: Job) -> bool:
        """Whether the job, or one of its tasks, has saved files, which would be lost with its record."""
        return _has_saved(job) or job.id in self._tasks_with_files

    def keeper_of(self, place: str, other_than: str) -> str | None:
        """The id of another job that keeps this folder, one inside it, or one around it."""
        return next(
            (
                job_id
                for taken, job_id in self._places.items()
                if job_id != other_than
                and (f"{place}/".startswith(f"{taken}/") or taken.startswith(f"{place}/"))
            ),
            None,
        )

    def expired(self, at: float) -> Iterator[str]:
        while self._expiries and self._expiries[0][0] <= at:
            _, job_id, user = heapq.heappop(self._expiries)
            if "_" in job_id and self._retries[user]:
                heapq.heappush(self._expiries, (at + _POSTPONED_SECONDS, job_id, user))
            elif job_id in self.by_user[user]:
                yield job_id
