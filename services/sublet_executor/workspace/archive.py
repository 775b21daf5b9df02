"""Packing a checkpoint folder into one file, and unpacking it. Every call blocks."""

import hashlib
import os
import shutil
import stat
import tarfile
from collections.abc import Mapping
from typing import IO

from sublet_executor.workspace.lease_folders import FOLDER

_BUFFER_BYTES = 2**20
# A file server's clock may be ahead of this node's.
_SKEW_SECONDS = 0.1


class TooLarge(Exception):
    pass


class Changed(Exception):
    """A name, which is the argument, was changed in place after its commit."""


def pack(folder: int, names: Mapping[str, float], out: IO[bytes], most_bytes: float) -> None:
    """Pack these names, each given with a time at which it was whole. Only times show a half-removed folder."""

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
            entry.size = found.st_size if stat.S_ISREG(found.st_mode) else 0
            if out.tell() + entry.size > most_bytes:
                raise TooLarge
            if stat.S_ISDIR(found.st_mode):
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
                for inner in sorted(os.listdir(descriptor)):
                    add(descriptor, inner, f"{path}/{inner}", renamed_at)
            elif stat.S_ISREG(found.st_mode):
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
    """Unpack into an empty folder, and return the names at its top."""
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
                    within, above = os.open(parent, FOLDER, dir_fd=within), within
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
