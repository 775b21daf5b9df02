"""The savings report, and the history that it is made from. All hours are GPU-hours, and all times Unix seconds."""

from typing import Literal

from msgspec import Struct

from sublet.contracts.base import Versioned
from sublet.contracts.gpus import GpuState
from sublet.contracts.leases import OwnerSignal
from sublet.contracts.open_enum import Open


class Hours(Struct, frozen=True, kw_only=True):
    """One row of the report. Idle hours include harvestable, which include lent, which include useful and wasted."""

    name: str
    # These are null for a user.
    gpus: int | None = None
    simulated: bool | None = None
    idle_gpu_hours: float | None = None
    harvestable_gpu_hours: float | None = None
    lent_gpu_hours: float
    # Attempts that succeeded, and the work that evicted ones had saved. The rest of an evicted one is wasted.
    useful_gpu_hours: float
    wasted_gpu_hours: float
    # With a price: what the useful hours, and all the harvestable ones, would have cost.
    useful_value: float | None = None
    harvestable_value: float | None = None


class Handback(Struct, frozen=True, kw_only=True):
    at: float
    node: str
    gpus: tuple[int, ...]
    job_id: str
    job_name: str | None
    attempt: int
    user: str
    signal: Open[OwnerSignal]
    # From the signal until the memory was back. Null if the node has not confirmed that.
    seconds: float | None


class HandbackTimes(Struct, frozen=True, kw_only=True):
    signal: Open[OwnerSignal]
    count: int
    unconfirmed: int
    median_seconds: float | None
    slowest_seconds: float | None


class NeedlessProgram(Struct, frozen=True, kw_only=True):
    """A program that started CUDA, so that guests were evicted, and was then seen on no GPU."""

    program: str
    node: str
    times: int
    guests_evicted: int


class Report(Versioned, frozen=True, kw_only=True):
    """What `sublet report` prints."""

    since: float
    until: float
    # Whose jobs are counted. Null is everybody's.
    user: str | None
    price: float | None
    total: Hours
    nodes: tuple[Hours, ...]
    users: tuple[Hours, ...]
    handback_times: tuple[HandbackTimes, ...]
    handbacks: tuple[Handback, ...]
    # Whether history covers the whole period. If not, a note says what is missing.
    complete: bool
    notes: tuple[str, ...]
    needless: tuple[NeedlessProgram, ...] = ()


# `evicted` is any end that was not the job's own doing. `stopped` is a failure, a cancel or its time limit.
UseOutcome = Literal["running", "succeeded", "evicted", "stopped"]


class Transition(Struct, frozen=True, array_like=True):
    """A change of one GPU's state, in compact form."""

    node: str
    index: int
    at: float
    state: GpuState
    idle_seconds: float | None


class Use(Struct, frozen=True, array_like=True):
    """The time that one attempt ran on one node, in compact form.

    It is sent as an array, so a new field goes last and has a default. An older reader skips it.
    """

    job_id: str
    # For an attempt on several nodes, this and the hand-back's two fields are given only once.
    job_name: str | None
    attempt: int
    user: str
    node: str
    gpus: tuple[int, ...]
    started_at: float
    ended_at: float | None
    outcome: UseOutcome
    # For an attempt on several nodes, these are given on the node whose owner came back.
    owner_signal: Open[OwnerSignal] | None = None
    handback_seconds: float | None = None
    # When the attempt wrote its newest saved work, by its node's clock.
    saved_at: float | None = None
    # Nobody saw it end, so `ended_at` is only when that was noticed.
    lost: bool = False
