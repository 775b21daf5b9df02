"""A sensor's reports and events about its node's GPUs, and an owner's signal that training resumed."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, structs

from sublet.contracts.base import Id, Text, Versioned
from sublet.contracts.health import Health
from sublet.contracts.open_enum import Open

GpuState = Literal["busy", "idle", "harvestable", "leased", "claimed", "quarantined", "unknown"]
_STATES = get_args(GpuState)

HEARTBEAT_SECONDS = 3.0


class HoldCoverage(Struct, frozen=True, kw_only=True):
    """Whose programs a node's CUDA hold covers, or else why it covers none."""

    covers: Text | None = None
    problem: Text | None = None
    # The link that the node has put in NVIDIA's folder of profiles.
    link: Text | None = None


class Gpu(Struct, frozen=True, kw_only=True):
    """One GPU. A value that could not be read is null, never zero."""

    node: Text
    index: int
    uuid: Id
    state: Open[GpuState]
    reason: Text
    model: Text | None = None
    simulated: bool = False
    utilization_pct: int | None = None
    memory_total_bytes: int | None = None
    memory_used_bytes: int | None = None
    # What a guest would find free.
    lendable_memory_bytes: int | None = None
    # Time since the owner was last seen, and what is left of the idle window. Both keep running
    # during a lease, and both are null while something other than a lease rules out lending.
    idle_seconds: float | None = None
    lendable_in_seconds: float | None = None
    lease_id: Id | None = None
    job_id: Id | None = None
    drained: bool = False
    minor_number: int | None = None
    pci_bus_id: Id | None = None
    health: Health = Health()
    # Null on a node that does not lend, or has not yet tested its hold.
    cuda_hold: HoldCoverage | None = None

    def __post_init__(self) -> None:
        """A state from a newer Sublet becomes `unknown`, which is never idle. `reason` still explains it."""
        if self.state not in _STATES:
            for name, value in (("state", "unknown"), ("idle_seconds", None), ("lendable_in_seconds", None)):
                structs.force_setattr(self, name, value)

    @property
    def unlent_state(self) -> GpuState:
        """The state that it would have with no guest."""
        if self.state != "leased":
            return self.state
        return "idle" if self.lendable_in_seconds else "harvestable"


class NodeReport(Versioned, frozen=True):
    """A node's entry in the fleet bucket. Its sensor is the only writer."""

    gpus: Annotated[tuple[Gpu, ...], Meta(max_length=64)]
    sensor_start_id: Id
    sensor_pid: int
    node_clock: float


class GpuEvent(Versioned, frozen=True):
    """A GPU became idle, finished its idle window, or stopped being idle; or its faults changed. Leases are not events."""

    gpu: Gpu
    at: float


class NeedlessEviction(Versioned, frozen=True):
    """The CUDA hold evicted guests for a program that was then seen on no GPU."""

    program: Text
    guests: Annotated[int, Meta(ge=0, le=64)]
    at: float
    # Set by the scheduler, from the subject.
    node: Text = ""


class TrainingResumed(Versioned, frozen=True):
    """An owner is at work on these GPUs, given by index or UUID. If none is named, all are meant."""

    gpus: tuple[int | str, ...] = ()
    # Set by a node that is passing on samples which it has already acted on.
    from_node: bool = False
