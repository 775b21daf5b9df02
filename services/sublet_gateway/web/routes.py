"""The web page's routes: its files, and the streams that keep it live. They are no part of the API."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from sublet.accounting import report
from sublet.client.aio import AsyncClient
from sublet.contracts.jobs import Job
from sublet.daemon.http import Endpoint, not_valid
from sublet.host.event_loop import first_of
from sublet_gateway.web import panels
from sublet_gateway.web.data import PageData, View
from sublet_gateway.web.sessions import Session, Sessions
from sublet_gateway.web.sse import Emit, EventStream

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_CLOSING_SECONDS = 1

_Source = Callable[[Request, Session, Emit], Coroutine[Any, Any, None]]


class PageRoutes:
    def __init__(
        self, client: AsyncClient, sessions: Sessions, trace_url: str | None, stopping: asyncio.Event
    ) -> None:
        self._page_data = PageData(client)
        self._sessions = sessions
        self._trace_url = trace_url
        self._stopping = stopping
        self._streams: set[asyncio.Task[Any]] = set()

    def endpoints(self) -> list[Endpoint]:
        route = partial(Endpoint, unguarded=True, listed=False)
        files = {f"/static/{it.name}": it for it in _STATIC.iterdir() if it.suffix in _TYPES}
        return [
            *(
                route("GET", path, "A file of the page", partial(_file, file))
                for path, file in (files | {"/": _STATIC / "index.html"}).items()
            ),
            route("GET", "/page/fleet", "Every panel, as it changes", partial(self._stream, self._fleet)),
            route("GET", "/page/job", "One job and its output", partial(self._stream, self._job)),
            route("POST", "/page/cancel", "Cancel a job", self._cancel),
            route("GET", "/page/report.csv", "The whole report", self._csv),
        ]

    async def closed(self) -> None:
        """Wait for the streams to end, as each does once the service is stopping."""
        if self._streams:
            await asyncio.wait(self._streams, timeout=_CLOSING_SECONDS)

    async def _stream(self, source: _Source, request: Request, _: object) -> Response:
        async def run(emit: Emit) -> None:
            async with self._sessions.admit(request) as session:
                await source(request, session, emit)

        if task := asyncio.current_task():
            self._streams.add(task)
            task.add_done_callback(self._streams.discard)
        return EventStream(lambda emit: first_of(run(emit), self._stopping.wait()))

    async def _fleet(self, request: Request, session: Session, emit: Emit) -> None:
        """Stream every panel. Any failure ends the stream; the page then connects again, and its token is checked again."""
        page_data, view = self._page_data, _view(request)
        await emit("hello", {"caller": session.caller, "trace_url": self._trace_url, "now": time.time()})

        async def poll(name: str, seconds: float, fetch: Callable[[], Awaitable[object]]) -> None:
            sent = None
            while True:
                if (data := await fetch()) != sent:
                    await emit(name, sent := data)
                await asyncio.sleep(seconds)

        layout = None

        async def states() -> str:
            nonlocal layout
            fleet = await page_data.fleet()
            if fleet.layout != layout:
                await emit("layout", layout := fleet.layout)
            return fleet.states

        async def hours() -> object:
            return panels.hours(await page_data.report(session, view))

        await first_of(
            poll("states", 0.5, states),
            poll("jobs", 0.5, lambda: page_data.jobs(session, view)),
            poll("lanes", 2, lambda: page_data.lanes(session, view)),
            poll("hours", 2, hours),
            poll("health", 2, lambda: page_data.health(view)),
            poll("violations", 2, lambda: page_data.violations(session)),
        )

    async def _job(self, request: Request, session: Session, emit: Emit) -> None:
        job = await session.client.job(request.query_params.get("id", ""))
        await emit("job", panels.job_detail(job))
        async with aclosing(session.client.watch(job.id)) as updates:
            async for item in updates:
                if isinstance(item, Job):
                    await emit("job", panels.job_detail(item))
                else:
                    await emit("log", (item.stream, item.text))
        await emit("end", None)

    async def _cancel(self, request: Request, _: object) -> list[str]:
        async with self._sessions.admit(request) as session:
            job = await session.client.job(request.query_params.get("id", ""))
            return await session.client.cancel(job.id, reason="from the web page")

    async def _csv(self, request: Request, _: object) -> Response:
        async with self._sessions.admit(request) as session:
            whole = await self._page_data.report(session, _view(request))
        return Response(await asyncio.to_thread(report.as_csv, whole), 200, _HEADERS, "text/csv")


async def _file(file: Path, *_: object) -> Response:
    return Response(file.read_bytes(), 200, _HEADERS, _TYPES[file.suffix])


def _view(request: Request) -> View:
    try:
        return msgspec.convert(dict(request.query_params), View, strict=False)
    except msgspec.ValidationError as error:
        raise not_valid("query", error) from None
