"""Gets a lease's kept folders ready for its guest: finds them, and restores the newest snapshot that is whole."""

import asyncio
import fcntl
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial

from sublet.bus.connection import Bus
from sublet.contracts import storage
from sublet.contracts.job_spec import check_kept_folders
from sublet.contracts.leases import Launch
from sublet.contracts.snapshots import CHANGES_FOLDER, CHECKPOINT_FOLDER, SENT_FOLDER, Entry, Generation
from sublet.errors import SubletError
from sublet.files import blobs, folder_tree, manifests
from sublet.files.download import InThread
from sublet.files.manifests import Folders
from sublet.files.transfer import Transfer
from sublet.units import format_size, plural
from sublet_executor.saver import old_checkpoints, places, sent_copy
from sublet_executor.saver.kept_folder import KeptFolder
from sublet_executor.saver.protocol import Open, Place, Recorded, Setup
from sublet_executor.saver.restore import Restore

_LOCK_POLL_SECONDS = 0.02


class FolderTaken(SubletError):
    """Another job keeps the folder. Trying again would not help."""


def position_of(launch: Launch) -> tuple[int, int]:
    """This node's place among the attempt's nodes, and how many there are."""
    return (launch.ranks.node_rank, max(launch.ranks.node_of) + 1) if launch.ranks else (0, 1)


@asynccontextmanager
async def _one_saver_at_a_time(scratch: str) -> AsyncIterator[None]:
    """Otherwise several restores would each count on the same free room."""
    with folder_tree.closing(os.open(scratch, folder_tree.FOLDER)) as folder:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        yield


@contextmanager
def _blaming_the_sent_folder() -> Iterator[None]:
    try:
        yield
    except blobs.Damaged as error:
        raise SubletError(f"the folder that it sent cannot be fetched: {error}; submit it anew") from None


