"""The messages between a worker and the `Executor` that started it.

The worker sends requests and the `Executor` replies. A request names its task and offset, so it is safe to
repeat, and a worker repeats each one until it is answered. A lost connection needs no other recovery.

A message costs more than a quick task, so a worker whose tasks are quick asks for a batch of them. If the
batch turns out slow, the worker gives back all but the task that it is running.
"""

from msgspec import Struct

from sublet.contracts.credentials import Credentials

# Raise it when a message changes, or a name that pickles refer to (in `pickling` and `sublet.parsl`).
VERSION = 2
TICKET_VARIABLE = "SUBLET_TASK_TICKET"
PIECE_BYTES = 256 * 1024
# The exit code of a worker that can no longer reach its `Executor`. Its task is not at fault.
ABANDONED = 213


class Ticket(Struct, frozen=True, kw_only=True):
    """What a worker needs to reach its `Executor`. It is passed in the job's environment."""

    version: int = VERSION
    python: str
    credentials: Credentials
    subject: str
    key: bytes
    # Whether the worker runs the client's own interpreter, so that the client's `sys.path` can come first.
    same_python: bool
    # Whether every rank of the job runs one and the same task, and exits.
    gang: bool


class _Tagged(Struct, frozen=True, tag=True): ...


class Piece(_Tagged, frozen=True):
    """Part of a task's call or result. As a request, it uploads a part of a result other than the last."""

    task: int
    offset: int
    data: bytes


class Next(_Tagged, frozen=True):
    """Delivers the last piece of a result, if any, and asks for work. The reply may wait until there is some."""

    last: Piece | None = None
    failed: bool = False
    # The task left the worker's process unfit to run another.
    spent: bool = False
    # The whole results of the batch's earlier tasks.
    earlier: tuple[Piece, ...] = ()
    batch_size: int = 1


class Keep(_Tagged, frozen=True):
    """Cuts a batch short: the worker has finished `earlier`, keeps `task`, and will not start the rest."""

    earlier: tuple[Piece, ...]
    task: int


class Fetch(_Tagged, frozen=True):
    task: int
    offset: int


class Ping(_Tagged, frozen=True): ...


RequestBody = Next | Keep | Fetch | Piece | Ping


class Request(Struct, frozen=True):
    job_id: str
    attempt: int
    rank: int
    body: RequestBody


class Work(_Tagged, frozen=True):
    first: Piece
    size: int
    # More tasks, each whole, to run in order after the first.
    extras: tuple[Piece, ...] = ()


class Ack(_Tagged, frozen=True): ...


class Exit(_Tagged, frozen=True): ...


Reply = Work | Piece | Ack | Exit
