"""One connection to the broker.

A connection never reconnects and never buffers. When it ends, its user starts a new session from
what is stored, so that recovery and start-up are the same code.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from sublet.errors import SubletError, Unreachable

_T = TypeVar("_T")

CONNECT_SECONDS = 1.0
# The broker closes the connection of a client that sends more than its limit, headers included.
_HEADER_ROOM_BYTES = 1024
_WRONG_LAST_SEQUENCE = (10071, 10164)


class NoResponders(Unreachable):
    """The broker is there, but nothing listens on the subject. The request had no effect."""


class Refused(SubletError):
    """The broker answered, and said no. Nothing was stored."""


class Fenced(Refused):
    """Somebody else has written to the stream."""


class Incoming(NamedTuple):
    subject: str
    data: bytes
    headers: Mapping[str, str]
    reply: str


def address(url: str) -> str:
    """A broker's URL without its credentials."""
    return url.rpartition("@")[2].removeprefix("nats://")


def has_credentials(url: str) -> bool:
    return bool(urlsplit(url if "://" in url else f"nats://{url}").username)


class Bus:
    def __init__(self, url: str) -> None:
        self.nats = Client()
        self.address = address(url)
        self.closed = asyncio.Event()
        self._last_error: Exception | None = None

    @classmethod
    async def connect(cls, url: str, name: str) -> Self:
        bus = cls(url)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await bus.nats.connect(
                    url,
                    name=name,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    ping_interval=2,
                    max_outstanding_pings=3,
                    error_cb=bus._on_error,
                    closed_cb=bus._on_close,
                )
        except (OSError, ValueError, nats.errors.Error) as error:
            await bus.close()
            if "authorization" in str(error).lower():
                raise Refused(f"the broker at {bus.address} refused these credentials") from None
            if isinstance(error, ValueError) or "invalid" in str(error):
                raise Refused(f"{bus.address!r} is not a URL like nats://user:password@host:4222") from None
            raise Unreachable(f"no broker answers at {bus.address}") from None
        return bus

    @property
    def authenticated(self) -> bool:
        """Whether the broker turns away clients that have no credentials."""
        return bool(self.nats._server_info.get("auth_required"))

    async def close(self) -> None:
        with suppress(OSError, nats.errors.Error):
            async with asyncio.timeout(CONNECT_SECONDS):
                await self.nats.close()
        self.closed.set()

    async def publish(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> None:
        self._check_size(data)
        with self.translating():
            await self.nats.publish(subject, data, headers=headers)

    async def request(
        self, subject: str, data: bytes, timeout: float, headers: dict[str, str] | None = None
    ) -> bytes:
        self._check_size(data)
        with self.translating():
            return (await self.nats.request(subject, data, timeout, headers=headers)).data

    async def store(
        self,
        subject: str,
        data: bytes,
        *,
        timeout: float = 5.0,
        message_id: str | None = None,
        after: int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> int:
        """Publish to a stream and return the sequence number, once the message is stored.

        `Unreachable` means unknown: send it again under the same `message_id`. With `after`, the
        message is stored only if that is the stream's last sequence number.
        """
        sent = dict(headers or {})
        if message_id is not None:
            sent["Nats-Msg-Id"] = message_id
        if after is not None:
            sent["Nats-Expected-Last-Sequence"] = str(after)
        answer = json.loads(await self.request(subject, data, timeout, sent or None))
        if error := answer.get("error"):
            kind = Fenced if error.get("err_code") in _WRONG_LAST_SEQUENCE else Refused
            raise kind(f"the broker would not store it: {error.get('description')}")
        return int(answer["seq"])

    async def subscribe(
        self, subject: str, handler: Callable[[Incoming], None]
    ) -> Callable[[], Awaitable[None]]:
        """Call `handler` for each message, in order. Returns a function that ends the subscription."""

        async def deliver(message: Msg) -> None:
            call(handler, Incoming(message.subject, message.data, message.headers or {}, message.reply))

        async def unsubscribe() -> None:
            with self.translating():
                await subscription.unsubscribe()

        with self.translating():
            subscription = await self.nats.subscribe(subject, cb=deliver)
        return unsubscribe

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except (nats.errors.NoRespondersError, nats.js.errors.ServiceUnavailableError):
            raise NoResponders(f"the broker at {self.address} is up, but the scheduler is not") from None
        except nats.js.errors.APIError as error:
            raise Refused(f"the broker refused a request: {error.description}") from None
        except (OSError, nats.errors.Error):
            # A refused permission looks like a timeout: the reason arrives separately.
            if "permissions violation" in str(self._last_error).lower():
                raise Refused(f"these credentials do not allow that ({self._last_error})") from None
            raise Unreachable(f"the cluster at {self.address} did not answer") from None

    def _check_size(self, data: bytes) -> None:
        limit = self.nats.max_payload - _HEADER_ROOM_BYTES
        if len(data) > limit:
            raise Refused(f"a message of {len(data)} bytes is over the broker's limit of {limit}")

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error

    async def _on_close(self) -> None:
        self.closed.set()


def call(handler: Callable[[_T], None], message: _T) -> None:
    """nats-py swallows what a handler raises. Hand it to the event loop, like any callback's error."""
    try:
        handler(message)
    except Exception as error:
        asyncio.get_running_loop().call_exception_handler({"message": "handler failed", "exception": error})
