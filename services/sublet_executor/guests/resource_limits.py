"""Caps on a guest's cores, memory and processes, so that the host stays its owner's too.

The kernel enforces each where a cgroup can: v2 if the controller is delegated, else v1. Otherwise the
guest is pinned to some cores, and its keeper counts its memory and processes twice a second.
"""

import math
import os
from collections.abc import Iterable
from typing import NamedTuple

from sublet.config.schema import Guests
from sublet.contracts.leases import Launch
from sublet_executor.guests.guest_cgroups import CONTROLLERS, GuestCgroups, usable_controllers

# The kernel counts threads, and libraries start one for each of the host's cores in every rank.
_PROCESSES_PER_GPU = 4096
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


def lacking() -> list[str]:
    """List the controllers that this process may not use."""
    return sorted(set(CONTROLLERS) - usable_controllers())


class ResourceLimits:
    def __init__(self, guests: Guests, personal: bool) -> None:
        self._guests = guests
        self._personal = personal
        self._cores = sorted(os.sched_getaffinity(0))
        self._memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def per_gpu(self, gpu_count: int) -> LeaseLimits:
        """Return the caps that come with one GPU. On a fleet, guests together get half the host by default."""
        guests, share = self._guests, 0 if self._personal else 0.5 / max(gpu_count, 1)
        return LeaseLimits(
            math.ceil(len(self._cores) * share) if guests.cpus_per_gpu is None else guests.cpus_per_gpu,
            int(self._memory_bytes * share) if guests.mem_per_gpu is None else guests.mem_per_gpu,
            (_PROCESSES_PER_GPU if share else 0) if guests.max_processes is None else guests.max_processes,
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
        processes = each.processes * gpus if self._guests.max_processes is None else each.processes
        return LeaseLimits(cpus, memory_bytes, processes)

    def enforce(self, limits: LeaseLimits, cgroups: GuestCgroups, first_gpu: int) -> Enforcement:
        quota = limits.cpus and max(int(limits.cpus * _PERIOD_MICROSECONDS), 1000)
        files = {
            "cpu": (quota, "cpu.max", "cpu.cfs_quota_us"),
            "memory": (limits.memory_bytes, "memory.max", "memory.limit_in_bytes"),
            "pids": (limits.processes, "pids.max", "pids.max"),
        }
        writes, left = [], dict.fromkeys(CONTROLLERS, 0)
        for name, (value, file, old_file) in files.items():
            # A cgroup is used again, so a cap that is not wanted is lifted.
            if (folder := cgroups.folders.get(name)) is None:
                left[name] = int(value)
            elif not cgroups.is_v1(name):
                writes.append((f"{folder}/{file}", str(int(value) or "max")))
            elif value or (name == "cpu" and self._guests.cpu_priority == "idle"):
                writes += [(f"{folder}/{old_file}", str(int(value) or -1)), (f"{folder}/cgroup.procs", "0")]
        count = min(math.ceil(limits.cpus), len(self._cores)) if left["cpu"] else 0
        cores = self.cpus_of(range(first_gpu * count, (first_gpu + 1) * count))
        return Enforcement(limits, writes, cores, LeaseLimits(0, left["memory"], left["pids"]))
