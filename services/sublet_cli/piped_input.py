"""Takes a command's standard input for its job, without hanging on it, and without taking it from another reader.

A local program reads only if it wants to. A job runs later, and perhaps many times, so its input must be taken first.
What is safe depends on who else holds it:

- `seq 100 | sublet run`: nobody does. Read it, and wait for its end.
- `Popen(stdin=PIPE)`: the parent holds the other end, and may never close it. Read it, but give up when it goes quiet.
- A `while read` loop, or a script under ssh or CI: the parent may read it too. Copy what is there, and remove nothing.
"""

import ctypes
import fcntl
import math
import os
import select
import signal
import socket
import stat
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from sublet import console
from sublet.contracts.job_spec import MAX_STDIN_BYTES, STDIN_TOO_LARGE
from sublet.errors import JobRejected
from sublet.host import processes
from sublet.jobspec.job_options import UNSENT, Unsent
from sublet.units import format_size

_STDIN = 0
_ENOUGH_BYTES = MAX_STDIN_BYTES + 1
# How long to wait for input that may never come, and for more of it from a parent that has begun to write.
_FIRST_SECONDS = 0.25
_MORE_SECONDS = 5.0
_SAY_SO_SECONDS = 2.0
_SPLICE_F_NONBLOCK = 2
# These run one command and wait for it, and read no input themselves.
_WRAPPERS = (b"timeout", b"time", b"flock", b"uv", b"uvx", b"pixi", b"conda", b"mamba", b"micromamba")

_Holder = Literal["nobody", "writer", "reader"]


def is_stdin(path: str | os.PathLike[str]) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(_STDIN))
    except OSError:
        return False


def take() -> bytes | Unsent | None:
    """All of standard input, or `UNSENT` if its end cannot be had. A terminal gives None."""
    if sys.__stdin__ is None:  # it was closed, and its number has gone to some other file
        return None
    found = os.fstat(_STDIN)
    is_file, is_pipe = stat.S_ISREG(found.st_mode), stat.S_ISFIFO(found.st_mode)
    write_only = fcntl.fcntl(_STDIN, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY  # as `nohup` leaves it
    if write_only or not (is_file or is_pipe or stat.S_ISSOCK(found.st_mode)):
        return None
    holder = _holder()
    if is_file:
        data, ended = os.pread(_STDIN, _ENOUGH_BYTES, os.lseek(_STDIN, 0, os.SEEK_CUR)), True
    elif holder == "reader":
        data, ended = _copy(is_pipe)
    else:
        data, ended = _read(until_its_end=holder == "nobody" and is_pipe)
    if len(data) > MAX_STDIN_BYTES and holder != "reader":
        raise JobRejected(STDIN_TOO_LARGE)
    if ended and len(data) <= MAX_STDIN_BYTES:
        return data or None
    if data:
        why, fix = "has not ended", "add --stdin - to wait for it, or </dev/null if the job needs none"
        if len(data) > MAX_STDIN_BYTES:
            why, fix = f"is over {format_size(MAX_STDIN_BYTES)}", "add </dev/null if the job needs none"
        console.note(f"standard input {why}, so the job cannot read it; {fix}")
    return UNSENT


def take_all() -> bytes:
    """Read standard input to its end, whatever it is."""
    return b"" if sys.__stdin__ is None else _read(until_its_end=True)[0]


def explain_if_late() -> None:
    """For a job that failed with its input unsent: say so, if some has come since."""
    with suppress(OSError):
        if any(fcntl.ioctl(_STDIN, termios.FIONREAD, bytes(4))):
            console.note(
                "the job was not given standard input, which had not ended; to wait for it, add --stdin -"
            )


def _holder() -> _Holder:
    """What the parent can do with this input. A wrapper, such as `timeout` or `uv run`, is passed over."""
    parent = os.getppid()
    while processes.read(f"/proc/{parent}/comm").strip() in _WRAPPERS:
        parent = processes.parent(parent) or 0
    modes = 0
    try:
        for entry in os.scandir(f"/proc/{parent}/fd"):
            with suppress(FileNotFoundError):
                # No link is followed, since one might lead to a filesystem that does not answer.
                if os.readlink(entry.path) == os.readlink(f"/proc/self/fd/{_STDIN}"):
                    modes |= entry.stat(follow_symlinks=False).st_mode
        may_have_adopted = parent == 1 or os.getsid(parent) != os.getsid(0)
    except OSError:  # as with sshd, whose descriptors are hidden
        return "reader"
    if modes:
        return "reader" if modes & stat.S_IRUSR else "writer"
    return "reader" if may_have_adopted else "nobody"


def _ready(events: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(_STDIN, events)
    return bool(poll.poll(None if seconds == math.inf else max(seconds, 0) * 1000))


def _read(until_its_end: bool) -> tuple[bytes, bool]:
    """Read up to just over the limit. Returns that, and whether the input has ended."""
    data, began = b"", time.monotonic()
    with _plain_signals():
        while len(data) < _ENOUGH_BYTES:
            patience = _SAY_SO_SECONDS if until_its_end else _MORE_SECONDS if data else _FIRST_SECONDS
            if not _ready(select.POLLIN, began + patience - time.monotonic()):
                if not until_its_end:
                    break
                console.note("waiting for the end of standard input, which goes with the job")
                began = math.inf
                continue
            if not (piece := os.read(_STDIN, _ENOUGH_BYTES - len(data))):
                return data, True
            data += piece
    return data, False


def _copy(is_pipe: bool) -> tuple[bytes, bool]:
    """Copy what waits in a pipe or a socket, and leave it there. Returns that, and whether no more can come."""
    ended = _ready(select.POLLHUP | select.POLLRDHUP, _FIRST_SECONDS)
    waiting = int.from_bytes(fcntl.ioctl(_STDIN, termios.FIONREAD, bytes(4)), sys.byteorder)
    if not (size := min(waiting, _ENOUGH_BYTES)):
        return b"", ended
    if not is_pipe:
        with socket.socket(fileno=os.dup(_STDIN)) as sock:
            data = sock.recv(size, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    else:
        source, sink = os.pipe()
        with open(source, "rb") as copy:
            processes.libc().tee(_STDIN, sink, ctypes.c_size_t(size), _SPLICE_F_NONBLOCK)
            os.close(sink)
            data = copy.read()
    return data, ended and len(data) == size


@contextmanager
def _plain_signals() -> Iterator[None]:
    """Let Ctrl-C and SIGTERM end the wait. The event loop's handlers would not run until it was over."""
    handlers = {
        it: signal.getsignal(it) for it in (signal.SIGINT, signal.SIGTERM) if callable(signal.getsignal(it))
    }
    for number in handlers:
        signal.signal(number, signal.SIG_DFL)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
