"""Passes `NodeState`'s effects to the leases' runners, in order of urgency.

Kills come first, then the other work on processes. Owners are answered in the same turn of the event loop.
Reports wait until owners have their GPUs back.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from sublet.contracts.leases import LeaseEnded
from sublet_executor import telemetry
from sublet_executor.core.lease import Effect, Execute, Kill, Prepare
from sublet_executor.guests.keeper_handle import KeeperHandle
from sublet_executor.lease_runner import ExecutorParts, LeaseRunner

# Reporting waits this long for a hand-back to finish, so that it does not compete with one for a core.
_REPORT_DELAY_SECONDS = 0.01


class EffectQueue:
    def __init__(self, parts: ExecutorParts) -> None:
        self.runners: dict[str, LeaseRunner] = {}
        # Each effect with its lease's runner, and the time at which it was decided.
        self.unreported: deque[tuple[Effect, LeaseRunner | None, float]] = deque()
        # Set when the node has a lease or a claim.
        self.got_busy = asyncio.Event()
        # Called with a lease's id, just before its guest executes.
        self.before_execute: Callable[[str], None] = lambda _: None
        self._parts = parts
        self._loop = asyncio.get_running_loop()
        # Nobody is answered before `start`, since building the other parts can still fail.
        self._answer_due = True
        self._report_timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """Call this once all parts exist."""
        self._loop.call_soon(self._answer)

    def keeper_of(self, lease_id: str) -> KeeperHandle | None:
        return self.runners[lease_id].keeper if lease_id in self.runners else None

    def holds_outcome(self, lease_id: str) -> bool:
        return lease_id in self.runners and self.runners[lease_id].holds_outcome

    def apply(self, effects: list[Effect], traceparent: str | None = None) -> None:
        """Carry out effects. A lease that begins with them joins the trace given."""
        at, parts = time.time(), self._parts
        keepers = (self.keeper_of(it.lease_id) for it in effects if isinstance(it, Kill))
        to_kill = [keeper for keeper in keepers if keeper]
        for keeper in to_kill:
            keeper.send_kill()
        for keeper in to_kill:
            keeper.follow_up()
        for effect in effects:
            if isinstance(effect, Prepare):
                begun = parts.node.leases[effect.lease_id]
                trace = telemetry.LeaseTrace(parts.tracer, parts.name, begun, traceparent, at)
                forget = partial(self.runners.pop, begun.id, None)
                self.runners[begun.id] = LeaseRunner(begun, trace, parts, self.apply, forget)
            if runner := self.runners.get(effect.lease_id):
                if isinstance(effect, Execute):
                    self.before_execute(effect.lease_id)
                runner.act(effect)
            self.unreported.append((effect, runner, at))
        self.notify()

    def notify(self) -> None:
        """Have the owners and the sensor told of whatever has changed in `NodeState`."""
        if not self._answer_due:
            self._answer_due = True
            self._loop.call_soon(self._answer)

    def _answer(self) -> None:
        self._answer_due, node = False, self._parts.node
        self._parts.owners.answer()
        if node.is_busy:
            self.got_busy.set()
        wanted_phases = [it.phase_name for it in node.leases.values() if it.wanted]
        if not wanted_phases and self._report_timer is None:
            self.report_all()
            return
        if wanted_phases and "stopping" not in wanted_phases:
            self._parts.sensor.tell()  # one pass over the GPUs can now confirm them all
        if self._report_timer is None:
            self._report_timer = self._loop.call_later(_REPORT_DELAY_SECONDS, self.report_all)

    def report_all(self) -> None:
        self._report_timer = None
        self._parts.sensor.tell()
        while self.unreported:
            effect, runner, at = self.unreported.popleft()
            if runner:
                runner.report(effect, at)
            elif isinstance(effect, LeaseEnded):  # the lease never began
                self._parts.scheduler.report(effect)
                self._parts.scheduler.deliver(effect)
                telemetry.note_outcome(effect)
