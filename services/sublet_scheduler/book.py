"""Every job's record, and all that follows from a change to one: the queue, arrays, dependants and history."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.jobs import CARRIED_VARIABLES, Job, Retry
from sublet_scheduler import admission, arrays, jobs
from sublet_scheduler.limits import History, Quotas
from sublet_scheduler.waiting import Ticket, Waiting

_REJECTED_KEPT = 1000
_REPEATS_KEPT = 100


class Change(NamedTuple):
    before: Job | None
    after: Job


def _is_waiting(job: Job) -> bool:
    if job.finished or job.open_attempt or job.waiting_for:
        return False
    return arrays.wants_a_gpu(job.array) if job.array else True


class Book:
    def __init__(
        self, history: int, jobs_per_user: int, on_change: Callable[[Job | None, Job, Now], None]
    ) -> None:
        self.jobs: dict[str, Job] = {}
        self.waiting = Waiting()
        self.changes: list[Change] = []
        self._on_change = on_change
        # Each job that is no task, in order of id, with its tasks' ids.
        self._listed: dict[str, dict[str, None] | None] = {}
        self._keys: dict[tuple[str, str], str] = {}
        self._repeats: dict[str, str] = {}
        self._dependants: dict[str, list[str]] = {}
        self._consequences: deque[Callable[[], None]] = deque()
        self._quotas = Quotas(jobs_per_user)
        # Kept apart, so that neither a flood of rubbish nor a sweep's successes push anything else out.
        self._finished, self._successes, self._rejected = (
            History(history),
            History(history),
            History(_REJECTED_KEPT),
        )

    def restore(self, stored: Iterable[Job], now: Now) -> None:
        self.jobs = {
            job.id: job for job in sorted(stored, key=lambda job: (job.order[0], "_" in job.id, job.order))
        }
        for job in list(self.jobs.values()):
            if job.array_id and job.array_id not in self.jobs:  # history dropped its array during a snapshot
                del self.jobs[job.id]
            else:
                self._list(job)
        for job in sorted(self.jobs.values(), key=lambda job: (job.ended_at or 0, job.order)):
            if job.id in self.jobs:
                self._index(None, job, now)

    def find(self, job_id: str) -> Job | None:
        """Also by a repeat's id, and a task whose turn has not come."""
        if job := self.jobs.get(self._repeats.get(job_id, job_id)):
            return job
        array_id, _, index = job_id.partition("_")
        job = self.jobs.get(array_id)
        if (
            job
            and job.array
            and index.isascii()
            and index.isdigit()
            and len(index) < 10
            and index == str(int(index))
        ):
            return arrays.task(job, int(index)) if arrays.is_unrecorded(job.array, int(index)) else None
        return None

    def newest_first(self) -> Iterator[Job]:
        return map(self.jobs.__getitem__, reversed(self._listed))

    @property
    def kept_since(self) -> float:
        """Jobs that ended before this Unix time may have been dropped."""
        return max(self._finished.kept_since, self._successes.kept_since)

    def tasks_of(self, job: Job) -> list[Job]:
        return [self.jobs[task_id] for task_id in self._listed.get(job.id) or ()]

    def submit(self, blank: Job, body: bytes, impossibility: Callable[[Job], str | None], now: Now) -> None:
        job = admission.admit(blank, body)
        if isinstance(job, Retry):
            old = self._own(job.retry, blank.user)
            job = (
                admission.again(blank, old, self.tasks_of(old), job.failed)
                if old
                else jobs.reject(blank, f"you have no job {job.retry!r}; see: sublet jobs", now.wall)
            )
        first = self.jobs.get(self._keys.get((job.user, job.key or ""), ""))
        if first and _work(first) == _work(job):
            self.put(replace(first, repeats=(*first.repeats[1 - _REPEATS_KEPT :], job.id)), now)
            return
        if first:
            differs = "whose command, folder, variables, layout or tasks differ"
            job = jobs.reject(job, f"its key is that of job {first.id}, {differs}; give another", now.wall)
        elif not job.finished and (reason := self._quotas.excess(job) or impossibility(job)):
            job = jobs.reject(job, reason, now.wall)
        self.put(job if job.finished or not job.after else self._behind_others(job, now), now)

    def cancel(self, job: Job, reason: str, now: Now) -> None:
        if not job.finished:
            self.put(_cancelled(job, reason, now.wall), now)

    def put(self, job: Job, now: Now) -> None:
        """What follows is worked through in turn, since a chain of dependants can be of any length."""
        self._store(job, now)
        while self._consequences:
            self._consequences.popleft()()

    def _own(self, job_id: str, user: str) -> Job | None:
        job = self.find(job_id)
        return job if job and job.user == user else None

    def _behind_others(self, job: Job, now: Now) -> Job:
        others = {job_id: self._own(job_id, job.user) for job_id in job.after}
        for job_id, other in others.items():
            if other is None or other.array_id:
                what = "one task; name the whole array" if other else "no job of yours; see: sublet jobs"
                return jobs.reject(job, f"it is to run after {job_id!r}, which is {what}", now.wall)
        job = replace(job, waiting_for=tuple({it.id: None for it in others.values() if it}))
        for other in filter(None, others.values()):
            job = _after(job, other, now.wall) if other.finished else job
        return job

    def _store(self, job: Job, now: Now) -> None:
        before = self.jobs.get(job.id)
        if job == before:
            return
        self.jobs[job.id] = job
        self.changes.append(Change(before, job))
        if before is None:
            self._list(job)
        self._index(before, job, now)
        parent = self.jobs.get(job.array_id or "")
        if parent and parent.array and (before is None or before.state != job.state):
            self._store(arrays.counted(parent, parent.array, before, job, now.wall), now)
        if (
            job.array
            and (reason := job.array.stopped)
            and before
            and before.array
            and not before.array.stopped
        ):
            for task in self.tasks_of(job):
                self._later(task.id, lambda it: _cancelled(it, reason, now.wall), now)
        if job.finished:
            for job_id in self._dependants.pop(job.id, ()):
                self._later(job_id, lambda it: _after(it, job, now.wall), now)

    def _later(self, job_id: str, change: Callable[[Job], Job], now: Now) -> None:
        def make() -> None:
            if (job := self.jobs.get(job_id)) and not job.finished:
                self._store(change(job), now)

        self._consequences.append(make)

    def _list(self, job: Job) -> None:
        if job.array_id is None:
            self._listed[job.id] = {} if job.array else None
        elif (tasks := self._listed[job.array_id]) is not None:
            tasks[job.id] = None
        if job.key and job.state != "rejected":
            self._keys[job.user, job.key] = job.id
        for other in job.waiting_for:
            self._dependants.setdefault(other, []).append(job.id)

    def _index(self, before: Job | None, job: Job, now: Now) -> None:
        self._on_change(before, job, now)
        if job.repeats:
            for old in before.repeats if before else ():
                del self._repeats[old]
            self._repeats.update(dict.fromkeys(job.repeats, job.id))
        was_waiting, is_waiting = before is not None and _is_waiting(before), _is_waiting(job)
        if was_waiting and not is_waiting:
            self.waiting.remove(job.id)
        if is_waiting and not was_waiting:
            rest = jobs.backoff_seconds(job)
            self.waiting.add(Ticket.of(job), now.clock + rest if rest else None)
        if job.array_id is None:
            self._quotas.count(job, (not job.finished) - (before is not None and not before.finished))
        if job.finished and not (before and before.finished):
            history = self._successes if job.array_id and job.state == "succeeded" else self._finished
            for job_id in (self._rejected if job.state == "rejected" else history).add(job):
                self._drop(job_id)

    def _drop(self, job_id: str) -> None:
        if (job := self.jobs.pop(job_id, None)) is None:
            return
        for task_id in self._listed.pop(job_id, None) or ():
            del self.jobs[task_id]
        if tasks := self._listed.get(job.array_id or ""):
            del tasks[job_id]
        for repeat in job.repeats:
            del self._repeats[repeat]
        if job.key and self._keys.get((job.user, job.key)) == job_id:
            del self._keys[job.user, job.key]


def _work(job: Job) -> object:
    """What a repeat must share with the first job of its key. It may come from another shell."""
    env = {name: value for name, value in job.env.items() if name not in CARRIED_VARIABLES}
    return job.command, job.cwd, env, job.layout, job.lines, job.array and job.array.indices


def _cancelled(job: Job, reason: str, at: float) -> Job:
    if job.array:
        return arrays.stop(replace(job, cancel_reason=job.cancel_reason or reason), job.array, reason, at)
    return jobs.cancel(job, reason, at)


def _after(job: Job, other: Job, at: float) -> Job:
    """The job, now that one which it waits for has finished."""
    if job.finished:
        return job
    if other.state == "succeeded":
        return replace(job, waiting_for=tuple(it for it in job.waiting_for if it != other.id))
    reason = f"it was to run after job {other.id}, which {'was ' * (other.state in ('cancelled', 'rejected'))}{other.state}"
    return replace(_cancelled(job, reason, at), waiting_for=())
