"""A worker's side of the conversation. It runs in a thread, so that it goes on while a task does."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from sublet.bus.connection import NoResponders, addresses
from sublet.client.connection import ClusterConnection
from sublet.errors import SubletError
from sublet.futures import protocol, worker_batch
from sublet.futures.encryption import Cipher, nonce_of
from sublet.futures.protocol import PIECE_BYTES, Dismissed, Fetch, Next, Piece, Ping, Request, Ticket, Work

_ANSWER_SECONDS = 2.0
_PIECE_SECONDS = 10.0
_RETRY_SECONDS = 0.1
_PING_SECONDS = 1.0
# How long the broker must say that the executor is not there. It may be connecting again.
_GONE_SECONDS = 10.0
# How long a worker goes on with no answer at all: before it has ever reached a broker, and after.
_FIRST_CONTACT_SECONDS = 20.0
_OUTAGE_SECONDS = 300.0


Execute = Callable[[worker_batch.WorkerBatch], asyncio.Future[worker_batch.Done]]


class Leave(Exception):
    def __init__(self, code: int, why: str = "") -> None:
        self.code, self.why = code, why


class WorkerConnection:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._line = ClusterConnection(None, None, ticket.credentials)
        self._cipher = Cipher(ticket.key)
        self._job_id, self._attempt = os.environ["SUBLET_JOB_ID"], int(os.environ["SUBLET_ATTEMPT"])
        self._rank = int(os.environ.get("RANK", 0)) if ticket.gang else 0

    async def serve(self, execute: Execute) -> None:
        """Until it is time to go, which it says by raising `Leave`."""
        jobs = [asyncio.create_task(self._work(execute)), asyncio.create_task(self._mind_the_executor())]
        done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def _work(self, execute: Execute) -> None:
        asked = Next()
        while True:
            work = await self._insist(asked, _ANSWER_SECONDS)
            if not isinstance(work, Work):
                asked = Next()
                continue
            asked = await self._do(work, execute)
            if self._ticket.gang:
                await self._insist(asked, _ANSWER_SECONDS)
                raise Leave(int(asked.failed))

    async def _do(self, work: Work, execute: Execute) -> Next:
        """The last piece of the last result goes with the request for more."""
        tasks = worker_batch.WorkerBatch(work, await self._download(work))
        running = execute(tasks)
        if work.extras:
            await asyncio.wait([running], timeout=worker_batch.SECONDS)
        kept = tasks.cut()
        earlier = kept.earlier
        if work.extras and not (running.done() and len(running.result().result) <= PIECE_BYTES):
            await self._insist(kept, _ANSWER_SECONDS)
            earlier = ()
        done = await running
        return Next(
            await self._upload(kept.task, done.result), done.failed, done.spent, earlier, tasks.wanted
        )

    async def _download(self, work: Work) -> bytes:
        pieces = [work.first.data]
        for offset in range(PIECE_BYTES, work.size, PIECE_BYTES):
            piece = await self._insist(Fetch(work.first.task, offset), _PIECE_SECONDS)
            assert isinstance(piece, Piece), "a task is taken away only by dismissing its worker"
            pieces.append(piece.data)
        return b"".join(pieces)

    async def _upload(self, task: int, result: bytes) -> Piece:
        """All but the last piece, which it returns."""
        *offsets, last = range(0, len(result), PIECE_BYTES)
        for offset in offsets:
            await self._insist(Piece(task, offset, result[offset : offset + PIECE_BYTES]), _PIECE_SECONDS)
        return Piece(task, last, result[last:])

    async def _mind_the_executor(self) -> None:
        loop = asyncio.get_running_loop()
        silent = absent = 0.0
        limit = _FIRST_CONTACT_SECONDS
        while True:
            began = loop.time()
            try:
                await self._line.bus()
                limit = _OUTAGE_SECONDS
                await self._ask(Ping(), _ANSWER_SECONDS)
                silent = absent = 0
            except SubletError as error:
                # Capped, since a task that holds the GIL stops this thread but not the clock.
                silent += min(loop.time() - began, _ANSWER_SECONDS) + _PING_SECONDS
                absent = absent + _PING_SECONDS if isinstance(error, NoResponders) else 0
                if absent >= _GONE_SECONDS:
                    raise Leave(protocol.ABANDONED, "the program that started this worker has gone") from None
                if silent >= limit:
                    raise Leave(protocol.ABANDONED, self._advice(error)) from None
                await self._line.move_on()
            await asyncio.sleep(_PING_SECONDS)

    def _advice(self, error: SubletError) -> str:
        return (
            f"this worker cannot reach its executor ({str(error).partition(';')[0]}); it must be able to "
            f"connect to {addresses(self._ticket.credentials)}, which in a sandbox takes guests.network"
        )

    async def _insist(self, question: protocol.Question, seconds: float) -> protocol.Reply:
        loop = asyncio.get_running_loop()
        while True:
            began = loop.time()
            with suppress(SubletError):
                return await self._ask(question, seconds)
            await asyncio.sleep(began + _RETRY_SECONDS - loop.time())

    async def _ask(self, question: protocol.Question, seconds: float) -> protocol.Reply:
        sealed = self._cipher.close(Request(self._job_id, self._attempt, self._rank, question))
        answer = await (await self._line.bus()).request(self._ticket.subject, sealed, seconds)
        reply = self._cipher.open_reply(answer, nonce_of(sealed))
        if reply is None:
            raise SubletError("something else answered")
        if isinstance(reply, Dismissed):
            raise Leave(0)
        return reply
