"""Which GPUs the node's pods are owed. The kubelet chooses them after the binding, so until then it is all."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import msgspec
from msgspec import Struct, field

from sublet.contracts.base import DECODE_ERRORS


class Pod(Struct, frozen=True, kw_only=True):
    uid: str
    name: str
    phase: str = "Pending"
    # What any of its containers asks for a non-zero amount of.
    resources: frozenset[str] = frozenset()
    # It has ResourceClaims, whose devices may be GPUs.
    dynamic: bool = False


class _Allocation(Struct):
    pod_uid: str = field(name="PodUID")
    resource: str = field(name="ResourceName")
    by_numa_node: dict[str, list[str]] = field(name="DeviceIDs")


class _Allocations(Struct):
    entries: list[_Allocation] | None = field(name="PodDeviceEntries")


class _Checkpoint(Struct):
    data: _Allocations = field(name="Data")


def _gpu_resources(pod: Pod, patterns: Collection[str]) -> list[str]:
    return [name for name in pod.resources if any(fnmatchcase(name, it) for it in patterns)]


def is_owner(pod: Pod, patterns: Collection[str]) -> bool:
    """One that is being deleted still is, until the kubelet has stopped it."""
    return pod.phase not in ("Succeeded", "Failed") and bool(pod.dynamic or _gpu_resources(pod, patterns))


def owed(owners: Iterable[Pod], patterns: Collection[str], checkpoint: bytes) -> frozenset[str] | None:
    """UUIDs, or None for every GPU. `checkpoint` is the kubelet's own record of the devices that it gave out."""
    try:
        allocations = msgspec.json.decode(checkpoint, type=_Checkpoint).data.entries or []
    except DECODE_ERRORS:
        allocations = []
    uuids: set[str] = set()
    for pod in owners:
        # The record grows a container at a time, and is whole once the pod runs.
        if pod.dynamic or pod.phase != "Running":
            return None
        for resource in _gpu_resources(pod, patterns):
            own = (it for it in allocations if (it.pod_uid, it.resource) == (pod.uid, resource))
            # A share of a time-sliced GPU is named UUID::N.
            given = {
                name.partition("::")[0] for it in own for ids in it.by_numa_node.values() for name in ids
            }
            if not given or not all(name.startswith("GPU-") for name in given):
                return None
            uuids |= given
    return frozenset(uuids)
