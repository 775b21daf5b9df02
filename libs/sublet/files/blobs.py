"""Blobs' names, which say what they hold, and the pieces in which they cross the broker."""

import hashlib

from sublet.contracts.snapshots import PIECE_BYTES
from sublet.errors import SubletError


class Damaged(SubletError):
    """A blob is missing from the store, or is not what its name says."""


def name_of(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()}-{len(data)}"


def size_of(blob: str) -> int:
    return int(blob.partition("-")[2])


def piece_count(blob: str) -> int:
    return -(-size_of(blob) // PIECE_BYTES)


def pieces(data: bytes) -> list[memoryview]:
    return [memoryview(data)[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]
