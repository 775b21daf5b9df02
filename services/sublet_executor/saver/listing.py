"""Lists a kept folder, and looks inside the few files that need it. Every call blocks, and runs as the guest."""

import json
import os
import re
import stat
import zipfile
from collections.abc import Callable, Collection, Mapping
from typing import IO, NamedTuple

from sublet.contracts.snapshots import MAX_FILES
from sublet.errors import SubletError
from sublet.files import folder_tree
from sublet.files.relative_paths import last_name, parent
from sublet_executor.core.settling import Found

# Names at the top that begin so are Sublet's own.
OWN_PREFIX = ".sublet-"

_POINTER = re.compile(r"(?is).*(latest|last|current|best).*")
_POINTER_BYTES = 200
_MAX_PATH_CHARACTERS = 2000
_MAX_JSON_BYTES = 2**26
_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".npy")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

Identity = tuple[int, int]


class Listing(NamedTuple):
    found: dict[str, Found]
    # What the guest's account may not read.
    unreadable: list[str]


def mtime_of(found: os.stat_result) -> int:
    """A guest chooses its files' times, and a manifest holds only those within these bounds."""
    return min(max(found.st_mtime_ns, -(2**62)), 2**62)


def scan(
    top: int,
    seen_as: str,
    hidden: Collection[Identity],
    before: Mapping[str, Found],
    skips: Callable[[str, Collection[str]], bool] = lambda path, names: False,
) -> Listing:
    """List a folder, but not what is mounted in it or `hidden`. An absolute link into it is made relative.

    `skips` is given each inner folder and the names in it, and says whether to leave those out.
    """
    listing, waiting, device = Listing({}, []), [""], os.fstat(top).st_dev

    def add(folder: int, name: str, path: str) -> None:
        found = os.lstat(name, dir_fd=folder)
        is_elsewhere = stat.S_ISDIR(found.st_mode) and found.st_dev != device
        if is_elsewhere or (found.st_dev, found.st_ino) in hidden or path.startswith(OWN_PREFIX):
            return
        if len(listing.found) >= MAX_FILES:
            raise SubletError(f"it has over {MAX_FILES:,} files; have the job pack them, as with tar")
        if len(path) > _MAX_PATH_CHARACTERS:
            raise SubletError(f"a path in it is over {_MAX_PATH_CHARACTERS:,} characters long; shorten it")
        if it := _describe(folder, path, found, seen_as, before.get(path)):
            listing.found[path] = it
            waiting.extend([path] if it.kind == "folder" else [])

    while waiting:
        above = waiting.pop()
        try:
            folder = folder_tree.open_folder(top, above)
        except PermissionError:
            listing.unreadable.append(above or ".")
            continue
        except OSError as error:
            if folder_tree.has_gone(error):  # the guest is tidying up
                continue
            raise
        with folder_tree.closing(folder):
            names = os.listdir(folder)
            for name in () if above and skips(above, names) else names:
                try:
                    add(folder, name, path := f"{above}/{name}" if above else name)
                except PermissionError:
                    listing.unreadable.append(path)
                except OSError as error:
                    if not folder_tree.has_gone(error):
                        raise
    return listing


def describe_file(found: os.stat_result) -> Found:
    return Found(
        "file", found.st_ino, found.st_size, mtime_of(found), found.st_ctime_ns, found.st_mode & 0o777
    )


def _describe(
    folder: int, path: str, found: os.stat_result, seen_as: str, before: Found | None
) -> Found | None:
    name = last_name(path)
    it = describe_file(found)
    if stat.S_ISDIR(found.st_mode):
        return it._replace(kind="folder", size=0)
    if stat.S_ISLNK(found.st_mode):
        if (target := os.readlink(name, dir_fd=folder)).startswith(f"{seen_as}/"):
            target = os.path.relpath(target, os.path.join(seen_as, parent(path)))
        return it._replace(kind="link", size=0, target=target)
    if not stat.S_ISREG(found.st_mode):
        return None
    if before and before[:-1] == it[:-1]:
        return before
    with folder_tree.closing(folder_tree.open_file(folder, name)) as file:
        is_pointer = 0 < found.st_size <= _POINTER_BYTES and _POINTER.fullmatch(name)
        return it._replace(target=os.fsdecode(os.read(file, _POINTER_BYTES)).strip()) if is_pointer else it


def is_cut_short(top: int, path: str) -> bool:
    """Whether a file's own format shows that it is not whole."""
    try:
        with open(folder_tree.open_file(top, path), "rb") as file:
            return not _is_whole(file, last_name(path), os.fstat(file.fileno()).st_size)
    except (FileNotFoundError, NotADirectoryError, *_MALFORMED):
        return True


def _is_whole(file: IO[bytes], name: str, size: int) -> bool:
    start = file.read(8)
    if name == "trainer_state.json" and size < _MAX_JSON_BYTES:
        return json.loads(start + file.read()) is not None
    if name.endswith(".safetensors") and (length := int.from_bytes(start, "little")) < _MAX_JSON_BYTES:
        ends = (
            it["data_offsets"][1] for it in json.loads(file.read(length)).values() if "data_offsets" in it
        )
        return bool(size >= 8 + length + max(ends, default=0))
    if start.startswith(b"PK\3\4"):  # as PyTorch's files do
        return zipfile.is_zipfile(file)
    return size > 0 or not name.endswith(_WEIGHTS)
