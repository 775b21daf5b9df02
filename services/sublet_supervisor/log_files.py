"""The services' log files.

A service logs to a pipe, and a thread of the supervisor's copies from there to the file. So a frozen disk
keeps no service from starting or from dying, and a deleted log comes back.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

_PIPE_BYTES = 2**18
_LOG_BYTES = 16 * 2**20


def copy(pipe: int, log: Path) -> None:
    """Copy from the pipe until its writers have gone, and close it. What the disk refuses is dropped."""
    with suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    with open(pipe, "rb", buffering=0) as lines:
        while data := lines.read(_PIPE_BYTES):
            with suppress(OSError):
                append(log, data)


def append(log: Path, data: bytes) -> None:
    """Add to a log, making it if need be. A log that is full replaces the one older file."""
    log.parent.mkdir(0o700, exist_ok=True)
    with open(log, "ab") as file:
        file.write(data)
        full = file.tell() > _LOG_BYTES
    if full:
        os.replace(log, f"{log}.1")
