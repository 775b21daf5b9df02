"""Requests to the storage service. They may take long, so one is given up only when it is known to be lost."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from sublet.bus.connection import Bus, NoResponders
from sublet.contracts import storage, subjects
from sublet.contracts.base import encode
from sublet.contracts.rpc import Failure, Reply, Request, unwrap
from sublet.errors import SubletError, Unreachable
from sublet.files import blobs

_REQUEST_SECONDS = 120
_SLOW_SECONDS = 2
_PING_SECONDS = 5
_MOST_PIECES = 24
# With pieces that take longer than this, the broker's pings would wait behind them, and it would cut the connection.
_PIECE_SECONDS = 1


class NoRoom(SubletError):
    """The store, or the user's share of it, is full."""


class StorageLink:
    """`on_silence` is told, every few seconds, for how long the service has answered nothing. It may raise."""

    def __init__(
        self, connect: Callable[[], Awaitable[Bus]], on_silence: Callable[[Unreachable, float], None]
    ) -> None:
        self._connect = connect
        self._on_silence = on_silence
        self._heard_at = 0.0
        self._pinging = asyncio.Lock()
        # When the service began to serve, by this clock, and when it last said so.
        self._serving_since = self._pinged_at = 0.0
        self._pieces, self._most_pieces = 0, 2
        self._piece_done = asyncio.Condition()

    async def ask(self, request: Request[Reply], data: bytes | memoryview = b"") -> tuple[Reply, memoryview]:
        """Raises `Unreachable` if it should be sent again, `NoRoom`, `Damaged`, or `SubletError` if it is refused."""
        bus, sent_at = await self._connect(), time.monotonic()
        answer = asyncio.ensure_future(_send(bus, request, data, _REQUEST_SECONDS))
        try:
            while not (await asyncio.wait([answer], timeout=_SLOW_SECONDS))[0]:
                await self._check_service(bus, sent_at)
            self._heard_at = time.monotonic()
            return answer.result()
        finally:
            if not answer.cancel():
                answer.exception()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait until another piece may be on its way. The faster they go, the more may be."""
        async with self._piece_done:
            await self._piece_done.wait_for(lambda: self._pieces < self._most_pieces)
            self._pieces += 1
        began = time.monotonic()
        try:
            yield
        finally:
            change = 1 if time.monotonic() - began < _PIECE_SECONDS else -1
            self._pieces, self._most_pieces = (
                self._pieces - 1,
                min(max(self._most_pieces + change, 1), _MOST_PIECES),
            )
            async with self._piece_done:
                self._piece_done.notify_all()

    async def _check_service(self, bus: Bus, sent_at: float) -> None:
        async with self._pinging:
            if bus.closed.is_set():
                raise Unreachable(f"the connection to {bus.address} closed")
            if (began := time.monotonic()) - self._pinged_at > _SLOW_SECONDS:
                try:
                    self._serving_since = (
                        began - (await _send(bus, storage.GetUptime(), b"", _PING_SECONDS))[0].seconds
                    )
                except NoResponders:
                    raise
                except Unreachable:
                    silence = time.monotonic() - max(sent_at, self._heard_at)
                    self._on_silence(
                        Unreachable("the storage service does not answer; see: sublet status"), silence
                    )
                self._pinged_at = time.monotonic()
        if self._serving_since > sent_at:
            raise Unreachable("the storage service was restarted")


async def _send(
    bus: Bus, request: Request[Reply], data: bytes | memoryview, seconds: float
) -> tuple[Reply, memoryview]:
    try:
        body = await bus.request(subjects.STORAGE, encode(request) + b"\n" + data, seconds)
    except NoResponders:
        raise NoResponders("the storage service is not running; see: sublet status") from None
    end = body.find(b"\n")
    reply = request.read_reply(body[:end])
    if isinstance(reply, Failure) and reply.code in ("not_found", "no_room"):
        raise (NoRoom if reply.code == "no_room" else blobs.Damaged)(reply.error)
    return unwrap(reply), memoryview(body)[end + 1 :]
