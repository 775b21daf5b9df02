"""Serves users' requests to the scheduler. Handlers that need the broker are here, and the rest in `queries`."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from sublet import __version__
from sublet.bus.connection import Bus
from sublet.bus.streams import GPU_EVENTS, LOGS, SUBMISSIONS, Streams
from sublet.contracts import scheduler_api as api
from sublet.contracts import storage, subjects
from sublet.contracts.accounting import Transition
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.gpus import GpuEvent, NeedlessEviction
from sublet.contracts.health import Pulse
from sublet.contracts.health_api import NodeHealth, PulseProgress
from sublet.contracts.jobs import LogChunk
from sublet.contracts.rpc import PAGE_BYTES, Failure, Request
from sublet.daemon.rpc import Envelope, Limits, Router
from sublet.errors import SubletError, Unreachable
from sublet.files.transfer import transfer_on
from sublet.host.event_loop import now
from sublet_scheduler.api.queries import ROUTES, Queries
from sublet_scheduler.jobs.quotas import RateLimiter
from sublet_scheduler.state import State

_T = TypeVar("_T")

_CATCH_UP_SECONDS = 3.0
_SENSOR_SECONDS = 6.0
_STORAGE_SECONDS = 1.0


class Routes:
    def __init__(self, bus: Bus, state: State, rate: float, committed: Callable[[], Awaitable[None]]) -> None:
        """`rate` is how many requests a second each user may make."""
        self._bus = bus
        self._streams = Streams(bus)
        self._state = state
        routes = [
            *(it._replace(handler=partial(self._query, it.handler)) for it in ROUTES),
            # Clients ping with this one, so it waits for nothing.
            api.GetCaller.route(lambda envelope, _: api.Caller(envelope.caller, envelope.admin)),
            api.GetStatus.route(self._status),
            api.ReadLog.route(self._read_log, commit=True),
            api.ListPulses.route(self._read_pulses),
            api.ListTransitions.route(self._read_transitions),
            api.ListNeedlessEvictions.route(self._read_needless),
            api.AskSensor.route(self._ask_sensor, admin=True),
        ]
        limits = Limits(RateLimiter(rate).allows)
        # After an error in the middle of a change, `State` itself lets nothing more be stored.
        self.router = Router("the scheduler", routes, limits, committed=committed, survives_errors=True)

    async def serve(self) -> None:
        await self.router.serve_bus(
            self._bus, users=f"{subjects.API}.*.*", admins=f"{subjects.ADMIN_API}.*.*"
        )

    async def _query(
        self, handler: Callable[[Queries, Any], _T], envelope: Envelope, request: Request[Any]
    ) -> _T:
        return handler(await self._queries(envelope, request), request)

    async def _queries(self, envelope: Envelope, request: Request[Any]) -> Queries:
        """A job exists once the broker has acknowledged it, so first wait for any that the request may concern."""
        unknown_job = hasattr(request, "job_id") and not self._state.table.find(request.job_id)
        if unknown_job or isinstance(request, api.ListJobs | api.FindJobs | api.CancelJobs | api.ChangeJobs):
            acknowledged = await self._streams.last_sequence(SUBMISSIONS)
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                while self._state.last_submission < acknowledged:
                    await asyncio.sleep(0.001)
        return Queries(self._state, envelope.caller, envelope.admin, now())

    async def _status(self, envelope: Envelope, request: api.GetStatus) -> api.Status:
        nats = self._bus.nats.connected_server_version
        up = partial(api.Service, running=True)
        broker = up(
            name="nats", pid=None, node=self._bus.address, version=f"{nats.major}.{nats.minor}.{nats.patch}"
        )
        scheduler = up(name="scheduler", pid=os.getpid(), node=socket.gethostname(), version=__version__)
        on_nodes = tuple((await self._queries(envelope, request)).node_services())
        return api.Status((broker, scheduler, await self._storage_service(), *on_nodes))

    async def _storage_service(self) -> api.Service:
        """The one that serves is on this host."""
        service = partial(api.Service, name="storage", node=socket.gethostname())
        with suppress(SubletError, TimeoutError):
            async with asyncio.timeout(_STORAGE_SECONDS):
                process = await transfer_on(self._bus, as_hub=True).ask(storage.GetProcess())
            return service(pid=process.pid, running=True, version=process.version)
        return service(pid=None, running=False)

    async def _read_log(self, envelope: Envelope, request: api.ReadLog) -> api.LogPage:
        job = (await self._queries(envelope, request)).find(request.job_id)
        attempt = next((it for it in job.attempts if it.number == request.attempt), None)
        if attempt is None:
            return api.LogPage((), request.cursor, more=False)
        nodes = {part.node for part in attempt.leases}
        subject = subjects.log(attempt.node if len(nodes) == 1 else None, job.user, job.id, attempt.number)
        found, cursor, more = await self._page(LOGS, subject, request.cursor, LogChunk)
        chunks = (replace(chunk, node=subjects.name_in(where, 1)) for where, chunk in found)
        # Only a node that has the attempt may speak for it.
        return api.LogPage(tuple(it for it in chunks if it.node in nodes), cursor, more)

    async def _read_pulses(self, _: Envelope, request: api.ListPulses) -> api.Pulses:
        subject = subjects.gpu_event("pulse", request.node) if request.node else "gpu.pulse.*"
        since = now().wall - request.within_seconds
        found, cursor, more = await self._page(GPU_EVENTS, subject, request.cursor, Pulse, since)
        pulses = (replace(it, node=subjects.name_in(where, 2)) for where, it in found)
        return api.Pulses(tuple(pulses), cursor, more)

    async def _read_transitions(self, _: Envelope, request: api.ListTransitions) -> api.Transitions:
        found, cursor, more = await self._page(GPU_EVENTS, "gpu.*.*", request.cursor, GpuEvent)
        transitions = (
            Transition(
                subjects.name_in(where, 2), it.gpu.index, it.at, it.gpu.unlent_state, it.gpu.idle_seconds
            )
            for where, it in found
            if where.startswith(("gpu.idle.", "gpu.busy."))
        )
        return api.Transitions(tuple(transitions), cursor, more)

    async def _read_needless(self, _: Envelope, request: api.ListNeedlessEvictions) -> api.NeedlessEvictions:
        found, cursor, more = await self._page(
            GPU_EVENTS, "gpu.needless.*", request.cursor, NeedlessEviction, request.since
        )
        return api.NeedlessEvictions(
            tuple(replace(it, node=subjects.name_in(where, 2)) for where, it in found), cursor, more
        )

    async def _page(
        self, stream: str, subject: str, cursor: int, kind: type[_T], since: float = 0
    ) -> tuple[list[tuple[str, _T]], int, bool]:
        """Read a stream after a cursor. Returns subjects and messages, the next cursor, and whether there is more."""
        found: list[tuple[str, _T]] = []
        size = 0
        async with aclosing(self._streams.read(stream, subject, after=cursor)) as messages:
            async for message in messages:
                size += len(message.data)
                if size > PAGE_BYTES and size > len(message.data):
                    return found, cursor, True
                cursor = message.sequence
                with suppress(*DECODE_ERRORS):
                    if message.stored_at >= since:
                        found.append((message.subject, msgspec.json.decode(message.data, type=kind)))
        return found, cursor, False

    async def _ask_sensor(
        self, envelope: Envelope, asked: api.AskSensor
    ) -> NodeHealth | PulseProgress | Failure:
        if failure := (await self._queries(envelope, asked)).unknown_node(asked.node):
            return failure
        try:
            answer = await self._bus.request(
                subjects.sensor(asked.node), encode(asked.request), _SENSOR_SECONDS
            )
        except Unreachable:
            return Failure("unavailable", f"the sensor of {asked.node} does not answer; see: sublet status")
        return asked.read_reply(answer, "the scheduler")
