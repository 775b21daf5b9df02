"""A node's drains. Each is one admin's, and covers the node or one GPU. An admin's drain never replaces another's."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from sublet.contracts.leases import Drain
from sublet.contracts.scheduler_api import DrainGpus


def changed(
    drains: Iterable[Drain], request: DrainGpus, admin: str, indices: Collection[int]
) -> tuple[Drain, ...]:
    """The drains after this request. `indices` are those of all the node's GPUs."""
    by_admin, kept = f"drained by {admin}", list(drains)
    scopes: list[int | None] = [*sorted(set(request.gpus))] or [None]
    for gpu in scopes:
        if request.undo:
            kept = _lifted(kept, gpu, by_admin, indices)
        else:
            kept = [it for it in kept if not (_scope(it) == gpu and _author(it) == by_admin)]
            reason = f"{by_admin}: {request.reason}" if request.reason else by_admin
            kept.append(Drain(gpu, reason, request.detach))
    # A GPU follows the first drain that covers it. Those that detach the driver come first, then those of one GPU.
    return tuple(sorted(kept, key=lambda it: (not it.detach, _scope(it) is None, it.gpu or 0)))


def _lifted(drains: list[Drain], gpu: int | None, by_admin: str, indices: Collection[int]) -> list[Drain]:
    """The drains that are left after an undrain. Another admin's are lifted only if the caller has none there."""
    named = [it for it in drains if (_scope(it) is None if gpu is None else it.covers(gpu))]
    lifted = [it for it in named if _author(it) == by_admin] or named
    kept = [it for it in drains if it not in lifted]
    if gpu is not None:  # a drain of the whole node stays on the other GPUs
        whole = [it for it in lifted if it.gpu is None]
        kept += [replace(it, gpu=index, of_node=True) for it in whole for index in indices if index != gpu]
    return kept


def _scope(drain: Drain) -> int | None:
    return None if drain.of_node else drain.gpu


def _author(drain: Drain) -> str:
    return drain.reason.partition(":")[0]
