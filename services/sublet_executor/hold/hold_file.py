"""The hold file, and the two ways to make whoever opens it wait: fanotify with CAP_SYS_ADMIN, and otherwise a lease."""

import ctypes
import errno
import fcntl
import itertools
import os
import signal
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress

from sublet.host import processes

# FAN_CLASS_CONTENT, FAN_UNLIMITED_QUEUE, FAN_CLOEXEC and FAN_NONBLOCK.
_FANOTIFY_FLAGS = 0x4 | 0x10 | 0x1 | 0x2
_FAN_MARK_ADD, _FAN_OPEN_PERM, _FAN_ALLOW = 1, 0x10000, 1
_EVENT = struct.Struct("IBBHQii")
_DISK_SECONDS = 1.0
_NEWEST_PROCESSES = 16


class HoldFile(ABC):
    """An empty file, which NVIDIA's library reads as a profile with no rules."""

    # It can be read when somebody may be waiting.
    descriptor: int

    def __init__(self, path: str) -> None:
        # Set when no new file could be put in place. Those who wait already can still be held.
        self.failure: OSError | None = None
        self._path = path
        self._identity: os.stat_result | None = None
        self._numbers = itertools.count(1)
        # What to close or answer, to let each opener go.
        self._waiting: dict[int, int] = {}

    @abstractmethod
    def new_openers(self, needs_all: bool) -> Iterator[tuple[int, int]]:
        """Yield a number and the PID of each process that has begun to wait. Without `needs_all`, some may be missed."""

    @abstractmethod
    def let_go(self, number: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Let everybody go, and hold nobody again."""

    @abstractmethod
    def _take(self, file: int) -> None:
        """Begin to hold opens of a new file, and see to closing it."""

    def keep_in_place(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if self._identity and os.path.samestat(self._identity, os.stat(self._path)):
                return
        self._replace()

    def _replace(self) -> None:
        """Put a new file in place. This is done in a thread, so that a disk that hangs keeps no opener waiting."""
        errors: list[OSError] = []

        def write() -> None:
            folder = os.path.dirname(self._path)
            # Containers mount the folder itself as their folder of profiles, so it holds nothing else.
            draft = f"{folder}.tmp"
            try:
                if not os.path.isdir(folder):
                    os.mkdir(folder)
                    os.chmod(folder, 0o755)
                with suppress(FileNotFoundError):
                    os.unlink(draft)
                file = os.open(draft, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o600)
                self._identity = os.fstat(file)
                self._take(file)
                os.chmod(draft, 0o644)
                os.rename(draft, self._path)
            except OSError as error:
                errors.append(error)

        (writer := threading.Thread(target=write, daemon=True)).start()
        writer.join(_DISK_SECONDS)
        if errors or writer.is_alive():
            raise errors[0] if errors else OSError(errno.EIO, "its disk does not answer")


class FanotifyFile(HoldFile):
    def __init__(self, path: str, group: int) -> None:
        super().__init__(path)
        self.descriptor = group

    def _take(self, file: int) -> None:
        try:
            if processes.libc().fanotify_mark(
                self.descriptor, _FAN_MARK_ADD, ctypes.c_uint64(_FAN_OPEN_PERM), file, None
            ):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        finally:
            os.close(file)

    def new_openers(self, needs_all: bool) -> Iterator[tuple[int, int]]:
        """One at a time, since each takes a descriptor."""
        with suppress(BlockingIOError):
            *_, file, pid = _EVENT.unpack(os.read(self.descriptor, _EVENT.size))
            self._waiting[number := next(self._numbers)] = file
            yield number, pid

    def let_go(self, number: int) -> None:
        file = self._waiting.pop(number)
        with suppress(FileNotFoundError):  # it was killed while it waited
            os.write(self.descriptor, struct.pack("iI", file, _FAN_ALLOW))
        os.close(file)

    def close(self) -> None:
        os.close(self.descriptor)


class LeasedFile(HoldFile):
    """A lease holds one file's openers together, so each time that some wait, a new file takes that one's place."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.descriptor, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGIO, lambda *_: None)
        # The last is the one that is in place.
        self._unbroken: list[int] = []

    def _take(self, file: int) -> None:
        self._unbroken.append(file)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(file, fcntl.F_SETOWN, os.getpid())

    def keep_in_place(self) -> None:
        super().keep_in_place()
        while len(self._unbroken) > 1:
            os.close(self._unbroken.pop(0))

    def new_openers(self, needs_all: bool) -> Iterator[tuple[int, int]]:
        os.read(self.descriptor, 4096)
        if self.failure or fcntl.fcntl(broken := self._unbroken[-1], fcntl.F_GETLEASE) == fcntl.F_WRLCK:
            return
        try:
            self._replace()
        except OSError as error:
            self.failure = error
        pids = (not needs_all and _newest_waiters()) or _waiting_for(os.fstat(broken).st_ino)
        found = [(next(self._numbers), pid) for pid in pids]
        self._unbroken.remove(broken)
        self._waiting.update((number, broken) for number, _ in found)
        if not found:
            os.close(broken)
        yield from found

    def let_go(self, number: int) -> None:
        if (file := self._waiting.pop(number)) not in self._waiting.values():
            os.close(file)

    def close(self) -> None:
        for file in {*self._unbroken, *self._waiting.values()}:
            os.close(file)


def _newest_waiters() -> list[int]:
    """Those of the newest processes that wait on a lease. Reading /proc/locks is exact, but takes 10 ms or more."""
    newest = processes.all_pids()[-_NEWEST_PROCESSES:]
    return [pid for pid in newest if b"break_lease" in processes.read(f"/proc/{pid}/wchan", one_record=True)]


def _waiting_for(inode: int) -> list[int]:
    """The PIDs that wait on this process's lease of a file. /proc/locks lists them under the lease's own number."""
    rows = [line.split() for line in processes.read("/proc/locks").splitlines() if b"LEASE" in line]
    own = [row[0] for row in rows if row[4] == b"%d" % os.getpid() and row[5].endswith(b":%d" % inode)]
    return [int(row[5]) for row in rows if row[0] in own and row[1] == b"->"]


def make(path: str) -> HoldFile:
    group = processes.libc().fanotify_init(_FANOTIFY_FLAGS, os.O_RDONLY | os.O_CLOEXEC)
    file = FanotifyFile(path, group) if group >= 0 else LeasedFile(path)
    try:
        file.keep_in_place()
    except OSError:
        file.close()
        raise
    return file
