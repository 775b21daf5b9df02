"""Requests that a node's sensor answers, on its health socket or on `health.<node>`. With no `gpus`, all are meant."""

from typing import Annotated

from msgspec import Meta, Struct

from sublet.contracts.base import Id, Message
from sublet.contracts.gpus import Gpu
from sublet.contracts.health import MAX_RUNS, Pulse
from sublet.contracts.rpc import Request

_Indices = Annotated[tuple[int, ...], Meta(max_length=64)]


class NodeHealth(Message, frozen=True):
    gpus: tuple[Gpu, ...]
    # Whether this node runs pulses.
    pulses: bool
    # Whether faults quarantine, or are only shown.
    enforcing: bool
    # Every GPU has had its first passive checks, or has had time to.
    checked: bool


class GetHealth(Request[NodeHealth], frozen=True): ...


class SetQuarantine(Request[NodeHealth], frozen=True):
    """Quarantine GPUs. The reply comes once that is on disk."""

    gpus: _Indices = ()
    reason: Annotated[str, Meta(max_length=300)] = ""


class ClearQuarantine(Request[NodeHealth], frozen=True):
    """Forget GPUs' faults. The reply comes once that is on disk."""

    gpus: _Indices = ()


class PulseProgress(Message, frozen=True):
    pulse: Pulse | None = None


class RequestPulse(Request[PulseProgress], frozen=True):
    """Ask for a pulse. Send this again, under the same id, until the reply has the pulse."""

    id: Id
    gpus: _Indices = ()
    runs: Annotated[int, Meta(ge=1, le=MAX_RUNS)] | None = None


class OwnerProcess(Struct, frozen=True):
    pid: int
    memory_bytes: int | None


class GpuLoad(Struct, frozen=True, kw_only=True):
    uuid: str
    utilization_pct: int | None = None
    # Every process that is neither a guest nor a tolerated display. Null with no fresh list.
    owners: tuple[OwnerProcess, ...] | None = None
    guests_memory_bytes: int | None = None


class GpuUse(Message, frozen=True):
    gpus: tuple[GpuLoad, ...]


class GetGpuUse(Request[GpuUse], frozen=True):
    """The warden asks who uses each GPU. This is answered only on the socket."""


# The requests that the scheduler passes on for an admin.
SensorRequest = GetHealth | RequestPulse | SetQuarantine | ClearQuarantine
