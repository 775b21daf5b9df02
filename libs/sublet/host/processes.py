"""Processes, as Linux shows them. Any of them may exit between two calls, so nothing here raises for that.

Any other failure, such as a shortage of descriptors, raises `OSError`. It must not look as if the process had gone.
"""

from __future__ import annotations

import errno
import os
import select
import signal
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PID_LIMIT = 2**22
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_GONE_OR_HIDDEN = (FileNotFoundError, NotADirectoryError, ProcessLookupError, PermissionError)
_PF_EXITING = 4
_PF_FORKNOEXEC = 0x40
_CPUCLOCK_SCHED = 2
_libc_cache: list[Any] = []


def read(path: str, one_record: bool = False) -> bytes:
    """Read a file under /proc. Returns no bytes if it has gone or is not ours to read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except _GONE_OR_HIDDEN:
        return b""
    try:
        data = b""
        while part := os.read(descriptor, 65536):
            data += part
            if one_record:
                break
        return data
    except OSError as error:
        if isinstance(error, _GONE_OR_HIDDEN) or error.errno == errno.ENODEV:  # ENODEV: a removed cgroup
            return b""
        raise
    finally:
        os.close(descriptor)


def write(path: str, text: str) -> None:
    """Write to a file under /proc or in a cgroup. Unlike the rest, this raises `OSError` if it has gone."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def counters(path: str) -> dict[str, int]:
    """Read the lines that give a name and a number, from a file under /proc or in a cgroup."""
    rows = (line.split() for line in read(path).decode(errors="replace").split("\n"))
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id").decode().strip()


def _stat(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat, starting at the state. The name before it may hold any character."""
    return read(f"/proc/{pid}/stat", one_record=True).rpartition(b")")[2].split()


def parent(pid: int) -> int | None:
    fields = _stat(pid)
    return int(fields[1]) if fields else None


def start_ticks(pid: int) -> int | None:
    """When a living process started. Together with the PID, this identifies one process for the whole boot."""
    fields = _stat(pid)
    return int(fields[19]) if fields and fields[0] not in (b"Z", b"X") else None


class Status:
    """A living process at one moment. Only the signals below 32 are known."""

    def __init__(self, pid: int, name: str, fields: list[bytes]) -> None:
        self.pid, self.name, self.parent = pid, name, int(fields[1])
        # The PID and the start time, which no other process has until the next boot.
        self.identity = pid, int(fields[19])
        # Whether it has executed no program since it was forked.
        self.is_fork = bool(int(fields[6]) & _PF_FORKNOEXEC)
        self._blocked, self._ignored, self._caught = map(int, fields[29:32])

    def handles(self, number: int) -> bool:
        """Whether it has a handler for the signal, or blocks it, as one does that reads it from a descriptor."""
        return bool((self._caught | self._blocked) >> (number - 1) & 1) and not self.ignores(number)

    def ignores(self, number: int) -> bool:
        return bool(self._ignored >> (number - 1) & 1)


def status(pid: int) -> Status | None:
    """None if the process has exited. One whose first thread alone has exited looks like a zombie, but lives."""
    head, _, tail = read(f"/proc/{pid}/stat", one_record=True).rpartition(b")")
    fields = tail.split()
    if not fields or (fields[0] in (b"Z", b"X") and int(fields[17]) <= 1):
        return None
    return Status(pid, head.partition(b"(")[2].decode(errors="replace"), fields)


def cpu_seconds(pid: int) -> float:
    """The CPU time of a process and of all that it has reaped. Its own comes from its clock, which is finer than /proc."""
    try:
        own = time.clock_gettime(~pid << 3 | _CPUCLOCK_SCHED)
    except OSError:  # it has gone
        return 0
    return own + sum(map(int, _stat(pid)[13:15])) / os.sysconf("SC_CLK_TCK")


def exists(pid: int) -> bool:
    """Whether a process exists, even one of another user's that /proc hides."""
    if not 0 < pid <= _PID_LIMIT:
        return False
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def program(pid: int) -> str:
    """The executable's name. For another user's process only the name it gives itself can be read."""
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).removesuffix(" (deleted)")
    except OSError:
        return read(f"/proc/{pid}/comm").decode(errors="replace").strip()


def ancestors(pid: int) -> list[int]:
    """A process's ancestors, parent first. If one exits during the walk, the walk starts again."""
    chain: list[int] = []
    for _ in range(5):
        chain, above = [], parent(pid)
        while above:
            chain.append(above)
            above = parent(above)
        if above == 0 or not chain:
            break
    return chain


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children_of_thread(pid: int, thread: int) -> list[int]:
    if not _KERNEL_LISTS_CHILDREN:
        return [other for other in all_pids() if parent(other) == pid] if thread == pid else []
    return [int(child) for child in read(f"/proc/{pid}/task/{thread}/children").split()]


def _threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except _GONE_OR_HIDDEN:
        return []


def children(pid: int) -> list[int]:
    return [child for thread in _threads(pid) for child in children_of_thread(pid, thread)]


