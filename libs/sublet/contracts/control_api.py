"""Requests on the executor's control socket, from the node's HTTP API and the warden. One JSON object a line."""

from msgspec import Struct

from sublet.contracts.base import Message
from sublet.contracts.gpus import Gpu
from sublet.contracts.leases import LeaseStatus
from sublet.contracts.rpc import Request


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


class StartDirectLease(Request[DirectLease], frozen=True):
    user: str
    command: tuple[str, ...]
    gpu_index: int | None
    owner: str
    ttl_seconds: float | None


class EndDirectLease(Request[DirectLease], frozen=True):
    id: str


class Overview(Message, frozen=True):
    gpus: tuple[Gpu, ...]
    leases: tuple[DirectLease, ...]
    executor_pid: int


class GetOverview(Request[Overview], frozen=True):
    with_leases: bool = False


class TrainingSample(Request[Overview], frozen=True):
    """An owner is training on these GPUs. With no `gpus`, on all."""

    gpus: tuple[int, ...] = ()
    # The sender's address, and its account if it is on this host and was still connected.
    host: str = ""
    uid: int | None = None
    has_token: bool = False


class RunningGuest(Struct, frozen=True, kw_only=True):
    lease_id: str
    user: str
    gpus: tuple[str, ...]
    keeper_pid: int


class Tenancy(Message, frozen=True, kw_only=True):
    """The guests that are running, pulses aside."""

    tenants: tuple[RunningGuest, ...] = ()
    executor_pid: int | None = None


class GetTenancy(Request[Tenancy], frozen=True):
    """The warden asks who is on the node."""
