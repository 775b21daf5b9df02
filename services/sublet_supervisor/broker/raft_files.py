"""Keeping the files in which one broker of three remembers which streams there are.

When its disk fills, nats-server 2.10 deletes those files. If two brokers have forgotten the streams, they outvote the
third, and all three then delete their copies of the journal. So each file has a second name here, which needs no room.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from sublet.bus.server_config import SYSTEM_ACCOUNT

# Without this file, the server starts as a new one.
_PEERS_FILE = "peers.idx"
_DISK_BLOCK_BYTES = 4096


def _files_in(folder: Path) -> set[Path]:
    return {Path(above, name).relative_to(folder) for above, _, names in os.walk(folder) for name in names}


class RaftFiles:
    def __init__(self, data: Path) -> None:
        # It holds a folder for each group of voters: one for each stream, and `_meta_` for the list of streams.
        self.groups = data / SYSTEM_ACCOUNT / "_js_"
        self._meta = self.groups / "_meta_"
        self.links = data / SYSTEM_ACCOUNT / "meta-links"
        self._gone: set[Path] = set()

    def link(self) -> None:
        """Bring the second names up to date, unless the server has deleted the files. Raises `OSError`."""
        names = _files_in(self._meta)
        if not (self._meta / _PEERS_FILE).exists():
            return
        for name in names:
            file, link = self._meta / name, self.links / name
            if not (link.exists() and link.samefile(file)):
                link.parent.mkdir(0o700, parents=True, exist_ok=True)
                (draft := self.links / "draft").unlink(missing_ok=True)
                draft.hardlink_to(file)
                draft.replace(link)
        # A file must be gone twice running, since the first time may be the start of the server's deleting them all.
        gone_before, self._gone = self._gone, _files_in(self.links) - names
        for name in gone_before & self._gone:
            (self.links / name).unlink()

    def mend(self) -> None:
        """Undo what a full disk did. Call this while the server is stopped."""
        if (self.links / _PEERS_FILE).exists() and not (self._meta / _PEERS_FILE).exists():
            with suppress(FileNotFoundError):
                shutil.rmtree(self._meta)
            self.groups.mkdir(0o700, exist_ok=True)
            self.links.rename(self._meta)
        self._gone = set()
        # The server would delete a whole snapshot for a newer one that ends where the disk filled.
        for folder in self.groups.glob("*/snapshots"):
            snapshots = set(folder.iterdir())
            cut_short = {it for it in snapshots if it.stat().st_size % _DISK_BLOCK_BYTES == 0}
            for path in cut_short if snapshots - cut_short else ():
                path.unlink()
