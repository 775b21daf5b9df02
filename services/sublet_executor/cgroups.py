"""The executor's own corner of cgroup v2, beneath the cgroup that it was born in."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from sublet.hierarchies import own_cgroup


def create(node_dir: str) -> Path | None:
    """This node's cgroup. None without delegation, or on a kernel that lacks `cgroup.kill` (before 5.14)."""
    own = own_cgroup()
    if own is None or not os.access(own / "cgroup.procs", os.W_OK):
        return None
    folder = own / f"sublet-{hashlib.sha256(os.fsencode(node_dir)).hexdigest()[:12]}"
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
    if (folder / "cgroup.kill").exists():
        return folder
    remove(folder)
    return None


def kill(folder: Path) -> None:
    with suppress(OSError):
        (folder / "cgroup.kill").write_bytes(b"1")


def populated(folder: Path) -> bool:
    with suppress(OSError):
        return "populated 1" in (folder / "cgroup.events").read_text()
    return False


def remove(folder: Path) -> None:
    """Remove a cgroup and those below it, as far as they are empty."""
    for path, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(path)
