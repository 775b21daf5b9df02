"""Reaching paths beneath an open folder without following any link. Every call blocks."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def has_gone(error: OSError) -> bool:
    """Whether an error says only that a path has been removed, or replaced by something of another kind."""
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.EISDIR, errno.ENXIO)


@contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_folder(top: int, path: str, make: bool = False) -> int:
    """Open a folder, which the caller closes. A link or a file on the way raises `NotADirectoryError`."""
    within = os.dup(top)
    try:
        for name in filter(None, path.split("/")):
            try:
                inner = os.open(name, FOLDER | os.O_PATH, dir_fd=within)
            except FileNotFoundError:
                if not make:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=within)
                inner = os.open(name, FOLDER | os.O_PATH, dir_fd=within)
            os.close(within)
            within = inner
        return os.open(".", FOLDER, dir_fd=within)
    finally:
        os.close(within)


@contextmanager
def parent_of(top: int, path: str, make: bool = False) -> Iterator[tuple[int, str]]:
    """The folder that holds a path, and the path's last name."""
    above, _, name = path.rpartition("/")
    with closing(open_folder(top, above, make)) as folder:
        yield folder, name


def open_file(top: int, path: str) -> int:
    with parent_of(top, path) as (folder, name):
        return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
