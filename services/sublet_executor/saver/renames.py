"""Which names at the top of each kept folder came by a rename. Every call blocks."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable

from inotify_simple import flags, parse_events

from sublet.host import processes
from sublet_executor.core.settling import Rename

# Single writes are left out, since they can come faster than they are read.
_WATCHED = flags.MOVED_TO | flags.MOVED_FROM | flags.CREATE | flags.DELETE | flags.CLOSE_WRITE | flags.ONLYDIR
_READ_BYTES = 2**20
_MOST_NAMES = 10_000


def watch(inotify: int, folder: int) -> int:
    """Watch an open folder, and return the watch's number. One that is watched already keeps its number."""
    number: int = processes.libc().inotify_add_watch(inotify, b"/proc/self/fd/%d" % folder, int(_WATCHED))
    if number < 0:
        raise OSError(0, "the node is out of inotify watches (sysctl fs.inotify.max_user_watches)")
    return number


class Renames:
    def __init__(self, inotify: int) -> None:
        self.inotify = inotify
        # By watch, and then by name.
        self.by_watch: defaultdict[int, dict[str, Rename]] = defaultdict(dict)

    def add(self, watch: int, names: Iterable[str]) -> None:
        self.by_watch[watch].update(dict.fromkeys(names, Rename(time.time_ns())))

    def catch_up(self) -> None:
        try:
            data = os.read(self.inotify, _READ_BYTES)
        except BlockingIOError:
            return
        for event in parse_events(data):
            names = self.by_watch[event.wd]
            if event.mask & flags.Q_OVERFLOW:  # what was renamed is then saved once it has rested
                self.by_watch.clear()
            elif event.mask & flags.MOVED_TO and (len(names) < _MOST_NAMES or event.name in names):
                self.add(event.wd, [event.name])
            elif event.mask & flags.CLOSE_WRITE and event.name in names:
                names[event.name] = names[event.name]._replace(closed_since=True)
            else:
                names.pop(event.name, None)
