"""Who is at the page. Each has a login of their own to the broker, which decides what they see."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from starlette.exceptions import HTTPException

from sublet.auth import web_tokens
from sublet.bus.connection import Refused
from sublet.client.aio import AsyncClient
from sublet.contracts.credentials import Credentials
from sublet.contracts.scheduler_api import Caller
from sublet.host import tcp_listener

_LOGINS_AT_ONCE = 8
# A fetch that browsers share may still be using the connection of the request that began it.
_LINGER_SECONDS = 60


class Session(NamedTuple):
    client: AsyncClient
    caller: Caller


class Sessions:
    """A user's requests share a connection, which is closed a while after the last of them."""

    def __init__(self, own: AsyncClient, credentials: Credentials, token: str) -> None:
        self._own = own
        self._credentials = credentials
        self._token = token
        self._clients: dict[Credentials, AsyncClient] = {}
        self._requests: Counter[Credentials] = Counter()
        self._leaving: set[asyncio.Task[None]] = set()
        self._door = asyncio.Semaphore(_LOGINS_AT_ONCE)

    @asynccontextmanager
    async def admit(self, authorization: str) -> AsyncIterator[Session]:
        if tcp_listener.bears(authorization, self._token):
            yield Session(self._own, await self._own.caller())
            return
        scheme, _, token = authorization.partition(" ")
        login = (
            web_tokens.credentials_in(token.strip(), self._credentials)
            if scheme.lower() == "bearer"
            else None
        )
        if login is None:
            raise _turned_away()
        client = self._clients.setdefault(login, AsyncClient(credentials=login))
        self._requests[login] += 1
        linger = 0
        try:
            try:
                async with self._door:
                    caller = await client.caller()
            except Refused:
                raise _turned_away() from None
            linger = _LINGER_SECONDS
            yield Session(client, caller)
        finally:
            self._leaving.add(task := asyncio.create_task(self._leave(login, linger)))
            task.add_done_callback(self._leaving.discard)

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    async def _leave(self, login: Credentials, after_seconds: float) -> None:
        await asyncio.sleep(after_seconds)
        self._requests[login] -= 1
        if not self._requests[login]:
            del self._requests[login]
            await self._clients.pop(login).close()


def _turned_away() -> HTTPException:
    return HTTPException(
        401, "this token was not accepted; get yours with: sublet web", {"WWW-Authenticate": "Bearer"}
    )
