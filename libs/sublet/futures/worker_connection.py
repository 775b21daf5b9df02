"""A worker's connection to its `Executor`. It has its own thread, so that it works while a task runs."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from sublet.bus.connection import NoResponders, addresses
from sublet.client.connection import ClusterConnection
from sublet.errors import SubletError
from sublet.futures import protocol
from sublet.futures.encryption import Cipher, nonce_of
from sublet.futures.protocol import ABANDONED, PIECE_BYTES, Fetch, Next, Piece, Ping, Request, Ticket, Work
from sublet.futures.worker_batch import BATCH_SECONDS, Done, WorkerBatch

_ANSWER_SECONDS = 2.0
_PIECE_SECONDS = 10.0
_RETRY_SECONDS = 0.1
_PING_SECONDS = 1.0
# How long the broker must report no `Executor` before the worker exits. It may only be reconnecting.
_GONE_SECONDS = 10.0
# How long a worker goes on with no answer at all: before it has ever reached a broker, and after.
_FIRST_CONTACT_SECONDS = 20.0
_OUTAGE_SECONDS = 300.0

Execute = Callable[[WorkerBatch], asyncio.Future[Done]]


class WorkerExit(Exception):
    def __init__(self, code: int, reason: str = "") -> None:
        self.code, self.reason = code, reason


class WorkerConnection:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._cluster = ClusterConnection(None, None, ticket.credentials)
        self._cipher = Cipher(ticket.key)
        self._job_id, self._attempt = os.environ["SUBLET_JOB_ID"], int(os.environ["SUBLET_ATTEMPT"])
        self._rank = int(os.environ.get("RANK", 0)) if ticket.gang else 0

    async def serve(self, execute: Execute) -> None:
        """Fetch and run tasks. Raises `WorkerExit` when the worker should exit."""
        loops = [asyncio.create_task(self._work(execute)), asyncio.create_task(self._watch_executor())]
        done, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def _work(self, execute: Execute) -> None:
        asked = Next()
        while True:
            work = await self._request(asked)
            if not isinstance(work, Work):
                asked = Next()
                continue
            asked = await self._run_batch(work, execute)
            if self._ticket.gang:
                await self._request(asked)
                raise WorkerExit(int(asked.failed))

    async def _run_batch(self, work: Work, execute: Execute) -> Next:
        """Run a batch, and return the request for more work, which carries the last piece of the last result."""
        batch = WorkerBatch(work, await self._download(work))
        running = execute(batch)
        if work.extras:
            await asyncio.wait([running], timeout=BATCH_SECONDS)
        kept = batch.cut()
        earlier = kept.earlier
        if work.extras and not (running.done() and len(running.result().result) <= PIECE_BYTES):
            await self._request(kept)
            earlier = ()
        done = await running
        last = await self._upload(kept.task, done.result)
        return Next(last, done.failed, done.spent, earlier, batch.batch_size)

    async def _download(self, work: Work) -> bytes:
        pieces = [work.first.data]
        for offset in range(PIECE_BYTES, work.size, PIECE_BYTES):
            piece = await self._request(Fetch(work.first.task, offset), _PIECE_SECONDS)
            assert isinstance(piece, Piece), "a task is taken away only by stopping its worker"
            pieces.append(piece.data)
        return b"".join(pieces)

    async def _upload(self, task: int, result: bytes) -> Piece:
        """Upload every piece of a result but the last, and return the last."""
        *offsets, last = range(0, len(result), PIECE_BYTES)
        for offset in offsets:
            await self._request(Piece(task, offset, result[offset : offset + PIECE_BYTES]), _PIECE_SECONDS)
        return Piece(task, last, result[last:])

    async def _watch_executor(self) -> None:
        """Ping the `Executor`, and raise `WorkerExit` if it has gone or cannot be reached."""
        loop = asyncio.get_running_loop()
        silent = absent = 0.0
        limit = _FIRST_CONTACT_SECONDS
        while True:
            began = loop.time()
            try:
                await self._cluster.bus()
                limit = _OUTAGE_SECONDS
                await self._request_once(Ping(), _ANSWER_SECONDS)
                silent = absent = 0
            except SubletError as error:
                # Capped, since a task that holds the GIL stops this thread but not the clock.
                silent += min(loop.time() - began, _ANSWER_SECONDS) + _PING_SECONDS
                absent = absent + _PING_SECONDS if isinstance(error, NoResponders) else 0
                if absent >= _GONE_SECONDS:
                    raise WorkerExit(ABANDONED, "the program that started this worker has gone") from None
                if silent >= limit:
                    raise WorkerExit(ABANDONED, self._unreachable_message(error)) from None
                await self._cluster.move_on()
            await asyncio.sleep(_PING_SECONDS)

    def _unreachable_message(self, error: SubletError) -> str:
        return (
            f"this worker cannot reach its executor ({str(error).partition(';')[0]}); it must be able to "
            f"connect to {addresses(self._ticket.credentials)}, which in a sandbox takes guests.network"
        )

    async def _request(self, body: protocol.RequestBody, seconds: float = _ANSWER_SECONDS) -> protocol.Reply:
        loop = asyncio.get_running_loop()
        while True:
            began = loop.time()
            with suppress(SubletError):
                return await self._request_once(body, seconds)
            await asyncio.sleep(began + _RETRY_SECONDS - loop.time())

    async def _request_once(self, body: protocol.RequestBody, seconds: float) -> protocol.Reply:
        encrypted = self._cipher.encrypt(Request(self._job_id, self._attempt, self._rank, body))
        answer = await (await self._cluster.bus()).request(self._ticket.subject, encrypted, seconds)
        reply = self._cipher.decrypt_reply(answer, nonce_of(encrypted))
        if reply is None:
            raise SubletError("something else answered")
        if isinstance(reply, protocol.Exit):
            raise WorkerExit(0)
        return reply
