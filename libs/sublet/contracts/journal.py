"""The scheduler's stored state."""

from msgspec import Struct

from sublet.contracts.base import Versioned
from sublet.contracts.jobs import Job
from sublet.contracts.leases import Drain, NodeLimits
from sublet.contracts.placement import Learned


class Hardware(Struct, frozen=True):
    """The facts about a GPU that never change."""

    model: str | None
    memory_bytes: int | None


class NodeRecord(Struct, frozen=True):
    """What must be remembered of a node while it is down."""

    hardware: tuple[Hardware, ...] = ()
    drains: tuple[Drain, ...] = ()
    cores: int = 0
    # Null until the scheduler has heard from its executor.
    limits: NodeLimits | None = None


class Head(Versioned, frozen=True):
    """What each message of the journal says about the journal as a whole."""

    epoch: int
    # Every submission up to this one has a job in the journal, or had one that history has dropped.
    last_submission: int
    # Who wrote it. Empty if the writer is stepping down.
    leader: str = ""
    # How many messages have held records, so that losing one is told apart from losing a heartbeat.
    changes: int = 0
    # Every message from this sequence number on is needed. It is 0 where the writer did not say.
    whole_from: int = 0
    # Changes were lost, so an unfinished job with an id up to this one may have run, and must be cancelled.
    in_doubt: int = 0


class Batch(Head, frozen=True):
    """One message of the journal. It holds whole records, and a later record replaces an earlier one."""

    jobs: tuple[Job, ...] = ()
    # Null means that the node was removed.
    nodes: dict[str, NodeRecord | None] = {}
    # If true, this message counts only together with the next, which must be of the same epoch.
    more: bool = False
    learned: Learned | None = None
