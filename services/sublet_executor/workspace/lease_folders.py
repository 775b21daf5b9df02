"""Makes and removes a lease's folders. Every call blocks, so the executor makes them from threads.

A guest can put anything in its folder, so all that is read or written there is done as the guest's account,
and through descriptors that follow no link. A checkpoint is a tar file of plain files and folders.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sublet.host import cgroups, processes
from sublet_executor.guests.accounts import Account

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@contextmanager
def acting_as(account: Account | None) -> Iterator[None]:
    """Use files as this account, in this thread only."""
    if account:
        processes.libc().setfsgid(account.gid)
        processes.libc().setfsuid(account.uid)
    try:
        yield
    finally:
        if account:
            processes.libc().setfsuid(os.geteuid())
            processes.libc().setfsgid(os.getegid())


def make(path: str, account: Account | None) -> int:
    """Make a folder for the account inside one of the node's own, and return its descriptor."""
    os.mkdir(path, 0o700)
    folder = os.open(path, FOLDER)
    if account:
        os.fchown(folder, account.uid, account.gid)
    return folder


def enter(path: str, account: Account | None, within: int | None = None) -> int:
    """Open or make a folder inside one that others can write to. It must be the account's own."""
    with suppress(FileExistsError):
        os.mkdir(path, 0o700, dir_fd=within)
    folder = os.open(path, FOLDER, dir_fd=within)
    # Root on NFS is somebody else, and is not running guests under other accounts.
    if os.fstat(folder).st_uid != (uid := account.uid if account else os.geteuid()) and uid:
        os.close(folder)
        raise PermissionError(
            0, "it belongs to another account; run this user's jobs as one UID on every node"
        )
    return folder


def make_root(path: str) -> None:
    """Make a folder that holds guests' folders, or check that this account made it."""
    above = os.path.dirname(path)
    if not os.path.isdir(above):
        os.makedirs(above, exist_ok=True)
        os.chmod(above, 0o711)
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "it is not a folder of this account's own")
    if stat.S_IMODE(found.st_mode) != 0o711:
        os.chmod(path, 0o711)


def remove(path: str, within: int | None = None) -> None:
    """Remove a lease's folder. It stays if a filesystem is mounted inside, since those files are not the lease's."""
    with suppress(OSError, RecursionError):
        try:
            os.rmdir(path, dir_fd=within)
        except OSError:
            whole = path if within is None else os.path.join(os.readlink(f"/proc/self/fd/{within}"), path)
            if not any(mount.point.is_relative_to(whole) for mount in cgroups.mounts()):
                shutil.rmtree(path, ignore_errors=True, dir_fd=within)
                _unlock(path, within)
                shutil.rmtree(path, ignore_errors=True, dir_fd=within)


def _unlock(path: str, within: int | None) -> None:
    """Make folders writable that a guest left read-only, as Go does in its cache. Raises `OSError` if `path` is gone."""
    # A handle on the folder itself, so that no link is followed.
    handle = os.open(path, FOLDER | os.O_PATH, dir_fd=within)
    try:
        os.chmod(f"/proc/self/fd/{handle}", 0o700)
        for name in os.listdir(f"/proc/self/fd/{handle}"):
            with suppress(OSError):
                _unlock(name, handle)
    finally:
        os.close(handle)
