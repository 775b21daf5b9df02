"""A relay's connection to the `Executor`, through the broker."""

import asyncio
from contextlib import suppress

from sublet.bus.connection import NoResponders
from sublet.client.connection import ClusterConnection
from sublet.contracts.relay import Relayed
from sublet.errors import SubletError
from sublet.futures.encryption import Cipher, nonce_of
from sublet_executor.relay.order import Order
from sublet_worker.protocol import ABANDONED

_ANSWER_SECONDS = 2.0
_RETRY_SECONDS = 0.1
_PING_SECONDS = 1.0
# How long the broker must report no `Executor` before the worker exits. It may only be reconnecting.
_GONE_SECONDS = 10.0
# How long a worker goes on with no answer at all: before its relay has ever reached a broker, and after.
_FIRST_CONTACT_SECONDS = 20.0
_OUTAGE_SECONDS = 300.0


class Ended(Exception):
    """The lease's workers must exit."""

    def __init__(self, code: int, reason: str = "") -> None:
        self.code, self.reason = code, reason


class Uplink:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._cluster = ClusterConnection(None, None, order.credentials)
        self._cipher = Cipher(order.ticket.key)

    async def request(self, data: bytes, seconds: float) -> bytes:
        """Repeat a request until it is answered. Raises `Ended`."""
        loop = asyncio.get_running_loop()
        while True:
            began = loop.time()
            with suppress(SubletError):
                return await self._request_once(data, seconds)
            await asyncio.sleep(began + _RETRY_SECONDS - loop.time())

    async def watch(self) -> None:
        """Ping the `Executor`, and raise `Ended` if it has gone, cannot be reached or does not want the worker."""
        loop = asyncio.get_running_loop()
        silent = absent = 0.0
        limit = _FIRST_CONTACT_SECONDS
        while True:
            began = loop.time()
            try:
                await self._cluster.bus()
                limit = _OUTAGE_SECONDS
                await self._request_once(b"", _ANSWER_SECONDS)
                silent = absent = 0
            except SubletError as error:
                # Capped, since a busy host can stall this process but not the clock.
                silent += min(loop.time() - began, _ANSWER_SECONDS) + _PING_SECONDS
                absent = absent + _PING_SECONDS if isinstance(error, NoResponders) else 0
                if absent >= _GONE_SECONDS:
                    raise Ended(ABANDONED, "the program that started this worker has gone") from None
                if silent >= limit:
                    problem = str(error).partition(";")[0]
                    raise Ended(ABANDONED, f"this worker cannot reach its executor: {problem}") from None
                await self._cluster.move_on()
            await asyncio.sleep(_PING_SECONDS)

    async def _request_once(self, data: bytes, seconds: float) -> bytes:
        order = self._order
        encrypted = self._cipher.encrypt_request(Relayed(order.job_id, order.attempt, data))
        answer = await (await self._cluster.bus()).request(order.ticket.subject, encrypted, seconds)
        reply = self._cipher.decrypt_reply(answer, nonce_of(encrypted))
        if reply is None:
            raise SubletError("something else answered")
        if not reply:
            raise Ended(0)
        return reply
