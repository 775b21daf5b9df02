"""Answers nodes and users for one term of the scheduler's. Whose blobs a request reaches comes from its sender."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from sublet import __version__
from sublet.bus.connection import Bus
from sublet.bus.streams import ROSTER, ROSTER_SUBJECT, Streams
from sublet.config.schema import Config
from sublet.contracts import storage, subjects
from sublet.contracts.base import encode
from sublet.contracts.credentials import Roster
from sublet.contracts.rpc import Failure, Reply, Request, all_pages, unwrap
from sublet.contracts.snapshots import BLOB_BYTES
from sublet.contracts.stored import decode_stored
from sublet.daemon.rpc import Envelope, Limits, Router
from sublet.errors import SubletError, Unreachable
from sublet.files import blobs, manifests
from sublet.files.storage_link import NoRoom
from sublet.host.event_loop import first_of
from sublet_storage import shares
from sublet_storage.holds import Holds
from sublet_storage.stores.fleet_stores import FleetStores
from sublet_storage.uploads import NODES_AT_ONCE, USERS_AT_ONCE, Uploads
from sublet_storage.user_blobs import UserBlobs

_SCHEDULER_SECONDS = 10
# How long the scheduler's word on a lease, and a look at the disk, hold. Recording a save always asks again.
_REMEMBER_SECONDS = 2
_MOST_MISSING = 5000
_READS_AT_ONCE = 12
_USER_LIMITS = Limits(per_caller=256)


async def ask_scheduler(bus: Bus, request: Request[Reply]) -> Reply:
    reply = await bus.request(subjects.STORAGE_SCHEDULER, encode(request), _SCHEDULER_SECONDS)
    return unwrap(request.read_reply(reply, "the storage service"))


def _with_failures(
    handler: Callable[[Envelope, Any], Awaitable[Any]],
) -> Callable[[Envelope, Any], Awaitable[Any]]:
    @wraps(handler)
    async def answer(envelope: Envelope, request: Any) -> Any:
        try:
            return await handler(envelope, request)
        except NoRoom as error:
            return Failure("no_room", str(error))
        except blobs.Damaged as error:
            return Failure("not_found", str(error))
        except SubletError as error:
            return Failure("bad_request" if type(error) is SubletError else "unavailable", str(error))

    return answer


def _send_key(envelope: Envelope, send_id: str) -> str:
    """What stands for a lease's id while a user sends a folder. No lease's id, and no other user's key, is like it."""
    return f"{envelope.caller}\n{send_id}"


