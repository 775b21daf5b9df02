"""Using a simulated GPU, as a CUDA program would use a real one.

Each GPU is a folder, and a use of it is a locked file there. So SIGKILL frees the memory, and a
forked child keeps it under its dead parent's PID, as on hardware.
"""

import fcntl
import json
import os
from collections.abc import Iterable

from sublet import paths
from sublet.errors import SubletError

MEMORY_BYTES = 80 * 2**30
FOLDER_VARIABLE = "SUBLET_SIMULATED"


def _gpu_folders() -> list[str]:
    """Named INDEX_UUID, in order of index."""
    roots = [os.path.join(node, paths.SIMULATED_DIR) for node in paths.node_dirs()]
    for root in [os.environ.get(FOLDER_VARIABLE, ""), *roots]:
        if os.path.isdir(root):
            names = sorted(os.listdir(root), key=lambda name: int(name.partition("_")[0]))
            return [os.path.join(root, name) for name in names]
    raise SubletError("there are no simulated GPUs here; start some with: sublet up --simulate 4")


def occupy(
    gpus: Iterable[int | str] | None = None, *, memory_bytes: int = 2**30, utilization_pct: int = 100
) -> list[int]:
    """Use simulated GPUs until this process and its children exit, or close the returned descriptors.

    `gpus` are the node's indices or UUIDs. The default is CUDA_VISIBLE_DEVICES, or else GPU 0.
    """
    folders = _gpu_folders()
    descriptors = []
    for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",") if gpus is None else gpus:
        folder = next((f for f in folders if str(gpu) in os.path.basename(f).split("_")), None)
        if folder is None:
            raise SubletError(f"there is no simulated GPU {gpu!r}; they are numbered 0 to {len(folders) - 1}")
        name = os.urandom(8).hex()
        draft = os.path.join(folder, f".{name}")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        use = {"pid": os.getpid(), "memory_bytes": memory_bytes, "utilization_pct": utilization_pct}
        os.write(descriptor, json.dumps(use).encode())
        os.rename(draft, os.path.join(folder, name))
        os.set_inheritable(descriptor, True)
        descriptors.append(descriptor)
    return descriptors
