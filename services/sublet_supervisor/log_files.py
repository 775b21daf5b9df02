"""The services' log files.

A service logs to a pipe, and a thread of the supervisor's copies from there to the file. So a frozen disk
keeps no service from starting or from dying, and a deleted log comes back.
"""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PIPE_BYTES = 2**18
_LOG_BYTES = 16 * 2**20


def copy(pipe: int, log: Path | None, read: Callable[[bytes], None] | None) -> None:
    """Copy from the pipe to the log, or else to standard error, until its writers have gone.

    `read` is shown each piece first. What the disk refuses is dropped.
    """
    with suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    with open(pipe, "rb", buffering=0) as lines:
        while data := lines.read(_PIPE_BYTES):
            if read:
                read(data)
            with suppress(OSError):
                if log:
                    append(log, data)
                else:
                    os.write(2, data)


def append(log: Path, data: bytes) -> None:
    """Add to a log, making it if need be. A log that is full replaces the one older file."""
    log.parent.mkdir(0o700, exist_ok=True)
    with open(log, "ab") as file:
        file.write(data)
        full = file.tell() > _LOG_BYTES
    if full:
        os.replace(log, f"{log}.1")