class Routes:
    def __init__(self, bus: Bus, config: Config, stores: FleetStores, epoch: int, personal: bool) -> None:
        self.users: dict[str, UserBlobs] = {}
        self._bus = bus
        self._config = config
        self._stores = stores
        self._epoch = epoch
        self._personal = personal
        self._listed = False
        self._listing = asyncio.Lock()
        # Users' links may be slow, and must not hold up jobs' saves.
        self._uploads, self._users_uploads = Uploads(NODES_AT_ONCE), Uploads(USERS_AT_ONCE)
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)
        self._lease_users: dict[tuple[str, str], str] = {}
        # The room in bytes and the number of users, with when they were found.
        self._room = (0, 1, -float("inf"))
        self._began = time.monotonic()
        uptime = storage.GetUptime.route(self._uptime)
        for_nodes = [
            uptime,
            storage.OfferBlob.route(self._offer),
            storage.WritePiece.route(self._write),
            storage.RecordSave.route(self._record),
            storage.LocateBlob.route(self._locate),
            storage.KeepPlaces.route(self._keep_places),
            storage.ReadPiece.route(self._read_for_node),
            storage.CheckBlob.route(self._check_for_node),
        ]
        for_users = [
            uptime,
            storage.OfferBlob.route(self._offer_for_user),
            storage.WritePiece.route(self._write_for_user),
            storage.HoldManifest.route(self._hold),
            storage.ReadPiece.route(self._read_for_user),
            storage.CheckBlob.route(self._check_for_user),
            storage.GetProcess.route(self._process),
            storage.CheckStore.route(self._check_store),
        ]
        self.for_nodes, self.for_users = (
            Router(
                "the storage service",
                [it._replace(handler=_with_failures(it.handler)) for it in routes],
                limits,
                attachments=True,
            )
            for routes, limits in ((for_nodes, Limits()), (for_users, _USER_LIMITS))
        )

    async def serve(self) -> None:
        nodes, users, admins = (subjects.storage_requests(role, "*") for role in ("node", "user", "admin"))
        await first_of(
            self.for_nodes.serve_bus(self._bus, users=nodes),
            self.for_users.serve_bus(self._bus, users=users, admins=admins),
        )

    async def list_store(self, again: bool = False) -> None:
        async with self._listing:
            if again or not self._listed:
                await self._stores.prepare()
                current, broker = self._stores.current, self._stores.broker
                found, older = await current.listing(), {} if current is broker else await broker.listing()
                for user in found.keys() | older.keys():
                    self._blobs_of(user).add_listed(found.get(user, ()), older.get(user, ()))
                self._listed = True

    # Nodes.

    async def _offer(self, envelope: Envelope, request: storage.OfferBlob) -> storage.BlobPlace:
        user, blob = await self._user_of(envelope, request.lease_id), request.blob
        if await self._has_or_makes_room(user, request.lease_id, request):
            return storage.BlobPlace(stored=True)
        place = await self._stores.current.place(user, blob, "PUT") if request.direct else storage.BlobPlace()
        if not (place.url or place.folder):
            await self._uploads.begin((request.lease_id, blob))
        return place

    async def _write(self, envelope: Envelope, request: storage.WritePiece) -> storage.Done:
        user = await self._user_of(envelope, request.lease_id)
        return await self._take_piece(self._uploads, user, request.lease_id, request, envelope.attachment)

    async def _record(self, envelope: Envelope, request: storage.RecordSave) -> storage.Saved:
        user, save = await self._user_of(envelope, request.lease_id), request.save
        if (limit := self._config.checkpoints.max_size) is not None and save.size_bytes > limit:
            raise SubletError(manifests.over_the_limit(limit))
        await self.list_store()
        held = self._blobs_of(user)
        async with held.lock:
            if save.manifest:
                if missing := await held.missing_from(save.manifest, look_again=save.complete):
                    return storage.Saved(tuple(missing[:_MOST_MISSING]))
                await self._stores.current.flush(user)
            await ask_scheduler(
                self._bus, storage.SetSave(envelope.caller, request, self._epoch, self._stores.id)
            )
            held.end_offers(request.lease_id)
        return storage.Saved()

    async def _locate(self, envelope: Envelope, request: storage.LocateBlob) -> storage.BlobPlace:
        user = await self._user_of(envelope, request.lease_id)
        await self.list_store()
        if request.blob not in self._blobs_of(user):
            return storage.BlobPlace()
        return await self._stores.current.place(user, request.blob, "GET")

    async def _keep_places(self, envelope: Envelope, request: storage.KeepPlaces) -> storage.Done:
        return await ask_scheduler(self._bus, storage.SetPlaces(envelope.caller, request))

    async def _read_for_node(
        self, envelope: Envelope, request: storage.ReadPiece
    ) -> tuple[storage.Done, bytes]:
        return await self._read(await self._user_of(envelope, request.lease_id or ""), request)

    async def _check_for_node(self, envelope: Envelope, request: storage.CheckBlob) -> storage.Done:
        return await self._check(await self._user_of(envelope, request.lease_id or ""), request.blob)

    async def _user_of(self, envelope: Envelope, lease_id: str) -> str:
        key = envelope.caller, lease_id
        if (user := self._lease_users.get(key)) is None:
            user = self._lease_users[key] = (await ask_scheduler(self._bus, storage.GetLeaseUser(*key))).user
            asyncio.get_running_loop().call_later(_REMEMBER_SECONDS, self._lease_users.pop, key, None)
        return user

    async def _why_no_room(self, user: str, needed_bytes: int) -> str | None:
        share, used = await self._share_of(user), self.users[user].used_bytes
        return shares.why_full(used, share, needed_bytes) if used + needed_bytes > share else None

    async def _share_of(self, user: str) -> int:
        if time.monotonic() - self._room[2] > _REMEMBER_SECONDS:
            total, disk = sum(it.used_bytes for it in self.users.values()), await self._stores.current.space()
            room = shares.room(disk, total, self._config.checkpoints.storage)
            self._room = room, await self._user_count(), time.monotonic()
        used = {name: it.used_bytes for name, it in self.users.items()}
        return shares.share(user, used, *self._room[:2], self._config.storage.share)

    async def _user_count(self) -> int:
        """How many users the fleet has. `sublet up` has no roster, and one user."""
        if self._personal:
            return 1
        found = await Streams(self._bus).last(ROSTER, ROSTER_SUBJECT)
        members = decode_stored(found[1], Roster, "the fleet's roster").members if found else ()
        return sum(it.role in ("user", "admin") for it in members)

    # Users.

    async def _offer_for_user(self, envelope: Envelope, request: storage.OfferBlob) -> storage.BlobPlace:
        held, key = self._blobs_of(envelope.caller), _send_key(envelope, request.lease_id)
        held.note_sending(key)
        if await self._has_or_makes_room(envelope.caller, key, request):
            return storage.BlobPlace(stored=True)
        async with held.waiting_to_send:
            await self._users_uploads.begin((key, request.blob))
        return storage.BlobPlace()

    async def _write_for_user(self, envelope: Envelope, request: storage.WritePiece) -> storage.Done:
        key = _send_key(envelope, request.lease_id)
        return await self._take_piece(self._users_uploads, envelope.caller, key, request, envelope.attachment)

    async def _hold(self, envelope: Envelope, request: storage.HoldManifest) -> storage.Saved:
        await self.list_store()
        held = self._blobs_of(envelope.caller)
        async with held.lock:
            if missing := await held.missing_from(request.manifest, look_again=True):
                return storage.Saved(tuple(missing[:_MOST_MISSING]))
            await self._stores.current.flush(envelope.caller)
            await held.holds.add(request.manifest, request.for_a_job)
            held.end_offers(_send_key(envelope, request.send_id))
        return storage.Saved()

    async def _read_for_user(
        self, envelope: Envelope, request: storage.ReadPiece
    ) -> tuple[storage.Done, bytes]:
        return await self._read((envelope.admin and request.user) or envelope.caller, request)

    async def _check_for_user(self, envelope: Envelope, request: storage.CheckBlob) -> storage.Done:
        return await self._check((envelope.admin and request.user) or envelope.caller, request.blob)

    async def _process(self, _: Envelope, request: storage.GetProcess) -> storage.Process:
        return storage.Process(os.getpid(), __version__)

    async def _check_store(self, envelope: Envelope, request: storage.CheckStore) -> storage.StoreUse:
        await self.list_store()
        user, store, data = envelope.caller, self._stores.current, os.urandom(16)
        async with self._reads:
            await store.write(user, blob := blobs.name_of(data), [data])
            try:
                await self._stores.read(user, blob)
            finally:
                await store.delete(user, blob)
        share = await self._share_of(user)
        return storage.StoreUse(
            url=self._stores.url,
            used_bytes=sum(
                it.used_bytes for name, it in self.users.items() if envelope.admin or name == user
            ),
            room_bytes=self._room[0] if envelope.admin else share,
            is_share=not envelope.admin,
        )

    # Both.

    async def _uptime(self, envelope: Envelope, request: storage.GetUptime) -> storage.Uptime:
        return storage.Uptime(time.monotonic() - self._began)

    async def _has_or_makes_room(self, user: str, key: str, request: storage.OfferBlob) -> bool:
        """Whether the store has an offered blob already. If not, room is set aside for it. Raises `NoRoom`."""
        if blobs.size_of(blob := request.blob) > BLOB_BYTES:
            raise SubletError("a blob is too large; upgrade the storage service")
        await self.list_store()
        held = self._blobs_of(user)
        held.offer(key, request.save, blob)
        if await held.is_whole(blob):
            return True
        if blob not in held:
            needed = max(request.remaining_bytes, shares.charge(blob))
            if await self._why_no_room(user, needed) and (held.sweep_due or held.has_offers):
                await held.sweep()
            if problem := await self._why_no_room(user, needed):
                held.end_offers(key)
                held.sweep_due = True
                raise NoRoom(problem)
            held.reserve(blob)
        return False

    async def _take_piece(
        self, uploads: Uploads, user: str, key: str, request: storage.WritePiece, piece: bytes
    ) -> storage.Done:
        if pieces := uploads.add((key, request.blob), request.index, piece):
            try:
                await self._stores.current.write(user, request.blob, pieces)
            finally:
                uploads.end()
            self._blobs_of(user).note_whole(request.blob)
        return storage.Done()

    async def _read(self, user: str, request: storage.ReadPiece) -> tuple[storage.Done, bytes]:
        await self.list_store()
        self._blobs_of(user).note_read(request.manifests)
        async with self._reads:
            try:
                return storage.Done(), await self._stores.read_piece(user, request.blob, request.index)
            except blobs.Damaged:
                with suppress(Unreachable):
                    await self._blobs_of(user).delete_if_damaged(request.blob)
                raise

    async def _check(self, user: str, blob: str) -> storage.Done:
        await self.list_store()
        async with self._reads:
            await self._blobs_of(user).delete_if_damaged(blob)
        return storage.Done()

    def _blobs_of(self, user: str) -> UserBlobs:
        if user not in self.users:
            self.users[user] = UserBlobs(user, self._stores, self._list_wanted, Holds(self._bus, user))
        return self.users[user]

    async def _list_wanted(self, user: str, leases: tuple[str, ...]) -> list[storage.WantedManifests]:
        return await all_pages(
            partial(ask_scheduler, self._bus), storage.ListManifests(self._epoch, user, leases)
        )
