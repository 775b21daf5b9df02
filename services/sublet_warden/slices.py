"""Reads and limits login users' slices, on cgroup v2, v1 or a mixture. A slice may vanish at any moment."""

import errno
import os
import re
from pathlib import Path

from sublet.errors import SubletError
from sublet.host import cgroups, processes
from sublet_warden.process_stats import unless_gone
from sublet_warden.wanted_limits import CORE, Resource

# cgroup v1 shows "no limit" as a number at least this large.
_ENDLESS_BYTES = 2**62
_LEAST_QUOTA_MICROSECONDS = 1000


def unit_of(uid: int) -> str:
    return f"user-{uid}.slice"


def _find(root: str, controller: str) -> Path | None:
    if root.startswith("/"):
        return cgroups.folder_of(Path(root), controller)
    own = cgroups.own_cgroup(controller)
    return own and own / root


class Slices:
    def __init__(self, root: str, min_uid: int) -> None:
        self._min_uid = min_uid
        self._v2 = _find(root, "")
        names = ("memory", "cpu", "cpuacct", "name=systemd")
        self._v1 = {name: folder for name in names if (folder := _find(root, name))}
        self._roots = list(dict.fromkeys(filter(None, (*self._v1.values(), self._v2))))
        if not self._roots:
            raise SubletError(
                f"no cgroup hierarchy is mounted that could hold {root}; "
                "run the warden on the host itself, or set warden.root"
            )

    def uids(self) -> list[int]:
        names = []
        for root in self._roots:
            with unless_gone():
                names += os.listdir(root)
        matches = (re.fullmatch(r"user-(0|[1-9][0-9]{0,9})\.slice", name) for name in names)
        return sorted(uid for uid in {int(it[1]) for it in matches if it} if uid >= self._min_uid)

    def pids(self, uid: int) -> set[int]:
        folder = next((it for root in self._roots if (it := root / unit_of(uid)).is_dir()), None)
        found: set[int] = set()
        # A loop and not recursion, since users may nest their own cgroups to any depth.
        waiting = [str(folder)] if folder else []
        while waiting:
            path = waiting.pop()
            with unless_gone():  # a threaded cgroup has no list, and a path can be too long to open
                found.update(map(int, processes.read(f"{path}/cgroup.procs").split()))
            with unless_gone(), os.scandir(path) as entries:
                waiting += [it.path for it in entries if it.is_dir()]
        return found - {0}

    def inode(self, uid: int, resource: Resource) -> int | None:
        """The inode of the slice's folder, which changes if the slice is removed and made again."""
        with unless_gone():
            return self._file(uid, resource, ".").stat().st_ino
        return None

    def cpu_seconds(self, uid: int) -> float | None:
        if "cpuacct" in self._v1 and (words := self._words(uid, "cpuacct", "cpuacct.usage")):
            return int(words[0]) / 1e9
        # Every v2 cgroup counts this, with or without the controller.
        used = self._table(uid, "", "cpu.stat").get("usage_usec")
        return None if used is None else used / 1e6

    def memory_bytes(self, uid: int) -> int | None:
        """The slice's memory without page cache. Files in tmpfs count, since they cannot be dropped."""
        stat = self._memory_stat(uid)
        return stat.get("anon", stat.get("rss", 0)) + stat.get("shmem", 0) if stat else None

    def unreclaimable_bytes(self, uid: int) -> int | None:
        """The memory that the kernel could not reclaim at once, including the kernel's own."""
        stat = self._memory_stat(uid)
        usage_file = "memory.usage_in_bytes" if "memory" in self._v1 else "memory.current"
        charged = self._words(uid, "memory", usage_file)
        if not (stat and charged):
            return None
        cached = sum(stat.get(name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
        unwritten = sum(stat.get(name, 0) for name in ("dirty", "writeback", "file_dirty", "file_writeback"))
        return max(int(charged[0]) - cached, self.memory_bytes(uid) or 0) + unwritten

    def limit(self, uid: int, resource: Resource) -> int | None:
        words = self._words(uid, resource, self._limit_file(resource))
        if not words or not words[0].isdigit() or int(words[0]) >= _ENDLESS_BYTES:
            return None
        return int(words[0]) if resource == "memory" else round(int(words[0]) * CORE / self._period(uid))

    def set_limit(self, uid: int, resource: Resource, value: int | None) -> None:
        """Write a limit to the slice's file, or remove it for None. Raises `OSError`."""
        if value is not None and resource == "cpu":
            value = max(round(value * self._period(uid) / CORE), _LEAST_QUOTA_MICROSECONDS)
        endless = b"-1" if resource in self._v1 else b"max"
        descriptor = os.open(self._file(uid, resource, self._limit_file(resource)), os.O_WRONLY)
        try:
            os.write(descriptor, endless if value is None else b"%d" % value)
        finally:
            os.close(descriptor)

    def _limit_file(self, resource: Resource) -> str:
        if resource not in self._v1:
            return f"{resource}.max"
        return "cpu.cfs_quota_us" if resource == "cpu" else "memory.limit_in_bytes"

    def _period(self, uid: int) -> int:
        words = self._words(uid, "cpu", "cpu.cfs_period_us" if "cpu" in self._v1 else "cpu.max")
        return int(words[-1]) if words else CORE

    def _memory_stat(self, uid: int) -> dict[str, int]:
        stat = self._table(uid, "memory", "memory.stat")
        if "memory" not in self._v1:
            return stat
        return {name.removeprefix("total_"): it for name, it in stat.items() if name.startswith("total_")}

    def _file(self, uid: int, controller: str, name: str) -> Path:
        if root := self._v1.get(controller, self._v2):
            return root / unit_of(uid) / name
        raise FileNotFoundError(errno.ENOENT, f"no hierarchy has the {controller} controller")

    def _words(self, uid: int, controller: str, name: str) -> list[str]:
        with unless_gone():
            return self._file(uid, controller, name).read_text().split()
        return []

    def _table(self, uid: int, controller: str, name: str) -> dict[str, int]:
        words = self._words(uid, controller, name)
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))
