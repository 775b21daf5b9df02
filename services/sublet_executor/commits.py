"""Which names in a guest's checkpoint folder are committed: those that came by a rename, and are unchanged since."""

import asyncio
from collections.abc import Callable

from inotify_simple import INotify, flags

_WATCHED = flags.MOVED_TO | flags.MOVED_FROM | flags.CREATE | flags.MODIFY | flags.DELETE | flags.ONLYDIR
# The kernel merges repeats of an event that is still unread, so a guest that writes fast costs little.
_PAUSE_SECONDS = 0.02
_MOST_NAMES = 10_000


class Commits:
    def __init__(self, names: set[str], on_commit: Callable[[], None]) -> None:
        self.names = names
        # Written in place, and not renamed or removed since.
        self.loose: set[str] = set()
        # Whatever has been written in place since this was last cleared.
        self.touched: set[str] = set()
        self.unsaved = False
        self._on_commit = on_commit

    def note(self, mask: int, name: str) -> None:
        self.names.discard(name)
        self.loose.discard(name)
        if mask & flags.MOVED_TO and len(self.names) < _MOST_NAMES:
            self.names.add(name)
            self.unsaved = True
            self._on_commit()
        elif mask & (flags.CREATE | flags.MODIFY):
            for names in (self.loose, self.touched):
                names.update([name] if len(names) < _MOST_NAMES else [])


class Watcher:
    """One for the node: closing an inotify instance takes the kernel many milliseconds."""

    def __init__(self) -> None:
        self._inotify = INotify(nonblocking=True)
        self._loop = asyncio.get_running_loop()
        self.watched: dict[int, Commits] = {}
        self._listen()

    def add(self, folder: int) -> int:
        """This may block. The watch ends when the folder is removed."""
        return int(self._inotify.add_watch(f"/proc/self/fd/{folder}", _WATCHED))

    def catch_up(self) -> None:
        for event in self._inotify.read(timeout=0):
            if event.name and (commits := self.watched.get(event.wd)):
                commits.note(event.mask, event.name)

    def _listen(self) -> None:
        self._loop.add_reader(self._inotify.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        self._loop.remove_reader(self._inotify.fileno())
        self._loop.call_later(_PAUSE_SECONDS, self._listen)
        self.catch_up()
