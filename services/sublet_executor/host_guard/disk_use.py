"""Measures what one guest holds on disks, and finds where it writes. Every call may block."""

import os
import stat
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from sublet.host.accounts import acting_as
from sublet_executor.host_guard.watched import WatchedGuest
from sublet_executor.keeper.runtimes.sandbox_contents import CHECKPOINT_PATH
from sublet_executor.workspace.walk import below

_BLOCK_BYTES = 512
_MOST_BYTES_FOR_AN_INODE = 2**14


class FolderUse(NamedTuple):
    """What a guest holds on the disk of one of its own folders."""

    folder: str
    held_bytes: int
    disk_bytes: int


class DiskUse(NamedTuple):
    own: list[FolderUse]
    # Its processes' working folders, and the folders of the files that they have open for writing.
    writes_in: frozenset[str]


def _open_files(pids: list[int]) -> tuple[list[os.stat_result], set[str]]:
    """Find the deleted files that these processes keep open, and the folders in which they write."""
    deleted, folders = [], set()
    for pid in pids:
        with suppress(OSError):
            folders.add(os.readlink(f"/proc/{pid}/cwd"))
            for link in (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")):
                with suppress(OSError):
                    # The mode of the link says how the file was opened.
                    if (path := os.readlink(link)).startswith("/") and os.lstat(link).st_mode & stat.S_IWUSR:
                        folders.add(os.path.dirname(path))
                    if path.endswith(" (deleted)") and not (found := os.stat(link)).st_nlink:
                        deleted.append(found)
    return deleted, folders


def measure(guest: WatchedGuest) -> DiskUse:
    deleted, writes_in = _open_files(guest.pids())
    disks: dict[int, tuple[str, int]] = {}
    held: Counter[int] = Counter()
    counted: set[tuple[int, int]] = set()
    for folder, account in guest.own_folders.items():
        with acting_as(account.ids if account else None), suppress(OSError):
            device, disk = os.lstat(folder).st_dev, os.statvfs(folder)
            size = disk.f_blocks * disk.f_frsize
            disks.setdefault(device, (folder, size))
            # A disk also runs out of inodes, so even an empty file takes its share.
            least = min(size // disk.f_files, _MOST_BYTES_FOR_AN_INODE) if disk.f_files else 0
            for files in (below(folder, device), (it for it in deleted if it.st_dev == device)):
                for it in files:
                    if (device, it.st_ino) not in counted:
                        held[device] += max(it.st_blocks * _BLOCK_BYTES, least)
                    if it.st_nlink != 1:
                        counted.add((device, it.st_ino))
    own = [FolderUse(folder, held[device], size) for device, (folder, size) in disks.items()]
    return DiskUse(own, frozenset(it for it in writes_in if not it.startswith(CHECKPOINT_PATH)))
