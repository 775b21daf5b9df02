"""What the guard's threads know of each guest, and what they can ask of the executor."""

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

from sublet.host import processes
from sublet_executor.core.lease import Cause
from sublet_executor.guests.accounts import Account


class Written(NamedTuple):
    """Bytes that were written, as the kernel counts them: to disks, and to any descriptor."""

    to_disks: int
    to_anything: int


def _written_by(pid: int) -> Written | None:
    """What a process and all that it has reaped wrote, or None if that cannot be read."""
    fields = processes.counters(f"/proc/{pid}/io")
    return Written(fields["write_bytes"], fields["wchar"]) if fields else None


class Measured(NamedTuple):
    size_bytes: int
    at: float


class WatchedGuest:
    """One lease's guest. Each attribute is replaced whole, and by one thread, so that any other can read it."""

    def __init__(
        self,
        lease_id: str,
        keeper_pid: int,
        gpus: int,
        own_folders: Mapping[str, Account | None],
    ) -> None:
        self.lease_id, self.keeper_pid, self.gpus = lease_id, keeper_pid, gpus
        # Each with the account that may list it. None is the node's own.
        self.own_folders = own_folders
        # Further folders in which it may be writing.
        self.other_folders: frozenset[str] = frozenset()
        # What it holds on each disk, by mount point.
        self.measured: dict[str, Measured] = {}
        # What it was allowed to take with `fallocate`, which the kernel does not count as written.
        self.allocated_bytes = 0
        # The floor of each disk that was not watched when it first called `fallocate` there, by device.
        self.first_floors: dict[int, int] = {}
        # False once it has been killed. A guest can fill a disk during its grace too.
        self.running = True
        self.gone_at: float | None = None
        self._seconds_by_pid: dict[int, float] = {}
        self._cpus: frozenset[int] = frozenset()
        self._before: Written | None = None
        self._in_all: Written | None = None
        with suppress(OSError):
            self._before = _written_by(keeper_pid)

    def pids(self) -> list[int]:
        return processes.descendants(self.keeper_pid) if self.gone_at is None else []

    def note_gone(self, now: float) -> None:
        """Call this before its keeper takes another guest."""
        with suppress(OSError):
            self._in_all = _written_by(self.keeper_pid)
        self._in_all, self.running, self.gone_at = self._in_all or self._before, False, now

    def written(self) -> Written | None:
        """All that it has written, or None if that cannot be read. Parents come first, so nothing counts twice."""
        parts = [_written_by(self.keeper_pid) if self.gone_at is None else self._in_all]
        for pid in self.pids():
            if (part := _written_by(pid)) or "living" in processes.thread_states(pid):
                parts.append(part)
        if self._before is None or None in parts:
            return None
        totals = zip(map(sum, zip(*filter(None, parts), strict=True)), self._before, strict=True)
        return Written(*(total - before + self.allocated_bytes for total, before in totals))

    def memory_bytes(self) -> int:
        """Its resident memory, without the page cache. A page that its processes share counts for each."""
        pids = self.pids()
        each = [processes.counters(f"/proc/{pid}/status") for pid in pids]
        private, shared = (1024 * sum(it.get(kind, 0) for it in each) for kind in ("RssAnon", "RssShmem"))
        with suppress(
            OSError, IndexError
        ):  # files in a sandbox's own /dev/shm count even if nothing maps them
            if not os.path.samefile(shm := f"/proc/{pids[0]}/root/dev/shm", "/dev/shm"):
                found = os.statvfs(shm)
                shared = max(shared, (found.f_blocks - found.f_bfree) * found.f_frsize)
        return private + shared

    def cpu_use(self) -> tuple[float, frozenset[int]]:
        """The CPU time of all its keeper's guests so far, and the CPUs on which its working processes may run."""
        keepers_seconds, cpus = processes.cpu_seconds(self.keeper_pid), set()
        before, self._seconds_by_pid = (
            self._seconds_by_pid,
            {pid: processes.cpu_seconds(pid) for pid in self.pids()},
        )
        for pid, seconds in self._seconds_by_pid.items():
            if seconds != before.get(pid):  # a wrapper that only waits may be free to run anywhere
                with suppress(ProcessLookupError):
                    cpus |= os.sched_getaffinity(pid)
        self._cpus = frozenset(cpus) or self._cpus
        return keepers_seconds + sum(self._seconds_by_pid.values()), self._cpus


class Guard(Protocol):
    """The executor, as a watching thread sees it. No call waits."""

    # Those that run, and those that wrote and have only just gone.
    guests: tuple[WatchedGuest, ...]

    def new_alarm(self) -> threading.Event:
        """Make an event that is set whenever a guest starts, for as long as the caller keeps it."""

    def stop(self, lease_id: str, cause: Cause) -> None: ...

    def pause_only(self, lease_ids: frozenset[str]) -> None: ...

    def set_shortage(self, of_what: str, text: str | None) -> None:
        """Say why no guest may start, or that this reason is over."""
