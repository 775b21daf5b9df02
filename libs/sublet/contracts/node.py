"""Messages that stay on a node, one JSON object a line. Clocks here are the node's monotonic clock."""

from typing import Literal

from msgspec import Struct

from sublet.contracts.base import Message, encode
from sublet.contracts.gpus import Gpu
from sublet.contracts.leases import Drain, EndReason, LeasePhase, LeaseStatus

# A reading older than this says nothing: the GPU is unknown, and its guest is evicted.
STALE_READING_SECONDS = 5.0


class Reading(Message, frozen=True, kw_only=True):
    """Sensor to executor: one look at one GPU."""

    gpu: Gpu
    gpu_count: int
    # When the look began. Only a look that began after a guest was gone can vouch for its memory.
    read_at: float
    readable: bool
    # What shows that an owner is on the GPU, if anything does.
    owner: str | None = None
    # The leases whose processes the driver lists, living or dead.
    guests: tuple[str, ...] = ()
    # Memory is in use that no listed process accounts for.
    residue: bool = False
    # This look included the passive health checks.
    checked: bool = False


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


class SlurmGpus(Struct, frozen=True, kw_only=True):
    """A Slurm job's GPUs, as its prolog knows them."""

    # Positions in Slurm's list of the node's GPUs.
    indices: tuple[int, ...]
    # The N of each /dev/nvidiaN in gres.conf. With none, Slurm has every GPU that it detects.
    files: tuple[int, ...] = ()
    # How many GPUs slurm.conf gives the node.
    count: int | None = None
    # Each order that the list may be in: that of `files`, or NVML's.
    orders: tuple[Literal["files", "nvml"], ...] = ("files",)
    # The job can open only its own device files. Otherwise CUDA takes the indices for its own.
    confined: bool = False


class DeviceView(Struct, frozen=True, kw_only=True):
    """The GPUs that a caller names, and all that decides what those names mean."""

    gpus: tuple[str, ...] | None = None
    cuda_visible_devices: str | None = None
    cuda_device_order: str | None = None
    # The N of each /dev/nvidiaN that the caller may open.
    minor_numbers: tuple[int, ...] = ()
    # Differs from the node's when the caller has a /dev of its own, as in a container.
    dev_filesystem: int | None = None
    in_slurm: bool = False
    slurm_job: str | None = None
    # These two are set by a prolog, which claims on the job's behalf.
    slurm_job_uid: int | None = None
    slurm_gpus: SlurmGpus | None = None


class TakeClaim(Message, frozen=True, kw_only=True):
    """Owner to executor. The claim lasts while the owner holds its marker, or else this connection.

    If no executor answers, the owner leaves the same line in the claims folder, in a file named by `id`.
    """

    id: str
    pid: int
    view: DeviceView = DeviceView()
    # If set, the claim also lasts as long as this process, even if it closes its descriptors.
    start_ticks: int | None = None


class EndClaim(Message, frozen=True):
    """The owner has let go, though its children may still hold copies of the marker. There is no reply."""

    id: str


class MakeOffer(Message, frozen=True):
    """Lend these GPUs for as long as this connection lasts. Replies with `ClaimReady`."""

    view: DeviceView = DeviceView()


class ListClaims(Message, frozen=True):
    """Replies with `Claims`."""


class BreakClaim(Message, frozen=True):
    """Replies with `Claims`, holding the one that was broken."""

    id: str


class ClaimWaiting(Message, frozen=True):
    """Repeated while guests or their memory are still on the claimed GPUs."""

    held: tuple[str, ...]


class ClaimReady(Message, frozen=True):
    """The claimed GPUs hold nothing of any guest."""

    gpus: tuple[int, ...]
    evicted: int = 0
    note: str | None = None


class Denied(Message, frozen=True):
    error: str


class Claim(Struct, frozen=True, kw_only=True):
    id: str
    user: str
    pid: int
    gpus: tuple[int, ...]
    since: float


class Claims(Message, frozen=True):
    claims: tuple[Claim, ...]


class GetOverview(Message, frozen=True):
    """This and the next three are for the control socket. Replies with `Overview`."""

    with_leases: bool = False


class TrainingSample(Message, frozen=True):
    """Replies with `Overview`."""

    gpus: tuple[int, ...] = ()


class StartDirectLease(Message, frozen=True):
    """Replies with `DirectLease`."""

    user: str
    command: tuple[str, ...]
    gpu_index: int | None
    owner: str
    ttl_seconds: float | None


class EndDirectLease(Message, frozen=True):
    """Replies with `DirectLease`."""

    id: str


class GetTenancy(Message, frozen=True):
    """Warden to executor, on the control socket. Replies with `Tenancy`."""


class Tenant(Struct, frozen=True, kw_only=True):
    lease_id: str
    user: str
    gpus: tuple[str, ...]
    keeper_pid: int


class Claimant(Struct, frozen=True):
    uid: int
    pid: int


class Tenancy(Message, frozen=True, kw_only=True):
    """The guests that are running, pulses aside, and who holds a claim."""

    tenants: tuple[Tenant, ...] = ()
    claimants: tuple[Claimant, ...] = ()
    executor_pid: int | None = None


class DirectLease(Message, frozen=True, kw_only=True):
    id: str
    gpu_index: int
    owner: str
    claimed_at: float
    expires_at: float
    status: LeaseStatus = "running"
    reason: str | None = None
    detail: str = ""
    exit_code: int | None = None
    output: str = ""


class Overview(Message, frozen=True):
    gpus: tuple[Gpu, ...]
    leases: tuple[DirectLease, ...]
    executor_pid: int


FromSensor = Reading | StartPulse
ToSensor = Holds | PulseEnded
ControlRequest = GetOverview | TrainingSample | StartDirectLease | EndDirectLease | GetTenancy
ControlReply = Overview | DirectLease | Tenancy | Denied
OwnerRequest = TakeClaim | EndClaim | MakeOffer | ListClaims | BreakClaim
OwnerReply = ClaimWaiting | ClaimReady | Denied | Claims