class Resuming:
    def __init__(
        self,
        setup: Setup,
        order: Open,
        transfer: Transfer,
        as_guest: InThread,
        note: Callable[[str], None],
        on_progress: Callable[[], None],
    ) -> None:
        self._setup = setup
        self._order, self._launch = order, order.launch
        self._position, self._nodes = position_of(order.launch)
        self._transfer = transfer
        self._as_guest = as_guest
        self._note = note
        self._on_progress = on_progress
        self._sent: dict[str, Entry] | None = None

    async def find_places(self) -> tuple[Place, ...]:
        order, launch = self._order, self._launch
        if order.recorded:
            return order.places
        if launch.keep and not (launch.cwd or order.copy):
            raise SubletError("`keep` names folders in the working folder, so the job needs `cwd` too")
        try:
            check_kept_folders(launch.keep)  # an array's line may have become a part of one
        except ValueError as error:
            raise SubletError(str(error)) from None
        found = [order.checkpoint] if order.checkpoint else []
        if order.copy:
            return *found, *await self._as_guest(partial(sent_copy.kept_places, order.copy, launch))
        for name, stand_in in zip(launch.keep, order.stand_ins, strict=True):
            place = await self._as_guest(partial(places.find, name, launch.cwd or "", stand_in, order.view))
            found.append(place)
            if await self._as_guest(partial(places.hides_files, place, order.view)):
                self._note(
                    f"it cannot write to {name} on this node, so it gets a folder of its own there, and does NOT see "
                    f"the files in {place.seen_as}; to start from those, put them elsewhere and have it read them there"
                )
        if own := tuple(places.fleet_name(it) for it in found if it.own):
            try:
                await self._transfer.ask(storage.KeepPlaces(order.lease_id, own))
            except SubletError as error:
                raise FolderTaken(str(error)) from None
        return tuple(found)

    async def sent_entries(self) -> dict[str, Entry]:
        """What was sent with the job. Raises `Damaged`."""
        if self._sent is None:
            sent = self._launch.sync
            found = await self._transfer.get_manifests([sent.manifest if sent else None])
            self._sent, self._transfer.reading = found[0].get(SENT_FOLDER, {}), ()
        return self._sent

    async def fill_copy(self, copy: KeptFolder) -> None:
        """Put in the sent folder, all but what lies in kept folders. Those may have a snapshot to start from."""
        with _blaming_the_sent_folder():
            await self._restore([copy], sent_copy.divided(await self.sent_entries(), self._launch))

    async def restore(self, folders: Sequence[KeptFolder], connect: Callable[[], Awaitable[Bus]]) -> Recorded:
        """Restore the folders, and begin to watch them."""
        resume = self._launch.resume
        for generation in resume.generations if resume else ():
            try:
                own, everyones = await self._parts_of(generation)
                await self._restore(folders, everyones)
            except blobs.Damaged as error:
                self._note(f"snapshot {generation.number} cannot be restored: {error}")
                continue
            files = [it for it in manifests.entries_of(everyones) if it.kind != "folder"]
            size = format_size(sum(it.size for it in files))
            why = ", since an attempt failed at once on a newer one" if resume and resume.is_older else ""
            if self._position == 0 and (files or not self._order.copy):
                self._note(
                    f"it resumes from snapshot {generation.number} ({plural(len(files), 'file')}, {size}){why}"
                )
            await self._begin(folders, own, everyones)
            is_alike = len(generation.manifests) == self._nodes
            return Recorded(generation.number, generation.manifests[self._position] if is_alike else None)
        if resume and resume.generations:
            self._note("it starts without a snapshot")
        sent = sent_copy.divided(await self.sent_entries(), self._launch) if self._order.copy else {}
        with _blaming_the_sent_folder():
            await self._restore(folders, sent)
        checkpoint = next((it for it in folders if it.place.name == CHECKPOINT_FOLDER), None)
        committed = await self._restore_old(checkpoint, connect) if checkpoint else None
        await self._begin(folders, {} if self._position else sent, sent, committed)
        return Recorded()

    async def take_over(self, folders: Sequence[KeptFolder], recorded: Recorded) -> None:
        """Begin to watch folders that the guest is using already. What cannot be looked up is saved again."""
        generations = self._launch.resume.generations if self._launch.resume else ()
        own: Folders = {}
        everyones: Folders = {}
        with suppress(blobs.Damaged):
            if self._nodes > 1 and (
                resumed := [it for it in generations if it.number == recorded.resumed_from]
            ):
                own, everyones = await self._parts_of(resumed[0])
        with suppress(blobs.Damaged):
            if recorded.manifest:
                own = (await self._transfer.get_manifests([recorded.manifest]))[0]
        await self._begin(folders, own, manifests.joined([own, everyones]))

    async def _parts_of(self, generation: Generation) -> tuple[Folders, Folders]:
        """This node's files, and those of all nodes. With fewer nodes than before, each answers for several parts."""
        parts = await self._transfer.get_manifests(generation.manifests)
        for part in parts:
            part.pop(CHANGES_FOLDER, None)
        own = manifests.joined(parts[self._position :: self._nodes])
        return own, manifests.joined([own, *parts])

    async def _restore(self, folders: Sequence[KeptFolder], wanted: Folders) -> None:
        order, restores = self._order, list[Restore]()
        uid = order.account[0] if order.account else os.geteuid()
        try:
            for it in folders:
                plan = partial(Restore, it, wanted.get(it.place.name, {}), self._launch, order.lease_id, uid)
                restores.append(await self._as_guest(plan))
                is_local = restores[-1].download.entries and not it.is_remote
                async with _one_saver_at_a_time(self._setup.scratch) if is_local else nullcontext():
                    await self._as_guest(partial(restores[-1].make_room, self._setup.min_free_disk))
                await restores[-1].download.fetch(
                    self._transfer, lambda _: self._on_progress(), self._as_guest
                )
            for restore in restores:
                for line in await self._as_guest(partial(restore.put_in_place, order.view)):
                    self._note(line)
        finally:
            self._transfer.reading = ()
            for restore in restores:
                await self._as_guest(restore.download.finish)

    async def _restore_old(
        self, folder: KeptFolder, connect: Callable[[], Awaitable[Bus]]
    ) -> set[str] | None:
        order, archive = self._order, None
        if order.old_archives:
            archive = await self._as_guest(partial(old_checkpoints.open_newest, order.old_archives))
        elif checkpoint := self._launch.checkpoint:
            archive = tempfile.TemporaryFile(dir=self._setup.scratch)  # noqa: SIM115
            try:
                await old_checkpoints.download(connect, self._setup.node, order.lease_id, checkpoint, archive)
            except SubletError as error:
                self._note(f"it starts without its checkpoint: {error}")
                archive.close()
                return None
        return (
            await self._as_guest(partial(old_checkpoints.unpack, archive, folder.descriptor))
            if archive
            else None
        )

    async def _begin(
        self,
        folders: Sequence[KeptFolder],
        own: Folders,
        everyones: Folders,
        committed: set[str] | None = None,
    ) -> None:
        for it in folders:
            name = it.place.name
            names = committed if committed and name == CHECKPOINT_FOLDER else set()
            await self._as_guest(partial(it.begin, own.get(name, {}), everyones.get(name, {}), names))
