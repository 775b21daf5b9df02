"""Measures the parts of a user's cache, and takes some out. Every call blocks, and none follows a guest's link."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sublet.files import folder_tree
from sublet_executor.core.cache_room import Part
from sublet_executor.keeper.environments.cache_layout import FILES, IMAGES, SETUPS
from sublet_executor.workspace import walk

# Each name in one of these is a part, but for those in `SETUPS`, whose entries are.
_SHELVES = {
    *("", FILES, IMAGES, SETUPS),
    *(f"{FILES}/huggingface{it}" for it in ("", "/hub", "/datasets")),
    *(f"{FILES}/torch{it}" for it in ("", "/hub", "/hub/checkpoints")),
}
# A set-up may have put a model anywhere else in the cache, so it is not valid once something there has gone.
_NEEDED_BY_NO_SETUP = (f"{FILES}/pip/", f"{FILES}/uv/", f"{FILES}/apptainer/", f"{SETUPS}/", f"{IMAGES}/")


def _paths(cache: str, shelf: str = "") -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError), os.scandir(os.path.join(cache, shelf)) as entries:
        for entry in entries:
            with suppress(OSError):
                path, found = os.path.join(shelf, entry.name), entry.stat(follow_symlinks=False)
                if (path in _SHELVES or shelf == SETUPS) and stat.S_ISDIR(found.st_mode):
                    yield from _paths(cache, path)
                else:
                    yield path, found


def measure(cache: str) -> list[Part]:
    """List a cache's parts. A file that is linked into several has its size divided among its names."""
    parts = []
    for path, top in _paths(cache):
        size, used_at = 0, 0.0
        below = walk.below(f"{cache}/{path}", top.st_dev) if stat.S_ISDIR(top.st_mode) else ()
        for found in (it for files in ([top], below) for it in files):
            is_folder = stat.S_ISDIR(found.st_mode)
            # Even an empty file takes an inode.
            size += max(found.st_blocks * 512, 4096) // (1 if is_folder else max(found.st_nlink, 1))
            used_at = max(used_at, found.st_mtime, 0 if is_folder else found.st_atime)
        parts.append(Part(cache, path, size, used_at))
    return parts


def take_out(cache: str, paths: Iterable[str], bin_folder: str) -> None:
    """Move parts into a folder that is about to be deleted, so that no guest finds half of one."""
    paths = list(paths)
    if not all(f"{it}/".startswith(_NEEDED_BY_NO_SETUP) for it in paths):
        paths.insert(0, SETUPS)
    with folder_tree.closing(os.open(cache, folder_tree.FOLDER)) as top:
        for path in paths:
            with suppress(FileNotFoundError), folder_tree.parent_of(top, path) as (folder, name):
                os.rename(name, f"{bin_folder}/{os.urandom(8).hex()}", src_dir_fd=folder)
