"""Tasks as the pool knows them: waiting in line, or on their way to a worker and back."""

import heapq
from typing import NamedTuple

from sublet.futures.protocol import PIECE_BYTES, Next, Piece, Work


class Kind(NamedTuple):
    """Tasks of one kind can share workers."""

    # The encoded submission that starts such a worker.
    submission: bytes
    gang: bool = False


class Task(NamedTuple):
    id: int
    kind: Kind
    call: bytes
    priority: float = 0
    timeout_seconds: float | None = None
    # It was among several that a worker had when it died.
    suspect: bool = False

    @property
    def goes_alone(self) -> bool:
        return self.suspect or self.timeout_seconds is not None


class Backlog:
    """Highest priority first, then oldest. So an evicted task goes back to its old place."""

    def __init__(self) -> None:
        self._tasks: dict[int, Task] = {}
        self._order: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._tasks)

    def add(self, task: Task) -> None:
        self._tasks[task.id] = task
        heapq.heappush(self._order, (-task.priority, task.id))

    def discard(self, task_id: int) -> None:
        self._tasks.pop(task_id, None)

    def take(self, most: int) -> list[Task]:
        """The next task, and those behind it that can share its message."""
        taken: list[Task] = []
        size = 0
        while self._tasks and len(taken) < most:
            if task := self._tasks.get(self._order[0][1]):
                size += len(task.call)
                if taken and (size > PIECE_BYTES or task.goes_alone or taken[0].goes_alone):
                    break
                taken.append(self._tasks.pop(task.id))
            heapq.heappop(self._order)
        return taken

    def clear(self) -> tuple[int, ...]:
        ids = tuple(self._tasks)
        self._tasks, self._order = {}, []
        return ids


class Assignment:
    """One try at a task: its call goes out in pieces, and each rank's result comes back in pieces.

    With extras it is not known which task the worker is on. Its next word makes this a run of one task.
    """

    def __init__(self, task: Task, *extras: Task) -> None:
        self.task, self.extras = task, extras
        self.tasks = {it.id: it for it in (task, *extras)}
        self._results: dict[int, bytearray] = {}
        # The ranks whose results are whole, in the order that they ended, and whether each failed.
        self._ended: dict[int, bool] = {}

    def work(self) -> Work:
        extras = tuple(Piece(task.id, 0, task.call) for task in self.extras)
        return Work(self.piece(0), len(self.task.call), extras)

    def piece(self, offset: int) -> Piece:
        return Piece(self.task.id, offset, self.task.call[offset : offset + PIECE_BYTES])

    def store(self, rank: int, piece: Piece) -> None:
        result = self._results.setdefault(rank, bytearray())
        if (piece.task, piece.offset) == (self.task.id, len(result)):
            result += piece.data

    def ends_with(self, rank: int, asked: Next) -> bool:
        if asked.last is None or asked.last.task != self.task.id:
            return False
        self.store(rank, asked.last)
        self._ended[rank] = asked.failed
        return True

    def result(self) -> bytearray | None:
        """Rank 0's."""
        return self._results[0] if 0 in self._ended else None

    def first_failure(self) -> bytearray | None:
        return next((self._results[rank] for rank, failed in self._ended.items() if failed), None)
