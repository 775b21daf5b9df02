"""The executor's own corner of cgroup v2, beneath the cgroup that it was born in."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

# Where Sublet's own processes go when their cgroup has to pass controllers down.
SERVICES = "sublet-services"


def own_cgroup(controller: str = "") -> Path | None:
    """In the v2 hierarchy, or in the v1 hierarchy of this controller."""
    memberships = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((Path(path) for _, names, path in memberships if controller in names.split(",")), None)
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, point = mount.split()[3:5]
        kind, options = filesystem.split()[0], filesystem.split()[-1].split(",")
        if (
            own
            and own.is_relative_to(root)
            and (kind == "cgroup" and controller in options if controller else kind == "cgroup2")
        ):
            found = Path(point, own.relative_to(root))
            return found.parent if found.name == SERVICES else found
    return None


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
