"""Which names in a guest's checkpoint folder are committed: those that came by a rename, and are unchanged since."""

import asyncio
import os
import time
from collections.abc import Callable

from inotify_simple import INotify, flags, parse_events

_WATCHED = flags.MOVED_TO | flags.MOVED_FROM | flags.CREATE | flags.DELETE | flags.ONLYDIR
# The kernel merges repeats of an event that is still unread, so a guest that writes fast costs little.
_PAUSE_SECONDS = 0.02
# Events take 32 bytes or more. An owner's signal waits for no more of them than this.
_READ_BYTES = 4096
# Enough to empty the kernel's queue.
_MOST_READS = 1024
# The kernel cannot merge writes to several files in turn. After this many at once, only files' times show changes.
_MOST_WRITES = 200
_MOST_NAMES = 10_000


class Commits:
    def __init__(self, on_commit: Callable[[], None], on_flood: Callable[[], None]) -> None:
        # Committed names, each with a Unix time at which it was whole.
        self.names: dict[str, float] = {}
        # Written in place, and not renamed or removed since.
        self.loose: set[str] = set()
        # Whatever has been written in place since this was last cleared.
        self.touched: set[str] = set()
        # Committed and then written in place, which the guest has yet to be told of.
        self.spoiled: set[str] = set()
        self.unsaved = False
        self.writes = 0
        self._on_commit = on_commit
        self._on_flood = on_flood

    def note(self, mask: int, name: str) -> None:
        if mask & flags.MODIFY:
            self.writes += 1
            if self.writes == _MOST_WRITES:
                self._on_flood()
        if self.names.pop(name, None) and mask & flags.MODIFY:
            self.spoiled.add(name)
        elif not mask & flags.MODIFY:
            self.spoiled.discard(name)
        self.loose.discard(name)
        if mask & flags.MOVED_TO and len(self.names) < _MOST_NAMES:
            self.names[name] = time.time()
            self.unsaved = True
            self._on_commit()
        elif mask & (flags.CREATE | flags.MODIFY):
            for names in (self.loose, self.touched):
                if len(names) < _MOST_NAMES:
                    names.add(name)


class CommitWatcher:
    """The node's one inotify instance, shared by all leases because closing one takes many milliseconds."""

    def __init__(self) -> None:
        self._inotify = INotify(nonblocking=True)
        self._loop = asyncio.get_running_loop()
        self.watched: dict[int, Commits] = {}
        self._listen()

    def add(self, folder: int, writes: bool = True) -> int:
        """Watch a folder, or change its watch. This may block. The watch ends when the folder is removed."""
        mask = _WATCHED | flags.MODIFY if writes else _WATCHED
        return int(self._inotify.add_watch(f"/proc/self/fd/{folder}", mask))

    def catch_up(self) -> None:
        for _ in range(_MOST_READS):
            if not self._read():
                break

    def _read(self) -> bool:
        """Read one batch of events, and return whether there may be more."""
        try:
            data = os.read(self._inotify.fileno(), _READ_BYTES)
        except BlockingIOError:
            return False
        for event in parse_events(data):
            if event.name and (commits := self.watched.get(event.wd)):
                commits.note(event.mask, event.name)
        return len(data) > _READ_BYTES / 2

    def _listen(self) -> None:
        for commits in self.watched.values():
            commits.writes = 0
        self._loop.add_reader(self._inotify.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        if not self._read():
            self._loop.remove_reader(self._inotify.fileno())
            self._loop.call_later(_PAUSE_SECONDS, self._listen)
