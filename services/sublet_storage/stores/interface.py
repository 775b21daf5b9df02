"""The `Store` interface. Each user's blobs are kept apart.

A store raises `NoRoom` when it is full, `Damaged` for a blob that it lacks, and `Unreachable` for any other trouble.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from sublet.contracts.storage import BlobPlace, DiskSpace
from sublet.files import blobs


def missing(blob: str) -> blobs.Damaged:
    return blobs.Damaged(f"a part of it is missing from the store (blob {blob[:12]})")


class Store(ABC):
    @abstractmethod
    async def write(self, user: str, blob: str, pieces: Sequence[bytes | memoryview]) -> None: ...

    @abstractmethod
    async def read_piece(self, user: str, blob: str, index: int) -> bytes: ...

    @abstractmethod
    async def has(self, user: str, blob: str) -> bool:
        """Whether all of the blob is there. Its bytes are not checked."""

    @abstractmethod
    async def delete(self, user: str, blob: str) -> None:
        """Delete a blob, or whatever part of it is there."""

    @abstractmethod
    async def listing(self) -> dict[str, set[str]]:
        """Each user's blobs, whole or not."""

    async def place(self, user: str, blob: str, method: Literal["GET", "PUT"]) -> BlobPlace:
        return BlobPlace()

    async def flush(self, user: str) -> None:
        """Make the user's blobs outlast a power cut."""
        return

    async def space(self) -> DiskSpace | None:
        """The disk that holds the store, if it has one."""
        return None
