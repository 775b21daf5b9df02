"""What a lease's guest used, and the caps that it ran under."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

MAX_STDERR_TAIL_CHARACTERS = 2000
StderrTail = Annotated[str, Meta(max_length=MAX_STDERR_TAIL_CHARACTERS)]
MAX_BYTES = 2**63 - 1
_Bytes = Annotated[int, Meta(ge=0, le=MAX_BYTES)]


class Caps(Struct, frozen=True, kw_only=True, gc=False):
    """The caps on a guest, on one node. Null is no cap."""

    cpus: Annotated[float, Meta(ge=0)] | None = None
    memory_bytes: _Bytes | None = None
    processes: _Bytes | None = None


class Usage(Struct, frozen=True, kw_only=True, gc=False):
    """What a guest has used since it started. A figure that was not measured is null, never zero."""

    # The mean, over its time and over its GPUs.
    gpu_utilization_pct: Annotated[float, Meta(ge=0, le=100)] | None = None
    # On the GPU where it held the most.
    peak_gpu_memory_bytes: _Bytes | None = None
    # Resident memory, of all its processes on one node together.
    peak_host_memory_bytes: _Bytes | None = None
    caps: Caps


def combined(parts: Sequence[tuple[Usage | None, int]]) -> Usage | None:
    """The usage of an attempt, from each node's usage and count of GPUs. What one node does not know is unknown.

    The caps are those of the node where it used the most host memory.
    """
    known = [(usage, gpus) for usage, gpus in parts if usage]
    if len(known) < len(parts):
        return None
    busy = [(it.gpu_utilization_pct, gpus) for it, gpus in known if it.gpu_utilization_pct is not None]
    mean = None
    if len(busy) == len(known):
        mean = round(sum(pct * gpus for pct, gpus in busy) / sum(gpus for _, gpus in busy), 1)
    return Usage(
        gpu_utilization_pct=mean,
        peak_gpu_memory_bytes=highest([it.peak_gpu_memory_bytes for it, _ in known]),
        peak_host_memory_bytes=highest([it.peak_host_memory_bytes for it, _ in known]),
        caps=max((it for it, _ in known), key=lambda it: it.peak_host_memory_bytes or 0).caps,
    )


def highest(peaks: Sequence[int | None]) -> int | None:
    """The highest of several peaks, which is unknown if any of them is."""
    return None if None in peaks else max(filter(None, peaks), default=0)
