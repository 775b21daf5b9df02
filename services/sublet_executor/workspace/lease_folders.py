"""Makes and removes a lease's folders. Every call blocks, so the executor makes them from threads.

A guest can put anything in its folder, so all that is read or written there is done as the guest's account,
and through descriptors that follow no link.
"""

import errno
import os
import re
import shutil
import stat
from contextlib import suppress

from sublet.files.folder_tree import FOLDER, closing
from sublet.host import cgroups
from sublet.host.accounts import acting_as
from sublet_executor.guests.accounts import Account


def make(path: str, account: Account | None) -> int:
    """Make a folder for the account inside one of the node's own, and return its descriptor."""
    os.mkdir(path, 0o700)
    folder = os.open(path, FOLDER)
    if account:
        os.fchown(folder, account.uid, account.gid)
    return folder


def _enter(path: str, account: Account | None, within: int | None = None) -> int:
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


def enter_shared(job_folder: str, name: str, account: Account | None, tidy: bool) -> int:
    """Open or make an attempt's folder on the filesystem that nodes share. `tidy` removes those of earlier attempts."""
    with acting_as(account.ids if account else None):
        try:
            return _enter_attempt(job_folder, name, account, tidy)
        except FileNotFoundError:  # the attempt before found the job's folder empty, and removed it
            return _enter_attempt(job_folder, name, account, tidy)


def _enter_attempt(job_folder: str, name: str, account: Account | None, tidy: bool) -> int:
    with closing(_enter(job_folder, account)) as above:
        for other in os.listdir(above) if tidy else ():
            if (found := re.fullmatch(r"([0-9]+)-lease_\w+", other)) and int(found[1]) < int(
                name.partition("-")[0]
            ):
                remove(other, above)
        return _enter(name, account, above)


def leave_shared(folder: str, account: Account | None) -> None:
    job_folder, name = os.path.split(folder)
    with (
        acting_as(account.ids if account else None),
        suppress(OSError),
        closing(os.open(job_folder, FOLDER)) as above,
    ):
        remove(name, above)
        os.rmdir(job_folder)


def vacate(path: str) -> str:
    """Give a folder a name of its own, so that its path is free while it is being removed. Returns where it is now."""
    with suppress(OSError):
        os.rename(path, moved := os.path.join(os.path.dirname(path), f"removed-{os.urandom(8).hex()}"))
        return moved
    return path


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
