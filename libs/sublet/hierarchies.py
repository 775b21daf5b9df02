"""Finding a cgroup's folder: in the v2 hierarchy, or in the v1 hierarchy of a named controller."""

from pathlib import Path

# Where Sublet's own processes go when their cgroup has to pass controllers down.
SERVICES = "sublet-services"


def folder_of(cgroup: Path, controller: str = "") -> Path | None:
    """`cgroup` is as /proc/PID/cgroup gives it, and need not exist. None if no mount shows it."""
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, point = mount.split()[3:5]
        kind, options = filesystem.split()[0], filesystem.split()[-1].split(",")
        if cgroup.is_relative_to(root) and (
            kind == "cgroup" and controller in options if controller else kind == "cgroup2"
        ):
            return Path(point, cgroup.relative_to(root))
    return None


def own_cgroup(controller: str = "") -> Path | None:
    memberships = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((Path(path) for _, names, path in memberships if controller in names.split(",")), None)
    found = own and folder_of(own, controller)
    return found.parent if found and found.name == SERVICES else found
