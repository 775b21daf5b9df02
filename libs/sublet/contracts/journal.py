"""The scheduler's stored state."""

from msgspec import Struct

from sublet.contracts.base import Versioned
from sublet.contracts.jobs import Job
from sublet.contracts.leases import Drain, NodeLimits
from sublet.contracts.traces import Learned


class Hardware(Struct, frozen=True):
    """What a GPU is, whatever it is doing."""

    model: str | None
    memory_bytes: int | None


class NodeRecord(Struct, frozen=True):
    """What must be remembered of a node while it is down."""

    hardware: tuple[Hardware, ...] = ()
    drains: tuple[Drain, ...] = ()
    cores: int = 0
    # Null until its executor has been heard.
    limits: NodeLimits | None = None


class Batch(Versioned, frozen=True):
    """One message of the journal. It holds whole records, and a later record replaces an earlier one."""

    epoch: int
    # Every submission up to this one has a job in the journal, or had one that history has dropped.
    last_submission: int
    jobs: tuple[Job, ...] = ()
    # Null is a node that was removed.
    nodes: dict[str, NodeRecord | None] = {}
    # Who wrote it. Empty if the writer is stepping down.
    leader: str = ""
    # It counts only together with the next message, which must be of the same epoch.
    more: bool = False
    learned: Learned | None = None
