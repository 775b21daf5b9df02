"""The scheduler's state. Events come in through methods, and decisions leave through `take`.

Nothing decided here may be acted on until its changes are in the journal. `State` joins three parts: the `JobTable`
has the jobs' records, the `Reconciler` answers the nodes, and the `Placer` gives GPUs to waiting jobs.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from sublet.contracts import leases
from sublet.contracts.base import Now
from sublet.contracts.gpus import NodeReport
from sublet.contracts.jobs import Job
from sublet.contracts.journal import NodeRecord
from sublet.contracts.placement import Learned, PolicyName
from sublet.units import format_duration
from sublet_scheduler.jobs import arrays, lifecycle, multi_node
from sublet_scheduler.jobs.job_queue import QueueEntry
from sublet_scheduler.jobs.table import Change, JobTable
from sublet_scheduler.nodes import health_breaker
from sublet_scheduler.nodes.reconcile import Reconciler
from sublet_scheduler.nodes.view import QUIET_SECONDS, NodeView
from sublet_scheduler.placement.fair_share import ShareRules, Shares
from sublet_scheduler.placement.matcher import Matcher
from sublet_scheduler.placement.placer import Placer
from sublet_scheduler.placement.reservations import Reservations

_P = ParamSpec("_P")
_T = TypeVar("_T")

# A longer gap between ticks means that the scheduler itself stalled, and could not have heard anyone.
_STALL_SECONDS = 3.0


class SchedulerRules(NamedTuple):
    node_timeout_seconds: float
    history: int
    jobs_per_user: int
    breaker_pct: float = 100
    reserve_after_seconds: float = 10
    shared_checkpoints: str | None = None
    fair_share: ShareRules = ShareRules()
    policy: PolicyName = "survival"
    keep_files_seconds: float = 7 * 86400
    # Under `sublet up`, jobs write to the user's own folders.
    own_folders: bool = False
    # Why a job may not notify whom it asks to.
    notify_refusal: Callable[[Job], str | None] = lambda _: None


class Decisions(NamedTuple):
    changes: list[Change]
    nodes: dict[str, NodeRecord | None]
    commands: list[tuple[str, leases.LeaseCommand]]


class Inconsistent(Exception):
    """An error left the state half changed. The scheduler must start again from the journal."""


def _changes_state(method: Callable[Concatenate["State", _P], _T]) -> Callable[Concatenate["State", _P], _T]:
    """Guard a method. After an error in one, all refuse to run, so nothing half done is ever stored or sent."""

    @wraps(method)
    def guarded(state: "State", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        if state.error:
            raise Inconsistent(f"an earlier change failed: {state.error!r}") from state.error
        try:
            return method(state, *args, **kwargs)
        except Exception as error:
            state.error = error
            raise

    return guarded


class State:
    def __init__(self, epoch: int, rules: SchedulerRules, now: Now, learned: Learned | None = None) -> None:
        self.epoch = epoch
        self.last_submission = 0
        self.error: Exception | None = None
        self.more_to_place = False
        self.table = JobTable(
            rules.history, rules.jobs_per_user, self._on_job_change, rules.keep_files_seconds
        )
        self.jobs = self.table.jobs
        self.nodes: dict[str, NodeView] = {}
        self.shares = Shares(rules.fair_share)
        self.reservations = Reservations(rules.reserve_after_seconds, self.jobs)
        self.matcher = Matcher(rules.policy, self.table.waiting, self.shares, learned, now.clock)
        self.overruled: health_breaker.Overruled = frozenset()
        self._reconciler = Reconciler(epoch, self.table, self.nodes, rules.shared_checkpoints)
        self._placer = Placer(self.table, self.nodes, self.matcher, self.reservations, self._reconciler)
        self.summaries, self.impossibility = self._placer.summaries, self._placer.impossibility
        self._send = self._reconciler.send
        self._rules = rules
        self._began = self._ticked_at = now.clock
        self._breaker_is_stale = False
        self._changed_nodes: dict[str, NodeRecord | None] = {}

    @property
    def node_records(self) -> dict[str, NodeRecord | None]:
        return {name: node.record for name, node in self.nodes.items()}

    def restore(
        self, stored: Iterable[Job], nodes: Mapping[str, NodeRecord | None], last_submission: int, now: Now
    ) -> None:
        self.last_submission = last_submission
        for name, record in nodes.items():
            if record:
                node = self._changing_node(name, now)
                node.hardware, node.drains, node.cores = record.hardware, record.drains, record.cores
                node.limits = record.limits
        self._placer.fleet_changed()
        self.table.restore(stored, now)
        for job in self.jobs.values():
            for attempt in job.attempts:
                self.shares.add_past_use(job.user, attempt, now)
        for name in self.nodes:
            self._send(name, leases.Hello(self.epoch))

    @_changes_state
    def take(self, now: Now) -> Decisions:
        """Place what can be placed, and hand over all that was decided since the last call."""
        self.more_to_place = self._placer.place_waiting_jobs(now)
        decisions = Decisions(self.table.changes, self._changed_nodes, self._reconciler.commands)
        self.table.changes, self._changed_nodes, self._reconciler.commands = [], {}, []
        return decisions

    @_changes_state
    def submit(self, sequence: int, user: str, body: bytes, traceparent: str, at: float, now: Now) -> None:
        if sequence <= self.last_submission:
            return
        self.last_submission = sequence
        blank = Job(id=str(sequence), user=user, state="queued", submitted_at=at, traceparent=traceparent)
        self.table.submit(blank, body, self._why_refuse, now)

    def _why_refuse(self, job: Job) -> str | None:
        if refusal := self._rules.notify_refusal(job):
            return refusal
        return (arrays.folder_in_common(job) if self._rules.own_folders else None) or self.impossibility(job)

    @_changes_state
    def cancel(self, job_id: str, reason: str, now: Now) -> None:
        if job := self.table.find(job_id):
            self.table.cancel(job, reason, now)

    @_changes_state
    def cancel_waiting_tasks(self, array_id: str, reason: str, now: Now) -> None:
        """Cancel the tasks of an array whose turn has not come."""
        if array := (job := self.jobs[array_id]).array:
            self.table.put(arrays.stop(job, array, reason, now.wall, let_finish=True), now)

    @_changes_state
    def set_drains(self, name: str, drains: tuple[leases.Drain, ...]) -> None:
        node = self.nodes[name]
        node.drains = drains
        self._placer.gpu_tracker.changed(node)
        self._changed_nodes[name] = node.record
        self._send(name, leases.SetDrains(self.epoch, drains))

    @_changes_state
    def forget(self, name: str, now: Now) -> None:
        self._reconciler.lose_leases(self.nodes[name], f"{name} was removed from the fleet", now)
        self._placer.gpu_tracker.lost_sight_of(self.nodes.pop(name))
        self._placer.fleet_changed()
        self._changed_nodes[name] = None
        self._breaker_is_stale = True

    @_changes_state
    def report(self, name: str, report: NodeReport, now: Now) -> None:
        node = self._changing_node(name, now)
        hardware, failing = node.hardware, node.failing
        node.take_report(report, now.clock)
        self._breaker_is_stale |= (node.hardware, node.failing) != (hardware, failing)
        self._placer.gpu_tracker.reported(node, now.clock)
        if node.hardware != hardware:
            self._placer.fleet_changed()
            self._changed_nodes[name] = node.record
        if node.status is None:
            self._send(name, leases.Hello(self.epoch))

    @_changes_state
    def lease_event(self, name: str, event: leases.LeaseEvent, now: Now) -> None:
        node = self._changing_node(name, now)
        match event:
            case leases.ExecutorStatus():
                kind, busy_saving = node.kind, node.busy_saving
                if node.take_status(event, now.clock):
                    self._reconcile(node, event, now)
                if node.busy_saving != busy_saving:
                    self._placer.fleet_changed()
                if node.kind != kind:
                    self._placer.fleet_changed()
                    self._changed_nodes[name] = node.record
            case leases.LeaseStarted() if job := self.job_on(name, event.lease_id):
                self.table.put(lifecycle.started(job, event.at), now)
            case leases.LeaseEnded():
                self._reconciler.lease_ended(node, event, now)
                self._send(name, leases.Recorded(self.epoch, event.lease_id))
            case leases.LeaseReturned():
                self._reconciler.lease_returned(node, event.lease_id, event.handback_seconds, now)

    def job_on(self, name: str, lease_id: str) -> Job | None:
        """The job of a node's lease. It is None once the lease has ended, so that nothing more is taken from it."""
        node = self.nodes.get(name)
        return self.jobs[node.open_leases[lease_id]] if node and lease_id in node.open_leases else None

    @_changes_state
    def put(self, job: Job, now: Now) -> None:
        """Store a change to a job's files, notices, hold, priority or time limit."""
        self.table.put(job, now)

    @_changes_state
    def tick(self, now: Now) -> None:
        stalled = now.clock - self._ticked_at > _STALL_SECONDS
        for node in self.nodes.values():
            if self._ticked_at <= node.report_heard_at + QUIET_SECONDS < now.clock:
                self._placer.gpu_tracker.lost_sight_of(node)
            silence = now.clock - node.silent_since
            if stalled:
                node.silent_since = now.clock
            elif node.open_leases and silence > self._rules.node_timeout_seconds:
                detail = f"{node.name} was silent for {format_duration(silence)}"
                self._reconciler.lose_leases(node, detail, now)
        self._ticked_at = now.clock
        self.table.waiting.wake(now.clock)
        self.table.expire_files(now)
        self.matcher.idle_forecast.tick(now.clock)
        if self._breaker_is_stale:
            before, self._breaker_is_stale = self.overruled, False
            self.overruled = health_breaker.tripped(self.nodes.values(), self._rules.breaker_pct)
            if self.overruled != before:
                for name, node in self.nodes.items():
                    self._send(name, leases.SetBreaker(self.epoch, node.checks_among(self.overruled)))

    def _changing_node(self, name: str, now: Now) -> NodeView:
        """Find or add a node, and have placement look at it again."""
        if name not in self.nodes:
            self.nodes[name] = NodeView(name, now.clock)
        self._placer.gpu_tracker.changed(self.nodes[name])
        return self.nodes[name]

    def _reconcile(self, node: NodeView, status: leases.ExecutorStatus, now: Now) -> None:
        self._send(node.name, leases.SetDrains(self.epoch, node.drains))  # every status gets this answer
        overruled = node.checks_among(self.overruled)
        # A new leader has not heard of every fault yet, so at first it closes no breaker.
        if overruled != status.overruled and (overruled or now.clock - self._began > QUIET_SECONDS):
            self._send(node.name, leases.SetBreaker(self.epoch, overruled))
        self._reconciler.answer_status(node, status, now)

    def _on_job_change(self, before: Job | None, job: Job, now: Now) -> None:
        """Keep the nodes' open leases in step with a job, and stop those that it no longer wants."""
        were, are = before.open_parts if before else {}, job.open_parts
        for lease_id in were.keys() - are.keys():
            del self._changing_node(were[lease_id].node, now).open_leases[lease_id]
            self.matcher.lease_closed(lease_id)
            self.shares.add_leased(job.user, -len(were[lease_id].gpus), now.clock)
        for lease_id, part in are.items():
            if lease_id not in were:
                self._changing_node(part.node, now).open_lease(part, job.id)
                self.matcher.lease_opened(lease_id, QueueEntry.of(job).queue_class, len(part.gpus))
                self.shares.add_leased(job.user, len(part.gpus), now.clock)
        if job.state == "succeeded" and job.attempts and not (before and before.finished):
            self.matcher.lengths.learn_from(job)
        if are and before and (reason := multi_node.why_stop(job)) and not multi_node.why_stop(before):
            for lease_id, part in are.items():
                self._send(part.node, leases.Release(self.epoch, lease_id, reason))
