"""Entries of a user's cache: folders that are built once, under a lock, and are valid once they have a record.

An entry is built at the path where it will be used, since virtualenvs cannot be moved. Its record is written last, so
a builder that is killed leaves nothing valid, and the next builder removes what it left.
"""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
from _blake2 import blake2b

from sublet.host import processes
from sublet_executor.keeper.environments import children
from sublet_executor.keeper.run_ranks import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Its name changes with the form of any record, so that an upgrade builds entries again.
_RECORD = "record-1"
# No guest waits for a flush to disk. After this long, the kernel has written an entry out by itself.
_WRITTEN_SECONDS = 60


def key(*values: object) -> str:
    return blake2b(ascii(values).encode(), digest_size=12).hexdigest()


def digest(path: str) -> str:
    found = blake2b(digest_size=16)
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(2**18):
            found.update(piece)
    return found.hexdigest()


def _read(entry: str) -> Any:
    """An entry's record, or None. A power cut may have torn one that was last used soon after it was built."""
    try:
        with open(f"{entry}/{_RECORD}", "rb") as file:
            boot, record = marshal.loads(file.read())
            built_at = os.fstat(file.fileno()).st_mtime
    except (FileNotFoundError, NotADirectoryError, EOFError, ValueError, TypeError):
        return None
    is_whole = boot == processes.boot_id() or os.stat(entry).st_mtime > built_at + _WRITTEN_SECONDS
    return record if is_whole else None


def write_record(entry: str, record: object) -> None:
    with open(f"{entry}/draft", "wb") as file:
        file.write(marshal.dumps((processes.boot_id(), record)))  # type: ignore[arg-type]
    os.rename(f"{entry}/draft", f"{entry}/{_RECORD}")


def _listed(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except FileNotFoundError:
        return []


def find(folder: str, fits: Callable[[str, Any], bool]) -> tuple[str, Any] | None:
    """The first valid entry in a folder that `fits` accepts, with its record."""
    for entry in _listed(folder):
        if (record := _read(entry)) is not None and fits(entry, record):
            os.utime(entry)
            return entry, record
    return None


def find_or_build(
    folder: str, fits: Callable[[str, Any], bool], build: Callable[[str], object], waiting: str
) -> tuple[str, Any]:
    """Have `build` fill a new entry and return its record, unless another job builds one that fits first."""
    os.makedirs(folder, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(waiting)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if found := find(folder, fits):
            return found
        for unfinished in _listed(folder):
            if _read(unfinished) is None:
                # Removing anything else first would renew the folder's time, and so make a torn record valid.
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    os.unlink(f"{unfinished}/{_RECORD}")
                children.remove(unfinished)
        os.mkdir(entry := f"{folder}/{os.urandom(4).hex()}")
        try:
            write_record(entry, record := build(entry))
        except Exception:
            with contextlib.suppress(OSError):
                children.remove(entry)
            raise
        return entry, record
    finally:
        os.close(lock)
