"""Server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sublet.contracts.base import encode
from sublet.errors import SubletError
from sublet.host.event_loop import first_of

# The page takes a silence of several of these for a lost connection.
_HEARTBEAT_SECONDS = 3.0
_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-accel-buffering", b"no"),
]

Emit = Callable[[str, object], Awaitable[None]]


class EventStream(Response):
    """A response that runs `source` until it returns or the browser leaves. It may raise before its first event."""

    def __init__(self, source: Callable[[Emit], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def write(body: bytes, more: bool = True) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def emit(name: str, data: object) -> None:
            await write(b"event: %s\ndata: %s\n\n" % (name.encode(), encode(data)))

        async def heartbeat() -> None:
            while True:
                await asyncio.sleep(_HEARTBEAT_SECONDS)
                if started:
                    await write(b":\n\n")

        async def until_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        try:
            await first_of(self._source(emit), heartbeat(), until_gone())
        except SubletError as error:
            if not started:
                raise
            await emit("problem", str(error))
        await write(b"", more=False)
