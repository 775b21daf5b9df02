"""A saver's work for one lease: restore its folders, save them as the guest runs, and save them once more at its end."""

import asyncio
import errno
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from sublet.bus.connection import Bus
from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.contracts.leases import EndReason
from sublet.contracts.snapshots import CHANGES_FOLDER, CHECKPOINT_FOLDER, Entry
from sublet.errors import SubletError, Unreachable
from sublet.files import manifests
from sublet.files.storage_link import NoRoom
from sublet.files.transfer import Transfer
from sublet.host import accounts
from sublet.host.event_loop import first_of, pause
from sublet.units import format_size, plural
from sublet_executor.saver import protocol, restore, sent_copy
from sublet_executor.saver.guest_activity import GuestActivity
from sublet_executor.saver.kept_folder import KeptFolder
from sublet_executor.saver.protocol import Ending
from sublet_executor.saver.recording import Recording
from sublet_executor.saver.renames import Renames
from sublet_executor.saver.resuming import FolderTaken, Resuming, position_of
from sublet_executor.saver.upload import Changed, Upload

_THREADS = 5
# A guest that commits without pause is saved this often at most. A job's nodes compare their saves as often.
_REST_SECONDS = 1.0
_LEAST_WAIT_SECONDS = 0.02
# Listing the folders, and trying a save that fails, take this share of the time at most.
_LISTING_SHARE = 0.1
_RETRY_SECONDS, _SLOWEST_RETRY_SECONDS = 2.0, 30.0
_OUTAGE_SECONDS = 10
_LAST_TRIES = 5


def _text_of(error: Exception) -> str:
    text = f"{error.strerror or error}" if isinstance(error, OSError) else str(error)
    return text.encode(errors="replace").decode()[: MAX_TEXT_CHARACTERS - 80]


def _reason_of(error: Exception) -> EndReason:
    if isinstance(error, restore.NoRoomToRestore) or getattr(error, "errno", None) == errno.ENOSPC:
        return "host_short"
    return "not_allowed" if isinstance(error, FolderTaken) else "could_not_start"


