"""Blobs as files in a folder, which the storage service and nodes both use. Every call blocks."""

import os
from collections.abc import Iterable
from contextlib import suppress

DRAFT_PREFIX = "draft-"


def write(folder: str, blob: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a blob so that its name never shows a part of it. The folder is left for the caller to flush."""
    draft = f"{folder}/{DRAFT_PREFIX}{os.urandom(8).hex()}"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fdatasync(descriptor)
            _drop_from_cache(descriptor)
        os.replace(draft, f"{folder}/{blob}")
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        raise


def read(folder: str, blob: str, offset: int, size: int) -> bytes:
    with open(f"{folder}/{blob}", "rb") as file:
        file.seek(offset)
        data = file.read(size)
        _drop_from_cache(file.fileno(), offset, size)
        return data


def _drop_from_cache(descriptor: int, offset: int = 0, size: int = 0) -> None:
    """A blob is seldom read twice, and on a node it would push the owner's files out of the page cache."""
    os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
