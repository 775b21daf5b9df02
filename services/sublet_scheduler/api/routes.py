"""The scheduler's desk for users' requests. The broker puts the caller's name in the subject."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from sublet.bus.connection import Bus, Incoming, Refused
from sublet.bus.streams import GPU_EVENTS, LOGS, SUBMISSIONS, Streams
from sublet.contracts import scheduler_api, subjects
from sublet.contracts.accounting import Transition
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.gpus import GpuEvent
from sublet.contracts.health import Pulse
from sublet.contracts.health_api import SensorReply
from sublet.contracts.jobs import Job, LogChunk
from sublet.contracts.owner_api import Denied
from sublet.errors import JobNotFound, Unreachable
from sublet.host.event_loop import now
from sublet_scheduler.api import attempts
from sublet_scheduler.api.queries import PAGE_BYTES, Queries
from sublet_scheduler.jobs.quotas import RateLimiter
from sublet_scheduler.state import State

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_CATCH_UP_SECONDS = 3.0
_SENSOR_SECONDS = 6.0

_decode = msgspec.json.Decoder(scheduler_api.Request).decode


class Routes:
    def __init__(
        self,
        bus: Bus,
        streams: Streams,
        state: State,
        rate_limiter: RateLimiter,
        committed: Callable[[], Awaitable[None]],
    ) -> None:
        self._bus = bus
        self._streams = streams
        self._state = state
        self._rate_limiter = rate_limiter
        self._committed = committed

    async def serve(self) -> None:
        tasks: set[asyncio.Task[None]] = set()

        def on_request(message: Incoming) -> None:
            if message.reply:
                task = asyncio.create_task(self._reply(message))
                tasks.add(task)
                task.add_done_callback(tasks.discard)

        for door in (subjects.API, subjects.ADMIN_API):
            await self._bus.subscribe(f"{door}.*.*", on_request)
        try:
            await asyncio.Future()
        finally:
            for task in tasks:
                task.cancel()

    async def _reply(self, message: Incoming) -> None:
        reply: scheduler_api.Reply
        try:
            reply = await self._answer(message)
        except JobNotFound as error:
            reply = scheduler_api.Failure("not_found", str(error))
        except (Unreachable, Refused, TimeoutError) as error:
            reply = scheduler_api.Failure(
                "unavailable", f"the scheduler cannot answer just now ({error}); try again"
            )
        except Exception as error:  # if it was changing the state, `State` lets nothing more be stored
            log.exception("a request failed", extra={"subject": message.subject})
            reply = scheduler_api.Failure(
                "unavailable", f"the scheduler failed on this request ({ascii(error)[:200]}); see its log"
            )
        with suppress(Unreachable):
            try:
                await self._bus.publish(message.reply, encode(reply))
            except Refused as error:
                failure = scheduler_api.Failure("bad_request", f"the answer cannot be sent: {error}")
                await self._bus.publish(message.reply, encode(failure))

    async def _answer(self, message: Incoming) -> scheduler_api.Reply:
        user, admin = (
            subjects.name_in(message.subject, 1),
            message.subject.startswith(f"{subjects.ADMIN_API}."),
        )
        if not admin and not self._rate_limiter.allows(user, now().clock):
            return scheduler_api.Failure("too_fast", "you are over the limit of requests a second; slow down")
        try:
            request = _decode(message.data)
        except DECODE_ERRORS as error:
            return scheduler_api.Failure("bad_request", f"the request is not valid: {str(error)[:300]}")
        await self._catch_up(request)
        queries = Queries(self._state, user, admin, now())
        reply: scheduler_api.Reply
        match request:
            case scheduler_api.GetStatus():
                broker = scheduler_api.Service(name="nats", pid=None, running=True, node=self._bus.address)
                scheduler = scheduler_api.Service(
                    name="scheduler", pid=os.getpid(), running=True, node=socket.gethostname()
                )
                return scheduler_api.Status((broker, scheduler, *queries.node_services()))
            case scheduler_api.AskSensor():
                return queries.refusal_for(request.node) or await self._ask_sensor(request)
            case scheduler_api.ListPulses():
                return await self._read_pulses(request)
            case scheduler_api.ListTransitions():
                return await self._read_transitions(request)
            case scheduler_api.GetCaller():  # clients ping with it, so it waits for nothing
                return scheduler_api.Caller(user, admin)
            case scheduler_api.ListUses():
                reply = attempts.page(self._state.table, request, None if admin else user)
            case scheduler_api.ListGpus():
                reply = queries.gpus(request)
            case scheduler_api.ReadLog():
                reply = await self._read_log(queries.find(request.job_id), request)
            case scheduler_api.DrainGpus() | scheduler_api.ForgetNode():
                reply = queries.drain(request)
            case scheduler_api.GetJob():
                reply = queries.job(request)
            case scheduler_api.ListJobs():
                reply = queries.jobs(request)
            case scheduler_api.ExplainJob():
                reply = queries.explain(request)
            case scheduler_api.CancelJobs():
                reply = queries.cancel(request)
        # Nobody is told what a crash could still take back.
        await self._committed()
        return reply

    async def _catch_up(self, request: scheduler_api.Request) -> None:
        """A job exists once the broker has acknowledged it, which can be before it has arrived here."""
        if not isinstance(request, scheduler_api.JobRequest):
            return
        if isinstance(
            request, scheduler_api.ListJobs | scheduler_api.CancelJobs
        ) or not self._state.table.find(request.job_id):
            acknowledged = await self._streams.last_sequence(SUBMISSIONS)
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                while self._state.last_submission < acknowledged:
                    await asyncio.sleep(0.001)

    async def _read_log(self, job: Job, request: scheduler_api.ReadLog) -> scheduler_api.LogPage:
        attempt = next((it for it in job.attempts if it.number == request.attempt), None)
        if attempt is None:
            return scheduler_api.LogPage((), request.cursor, more=False)
        nodes = {part.node for part in attempt.leases}
        subject = subjects.log(attempt.node if len(nodes) == 1 else None, job.user, job.id, attempt.number)
        found, cursor, more = await self._page(LOGS, subject, request.cursor, LogChunk)
        # Only a node that has the attempt may speak for it.
        chunks = (
            replace(chunk, node=node)
            for where, chunk in found
            if (node := subjects.name_in(where, 1)) in nodes
        )
        return scheduler_api.LogPage(tuple(chunks), cursor, more)

    async def _read_pulses(self, request: scheduler_api.ListPulses) -> scheduler_api.Pulses:
        subject = subjects.gpu_event("pulse", request.node) if request.node else "gpu.pulse.*"
        since = now().wall - request.within_seconds
        found, cursor, more = await self._page(GPU_EVENTS, subject, request.cursor, Pulse, since)
        return scheduler_api.Pulses(
            tuple(replace(it, node=subjects.name_in(where, 2)) for where, it in found), cursor, more
        )

    async def _read_transitions(self, request: scheduler_api.ListTransitions) -> scheduler_api.Transitions:
        found, cursor, more = await self._page(GPU_EVENTS, "gpu.*.*", request.cursor, GpuEvent)
        transitions = (
            Transition(
                subjects.name_in(where, 2), it.gpu.index, it.at, it.gpu.unlent_state, it.gpu.idle_seconds
            )
            for where, it in found
            if where.startswith(("gpu.idle.", "gpu.busy."))
        )
        return scheduler_api.Transitions(tuple(transitions), cursor, more)

    async def _page(
        self, stream: str, subject: str, cursor: int, kind: type[_T], since: float = 0
    ) -> tuple[list[tuple[str, _T]], int, bool]:
        """What comes after the cursor, with its subjects; the next cursor; and whether there is more."""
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

    async def _ask_sensor(self, request: scheduler_api.AskSensor) -> scheduler_api.Reply:
        try:
            answer = await self._bus.request(
                subjects.sensor(request.node), encode(request.request), _SENSOR_SECONDS
            )
            reply: SensorReply = msgspec.json.decode(answer, type=SensorReply)
        except (Unreachable, *DECODE_ERRORS):
            return scheduler_api.Failure(
                "unavailable", f"the sensor of {request.node} does not answer; see: sublet status"
            )
        return scheduler_api.Failure("bad_request", reply.error) if isinstance(reply, Denied) else reply
