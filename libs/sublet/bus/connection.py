"""One connection to the broker.

A connection never reconnects and never buffers. When it ends, its user starts a new session from
what is stored, so that recovery and start-up are the same code.
"""

import asyncio
import json
import logging
import math
import random
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple, Self, TypeVar

import nats.aio.client
import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from sublet.contracts.credentials import Credentials
from sublet.errors import SubletError, Unreachable

_T = TypeVar("_T")

MESSAGE_ID = "Nats-Msg-Id"
CONNECT_SECONDS = 1.0
_HEAD_START_SECONDS = 0.2
_RELOAD_SECONDS = 0.02
# The broker closes the connection of a client that sends more than its limit, headers included.
_HEADER_ROOM_BYTES = 1024
# The broker has one error code for every failed write. Only these words tell a lack of room from a fault that passes.
_NO_ROOM = ("resources", "maximum", "no space", "quota")
_WRONG_LAST_SEQUENCE = (10071, 10164)

# nats-py reads 32 KiB at a time, which makes a large message slow.
nats.aio.client.DEFAULT_BUFFER_SIZE = 2**20


# asyncio says this whenever a connection that nats-py upgraded to TLS is closed. It means nothing.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))


class NoResponders(Unreachable):
    """The broker is there, but nothing listens on the subject. The request had no effect."""


class Refused(SubletError):
    """The broker answered, and said no. Nothing was stored."""


class Full(Refused):
    """A stream or the disk is full."""


class Fenced(Refused):
    """Somebody else has written to the stream."""


class Incoming(NamedTuple):
    subject: str
    data: bytes
    headers: Mapping[str, str]
    reply: str


def is_premature(acknowledgement: Mapping[str, object]) -> bool:
    """A cluster answers a repeat with the sequence number 0 while the first copy is not yet stored, and may never be."""
    return "error" not in acknowledgement and not acknowledgement.get("seq")


def addresses(credentials: Credentials) -> str:
    return ", ".join(url.partition("://")[2] for url in credentials.urls)


@cache
def _tls_context(ca: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cadata=ca)
    except (ssl.SSLError, TypeError):
        raise Refused("the certificate in the credentials file is damaged; get a fresh copy") from None


class _Client(Client):
    async def _close(self, status: int, do_cbs: bool = True) -> None:
        """nats-py writes what it has buffered to a broken connection, and then fails to report it closed."""
        try:
            await super()._close(status, do_cbs)
        except (OSError, RuntimeError):
            if do_cbs and self._closed_cb:
                await self._closed_cb()


