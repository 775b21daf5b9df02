"""The stores of one fleet: the one that `storage.url` names, and the broker's, which holds what was saved without it."""

import os
from importlib.util import find_spec

from msgspec.structs import replace

from sublet.bus.connection import Bus
from sublet.bus.streams import FILES, STORE_SUBJECT, Streams
from sublet.contracts.base import encode
from sublet.contracts.storage import StoreRecord
from sublet.contracts.stored import decode_stored
from sublet.errors import SubletError
from sublet.files import blobs
from sublet.host.event_loop import all_of
from sublet_storage.stores.broker import BrokerStore
from sublet_storage.stores.folder import FolderStore
from sublet_storage.stores.interface import Store


def check_url(url: str | None) -> None:
    if url and url.startswith("s3://") and not find_spec("obstore"):
        raise SubletError(
            "storage.url is on S3, which needs obstore; install Sublet with its extra: sublet[s3]"
        )


async def read_record(bus: Bus) -> StoreRecord | None:
    await Streams(bus).ensure(FILES)
    found = await Streams(bus).last(FILES, STORE_SUBJECT)
    return found and decode_stored(found[1], StoreRecord, "the record of the fleet's store")


async def write_record(bus: Bus, url: str | None, known_id: str | None = None) -> StoreRecord:
    """Note where files are kept. The store keeps the id that the journal or an earlier record has."""
    before = await read_record(bus)
    record = StoreRecord(known_id or (before.id if before else os.urandom(6).hex()), url)
    if before and (before.id, before.url) == (record.id, url):
        return before
    await bus.store(STORE_SUBJECT, encode(record))
    return record


class FleetStores:
    def __init__(self, bus: Bus, record: StoreRecord) -> None:
        check_url(record.url)
        self.id = record.id
        self._bus, self._record = bus, record
        self.broker = BrokerStore(bus)
        # New blobs go here.
        self.current: Store = self.broker
        if record.url and record.url.startswith("s3://"):
            from sublet_storage.stores.s3 import BucketStore

            self.current = BucketStore(record.url, f"sublet-{record.id}")
        elif record.url:
            self.current = FolderStore(record.url, f"sublet-{record.id}")

    async def prepare(self) -> None:
        """Make the store's folder, the first time that it is used."""
        if isinstance(self.current, FolderStore) and not self._record.is_made:
            await self.current.make()
            await self._bus.store(STORE_SUBJECT, encode(record := replace(self._record, is_made=True)))
            self._record = record

    async def read_piece(self, user: str, blob: str, index: int) -> bytes:
        try:
            return await self.current.read_piece(user, blob, index)
        except blobs.Damaged:
            if self.current is self.broker:
                raise
        return await self.broker.read_piece(user, blob, index)

    async def read(self, user: str, blob: str) -> bytes:
        """A whole blob, checked against its name. Raises `Damaged`."""
        indices = range(blobs.piece_count(blob))
        data = b"".join(await all_of(*(self.read_piece(user, blob, it) for it in indices)))
        if blobs.name_of(data) != blob:
            raise blobs.Damaged(f"a part of it is damaged in the store (blob {blob[:12]})")
        return data
