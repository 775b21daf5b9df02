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
_MS_MOVE = 8192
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
    """Leave the mounts of the host or the sandbox, which takes a user namespace unless this is the host's root."""
    uid, gid = os.geteuid(), os.getegid()
    processes.libc().prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # or after setuid its files under /proc are root's
    if uid or processes.libc().unshare(_CLONE_NEWNS):
        checked(processes.libc().unshare(_CLONE_NEWNS | _CLONE_NEWUSER))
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
        make_read_only(folder)


def _copy_listing(folder: str) -> None:
    os.chdir(folder)
    cover(folder, os.listdir())


def cover(folder: str, names: list[str], top: str | None = None) -> None:
    """Cover the working folder with `top`, or with an empty one in memory, and show these of its names there."""
    if folder == "/" or len(names) > _MOST_NAMES:
        raise OSError(
            0, f"{folder} is read-only" + ("" if folder == "/" else f", and has over {_MOST_NAMES:,} names")
        )
    if top:
        _mount(top, folder, _MS_BIND)
    else:
        _mount("tmpfs", folder, _MS_NOSUID | _MS_NODEV, b"tmpfs")
    for name in names:  # the working folder stays the real one once it is covered
        show(name, f"{folder}/{name}")


def show(source: str, target: str, writable: bool = True, follow: bool = False) -> None:
    """Mount a file or a folder at a path, which is made if need be. A link is copied, unless it is to be followed."""
    if os.path.islink(source) and not follow:
        os.symlink(os.readlink(source), target)
    elif os.path.exists(source):
        target = os.path.realpath(target) if os.path.islink(target) else target
        if os.path.isdir(source):
            os.makedirs(target, exist_ok=True)
        elif not os.path.exists(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.close(os.open(target, os.O_CREAT | os.O_WRONLY))
        _mount(source, target, _MS_BIND | _MS_REC)
        if not writable:
            make_read_only(target)


def make_read_only(point: str) -> None:
    """The kernel refuses to clear a flag that another namespace set, so those are given again."""
    locked = os.statvfs(point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _mount("none", point, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | locked)


def change_root(folder: str) -> None:
    """Make a folder the root, with /proc in it. Descriptors that are open still lead to the old one."""
    _mount(folder, folder, _MS_BIND)
    os.chdir(folder)
    show("/proc", "proc")
    _mount(".", "/", _MS_MOVE)
    os.chroot(".")
