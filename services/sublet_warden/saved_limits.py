"""warden.json, which holds the limits that a warden was given and the values that they replaced."""

import logging
import os
import threading
import time
from concurrent.futures import Future
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from sublet.contracts.base import Now, Versioned
from sublet.errors import SubletError
from sublet.host import paths, processes
from sublet.host.folder_lock import FolderLock
from sublet.host.state_file import Refuse, StateFile
from sublet_warden import wanted_limits
from sublet_warden.wanted_limits import Resource, TimedLimit

log = logging.getLogger(__name__)

_IF_DAMAGED = Refuse("delete it, and lift by hand any limit that is still set")
_WRITE_SECONDS = 2.0


class OriginalValue(Struct, frozen=True, kw_only=True):
    """The value that a slice had before the warden changed it."""

    uid: int
    resource: Resource
    value: int | None
    # The cgroup's inode. Null where systemd owns the slice, since systemd's settings outlast the cgroup.
    inode: int | None = None
    had_drop_in: bool = False


class Saved(Versioned, frozen=True, kw_only=True):
    root: str
    boot_id: str
    # When the file was written.
    clock: float = 0
    wall: float = 0
    # The sequence number and the broker's time of the entry that `orders` came from.
    revision: tuple[int, float] | None = None
    orders: tuple[TimedLimit, ...] = ()
    # The original values, to be restored when the limits end.
    earlier: tuple[OriginalValue, ...] = ()


def now() -> Now:
    """The time, on a clock that keeps running while the host is suspended."""
    return Now(time.clock_gettime(time.CLOCK_BOOTTIME), time.time())


def usual_folder(node_dir: str) -> str:
    """The default folder. Root gets a separate one, since a broker on the same host owns the fleet's."""
    if node_dir == paths.FLEET_NODE_DIR and os.geteuid() == 0:
        return f"{paths.FLEET_PERSISTENT_DIR}-warden"
    return paths.persistent_dir(node_dir)


class SavedLimits:
    def __init__(self, folder: str, root: str) -> None:
        self.path = Path(folder, "warden.json")
        self._file = StateFile(self.path, Saved, _IF_DAMAGED)
        self._lock = FolderLock(Path(folder, "warden.lock"))
        self._writer: threading.Thread | None = None
        try:
            self._lock.hold()
        except BlockingIOError:
            raise SubletError(
                f"another warden is running in {folder}; stop it. With warden.enabled, sublet node runs one"
            ) from None
        except OSError as error:
            raise SubletError(
                f"cannot use {folder}: {error.strerror}; set warden.directory to a folder of this user's"
            ) from None
        boot_id = processes.boot_id()
        self.saved = self._stamped = self._file.read() or Saved(root=root, boot_id=boot_id)
        if self.saved.boot_id != boot_id:  # the reboot has restored every original value
            written_at = Now(self.saved.clock, self.saved.wall)
            orders = wanted_limits.after_reboot(self.saved.orders, written_at, now())
            self.saved = Saved(root=root, boot_id=boot_id, orders=orders)
        elif self.saved.root != root:
            if self.saved.earlier:
                log.warning("limits under the former root stay as they are", extra={"root": self.saved.root})
            self.saved = replace(self.saved, root=root, earlier=())

    def flush(self) -> None:
        """Make the file equal to `saved`, even if it was deleted or damaged. Raises `SubletError`.

        It gives up on a disk that does not answer, since lifting a limit must never wait for a disk.
        """
        written: Future[None] = Future()
        if not (self._writer and self._writer.is_alive()):
            if replace(self.saved, clock=self._stamped.clock, wall=self._stamped.wall) != self._stamped:
                moment = now()
                self._stamped = replace(self.saved, clock=moment.clock, wall=moment.wall)
            self._writer = threading.Thread(target=self._write, args=(self._stamped, written), daemon=True)
            self._writer.start()
            self._writer.join(_WRITE_SECONDS)
        if not written.done():
            raise SubletError(f"cannot write {self.path}: its disk does not answer")
        self._writer = None
        written.result()

    def _write(self, saved: Saved, written: Future[None]) -> None:
        try:
            self._lock.hold()
            self._file.write(saved)
        except OSError as error:
            written.set_exception(SubletError(f"cannot lock {self.path.parent}: {error.strerror}"))
        except SubletError as error:
            written.set_exception(error)
        else:
            written.set_result(None)
