"""The node's folder: becoming its only executor, and putting back what is deleted from it."""

import asyncio
import logging
import stat
from collections.abc import Callable
from pathlib import Path

from sublet.config.schema import Config
from sublet.contracts.leases import Drain, SetDrains
from sublet.errors import SubletError
from sublet.host import paths
from sublet.host.event_loop import first_of, in_thread
from sublet.host.folder_lock import FolderLock
from sublet.host.state_file import Damaged, Refuse, StateFile
from sublet_executor.guests import leftovers
from sublet_executor.guests.guest_cgroups import NodeCgroups

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0


class NodeFolder:
    def __init__(self, config: Config) -> None:
        """Become this node's only executor, and clear what the last one left."""
        self._path = Path(config.node.directory)
        self._lock = FolderLock(self._path / paths.EXECUTOR_LOCK)
        try:
            self._set_up()
        except OSError as error:
            raise SubletError(
                f"cannot use {self._path}: {error.strerror}; make room there, "
                "or set node.directory to a folder of this user's"
            ) from None
        self._note = leftovers.note_file(str(self._path))
        leftovers.clear(str(self._path), self._note.read())
        self.cgroups = NodeCgroups(config)
        self.cgroups.remove_empty()
        log.info(
            "containing guests", extra={"containment": "cgroup" if self.cgroups.unified else "subreaper"}
        )

    async def keep_whole(self) -> None:
        note = leftovers.CgroupNote(str(self.cgroups.unified) if self.cgroups.unified else None)
        await first_of(self._note.keep(lambda: note), self._restore_what_is_deleted())

    async def _restore_what_is_deleted(self) -> None:
        problem = None
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            try:
                await in_thread(self._set_up)
            except OSError as error:
                if problem != str(error):
                    problem = str(error)
                    log.error("cannot restore the node's folder", extra={"error": problem})

    def _set_up(self) -> None:
        try:
            self._lock.hold()
        except BlockingIOError:
            raise SubletError(
                f"another executor is running in {self._path}; stop it, or set node.directory"
            ) from None
        claims = self._path / paths.CLAIMS_DIR
        if claims.is_symlink() or claims.is_file():
            claims.replace(f"{claims}.damaged")
        for folder, mode in ((self._path, 0o755), (claims, 0o1777)):
            if not folder.is_dir():
                folder.mkdir()
            if stat.S_IMODE(folder.stat().st_mode) != mode:
                folder.chmod(mode)


class SavedDrains:
    """The node's copy of its drains, so that they hold across a restart while the scheduler is away."""

    def __init__(self, node_dir: str) -> None:
        self.changed = asyncio.Event()
        self._file = StateFile(
            Path(node_dir, "drains.json"),
            SetDrains,
            Refuse("nothing is lent until the scheduler answers; with no fleet, stop the node and delete it"),
        )

    def load(self) -> tuple[Drain, ...]:
        try:
            saved = self._file.read()
        except Damaged as error:
            log.error(str(error))
            return (Drain(None, str(error)),)
        return saved.drains if saved else ()

    async def keep(self, current: Callable[[], tuple[Drain, ...]]) -> None:
        await self._file.keep(lambda: SetDrains(0, current()), self.changed)
