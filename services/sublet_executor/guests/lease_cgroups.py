"""The cgroups that bear a node's name. Nothing here touches any other folder."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from sublet.host.cgroups import own_cgroup

_OWN_NAME = re.compile(r"sublet-[0-9a-f]{12}(\.guest-[0-9]+)?")


def name_for(node_dir: str) -> str:
    return f"sublet-{hashlib.sha256(os.fsencode(node_dir)).hexdigest()[:12]}"


def guest_name(node_dir: str, number: int) -> str:
    return f"{name_for(node_dir)}.guest-{number}"


def of_node(parent: Path, node_dir: str) -> list[Path]:
    return list(parent.glob(f"{name_for(node_dir)}*"))


def create(node_dir: str) -> Path | None:
    """Make a v2 cgroup beneath this process's. Returns None without delegation, or before Linux 5.14's `cgroup.kill`."""
    own = own_cgroup()
    if own is None or not os.access(own / "cgroup.procs", os.W_OK):
        return None
    folder = own / name_for(node_dir)
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
    if (folder / "cgroup.kill").exists():
        return folder
    remove(folder)
    return None


def _made_by_sublet(folder: Path) -> bool:
    """Whether this is a node's cgroup, or the cgroup of one of its keepers."""
    real = Path(os.path.realpath(folder))
    return bool(_OWN_NAME.fullmatch(real.name)) and os.path.exists(real / "cgroup.procs")


def kill(folder: Path) -> None:
    if _made_by_sublet(folder):
        with suppress(OSError):
            (folder / "cgroup.kill").write_bytes(b"1")


def populated(folder: Path) -> bool:
    try:
        return "populated 1" in (folder / "cgroup.events").read_text()
    except (FileNotFoundError, NotADirectoryError):
        return False


def remove(folder: Path) -> None:
    """Remove a cgroup and those below it, as far as they are empty."""
    if _made_by_sublet(folder):
        for path, _, _ in os.walk(folder, topdown=False):
            with suppress(OSError):
                os.rmdir(path)
