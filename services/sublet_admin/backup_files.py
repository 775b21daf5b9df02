"""Copying jobs' files from a fleet's store into a backup, and from a backup into a new fleet's store."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress

from sublet.auth import logins
from sublet.bus.connection import Bus
from sublet.bus.streams import Streams
from sublet.contracts import scheduler_api, storage, subjects
from sublet.contracts.backup import BackupLine, DamagedFiles, SavedBlob
from sublet.contracts.base import encode
from sublet.contracts.jobs import Job
from sublet.contracts.rpc import Failure, unwrap
from sublet.contracts.snapshots import JobFiles
from sublet.errors import SubletError, Unreachable
from sublet.files import blobs, manifests
from sublet.files.transfer import Transfer, for_each, transfer_on
from sublet.units import format_size
from sublet_admin.backup_archive import Writer
from sublet_scheduler.jobs import snapshots
from sublet_scheduler.journal import Journal
from sublet_storage import shares
from sublet_storage.routes import ask_scheduler
from sublet_storage.stores import fleet_stores
from sublet_storage.stores.fleet_stores import FleetStores

_TRIES = 20
_ANSWER_SECONDS = 10
_OUTAGE_SECONDS = 15
_POLL_SECONDS = 0.1
# After the storage service has failed to answer, the store is read directly for this long.
_DIRECT_SECONDS = 30
_MOST_PINNED = 1024
_NO_SETTING_BYTES = 2**62

# A user, and the name of one of their blobs.
UserBlob = tuple[str, str]


class FileCopier:
    """Copies snapshots into a backup.

    It reads through the storage service, which then keeps what is being read, and has the store's folder or keys.
    With no service, nothing is being collected, and it reads the store itself.
    """

    def __init__(self, bus: Bus, writer: Writer) -> None:
        self.size_bytes = 0
        self.damaged: list[DamagedFiles] = []
        self._bus = bus
        self._writer = writer
        self._writing = asyncio.Lock()
        self._copied: set[UserBlob] = set()
        self._copied_manifests: set[UserBlob] = set()
        # A link learns how many pieces it may carry at once, so each user keeps theirs.
        self._links: dict[str, Transfer] = {}
        self._stores: FleetStores | None = None
        self._direct_until = 0.0

    async def copy(self, job: Job) -> Job:
        """Copy a job's snapshots. If it has replaced them meanwhile, the job that is returned has the newer ones."""
        if (sent := snapshots.sent_manifest_of(job)) and (job.user, sent) not in self._copied_manifests:
            why = await self._copy_manifests(job.user, [sent], (sent,))
            if why and (await self._files_now(job.id)).holds_sent:
                self.damaged.append(DamagedFiles(job.id, f"the folder that it sent: {why}"))
        for tries_left in reversed(range(_TRIES)):
            kept = job.files.snapshots if job.files else ()
            pinned = tuple(name for it in kept for name in it.manifests if name)[:_MOST_PINNED]
            problems = {
                it: why for it in kept if (why := await self._copy_manifests(job.user, it.manifests, pinned))
            }
            if not problems:
                break
            now = await self._files_now(job.id)
            is_damage = problems.keys() <= set(now.snapshots)
            if is_damage or not tries_left:
                text = "; ".join(f"snapshot {it.generation}: {why}" for it, why in problems.items())
                too_fast = "it kept replacing its snapshots before they were read; make another backup"
                self.damaged.append(DamagedFiles(job.id, text if is_damage else too_fast))
                break
            job = snapshots.changed(
                job, snapshots=now.snapshots, use_older=now.use_older, suspect=now.suspect
            )
            if job.finished:  # its files were discarded, or have expired
                job = snapshots.changed(job, kept_until=now.kept_until or time.time())
        return job

    async def _copy_manifests(
        self, user: str, names: Iterable[str | None], pinned: tuple[str, ...]
    ) -> str | None:
        """Copy all of them that can be read. Returns what is wrong with the rest."""
        problems: list[str] = []

        async def copy_blob(blob: str) -> None:
            try:
                data = await self._read(user, blob, pinned)
            except blobs.Damaged as error:
                problems.append(str(error))
            else:
                await self._write(SavedBlob(user, blob), data)

        for name in filter(None, names):
            try:
                data = await self._read(user, name, pinned)
                named = manifests.blobs_of(manifests.decode(data))
            except blobs.Damaged as error:
                problems.append(str(error))
                continue
            if (user, name) not in self._copied_manifests:
                self._copied_manifests.add((user, name))
                await self._write(SavedBlob(user, name, is_manifest=True), data)
            await for_each([it for it in named if (user, it) not in self._copied], copy_blob)
        more = f", and {len(problems) - 1} more cannot be read" if len(problems) > 1 else ""
        return problems[0] + more if problems else None

    async def _write(self, line: SavedBlob, data: bytes) -> None:
        async with self._writing:
            await asyncio.to_thread(self._writer.add_blob, line, data)
        self._copied.add((line.user, line.blob))
        self.size_bytes += len(data)

    async def _read(self, user: str, blob: str, pinned: tuple[str, ...]) -> bytes:
        if (link := self._links.get(user)) is None:
            link = self._links[user] = transfer_on(self._bus, as_hub=True, user=user)
        link.reading, failed_at, problems = pinned, None, {}
        while True:
            if time.monotonic() >= self._direct_until:
                try:
                    return await link.get(blob)
                except Unreachable as error:
                    problems["service"], self._direct_until = str(error), time.monotonic() + _DIRECT_SECONDS
            try:
                return await (await self._open_stores()).read(user, blob)
            except blobs.Damaged:
                raise
            except SubletError as error:
                problems["direct"], self._direct_until = f"from this host: {error}", 0
            failed_at = failed_at or time.monotonic()
            if time.monotonic() - failed_at > _OUTAGE_SECONDS:
                raise SubletError(
                    f"cannot read jobs' files ({'; '.join(problems.values())}); no backup was made; "
                    "see: sublet doctor, or give --no-files"
                )
            await asyncio.sleep(1)

    async def _open_stores(self) -> FleetStores:
        if self._stores is None:
            if (record := await fleet_stores.read_record(self._bus)) is None:
                raise Unreachable("the brokers have no record of the store; start a scheduler")
            self._stores = FleetStores(self._bus, record)
        return self._stores

    async def _files_now(self, job_id: str) -> JobFiles:
        """Ask the scheduler, since a long journal can take longer to read than a job takes to save again."""
        request = scheduler_api.GetJob(job_id)
        subject = f"{subjects.ADMIN_API}.{logins.HUB}.get_job"
        try:
            reply = request.read_reply(await self._bus.request(subject, encode(request), _ANSWER_SECONDS))
            is_gone = isinstance(reply, Failure) and reply.code == "not_found"
            job = None if is_gone else unwrap(reply).jobs[0]
        except Unreachable:
            job = (await Journal(self._bus, Streams(self._bus), "backup").replay()).jobs.get(job_id)
        return (job and job.files) or JobFiles()


