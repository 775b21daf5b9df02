"""Measures a guest's resident memory, from counters that the kernel keeps anyway.

`smaps_rollup` would be exact. But it walks the page tables, and keeps a killed process's mappings, and so its GPU's
memory, until the walk is over.
"""

from sublet.host import processes
from sublet_executor.guests.guest_cgroups import GuestCgroups


class ResidentMemory:
    """The memory of one keeper's guest."""

    def __init__(self, keeper_pid: int, cgroups: GuestCgroups) -> None:
        self._keeper_pid = keeper_pid
        self._cgroups = cgroups
        # The most that each fork can have inherited: what both it and its parent had when it was first seen.
        self._inherited_kib: dict[tuple[int, int], int] = {}

    def measure(self) -> int:
        """The bytes that the guest holds now, or the most that one of its processes has held, if that is more.

        Libraries and shared memory count once. So does what a fork inherited, and only a cgroup can tell how much
        of that it has since changed.
        """
        anonymous: dict[int, int] = {}
        inherited: dict[tuple[int, int], int] = {}
        private = mapped = largest_peak = 0
        # Parents come first. A status is read before its figures, or a fork that executes in between would count twice.
        for status in filter(None, map(processes.status, processes.descendants(self._keeper_pid))):
            figures = processes.counters(f"/proc/{status.pid}/status")
            own = anonymous[status.pid] = figures.get("RssAnon", 0)
            if status.is_fork:
                shared = min(own, anonymous.get(status.parent, 0))
                inherited[status.identity] = self._inherited_kib.get(status.identity, shared)
            private += max(own - inherited.get(status.identity, 0), 0)
            mapped = max(mapped, figures.get("RssFile", 0) + figures.get("RssShmem", 0))
            largest_peak = max(largest_peak, figures.get("VmHWM", 0))
        self._inherited_kib = inherited
        return max(max(1024 * private, _private_bytes_in(self._cgroups)) + 1024 * mapped, 1024 * largest_peak)


def _private_bytes_in(cgroups: GuestCgroups) -> int:
    if (folder := cgroups.folders.get("memory")) is None:
        return 0
    return processes.counters(f"{folder}/memory.stat").get("rss" if cgroups.is_v1("memory") else "anon", 0)
