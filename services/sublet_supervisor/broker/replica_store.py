"""Watching the store of one broker of three for damage.

A server does not copy from the others what its own files have lost, and may even be elected to lead with what is
left. It does copy everything into an empty store. So a damaged store is refused, or else put aside whole.
"""

import asyncio
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from sublet.bus import server_info
from sublet.bus.connection import Bus, Refused
from sublet.bus.reconnect import connected
from sublet.bus.streams import JOURNAL, POLICY, ROSTER, SUBMISSIONS, Streams
from sublet.contracts.credentials import Credentials
from sublet.errors import SubletError, Unreachable
from sublet.host.event_loop import in_thread
from sublet_supervisor.broker.raft_files import RaftFiles
from sublet_supervisor.broker.single_store import CHECKS_TO_CONFIRM, RECHECK_SECONDS, marks_file
from sublet_supervisor.broker.store_check import Marks
from sublet_supervisor.broker.store_files import StoreFiles
from sublet_supervisor.supervisor import say
from sublet_supervisor.write_failures import WriteFailures

# A server that fails to store a message goes on without it, and says so only in its log. Its copy then differs from
# the others for good. A full disk is the exception: the server stops storing, and replays the message after a restart.
_SKIPPED_MESSAGE = re.compile(rb"failed to store a msg on stream '\w+ > (\w+)': (?!.*no space left)")
_FILE_ERROR = rb".*(?:too many open files|input/output error)"
# When it cannot read its record of a stream's votes, it deletes the record, and then votes as if it had stored nothing.
_FORGOT = re.compile(
    rb"RAFT \[\w+ - (_meta_|S-R3F-\w+)\] (?:Error reading snapshot|Got an error loading)" + _FILE_ERROR
)
# After any other such error, a part of the server stays down.
_FAILED = re.compile(rb"(?:RAFT|Filestore|JetStream|snapshot) " + _FILE_ERROR)
_MUST_BE_WHOLE = (JOURNAL, SUBMISSIONS, POLICY, ROSTER)
# How long a broker waits for the other two to elect leaders without it.
_ELECTION_SECONDS = 25
_ASK_AGAIN_SECONDS = 0.3


class ReplicaStore:
    """A replica's `Marks` hold only the size of each file, and the names of the damaged ones."""

    def __init__(self, path: Path, folder: Path, hub: Credentials) -> None:
        self.path = path
        self._hub = hub
        self._data = path / "jetstream"
        self._files = StoreFiles(path)
        self._raft = RaftFiles(self._data)
        self._marks_file = marks_file(path, folder)
        self._marks = self._marks_file.read() or Marks()

    async def check(self, accept_loss: bool) -> None:
        """Call this while the server is stopped."""
        found = await in_thread(self._sizes)
        shorter = {name for name, size in self._marks.sizes.items() if found.get(name, -1) < size}
        if not (found and (damaged := shorter | self._marks.damaged)):
            await self._let_the_others_elect()
            return
        cause = f"{self._data / min(damaged)} is damaged"
        if not accept_loss:
            await self._marks_file.save(self._marks)
            raise SubletError(
                f"{cause}; while the other two brokers are sound, run this again with --accept-loss, "
                "and it copies everything from them"
            )
        if not await self._let_the_others_elect():
            raise SubletError(
                f"{cause}, and the other two brokers do not both have everything; start them, and run this again"
            )
        aside = self._data.rename(self.path / f"jetstream.damaged-{int(time.time())}")
        self._marks = Marks()
        say(f"{cause}; copying everything from the other brokers, after which you can remove {aside}")

    async def before_start(self) -> None:
        # Clear the saved sizes. After a crash they would be out of date, and a sound store would seem damaged.
        await self._marks_file.save(Marks())
        self._marks = Marks()
        await in_thread(self._raft.mend)
        await in_thread(self._files.begin_watch)

    async def keep_links(self) -> None:
        with suppress(OSError):  # the disk is full, or a file has just been replaced
            await in_thread(self._raft.link)

    async def find_damage(self, _: Bus) -> Path | None:
        for _attempt in range(CHECKS_TO_CONFIRM):
            if not (damaged := await in_thread(partial(self._files.broken, (JOURNAL, SUBMISSIONS)))):
                return None
            await asyncio.sleep(RECHECK_SECONDS)
        self._mark_damaged(self._files.root / name for name in damaged)
        return self._files.root / min(damaged)

    def has_failed(self, log: bytes) -> bool:
        """Whether this piece of the server's log shows that it must not go on. Marks the store if it is now damaged."""
        skipped = {it.decode() for it in _SKIPPED_MESSAGE.findall(log)}.intersection(_MUST_BE_WHOLE)
        damaged = [self._files.root / name for name in skipped]
        damaged += [self._raft.groups / name.decode() for name in _FORGOT.findall(log)]
        if damaged:
            self._mark_damaged(damaged)
        return bool(damaged or _FAILED.search(log))

    async def before_stop(self, bus: Bus) -> None:
        await self.find_damage(bus)

    async def after_stop(self) -> None:
        self._marks = Marks(sizes=await in_thread(self._sizes), damaged=self._marks.damaged)
        with WriteFailures().reported():
            await self._marks_file.save(self._marks)

    async def _let_the_others_elect(self) -> bool:
        """If both other brokers are up, wait until they agree on everything. Returns whether they do.

        A broker that has lost files would vote for one that is behind, and acknowledged jobs would then be dropped.
        """
        deadline = time.monotonic() + _ELECTION_SECONDS
        with suppress(Unreachable, Refused):
            async with connected(self._hub, "broker's first check") as bus:
                while len(await server_info.survey(bus)) > 1 and time.monotonic() < deadline:
                    with suppress(Unreachable, Refused):
                        if await Streams(bus).are_replicated(_MUST_BE_WHOLE):
                            return True
                    await asyncio.sleep(_ASK_AGAIN_SECONDS)
        return False

    def _mark_damaged(self, paths: Iterable[Path]) -> None:
        self._marks = Marks(damaged=frozenset(str(path.relative_to(self._data)) for path in paths))

    def _sizes(self) -> dict[str, int]:
        files = (
            path for path in self._data.rglob("*") if path.is_file() and self._raft.links not in path.parents
        )
        return {str(path.relative_to(self._data)): path.stat().st_size for path in files}