async def check_room(bus: Bus, wanted: Set[UserBlob]) -> None:
    """Raise unless this host can write to the cluster's store, and the store has room."""
    try:
        use = await _ask_the_service(bus)
        stores = await open_new_stores(bus)
        with suppress(blobs.Damaged):  # a folder must hold the store that the service has made there
            await stores.current.read_piece(*next(iter(wanted)), 0)
        disk = None if use else await stores.current.space()
    except SubletError as error:
        raise SubletError(
            f"cannot use this cluster's store ({error}); nothing was restored; restore on the host of a "
            "running scheduler, as root or its account and with its AWS_ variables, or give --no-files"
        ) from None
    free = use.room_bytes - use.used_bytes if use else shares.room(disk, 0, _NO_SETTING_BYTES)
    if (needed := sum(shares.charge(blob) for _, blob in wanted)) > free:
        raise SubletError(
            f"the backup's files need {format_size(needed)}, and this cluster's store has room for "
            f"{format_size(max(free, 0))}; nothing was restored; give it more (a larger disk, "
            "checkpoints.storage or storage.url), or give --no-files"
        )


async def _ask_the_service(bus: Bus) -> storage.StoreUse | None:
    """Only the storage service knows the settings. One whose scheduler has just begun to lead is waited for."""
    if not await _scheduler_answers(bus):
        return None
    return await transfer_on(bus, as_hub=True, patience_seconds=_ANSWER_SECONDS).ask(storage.CheckStore())


async def _scheduler_answers(bus: Bus) -> bool:
    with suppress(Unreachable):
        return bool(await ask_scheduler(bus, storage.GetLeader()))
    return False


async def open_new_stores(bus: Bus) -> FleetStores:
    """It never makes a store's folder. The storage service does, on its own host and with its own account."""
    record = await fleet_stores.read_record(bus) or await fleet_stores.write_record(bus, None)
    return FleetStores(bus, record)


async def wait_until_nothing_collects(bus: Bus) -> None:
    """Call this as the journal's writer. The deposed scheduler and its storage service each take a moment to stop."""
    while await _scheduler_answers(bus):
        await asyncio.sleep(_POLL_SECONDS)
    with suppress(Unreachable):
        while True:
            await bus.publish(subjects.STORAGE_LEADER, b"")
            await transfer_on(bus, as_hub=True).ask(storage.GetProcess())
            await asyncio.sleep(_POLL_SECONDS)


async def write_blobs(
    stores: FleetStores, wanted: Set[UserBlob], contents: Iterator[tuple[BackupLine, bytes]]
) -> None:
    remaining, reading = set(wanted), asyncio.Lock()

    def next_blob() -> tuple[SavedBlob, bytes]:
        for line, data in contents:
            if isinstance(line, SavedBlob) and (line.user, line.blob) in remaining:
                remaining.remove((line.user, line.blob))
                return line, data
        raise SubletError("the backup changed while it was being read")

    async def write_one(_: int) -> None:
        async with reading:
            line, data = await asyncio.to_thread(next_blob)
        await stores.current.write(line.user, line.blob, blobs.pieces(data))

    await for_each(range(len(wanted)), write_one)
    for user in {user for user, _ in wanted}:
        await stores.current.flush(user)
