"""Works out which GPUs an owner means. An index depends on who counts, so in doubt the answer is all of them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sublet.contracts.gpus import Gpu
from sublet.contracts.owner_api import DeviceView, SlurmGpus


class Selection(NamedTuple):
    uuids: frozenset[str]
    # Why more GPUs were taken than were named.
    doubt: str | None = None


def in_pci_order(gpus: Iterable[Gpu]) -> list[Gpu]:
    """Sort GPUs as CUDA numbers them under CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    return sorted(gpus, key=lambda gpu: (gpu.pci_bus_id or "", gpu.index))


def all_identified(gpus: Sequence[Gpu], gpu_count: int) -> bool:
    """CUDA's numbering cannot be worked out while a GPU is missing from the list."""
    return len(gpus) == gpu_count and all(gpu.uuid.startswith("GPU-") for gpu in gpus)


def _is_index(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 6


def _by_uuid(name: str, gpus: Sequence[Gpu]) -> Gpu | None:
    """CUDA takes any unique prefix of a UUID."""
    found = [gpu for gpu in gpus if gpu.uuid.lower().startswith(name.lower())]
    return found[0] if len(found) == 1 and name.upper().startswith("GPU-") else None


def _pick(names: Iterable[str], numbered: Sequence[Gpu], gpus: Sequence[Gpu]) -> list[Gpu] | None:
    picked = []
    for name in names:
        gpu = numbered[int(name)] if _is_index(name) and int(name) < len(numbered) else _by_uuid(name, gpus)
        if gpu is None:
            return None
        picked.append(gpu)
    return picked or None


def seen_by(view: DeviceView, gpus: Sequence[Gpu], gpu_count: int, dev_filesystem: int) -> Selection:
    """Select the GPUs that a claim or an offer means."""
    if view.gpus == ():
        return Selection(frozenset())
    if view.slurm_gpus:
        return _allocated(view.slurm_gpus, gpus, gpu_count)
    reachable = in_pci_order(gpus)
    doubt = None
    if not all_identified(gpus, gpu_count):
        doubt = "not every GPU on the node can be identified"
    elif view.minor_numbers and all(gpu.minor_number is not None for gpu in gpus):
        reachable = [gpu for gpu in reachable if gpu.minor_number in view.minor_numbers] or reachable
    elif view.in_slurm or view.dev_filesystem != dev_filesystem:
        doubt = "GPUs are numbered differently inside Slurm or a container"
    if not doubt and view.cuda_device_order != "PCI_BUS_ID" and len({gpu.model for gpu in reachable}) > 1:
        doubt = "CUDA numbers GPUs of different models by speed, unless CUDA_DEVICE_ORDER=PCI_BUS_ID"

    visible: list[Gpu] | None = reachable
    numbered = [] if doubt else reachable
    if view.cuda_visible_devices is not None:
        visible = _pick((name.strip() for name in view.cuda_visible_devices.split(",")), numbered, gpus)
        numbered = visible or []
        if visible is None and not doubt:
            doubt = f"CUDA_VISIBLE_DEVICES={view.cuda_visible_devices[:100]!r} names no GPUs of this node"
    chosen = visible if view.gpus is None else _pick(view.gpus, numbered, gpus)
    if chosen is not None:
        return Selection(frozenset(gpu.uuid for gpu in chosen))
    doubt = doubt or f"{','.join(view.gpus or ())[:100]!r} is not among the {len(numbered)} that it can see"
    return Selection(frozenset(gpu.uuid for gpu in reachable), f"claimed every GPU in reach: {doubt}")


def _allocated(job: SlurmGpus, gpus: Sequence[Gpu], gpu_count: int) -> Selection:
    """Select every GPU that a Slurm job's indices may turn out to mean."""
    by_file = {gpu.index if gpu.simulated else gpu.minor_number: gpu for gpu in gpus}
    files = job.files or sorted(minor for minor in by_file if minor is not None)
    if not all_identified(gpus, gpu_count) or None in by_file:
        doubt = "not every GPU on the node can be identified"
    elif not by_file.keys() >= set(files):
        doubt = "gres.conf names a device file that is no GPU's"
    elif job.count not in (None, len(files)):
        doubt = f"Slurm has {job.count} of the node's GPUs; name each with File= in gres.conf"
    elif not job.confined and len({gpu.model for gpu in gpus}) > 1:
        doubt = "CUDA numbers GPUs of different models by speed; set ConstrainDevices=yes"
    elif not (job.orders and job.indices and all(0 <= index < len(files) for index in job.indices)):
        doubt = f"the job's GPUs are not among the {len(files)} in gres.conf"
    else:
        listed = [by_file[minor] for minor in files]
        orders = [listed if it == "files" else sorted(listed, key=lambda gpu: gpu.index) for it in job.orders]
        orders += [] if job.confined else [in_pci_order(gpus)]
        uuids = frozenset(order[index].uuid for order in orders for index in job.indices)
        if len(uuids) == len(set(job.indices)):
            return Selection(uuids)
        fix = "AutoDetect=nvml" if job.confined else "ConstrainDevices=yes"
        return Selection(uuids, f"claimed {len(uuids)} GPUs: Slurm's order may not be CUDA's; set {fix}")
    return Selection(frozenset(gpu.uuid for gpu in gpus), f"claimed every GPU: {doubt}")


def named_in_event(names: Iterable[int | str], gpus: Sequence[Gpu]) -> frozenset[str]:
    """Select the GPUs of a `training.resumed` event, whose indices are those that `sublet gpus` shows."""
    by_index = {str(gpu.index): gpu for gpu in gpus}
    found = [by_index.get(str(name)) or _by_uuid(str(name), gpus) for name in names]
    return frozenset(gpu.uuid for gpu in (found if found and all(found) else gpus) if gpu)
