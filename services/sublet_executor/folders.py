"""The files behind SUBLET_CHECKPOINT_DIR. Every call blocks, so the executor makes them from threads.

A guest can put anything in its folder, so all that is read or written there is done as the guest's account,
and through descriptors that follow no link. A checkpoint is a tar file of plain files and folders.
"""

import errno
import hashlib
import os
import re
import shutil
import stat
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from sublet import hierarchies, procs
from sublet_executor.policy import Account

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_BUFFER_BYTES = 2**20
# A file server's clock may be ahead of this node's.
_SKEW_SECONDS = 0.1


class Folders(NamedTuple):
    """A lease's own, and the folders that hold other leases'."""

    checkpoint: str | None = None
    temporary: str | None = None
    others: tuple[str, ...] = ()


class TooLarge(Exception):
    pass


class Changed(Exception):
    """Its argument is a name that was changed in place after its commit."""


@contextmanager
def acting_as(account: Account | None) -> Iterator[None]:
    """For files, and in this thread only."""
    if account:
        procs.libc().setfsgid(account.gid)
        procs.libc().setfsuid(account.uid)
    try:
        yield
    finally:
        if account:
            procs.libc().setfsuid(os.geteuid())
            procs.libc().setfsgid(os.getegid())


def make(path: str, account: Account | None) -> int:
    """In a folder of the node's own. Returns a descriptor of it."""
    os.mkdir(path, 0o700)
    folder = os.open(path, _FOLDER)
    if account:
        os.fchown(folder, account.uid, account.gid)
    return folder


def enter(path: str, account: Account | None, within: int | None = None) -> int:
    """In a folder that others can write to. It is made if need be, and must be the account's own."""
    with suppress(FileExistsError):
        os.mkdir(path, 0o700, dir_fd=within)
    folder = os.open(path, _FOLDER, dir_fd=within)
    # Root on NFS is somebody else, and is not running guests under other accounts.
    if os.fstat(folder).st_uid != (uid := account.uid if account else os.geteuid()) and uid:
        os.close(folder)
        raise PermissionError(
            0, "it belongs to another account; run this user's jobs as one UID on every node"
        )
    return folder


def make_root(path: str) -> None:
    """Make the folder that holds a node's leases' folders, or check that this account made it."""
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
            if not any(mount.point.is_relative_to(whole) for mount in hierarchies.mounts()):
                shutil.rmtree(path, ignore_errors=True, dir_fd=within)


def pack(folder: int, names: Mapping[str, float], out: IO[bytes], most_bytes: float) -> None:
    """Each name comes with a time at which it was whole. No event tells of a folder that is half removed."""

    def add(within: int, name: str, path: str, renamed_at: float | None = None) -> None:
        try:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=within)
        except OSError:
            if not stat.S_ISLNK((found := os.lstat(name, dir_fd=within)).st_mode):
                raise
            link = tarfile.TarInfo(path)
            link.type, link.linkname = tarfile.SYMTYPE, os.readlink(name, dir_fd=within)
            archive.addfile(link)
            return
        try:
            found, entry = os.fstat(descriptor), tarfile.TarInfo(path)
            renamed_at = renamed_at or found.st_ctime
            entry.mode, entry.mtime = found.st_mode & 0o777, found.st_mtime
            if out.tell() + found.st_size * stat.S_ISREG(found.st_mode) > most_bytes:
                raise TooLarge
            if stat.S_ISDIR(found.st_mode):
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
                for inner in sorted(os.listdir(descriptor)):
                    add(descriptor, inner, f"{path}/{inner}", renamed_at)
            elif stat.S_ISREG(found.st_mode):
                entry.size = found.st_size
                with open(descriptor, "rb", closefd=False) as file:
                    archive.addfile(entry, file)
            found, top = os.fstat(descriptor), path.partition("/")[0]
            if min(found.st_mtime, found.st_ctime) >= max(renamed_at, names[top] + _SKEW_SECONDS):
                raise Changed(top)
        finally:
            os.close(descriptor)

    with tarfile.TarFile(fileobj=out, mode="w", copybufsize=_BUFFER_BYTES) as archive:
        for name in sorted(names):
            add(folder, name, name)
    out.flush()


def unpack(source: IO[bytes], folder: int) -> set[str]:
    """Into an empty folder. Returns the names at its top."""
    names = set()
    with tarfile.TarFile(fileobj=source) as archive:
        for entry in archive:
            *parents, name = steps = entry.name.split("/")
            if not all(steps) or {".", ".."}.intersection(steps):
                raise tarfile.TarError(f"it holds the name {entry.name[:60]!r}")
            names.add(steps[0])
            within = os.dup(folder)
            try:
                for parent in parents:
                    within, above = os.open(parent, _FOLDER, dir_fd=within), within
                    os.close(above)
                if entry.isdir():
                    os.mkdir(name, 0o700, dir_fd=within)
                elif entry.issym():
                    os.symlink(entry.linkname, name, dir_fd=within)
                elif entry.isfile() and (data := archive.extractfile(entry)):
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    with open(os.open(name, flags, entry.mode & 0o777 | 0o600, dir_fd=within), "wb") as file:
                        shutil.copyfileobj(data, file, _BUFFER_BYTES)
                        file.flush()
                        os.utime(file.fileno(), (entry.mtime, entry.mtime))
            finally:
                os.close(within)
        for entry in filter(tarfile.TarInfo.isdir, archive):
            os.utime(entry.name, (entry.mtime, entry.mtime), dir_fd=folder, follow_symlinks=False)
    return names


def digest(file: IO[bytes]) -> str:
    file.seek(0)
    found = hashlib.sha256()
    while piece := file.read(_BUFFER_BYTES):
        found.update(piece)
    file.seek(0)
    return found.hexdigest()


class Shelf:
    """A job's folder on the shared filesystem. Attempt N works in `N-LEASE`, and commits to `N.tar`.

    An attempt begins by renaming the newest commit to its own number, or by making an empty one, so
    whatever an earlier attempt commits after that is never the newest.
    """

    def __init__(self, path: str, attempt: int, account: Account | None) -> None:
        self.descriptor = enter(path, account)
        self._attempt = attempt
        self._own = f"{attempt}.tar"

    def take_over(self, folder: int) -> set[str]:
        """Seed this attempt's folder, and clear away what earlier ones left."""
        numbered = {
            name: int(found[1])
            for name in os.listdir(self.descriptor)
            if (found := re.fullmatch(r"([0-9]+)(\.tar|\.draft|-lease_\w+)", name))
        }
        commits = [
            name for name, number in numbered.items() if name == f"{number}.tar" and number <= self._attempt
        ]
        if commits:
            self.rename(max(commits, key=numbered.__getitem__))
        names: set[str] = set()
        if commits or self._attempt > 1:
            with self._open(self._own, os.O_RDONLY | os.O_CREAT, "rb") as file:
                names = unpack(file, folder) if os.fstat(file.fileno()).st_size else set()
        for name in [name for name, number in numbered.items() if number < self._attempt]:
            self.discard(name)
        return names

    def draft(self, folder: int, names: Mapping[str, float]) -> str:
        with self._open(
            name := f"{self._attempt}.draft", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, "wb"
        ) as file:
            pack(folder, names, file, float("inf"))
            os.fsync(file.fileno())
        return name

    def rename(self, name: str) -> None:
        os.rename(name, self._own, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)

    def discard(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(name, dir_fd=self.descriptor)
        remove(name, self.descriptor)

    def _open(self, name: str, flags: int, mode: str) -> IO[bytes]:
        return open(os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self.descriptor), mode)
