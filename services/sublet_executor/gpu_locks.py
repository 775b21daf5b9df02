"""Keeps two Sublets on one machine from lending the same real GPU. The first to hold a GPU's marker lends it."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress

from sublet.contracts.gpus import Gpu
from sublet.host import processes
from sublet.owner import markers


class GpuLocks:
    def __init__(self) -> None:
        self._held: dict[str, socket.socket | None] = {}
        self._refused: dict[str, str] = {}

    def take(self, gpus: Iterable[Gpu]) -> dict[str, str]:
        """Lock each real GPU that is not yet this node's. Returns why each of the rest is refused, by UUID."""
        refused = {}
        for gpu in gpus:
            if not gpu.simulated and gpu.uuid.startswith("GPU-") and gpu.uuid not in self._held:
                try:
                    if sock := markers.take_name(f"gpu/{gpu.uuid}"):
                        self._held[gpu.uuid] = sock
                    elif gpu.uuid not in self._refused and _is_lent_to_us(gpu.uuid):
                        self._held[gpu.uuid] = None
                    else:
                        refused[gpu.uuid] = self._refused.get(gpu.uuid) or _other_lender(gpu.uuid)
                except OSError as error:
                    refused[gpu.uuid] = f"the node cannot lock it against another Sublet: {error.strerror}"
        self._refused = refused
        return refused


def _is_lent_to_us(uuid: str) -> bool:
    """Whether this node is itself a guest of the one that lends the GPU, as in `sublet selftest`."""
    found = markers.taken_by(f"gpu/{uuid}")
    return found is not None and found[0] in processes.ancestors(os.getpid())


def _other_lender(uuid: str) -> str:
    with suppress(OSError):
        if found := markers.taken_by(f"gpu/{uuid}"):
            return f"another Sublet on this machine lends it (PID {found[0]}, UID {found[1]})"
    return "another Sublet on this machine lends it"
