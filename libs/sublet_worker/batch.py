"""The tasks that a worker got in one message. The main thread runs them; the connection may cut them short."""

import threading
import time
from collections import deque
from typing import NamedTuple

from sublet_worker.protocol import PIECE_BYTES, Keep, Piece, Work

# No task waits longer than this behind another on the same worker, and no result is held back for longer.
BATCH_SECONDS = 0.02
_MAX_TASKS = 64


class Done(NamedTuple):
    result: bytes
    failed: bool
    spent: bool


class WorkerBatch:
    def __init__(self, work: Work, first_call: bytes) -> None:
        self.call = first_call
        self._task = work.first.task
        self._waiting = deque(work.extras)
        self._earlier: list[Piece] = []
        self._result_bytes = 0
        self._began = time.perf_counter()
        self._lock = threading.Lock()
        # How many tasks like these would fill half of the time allowed.
        self.batch_size = 1

    def advance(self, done: Done) -> bool:
        """Put the next task in `call`, and return True. Return False if `done` is the batch's last result."""
        with self._lock:
            self._result_bytes += len(done.result)
            if done.spent or self._result_bytes > PIECE_BYTES or not self._waiting:
                per_task = (time.perf_counter() - self._began) / (len(self._earlier) + 1)
                self.call, self.batch_size = b"", max(1, min(int(BATCH_SECONDS / 2 / per_task), _MAX_TASKS))
                return False
            self._earlier.append(Piece(self._task, 0, done.result))
            following = self._waiting.popleft()
            self._task, self.call = following.task, following.data
            return True

    def cut(self) -> Keep:
        """Drop the tasks that have not started."""
        with self._lock:
            self._waiting.clear()
            return Keep(tuple(self._earlier), self._task)
