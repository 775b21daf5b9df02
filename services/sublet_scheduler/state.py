"""Everything the scheduler decides. Events come in through methods, and decisions leave through `take`.

Nothing decided here may be acted on until its changes are in the journal. Lost messages need no timers:
each status from an executor is compared with the journal's view, and answered with the difference.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, wraps
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.checkpoints import Checkpoint
from sublet.contracts.gpus import NodeReport
from sublet.contracts.jobs import Attempt, Job, Part
from sublet.contracts.journal import NodeRecord
from sublet.contracts.leases import (
    Drain,
    ExecutorStatus,
    Hello,
    LeaseCommand,
    LeaseEnded,
    LeaseEvent,
    LeaseReturned,
    LeaseStarted,
    Recorded,
    Release,
    Renew,
    SetBreaker,
    SetDrains,
    Start,
)
from sublet.contracts.placement import Learned, PolicyName
from sublet.units import format_duration
from sublet_scheduler.jobs import arrays, length_forecast, lifecycle, multi_node, requirements
from sublet_scheduler.jobs.job_queue import QueueEntry
from sublet_scheduler.jobs.requirements import Needs
from sublet_scheduler.jobs.table import Change, JobTable
from sublet_scheduler.nodes import health_breaker
from sublet_scheduler.nodes.view import QUIET_SECONDS, NodeView
from sublet_scheduler.placement import choose, grants
from sublet_scheduler.placement.choose import Choice, GpuOffer
from sublet_scheduler.placement.fair_share import ShareRules, Shares
from sublet_scheduler.placement.gpu_tracker import GpuTracker
from sublet_scheduler.placement.matcher import Matcher
from sublet_scheduler.placement.reservations import Reservations

_P = ParamSpec("_P")
_T = TypeVar("_T")

# A longer gap between ticks means that the scheduler itself stalled, and could not have heard anyone.
_STALL_SECONDS = 3.0
# Among more GPUs than this, a search that found nothing is not repeated at once, nor is an explanation.
LARGE_FLEET_GPUS = 256
_SEARCH_AGAIN_SECONDS = 1.0
_VERDICTS_KEPT = 1000
# So that a whole fleet coming free does not keep requests waiting.
_PLACEMENTS_A_ROUND = 256


class SchedulerRules(NamedTuple):
    node_timeout_seconds: float
    history: int
    jobs_per_user: int
    breaker_pct: float = 100
    reserve_after_seconds: float = 10
    shared_checkpoints: str | None = None
    fair_share: ShareRules = ShareRules()
    policy: PolicyName = "survival"


class Decisions(NamedTuple):
    changes: list[Change]
    nodes: dict[str, NodeRecord | None]
    commands: list[tuple[str, LeaseCommand]]


class Inconsistent(Exception):
    """An error left the state half changed. The scheduler must start again from the journal."""


def _changes_state(method: Callable[Concatenate["State", _P], _T]) -> Callable[Concatenate["State", _P], _T]:
    """After an error in such a method, all of them refuse to run. So nothing half done is ever stored or sent."""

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
        self.table = JobTable(rules.history, rules.jobs_per_user, self._on_change)
        self.nodes: dict[str, NodeView] = {}
        self.shares = Shares(rules.fair_share)
        self.reservations = Reservations(rules.reserve_after_seconds, lambda job_id: self.jobs[job_id])
        self.matcher = Matcher(rules.policy, self.table.waiting, self.shares, learned, now.clock)
        self._gpu_tracker = GpuTracker(self.matcher)
        self._searched_at: dict[Needs, float] = {}
        # The jobs whose placement raised an error in this round, and what to tell their users.
        self._troubled: dict[str, str] = {}
        # How many nodes there are of each kind, and why none could run certain needs. A change of kind clears both.
        self._kinds: Counter[requirements.NodeKind] | None = None
        self._impossible: dict[Needs, str | None] = {}
        # Why such jobs wait, and when that was worked out.
        self.summaries: dict[Needs, tuple[str, float]] = {}
        self._rules = rules
        self.more_to_place = False
        self._serials = itertools.count(1)
        self._began = self._ticked_at = now.clock
        # Each is a check and a model.
        self.overruled: frozenset[tuple[str, str | None]] = frozenset()
        self._breaker_is_stale = False
        self._decisions = Decisions([], {}, [])

    @property
    def jobs(self) -> dict[str, Job]:
        return self.table.jobs

    def restore(
        self,
        stored: Iterable[Job],
        nodes: Mapping[str, NodeRecord | None],
        last_submission: int,
        now: Now,
    ) -> None:
        self.last_submission = last_submission
        for name, record in nodes.items():
            if record:
                node = self._node(name, now)
                node.hardware, node.drains, node.cores = record.hardware, record.drains, record.cores
                node.limits = record.limits
        self._fleet_changed()
        self.table.restore(stored, now)
        for job in self.jobs.values():
            for it in job.attempts:
                gpus = sum(len(part.gpus) for part in it.leases)
                self.shares.recall(
                    job.user, gpus, now.wall - it.granted_at, now.wall - (it.ended_at or now.wall), now.clock
                )
        self._decisions.commands.extend((name, Hello(self.epoch)) for name in self.nodes)

    @_changes_state
    def take(self, now: Now) -> Decisions:
        """Place what can be placed, and hand over all that was decided since the last call."""
        waiting = self.table.waiting
        self.reservations.begin_round(waiting.has)
        if waiting:
            self._gpu_tracker.refresh(now.clock)
        place, fits = partial(self._place, now), partial(self._fits, now)
        self.more_to_place = self.matcher.serve(place, fits, now, _PLACEMENTS_A_ROUND)
        while self._troubled:
            self.table.fail(*self._troubled.popitem(), now)
        decisions, self._decisions = (
            self._decisions._replace(changes=self.table.changes),
            Decisions([], {}, []),
        )
        self.table.changes = []
        return decisions

    # Users.

    @_changes_state
    def submit(self, sequence: int, user: str, body: bytes, traceparent: str, at: float, now: Now) -> None:
        if sequence <= self.last_submission:
            return
        self.last_submission = sequence
        blank = Job(id=str(sequence), user=user, state="queued", submitted_at=at, traceparent=traceparent)
        self.table.submit(blank, body, self.impossibility, now)

    def impossibility(self, job: Job) -> str | None:
        """Why no node that the fleet has could ever run this job."""
        needs, rules = Needs.of(job), self._rules.fair_share
        if needs not in self._impossible:
            if self._kinds is None:
                self._kinds = Counter(node.kind for node in self.nodes.values() if node.hardware)
            self._impossible[needs] = requirements.impossibility(
                needs, self._kinds, rules.caps.get(job.user, rules.cap)
            )
        return self._impossible[needs]

    @_changes_state
    def cancel(self, job_id: str, reason: str, now: Now) -> None:
        if job := self.table.find(job_id):
            self.table.cancel(job, reason, now)

    # Admins.

    @_changes_state
    def set_drains(self, name: str, drains: tuple[Drain, ...]) -> None:
        node = self.nodes[name]
        node.drains = drains
        self._gpu_tracker.changed(node)
        self._decisions.nodes[name] = node.record
        self._send(name, SetDrains(self.epoch, drains))

    @_changes_state
    def forget(self, name: str, now: Now) -> None:
        self._lose(self.nodes[name], f"{name} was removed from the fleet", now)
        self._gpu_tracker.lost_sight_of(self.nodes.pop(name))
        self._fleet_changed()
        self._decisions.nodes[name] = None
        self._breaker_is_stale = True

    # Nodes.

    @_changes_state
    def report(self, name: str, report: NodeReport, now: Now) -> None:
        node = self._node(name, now)
        hardware, failing = node.hardware, node.failing
        node.take_report(report, now.clock)
        self._breaker_is_stale |= (node.hardware, node.failing) != (hardware, failing)
        self._gpu_tracker.reported(node, now.clock)
        if node.hardware != hardware:
            self._fleet_changed()
            self._decisions.nodes[name] = node.record
        if node.status is None:
            self._send(name, Hello(self.epoch))

    @_changes_state
    def lease_event(self, name: str, event: LeaseEvent, now: Now) -> None:
        node = self._node(name, now)
        match event:
            case ExecutorStatus():
                kind = node.kind
                if node.take_status(event, now.clock):
                    self._reconcile(node, event, now)
                if node.kind != kind:
                    self._fleet_changed()
                    self._decisions.nodes[name] = node.record
            case LeaseStarted(lease_id=lease_id) if lease_id in node.open:
                self.table.put(lifecycle.started(self.jobs[node.open[lease_id]], event.at), now)
            case LeaseEnded(lease_id=lease_id):
                if lease_id in node.open:  # otherwise it is a repeat, or too late: the first outcome stands
                    self._end(node, lifecycle.understood(event), now)
                self._send(name, Recorded(self.epoch, lease_id))
            case LeaseReturned(lease_id=lease_id):
                self._returned(node, lease_id, event.handback_seconds, now)

    def job_on(self, name: str, lease_id: str) -> Job | None:
        """None once the lease's attempt is over, so that nothing more is taken from it."""
        node = self.nodes.get(name)
        return self.jobs[node.open[lease_id]] if node and lease_id in node.open else None

    @_changes_state
    def checkpointed(self, job_id: str, checkpoint: Checkpoint, now: Now) -> None:
        self.table.put(replace(self.jobs[job_id], checkpoint=checkpoint), now)

    @_changes_state
    def tick(self, now: Now) -> None:
        stalled = now.clock - self._ticked_at > _STALL_SECONDS
        for node in self.nodes.values():
            if self._ticked_at <= node.report_heard_at + QUIET_SECONDS < now.clock:
                self._gpu_tracker.lost_sight_of(node)
            if stalled:
                node.silent_since = now.clock
            elif node.open and (silence := now.clock - node.silent_since) > self._rules.node_timeout_seconds:
                self._lose(node, f"{node.name} was silent for {format_duration(silence)}", now)
        self._ticked_at = now.clock
        self.table.waiting.wake(now.clock)
        self.matcher.idle_forecast.tick(now.clock)
        for kept in (self._searched_at, self._impossible, self.summaries):
            if len(kept) > _VERDICTS_KEPT:
                kept.clear()
        if self._breaker_is_stale:
            before, self._breaker_is_stale = self.overruled, False
            self.overruled = health_breaker.tripped(self.nodes.values(), self._rules.breaker_pct)
            for node in self.nodes.values() if self.overruled != before else ():
                self._send(
                    node.name, SetBreaker(self.epoch, health_breaker.overruled_on(node, self.overruled))
                )

    def _fleet_changed(self) -> None:
        self._kinds = None
        self._impossible.clear()

    def _node(self, name: str, now: Now) -> NodeView:
        """A node that is about to change."""
        if name not in self.nodes:
            self.nodes[name] = NodeView(name, now.clock)
        self._gpu_tracker.changed(self.nodes[name])
        return self.nodes[name]

    def _lose(self, node: NodeView, detail: str, now: Now) -> None:
        for lease_id in list(node.open):
            lost = LeaseEnded(
                lease_id=lease_id,
                status="failed",
                reason="lost",
                detail=detail,
                node_clock=0,
                ended_at=now.wall,
            )
            self._end(node, lost, now)

    def _reconcile(self, node: NodeView, status: ExecutorStatus, now: Now) -> None:
        phases = {lease.lease_id: lease.phase for lease in status.leases if not lease.direct}
        self._send(node.name, SetDrains(self.epoch, node.drains))  # every status gets at least this answer
        overruled = health_breaker.overruled_on(node, self.overruled)
        # A new leader has not heard of every fault yet, so at first it closes no breaker.
        if overruled != status.overruled and (overruled or now.clock - self._began > QUIET_SECONDS):
            self._send(node.name, SetBreaker(self.epoch, overruled))
        renew = []
        for lease_id, job_id in node.open.items():
            job = self.jobs[job_id]
            if reason := multi_node.why_stop(job):
                self._send(node.name, Release(self.epoch, lease_id, reason))
            elif lease_id not in phases:
                part = next(it for it in job.attempts[-1].leases if it.lease_id == lease_id)
                self._grant(job, part, status)
            else:
                renew.append(lease_id)
                if job.layout and phases[lease_id] == "starting":
                    self._start_if_reserved(job.attempts[-1])
            if phases.get(lease_id) == "running":
                self.table.put(lifecycle.started(job, now.wall), now)
        if renew and status.renews:
            ttl = status.max_lease_ttl_seconds
            self._send(node.name, Renew(self.epoch, tuple(renew), status.start_id, status.node_clock, ttl))
        for lease_id, phase in phases.items():
            if lease_id not in node.open and phase not in ("stopping", "returning"):
                self._send(node.name, Release(self.epoch, lease_id, "its job has moved on"))

    def _start_if_reserved(self, attempt: Attempt) -> None:
        """It is worked out from the nodes' own word each time, so a new leader needs no record of it."""
        held = [
            self.nodes[it.node].lease(it.lease_id) if it.node in self.nodes else None for it in attempt.parts
        ]
        places = [it.rendezvous for it in held if it and it.rendezvous]
        # A node that has finished already shows that all were reserved.
        waiting = [
            it
            for it, lease in zip(attempt.parts, held, strict=True)
            if not (it.outcome or (lease and lease.rendezvous))
        ]
        if waiting:
            return
        first = held[0].rendezvous if held[0] and held[0].rendezvous else places[0]
        if first.address.startswith("127.") and not all(it.address.startswith("127.") for it in places):
            first = replace(first, address=attempt.node)
        for part, lease in zip(attempt.parts, held, strict=True):
            if lease and lease.phase == "starting":
                self._send(part.node, Start(self.epoch, part.lease_id, first))

    def _end(self, node: NodeView, outcome: LeaseEnded, now: Now) -> None:
        job = self.jobs[node.open[outcome.lease_id]]
        if outcome.reason == "refused" or outcome.status == "preempted":
            part = next(it for it in job.attempts[-1].leases if it.lease_id == outcome.lease_id)
            node.doubted.update(dict.fromkeys(part.gpu_uuids, outcome.node_clock))
        self.table.put(multi_node.ended(job, outcome), now)
        never_held = outcome.started_at is None and outcome.reason in ("refused", "cancelled", "lost")
        if never_held or outcome.lease_id in node.returned_early:
            node.returned_early.discard(outcome.lease_id)
            node.let_go(outcome.lease_id)

    def _returned(self, node: NodeView, lease_id: str, handback_seconds: float | None, now: Now) -> None:
        if lease_id in node.open:  # the outcome waits for the guest's output, and this does not
            node.returned_early.add(lease_id)
        else:
            node.let_go(lease_id)
        job = self.jobs.get(grants.job_of(lease_id))
        if (
            job
            and handback_seconds is not None
            and any(part.node == node.name for it in job.attempts for part in it.leases)
        ):
            self.table.put(lifecycle.handed_back(job, lease_id, handback_seconds), now)

    # Placement.

    def _place(self, now: Now, ticket: QueueEntry, _: float, offers: Iterator[GpuOffer]) -> bool:
        """Nothing is changed until the attempt has been worked out, so any error in that fails this job alone."""
        job, needs = self.jobs[ticket.job_id], ticket.needs
        try:
            if self.shares.over_cap(job.user, needs.least_gpus, now):
                return False
            if (choice := self._choose(needs, offers, now.clock)) is None:
                self.reservations.blocked(ticket, self.nodes.values(), now)
                return False
            if needs.layout and self.shares.over_cap(job.user, sum(len(it.gpus) for it in choice.picks), now):
                return False
            if job.array:
                job = arrays.task(job, arrays.next_index(job.array))
            job = lifecycle.granted(job, grants.new_attempt(job, choice, self.epoch, self._serials, now))
        except Exception as error:
            self._troubled[ticket.job_id] = lifecycle.mishap(error)
            return False
        self.table.put(job, now)
        for part, pick in zip(job.attempts[-1].leases, choice.picks, strict=True):
            if pick.node.status:
                self._grant(job, part, pick.node.status)
            for gpu in pick.gpus:
                self._gpu_tracker.taken(pick.node, gpu.index)
        return True

    def _fits(self, now: Now, needs: Needs) -> bool:
        try:
            if self.shares.over_cap(needs.user or "", needs.least_gpus, now):
                return False
            return self._choose(needs, self.matcher.free_gpus, now.clock) is not None
        except Exception:
            return True  # the search then goes on to the job that is the cause, and `_place` fails it

    def _choose(self, needs: Needs, offers: Iterable[GpuOffer], clock: float) -> Choice | None:
        if clock < self._searched_at.get(needs, -math.inf) + _SEARCH_AGAIN_SECONDS:
            return None
        bars = self.reservations.bars
        suitable = (
            it
            for it in offers
            if not (bars(needs, it.node.name, clock) or choose.obstacle(needs, *it, clock))
        )
        choice = choose.choose(needs, suitable, NodeView.free_cores)
        if choice is None and len(self.matcher.free_gpus) > LARGE_FLEET_GPUS:
            self._searched_at[needs] = clock
        return choice

    def _grant(self, job: Job, part: Part, status: ExecutorStatus) -> None:
        self._send(part.node, grants.grant(job, part, status, self.epoch, self._rules.shared_checkpoints))

    # Bookkeeping.

    def _send(self, node: str, command: LeaseCommand) -> None:
        self._decisions.commands.append((node, command))

    def _on_change(self, before: Job | None, job: Job, now: Now) -> None:
        """Keep the nodes' open leases in step with a job, and stop those that it no longer wants."""
        were, are = _open_leases(before), _open_leases(job)
        for lease_id in were.keys() - are.keys():
            del self._node(were[lease_id].node, now).open[lease_id]
            self.matcher.let_go(lease_id)
            self.shares.hold(job.user, -len(were[lease_id].gpus), now.clock)
        for lease_id, part in are.items():
            if lease_id not in were:
                node = self._node(part.node, now)
                node.open[lease_id] = job.id
                node.held.update(dict.fromkeys(part.gpu_uuids, lease_id))
                node.cores_held.update({lease_id: part.cores} if part.cores else {})
                self.shares.hold(job.user, len(part.gpus), now.clock)
                self.matcher.hold(lease_id, self.matcher.expect(QueueEntry.of(job).line), len(part.gpus))
        if job.state == "succeeded" and job.attempts and not (before and before.finished):
            last = job.attempts[-1]
            self.matcher.lengths.succeeded(
                length_forecast.kind_of(job), max((last.ended_at or 0) - (last.started_at or math.inf), 0)
            )
        if are and before and (reason := multi_node.why_stop(job)) and not multi_node.why_stop(before):
            for lease_id, part in are.items():
                self._send(part.node, Release(self.epoch, lease_id, reason))


def _open_leases(job: Job | None) -> dict[str, Part]:
    attempt = job and job.open_attempt
    return {it.lease_id: it for it in attempt.leases if it.outcome is None} if attempt else {}
