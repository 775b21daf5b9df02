"""What a guest is doing: how long it has run, and which files it has open for writing. Every call blocks."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress

from sublet.files import folder_tree
from sublet.host import processes


class GuestActivity:
    def __init__(self) -> None:
        # None before the guest runs, and from when it is told to stop.
        self.keeper_pid: int | None = None
        self._clock = 0.0
        self._looked_at = time.monotonic()
        # Each process's nanoseconds on a CPU, and waiting for one.
        self._times: dict[int, tuple[int, int]] = {}

    def clock(self) -> float:
        """The seconds that the guest has run. While it is paused, or waits for a CPU, it may be between two files."""
        moment, pids, times = time.monotonic(), self._pids(), {}
        seconds = moment - self._looked_at if pids else 0
        lost = 0.0
        for pid in pids:
            state = processes.read(f"/proc/{pid}/stat").rpartition(b") ")[2][:1]
            ran, waited, *_ = (*map(int, processes.read(f"/proc/{pid}/schedstat").split()), 0, 0)
            before, times[pid] = self._times.get(pid, (0, 0)), (ran, waited)
            held_up = state == b"T" or (state in (b"R", b"D") and 0 < ran == before[0])
            lost = max(lost, seconds if held_up else (waited - before[1]) / 1e9)
        self._looked_at, self._times = moment, times
        if self.keeper_pid:
            self._clock += max(seconds - lost, 0)
        return self._clock

    def open_for_writing(self, top: int, paths: list[str], is_remote: bool) -> set[str]:
        """The kernel refuses a read lease on such a file. Where it grants none at all, the guest's own files tell."""
        found, unknown = set(), {}
        for path in paths:
            try:
                descriptor = folder_tree.open_file(top, path)
            except OSError as error:
                if not folder_tree.has_gone(error):  # a link has no writer, and reading shows what has gone
                    found.add(path)
                continue
            with folder_tree.closing(descriptor):
                if (refused := None if is_remote else _is_lease_refused(descriptor)) is None:
                    unknown[path] = os.fstat(descriptor).st_ino
                elif refused:
                    found.add(path)
        written = {inode for pid in self._pids() for inode in _written_by(pid)} if unknown else set()
        return found | {path for path, inode in unknown.items() if inode in written}

    def _pids(self) -> list[int]:
        return processes.descendants(pid) if (pid := self.keeper_pid) else []


def _is_lease_refused(descriptor: int) -> bool | None:
    """Closing the descriptor gives the lease up."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    return False


def _written_by(pid: int) -> Iterator[int]:
    """The inodes that a process has open for writing, or mapped so."""
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        for link in (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")):
            with suppress(FileNotFoundError, PermissionError):
                if os.lstat(link).st_mode & stat.S_IWUSR:  # the link's mode says how the file was opened
                    yield os.stat(link).st_ino
    for fields in map(bytes.split, processes.read(f"/proc/{pid}/maps").splitlines()):
        if fields[1][1::2] == b"ws":
            yield int(fields[4])
