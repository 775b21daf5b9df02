"""Where guests' cgroups go, and which controllers each has.

The kernel shares the CPU among sibling cgroups, so a guest's priority counts against an owner only at the level where
their cgroups part. A root node therefore puts its guests at the top of the hierarchy that has the CPU controller,
beside `user.slice` and `system.slice`. It never takes them out of a cgroup that has a cap.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sublet.config.schema import Config
from sublet.errors import SubletError
from sublet.host import cgroups, processes
from sublet_executor.guests import lease_cgroups

CONTROLLERS = ("cpu", "memory", "pids")
_CAPS = ("cpu.max", "cpu.cfs_quota_us", "cpuset.cpus", "memory.max", "memory.high", "io.max")
_NO_CAP: tuple[list[str], ...] = ([], ["max"], ["-1"])


class GuestCgroups(NamedTuple):
    """The cgroups of one keeper's guests."""

    # The cgroup in the v2 hierarchy, through which the guest is killed.
    unified: Path | None
    # By controller. Each is either `unified`, or a v1 cgroup that may not have been made yet.
    folders: dict[str, Path]

    def is_v1(self, controller: str) -> bool:
        return self.folders[controller] != self.unified


def _words(path: Path) -> list[str]:
    return processes.read(str(path)).decode().split()


def version_1() -> dict[str, Path]:
    """This process's own cgroup, for each v1 controller that it may use."""
    found = {name: cgroups.own_cgroup(name) for name in CONTROLLERS}
    return {name: own for name, own in found.items() if own and os.access(own, os.W_OK)}


def usable_controllers() -> set[str]:
    own = cgroups.own_cgroup()
    return {*(_words(own / "cgroup.controllers") if own else ()), *version_1()}


def highest_uncapped(own: Path) -> Path:
    """The highest cgroup in which a guest would escape none of the caps that are on `own`."""
    while os.access(own.parent / "cgroup.procs", os.W_OK) and all(
        _words(own / name)[:1] in _NO_CAP for name in _CAPS
    ):
        own = own.parent
    return own


def _is_top(folder: Path) -> bool:
    """Whether this is the top of the host's hierarchy, and not merely of a container's part of it."""
    is_v2 = (folder / "cgroup.controllers").exists()
    return not (folder / "cgroup.type").exists() if is_v2 else (folder / "release_agent").exists()


def _delegate(above: Path) -> list[str]:
    """Pass the controllers down to guests. Below the top, a cgroup that does so holds no process, so ours move out."""
    wanted = set(_words(above / "cgroup.controllers")) & set(CONTROLLERS)
    with suppress(OSError):
        if missing := wanted.difference(_words(above / "cgroup.subtree_control")):
            members = [] if _is_top(above) else list(map(int, _words(above / "cgroup.procs")))
            strangers = (pid for pid in members if os.getppid() not in (pid, *processes.ancestors(pid)))
            if any(map(processes.exists, strangers)):
                return []  # shared with processes that are not Sublet's
            for pid in members:
                (above / cgroups.SERVICES).mkdir(exist_ok=True)
                with suppress(ProcessLookupError):
                    (above / cgroups.SERVICES / "cgroup.procs").write_text(str(pid))
            (above / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in missing))
    return [name for name in _words(above / "cgroup.subtree_control") if name in CONTROLLERS]


class NodeCgroups:
    """The cgroups in which one node makes its guests' cgroups."""

    def __init__(self, config: Config) -> None:
        self._node_dir, containment = config.node.directory, config.node.containment
        climbs = config.harvest.allow_exec and config.guests.cpu_priority == "idle" and os.geteuid() == 0
        self.unified: Path | None = None
        self._parents = version_1() if containment != "subreaper" else {}
        if climbs and "cpu" in self._parents:
            self._parents["cpu"] = highest_uncapped(self._parents["cpu"])
        if containment != "subreaper" and (probe := lease_cgroups.create(self._node_dir)):
            lease_cgroups.remove(probe)
            top = highest_uncapped(probe.parent) if climbs else probe.parent
            self.unified = top if "cpu" in _words(top / "cgroup.controllers") else probe.parent
            self._parents |= dict.fromkeys(_delegate(self.unified), self.unified)
        elif containment == "cgroup":
            raise SubletError(
                'node.containment is "cgroup", but this process may not make a cgroup v2 child with cgroup.kill; '
                'run it under systemd with Delegate=yes on Linux 5.14 or later, or use "auto"'
            )
        # Whether the kernel can put guests behind every other process on the host.
        self.at_the_top = "cpu" in self._parents and _is_top(self._parents["cpu"])

    def of_keeper(self, number: int) -> GuestCgroups:
        name = lease_cgroups.guest_name(self._node_dir, number)
        folders = {controller: parent / name for controller, parent in self._parents.items()}
        return GuestCgroups(self.unified / name if self.unified else None, folders)

    def remove_empty(self) -> None:
        for parent in {*self._parents.values(), *filter(None, [self.unified])}:
            for folder in lease_cgroups.of_node(parent, self._node_dir):
                lease_cgroups.remove(folder)
