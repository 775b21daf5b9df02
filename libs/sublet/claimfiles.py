"""Reading the claims folder. Any local user can put anything there."""

import asyncio
import os
import stat
from typing import NamedTuple

import msgspec

from sublet import paths, procs
from sublet.contracts.base import DECODE_ERRORS
from sublet.contracts.node import TakeClaim
from sublet.owner import lockfile


class ClaimFile(NamedTuple):
    request: TakeClaim
    uid: int
    since: float


def names(node_dir: str) -> set[str]:
    try:
        listed = os.listdir(os.path.join(node_dir, paths.CLAIMS_DIR))
    except OSError:
        return set()
    return {name for name in listed if is_id(name)}


def is_id(text: str) -> bool:
    return text.isascii() and text.isalnum() and len(text) <= 64


def read(node_dir: str, claim_id: str) -> ClaimFile | None:
    """The claim in this file, if its owner still holds it."""
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
    try:
        descriptor = os.open(os.path.join(node_dir, paths.CLAIMS_DIR, claim_id), flags)
    except OSError:
        return None
    try:
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode):
            return None
        try:
            request = msgspec.json.decode(os.read(descriptor, 65536), type=TakeClaim)
        except DECODE_ERRORS:  # a lock that says nothing claims everything
            request = TakeClaim(id=claim_id, pid=0)
        follows = request.start_ticks is not None and procs.start_ticks(request.pid) == request.start_ticks
        return (
            ClaimFile(request, info.st_uid, info.st_mtime)
            if follows or lockfile.is_locked(descriptor)
            else None
        )
    finally:
        os.close(descriptor)


def remove_later(node_dir: str, claim_id: str) -> None:
    """In another thread, since the event loop never waits for a disk write."""
    asyncio.get_running_loop().run_in_executor(None, lockfile.remove, node_dir, claim_id)
