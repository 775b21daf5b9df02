"""A saver's real parts around a store in memory and a clock that the test turns."""

import asyncio
import os
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

from inotify_simple import INotify
from msgspec.structs import replace

from sublet.contracts.snapshots import Resume
from sublet.files import manifests
from sublet_executor.saver.guest_activity import GuestActivity
from sublet_executor.saver.kept_folder import KeptFolder
from sublet_executor.saver.protocol import Place
from sublet_executor.saver.renames import Renames
from sublet_executor.saver.restore import Restore
from sublet_executor.saver.upload import Changed, Upload
from tests.support.samples import grant


async def at_once(work):
    return work()


class Kept:
    """One folder of the user's own."""

    def __init__(self, path, first_node=True):
        path.mkdir(exist_ok=True)
        self.path, self.clock, self.blobs, self.sent, self.work_at = path, 0.0, {}, 0, None
        self.store = SimpleNamespace(put=self._put, get=self._get)
        self.inotify, self.guest = INotify(nonblocking=True), GuestActivity()
        self.folder = self._open(path, first_node)
        self.folder.begin({}, {}, set())
        self.since = time.time() - 0.01

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.folder.close()
        self.inotify.close()

    def _open(self, path, first_node=True):
        place = Place("out", str(path), str(path), own=True)
        return KeptFolder(place, None, first_node, Renames(self.inotify.fileno()), self.guest)

    async def _put(self, blob, data, *_):
        self.blobs[blob] = data
        self.sent += len(data)

    async def _get(self, blob):
        return self.blobs[blob]

    @property
    def names(self):
        return sorted(path for path, it in self.folder.entries.items() if it.kind != "folder")

    def look(self, ending=None, before_start=False, meanwhile=lambda: None):
        """Look once, and save what is whole."""
        self.folder.look(self.clock, strictly=False)
        choice = self.folder.choose_before_start() if before_start else self.folder.choose(ending)
        meanwhile()
        if choice.take or choice.drop:
            with ExitStack() as stack, suppress(Changed):
                upload = Upload({self.folder: choice}, stack)
                asyncio.run(upload.send(self.store, 1, at_once, lambda: None))
                self.folder.entries, self.work_at = upload.entries()[self.folder], choice.work_at
                self.folder.settling.note_saved(choice)
        return self.names

    def wait(self, seconds):
        """Let the guest run this long, with a look now, a few on the way, and one at the end."""
        self.look()
        for _ in range(looks := min(int(seconds / 0.25) + 1, 8)):
            self.clock += seconds / looks
            self.look()
        return self.names

    def restore(self, path, wrote=(), attempt=2):
        """Restore the snapshot, through its manifest. Returns the lines for the job's log."""
        path.mkdir(exist_ok=True)
        wanted = manifests.decode(manifests.encode({"out": self.folder.entries})).get("out", {})
        launch = replace(grant().launch, attempt=attempt, resume=Resume(generations=(), wrote=tuple(wrote)))
        folder = self._open(path)
        restore = Restore(folder, wanted, launch, "lease", os.geteuid())
        try:
            asyncio.run(restore.download.fetch(self.store, lambda _: None, at_once))
            return restore.put_in_place(None)
        finally:
            restore.download.finish()
            os.close(folder.descriptor)
