"""A worker's requests to its `Executor`. Each raises `WorkerExit` or `ConnectionError` when the worker must exit."""

import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from sublet_worker import protocol
from sublet_worker.batch import BATCH_SECONDS, Done, WorkerBatch
from sublet_worker.boot import Link
from sublet_worker.protocol import PIECE_BYTES, Fetch, FetchPart, Next, Part, Piece, Work

_ANSWER_SECONDS = 2
_PIECE_SECONDS = 10

Execute = Callable[[WorkerBatch], Future[Done]]


class Connection:
    def __init__(self, path: str, rank: int) -> None:
        self._link = Link(path)
        self._rank = rank
        self._lock = threading.Lock()

    def request(self, body: protocol.RequestBody, seconds: int = _ANSWER_SECONDS) -> protocol.Reply:
        with self._lock:
            answer = self._link.request(pickle.dumps((self._rank, body)), seconds)
        reply: protocol.Reply = pickle.loads(answer)
        return reply

    def serve(self, execute: Execute, gang: bool) -> bool:
        """Fetch and run tasks. It returns only for a rank of a gang, with whether its one task failed."""
        asked = Next()
        while True:
            work = self.request(asked)
            if not isinstance(work, Work):
                asked = Next()
                continue
            asked = self._run_batch(work, execute)
            if gang:
                self.request(asked)
                return asked.failed

    def read(self, part: Part) -> bytes:
        if part.data is not None:
            return part.data
        return self._download(b"", part.size, lambda offset: FetchPart(part.digest, offset))

    def _run_batch(self, work: Work, execute: Execute) -> Next:
        """Run a batch, and return the request for more work, which carries the last piece of the last result."""
        call = self._download(work.first.data, work.size, lambda offset: Fetch(work.first.task, offset))
        running = execute(batch := WorkerBatch(work, call))
        del call
        if work.extras:
            with suppress(TimeoutError):
                running.result(BATCH_SECONDS)
        kept = batch.cut()
        earlier = kept.earlier
        if work.extras and not (running.done() and len(running.result().result) <= PIECE_BYTES):
            self.request(kept)
            earlier = ()
        done = running.result()
        return Next(self._upload(kept.task, done.result), done.failed, done.spent, earlier, batch.batch_size)

    def _download(self, first: bytes, size: int, ask: Callable[[int], protocol.RequestBody]) -> bytes:
        pieces = [first]
        for offset in range(len(first), size, PIECE_BYTES):
            piece = self.request(ask(offset), _PIECE_SECONDS)
            assert isinstance(piece, Piece), "a task is taken away only by stopping its worker"
            pieces.append(piece.data)
        return b"".join(pieces)

    def _upload(self, task: int, result: bytes) -> Piece:
        """Upload every piece of a result but the last, and return the last."""
        *offsets, last = range(0, len(result), PIECE_BYTES)
        for offset in offsets:
            self.request(Piece(task, offset, result[offset : offset + PIECE_BYTES]), _PIECE_SECONDS)
        return Piece(task, last, result[last:])