class Bus:
    def __init__(self, url: str, replicas: int) -> None:
        self.nats = _Client()
        self.address = url.partition("://")[2]
        self.replicas = replicas
        self.closed = asyncio.Event()
        self._last_error: Exception | None = None

    @classmethod
    async def connect(cls, credentials: Credentials, name: str, seconds: float = CONNECT_SECONDS) -> Self:
        """Connect to any of the brokers. Each gets a head start on the next, so a dead one costs little."""
        urls = random.sample(credentials.urls, len(credentials.urls))
        dials = [
            asyncio.ensure_future(cls._dial(url, credentials, name, turn * _HEAD_START_SECONDS, seconds))
            for turn, url in enumerate(urls)
        ]
        bus, refusal = None, None
        try:
            for dial in asyncio.as_completed(dials):
                try:
                    return (bus := await dial)
                except Refused as error:
                    refusal = error
                except Unreachable:
                    continue
            raise refusal or Unreachable(f"no broker answers at {addresses(credentials)}")
        finally:
            for task in dials:
                task.cancel()
            for spare in await asyncio.gather(*dials, return_exceptions=True):
                if isinstance(spare, Bus) and spare is not bus:
                    await spare.close()

    @classmethod
    async def _dial(cls, url: str, credentials: Credentials, name: str, delay: float, seconds: float) -> Self:
        """Log in after a delay, trying twice: a broker that is reloading its accounts turns logins away."""
        await asyncio.sleep(delay)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        try:
            return await cls._log_in(url, credentials, name, seconds)
        except (Unreachable, Refused):
            if deadline - loop.time() < seconds / 2:
                raise
        await asyncio.sleep(_RELOAD_SECONDS)
        return await cls._log_in(url, credentials, name, deadline - loop.time())

    @classmethod
    async def _log_in(cls, url: str, credentials: Credentials, name: str, seconds: float) -> Self:
        bus = cls(url, credentials.replicas)
        try:
            async with asyncio.timeout(seconds):
                await bus.nats.connect(
                    url,
                    name=name,
                    user=credentials.user,
                    password=credentials.password,
                    tls=_tls_context(credentials.ca) if credentials.ca else None,
                    connect_timeout=math.ceil(seconds),
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    ping_interval=2,
                    max_outstanding_pings=3,
                    error_cb=bus._on_error,
                    closed_cb=bus._on_close,
                )
            if not bus.nats.is_connected:  # nats-py takes a hang-up during the login for a success
                raise ConnectionResetError
        except BaseException as error:
            await bus.close()
            if (task := asyncio.current_task()) and task.cancelling():  # nats-py can swallow a cancellation
                raise asyncio.CancelledError from None
            if "authorization" in str(error).lower():
                raise Refused(
                    f"the broker at {bus.address} refused these credentials; ask for new ones"
                ) from None
            if isinstance(error, ssl.SSLCertVerificationError | nats.errors.SecureConnWantedError):
                raise Refused(
                    f"cannot trust the broker at {bus.address} ({getattr(error, 'verify_message', 'no TLS')}); "
                    "use a credentials file of this fleet, and a host name that sublet init was given"
                ) from None
            if isinstance(error, OSError | ValueError | nats.errors.Error):
                raise Unreachable(f"no broker answers at {bus.address}") from None
            raise
        return bus

    async def survey(self, subject: str, expected: int, seconds: float) -> list[bytes]:
        """Send a request that several may answer, and collect the answers until all have come or time is up."""
        answers: list[bytes] = []
        inbox = self.nats.new_inbox()
        await self.subscribe(inbox, lambda message: answers.extend([message.data] if message.data else []))
        with self.translating():
            await self.nats.publish(subject, reply=inbox)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(answers) < expected:
                    await asyncio.sleep(0.002)
        return answers

    @property
    def authenticated(self) -> bool:
        """Whether the broker turns away clients that have no credentials."""
        return bool(self.nats._server_info.get("auth_required"))

    @property
    def own_address(self) -> str:
        """This host's address on the network that leads to the broker."""
        writer = getattr(self.nats._transport, "_io_writer", None)
        return str(writer.get_extra_info("sockname")[0]) if writer else "127.0.0.1"

    async def close(self) -> None:
        with suppress(OSError, RuntimeError, nats.errors.Error):
            async with asyncio.timeout(CONNECT_SECONDS):
                await self.nats.close()
        # nats-py leaves these behind when its last flush fails.
        for subscription in self.nats._subs.values():
            subscription._stop_processing()
        if self.nats._transport:
            self.nats._transport.close()  # type: ignore[no-untyped-call]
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
            sent[MESSAGE_ID] = message_id
        if after is not None:
            sent["Nats-Expected-Last-Sequence"] = str(after)
        answer = json.loads(await self.request(subject, data, timeout, sent or None))
        if error := answer.get("error"):
            if any(word in str(error.get("description")) for word in _NO_ROOM):
                raise Full(f"the broker has no room ({error.get('description')})")
            if error.get("code") == 503:
                raise Unreachable(f"the cluster cannot store anything just now ({error.get('description')})")
            kind = Fenced if error.get("err_code") in _WRONG_LAST_SEQUENCE else Refused
            raise kind(f"the broker would not store it: {error.get('description')}")
        if is_premature(answer):
            raise Unreachable("the cluster is still storing an earlier copy of it")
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

    async def flush(self) -> None:
        """Wait until the broker has read all that was sent."""
        with self.translating():
            for _ in range(2):  # nats-py writes its ping ahead of whatever it still has buffered
                await self.nats.flush()

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Turn nats-py's errors into `Unreachable` and `Refused`."""
        try:
            yield
        except (nats.errors.NoRespondersError, nats.js.errors.ServiceUnavailableError):
            raise NoResponders(
                f"the broker at {self.address} is up, but nothing serves this request"
            ) from None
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
    """Call a handler, and give any error to the event loop as a callback's, since nats-py would swallow it."""
    try:
        handler(message)
    except Exception as error:
        asyncio.get_running_loop().call_exception_handler({"message": "handler failed", "exception": error})
