"""Which GPUs the setting `node.gpus` leaves out. A name whose meaning is in doubt names no GPU."""

from collections.abc import Sequence

from sublet.contracts.sensor_link import CUDA_INDEX
from sublet_sensor.drivers.interface import Identity
from sublet_sensor.idle import NAMELESS


def exclusions(
    names: Sequence[str] | None, gpus: Sequence[Identity], cuda_device_order: str | None
) -> list[str | None]:
    """For each GPU, why it is not this node's to lend, or None if it is."""
    if names is None:
        return [None] * len(gpus)
    by_cuda = any(name.startswith(CUDA_INDEX) for name in names)
    doubt = _doubt_about_cudas_order(gpus, cuda_device_order) if by_cuda else None
    in_pci_order = sorted(range(len(gpus)), key=lambda index: gpus[index].pci_bus_id or "")
    by_name = {str(index): index for index in range(len(gpus))}
    if not doubt:
        by_name |= {f"{CUDA_INDEX}{place}": index for place, index in enumerate(in_pci_order)}
    found = {name: by_name.get(name, _by_uuid(name, gpus)) for name in names}
    named = ",".join(name.removeprefix(CUDA_INDEX) for name in names)[:100]
    reason = "not this node's to lend: CUDA_VISIBLE_DEVICES or node.gpus names "
    reason += f"only {named}" if names else "no GPU"
    if doubt:
        reason += f", but {doubt}"
    elif unknown := [name for name, index in found.items() if index is None]:
        reason += f", and {unknown[0].removeprefix(CUDA_INDEX)[:50]} is not one GPU of this node"
    return [None if index in found.values() else reason for index in range(len(gpus))]


def _by_uuid(name: str, gpus: Sequence[Identity]) -> int | None:
    """As in CUDA, any unique prefix of a UUID will do."""
    found = [index for index, gpu in enumerate(gpus) if gpu.uuid.lower().startswith(name.lower())]
    return found[0] if len(found) == 1 else None


def _doubt_about_cudas_order(gpus: Sequence[Identity], cuda_device_order: str | None) -> str | None:
    if any(gpu.uuid.startswith(NAMELESS) for gpu in gpus):
        return "CUDA's order is unknown until every GPU has answered; name GPUs by UUID"
    if cuda_device_order != "PCI_BUS_ID" and len({gpu.model for gpu in gpus}) > 1:
        return (
            "CUDA numbers GPUs of different models by speed; set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs"
        )
    return None
