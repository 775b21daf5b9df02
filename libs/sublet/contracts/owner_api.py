"""Messages on the owners' socket: claims and offers, one JSON object a line."""

from typing import Literal

from msgspec import Struct

from sublet.contracts.base import Message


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


OwnerRequest = TakeClaim | EndClaim | MakeOffer | ListClaims | BreakClaim
OwnerReply = ClaimWaiting | ClaimReady | Denied | Claims
