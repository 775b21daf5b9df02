"""Messages on the executor's control socket, from the node's HTTP API and the warden. One JSON object a line."""

from msgspec import Struct

from sublet.contracts.base import Message
from sublet.contracts.gpus import Gpu
from sublet.contracts.leases import LeaseStatus
from sublet.contracts.owner_api import Denied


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


ControlRequest = GetOverview | TrainingSample | StartDirectLease | EndDirectLease | GetTenancy
ControlReply = Overview | DirectLease | Tenancy | Denied
