"""Every job's record, and all that follows from a change to one: the queue, arrays, dependants and history."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.job_spec import RunSpec, spec_values
from sublet.contracts.jobs import CARRIED_VARIABLES, Job, JobState, Retry
from sublet.contracts.shell import without_shell
from sublet_scheduler.jobs import admission, arrays, lifecycle, snapshots
from sublet_scheduler.jobs.file_index import FileIndex
from sublet_scheduler.jobs.history import History
from sublet_scheduler.jobs.id_index import IdIndex
from sublet_scheduler.jobs.job_queue import JobQueue, QueueEntry
from sublet_scheduler.jobs.quotas import Quotas

_REJECTED_KEPT = 1000
_REPEATS_KEPT = 100
_INDEX = r"0|[1-9][0-9]{0,8}"


class Change(NamedTuple):
    before: Job | None
    after: Job


def _is_waiting(job: Job) -> bool:
    if job.finished or job.open_attempt or job.waiting_for:
        return False
    return arrays.wants_a_gpu(job, job.array) if job.array else not job.held


def _keeps_its_entry(before: Job | None, job: Job) -> bool:
    """Whether a job was in the queue, and belongs there just as it did."""
    same = before and (before.priority, before.ttl_seconds) == (job.priority, job.ttl_seconds)
    return bool(before and same and _is_waiting(before) and _is_waiting(job))


class JobTable:
    def __init__(
        self,
        history: int,
        jobs_per_user: int,
        on_change: Callable[[Job | None, Job, Now], None],
        keep_files_seconds: float = 0,
    ) -> None:
        self.jobs: dict[str, Job] = {}
        self.waiting = JobQueue()
        self.changes: list[Change] = []
        self.files = FileIndex()
        self._on_change = on_change
        self._keep_files_seconds = keep_files_seconds
        # Jobs that history has no room for, which stay until their files are removed and their messages sent.
        self._overdue: set[str] = set()
        # The ids of each user's jobs, and under None of everybody's. Tasks are listed apart, under their array.
        self._listed: defaultdict[str | None, IdIndex] = defaultdict(IdIndex)
        self._tasks: dict[str, IdIndex] = {}
        self._keys: dict[tuple[str, str], str] = {}
        self._repeats: dict[str, str] = {}
        # The jobs that each one still waits for, and the other way round. A job's record is not written again for
        # each of these that succeeds, so its `waiting_for` may still name them. `current` leaves them out.
        self._awaited: dict[str, dict[str, None]] = {}
        self._dependants: dict[str, dict[str, None]] = {}
        self._consequences: deque[Callable[[], None]] = deque()
        self._quotas = Quotas(jobs_per_user)
        # These are kept apart, so that neither many rejected jobs nor a sweep's successes push anything else out.
        self._finished, self._successes = History(history), History(history)
        self._rejected = History(_REJECTED_KEPT)

    def restore(self, stored: Iterable[Job], now: Now) -> None:
        """Load the journal's jobs. One that cannot be queued is failed, so that it does not stop every start."""
        for job in sorted(stored, key=lambda job: (job.order[0], "_" in job.id, job.order)):
            # History may have dropped a task's array while the journal was being compacted.
            if job.array_id is None or job.array_id in self.jobs:
                self.jobs[job.id] = job
        for job in self.jobs.values():
            self._index_new(job)
        failures: dict[str, str] = {}
        for job in sorted(self.jobs.values(), key=lambda job: (job.ended_at or 0, job.order)):
            if job.id in self.jobs:
                try:
                    entry = QueueEntry.of(job) if _is_waiting(job) else None
                except Exception as error:
                    entry, failures[job.id] = None, lifecycle.internal_error(error)
                self._index_change(None, job, entry, now)
        lost = "the jobs that it was to run after are no longer on record; submit it again"
        failures |= {job_id: lost for job_id, awaited in self._awaited.items() if not awaited}
        for job_id, reason in failures.items():
            self.fail(job_id, reason, now)

    def find(self, job_id: str) -> Job | None:
        """Find a job by its id or by the id of a repeat of its key, or a task that has no record yet."""
        if job := self.jobs.get(self._repeats.get(job_id, job_id)):
            return job
        array_id, _, index = job_id.partition("_")
        job = self.jobs.get(array_id)
        if job and job.array and re.fullmatch(_INDEX, index):
            return self.task(job, int(index)) if arrays.is_unrecorded(job.array, int(index)) else None
        return None

    def was_a_task(self, job_id: str) -> Job | None:
        """The array that has this task. Unlike `find`, it also answers for a task that history has dropped."""
        array_id, _, index = job_id.partition("_")
        job = self.jobs.get(array_id)
        if job and job.array and re.fullmatch(_INDEX, index):
            return job if arrays.has_index(job.array, int(index)) else None
        return None

    def task(self, job: Job, index: int) -> Job:
        """An array's task before it is first placed. In a retry, it takes over the files of the task that it repeats."""
        task = arrays.task(job, index)
        for array_id, fresh in job.files.retry_of if job.files and not job.finished else ():
            if (old := self.jobs.get(f"{array_id}_{index}")) and (old.attempts or old.files):
                return replace(task, files=snapshots.inherited(old, fresh))
        return task

    def expire_files(self, now: Now) -> None:
        for job_id in self.files.expired(now.wall):
            self.put(snapshots.discarded(self.jobs[job_id], now.wall), now)

    def newest_first(
        self, user: str | None = None, states: Collection[JobState] = (), before: int | None = None
    ) -> Iterator[Job]:
        """A user's jobs, or everybody's if `user` is None. Tasks are left out."""
        numbers = self._listed.get(user, IdIndex()).descending(states, before)
        return (self.jobs[str(number)] for number in numbers)

    def tasks_of(
        self, job: Job, states: Collection[JobState] = (), before: int | None = None
    ) -> Iterator[Job]:
        """An array's tasks that have a record, from the highest index down."""
        indices = self._tasks.get(job.id, IdIndex()).descending(states, before)
        return (self.jobs[f"{job.id}_{index}"] for index in indices)

    def current(self, job: Job) -> Job:
        """The job, with its `waiting_for` brought up to date."""
        awaited = self._awaited.get(job.array_id or job.id) if job.waiting_for else None
        return job if awaited is None else replace(job, waiting_for=tuple(awaited))

    @property
    def kept_since(self) -> float:
        """Jobs that ended before this Unix time may have been dropped."""
        return max(self._finished.kept_since, self._successes.kept_since)

    def submit(self, blank: Job, body: bytes, impossibility: Callable[[Job], str | None], now: Now) -> None:
        """Admit a submission. Nothing changes until it has been checked, so an error there only rejects it."""
        try:
            job = self._admit(blank, body, impossibility, now)
            if not job.finished:
                QueueEntry.of(job)  # so that an error in this is met here
        except Exception as error:
            job = lifecycle.reject(blank, lifecycle.internal_error(error))
        self.put(job, now)

    def cancel(self, job: Job, reason: str, now: Now) -> None:
        if not job.finished:
            self.put(_cancelled(self.current(job), reason, now.wall), now)

    def fail(self, job_id: str, reason: str, now: Now) -> None:
        """End a waiting job that cannot be run. An array starts no more tasks, and those that run are stopped."""
        if (job := self.jobs.get(job_id)) and not job.finished:
            if job.array:
                self.put(arrays.stop(job, job.array, reason, now.wall), now)
            else:
                self.put(lifecycle.finish(job, "failed", reason, now.wall), now)

    def put(self, job: Job, now: Now) -> None:
        """Store a job and the changes that follow. They are queued, since a chain of dependants can be of any length."""
        self._store(job, now)
        while self._consequences:
            self._consequences.popleft()()

    def _admit(self, blank: Job, body: bytes, impossibility: Callable[[Job], str | None], now: Now) -> Job:
        """The record to store: a new job, or the first job of its key."""
        job = admission.admit(blank, body)
        was_admitted = False
        if isinstance(job, Retry):
            if (old := self._job_of(blank.user, job.retry)) is None:
                return lifecycle.reject(blank, f"you have no job {job.retry!r}; see: sublet jobs")
            old = replace(old, notify=self.jobs[old.array_id].notify) if old.array_id else old
            job, was_admitted = admission.retry(blank, old, self.tasks_of(old), job), old.state != "rejected"
        first = self.jobs.get(self._keys.get((job.user, job.key or ""), ""))
        if first and _identity(first) == _identity(job):
            return replace(first, repeats=(*first.repeats[1 - _REPEATS_KEPT :], job.id))
        if first:
            differs = "whose command, folder, variables, layout or tasks differ"
            return lifecycle.reject(job, f"its key is that of job {first.id}, {differs}; give another")
        # A retry cannot drop a destination, so one that is no longer allowed must not keep it from resuming.
        checked = replace(job, notify=()) if was_admitted else job
        if not job.finished and (reason := self._quotas.excess(job) or impossibility(checked)):
            return lifecycle.reject(job, reason)
        return job if job.finished or not job.after else self._with_dependencies(job, now)

    def _job_of(self, user: str, job_id: str) -> Job | None:
        job = self.find(job_id)
        return job if job and job.user == user else None

    def _with_dependencies(self, job: Job, now: Now) -> Job:
        others = {job_id: self._job_of(job.user, job_id) for job_id in job.after}
        for job_id, other in others.items():
            if other is None or other.array_id:
                what = "one task; name the whole array" if other else "no job of yours; see: sublet jobs"
                return lifecycle.reject(job, f"it is to run after {job_id!r}, which is {what}")
        found = {it.id: it for it in others.values() if it and it.state != "succeeded"}
        if failed := next((it for it in found.values() if it.finished), None):
            return _cancelled_for(job, failed, now.wall)
        return replace(job, waiting_for=tuple(found))

    def _store(self, job: Job, now: Now) -> None:
        before = self.jobs.get(job.id)
        if job.finished and job.files:
            job = snapshots.when_finished(job, self._keep_files_seconds)
        if job == before:
            return
        self.jobs[job.id] = job
        self.changes.append(Change(before, job))
        if before is None:
            self._index_new(job)
        elif before.state != job.state:
            self._move(job, before, job)
        joins = _is_waiting(job) and not _keeps_its_entry(before, job)
        self._index_change(before, job, QueueEntry.of(job) if joins else None, now)
        if (parent := self.jobs.get(job.array_id or "")) and job.unsaved != (before and before.unsaved):
            self._store(arrays.with_problem_of(parent, job), now)
        parent = self.jobs.get(job.array_id or "")
        if parent and parent.array and (before is None or before.state != job.state):
            self._store(arrays.counted(parent, parent.array, before, job, now.wall), now)
        reason = arrays.cancels_tasks(job.array)
        if reason and before and not arrays.cancels_tasks(before.array):
            for task in reversed([*self.tasks_of(job, ("queued", "running"))]):
                self._later(task.id, lambda it: _cancelled(it, reason, now.wall), now)
        if job.finished:
            self._release_dependants(job, now)
            for job_id in self._overdue.intersection((job.id, job.array_id)):
                self._drop(job_id)

    def _release_dependants(self, job: Job, now: Now) -> None:
        for other in self._awaited.pop(job.id, ()):
            self._dependants.get(other, {}).pop(job.id, None)
        for job_id in self._dependants.pop(job.id, ()):
            if job.state != "succeeded":
                self._later(job_id, lambda it: _cancelled_for(it, job, now.wall), now)
                continue
            del self._awaited[job_id][job.id]
            if not self._awaited[job_id]:
                del self._awaited[job_id]
                self._later(job_id, lambda it: replace(it, waiting_for=()), now)

    def _later(self, job_id: str, change: Callable[[Job], Job], now: Now) -> None:
        def make() -> None:
            if (job := self.jobs.get(job_id)) and not job.finished:
                self._store(change(job), now)

        self._consequences.append(make)

    def _index_new(self, job: Job) -> None:
        if job.array:
            self._tasks[job.id] = IdIndex()
        self._move(job, None, job)
        if job.key and job.state != "rejected":
            self._keys[job.user, job.key] = job.id
        if job.waiting_for and not job.finished:
            # One that has finished, or that history has dropped, succeeded. Otherwise this job would be cancelled.
            awaited = (it for it in job.waiting_for if it in self.jobs and not self.jobs[it].finished)
            self._awaited[job.id] = dict.fromkeys(awaited)
            for other in self._awaited[job.id]:
                self._dependants.setdefault(other, {})[job.id] = None

    def _move(self, job: Job, before: Job | None, after: Job | None) -> None:
        if job.array_id:
            self._tasks[job.array_id].move(job.order[1], before, after)
        else:
            for user in (None, job.user):
                self._listed[user].move(int(job.id), before, after)

    def _index_change(self, before: Job | None, job: Job, entry: QueueEntry | None, now: Now) -> None:
        """Update the queue, the quotas and history. `entry` is given for a job that joins the queue."""
        self._on_change(before, job, now)
        self.files.note(before, job)
        if job.repeats:
            for old in before.repeats if before else ():
                del self._repeats[old]
            self._repeats.update(dict.fromkeys(job.repeats, job.id))
        if before and _is_waiting(before) and not _keeps_its_entry(before, job):
            self.waiting.remove(job.id)
        if entry:
            backoff = lifecycle.backoff_seconds(job)
            self.waiting.add(entry, now.clock + backoff if backoff else None)
        if job.array_id is None:
            was_unfinished = before is not None and not before.finished
            self._quotas.count(job, int(not job.finished) - int(was_unfinished))
        if job.finished and not (before and before.finished):
            history = self._successes if job.array_id and job.state == "succeeded" else self._finished
            for job_id in (self._rejected if job.state == "rejected" else history).add(job):
                self._drop(job_id)

    def _drop(self, job_id: str) -> None:
        self._overdue.discard(job_id)
        if (job := self.jobs.get(job_id)) is None:
            return
        if self.files.needs_record(job) or job.owed_notices:
            self._overdue.add(job_id)
            return
        del self.jobs[job_id]
        self.files.forget(job)
        self._move(job, job, None)
        for index in self._tasks.pop(job_id, IdIndex()).descending():
            del self.jobs[f"{job_id}_{index}"]
        for repeat in job.repeats:
            del self._repeats[repeat]
        if job.key and self._keys.get((job.user, job.key)) == job_id:
            del self._keys[job.user, job.key]


def _identity(job: Job) -> object:
    """What a repeat must share with the first job of its key. It may come from another shell, or with other caps."""
    env = {name: value for name, value in without_shell(job.env).items() if name not in CARRIED_VARIABLES}
    run = spec_values(job, RunSpec) | {
        "env": env,
        "stdin": None,
        "sync": job.sync and job.sync.folder,  # its files change with the first job's own results
        "pin": None,
        "cpus": None,
        "memory_bytes": None,
    }
    return run, job.layout, job.lines, job.array and (job.array.indices, [*job.array.grid.items()])


def _cancelled(job: Job, reason: str, at: float) -> Job:
    if job.array:
        return arrays.stop(replace(job, cancel_reason=job.cancel_reason or reason), job.array, reason, at)
    return lifecycle.cancel(job, reason, at)


def _cancelled_for(job: Job, other: Job, at: float) -> Job:
    """The job, now that one which it waits for has finished without success."""
    what = f"was {other.state}" if other.state in ("cancelled", "rejected") else other.state
    return replace(_cancelled(job, f"it was to run after job {other.id}, which {what}", at), waiting_for=())
