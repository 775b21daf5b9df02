"""A client's line to the cluster: finding it, dialling again when it drops, and asking it things."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from sublet.auth.credentials import from_url, of_this_user
from sublet.bus.connection import Bus, Incoming, NoResponders
from sublet.contracts import scheduler_api, subjects
from sublet.contracts.base import encode
from sublet.contracts.credentials import Credentials
from sublet.errors import JobNotFound, SubletError, Unreachable
from sublet.host import paths, state_folder
from sublet.host.event_loop import in_thread

PathLike = str | os.PathLike[str]
_R = TypeVar("_R", bound=scheduler_api.Reply)

_SLOW_SECONDS = 0.3
_REQUEST_SECONDS = 10.0
# Long enough for a scheduler that died to be started again.
_ABSENT_SCHEDULER_SECONDS = 1.0
# Whoever waits out an outage also waits out the limit on requests.
_ERRORS = {"not_found": JobNotFound, "unavailable": Unreachable, "too_fast": Unreachable}

_decode_reply = msgspec.json.Decoder(scheduler_api.Reply).decode


def encoded(request: object) -> bytes:
    try:
        return encode(request)
    except UnicodeEncodeError as error:
        raise SubletError(f"{error.object!a} has bytes that are not UTF-8; leave them out") from None


class ClusterConnection:
    def __init__(
        self, url: str | None, state: PathLike | None, credentials: PathLike | Credentials | None
    ) -> None:
        self.state = Path(paths.state_dir(state))
        self._named = (url, state, credentials)
        self._bus: Bus | None = None
        self._is_personal = False
        self._dialling = asyncio.Lock()

    def fleet(self) -> Credentials | None:
        """None for a personal cluster. What the caller names comes first, then SUBLET_STATE, then variables."""
        url, state, named = self._named
        if isinstance(named, Credentials):
            return named
        if not (url or named):
            fleet_named = os.environ.get("NATS_URL") or os.environ.get("SUBLET_CREDENTIALS")
            looks_here = os.environ.get("SUBLET_STATE") or not fleet_named
            # While its cluster restarts, a client must not turn to a fleet, where its job ids mean other jobs.
            if state or self._is_personal or (looks_here and state_folder.has_cluster(self.state)):
                self._is_personal = True
                return None
        return of_this_user(url, named)

    async def bus(self) -> Bus:
        async with self._dialling:
            if self._bus is None or self._bus.closed.is_set():
                fleet = self.fleet()
                credentials = fleet or await in_thread(self.personal)
                try:
                    self._bus = await Bus.connect(credentials, "client")
                except Unreachable as error:
                    raise Unreachable(
                        f"{error}; {'see: sublet doctor' if fleet else 'start it with: sublet up'}"
                    ) from None
            return self._bus

    async def move_on(self) -> None:
        """After a silence: this broker may be cut off from its cluster, so the next request tries any."""
        if self._bus and self._bus.replicas > 1:
            await self._bus.close()

    async def close(self) -> None:
        if self._bus:
            await self._bus.close()

    async def ask(self, request: scheduler_api.Request, expected: type[_R]) -> _R:
        loop = asyncio.get_running_loop()
        began = loop.time()
        while True:
            bus = await self.bus()
            try:
                reply = _decode_reply(await self._request(bus, request))
                too_fast = isinstance(reply, scheduler_api.Failure) and reply.code == "too_fast"
                if not too_fast or loop.time() - began > _REQUEST_SECONDS:
                    break
                await asyncio.sleep(0.05)
            except Unreachable as error:
                if loop.time() - began > _ABSENT_SCHEDULER_SECONDS or not isinstance(error, NoResponders):
                    await self.move_on()
                    absent = f"the broker at {bus.address} is up, but the scheduler is not"
                    cause = absent if isinstance(error, NoResponders) else error
                    raise Unreachable(f"{cause}; see: sublet status") from None
                await asyncio.sleep(0.05)
        if isinstance(reply, scheduler_api.Failure):
            raise _ERRORS.get(reply.code, SubletError)(reply.error)
        if not isinstance(reply, expected):
            raise SubletError(f"the scheduler answered with {type(reply).__name__}; upgrade this client")
        return reply

    async def _request(self, bus: Bus, request: scheduler_api.Request) -> bytes:
        """A slow answer is waited for only if the scheduler shows, by a quick one, that it is alive."""

        def send(message: scheduler_api.Request, timeout: float) -> Coroutine[None, None, bytes]:
            return bus.request(f"{subjects.API}.{message.__struct_config__.tag}", encoded(message), timeout)

        answer = asyncio.ensure_future(send(request, _REQUEST_SECONDS))
        try:
            await asyncio.wait([answer], timeout=_SLOW_SECONDS)
            if not answer.done():
                await send(scheduler_api.GetCaller(), _ABSENT_SCHEDULER_SECONDS)
            return await answer
        finally:
            if not answer.cancel():
                answer.exception()

    @asynccontextmanager
    async def listening(self, handler: Callable[[Incoming], None], *to: str | None) -> AsyncIterator[Bus]:
        bus = await self.bus()
        endings = [await bus.subscribe(subject, handler) for subject in to if subject]
        try:
            yield bus
        finally:
            with suppress(Unreachable):
                for unsubscribe in endings:
                    await unsubscribe()

    def personal(self) -> Credentials:
        """The login of the cluster in the state folder. This blocks while that cluster replaces a lost file."""
        return from_url(state_folder.connection(self.state).nats_url)
