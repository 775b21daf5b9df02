"""Finding a cgroup's folder: in the v2 hierarchy, or in the v1 hierarchy of a named controller."""

import os
import re
from pathlib import Path
from typing import NamedTuple

# The child cgroup to which Sublet's own processes move when their cgroup has to pass controllers down.
SERVICES = "sublet-services"


class Mount(NamedTuple):
    point: Path
    # The folder of the filesystem that shows at the mount point.
    root: Path
    kind: str
    options: list[str]


def _path(field: bytes) -> Path:
    """Decode a path in mountinfo, where the kernel writes a space or a backslash as an octal escape."""
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), field)))


def mounts() -> list[Mount]:
    found = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        mount, filesystem = (part.split() for part in line.split(b" - ", 1))
        options = os.fsdecode(filesystem[-1]).split(",")
        found.append(Mount(_path(mount[4]), _path(mount[3]), os.fsdecode(filesystem[0]), options))
    return found


def folder_of(cgroup: Path, controller: str = "") -> Path | None:
    """The folder of a cgroup, or None if no mount shows it. `cgroup` is as in /proc/PID/cgroup, and need not exist."""
    for point, root, kind, options in mounts():
        right_hierarchy = (kind == "cgroup" and controller in options) if controller else kind == "cgroup2"
        if right_hierarchy and cgroup.is_relative_to(root):
            return point / cgroup.relative_to(root)
    return None


def own_cgroup(controller: str = "") -> Path | None:
    memberships = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((Path(path) for _, names, path in memberships if controller in names.split(",")), None)
    found = own and folder_of(own, controller)
    return found.parent if found and found.name == SERVICES else found
