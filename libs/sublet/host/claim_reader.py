"""Reads the claims folder, where any local user can put anything. A function that cannot tell raises `OSError`."""

import fcntl
import os
import stat
from typing import NamedTuple

import msgspec

from sublet.contracts.base import DECODE_ERRORS
from sublet.contracts.owner_api import TakeClaim
from sublet.host import claim_writer, paths, processes

MAX_REQUEST_BYTES = 2**16


class ClaimFile(NamedTuple):
    # None if the file does not hold a valid request.
    request: TakeClaim | None
    uid: int
    since: float
    # The file is locked, or its user does not let it be read. Either keeps the claim in force.
    locked: bool


def names(node_dir: str) -> set[str]:
    try:
        listed = os.listdir(os.path.join(node_dir, paths.CLAIMS_DIR))
    except (FileNotFoundError, NotADirectoryError):
        return set()
    return {name for name in listed if is_id(name)}


def is_id(text: str) -> bool:
    return text.isascii() and text.isalnum() and len(text) <= 64


def follows_a_process(request: TakeClaim) -> bool:
    return request.start_ticks is not None and processes.start_ticks(request.pid) == request.start_ticks


def read(node_dir: str, claim_id: str) -> ClaimFile | None:
    """Read a claim's file. Returns None if there is no such plain file."""
    path = claim_writer.path_of(node_dir, claim_id)
    try:
        info = os.lstat(path)
        if not stat.S_ISREG(info.st_mode):
            return None
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except (PermissionError, BlockingIOError):
            return ClaimFile(None, info.st_uid, info.st_mtime, locked=True)
    except (FileNotFoundError, NotADirectoryError):
        return None
    with open(descriptor, "rb") as file:
        info = os.fstat(descriptor)
        try:
            request = msgspec.json.decode(file.read(MAX_REQUEST_BYTES), type=TakeClaim)
        except DECODE_ERRORS:
            request = None
        return ClaimFile(request, info.st_uid, info.st_mtime, is_locked(descriptor))


def is_locked(descriptor: int) -> bool:
    """Whether another process holds `flock` on this file."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False
