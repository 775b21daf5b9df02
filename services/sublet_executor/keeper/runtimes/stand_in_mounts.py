"""Mounts a folder of the lease's in place of a kept folder that the guest cannot write. The host sees none of this.

If the kept folder does not exist, and cannot be made, the folder above it is replaced by a read-only copy of its
listing, in which each name is a mount of the real one.
"""

from __future__ import annotations

import ctypes
import os

from sublet.host import processes
from sublet_executor.keeper.protocol import CannotRun

_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = (
    1,
    2,
    4,
    32,
    4096,
    16384,
    1 << 19,
)
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_PR_SET_DUMPABLE = 4
_MOST_NAMES = 10_000


def checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(source: str, target: str, flags: int, kind: bytes | None = None) -> None:
    checked(
        processes.libc().mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None)
    )


def take_own_mounts() -> None:
    """For a guest with no sandbox: leave the host's mounts, which takes a user namespace unless it is root."""
    uid, gid = os.geteuid(), os.getegid()
    processes.libc().prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # or after setuid its files under /proc are root's
    checked(processes.libc().unshare(_CLONE_NEWNS | (_CLONE_NEWUSER if uid else 0)))
    if uid:
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{uid} {uid} 1"),
            ("gid_map", f"{gid} {gid} 1"),
        ):
            processes.write(f"/proc/self/{name}", text)
    _mount("none", "/", _MS_REC | _MS_SLAVE)


def mount_all(stand_ins: list[tuple[str, str]]) -> None:
    """Takes each kept folder's real path with the lease's folder. Enter the working folder again afterwards."""
    copied: list[str] = []
    for path, source in stand_ins:
        try:
            above = path
            while not os.path.lexists(above):
                above = os.path.dirname(above)
            if above != path and not os.access(above, os.W_OK):
                _copy_listing(above)
                copied.append(above)
            os.makedirs(path, exist_ok=True)
            _mount(source, path, _MS_BIND)
        except OSError as error:
            raise CannotRun(
                f"cannot make the kept folder {path}: {error.strerror}; make it first, with mkdir"
            ) from None
    for folder in copied:
        _mount("none", folder, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | _MS_NOSUID | _MS_NODEV)


def _copy_listing(folder: str) -> None:
    os.chdir(folder)  # the working folder stays the real one once it is covered
    names = os.listdir()
    if folder == "/" or len(names) > _MOST_NAMES:
        raise OSError(
            0, f"{folder} is read-only" + ("" if folder == "/" else f", and has over {_MOST_NAMES:,} names")
        )
    _mount("tmpfs", folder, _MS_NOSUID | _MS_NODEV, b"tmpfs")
    for name in names:
        target = f"{folder}/{name}"
        if os.path.islink(name):
            os.symlink(os.readlink(name), target)
        elif os.path.isdir(name):
            os.mkdir(target)
            _mount(name, target, _MS_BIND | _MS_REC)
        elif os.path.exists(name):
            os.close(os.open(target, os.O_CREAT | os.O_WRONLY))
            _mount(name, target, _MS_BIND)
