"""A client's connection to the cluster: finding it, connecting again when it drops, and sending requests."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from sublet.auth.credentials import from_url, of_this_user
from sublet.bus.connection import Bus, Incoming, NoResponders
from sublet.contracts import subjects
from sublet.contracts.credentials import Credentials
from sublet.contracts.policies import PolicyRequest
from sublet.contracts.rpc import Failure, Reply, Request, encode_request, unwrap
from sublet.contracts.scheduler_api import GetCaller
from sublet.errors import JobNotFound, Unreachable
from sublet.host import paths, state_folder
from sublet.host.event_loop import in_thread

PathLike = str | os.PathLike[str]

_SLOW_SECONDS = 0.3
_REQUEST_SECONDS = 10.0
_RETRY_SECONDS = 0.05
# Long enough for a service that died to be started again.
_ABSENT_SCHEDULER_SECONDS = 1.0
_ABSENT_POLICY_SECONDS = 2.0
_SILENT_POLICY = "the policy service did not answer; see its log, and try again"
_ABSENT_POLICY = (
    "no policy service is running; on a fleet start one with: sublet policy serve, "
    "and for sublet up set policy.enabled"
)


class ClusterConnection:
    def __init__(
        self, url: str | None, state: PathLike | None, credentials: PathLike | Credentials | None
    ) -> None:
        self.state = Path(paths.state_dir(state))
        self._named = (url, state, credentials)
        self._bus: Bus | None = None
        self._is_personal = False
        self._connecting = asyncio.Lock()

    def fleet(self) -> Credentials | None:
        """A fleet's credentials, or None for a personal cluster. Arguments win, then SUBLET_STATE, then variables."""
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
        async with self._connecting:
            if self._bus is None or self._bus.closed.is_set():
                fleet = self.fleet()
                credentials = fleet or await in_thread(self.personal)
                try:
                    self._bus = await Bus.connect(credentials, "client")
                except Unreachable as error:
                    advice = "see: sublet doctor" if fleet else "start it with: sublet up"
                    raise Unreachable(f"{error}; {advice}") from None
            return self._bus

    async def move_on(self) -> None:
        """Leave a silent broker, which may be cut off from its cluster, so that the next request tries any."""
        if self._bus and self._bus.replicas > 1:
            await self._bus.close()

    async def close(self) -> None:
        if self._bus:
            await self._bus.close()

    async def ask(self, request: Request[Reply]) -> Reply:
        """Send a request and return its reply. A service that is restarting, or says "too fast", is waited for."""
        to_policy = isinstance(request, PolicyRequest)
        send = _send if to_policy else _send_and_ping
        clock = asyncio.get_running_loop().time
        began = clock()
        while True:
            bus = await self.bus()
            try:
                reply = request.read_reply(await send(bus, request))
                too_fast = isinstance(reply, Failure) and reply.code == "too_fast"
                if not too_fast or clock() - began > _REQUEST_SECONDS:
                    break
            except NoResponders:
                if clock() - began > (_ABSENT_POLICY_SECONDS if to_policy else _ABSENT_SCHEDULER_SECONDS):
                    if to_policy:  # a fleet may well have none, which is no reason to leave the broker
                        raise Unreachable(_ABSENT_POLICY) from None
                    await self.move_on()
                    absent = f"the broker at {bus.address} is up, but the scheduler is not"
                    raise Unreachable(f"{absent}; see: sublet status") from None
            except Unreachable as error:
                await self.move_on()
                raise Unreachable(_SILENT_POLICY if to_policy else f"{error}; see: sublet status") from None
            await asyncio.sleep(_RETRY_SECONDS)
        if isinstance(reply, Failure) and reply.code == "not_found" and not to_policy:
            raise JobNotFound(reply.error)
        return unwrap(reply)

    @asynccontextmanager
    async def listening(self, handler: Callable[[Incoming], None], *to: str | None) -> AsyncIterator[Bus]:
        bus = await self.bus()
        subscriptions = [await bus.subscribe(subject, handler) for subject in to if subject]
        try:
            yield bus
        finally:
            with suppress(Unreachable):
                for unsubscribe in subscriptions:
                    await unsubscribe()

    def personal(self) -> Credentials:
        """The login of the cluster in the state folder. This blocks while that cluster replaces a lost file."""
        return from_url(state_folder.connection(self.state).nats_url)


async def _send(bus: Bus, request: Request[Any], seconds: float | None = None) -> bytes:
    prefix = subjects.POLICY if isinstance(request, PolicyRequest) else subjects.API
    subject = f"{prefix}.{request.__struct_config__.tag}"
    return await bus.request(subject, encode_request(request), seconds or _REQUEST_SECONDS)


async def _send_and_ping(bus: Bus, request: Request[Any]) -> bytes:
    """A slow answer is waited for only if the scheduler shows, by a quick one, that it is alive."""
    answer = asyncio.ensure_future(_send(bus, request))
    try:
        await asyncio.wait([answer], timeout=_SLOW_SECONDS)
        if not answer.done():
            await _send(bus, GetCaller(), _ABSENT_SCHEDULER_SECONDS)
        return await answer
    finally:
        if not answer.cancel():
            answer.exception()
