"""When owners used their GPUs: what is learned from it, and what a replay of it comes to."""

from typing import Literal

from msgspec import Struct

from sublet.contracts.base import Versioned
from sublet.contracts.gpus import GpuState
from sublet.contracts.leases import OwnerSignal

PolicyName = Literal["survival", "longest-idle"]
# What the scheduler is told of a job's length: the truth, a figure that is off by up to 3 times either way,
# only which of the three programs it is, or nothing.
Declared = Literal["exact", "wrong", "program", "nothing"]
# `evicted` is any end that was not the job's own doing. `stopped` is a failure, a cancel or its time limit.
UseOutcome = Literal["running", "succeeded", "evicted", "stopped"]


class Learned(Struct, frozen=True):
    """For each band of idle age: how many owners came back in it, and the GPU-seconds spent in it. Both fade."""

    returns: tuple[float, ...] = ()
    seconds: tuple[float, ...] = ()


class Transition(Struct, frozen=True, array_like=True):
    """A GPU's event, in short."""

    node: str
    index: int
    at: float
    state: GpuState
    idle_seconds: float | None


class Use(Struct, frozen=True, array_like=True):
    """An attempt's time on one node, in short."""

    job_id: str
    # Like the last two fields, given once for an attempt across nodes.
    job_name: str | None
    attempt: int
    user: str
    node: str
    gpus: tuple[int, ...]
    started_at: float
    ended_at: float | None
    outcome: UseOutcome
    # Of an attempt across nodes, only on the node whose owner came back.
    owner_signal: OwnerSignal | None = None
    handback_seconds: float | None = None


class ByLength(Struct, frozen=True):
    length_seconds: float
    submitted: int
    completed: int
    mean_turnaround_hours: float | None


class Replay(Versioned, frozen=True, kw_only=True):
    """What `sublet replay` prints. Hours are those after the warm-up."""

    policy: PolicyName
    load: float
    seed: int
    declared: Declared
    gpus: int
    hours: float
    idle_gpu_hours: float
    completed_gpu_hours: float
    wasted_gpu_hours: float
    evictions: int
    mean_turnaround_hours: float | None
    # By length in seconds.
    completions: dict[str, int]
    lengths: tuple[ByLength, ...]
