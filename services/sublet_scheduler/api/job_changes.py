"""Carries out a request to cancel, hold, release or update jobs.

Jobs are picked and changed in one step, so a job that has started since the user last looked is not taken for queued.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import starmap

from msgspec.structs import replace

from sublet.contracts import scheduler_api as api
from sublet.contracts.base import Now
from sublet.contracts.jobs import Array, Held, Job, JobState
from sublet.contracts.rpc import Failure
from sublet_scheduler.api import job_search
from sublet_scheduler.jobs import arrays, holds
from sublet_scheduler.state import State

_UNFINISHED: tuple[JobState, ...] = ("queued", "running")
_CHANGES_A_REQUEST = 500
_MOST_REFUSALS = 20


def cancel_reason(user: str, reason: str) -> str:
    return f"cancelled by {user}" + (f": {reason}" if reason else "")


def too_many_early(array_id: str) -> Failure:
    return Failure(
        "bad_request",
        f"{arrays.MOST_EARLY:,} tasks at most can be cancelled before their turn; cancel all of job {array_id}, "
        f"or all its waiting tasks with --state queued, and submit the rest with --array",
    )


class Changes:
    """One request's changes. The caller has checked that the user may change the jobs that are given."""

    def __init__(self, state: State, request: api.ChangeJobs, user: str, admin: bool, now: Now) -> None:
        self._state = state
        self._request = request
        self._filter = request.filter or api.JobFilter()
        self._user = user
        self._admin = admin
        self._now = now
        self._hold = Held(user, request.reason)
        self._changed: list[str] = []
        self._waiting_tasks: dict[str, int] = {}
        self._refusals: list[str] = []
        self._records = 0
        self._stored = 0

    def to_named(self, jobs: Iterable[Job]) -> api.Changed | Failure:
        recorded: list[str] = []
        unrecorded: defaultdict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            if job.finished:
                if self._request.action == "update":
                    self._refusals.append(
                        f"job {job.id} has finished; to run it again: sublet retry {job.id}"
                    )
            elif job.array_id and job.id not in self._state.jobs:
                if self._picks(job) and (job.held or self._request.action != "release"):
                    unrecorded[job.array_id].append(job)
            else:
                recorded.append(job.id)
        if failure := next(filter(None, starmap(self._excess, unrecorded.items())), None):
            return failure
        for array_id, tasks in unrecorded.items():
            self._change_unrecorded(array_id, tasks)
        for job_id in recorded:
            self._consider(job_id)
        return self._reply(None)

    def to_all_of(self, user: str) -> api.Changed:
        """Change a page of a user's jobs, newest first. So later pages never reach a job that was submitted since."""
        before = self._request.cursor
        while self._records < job_search.RECORDS_A_REQUEST and self._stored < _CHANGES_A_REQUEST:
            if (job := next(self._state.table.newest_first(user, _UNFINISHED, before), None)) is None:
                return self._reply(None)
            before = job.order[0]
            self._consider(job.id)
        return self._reply(before)

    def _reply(self, cursor: int | None) -> api.Changed:
        refusals = tuple(dict.fromkeys(self._refusals))[:_MOST_REFUSALS]
        return api.Changed(tuple(self._changed), self._waiting_tasks, refusals, cursor)

    def _picks(self, job: Job) -> bool:
        # A job that is being started is still shown as queued, though its command may run already.
        if (
            job.open_attempt
            and job.state == "queued"
            and self._filter.states
            and "running" not in self._filter.states
        ):
            return False
        return job_search.passes(self._filter, job)

    def _consider(self, job_id: str) -> None:
        self._records += 1
        job = self._state.jobs.get(job_id)
        if job is None or job.finished or not job_search.submitted_as(self._filter, job):
            return
        if job.array:
            self._change_array(job, job.array)
        elif self._picks(job) and self._change(job):
            self._changed.append(job.id)

    def _change_array(self, job: Job, array: Array) -> None:
        """Change a whole array, or else those of its tasks that the filter's states and node pick."""
        action, states = self._request.action, set(self._filter.states or _UNFINISHED)
        picks_waiting = self._filter.node is None and "queued" in states
        whole = picks_waiting and "running" in states
        tasks = [*self._state.table.tasks_of(job, _UNFINISHED)]
        self._records += len(tasks)
        if whole and action == "cancel":
            self._stored += len(tasks)
            self._change(job)
            self._changed.append(job.id)
            return
        waiting = 0 if array.stopped else array.unrecorded
        changed = picks_waiting and (waiting or (whole and action != "update")) and self._change(job)
        if action == "update":  # it is no surprise that some tasks of an array run
            tasks = [it for it in tasks if not it.open_attempt] or ([] if waiting else tasks[:1])
        changed_tasks = [it.id for it in tasks if self._picks(it) and self._change(it)]
        if whole and (changed or changed_tasks):
            self._changed.append(job.id)
        else:
            self._changed += changed_tasks
            self._waiting_tasks |= {job.id: waiting} if changed else {}

    def _change(self, job: Job) -> bool:
        """Change one record. That of an array stands for the tasks whose turn has not come."""
        request, after = self._request, job
        match request.action:
            case "cancel":
                reason = cancel_reason(self._user, request.reason)
                states = self._filter.states
                if job.array and states and "running" not in states:
                    self._state.cancel_waiting_tasks(job.id, reason, self._now)
                else:
                    self._state.cancel(job.id, reason, self._now)
                self._stored += 1
                return True
            case "hold":
                after = holds.held(job, self._hold)
            case "release":
                if not self._may_release(job, job.held):
                    return False
                self._may_release(job, job.array.tasks_held if job.array else None)
                after = holds.released(job, self._admin)
            case "update":
                after = self._updated(job)
                if problem := self._why_not_update(job, after):
                    self._refusals.append(problem)
                    return False
        self._stored += 1
        self._state.put(after, self._now)
        return after != job or request.action != "release"

    def _may_release(self, job: Job, held: Held | None) -> bool:
        """Notes the refusal, if there is one."""
        if held and not holds.may_release(job, held, self._admin):
            what = "job" if held is job.held else "a task of job"
            self._refusals.append(f"{what} {job.id} was held by {held.by}; ask an admin to release it")
            return False
        return True

    def _updated(self, job: Job) -> Job:
        priority, seconds = self._request.priority, self._request.ttl_seconds
        return replace(
            job,
            priority=job.priority if priority is None else priority,
            ttl_seconds=job.ttl_seconds if seconds is None else seconds or None,
        )

    def _why_not_update(self, job: Job, after: Job) -> str | None:
        if job.open_attempt:
            return f"job {job.id} has started, and only a waiting job can be updated"
        if after.ttl_seconds != job.ttl_seconds and (reason := self._state.impossibility(after)):
            # A job that no node could run anyway loses nothing.
            return None if self._state.impossibility(job) else f"job {job.id} could then never run: {reason}"
        return None

    def _excess(self, array_id: str, tasks: list[Job]) -> Failure | None:
        """The refusal, if an array's record would have to list too many tasks."""
        action, job = self._request.action, self._state.jobs[array_id]
        assert job.array
        array, room = job.array, arrays.MOST_EARLY - len(tasks)
        if action == "update":
            advice = f"update the whole array: sublet update {array_id}"
            return Failure("bad_request", f"a task cannot be updated before its turn; {advice}")
        if action == "cancel":
            return too_many_early(array_id) if len(array.early) > room else None
        # A released task of a held array runs ahead of its turn. A held one may be passed over.
        if action == "release":
            fits = not job.held or len(array.early) + len(array.released_tasks) <= room
        else:
            listed = (*array.held_tasks, *array.passed_over)
            fits = len(listed) <= room or len({*listed, *(it.order[1] for it in tasks)}) <= arrays.MOST_EARLY
        if not fits:
            return Failure(
                "bad_request",
                f"{arrays.MOST_EARLY:,} tasks at most can be held or released before their turn; "
                f"{action} all of job {array_id}",
            )
        return None

    def _change_unrecorded(self, array_id: str, tasks: list[Job]) -> None:
        if self._request.action == "cancel":
            tasks = [it for it in tasks if self._change(it)]
        elif self._request.action == "hold":
            self._state.put(holds.with_tasks_held(self._state.jobs[array_id], tasks, self._hold), self._now)
        else:
            tasks = [it for it in tasks if self._may_release(it, it.held)]
            self._state.put(holds.with_tasks_released(self._state.jobs[array_id], tasks), self._now)
        self._changed += [it.id for it in tasks]
