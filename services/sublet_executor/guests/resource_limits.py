"""Caps on a guest's cores, memory and processes, so that the host stays its owner's too.

The kernel enforces each where a cgroup can: v2 if the controller is delegated, else v1. Otherwise the
guest is pinned to some cores, and its keeper counts its memory and processes twice a second.
"""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sublet.config.schema import Guests
from sublet.contracts.leases import Launch
from sublet.host import cgroups, processes

CONTROLLERS = ("cpu", "memory", "pids")
_DEFAULT_PROCESSES = 4096
_PERIOD_MICROSECONDS = 100_000


class LeaseLimits(NamedTuple):
    """A lease's caps. Zero is no cap."""

    cpus: float
    memory_bytes: int
    processes: int


class Enforcement(NamedTuple):
    limits: LeaseLimits
    # Files for the guest's first process to write, in order, making their folders as needed.
    writes: list[tuple[str, str]]
    cores: list[int]
    # What is left for the keeper to watch.
    watched: LeaseLimits


def _words(path: Path) -> set[str]:
    with suppress(OSError):
        return set(path.read_text().split())
    return set()


def _version_1() -> dict[str, Path]:
    found = {name: cgroups.own_cgroup(name) for name in CONTROLLERS}
    return {name: own for name, own in found.items() if own and os.access(own, os.W_OK)}


def lacking() -> list[str]:
    """List the controllers that this process may not use."""
    own = cgroups.own_cgroup()
    usable = (_words(own / "cgroup.controllers") if own else set()) | _version_1().keys()
    return [name for name in CONTROLLERS if name not in usable]


def _delegate(cgroup: Path) -> set[str]:
    """Pass the controllers down to guests. A cgroup that does so can hold no process, so ours move to a leaf."""
    above = cgroup.parent
    wanted = _words(above / "cgroup.controllers") & set(CONTROLLERS)
    with suppress(OSError):
        if wanted - _words(above / "cgroup.subtree_control"):
            members = list(map(int, _words(above / "cgroup.procs")))
            strangers = (pid for pid in members if os.getppid() not in (pid, *processes.ancestors(pid)))
            if any(map(processes.exists, strangers)):
                return set()  # shared with processes that are not Sublet's
            (above / cgroups.SERVICES).mkdir(exist_ok=True)
            for pid in members:
                with suppress(ProcessLookupError):
                    (above / cgroups.SERVICES / "cgroup.procs").write_text(str(pid))
            (above / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in wanted))
        if wanted:
            (cgroup / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in wanted))
    return _words(cgroup / "cgroup.subtree_control")


class ResourceLimits:
    def __init__(self, guests: Guests, personal: bool, cgroup: Path | None) -> None:
        self._guests = guests
        self._personal = personal
        self._version_2 = _delegate(cgroup) if cgroup else set()
        # Each keeper has a cgroup of the same name in each of these.
        self.version_1 = {name: own / cgroup.name for name, own in _version_1().items()} if cgroup else {}
        self._cores = sorted(os.sched_getaffinity(0))
        self._memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def per_gpu(self, gpu_count: int) -> LeaseLimits:
        """Return the caps that come with one GPU. On a fleet, guests together get half the host by default."""
        guests, share = self._guests, 0 if self._personal else 0.5 / max(gpu_count, 1)
        return LeaseLimits(
            math.ceil(len(self._cores) * share) if guests.cpus_per_gpu is None else guests.cpus_per_gpu,
            int(self._memory_bytes * share) if guests.mem_per_gpu is None else guests.mem_per_gpu,
            (_DEFAULT_PROCESSES if share else 0) if guests.max_processes is None else guests.max_processes,
        )

    @property
    def host_cores(self) -> int:
        return len(self._cores)

    def lent_cores(self, gpu_count: int) -> int:
        """Count the cores that come with all the GPUs. This is the default for `node.cores`."""
        return min(math.ceil(self.per_gpu(gpu_count).cpus * gpu_count) or len(self._cores), len(self._cores))

    def cpus_of(self, lent: Iterable[int]) -> list[int]:
        """Map lent cores to CPUs, from the last down, since the first CPUs take more of the host's own work."""
        return sorted({self._cores[-1 - core % len(self._cores)] for core in lent})

    def limits(self, launch: Launch, gpus: int, gpu_count: int) -> LeaseLimits:
        """Return a lease's caps. A job may ask for less than comes with its GPUs, and never gets more."""
        each = self.per_gpu(gpu_count)
        # Ranks are pinned to cores of their own instead.
        cpus = 0 if launch.ranks else min(filter(None, (launch.cpus, each.cpus * gpus)), default=0)
        memory_bytes = min(filter(None, (launch.memory_bytes, each.memory_bytes * gpus)), default=0)
        return LeaseLimits(cpus, memory_bytes, each.processes)

    def enforce(self, limits: LeaseLimits, cgroup: Path | None, first_gpu: int) -> Enforcement:
        quota = limits.cpus and max(int(limits.cpus * _PERIOD_MICROSECONDS), 1000)
        files = {
            "cpu": (quota, "cpu.max", "cpu.cfs_quota_us"),
            "memory": (limits.memory_bytes, "memory.max", "memory.limit_in_bytes"),
            "pids": (limits.processes, "pids.max", "pids.max"),
        }
        writes, left = [], dict.fromkeys(CONTROLLERS, 0)
        for name, (value, file, old_file) in files.items():
            if cgroup and name in self._version_2:  # it is used again, so a cap that is not wanted is lifted
                writes.append((f"{cgroup}/{file}", str(int(value) or "max")))
            elif cgroup and name in self.version_1 and value:
                folder = self.version_1[name] / cgroup.name
                writes += [(f"{folder}/{old_file}", str(int(value))), (f"{folder}/cgroup.procs", "0")]
            else:
                left[name] = int(value)
        count = min(math.ceil(limits.cpus), len(self._cores)) if left["cpu"] else 0
        cores = self.cpus_of(range(first_gpu * count, (first_gpu + 1) * count))
        return Enforcement(limits, writes, cores, LeaseLimits(0, left["memory"], left["pids"]))
