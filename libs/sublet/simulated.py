"""Using a simulated GPU, as a CUDA program would use a real one.

Each GPU is a folder, and each use of it is a locked file there. So, as on hardware, SIGKILL frees the
memory, and a forked child keeps it in use under its dead parent's PID.
"""

import fcntl
import json
import mmap
import os
import re
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal

from sublet.errors import SubletError
from sublet.host import paths, processes

MEMORY_BYTES = 80 * 2**30
MODEL = "Simulated GPU"
FOLDER_VARIABLE = "SUBLET_SIMULATED"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_IMPAIRMENT_FILE = ".impairment"
# struct flock: the type, whence, start, length and PID.
_LOCK = struct.Struct("hhqqi4x")
# No process has this PID.
_EXITED_PID = 2**22

# A process starts CUDA only once. Each entry is a PID and a node's folder.
_started: set[tuple[int, str]] = set()

# The first four show only in a pulse.
Impairment = Literal["slow", "stalling", "link", "wrong", "ecc", "hot", "none"]


def gpu_folders_in(root: str) -> list[str]:
    """The folders named INDEX_UUID, in order of index."""
    names = [name for name in os.listdir(root) if re.fullmatch(r"[0-9]+_GPU-[0-9a-f-]{36}", name)]
    return [os.path.join(root, name) for name in sorted(names, key=lambda name: int(name.partition("_")[0]))]


def _gpu_folders() -> list[str]:
    roots = [os.path.join(node, paths.SIMULATED_DIR) for node in paths.node_dirs()]
    for root in [os.environ.get(FOLDER_VARIABLE, ""), *roots]:
        if os.path.isdir(root):
            return gpu_folders_in(root)
    raise SubletError("there are no simulated GPUs here; start some with: sublet up --simulate 4")


def _folder_of(gpu: int | str) -> str:
    folders = _gpu_folders()
    for folder in folders:
        if str(gpu) in os.path.basename(folder).split("_"):
            return folder
    raise SubletError(f"there is no simulated GPU {gpu!r}; they are numbered 0 to {len(folders) - 1}")


def visible_folders() -> list[str]:
    """As in CUDA, an index counts only the GPUs in reach, which in a sandbox are the lease's."""
    numbered = {str(number): folder for number, folder in enumerate(_gpu_folders())}
    return [numbered.get(name) or _folder_of(name) for name in os.environ.get(_VISIBLE, "0").split(",")]


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def pid_of(descriptor: int, use: Mapping[str, int]) -> int:
    """The PID behind a use's file and its contents, as the caller numbers processes. A sandbox has other numbers."""
    if "pid_namespace" not in use or use["pid_namespace"] == _pid_namespace():
        return int(use["pid"])
    lock = fcntl.fcntl(descriptor, fcntl.F_GETLK, _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
    return max(int(_LOCK.unpack(lock)[-1]), 0) or _EXITED_PID


def start_cuda(gpu_folders: list[str]) -> None:
    """Do what the CUDA hold sees of a real `cuInit`: with the library loaded and these GPUs visible, open the hold file."""
    node_dir = os.path.dirname(os.path.dirname(gpu_folders[0]))
    if (os.getpid(), node_dir) in _started:
        return
    _started.add((os.getpid(), node_dir))
    before = os.environ.get(_VISIBLE)
    os.putenv(_VISIBLE, ",".join(folder.rpartition("_")[2] for folder in gpu_folders))
    try:
        with suppress(OSError), open(os.memfd_create("libcuda.so.simulated"), "r+b") as library:
            library.truncate(1)
            with mmap.mmap(library.fileno(), 1):
                os.close(os.open(os.path.join(node_dir, paths.HOLD_FILE), os.O_RDONLY))
    finally:
        os.unsetenv(_VISIBLE) if before is None else os.putenv(_VISIBLE, before)


def occupy(
    gpus: Iterable[int | str] | None = None, *, memory_bytes: int = 2**30, utilization_pct: int = 100
) -> list[int]:
    """Use simulated GPUs until this process and its children exit, or close the returned descriptors.

    `gpus` are the node's indices or UUIDs. The default is CUDA_VISIBLE_DEVICES, or else GPU 0.
    """
    descriptors = []
    folders = visible_folders() if gpus is None else list(map(_folder_of, gpus))
    if folders:
        start_cuda(folders)
    for folder in folders:
        name = os.urandom(8).hex()
        draft = os.path.join(folder, f".{name}")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with suppress(OSError):  # this lock is for `pid_of`. On NFS the first one is in its way
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        use = {"pid": os.getpid(), "pid_namespace": _pid_namespace()}
        use |= {"memory_bytes": memory_bytes, "utilization_pct": utilization_pct}
        os.write(descriptor, json.dumps(use).encode())
        os.rename(draft, os.path.join(folder, name))
        os.set_inheritable(descriptor, True)
        descriptors.append(descriptor)
    return descriptors


def impair(gpus: Iterable[int | str], impairment: Impairment) -> None:
    """Give simulated GPUs a fault for the health checks to find. "none" mends them, as a reset would."""
    for gpu in gpus:
        paths.write_atomically(os.path.join(_folder_of(gpu), _IMPAIRMENT_FILE), impairment.encode(), 0o644)


def impairment_in(gpu_folder: str) -> str:
    return processes.read(os.path.join(gpu_folder, _IMPAIRMENT_FILE)).decode(errors="replace") or "none"


def impairment_of(gpu: int | str) -> str:
    return impairment_in(_folder_of(gpu))
