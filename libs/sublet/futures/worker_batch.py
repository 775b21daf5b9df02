"""The tasks that a worker was given in one message. Its main thread runs them, and its uplink may cut them short."""

import threading
import time
from collections import deque
from typing import NamedTuple

from sublet.futures.protocol import PIECE_BYTES, Keep, Piece, Work

# No task waits longer than this behind another on the same worker, and no result is held longer.
SECONDS = 0.02
_MOST = 64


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
        self.wanted = 1

    def goes_on_after(self, done: Done) -> bool:
        """If so, `call` is the next task's. If not, this result is the batch's last."""
        with self._lock:
            self._result_bytes += len(done.result)
            if done.spent or self._result_bytes > PIECE_BYTES or not self._waiting:
                each = (time.perf_counter() - self._began) / (len(self._earlier) + 1)
                self.call, self.wanted = b"", max(1, min(int(SECONDS / 2 / each), _MOST))
                return False
            self._earlier.append(Piece(self._task, 0, done.result))
            following = self._waiting.popleft()
            self._task, self.call = following.task, following.data
            return True

    def cut(self) -> Keep:
        with self._lock:
            self._waiting.clear()
            return Keep(tuple(self._earlier), self._task)
