"""Requests that a node's sensor answers, on its health socket or on `health.<node>`. With no `gpus`, all are meant."""

from typing import Annotated

from msgspec import Meta, Struct

from sublet.contracts.base import Id, Message
from sublet.contracts.gpus import Gpu
from sublet.contracts.health import MAX_RUNS, Pulse
from sublet.contracts.owner_api import Denied

_Indices = Annotated[tuple[int, ...], Meta(max_length=64)]


class GetHealth(Message, frozen=True):
    """Replies with `NodeHealth`."""


class RequestPulse(Message, frozen=True):
    """Replies with `PulseProgress`. Send it again, under the same id, until that has the pulse."""

    id: Id
    gpus: _Indices = ()
    runs: Annotated[int, Meta(ge=1, le=MAX_RUNS)] | None = None


class SetQuarantine(Message, frozen=True):
    """Replies with `NodeHealth`, once it is on disk."""

    gpus: _Indices = ()
    reason: Annotated[str, Meta(max_length=300)] = ""


class ClearQuarantine(Message, frozen=True):
    """Replies with `NodeHealth`, once it is on disk."""

    gpus: _Indices = ()


class GetGpuUse(Message, frozen=True):
    """From the warden, and only on the socket. Replies with `GpuUse`."""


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


class NodeHealth(Message, frozen=True):
    gpus: tuple[Gpu, ...]
    # Whether this node runs pulses.
    pulses: bool
    # Whether faults quarantine, or are only shown.
    enforcing: bool
    # Every GPU has had its first passive checks, or has had time to.
    checked: bool


class PulseProgress(Message, frozen=True):
    pulse: Pulse | None = None


SensorRequest = GetHealth | RequestPulse | SetQuarantine | ClearQuarantine
SensorReply = NodeHealth | PulseProgress | Denied
