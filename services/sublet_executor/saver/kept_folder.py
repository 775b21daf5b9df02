"""One kept folder: what is in it, and what of it is saved. Every method blocks, and runs as the guest."""

import os
import stat
from contextlib import suppress
from functools import partial
from heapq import nlargest

from sublet.contracts.snapshots import CHANGES_FOLDER, CHECKPOINT_FOLDER, Entry
from sublet.errors import SubletError
from sublet.files import folder_tree
from sublet_executor.core.settling import Choice, Found, Rename, Settling
from sublet_executor.saver import listing, places, renames
from sublet_executor.saver.guest_activity import GuestActivity
from sublet_executor.saver.protocol import Ending, Place

_MOST_HELD = 16
_LABELS = {CHECKPOINT_FOLDER: "SUBLET_CHECKPOINT_DIR", CHANGES_FOLDER: "its copy of the sent folder"}


class KeptFolder:
    def __init__(
        self,
        place: Place,
        view: places.View,
        first_node: bool,
        watcher: renames.Renames,
        guest: GuestActivity,
    ) -> None:
        self.place = place
        self.label = _LABELS.get(place.name, place.name)
        self.settling = Settling({}, first_node)
        # This node's part of the last snapshot. It leaves out the files of other nodes that were restored here.
        self.entries: dict[str, Entry] = {}
        self.unreadable: list[str] = []
        self.is_remote = places.is_remote(place.folder)
        self._hidden = places.hidden_in(place, view)
        self._watcher = watcher
        self._guest = guest
        self._watch = 0
        self._renames: dict[str, Rename] = {}
        # The files that were last renamed into the top, open since before the last listing.
        self._held: dict[str, int] = {}
        self.descriptor = places.open_path(place.folder)

    def scan(self) -> listing.Listing:
        try:
            return listing.scan(self.descriptor, self.place.seen_as, self._hidden, self.settling.listing)
        except SubletError as error:
            raise SubletError(f"{self.label}: {error}") from None

    def begin(self, own: dict[str, Entry], everyones: dict[str, Entry], committed: set[str]) -> None:
        """Start to watch. A file that has the size and time of its entry counts as saved."""
        self._watch = renames.watch(self._watcher.inotify, self.descriptor)
        self._watcher.add(self._watch, committed)
        self.entries, found = own, self.scan().found if everyones else {}
        for path, entry in everyones.items():
            stored = Found(entry.kind, 0, entry.size, entry.mtime_ns, 0, entry.mode, entry.target)
            it = found.get(path, stored)
            # Some filesystems keep only whole seconds.
            in_time = entry.kind == "folder" or it.mtime_ns in (
                entry.mtime_ns,
                entry.mtime_ns // 10**9 * 10**9,
            )
            self.settling.saved[path] = (
                it if (it.kind, it.size) == (entry.kind, entry.size) and in_time else stored
            )

    def look(self, clock: float, strictly: bool) -> None:
        """List the folder again. With `strictly`, it is an error that something else has taken its place."""
        self._follow_replacement(strictly)
        self._watcher.catch_up()
        earlier = set(self._watcher.by_watch[self._watch])
        held = self._hold_renamed_files()
        found, self.unreadable = self.scan()
        self._watcher.catch_up()
        self._renames = {
            name: it for name, it in self._watcher.by_watch[self._watch].items() if name in earlier
        }
        for name in self._renames.keys() & held.keys():
            if (
                (it := found.get(name))
                and it.kind == "file"
                and it.inode != held[name].inode
                and not it.target
            ):
                found[name] = held[name]
        self.settling.observe(found, clock, self._open_among)

    def open_listed(self, path: str) -> int:
        """Open a file of the last listing, even one that has since been replaced by a rename."""
        held = self._held.get(path)
        if held is not None and os.fstat(held).st_ino == self.settling.listing[path].inode:
            return os.dup(held)
        return folder_tree.open_file(self.descriptor, path)

    def choose_before_start(self) -> Choice:
        return self.settling.choose_before_start(partial(listing.is_cut_short, self.descriptor))

    def close(self) -> None:
        self._let_go()
        os.close(self.descriptor)

    def choose(self, ending: Ending | None) -> Choice:
        is_cut_short = partial(listing.is_cut_short, self.descriptor)
        return self.settling.choose(self._renames, self._open_among, is_cut_short, ending)

    def _hold_renamed_files(self) -> dict[str, Found]:
        """A large folder can take longer to list than the guest takes to commit again."""
        self._let_go()
        before, found = dict(self._watcher.by_watch[self._watch]), {}
        for name in nlargest(_MOST_HELD, before, key=before.__getitem__):
            with suppress(OSError):  # the listing shows what has become of it
                if stat.S_ISREG(os.lstat(name, dir_fd=self.descriptor).st_mode):
                    self._held[name] = folder_tree.open_file(self.descriptor, name)
                    found[name] = listing.describe_file(os.fstat(self._held[name]))
        self._watcher.catch_up()
        now = self._watcher.by_watch[self._watch]
        return {name: it for name, it in found.items() if now.get(name) is before[name]}

    def _let_go(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def _open_among(self, paths: list[str]) -> set[str]:
        return self._guest.open_for_writing(self.descriptor, paths, self.is_remote)

    def _follow_replacement(self, strictly: bool) -> None:
        """A script may remove its folder and make it again."""
        try:
            now = places.open_path(self.place.folder)
        except FileNotFoundError:
            if strictly and not self.place.own and self.settling.listing:
                raise SubletError(f"{self.label} was removed from the node") from None
            return
        except NotADirectoryError:
            if strictly:
                raise SubletError(f"{self.label} is no longer a folder") from None
            return
        with folder_tree.closing(now):
            if not os.path.sameopenfile(now, self.descriptor):
                os.dup2(now, self.descriptor, inheritable=False)  # an upload may be using that number
                self._watch = renames.watch(self._watcher.inotify, self.descriptor)