class Session:
    def __init__(
        self,
        setup: protocol.Setup,
        order: protocol.Open,
        inotify: int,
        connect: Callable[[], Awaitable[Bus]],
        report: Callable[[protocol.Report], None],
    ) -> None:
        self._setup = setup
        self._order = order
        self._connect = connect
        self._report = report
        ids = order.account[:2] if order.account else None
        self._threads = ThreadPoolExecutor(_THREADS, initializer=accounts.act_as, initargs=(ids,))
        self._transfer = Transfer(connect, self._on_outage, lease_id=order.lease_id)
        self._renames, self._guest = Renames(inotify), GuestActivity()
        self._folders: list[KeptFolder] = []
        # The copy of the sent folder, and whether the last save is to hold the job's changes to it.
        self._copy: KeptFolder | None = None
        self._with_changes = False
        self._resuming = Resuming(setup, order, self._transfer, self._as_guest, self._note, self._on_progress)
        self._recording: Recording | None = None
        self._is_one_of_several = position_of(order.launch)[1] > 1
        self._closing, self._wake = asyncio.Event(), asyncio.Event()
        self._ending: Ending | None = None
        # The folders' state is used from threads, one at a time.
        self._looking = asyncio.Lock()
        self._next_save_at = self._busy_at = self._look_seconds = 0.0
        self._copies_first = False
        self._failure: str | None = None
        self._problem: str | None = None

    def obey(self, order: protocol.Running | protocol.Stopping | protocol.Close) -> None:
        self._guest.keeper_pid = order.keeper_pid if isinstance(order, protocol.Running) else None
        if isinstance(order, protocol.Close):
            self._ending, self._with_changes = order.ending, order.is_last and self._order.copy is not None
            self._closing.set()
            self._wake.set()

    async def run(self) -> None:
        await (self._prepare() if self._order.recorded else first_of(self._prepare(), self._closing.wait()))
        if recording := self._recording:
            await self._keep_saving(recording)
            self._failure = await self._save_last(recording, self._ending) if self._ending else None
        await self._closing.wait()
        await asyncio.to_thread(self._threads.shutdown)
        os.close(self._renames.inotify)
        for it in filter(None, (*self._folders, self._copy)):
            it.close()
        self._report(protocol.Closed(self._failure if self._ending else None))

    async def _prepare(self) -> None:
        order, resuming = self._order, self._resuming
        first_node = position_of(order.launch)[0] == 0
        try:
            self._report(protocol.Located(places := await resuming.find_places()))
            for place in places:
                kept = partial(KeptFolder, place, order.view, first_node, self._renames, self._guest)
                self._folders.append(await self._as_guest(kept))
            if order.copy:
                copy = partial(KeptFolder, order.copy, order.view, first_node, self._renames, self._guest)
                self._copy = opened = await self._as_guest(copy)
                if not order.recorded:
                    await resuming.fill_copy(opened)
            if recorded := order.recorded:
                await resuming.take_over(self._folders, recorded)
            else:
                recorded = await resuming.restore(self._folders, self._connect)
        except (SubletError, OSError) as error:
            self._failure = _text_of(error)
            if isinstance(error, OSError):
                self._failure = (
                    f"the node cannot prepare its {'copy' if order.copy else 'kept folders'}: {self._failure}"
                )
            if order.recorded:
                self._show(self._failure)
            else:
                self._report(protocol.CannotStart(_reason_of(error), self._failure))
        else:
            self._recording = Recording(
                order.lease_id, recorded, self._transfer, self._as_guest, self._on_progress
            )
            # On several nodes, another node's ranks may be writing already.
            if not (order.recorded or self._is_one_of_several):
                await self._save_what_is_there(self._recording)
            self._show(self._failure)
            self._report(protocol.Ready(self._recording.recorded))

    async def _save_what_is_there(self, recording: Recording) -> None:
        if not any(it.place.own for it in self._folders):
            return
        try:
            with ExitStack() as stack:
                await self._as_guest(partial(self._look, None))
                choices = {it: await self._as_guest(it.choose_before_start) for it in self._folders}
                upload: Upload = await self._as_guest(partial(Upload, choices, stack))
                if any(it.take for it in choices.values()):
                    self._note(
                        f"it starts once the {format_size(upload.size_bytes)} in its kept folders is saved"
                    )
                    await self._record(recording, upload, stack, True, None)
        except Changed:
            pass  # another program is writing there, so the files are saved once they rest
        except (SubletError, OSError) as error:
            self._failure = _text_of(error)

    async def _keep_saving(self, recording: Recording) -> None:
        """Look at the folders until the guest has gone. Looking goes on during a save, so that no rest is missed."""
        loop, saving = asyncio.get_running_loop(), None
        while not self._closing.is_set():
            if saving and saving.done():
                await saving
                saving = None
            if saving or time.monotonic() < self._next_save_at:
                with suppress(SubletError, OSError):  # the next save meets it too, and says so
                    async with self._looking:
                        await self._as_guest(partial(self._look, None))
            else:
                looked = asyncio.Event()
                saving = asyncio.create_task(self._save_if_due(recording, looked))
                await looked.wait()
            rest = max(self._look_seconds / _LISTING_SHARE, _LEAST_WAIT_SECONDS)
            await first_of(asyncio.sleep(rest), self._closing.wait())
            seconds = min((it.settling.seconds_to_next_look for it in self._folders), default=_REST_SECONDS)
            if not self._closing.is_set():
                loop.add_reader(self._renames.inotify, self._wake.set)
                await pause(self._wake, max(seconds - rest, 0))
                loop.remove_reader(self._renames.inotify)
        if saving:
            await saving

    async def _save_if_due(self, recording: Recording, looked: asyncio.Event) -> None:
        began = time.process_time()
        try:
            if await self._save(recording, None, looked):
                self._failure, self._next_save_at = None, time.monotonic() + _REST_SECONDS
        except Changed:
            pass
        except (SubletError, OSError) as error:
            self._failure = _text_of(error)
            self._next_save_at = time.monotonic() + max(
                (time.process_time() - began) / _LISTING_SHARE, _RETRY_SECONDS
            )
        finally:
            looked.set()
        async with self._looking:
            self._show(self._failure or self._complaint())

    async def _save_last(self, recording: Recording, ending: Ending) -> str | None:
        """Returns why the last files were not saved. A job's results wait for room."""
        began, tries = time.monotonic(), 0
        while True:
            try:
                await self._save_with_changes(recording, ending)
                break
            except Changed as error:
                if (tries := tries + 1) >= _LAST_TRIES:
                    return f"{error.args[0][-100:]!r} keeps changing, though the job has ended"
            except (SubletError, OSError) as error:
                waited = time.monotonic() - began
                may_wait = ending == "finished" and waited < self._setup.settings.wait_for_room
                if not (isinstance(error, NoRoom) and may_wait):
                    return _text_of(error)
                self._failure = self._failure or _text_of(error)
                self._show(self._failure)
                self._report(protocol.Busy(moving=False))
                await asyncio.sleep(min(max(waited / 10, _RETRY_SECONDS), _SLOWEST_RETRY_SECONDS))
        self._show(None)
        for it in filter(None, (*self._folders, self._copy)):
            if left_out := it.settling.left_out():
                self._note(
                    f"the snapshot leaves out the last changes to {plural(len(left_out), 'file')} in {it.label} "
                    f"({restore.some_of(left_out)}), which may not have been whole when the attempt ended"
                )
            is_named = it.place.name not in (CHECKPOINT_FOLDER, CHANGES_FOLDER)
            if (
                ending == "finished"
                and is_named
                and not (it.entries or it.unreadable or self._is_one_of_several)
            ):
                self._note(
                    f"it left nothing in {it.label}; give --keep the folder that the command writes to"
                )
            if it.unreadable:
                problem = f"the job's account cannot read {restore.some_of(it.unreadable)} in {it.label}"
                if ending == "finished" and not it.place.own:
                    return problem
                self._note(f"{problem}, so the snapshot leaves that out")
        return None

    async def _save_with_changes(self, recording: Recording, ending: Ending) -> None:
        """If the changes to the copy cannot be saved, the kept folders are saved without them meanwhile."""
        try:
            sent = await self._resuming.sent_entries() if self._with_changes else None
            await self._save(recording, ending, asyncio.Event(), sent)
        except (SubletError, OSError):
            if self._with_changes:
                with suppress(Changed, SubletError, OSError):
                    await self._save(
                        recording, "stopped" if ending == "finished" else ending, asyncio.Event()
                    )
            raise

    async def _save(
        self,
        recording: Recording,
        ending: Ending | None,
        looked: asyncio.Event,
        sent: dict[str, Entry] | None = None,
    ) -> bool:
        """Save what is whole, with how the copy differs from `sent`. Returns whether there was anything to record."""
        with ExitStack() as stack:
            async with self._looking:
                upload: Upload = await self._as_guest(partial(self._choose, ending, sent, stack))
                settled = all(it.settling.is_settled_after(choice) for it, choice in upload.choices.items())
            looked.set()
            has_changes = any(it.take or it.drop for it in upload.choices.values())
            # Recording a job's results has the store check that it still holds all of them.
            has_results = ending == "finished" and recording.recorded.manifest
            if not (has_changes or has_results or self._is_one_of_several):
                return False
            await self._record(recording, upload, stack, settled, ending)
        return True

    async def _record(
        self, recording: Recording, upload: Upload, stack: ExitStack, settled: bool, ending: Ending | None
    ) -> None:
        if (limit := self._setup.settings.max_size) is not None and upload.size_bytes > limit:
            raise SubletError(manifests.over_the_limit(limit))
        if self._copies_first and not ending:
            copies = stack.enter_context(tempfile.TemporaryFile(dir=self._setup.scratch)).fileno()  # noqa: SIM115
            if restore.has_room(copies, upload.size_bytes, self._setup.min_free_disk):
                await self._as_guest(partial(upload.copy_to, copies))
        try:
            await recording.save(upload, settled, ending)
        except Changed:
            self._copies_first = True
            raise
        async with self._looking:
            for folder, choice in upload.choices.items():
                folder.settling.note_saved(choice)
        self._report(recording.recorded)

    def _look(self, ending: Ending | None) -> None:
        began, clock = time.thread_time(), self._guest.clock()
        try:
            for folder in self._folders:
                folder.look(clock, strictly=ending == "finished")
        finally:
            self._look_seconds = time.thread_time() - began

    def _choose(self, ending: Ending | None, sent: dict[str, Entry] | None, stack: ExitStack) -> Upload:
        self._look(ending)
        began = time.thread_time()
        choices = {it: it.choose(ending) for it in self._folders}
        if self._copy and sent is not None:
            kept = sent_copy.kept_paths(self._order.launch).values()
            choices[self._copy] = sent_copy.changes_in(self._copy, sent, kept)
        self._look_seconds += time.thread_time() - began
        return Upload(choices, stack)

    def _complaint(self) -> str | None:
        for it in self._folders:
            if complaint := it.settling.complaint():
                return f"{complaint[0][-100:]!r} in {it.label} {complaint[1]}"
        return None

    async def _as_guest(self, work: Callable[[], Any]) -> Any:
        """Run blocking work under the guest's account. It is waited for even if cancelled, since it uses open files."""
        running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            with suppress(Exception):
                await asyncio.shield(running)
            raise

    def _note(self, text: str) -> None:
        self._report(protocol.Note(text))

    def _show(self, problem: str | None) -> None:
        if problem != self._problem:
            self._problem = problem
            self._report(protocol.Problem(problem))

    def _on_progress(self) -> None:
        if time.monotonic() - self._busy_at >= _REST_SECONDS:
            self._busy_at = time.monotonic()
            self._report(protocol.Busy(moving=True))

    def _on_outage(self, error: Unreachable, seconds: float) -> None:
        self._report(protocol.Busy(moving=False))
        if seconds > _OUTAGE_SECONDS and not self._problem:
            self._show(f"it is waiting for the store: {_text_of(error)}")
