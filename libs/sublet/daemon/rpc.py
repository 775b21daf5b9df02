"""The router that answers typed requests, over the bus and over Unix sockets."""

import asyncio
import logging
import socket
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from sublet import __version__
from sublet.bus.connection import Bus, Incoming, Refused
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS, Message, encode
from sublet.contracts.owner_api import Denied
from sublet.contracts.rpc import Failure, Outcome, Route
from sublet.contracts.stored import NewerRecord, check_version
from sublet.errors import JobNotFound, Unreachable
from sublet.host.event_loop import now
from sublet.host.line_socket import LineSocket

log = logging.getLogger(__name__)

_Send = Callable[[bytes], Awaitable[None]]


class Envelope(NamedTuple):
    """A handler's first argument: who sent the request, as the broker vouches, and any bytes that follow it."""

    caller: str
    admin: bool
    attachment: bytes = b""


class Limits(NamedTuple):
    # Given a caller and the clock. A request that it does not allow is refused as `too_fast`. Admins are exempt.
    rate: Callable[[str, float], bool] = lambda *_: True
    # How many requests from the bus are handled at once. The others wait in order.
    at_once: int = sys.maxsize
    # How many from the bus may be unanswered. Any more are dropped, so that a flood costs no replies.
    per_caller: int = sys.maxsize
    in_all: int = sys.maxsize


class _Tagged(msgspec.Struct):
    type: str


def as_denied(failure: Failure) -> Denied:
    """The form in which a node's services refuse."""
    return Denied(failure.error)


class Router:
    """One server's routes. `name` is how messages speak of the server, as in "the scheduler".

    A handler's unexpected error may leave state half changed, so no further request is handled and the service
    restarts. `survives_errors` is for a server whose state guards itself. `refusal` gives a failure its form on
    the wire. With `attachments`, each message is one line of JSON and then any bytes.
    """

    def __init__(
        self,
        name: str,
        routes: Iterable[Route],
        limits: Limits = Limits(),  # noqa: B008
        *,
        committed: Callable[[], Awaitable[None]] = partial(asyncio.sleep, 0),  # noqa: B008
        refusal: Callable[[Failure], Message] = lambda failure: failure,
        attachments: bool = False,
        survives_errors: bool = False,
    ) -> None:
        self.routes = {it.kind.__struct_config__.tag: it for it in routes}
        self._name = name
        self._limits = limits
        self._committed = committed
        self._refusal = refusal
        self._attachments = attachments
        self._survives_errors = survives_errors
        self._unanswered: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._broken = asyncio.Event()

    async def serve_bus(
        self, bus: Bus, *, users: str | None = None, admins: str | None = None, announce: str | None = None
    ) -> None:
        """Serve these subjects until cancelled. The broker puts the caller's name at a subject's first `*`.

        An empty message goes to `announce` once requests are taken.
        """
        limits, turns = self._limits, asyncio.Semaphore(self._limits.at_once)

        def on_message(tokens: list[str], admin: bool, message: Incoming) -> None:
            caller = subjects.name_in(message.subject, tokens.index("*")) if "*" in tokens else ""
            room = self._unanswered[caller] < limits.per_caller and len(self._tasks) < limits.in_all
            if message.reply and room:
                send = partial(bus.publish, message.reply)
                self._accept(turns, send, Envelope(caller, admin), message.data)

        subscriptions = []
        try:
            for subject, admin in ((users, False), (admins, True)):
                if subject:
                    subscriptions.append(
                        await bus.subscribe(subject, partial(on_message, subject.split("."), admin))
                    )
            if announce:
                await bus.publish(announce, b"")
            await self._broken.wait()
            raise RuntimeError(f"{self._name} failed on a request")
        finally:
            for task in self._tasks:
                task.cancel()
            with suppress(Unreachable):
                for unsubscribe in subscriptions:
                    await unsubscribe()

    def serve_connection(self, sock: socket.socket) -> None:
        """Answer a connection's lines in order. The socket's mode decides who may connect, so each is an admin."""

        async def send(reply: bytes) -> None:
            lines.send(reply)

        on_line = partial(self._accept, asyncio.Semaphore(1), send, Envelope("", admin=True))
        lines = LineSocket(sock, on_line, lambda: None)

    def _accept(self, turns: asyncio.Semaphore, send: _Send, envelope: Envelope, body: bytes) -> None:
        self._unanswered[envelope.caller] += 1
        self._tasks.add(task := asyncio.create_task(self._reply(turns, send, envelope, body)))
        task.add_done_callback(self._tasks.discard)

    async def _reply(self, turns: asyncio.Semaphore, send: _Send, envelope: Envelope, body: bytes) -> None:
        async with turns:
            try:
                reply = self._encode(await self._dispatch(envelope, body))
            except Exception as error:
                reply = self._encode(self._failure(error))
            self._unanswered[envelope.caller] -= 1
            with suppress(Unreachable):
                try:
                    await send(reply)
                except Refused as error:
                    await send(self._encode(Failure("bad_request", f"the answer cannot be sent: {error}")))

    async def _dispatch(self, envelope: Envelope, body: bytes) -> Outcome[Message]:
        if self._broken.is_set():
            raise Unreachable("it is restarting")
        if not (envelope.admin or self._limits.rate(envelope.caller, now().clock)):
            return Failure("too_fast", "you are over the limit of requests a second; slow down")
        body, _, attachment = body.partition(b"\n") if self._attachments else (body, b"", b"")
        try:
            tag = msgspec.json.decode(body, type=_Tagged).type
            route = self.routes[tag]
            check_version(body, route.kind, "it")
            request = msgspec.json.decode(body, type=route.kind)
        except (KeyError, NewerRecord):
            text = f"{self._name} runs Sublet {__version__}, which does not know this {tag[:64]!a} request"
            return Failure("bad_request", f"{text}; upgrade {self._name}")
        except DECODE_ERRORS as error:
            return Failure("bad_request", f"the request is not valid: {str(error)[:300]}")
        if route.admin and not envelope.admin:
            return Failure("forbidden", "only an admin may do that; ask one, or use the admin's credentials")
        result = route.handler(envelope._replace(attachment=attachment), request)
        outcome: Outcome[Message] = await result if isinstance(result, Awaitable) else result
        if route.commit:  # nobody is told what a crash could still take back
            await self._committed()
        return outcome

    def _encode(self, outcome: Outcome[Message]) -> bytes:
        reply, attachment = outcome if isinstance(outcome, tuple) else (outcome, b"")
        line = encode(self._refusal(reply) if isinstance(reply, Failure) else reply)
        return line + b"\n" + attachment if self._attachments else line

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, JobNotFound):
            return Failure("not_found", str(error))
        if isinstance(error, Unreachable | Refused | TimeoutError):
            return Failure("unavailable", f"{self._name} cannot answer just now ({error}); try again")
        if self._survives_errors:
            log.error("a request failed", exc_info=error)
        else:  # `sublet.daemon.main` ends the process, as it does for any callback's error
            self._broken.set()
            details = {"message": "a request failed", "exception": error}
            asyncio.get_running_loop().call_exception_handler(details)
        text = f"{self._name} failed on this request ({ascii(error)[:200]}); see its log"
        return Failure("unavailable", text)
