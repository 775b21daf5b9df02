"""The store that needs no set-up: a stream of the broker's."""

import asyncio
from collections.abc import Sequence

import msgspec

from sublet.bus.blob_stream import BlobStream
from sublet.bus.connection import Bus, Full
from sublet.contracts import subjects
from sublet.contracts.storage import DiskSpace
from sublet.errors import Unreachable
from sublet.files import blobs
from sublet.files.storage_link import NoRoom
from sublet.host.event_loop import all_of
from sublet_storage.stores.interface import Store, missing

_SURVEY_SECONDS = 2


class BrokerStore(Store):
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._stream = BlobStream(bus)
        # A blob's pieces must lie together, or reading them leaves the stream's blocks in the broker's memory.
        self._writing = asyncio.Lock()

    async def write(self, user: str, blob: str, pieces: Sequence[bytes | memoryview]) -> None:
        try:
            async with self._writing:
                # The last piece goes last, so a blob that has it is whole.
                await all_of(*(self._stream.write(user, blob, *it) for it in enumerate(pieces[:-1])))
                await self._stream.write(user, blob, len(pieces) - 1, pieces[-1])
        except Full:
            raise NoRoom("the broker's disk is full; tell the admin, who can run: sublet doctor") from None

    async def read_piece(self, user: str, blob: str, index: int) -> bytes:
        if (piece := await self._stream.read(user, blob, index)) is None:
            raise missing(blob)
        return piece

    async def has(self, user: str, blob: str) -> bool:
        return await self._stream.has(user, blob, blobs.piece_count(blob) - 1)

    async def delete(self, user: str, blob: str) -> None:
        for index in reversed(range(blobs.piece_count(blob))):
            await self._stream.delete(user, blob, index)

    async def listing(self) -> dict[str, set[str]]:
        return await self._stream.listing()

    async def space(self) -> DiskSpace:
        """Every broker holds all the blobs, so the one with the least room counts."""
        # One broker of three may be down.
        answers = await self._bus.survey(subjects.STORAGE_DISK, self._bus.replicas // 2 + 1, _SURVEY_SECONDS)
        if not answers:
            raise Unreachable("no broker says how much room it has; upgrade the brokers")
        disks = (msgspec.json.decode(it, type=DiskSpace) for it in answers)
        return min(disks, key=lambda it: it.free_bytes)
