"""Messages between a node's sensor and its executor, one JSON object a line. Times are the node's monotonic clock."""

from msgspec import Struct

from sublet.contracts.base import Message, encode
from sublet.contracts.gpus import Gpu, HoldCoverage
from sublet.contracts.leases import Drain, EndReason, LeasePhase

# A reading older than this says nothing: the GPU is unknown, and its guest is evicted.
STALE_READING_SECONDS = 5.0
# While the whole driver is stalled nothing is lent, but guests stay until their GPU's reading is this old.
LONGEST_STALL_SECONDS = 30.0
# In `node.gpus`, this comes before an index that is CUDA's, and not the one that `sublet gpus` shows.
CUDA_INDEX = "cuda:"


def stall_excuses(read_at: float, stalled_at: float | None, now: float) -> bool:
    """Whether a stall of the whole driver, which the sensor last saw at `stalled_at`, is why a reading is old."""
    if stalled_at is None:
        return False
    return now - stalled_at <= STALE_READING_SECONDS and now - read_at <= LONGEST_STALL_SECONDS


class Reading(Message, frozen=True, kw_only=True):
    """Sensor to executor: one look at one GPU."""

    gpu: Gpu
    gpu_count: int
    # When the look began. Only a look that began after a guest was gone can vouch for its memory.
    read_at: float
    readable: bool
    # What shows that an owner is on the GPU, if anything does.
    owner: str | None = None
    owner_pids: tuple[int, ...] = ()
    # The leases whose processes the driver lists, living or dead.
    guests: tuple[str, ...] = ()
    # Memory is in use that no listed process accounts for.
    residue: bool = False
    # This look included the passive health checks.
    checked: bool = False
    # When the sensor last found the whole driver stalled.
    stalled_at: float | None = None
    # `node.gpus` leaves this GPU out.
    excluded: bool = False
    # What the processes of `guests` hold, if the driver says.
    guests_memory_bytes: int | None = None


class StartPulse(Message, frozen=True, kw_only=True):
    """Sensor to executor, which answers with `PulseEnded` even if it refuses."""

    lease_id: str
    gpus: tuple[str, ...]
    runs: int
    copies: bool
    # An owner's signal after this is one that the sensor has not weighed.
    decided_at: float
    # For the start-up, and for each step after it.
    timeout_seconds: int = 120
    simulated: bool = False

    def command(self, python: str) -> tuple[str, ...]:
        return python, "-P", "-m", "sublet_sensor.pulse", encode(self).decode()


class PulseEnded(Message, frozen=True, kw_only=True):
    lease_id: str
    reason: EndReason
    detail: str
    exit_code: int | None = None
    output: str = ""
    errors: str = ""


class Guest(Struct, frozen=True, kw_only=True):
    lease_id: str
    job_id: str
    gpus: tuple[str, ...]
    phase: LeasePhase
    stuck: bool = False
    pulse: bool = False
    # Its command failed. If the GPU is to blame, the next reading must say so.
    failed: bool = False
    # Every descendant of the keeper belongs to the guest. `pid` is the command itself.
    keeper_pid: int | None = None
    pid: int | None = None


class Offered(Struct, frozen=True):
    """An owner has said that its processes are paused, and that the GPU may be lent at once."""

    uid: int
    since: float
    # It had a claim on the GPU. Without one, only its processes there show that the GPU is its own.
    claimed: bool = False


class Holds(Message, frozen=True):
    """Executor to sensor: all that holds a GPU. It is sent before a guest executes. Keys are UUIDs."""

    guests: tuple[Guest, ...] = ()
    claimed: dict[str, str] = {}
    owner_seen_at: dict[str, float] = {}
    offered: dict[str, Offered] = {}
    drains: tuple[Drain, ...] = ()
    # The checks that the fleet's breaker overrules.
    overruled: tuple[str, ...] = ()
    cuda_hold: HoldCoverage | None = None


FromSensor = Reading | StartPulse
ToSensor = Holds | PulseEnded