def thread_states(pid: int) -> set[str]:
    """The states of a process's threads, each of which is `dead`, `exiting` or `living`."""
    states = set()
    for thread in _threads(pid):
        if fields := _stat(f"{pid}/task/{thread}"):
            exiting = int(fields[6]) & _PF_EXITING
            states.add("dead" if fields[0] == b"Z" else "exiting" if exiting else "living")
    return states


def is_runnable(pid: int) -> bool:
    """Whether any of a process's threads has the CPU, or waits only for that."""
    return any(_stat(f"{pid}/task/{thread}")[:1] == [b"R"] for thread in _threads(pid))


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for known in found:
        found += children(known)
    return found


def uid(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except _GONE_OR_HIDDEN:
        return None


class Handle:
    """One process, pinned by a pidfd where there is one, so that a reused PID is never signalled.

    Open the handle first, then check that the process is the one meant, then signal.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._descriptor: int | None = None
        try:
            self._descriptor = os.pidfd_open(pid)
        except (AttributeError, OSError):  # gone, a kernel before 5.3, or a Python built without pidfds
            return

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def signal(self, number: int) -> bool:
        """Send a signal. Returns False only if this user may not signal the process."""
        try:
            if self._descriptor is None:
                os.kill(self._pid, number)
            else:
                signal.pidfd_send_signal(self._descriptor, number)
        except (ProcessLookupError, PermissionError) as error:
            return isinstance(error, ProcessLookupError)
        return True

    def signal_with_group(self, number: int) -> None:
        """Signal a process that was seen just now, and the process group that it leads, if any."""
        try:
            os.killpg(self._pid, number)
        except (ProcessLookupError, PermissionError):
            self.signal(number)

    def wait(self, seconds: float) -> None:
        """Wait this long at most for the process to exit, where the kernel can tell."""
        if self._descriptor is not None:
            select.select([self._descriptor], [], [], seconds)


def kill_children(pid: int) -> None:
    """Send SIGKILL to a single-threaded process's children, and to any group that one leads. This walks no tree."""
    handles = {child: Handle(child) for child in children_of_thread(pid, pid)}
    try:
        for child in children_of_thread(pid, pid):
            if child in handles:
                handles[child].signal_with_group(signal.SIGKILL)
    finally:
        for handle in handles.values():
            handle.close()


def restore_priority(pid: int) -> None:
    """Give a process, and any group that it leads, the usual priority, as far as this user may. Exiting takes CPU time."""
    try:
        try:
            os.setpriority(os.PRIO_PROCESS, pid, 0)
            os.setpriority(os.PRIO_PGRP, pid, 0)
        finally:  # an ordinary user may do this much, though only ten times a second
            write(f"/proc/{pid}/autogroup", "0")
    except OSError:
        return


def signal_descendants(root: int, number: int, spare: frozenset[int] = frozenset()) -> dict[int, bool]:
    """Signal everything below `root`, parents first, except the trees of `spare`.

    `root` must be a subreaper. A process forked during the walk can be missed: it ends up as a
    child of `root`, so a caller that must get them all walks again until `root` has no children.
    Returns each PID that was found, with whether it could be signalled.
    """
    family: dict[int, bool] = {}
    waiting = [pid for pid in children(root) if pid not in spare]
    while waiting:
        pid = waiting.pop()
        with Handle(pid) as handle:
            if pid not in family and ((above := parent(pid)) == root or above in family):
                waiting += children(pid)
                family[pid] = handle.signal(number)
    return family


def libc() -> Any:
    """The C library. It is loaded only when needed, since that takes milliseconds that a claim should not pay."""
    if not _libc_cache:
        import ctypes

        _libc_cache.append(ctypes.CDLL(None, use_errno=True))
        _libc_cache[0].prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
        _libc_cache[0].syscall.argtypes = [ctypes.c_long] * 4
    return _libc_cache[0]


def _prctl(option: int, value: int) -> None:
    if libc().prctl(option, value, 0, 0, 0) != 0:
        raise OSError(sys.modules["ctypes"].get_errno(), "prctl failed")


def become_subreaper() -> None:
    """Adopt every orphan among this process's descendants, so that none can leave the tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def gain_no_privileges() -> None:
    """Make setuid programs run as ordinary ones, in this process and all its descendants."""
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def stop_with_parent(number: int = signal.SIGTERM) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def exec_command(command: list[str]) -> int:
    """Replace this process with a command. If that fails, say why and return a shell's exit code."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        code, text = exec_failure(command[0], error)
        os.write(2, os.fsencode(f"sublet: {text}\n"))
        return code


def exec_failure(name: str, error: Exception) -> tuple[int, str]:
    """A shell's exit code and a message for a command that could not be executed."""
    if isinstance(error, FileNotFoundError):
        if "/" in name and os.path.exists(name):
            return 127, f"cannot run {name}: the interpreter on its #! line was not found"
        hint = "; give each argument as a word of its own, or use sh -c" if " " in name else ""
        return 127, f"command not found: {name}{hint}"
    return 126, f"cannot run {name}: {getattr(error, 'strerror', None) or error}"
