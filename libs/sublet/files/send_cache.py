"""What this machine remembers of a folder that it has sent, so that it reads and sends only what has changed.

It is only a cache. One that is missing, damaged or cannot be written costs time, and changes no result.
"""

import hashlib
import marshal
import os
import time
import zlib
from contextlib import suppress
from typing import NamedTuple

from sublet import __version__
from sublet.host import paths

# A file's mode, size, mtime, ctime and inode.
Stamp = tuple[int, int, int, int, int]

_UNUSED_SECONDS = 30 * 86400


class Remembered(NamedTuple):
    # The files whose stamps can be trusted to change with their contents, and those of them that hold keys.
    stamps: dict[str, Stamp]
    keys: set[str]
    # What the rules left out of a folder, and why, by a digest of those rules and of the folder's names.
    verdicts: dict[bytes, dict[str, str]]
    # The manifest that was sent, and a digest of the listing that it was made from.
    manifest: bytes = b""
    fingerprint: bytes = b""


def _path_for(folder: str) -> str:
    name = hashlib.sha256(os.fsencode(f"{__version__} {folder}")).hexdigest()[:32]
    return os.path.join(paths.cache_dir(), "sent", name)


def read(folder: str) -> Remembered:
    # `marshal` is quick, and takes names that are not UTF-8.
    with suppress(OSError, ValueError, EOFError, TypeError), open(_path_for(folder), "rb") as file:
        check, data = file.read(4), file.read()
        if check == zlib.crc32(data).to_bytes(4):
            return Remembered(*marshal.loads(data))
    return Remembered({}, set(), {})


def write(folder: str, remembered: Remembered) -> None:
    path, data = _path_for(folder), marshal.dumps(tuple(remembered))
    with suppress(OSError):
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        paths.write_atomically(path, zlib.crc32(data).to_bytes(4) + data)
        for it in list(os.scandir(os.path.dirname(path))):
            if time.time() - it.stat().st_mtime > _UNUSED_SECONDS:
                os.unlink(it.path)
