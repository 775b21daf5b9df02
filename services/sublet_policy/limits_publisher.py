"""The `limits` bucket, kept equal to what the judge asks for."""

import asyncio
import logging
from contextlib import aclosing

import msgspec

from sublet.bus.connection import Bus, Refused
from sublet.bus.streams import LIMITS, Streams
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.usage import LIMITS_BUCKET, GpuLimits, GpuPenalty, HostLimits, Limit
from sublet.host.event_loop import now
from sublet_policy.engine import penalties
from sublet_policy.engine.evaluator import Evaluator

log = logging.getLogger(__name__)

_AT_ONCE = 64

# By host, with None for the scheduler.
Wanted = dict[str | None, tuple[Limit, ...] | tuple[GpuPenalty, ...]]


class LimitsPublisher:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        # None for an entry that cannot be read.
        self._held: dict[str | None, object] = {}

    async def read(self) -> None:
        held: dict[str | None, object] = {}
        async with aclosing(Streams(self._bus).read(LIMITS, f"$KV.{LIMITS_BUCKET}.>")) as entries:
            async for entry in entries:
                host = (
                    subjects.name_in(entry.subject, -1)
                    if entry.subject != subjects.limits_key(None)
                    else None
                )
                try:
                    if host is None:
                        held[None] = msgspec.json.decode(entry.data, type=GpuLimits).penalties
                    elif entry.subject == subjects.limits_key(host):
                        held[host] = msgspec.json.decode(entry.data, type=HostLimits).limits
                except DECODE_ERRORS:
                    held[host] = None
        self._held = held

    def hosts(self, judge: Evaluator) -> set[str]:
        """A host whose warden is silent keeps its entry up to date, for when it returns."""
        return {*judge.meters.hosts, *filter(None, (*self._held, *(it.host for it in judge.active.values())))}

    def due(self, judge: Evaluator) -> Wanted:
        wanted: Wanted = {None: penalties.on_gpus(judge)}
        wanted |= {host: penalties.on_host(judge, host) for host in self.hosts(judge)}
        return {key: it for key, it in wanted.items() if it != self._held.get(key, ())}

    async def write(self, due: Wanted) -> None:
        keys = list(due)
        for start in range(0, len(keys), _AT_ONCE):
            await asyncio.gather(*(self._put(key, due[key]) for key in keys[start : start + _AT_ONCE]))

    async def _put(self, host: str | None, wanted: tuple[Limit, ...] | tuple[GpuPenalty, ...]) -> None:
        entry = (
            GpuLimits(tuple(it for it in wanted if isinstance(it, GpuPenalty)))
            if host is None
            else HostLimits(now().wall, tuple(it for it in wanted if isinstance(it, Limit)))
        )
        try:
            await self._bus.store(subjects.limits_key(host), encode(entry))
            self._held[host] = wanted
        except Refused as error:  # one host's entry must not hold up the others
            log.error("cannot write limits", extra={"host": host, "error": str(error)})
