"""Everything the scheduler decides. Events come in through methods, and decisions leave through `take`.

Nothing decided here may be acted on until its changes are in the journal. Lost messages need no timers:
each status from an executor is compared with the journal's view, and answered with the difference.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sublet.contracts.base import Now
from sublet.contracts.gpus import NodeReport
from sublet.contracts.jobs import Attempt, Job
from sublet.contracts.journal import NodeRecord
from sublet.contracts.leases import (
    Drain,
    ExecutorStatus,
    Grant,
    Hello,
    Launch,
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
)
from sublet.units import format_duration
from sublet_scheduler import breaker, jobs, placement
from sublet_scheduler.fleet import QUIET_SECONDS, NodeView
from sublet_scheduler.limits import History, Quotas
from sublet_scheduler.placement import Needs, Offer
from sublet_scheduler.waiting import Waiting

# A longer gap between ticks means that the scheduler itself stalled, and could not have heard anyone.
_STALL_SECONDS = 3.0
_REJECTED_KEPT = 1000


class Rules(NamedTuple):
    node_timeout_seconds: float
    history: int
    jobs_per_user: int
    breaker_pct: float = 100


class Change(NamedTuple):
    before: Job | None
    after: Job


class Decisions(NamedTuple):
    changes: list[Change]
    nodes: dict[str, NodeRecord | None]
    commands: list[tuple[str, LeaseCommand]]


class State:
    def __init__(self, epoch: int, rules: Rules, now: Now) -> None:
        self.epoch = epoch
        self.last_submission = 0
        # In order of id.
        self.jobs: dict[str, Job] = {}
        self.nodes: dict[str, NodeView] = {}
        self.waiting = Waiting()
        self._rules = rules
        self._quotas = Quotas(rules.jobs_per_user)
        self._finished = History(rules.history)
        # Kept apart, so that a flood of rubbish cannot push anybody's real jobs out of the history.
        self._rejected = History(_REJECTED_KEPT)
        self._grants = 0
        self._began = self._ticked_at = now.clock
        # Each is a check and a model.
        self.overruled: frozenset[tuple[str, str | None]] = frozenset()
        self._breaker_is_stale = False
        self._decisions = Decisions([], {}, [])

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
                node.hardware, node.drains = record.hardware, record.drains
        self.jobs = {job.id: job for job in sorted(stored, key=lambda job: int(job.id))}
        for job in sorted(self.jobs.values(), key=lambda job: job.ended_at or 0):
            self._index(None, job, now)
        self._decisions.commands.extend((name, Hello(self.epoch)) for name in self.nodes)

    def take(self, now: Now) -> Decisions:
        """Place what can be placed, and hand over all that was decided since the last call."""
        if self.waiting and (free := placement.offers(self.nodes.values(), now.clock)):
            self.waiting.serve(lambda job_id, needs: self._place(self.jobs[str(job_id)], needs, free, now))
        decisions, self._decisions = self._decisions, Decisions([], {}, [])
        return decisions

    # Users.

    def submit(self, sequence: int, user: str, body: bytes, traceparent: str, at: float, now: Now) -> None:
        if sequence <= self.last_submission:
            return
        self.last_submission = sequence
        job = jobs.admit(str(sequence), user, body, traceparent, at)
        reason = self._quotas.excess(job) or placement.impossibility(Needs.of(job), self.nodes.values())
        if reason and not job.finished:
            job = jobs.reject(job, reason, now.wall)
        self._put(job, now)

    def cancel(self, job_id: str, reason: str, now: Now) -> None:
        job = jobs.cancel(self.jobs[job_id], reason, now.wall)
        self._put(job, now)
        if attempt := job.open_attempt:
            self._send(attempt.node, Release(self.epoch, attempt.lease_id, job.cancel_reason or reason))

    # Admins.

    def set_drains(self, name: str, drains: tuple[Drain, ...]) -> None:
        node = self.nodes[name]
        node.drains = drains
        self._decisions.nodes[name] = node.record
        self._send(name, SetDrains(self.epoch, drains))

    def forget(self, name: str, now: Now) -> None:
        self._lose(self.nodes[name], f"{name} was removed from the fleet", now)
        del self.nodes[name]
        self._decisions.nodes[name] = None
        self._breaker_is_stale = True

    # Nodes.

    def report(self, name: str, report: NodeReport, now: Now) -> None:
        node = self._node(name, now)
        hardware, failing = node.hardware, node.failing
        node.take_report(report, now.clock)
        self._breaker_is_stale |= (node.hardware, node.failing) != (hardware, failing)
        if node.hardware != hardware:
            self._decisions.nodes[name] = node.record
        if node.status is None:
            self._send(name, Hello(self.epoch))

    def lease_event(self, name: str, event: LeaseEvent, now: Now) -> None:
        node = self._node(name, now)
        match event:
            case ExecutorStatus():
                if node.take_status(event, now.clock):
                    self._reconcile(node, event, now)
            case LeaseStarted(lease_id=lease_id) if lease_id in node.open:
                self._put(jobs.started(self.jobs[node.open[lease_id]], event.at), now)
            case LeaseEnded(lease_id=lease_id):
                if lease_id in node.open:  # otherwise it is a repeat, or too late: the first outcome stands
                    self._end(node, event, now)
                self._send(name, Recorded(self.epoch, lease_id))
            case LeaseReturned(lease_id=lease_id):
                self._returned(node, lease_id, event.handback_seconds, now)

    def tick(self, now: Now) -> None:
        stalled = now.clock - self._ticked_at > _STALL_SECONDS
        for node in self.nodes.values():
            if stalled:
                node.silent_since = now.clock
            elif node.open and (silence := now.clock - node.silent_since) > self._rules.node_timeout_seconds:
                self._lose(node, f"{node.name} was silent for {format_duration(silence)}", now)
        self._ticked_at = now.clock
        self.waiting.wake(now.clock)
        if self._breaker_is_stale:
            before, self._breaker_is_stale = self.overruled, False
            self.overruled = breaker.tripped(self.nodes.values(), self._rules.breaker_pct)
            for node in self.nodes.values() if self.overruled != before else ():
                self._send(node.name, SetBreaker(self.epoch, breaker.overruled_on(node, self.overruled)))

    def _node(self, name: str, now: Now) -> NodeView:
        if name not in self.nodes:
            self.nodes[name] = NodeView(name, now.clock)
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
        overruled = breaker.overruled_on(node, self.overruled)
        # A new leader has not heard of every fault yet, so at first it closes no breaker.
        if overruled != status.overruled and (overruled or now.clock - self._began > QUIET_SECONDS):
            self._send(node.name, SetBreaker(self.epoch, overruled))
        renew = []
        for lease_id, job_id in node.open.items():
            job = self.jobs[job_id]
            if job.cancel_reason:
                self._send(node.name, Release(self.epoch, lease_id, job.cancel_reason))
            elif lease_id not in phases:
                self._send(node.name, self._grant(job, status))
            else:
                renew.append(lease_id)
            if phases.get(lease_id) == "running":
                self._put(jobs.started(job, now.wall), now)
        if renew and status.renews:
            ttl = status.max_lease_ttl_seconds
            self._send(node.name, Renew(self.epoch, tuple(renew), status.start_id, status.node_clock, ttl))
        for lease_id, phase in phases.items():
            if lease_id not in node.open and phase in ("starting", "running"):
                self._send(node.name, Release(self.epoch, lease_id, "its job has moved on"))

    def _end(self, node: NodeView, outcome: LeaseEnded, now: Now) -> None:
        job = self.jobs[node.open[outcome.lease_id]]
        if outcome.reason == "refused" or outcome.status == "preempted":
            node.doubted.update(dict.fromkeys(job.attempts[-1].gpu_uuids, outcome.node_clock))
        self._put(jobs.ended(job, outcome), now)
        never_held = outcome.started_at is None and outcome.reason in ("refused", "cancelled", "lost")
        if never_held or outcome.lease_id in node.returned_early:
            node.returned_early.discard(outcome.lease_id)
            node.let_go(outcome.lease_id)

    def _returned(self, node: NodeView, lease_id: str, handback_seconds: float | None, now: Now) -> None:
        if lease_id in node.open:  # the outcome waits for the guest's output, and this does not
            node.returned_early.add(lease_id)
        else:
            node.let_go(lease_id)
        job = self.jobs.get(_job_of(lease_id))
        if job and handback_seconds is not None and any(it.node == node.name for it in job.attempts):
            self._put(jobs.handed_back(job, lease_id, handback_seconds), now)

    # Placement.

    def _place(self, job: Job, needs: Needs, free: list[Offer], now: Now) -> bool:
        chosen = placement.choose(needs, free, now.clock)
        if chosen is None or (status := chosen[0].node.status) is None:
            return False
        for offer in chosen:
            free.remove(offer)
        self._grants += 1
        attempt = Attempt(
            number=jobs.next_attempt_number(job),
            lease_id=f"lease_{job.id}_{self.epoch:x}_{self._grants}",
            node=chosen[0].node.name,
            gpus=tuple(it.gpu.index for it in chosen),
            gpu_uuids=tuple(it.gpu.uuid for it in chosen),
            simulated=chosen[0].gpu.simulated,
            granted_at=now.wall,
            executor_start_id=status.start_id,
        )
        job = jobs.granted(job, attempt)
        self._put(job, now)
        self._send(attempt.node, self._grant(job, status))
        return True

    def _grant(self, job: Job, status: ExecutorStatus) -> Grant:
        """A grant sent again still names the executor it was made for, so that no other starts it."""
        attempt = job.attempts[-1]
        launch = Launch(
            job_id=job.id,
            attempt=attempt.number,
            user=job.user,
            command=job.command,
            cwd=job.cwd,
            env=job.env,
            pin=job.pin,
            cpus=job.cpus,
            memory_bytes=job.memory_bytes,
        )
        return Grant(
            self.epoch,
            lease_id=attempt.lease_id,
            gpus=attempt.gpu_uuids,
            launch=launch,
            start_id=attempt.executor_start_id,
            node_clock=status.node_clock,
            duration_seconds=status.max_lease_ttl_seconds,
            time_limit_seconds=job.ttl_seconds,
        )

    # Bookkeeping.

    def _send(self, node: str, command: LeaseCommand) -> None:
        self._decisions.commands.append((node, command))

    def _put(self, job: Job, now: Now) -> None:
        before = self.jobs.get(job.id)
        if job != before:
            self.jobs[job.id] = job
            self._decisions.changes.append(Change(before, job))
            self._index(before, job, now)

    def _index(self, before: Job | None, job: Job, now: Now) -> None:
        """Keep the queue, the nodes' open leases and the history in step with a job."""
        was_open, is_open = before.open_attempt if before else None, job.open_attempt
        if was_open and not is_open:
            del self.nodes[was_open.node].open[was_open.lease_id]
        if is_open and not was_open:
            node = self._node(is_open.node, now)
            node.open[is_open.lease_id] = job.id
            node.held.update(dict.fromkeys(is_open.gpu_uuids, is_open.lease_id))
        was_waiting = before is not None and not (before.finished or was_open)
        is_waiting = not (job.finished or is_open)
        if was_waiting and not is_waiting:
            self.waiting.remove(int(job.id), Needs.of(job))
        if is_waiting and not was_waiting:
            rest = jobs.backoff_seconds(job)
            self.waiting.add(int(job.id), Needs.of(job), now.clock + rest if rest else None)
        self._quotas.count(job, (not job.finished) - (before is not None and not before.finished))
        if job.finished and not (before and before.finished):
            for job_id in (self._rejected if job.state == "rejected" else self._finished).add(job):
                del self.jobs[job_id]


def _job_of(lease_id: str) -> str:
    return lease_id.removeprefix("lease_").partition("_")[0]
