"""The lock that is a claim, and the lock that shows a node still has guests."""

import fcntl
import os

from sublet import paths


def take(node_dir: str, claim_id: str, content: bytes) -> int:
    """Make a claim's file and return the descriptor that locks it. It is never visible unlocked."""
    folder = os.path.join(node_dir, paths.CLAIMS_DIR)
    draft = os.path.join(folder, f".{claim_id}")
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    try:
        os.fchmod(descriptor, 0o644)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, content)
        os.rename(draft, os.path.join(folder, claim_id))
    except OSError:
        os.close(descriptor)
        os.unlink(draft)
        raise
    return descriptor


def remove(node_dir: str, claim_id: str) -> None:
    """End a claim, whoever still has the lock."""
    try:
        os.unlink(os.path.join(node_dir, paths.CLAIMS_DIR, claim_id))
    except OSError:
        return


def is_locked(descriptor: int) -> bool:
    """Whether another process holds `flock` on this file."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


class GuestMark:
    """One locked byte: a keeper shows that it has a guest, or the sensor that it sees one's memory."""

    def __init__(self, node_dir: str) -> None:
        self._path = os.path.join(node_dir, paths.GUESTS_LOCK)
        self._descriptor: int | None = None
        self._shown = False

    def show(self, present: bool) -> None:
        if present != self._shown:
            try:
                if self._descriptor is None:
                    self._descriptor = os.open(self._path, os.O_WRONLY)
                fcntl.lockf(
                    self._descriptor,
                    fcntl.LOCK_EX | fcntl.LOCK_NB if present else fcntl.LOCK_UN,
                    1,
                    os.getpid(),
                )
            except OSError:
                return
            self._shown = present


def guests_remain(node_dir: str) -> bool:
    """Whether anyone shows a `GuestMark`. This needs no executor."""
    import struct

    layout = "hhqqi"  # struct flock
    try:
        with open(os.path.join(node_dir, paths.GUESTS_LOCK), "rb") as file:
            found = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(layout, fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
    except OSError:
        return False
    return bool(struct.unpack(layout, found)[0] != fcntl.F_UNLCK)
