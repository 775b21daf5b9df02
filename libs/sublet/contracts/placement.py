"""Placement policies: what they learn, and the result of simulating one."""

from typing import Literal

from msgspec import Struct

from sublet.contracts.base import Versioned

PolicyName = Literal["survival", "longest-idle"]
# What the scheduler is told of a job's length: the truth, a figure that is off by up to 3 times either way,
# only which of the three programs it is, or nothing.
Declared = Literal["exact", "wrong", "program", "nothing"]


class Learned(Struct, frozen=True):
    """For each band of idle age, how many owners came back in it and the GPU-seconds spent in it. Both decay."""

    returns: tuple[float, ...] = ()
    seconds: tuple[float, ...] = ()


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
    # How often jobs saved their work. Null if they never did.
    checkpoint_seconds: float | None = None
    gpus: int
    hours: float
    idle_gpu_hours: float
    # This includes the work that evicted attempts had saved.
    completed_gpu_hours: float
    wasted_gpu_hours: float
    evictions: int
    mean_turnaround_hours: float | None
    # How many jobs completed, by their length in seconds.
    completions: dict[str, int]
    lengths: tuple[ByLength, ...]
