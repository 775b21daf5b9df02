"""Watching the store of one broker of three for damage.

A server does not copy from the others what its own files have lost, and may even be elected to lead with what is
left. It does copy everything into an empty store. So a damaged store is refused, or else put aside whole.
"""

import asyncio
import re
import time
from functools import partial
from pathlib import Path

from sublet.bus.connection import Bus
from sublet.bus.streams import JOURNAL, POLICY, ROSTER, SUBMISSIONS
from sublet.errors import SubletError
from sublet.host.event_loop import in_thread
from sublet_supervisor.broker.single_store import CHECKS_TO_CONFIRM, RECHECK_SECONDS, marks_file
from sublet_supervisor.broker.store_check import Marks
from sublet_supervisor.broker.store_files import StoreFiles
from sublet_supervisor.supervisor import say
from sublet_supervisor.write_failures import WriteFailures

# A server that fails to store a message goes on without it, and says so only in its log. Its copy then differs from
# the others for good. A full disk is the exception: the server stops storing, and replays the message after a restart.
_SKIPPED_MESSAGE = re.compile(rb"failed to store a msg on stream '\w+ > (\w+)': (?!.*no space left)")


class ReplicaStore:
    """A replica's `Marks` hold only the size of each file, and the names of the damaged ones."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.path = path
        self._data = path / "jetstream"
        self._files = StoreFiles(path)
        self._marks_file = marks_file(path, folder)
        self._marks = self._marks_file.read() or Marks()

    async def check(self, accept_loss: bool) -> None:
        """Call this while the server is stopped."""
        found = await in_thread(self._sizes)
        shorter = {name for name, size in self._marks.sizes.items() if found.get(name, -1) < size}
        if not (found and (damaged := shorter | self._marks.damaged)):
            return
        cause = f"{self._data / min(damaged)} is damaged"
        if not accept_loss:
            await self._marks_file.save(self._marks)
            raise SubletError(
                f"{cause}; while the other two brokers are sound, run this again with --accept-loss, "
                "and it copies everything from them"
            )
        aside = self._data.rename(self.path / f"jetstream.damaged-{int(time.time())}")
        self._marks = Marks()
        say(f"{cause}; copying everything from the other brokers, after which you can remove {aside}")

    async def before_start(self) -> None:
        # Clear the saved sizes. After a crash they would be out of date, and a sound store would seem damaged.
        await self._marks_file.save(Marks())
        self._marks = Marks()
        await in_thread(self._files.begin_watch)

    async def find_damage(self, _: Bus) -> Path | None:
        for _attempt in range(CHECKS_TO_CONFIRM):
            if not (damaged := await in_thread(partial(self._files.broken, (JOURNAL, SUBMISSIONS)))):
                return None
            await asyncio.sleep(RECHECK_SECONDS)
        self._mark_damaged(damaged)
        return self._files.root / min(damaged)

    def note_skipped_message(self, log: bytes) -> bool:
        """If this piece of the server's log says that it skipped a message, mark the store as damaged."""
        streams = {it.decode() for it in _SKIPPED_MESSAGE.findall(log)} & {
            JOURNAL,
            SUBMISSIONS,
            POLICY,
            ROSTER,
        }
        if streams:
            self._mark_damaged(streams)
        return bool(streams)

    async def before_stop(self, bus: Bus) -> None:
        await self.find_damage(bus)

    async def after_stop(self) -> None:
        self._marks = Marks(sizes=await in_thread(self._sizes), damaged=self._marks.damaged)
        with WriteFailures().reported():
            await self._marks_file.save(self._marks)

    def _mark_damaged(self, names: set[str]) -> None:
        paths = (self._files.root / name for name in names)
        self._marks = Marks(damaged=frozenset(str(path.relative_to(self._data)) for path in paths))

    def _sizes(self) -> dict[str, int]:
        files = (path for path in self._data.rglob("*") if path.is_file())
        return {str(path.relative_to(self._data)): path.stat().st_size for path in files}
