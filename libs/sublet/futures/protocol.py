"""What a worker and its executor say to each other.

The worker asks and the executor answers. A request names its task and its offset, so repeating one is
harmless, and a worker repeats whatever goes unanswered. That is all the recovery that a lost connection needs.

A message costs more than a quick task, so a worker that finds its tasks quick asks for several at once. If
they turn out slow, it keeps only the one that it is running.
"""

from msgspec import Struct

from sublet.contracts.credentials import Credentials

VERSION = 1
TICKET_VARIABLE = "SUBLET_TASK_TICKET"
PIECE_BYTES = 256 * 1024
# A worker exits with this when it can no longer find its executor. The task is not to blame.
ABANDONED = 213


class Ticket(Struct, frozen=True, kw_only=True):
    """All that a worker needs to find its executor. It travels in the job's environment."""

    version: int = VERSION
    python: str
    credentials: Credentials
    subject: str
    key: bytes
    # Whether it runs the client's own interpreter, so that the client's `sys.path` can come first.
    same_python: bool
    # Whether every rank of the job runs one and the same task, and exits.
    gang: bool


class _Tagged(Struct, frozen=True, tag=True): ...


class Piece(_Tagged, frozen=True):
    """Part of a task's call or of its result. As a request, any part of a result but the last."""

    task: int
    offset: int
    data: bytes


class Next(_Tagged, frozen=True):
    """Ends a result, if there is one, and asks for a task. The answer may be held until there is one."""

    last: Piece | None = None
    failed: bool = False
    # The task left this process unfit for another.
    spent: bool = False
    # The whole results of the tasks that it ran before the last.
    earlier: tuple[Piece, ...] = ()
    wanted: int = 1


class Keep(_Tagged, frozen=True):
    """Of the tasks that it was given, it has finished these, keeps this one, and will not start the rest."""

    earlier: tuple[Piece, ...]
    task: int


class Fetch(_Tagged, frozen=True):
    task: int
    offset: int


class Ping(_Tagged, frozen=True): ...


Question = Next | Keep | Fetch | Piece | Ping


class Request(Struct, frozen=True):
    job_id: str
    attempt: int
    rank: int
    question: Question


class Work(_Tagged, frozen=True):
    first: Piece
    size: int
    # More tasks, each whole, to run in order after the first.
    extras: tuple[Piece, ...] = ()


class Noted(_Tagged, frozen=True): ...


class Dismissed(_Tagged, frozen=True): ...


Reply = Work | Piece | Noted | Dismissed
