"""The messages between a worker and the `Executor` that started it. They travel as pickles.

The worker sends requests and the `Executor` replies. A request names its task and offset, so it is safe to
repeat, and the node's relay repeats each one until it is answered. A lost connection needs no other recovery.

A message costs more than a quick task, so a worker whose tasks are quick asks for a batch of them. If the
batch turns out slow, the worker gives back all but the task that it is running.
"""

from dataclasses import dataclass
from typing import NamedTuple

PIECE_BYTES = 256 * 1024
# The exit code of a worker that can no longer reach its `Executor`. Its task is not at fault.
ABANDONED = 213


class Part(NamedTuple):
    """Bytes that a worker may have already. Unless they are few, they are left out, and fetched by their digest."""

    digest: bytes
    size: int
    data: bytes | None


class Piece(NamedTuple):
    """Part of a task's call or result. As a request, it uploads a part of a result other than the last."""

    task: int
    offset: int
    data: bytes


@dataclass(frozen=True)
class Hello:
    """A worker's first request. The reply is `Start`."""


@dataclass(frozen=True)
class Next:
    """Delivers the last piece of a result, if any, and asks for work. The reply may wait until there is some."""

    last: Piece | None = None
    failed: bool = False
    # The worker's process must not run another task.
    spent: bool = False
    # The whole results of the batch's earlier tasks.
    earlier: tuple[Piece, ...] = ()
    batch_size: int = 1


@dataclass(frozen=True)
class Keep:
    """Cuts a batch short: the worker has finished `earlier`, keeps `task`, and will not start the rest."""

    earlier: tuple[Piece, ...]
    task: int


@dataclass(frozen=True)
class Fetch:
    task: int
    offset: int


@dataclass(frozen=True)
class FetchPart:
    digest: bytes
    offset: int


@dataclass(frozen=True)
class InitializerFailed:
    traceback: str


@dataclass(frozen=True)
class Ping:
    """What the relay's empty request stands for."""


RequestBody = Hello | Next | Keep | Fetch | FetchPart | Piece | InitializerFailed | Ping


class Request(NamedTuple):
    job_id: str
    attempt: int
    rank: int
    body: RequestBody


@dataclass(frozen=True)
class Start:
    """What a worker takes over from the program that started it, as a child process would."""

    argv: list[str]
    # These two are `multiprocessing`'s.
    authkey: bytes
    start_method: str | None
    max_tasks: int | None
    # A call, like a task's.
    initializer: Part | None


@dataclass(frozen=True)
class Work:
    first: Piece
    size: int
    # More tasks, each whole, to run in order after the first.
    extras: tuple[Piece, ...] = ()


@dataclass(frozen=True)
class Ack: ...


@dataclass(frozen=True)
class Exit:
    """It is sent as an empty reply, which the relay understands."""


Reply = Start | Work | Piece | Ack | Exit
