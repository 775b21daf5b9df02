"""The requests that are answered from the scheduler's state alone. A user sees their own jobs, an admin all."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from sublet.contracts import scheduler_api as api
from sublet.contracts.base import Now
from sublet.contracts.destinations import masked
from sublet.contracts.gpus import Gpu
from sublet.contracts.jobs import Job
from sublet.contracts.rpc import PAGE_BYTES, Failure, fill_page
from sublet.contracts.shell import SHELL_VARIABLE
from sublet.errors import JobNotFound
from sublet.units import format_duration, plural
from sublet_scheduler.api import attempts, job_changes, job_search
from sublet_scheduler.jobs import arrays, attempt_usage, holds, snapshots
from sublet_scheduler.jobs.requirements import Needs
from sublet_scheduler.nodes import drains
from sublet_scheduler.nodes.view import QUIET_SECONDS
from sublet_scheduler.placement import choose, explain
from sublet_scheduler.placement.explain import GpuStanding
from sublet_scheduler.placement.placer import LARGE_FLEET_GPUS
from sublet_scheduler.state import State

_PAGE_GPUS = 200
_EXPLAINED_GPUS = 32
_SUMMARY_SECONDS = 3.0
# Saying why a job waits checks every node. After this many checks, a request gives only a short reason for the rest.
_MOST_NODE_CHECKS = 5000
_OTHER_USER = Failure("forbidden", "only an admin may name another user's jobs; leave out the user")


def without_secrets(job: Job) -> Job:
    if job.notify:
        job = replace(job, notify=tuple(map(masked, job.notify)))
    if not (job.env or job.lines or job.stdin):
        return job
    names = [name for name in job.env if name != SHELL_VARIABLE]
    return replace(job, env=dict.fromkeys(names, "***"), lines=None, stdin=None)


class Queries:
    """One request's view of the state."""

    def __init__(self, state: State, user: str, admin: bool, now: Now) -> None:
        self._state = state
        self._user = user
        self._admin = admin
        self._now = now
        self._summarized: set[Needs] = set()

    def find(self, job_id: str) -> Job:
        table = self._state.table
        if job_id.startswith("last_"):
            job_id = self.find("last").id + job_id.removeprefix("last")
        job = next(table.newest_first(self._user), None) if job_id == "last" else table.find(job_id)
        if job and self._may_see(job.user):
            return job
        if job_id == "last":
            raise JobNotFound("you have submitted no jobs; try: sublet run -- nvidia-smi")
        raise JobNotFound(f"there is no job {job_id[:40]!r}; see: sublet jobs")

    def _named(self, job_ids: Iterable[str]) -> Iterator[Job]:
        """Each of these jobs, once. A task that history has dropped is left out, since a range may well have some."""
        seen = set()
        for job_id in dict.fromkeys(job_ids):
            try:
                job = self.find(job_id)
            except JobNotFound:
                if (array := self._state.table.was_a_task(job_id)) and self._may_see(array.user):
                    continue
                raise
            if job.id not in seen:
                seen.add(job.id)
                yield job

    def _may_see(self, user: str) -> bool:
        return self._admin or user == self._user

    def job(self, request: api.GetJob) -> api.Jobs:
        return api.Jobs((self._shown(self.find(request.job_id)),))

    def jobs(self, request: api.ListJobs) -> api.Jobs:
        table, states = self._state.table, set(request.states)
        if request.array_id is None:
            user = None if self._admin and not request.only_mine else self._user
            wanted = table.newest_first(user, states, request.before)
        else:
            wanted = table.tasks_of(self.find(request.array_id), states, request.before)
        page, cut = fill_page(map(self._shown, islice(wanted, min(request.limit or PAGE_BYTES, PAGE_BYTES))))
        return api.Jobs(page, more=cut or next(wanted, None) is not None)

    def find_jobs(self, request: api.FindJobs) -> api.Found | Failure:
        table, wanted, after = self._state.table, request.filter, request.cursor
        if not self._may_see(wanted.user or self._user):
            return _OTHER_USER
        user = None if self._admin and not request.only_mine else self._user
        records: Iterable[tuple[api.Place, Job | None]]
        if request.job_ids is not None:
            start = after[0] + 1 if after else 0
            found = enumerate(map(table.find, request.job_ids[start:]), start)
            records = (((at, 0), it if it and user in (None, it.user) else None) for at, it in found)
        elif request.array_id is not None:
            tasks = table.tasks_of(self.find(request.array_id), wanted.states, after[1] if after else None)
            records = ((it.order, it) for it in tasks)
        else:
            records = (
                (it.order, it) for it in job_search.candidates(table, wanted, user or wanted.user, after)
            )
        return job_search.page(records, request, self._shown)

    def change(self, request: api.ChangeJobs) -> api.Changed | Failure:
        wanted = request.filter
        user = (wanted and wanted.user) or self._user
        if not self._may_see(user):
            return _OTHER_USER
        if wanted and wanted.node and (failure := self.unknown_node(wanted.node)):
            return failure
        changes = job_changes.Changes(self._state, request, self._user, self._admin, self._now)
        if wanted and not request.job_ids:
            return changes.to_all_of(user)
        return changes.to_named(self._named(request.job_ids))

    def uses(self, request: api.ListUses) -> api.Uses:
        return attempts.page(self._state.table, request, None if self._admin else self._user)

    def cancel(self, request: api.CancelJobs) -> api.Cancelled | Failure:
        found: dict[str, Job] = {}
        early: Counter[str] = Counter()
        for job in self._named(request.job_ids):
            found[job.id] = job
            if job.array_id and not job.finished and job.id not in self._state.jobs:
                array = self._state.jobs[job.array_id].array
                early[job.array_id] += 1
                if array and len(array.early) + early[job.array_id] > arrays.MOST_EARLY:
                    return job_changes.too_many_early(job.array_id)
        unfinished = tuple(job_id for job_id, job in found.items() if not job.finished)
        reason = job_changes.cancel_reason(self._user, request.reason)
        for job_id in unfinished:
            self._state.cancel(job_id, reason, self._now)
        return api.Cancelled(unfinished)

    def discard(self, request: api.DiscardFiles) -> api.Discarded | Failure:
        named, table = list(self._named(request.job_ids)), self._state.table
        if unfinished := next((it for it in named if not (it.finished or it.array)), None):
            return Failure("bad_request", f"job {unfinished.id} has not finished; cancel it first")
        every = (it for job in named for it in (job, *table.tasks_of(job)))
        found = {
            it.id: (it, snapshots.size_of(it)) for it in every if it.finished and snapshots.manifests_of(it)
        }
        arrays = {it.array_id: it.user for it, _ in found.values() if it.array_id}
        for retry in (
            table.jobs[it] for user in set(arrays.values()) for it in table.files.unfinished_retries(user)
        ):
            if needed := next((it for it in retry.resumes_from if it in arrays), None):
                return Failure(
                    "bad_request", f"job {retry.id} resumes from the files of {needed}; cancel it first"
                )
        for job, _ in found.values():
            self._state.put(snapshots.discarded(job, self._now.wall), self._now)
        return api.Discarded(len(found), sum(size for _, size in found.values()))

    def explain(self, request: api.ExplainJob) -> api.Explanation:
        job = self._shown(self.find(request.job_id))
        if job.finished or job.open_attempt or job.held:
            return api.Explanation(job.id, job.state, job.reason)
        nearest = self._verdicts(job)[:_EXPLAINED_GPUS]
        ahead = self._state.table.waiting.ahead_of(job)
        return api.Explanation(job.id, job.state, job.reason, ahead, tuple(it.public() for it in nearest))

    def gpus(self, request: api.ListGpus) -> api.Gpus:
        page: list[Gpu] = []
        for name in sorted(name for name in self._state.nodes if name > request.after_node):
            if len(page) >= _PAGE_GPUS:
                return api.Gpus(tuple(page), more=True)
            page += self._state.nodes[name].shown(self._now.clock)
        return api.Gpus(tuple(page))

    def unknown_node(self, node: str) -> Failure | None:
        if node not in self._state.nodes:
            return Failure("bad_request", f"there is no node {node[:80]!r}; see: sublet gpus")
        return None

    def drain(self, request: api.DrainGpus | api.ForgetNode) -> api.Drains | Failure:
        if failure := self.unknown_node(request.node):
            return failure
        node = self._state.nodes[request.node]
        if isinstance(request, api.ForgetNode):
            self._state.forget(node.name, self._now)
            return api.Drains(node.name, ())
        every = range(len(node.hardware))
        if unknown := set(request.gpus) - set(every):
            return Failure("bad_request", f"{node.name} has no GPU {min(unknown)}; see: sublet gpus")
        self._state.set_drains(node.name, drains.changed(node.drains, request, self._user, every))
        return api.Drains(node.name, node.drains)

    def node_services(self) -> Iterable[api.Service]:
        for name, node in sorted(self._state.nodes.items()):
            version = node.status.version if node.status else None
            for service, pid, heard_at in (
                ("sensor", node.report.sensor_pid if node.report else None, node.report_heard_at),
                ("executor", node.status.pid if node.status else None, node.status_heard_at),
            ):
                running = pid is not None and self._now.clock - heard_at <= QUIET_SECONDS
                yield api.Service(name=service, pid=pid, running=running, node=name, version=version)

    def _shown(self, job: Job) -> Job:
        job = self._state.table.current(job)
        if job.open_attempt and not job.finished:
            job = attempt_usage.so_far(job, self._state.nodes)
        return without_secrets(job if job.finished else replace(job, reason=self._reason(job)))

    def _reason(self, job: Job) -> str:
        """The reason for an unfinished job's state."""
        held = job.held and holds.text(job, job.held)
        if array := job.array:
            stalled = not array.running and (job.waiting_for or arrays.wants_a_gpu(job, array))
            singly = array.held_tasks and not held and f"{plural(len(array.held_tasks), 'task')} held"
            return "; ".join(
                it for it in (array.tally, singly, stalled and self._why_waiting(job), held) if it
            )
        if job.open_attempt:
            return (
                f"{job.reason}; if it stops, it is {held}" if held and not job.cancel_reason else job.reason
            )
        return held or self._why_waiting(job)

    def _verdicts(self, job: Job) -> list[GpuStanding]:
        needs, now = Needs.of(job), self._now.clock

        def reservation_on(node: str) -> choose.Obstacle | None:
            kept = self._state.reservations.blocks(needs, node, now)
            other = kept and self._state.jobs.get(kept.job_id)
            if not (kept and other) or Needs.of(other) == needs:
                return None
            left = kept.due_at - now
            short = f"; a job with --time under {format_duration(left)} may run first" if left >= 1 else ""
            return choose.Obstacle(
                choose.ObstacleKind.RESERVED, f"is kept for job {kept.job_id}, which is larger{short}"
            )

        return explain.verdicts(needs, self._state.nodes.values(), now, reservation_on)

    def _why_waiting(self, job: Job) -> str:
        if job.waiting_for:
            return f"it runs after {'job' if len(job.waiting_for) == 1 else 'jobs'} {', '.join(job.waiting_for[:10])}"
        if job.array_id and job.id not in self._state.jobs:
            array = self._state.jobs[job.array_id].array
            limit = f" ({array.limit} run at once)" if array and array.limit else ""
            return f"its turn in the array has not come{limit}"
        if backing_off := self._state.table.waiting.backing_off.get(job.id):
            left = format_duration(max(backing_off[0] - self._now.clock, 0.1))
            return (
                f"evicted soon after starting, {job.quick_evictions} times in a row; it tries again in {left}"
            )
        needs = Needs.of(job)
        if capped := self._state.shares.over_cap(job.user, needs.least_gpus, self._now):
            return capped
        summary, made_at = self._state.summaries.get(needs, ("", -math.inf))
        fresh_for = _SUMMARY_SECONDS if len(self._state.nodes) * 8 > LARGE_FLEET_GPUS else 0
        if needs not in self._summarized and self._now.clock - made_at >= fresh_for:
            if len(self._summarized) * len(self._state.nodes) < _MOST_NODE_CHECKS:
                summary = self._state.impossibility(job) or explain.summary(needs, self._verdicts(job))
                self._state.summaries[needs] = summary, self._now.clock
                self._summarized.add(needs)
            else:
                summary = f"waiting for a GPU; see: sublet why {job.id}"
        ahead = self._state.table.waiting.ahead_of(job)
        lowered = self._state.shares.lowered(job.user, self._now)
        queue = f" ({plural(ahead, 'job')} ahead)" if ahead else ""
        return summary + queue + (f"; {lowered}" if lowered else "")


ROUTES = [
    api.GetJob.route(Queries.job, commit=True),
    api.ListJobs.route(Queries.jobs, commit=True),
    api.FindJobs.route(Queries.find_jobs, commit=True),
    api.ChangeJobs.route(Queries.change, commit=True),
    api.CancelJobs.route(Queries.cancel, commit=True),
    api.DiscardFiles.route(Queries.discard, commit=True),
    api.ExplainJob.route(Queries.explain, commit=True),
    api.ListGpus.route(Queries.gpus, commit=True),
    api.ListUses.route(Queries.uses, commit=True),
    api.DrainGpus.route(Queries.drain, admin=True, commit=True),
    api.ForgetNode.route(Queries.drain, admin=True, commit=True),
]
