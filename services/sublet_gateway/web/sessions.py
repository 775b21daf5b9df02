"""Signs users in to the web page. Each gets their own login to the broker, which decides what they see."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from starlette.requests import Request

from sublet.auth import web_tokens
from sublet.bus.connection import Refused
from sublet.client.aio import AsyncClient
from sublet.contracts.credentials import Credentials
from sublet.contracts.scheduler_api import Caller
from sublet.daemon.http import unauthorized
from sublet.host import tcp_listener

_LOGINS_AT_ONCE = 8
# A fetch that browsers share may still be using the connection of the request that began it.
_LINGER_SECONDS = 60
_BAD_TOKEN = "this token was not accepted; get yours with: sublet web"


class Session(NamedTuple):
    client: AsyncClient
    caller: Caller


class Sessions:
    """The signed-in users. A user's requests share a connection, which is closed a while after the last of them."""

    def __init__(self, own: AsyncClient, credentials: Credentials, token: str) -> None:
        self._own = own
        self._credentials = credentials
        self._token = token
        self._clients: dict[Credentials, AsyncClient] = {}
        self._requests: Counter[Credentials] = Counter()
        self._releases: set[asyncio.Task[None]] = set()
        self._logins = asyncio.Semaphore(_LOGINS_AT_ONCE)

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[Session]:
        authorization = request.headers.get("authorization", "")
        if tcp_listener.has_bearer_token(authorization, self._token):
            yield Session(self._own, await self._own.caller())
            return
        scheme, _, token = authorization.partition(" ")
        login = web_tokens.credentials_in(token.strip(), self._credentials)
        if login is None or scheme.lower() != "bearer":
            raise unauthorized(_BAD_TOKEN)
        client = self._clients.setdefault(login, AsyncClient(credentials=login))
        self._requests[login] += 1
        linger = 0
        try:
            try:
                async with self._logins:
                    caller = await client.caller()
            except Refused:
                raise unauthorized(_BAD_TOKEN) from None
            linger = _LINGER_SECONDS
            yield Session(client, caller)
        finally:
            self._releases.add(task := asyncio.create_task(self._release(login, linger)))
            task.add_done_callback(self._releases.discard)

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    async def _release(self, login: Credentials, after_seconds: float) -> None:
        await asyncio.sleep(after_seconds)
        self._requests[login] -= 1
        if not self._requests[login]:
            del self._requests[login]
            await self._clients.pop(login).close()
