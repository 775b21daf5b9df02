"""Watching the store of a single broker for damage. docs/recovery.md says what a user sees."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from sublet.bus.connection import Bus, Refused
from sublet.bus.streams import JOURNAL, Extent, Streams
from sublet.contracts import subjects
from sublet.errors import SubletError
from sublet.host.event_loop import in_thread
from sublet.host.state_file import SetAside, StateFile
from sublet_supervisor.broker.store_check import Marks, StoreCheck, journal_head
from sublet_supervisor.broker.store_files import StoreFiles
from sublet_supervisor.supervisor import say
from sublet_supervisor.write_failures import WriteFailures

CHECKS_TO_CONFIRM = 3
RECHECK_SECONDS = 0.1


def marks_file(store: Path, folder: Path) -> StateFile[Marks]:
    """The file of `Marks`. Where Sublet may write beside the store it goes there, so it outlasts the store."""
    return StateFile(
        (folder if store.parent == folder else store) / "stored.json",
        Marks,
        SetAside("damage to the broker's store since it last ran may go unnoticed"),
    )


class SingleStore:
    def __init__(self, path: Path, folder: Path) -> None:
        self.path = path
        self._files = StoreFiles(path)
        self._marks_file = marks_file(path, folder)
        self._marks = self._marks_file.read() or Marks()
        self._write_failures = WriteFailures()

    async def prepare_check(self) -> StoreCheck | None:
        """Call this while the server is stopped. None if there is nothing to check."""
        if self._marks.streams or self._files.streams():
            return await in_thread(lambda: StoreCheck(self._files, self._marks))
        return None

    async def settle(self, check: StoreCheck, bus: Bus, accept_loss: bool) -> None:
        """Mend the store, or else refuse it and say what it has lost."""
        try:
            await check.examine(bus)
            marks = await check.mend(bus) if accept_loss or not check.losses else None
        except SubletError as error:
            raise SubletError(f"cannot check the broker's store in {self.path}: {error}") from None
        if marks is None:
            advice = f"put back a whole copy of {self.path}, or go on: run this again with --accept-loss"
            raise SubletError("\n".join([*check.losses, advice]))
        self._marks = marks
        if check.losses:
            losses = "; ".join(loss.strip() for loss in check.losses)
            say(f"{losses}; but a scheduler that is still running puts back every job that it knew")
        for note in check.notes:
            say(note)

    async def before_start(self) -> None:
        """Call this just before the server starts to accept clients."""
        await in_thread(self._files.begin_watch)
        await self._save_marks()

    async def find_damage(self, bus: Bus) -> Path | None:
        """Bring the marks up to date, and return a damaged file of the running server, if it has one."""
        damaged = await self._advance(bus)
        await self._save_marks()
        return self._files.root / min(damaged) if damaged else None

    async def before_stop(self, bus: Bus) -> None:
        """Call this just before the server stops, and keep the connection open until it has."""

        def count(_: object) -> None:
            self._marks = replace(self._marks, late_submissions=self._marks.late_submissions + 1)

        await bus.subscribe(f"{subjects.SUBMIT}.*", count)
        damaged = await self._advance(bus)
        self._marks = replace(self._marks, sizes=self._files.sizes(), damaged=frozenset(damaged))

    async def after_stop(self) -> None:
        await self._save_marks()

    async def _save_marks(self) -> None:
        with self._write_failures.reported():
            await self._marks_file.save(self._marks)

    async def _advance(self, bus: Bus) -> set[str]:
        streams = Streams(bus)
        for _ in range(CHECKS_TO_CONFIRM):
            found = await streams.extents()
            marked = self._marks.streams.items()
            behind = {name: it for name, it in marked if found.get(name, Extent()).last < it.last}
            damaged = behind.keys() | await in_thread(partial(self._files.damaged, found))
            if not damaged:
                break
            await asyncio.sleep(RECHECK_SECONDS)
        head = self._marks.journal
        if JOURNAL not in behind and found.get(JOURNAL, Extent()).messages:
            # If the last message cannot be read, it may have held a change.
            head = head and replace(head, changes=head.changes + 1)
            with suppress(Refused):
                head = await journal_head(streams) or head
        self._marks = replace(self._marks, streams=found | behind, journal=head)
        return damaged
