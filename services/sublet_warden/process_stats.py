"""Reads a process's use from /proc. No read here waits for its memory map, or touches its file systems."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.host import processes
from sublet_warden.usage import Process

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# These errors do not show whether the file is there.
_NO_ANSWER = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)


@contextmanager
def unless_gone() -> Iterator[None]:
    """Leave the block if a process or a cgroup has gone, or is not ours to read. Other errors are raised."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ANSWER:
            raise


def safe_text(name: str | bytes) -> str:
    """A name that a user chose, as valid text that is short enough for a message."""
    return os.fsencode(name).decode(errors="replace")[:MAX_TEXT_CHARACTERS]


def _link(path: str) -> str | None:
    with unless_gone():
        return os.readlink(path)
    return None


_OWN_USER_NAMESPACE = _link("/proc/self/ns/user")


def read(pid: int) -> Process | None:
    head, _, rest = processes.read(f"/proc/{pid}/stat", one_record=True).rpartition(b")")
    fields, pages = rest.split(), processes.read(f"/proc/{pid}/statm", one_record=True).split()
    if not (fields and pages):
        return None
    path = (_link(f"/proc/{pid}/exe") or "").removesuffix(" (deleted)")
    # In a user namespace of their own, anybody can mount any file at any path.
    same_namespace = path and _link(f"/proc/{pid}/ns/user") == _OWN_USER_NAMESPACE
    return Process(
        pid=pid,
        started_at=int(fields[19]) / _TICKS,
        path=safe_text(path) if same_namespace and len(path) <= MAX_TEXT_CHARACTERS else None,
        name=safe_text(os.path.basename(path) or head.partition(b"(")[2]),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / _TICKS,
        reaped_cpu_seconds=(int(fields[13]) + int(fields[14])) / _TICKS,
        memory_bytes=max(int(pages[1]) - int(pages[2]), 0) * _PAGE_BYTES,
    )


def read_all(pids: Iterable[int]) -> tuple[Process, ...]:
    return tuple(filter(None, map(read, pids)))


def open_gpus(pids: Iterable[int], devices: str = "/dev") -> set[str]:
    """The GPUs' device files that these processes have open."""
    found: set[str] = set()
    if os.path.exists(f"{devices}/nvidiactl"):
        for pid in pids:
            with unless_gone():
                found.update(_link(f"/proc/{pid}/fd/{it}") or "" for it in os.listdir(f"/proc/{pid}/fd"))
    return {path for path in found if re.fullmatch(re.escape(devices) + "/nvidia[0-9]+", path)}
