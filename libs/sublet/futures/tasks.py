"""Tasks, the backlog in which they wait, and their assignment to a worker."""

import heapq
from typing import NamedTuple

from sublet_worker.protocol import PIECE_BYTES, Next, Piece, Work


class Kind(NamedTuple):
    """The kind of worker that a task needs. Tasks of one kind can share workers."""

    # The encoded submission that starts such a worker.
    submission: bytes
    gang: bool = False
    # Its job first runs a set-up or builds an image, which may take any time.
    prepares: bool = False


class Task(NamedTuple):
    id: int
    kind: Kind
    call: bytes
    priority: float = 0
    timeout_seconds: float | None = None
    # Its worker died, perhaps because of it, so it is no longer batched with other tasks.
    suspect: bool = False
    # This keeps in memory what the call leaves out, for the worker to fetch.
    held: object = None

    @property
    def runs_alone(self) -> bool:
        return self.suspect or self.timeout_seconds is not None


class Backlog:
    """Waiting tasks, by priority and then age, so that an evicted task returns to its old place."""

    def __init__(self) -> None:
        self._tasks: dict[int, Task] = {}
        self._order: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._tasks)

    def __contains__(self, task_id: int) -> bool:
        return task_id in self._tasks

    def add(self, task: Task) -> None:
        self._tasks[task.id] = task
        heapq.heappush(self._order, (-task.priority, task.id))

    def discard(self, task_id: int) -> None:
        self._tasks.pop(task_id, None)

    def take(self, max_tasks: int) -> list[Task]:
        """Remove and return the next task, and those behind it that can be sent in the same message."""
        taken: list[Task] = []
        size = 0
        while self._tasks and len(taken) < max_tasks:
            if task := self._tasks.get(self._order[0][1]):
                size += len(task.call)
                if taken and (size > PIECE_BYTES or task.runs_alone or taken[0].runs_alone):
                    break
                taken.append(self._tasks.pop(task.id))
            heapq.heappop(self._order)
        return taken

    def clear(self) -> tuple[int, ...]:
        ids = tuple(self._tasks)
        self._tasks, self._order = {}, []
        return ids


class Assignment:
    """Tasks given to one worker. The call is sent in pieces, and each rank's result comes back in pieces.

    With `extras` it is a batch, and which task is running is unknown. The worker's next message says which.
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

    def store_last_piece(self, rank: int, asked: Next) -> bool:
        """Store the end of a rank's result. Returns False if the request does not carry it."""
        if asked.last is None or asked.last.task != self.task.id:
            return False
        self.store(rank, asked.last)
        self._ended[rank] = asked.failed
        return True

    def result(self) -> bytearray | None:
        """Rank 0's result, once it is whole."""
        return self._results[0] if 0 in self._ended else None

    def first_failure(self) -> bytearray | None:
        return next((self._results[rank] for rank, failed in self._ended.items() if failed), None)
