"""What the node's API and the gateway share: routes, authentication, errors and the OpenAPI document."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
import uvicorn
from msgspec import Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from sublet import __version__
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.daemon.main import Context
from sublet.errors import JobNotFound, JobRejected, SubletError, Unreachable
from sublet.host import tcp_listener
from sublet.host.event_loop import first_of

MAX_BODY_BYTES = 2**20
_BODY_SECONDS = 10
_MAX_CONNECTIONS = 1024
_JSON = "application/json"


class Problem(Struct):
    error: str


class Endpoint(NamedTuple):
    """One HTTP route. Its handler takes the request and the decoded body, and returns a `reply` or a `Response`."""

    method: str
    path: str
    summary: str
    handler: Callable[[Request, Any], Awaitable[object]]
    reply: Any = str
    body: Any = None
    query: tuple[str, ...] = ()
    status: int = 200
    # If set, the handler checks the token and reads the body itself.
    unguarded: bool = False
    # Whether it is part of the API, and so of the OpenAPI document.
    listed: bool = True


def timestamp(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).isoformat().replace("+00:00", "Z")


def from_a_browser(request: Request) -> bool:
    """Whether a web page sent this. A page can make a browser call loopback, but cannot hide that it did."""
    return "origin" in request.headers or request.headers.get("sec-fetch-site", "none") != "none"


def unauthorized(advice: str = "send auth_token as: Authorization: Bearer TOKEN") -> HTTPException:
    return HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


def authorize(request: Request, token: str | None) -> None:
    """Check the token. With none configured, the listener is on loopback and serves this machine's own programs."""
    header = request.headers.get("host", "")
    host = header.rpartition(":")[0].strip("[]") or header
    if token and not tcp_listener.has_bearer_token(request.headers.get("authorization"), token):
        raise unauthorized()
    if not token and (from_a_browser(request) or not tcp_listener.is_loopback(host)):
        raise HTTPException(403, "with no auth_token, only programs that ask for localhost are served")


def not_valid(what: str, error: Exception) -> HTTPException:
    return HTTPException(400, f"the {what} is not valid: {ascii(str(error))[1:-1][:300]}")


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, "the body is over 1 MiB")
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the body did not arrive") from None
    return bytes(body)


def _json(data: object, status: int, headers: Any = None) -> Response:
    return Response(encode(data) + b"\n", status, headers, _JSON)


def _route(endpoints: Sequence[Endpoint], token: str | None) -> Route:
    async def handle(request: Request) -> Response:
        endpoint = next(it for it in endpoints if it.method == request.method.replace("HEAD", "GET"))
        body = None
        if not endpoint.unguarded:
            authorize(request, token)
            if endpoint.body:
                try:
                    body = msgspec.json.decode(await read_body(request), type=endpoint.body)
                except DECODE_ERRORS as error:
                    raise not_valid("body", error) from None
        reply = await endpoint.handler(request, body)
        if isinstance(reply, str):
            return PlainTextResponse(reply, endpoint.status)
        return reply if isinstance(reply, Response) else _json(reply, endpoint.status)

    return Route(endpoints[0].path, handle, methods=[it.method for it in endpoints])


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json(Problem(error.detail), error.status_code, error.headers)
    codes = {JobNotFound: 404, JobRejected: 422, Unreachable: 503}
    status = next((code for kind, code in codes.items() if isinstance(error, kind)), 400)
    return _json(Problem(str(error)), status)


def openapi(title: str, endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    used = [kind for it in endpoints for kind in (it.body, it.reply) if kind]
    kinds = list(dict.fromkeys([Problem, *used]))
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")

    # Python's end of text is `\Z`. JSON Schema's patterns are JavaScript's, in which it is `$`.
    components = msgspec.json.decode(msgspec.json.encode(components).replace(rb'\\Z"', b'$"'))

    def content(kind: Any) -> dict[str, Any]:
        return {"content": {"text/plain" if kind is str else _JSON: {"schema": schemas[kinds.index(kind)]}}}

    paths: dict[str, dict[str, Any]] = {}
    for it in endpoints:
        paths.setdefault(it.path, {})[it.method.lower()] = {
            "summary": it.summary,
            "parameters": [{"name": name, "in": "query", "schema": {"type": "string"}} for name in it.query],
            **({"requestBody": {"required": True, **content(it.body)}} if it.body else {}),
            "responses": {
                str(it.status): {"description": "Done", **content(it.reply)},
                "default": {"description": "What was wrong", **content(Problem)},
            },
            "security": [{"token": []}, *([{}] if it.unguarded else [])],
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": __version__},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `sublet.daemon.main` handles signals

    async def main_loop(self) -> None:
        """Sleep until cancelled. uvicorn's own wakes ten times a second, to refresh a header that is not sent."""
        await asyncio.Future()


async def serve(
    context: Context, title: str, setting: str, address: str, endpoints: Sequence[Endpoint]
) -> None:
    token = context.config.token()
    host, port = tcp_listener.split_address(address)
    tcp_listener.required_token(setting, host, token)

    async def healthy(*_: object) -> str:
        return "ok"

    async def describe(*_: object) -> dict[str, Any]:
        return openapi(title, [it for it in every if it.listed])

    every = [
        *endpoints,
        Endpoint("GET", "/healthz", "Whether the service answers", healthy, unguarded=True),
        Endpoint("GET", "/openapi.json", "This document", describe, dict[str, Any], unguarded=True),
    ]
    app = Starlette(
        routes=[_route([it for it in every if it.path == path], token) for path in {it.path for it in every}],
        exception_handlers={HTTPException: _error_response, SubletError: _error_response},
    )
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        date_header=False,
        limit_concurrency=_MAX_CONNECTIONS,
    )
    sock = tcp_listener.bind(host, port, or_any=context.personal)
    url = tcp_listener.url_of(sock)
    context.ready(url=url, metrics_url=f"{url}/metrics")
    await first_of(_Server(config).serve([sock]), context.stopping.wait())
