"""Decides which GPUs to claim for the node's pods. It is all of them until the kubelet has chosen a pod's."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import msgspec
from msgspec import Struct, field

from sublet.contracts.base import DECODE_ERRORS


class Pod(Struct, frozen=True, kw_only=True):
    uid: str
    name: str
    phase: str = "Pending"
    # The resources of which any of its containers asks for a non-zero amount.
    resources: frozenset[str] = frozenset()
    # It has ResourceClaims, whose devices may be GPUs.
    has_resource_claims: bool = False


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
    """Whether a pod needs GPUs. One that is being deleted still does, until the kubelet has stopped it."""
    wants_gpus = pod.has_resource_claims or bool(_gpu_resources(pod, patterns))
    return wants_gpus and pod.phase not in ("Succeeded", "Failed")


def gpus_needed(owners: Iterable[Pod], patterns: Collection[str], checkpoint: bytes) -> frozenset[str] | None:
    """The pods' GPUs by UUID, or None for all. `checkpoint` is the kubelet's record of the devices it gave out."""
    try:
        allocations = msgspec.json.decode(checkpoint, type=_Checkpoint).data.entries or []
    except DECODE_ERRORS:
        allocations = []
    uuids: set[str] = set()
    for pod in owners:
        # The record grows one container at a time, and is complete once the pod runs.
        if pod.has_resource_claims or pod.phase != "Running":
            return None
        for resource in _gpu_resources(pod, patterns):
            own = (it for it in allocations if (it.pod_uid, it.resource) == (pod.uid, resource))
            # A share of a time-sliced GPU is named UUID::N.
            names = (name for it in own for ids in it.by_numa_node.values() for name in ids)
            given = {name.partition("::")[0] for name in names}
            if not given or not all(name.startswith("GPU-") for name in given):
                return None
            uuids |= given
    return frozenset(uuids)
