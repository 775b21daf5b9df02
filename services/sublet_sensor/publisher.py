"""Publishes the node's report in the fleet bucket, and its events, on the bus."""

import asyncio
import os
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from sublet.bus.connection import Bus, NoResponders
from sublet.contracts import subjects
from sublet.contracts.base import encode
from sublet.contracts.gpus import HEARTBEAT_SECONDS, Gpu, GpuEvent, NodeReport
from sublet.contracts.health import Pulse
from sublet.host.event_loop import first_of, now, pause

_MIN_SECONDS_BETWEEN_REPORTS = 0.05
_EVENTS_KEPT_OFFLINE = 1000
_RETRY_SECONDS = 0.1
_PULSE_BYTES = 2**19


def fit_in_message(pulse: Pulse) -> Pulse:
    """The pulse, without its raw measurements if they make it too large for one message."""
    if len(encode(pulse)) <= _PULSE_BYTES:
        return pulse
    bare = (replace(it, runs=(), copies=(), confirming_runs=(), confirming_copies=()) for it in pulse.gpus)
    return replace(pulse, gpus=tuple(bare))


class Publisher:
    def __init__(self, node: str, gpus: Callable[[], tuple[Gpu, ...]]) -> None:
        self._node = node
        self._gpus = gpus
        self._start_id = os.urandom(8).hex()
        self._changed = asyncio.Event()
        self._events: deque[tuple[str, str, GpuEvent | Pulse]] = deque(maxlen=_EVENTS_KEPT_OFFLINE)
        self._new_event = asyncio.Event()
        self.all_sent = asyncio.Event()

    def report_soon(self) -> None:
        self._changed.set()

    def announce(self, kind: str, about: Gpu | Pulse, at: float | None = None) -> None:
        event = GpuEvent(about, at or now().wall) if isinstance(about, Gpu) else fit_in_message(about)
        self._events.append((subjects.gpu_event(kind, self._node), os.urandom(12).hex(), event))
        self._new_event.set()
        self.all_sent.clear()

    async def session(self, bus: Bus) -> None:
        while True:
            try:
                await first_of(self._report(bus), self._send_events(bus))
            except NoResponders:  # the scheduler has not made the streams yet
                await asyncio.sleep(_RETRY_SECONDS)

    async def _report(self, bus: Bus) -> None:
        while True:
            report = NodeReport(self._gpus(), self._start_id, os.getpid(), now().clock)
            await bus.store(subjects.fleet_key(self._node), encode(report), timeout=2)
            await asyncio.sleep(_MIN_SECONDS_BETWEEN_REPORTS)
            await pause(self._changed, HEARTBEAT_SECONDS)

    async def _send_events(self, bus: Bus) -> None:
        while True:
            while self._events:
                subject, message_id, event = oldest = self._events[0]
                await bus.store(subject, encode(event), message_id=message_id)
                if self._events[0] is oldest:
                    self._events.popleft()
            self.all_sent.set()
            await self._new_event.wait()
            self._new_event.clear()
