"""Keeping a service connected to the broker. A session is its work on one connection."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from sublet.bus.connection import Bus, Refused
from sublet.contracts.credentials import Credentials
from sublet.errors import Unreachable
from sublet.host.event_loop import first_of

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 3.0
_FIRST_RETRY_SECONDS = 0.05
_LAST_RETRY_SECONDS = 1.0


@asynccontextmanager
async def connected(credentials: Credentials, name: str) -> AsyncIterator[Bus]:
    bus = await Bus.connect(credentials, name, _CONNECT_SECONDS)
    try:
        yield bus
    finally:
        await bus.close()


async def stay_connected(
    credentials: Credentials | None,
    name: str,
    session: Callable[[Bus], Coroutine[Any, Any, None]],
    quietly: bool = False,
) -> None:
    """Run `session` on a connection until either fails, then again on a new one, for ever."""
    if credentials is None:  # a node can do without a broker
        return await asyncio.Future()
    loop = asyncio.get_running_loop()
    delay, last_logged = _FIRST_RETRY_SECONDS, ""
    while True:
        began = loop.time()
        try:
            async with connected(credentials, name) as bus:
                await first_of(session(bus), bus.closed.wait())
            problem = "the connection closed"
        except (Unreachable, Refused) as error:
            problem = str(error)
        if loop.time() - began > 2 * _LAST_RETRY_SECONDS:
            delay, last_logged = _FIRST_RETRY_SECONDS, ""
        if problem != last_logged and not quietly:
            log.warning("off the bus", extra={"error": problem})
            last_logged = problem
        await asyncio.sleep(delay)
        delay = min(delay * 2, _LAST_RETRY_SECONDS)
