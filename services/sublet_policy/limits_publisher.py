"""Writes the limits that the evaluator asks for to the `limits` bucket, for wardens and the scheduler."""

import asyncio
import logging
from contextlib import aclosing
from typing import Any

import msgspec

from sublet.bus.connection import Bus, Refused
from sublet.bus.streams import LIMITS, Streams
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.usage import LIMITS_BUCKET, GpuLimits, HostLimits
from sublet.host.event_loop import now
from sublet_policy.engine import penalties
from sublet_policy.engine.evaluator import Evaluator

log = logging.getLogger(__name__)

_WRITES_AT_ONCE = 64

# Each host's `Limit`s, and under None the scheduler's `GpuPenalty`s.
Wanted = dict[str | None, tuple[Any, ...]]


class LimitsPublisher:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        # What the bucket holds, keyed like `Wanted`. An entry that cannot be read is None.
        self._stored: dict[str | None, object] = {}

    async def read(self) -> None:
        stored: dict[str | None, object] = {}
        async with aclosing(Streams(self._bus).read(LIMITS, f"$KV.{LIMITS_BUCKET}.>")) as entries:
            async for entry in entries:
                for_scheduler = entry.subject == subjects.limits_key(None)
                host = None if for_scheduler else subjects.name_in(entry.subject, -1)
                try:
                    if host is None:
                        stored[None] = msgspec.json.decode(entry.data, type=GpuLimits).penalties
                    elif entry.subject == subjects.limits_key(host):
                        stored[host] = msgspec.json.decode(entry.data, type=HostLimits).limits
                except DECODE_ERRORS:
                    stored[host] = None
        self._stored = stored

    def hosts(self, evaluator: Evaluator) -> set[str]:
        """The hosts to write limits for. Those whose wardens are silent are included, for when they return."""
        return {
            *evaluator.meters.hosts,
            *filter(None, (*self._stored, *(it.host for it in evaluator.active.values()))),
        }

    def due(self, evaluator: Evaluator) -> Wanted:
        wanted: Wanted = {None: penalties.on_gpus(evaluator)}
        wanted |= {host: penalties.on_host(evaluator, host) for host in self.hosts(evaluator)}
        return {key: it for key, it in wanted.items() if it != self._stored.get(key, ())}

    async def write(self, due: Wanted) -> None:
        keys = list(due)
        for start in range(0, len(keys), _WRITES_AT_ONCE):
            await asyncio.gather(*(self._put(key, due[key]) for key in keys[start : start + _WRITES_AT_ONCE]))

    async def _put(self, host: str | None, wanted: tuple[Any, ...]) -> None:
        entry = GpuLimits(wanted) if host is None else HostLimits(now().wall, wanted)
        try:
            await self._bus.store(subjects.limits_key(host), encode(entry))
            self._stored[host] = wanted
        except Refused as error:  # one host's entry must not hold up the others
            log.error("cannot write limits", extra={"host": host, "error": str(error)})
