"""What the store holds for one user, and removing what none of their jobs names."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from sublet.contracts import storage
from sublet.errors import Unreachable
from sublet.files import blobs, manifests
from sublet.files.transfer import for_each
from sublet_storage import shares
from sublet_storage.holds import Holds
from sublet_storage.stores.fleet_stores import FleetStores

_READ_PIN_SECONDS = 60
# A job's results are recorded only if each of their blobs has been seen in the store this recently.
_SEEN_SECONDS = 120
# The blobs of a folder that a user stopped sending stay this long, so that another try need not repeat them.
_SEND_SECONDS = 600
_MOST_SENDS = 256

# Takes the user, and the leases that have blobs on the way.
ListWanted = Callable[[str, tuple[str, ...]], Awaitable[list[storage.WantedManifests]]]


class UserBlobs:
    def __init__(self, user: str, stores: FleetStores, list_wanted: ListWanted, holds: Holds) -> None:
        self.holds = holds
        # Held while one of the user's own uploads waits for its turn, so that users take turns.
        self.waiting_to_send = asyncio.Lock()
        self.used_bytes = 0
        # Set when something may have become unwanted.
        self.sweep_due = False
        # Held from a sweep's listing to its choice, and while a save is recorded, so that neither misses the other.
        self.lock = asyncio.Lock()
        self._user = user
        self._stores = stores
        self._list_wanted = list_wanted
        # Every blob that is in the store or on its way, with when it was last seen whole, if ever.
        self._blobs: dict[str, float | None] = {}
        # What the broker holds from before `storage.url` was set.
        self._in_broker: set[str] = set()
        self._deleting: set[str] = set()
        self._sweeping = asyncio.Lock()
        # The blobs of each lease's save that is under way, with that save's number.
        self._offered: dict[str, tuple[int, set[str]]] = {}
        # Those of its keys that are a user's and no lease's, each with when it last offered a blob.
        self._sent_at: dict[str, float] = {}
        # The manifests that are being read, each with when that last happened.
        self._read_at: dict[str, float] = {}
        # The blobs that each manifest names.
        self._contents: dict[str, tuple[str, ...]] = {}

    def __contains__(self, blob: str) -> bool:
        return blob in self._blobs

    @property
    def has_offers(self) -> bool:
        return bool(self._offered or self._read_at or self.holds)

    def add_listed(self, current: Iterable[str], in_broker: Iterable[str]) -> None:
        for blob in current:
            if blob not in self._deleting:
                self.reserve(blob)
        self._in_broker.update(in_broker)
        self.sweep_due = True

    def offer(self, lease_id: str, save: int, blob: str) -> None:
        """Keep a blob from being swept until the lease's save is recorded."""
        if blob in self._deleting:
            raise Unreachable("an earlier copy of it is being deleted")
        if self._offered.get(lease_id, (save,))[0] != save:
            self.end_offers(lease_id)
            self.sweep_due = True
        self._offered.setdefault(lease_id, (save, set()))[1].add(blob)

    def note_sending(self, key: str) -> None:
        if key not in self._sent_at and len(self._sent_at) >= _MOST_SENDS:
            self.end_offers(min(self._sent_at, key=self._sent_at.__getitem__))
        self._sent_at[key] = time.monotonic()

    def end_offers(self, lease_id: str) -> None:
        self._offered.pop(lease_id, None)
        self._sent_at.pop(lease_id, None)

    def reserve(self, blob: str) -> None:
        if blob not in self._blobs:
            self._blobs[blob] = None
            self.used_bytes += shares.charge(blob)

    def note_whole(self, blob: str, whole: bool = True) -> None:
        if blob in self._blobs:
            self._blobs[blob] = time.monotonic() if whole else None

    def note_read(self, names: Iterable[str]) -> None:
        self._read_at.update(
            (it, time.monotonic()) for it in names if it in self._blobs or it in self._in_broker
        )

    async def is_whole(self, blob: str, look_again: bool = False) -> bool:
        if blob not in self._blobs:
            return False
        seen_at = self._blobs[blob]
        if seen_at is None or (look_again and time.monotonic() - seen_at > _SEEN_SECONDS):
            self.note_whole(blob, await self._stores.current.has(self._user, blob))
        return self._blobs.get(blob) is not None

    async def missing_from(self, manifest: str, look_again: bool) -> list[str]:
        """The blobs of a manifest that the store lacks. Call this with the lock."""
        try:
            named = await self._blobs_in(manifest) if await self.is_whole(manifest, look_again) else None
        except blobs.Damaged:
            await self.delete_if_damaged(manifest)
            named = None
        missing = [manifest] if named is None else []

        async def check(blob: str) -> None:
            if not await self.is_whole(blob, look_again):
                missing.append(blob)

        await for_each(named or (), check)
        return missing

    async def delete_if_damaged(self, blob: str) -> None:
        if await self.is_whole(blob) and blob not in self._deleting:
            try:
                await self._stores.read(self._user, blob)
            except blobs.Damaged:
                self.note_whole(blob, False)
                await self._stores.current.delete(self._user, blob)

    async def sweep(self) -> None:
        """Delete the blobs that nothing names. An outage raises `Unreachable`, and nothing is deleted on a guess."""
        async with self._sweeping:
            self.sweep_due = False
            try:
                async with self.lock:
                    wanted = await self._wanted()
                    self._deleting = self._blobs.keys() - wanted
                    self._blobs.update(dict.fromkeys(self._deleting))
                await for_each(list(self._deleting), self._delete)
                for blob in self._in_broker - wanted:
                    await self._stores.broker.delete(self._user, blob)
                    self._in_broker.remove(blob)
            except BaseException:
                self.sweep_due, self._deleting = True, set()
                raise

    async def _delete(self, blob: str) -> None:
        await self._stores.current.delete(self._user, blob)
        del self._blobs[blob]
        self._deleting.remove(blob)
        self.used_bytes -= shares.charge(blob)

    async def _wanted(self) -> set[str]:
        leases, began = tuple(self._offered.keys() - self._sent_at.keys()), time.monotonic()
        # This comes first, since a hold ends only once the job that it was for is on the scheduler's list.
        held = await self.holds.in_force()
        pages = await self._list_wanted(self._user, leases)
        for lease_id in set(leases).difference(pages[-1].leases):
            self.end_offers(lease_id)
        for key in [key for key, at in self._sent_at.items() if began - at > _SEND_SECONDS]:
            self.end_offers(key)
        self._read_at = {
            k: at for k, at in self._read_at.items() if time.monotonic() - at < _READ_PIN_SECONDS
        }
        names = {it for page in pages for it in page.manifests} | self._read_at.keys() | held
        wanted = set(names)
        for name in names:
            with suppress(blobs.Damaged):  # nothing can be read through it any more
                wanted.update(await self._blobs_in(name))
        self._contents = {name: it for name, it in self._contents.items() if name in names}
        return wanted.union(*(offered for _, offered in self._offered.values()))

    async def _blobs_in(self, manifest: str) -> tuple[str, ...]:
        if manifest not in self._contents:
            data = await self._stores.read(self._user, manifest)
            found = await asyncio.to_thread(lambda: tuple(manifests.blobs_of(manifests.decode(data))))
            self._contents[manifest] = found
        return self._contents[manifest]
