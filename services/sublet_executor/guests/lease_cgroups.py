"""The executor's own cgroups, beneath the cgroup that it was born in. Nothing here touches any other folder."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from sublet.host.cgroups import own_cgroup

_OWN_NAME = re.compile(r"sublet-[0-9a-f]{12}")


def name_for(node_dir: str) -> str:
    return f"sublet-{hashlib.sha256(os.fsencode(node_dir)).hexdigest()[:12]}"


def create(node_dir: str) -> Path | None:
    """Make this node's cgroup. Returns None without delegation, or on a kernel that lacks `cgroup.kill` (before 5.14)."""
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
    named = _OWN_NAME.fullmatch(real.name) or _OWN_NAME.fullmatch(real.parent.name)
    return bool(named) and os.path.exists(real / "cgroup.procs")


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
