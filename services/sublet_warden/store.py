"""What a warden remembers, in one file: the limits that it was given, and the values that they replaced."""

import fcntl
import logging
import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sublet import paths, procs
from sublet.contracts.base import DECODE_ERRORS, FORMAT_VERSION, Now, Versioned, encode
from sublet.errors import SubletError
from sublet_warden import limits
from sublet_warden.limits import Order, Resource

log = logging.getLogger(__name__)


class Earlier(Struct, frozen=True, kw_only=True):
    """What was set on a slice before the warden changed it."""

    uid: int
    resource: Resource
    value: int | None
    # Null where systemd owns the slice, since its settings outlast the cgroup.
    inode: int | None = None
    had_drop_in: bool = False


class Saved(Versioned, frozen=True, kw_only=True):
    root: str
    boot_id: str
    # When it was written.
    clock: float = 0
    wall: float = 0
    # The sequence number and the broker's time of the entry that `orders` came from.
    revision: tuple[int, float] | None = None
    orders: tuple[Order, ...] = ()
    earlier: tuple[Earlier, ...] = ()


def now() -> Now:
    """This clock runs on while the host is suspended."""
    return Now(time.clock_gettime(time.CLOCK_BOOTTIME), time.time())


def usual_folder(node_dir: str) -> str:
    """Root's is its own, since a broker on the same host owns the fleet's usual one."""
    if node_dir == paths.FLEET_NODE_DIR and os.geteuid() == 0:
        return f"{paths.FLEET_KEPT_DIR}-warden"
    return paths.kept_dir(node_dir)


class Store:
    def __init__(self, folder: str, root: str) -> None:
        self.path = Path(folder, "warden.json")
        try:
            os.makedirs(folder, exist_ok=True)
            # Left open: the lock lasts as long as the process.
            lock = os.open(Path(folder, "warden.lock"), os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SubletError(
                f"another warden is running in {folder}; stop it. With warden.enabled, sublet node runs one"
            ) from None
        except OSError as error:
            raise SubletError(
                f"cannot use {folder}: {error.strerror}; set warden.directory to a folder of this user's"
            ) from None
        boot_id = procs.boot_id()
        self.saved = self._on_disk = self._load() or Saved(root=root, boot_id=boot_id)
        if self.saved.boot_id != boot_id:  # the boot has put back every earlier value
            orders = limits.after_reboot(self.saved.orders, Now(self.saved.clock, self.saved.wall), now())
            self.saved = Saved(root=root, boot_id=boot_id, orders=orders)
        elif self.saved.root != root:
            if self.saved.earlier:
                log.warning("limits under the former root stay as they are", extra={"root": self.saved.root})
            self.saved = replace(self.saved, root=root, earlier=())

    def flush(self) -> None:
        """Write `saved`, if it has changed. Raises `OSError`."""
        if self.saved != self._on_disk:
            moment = now()
            paths.write_atomically(
                self.path, encode(replace(self.saved, clock=moment.clock, wall=moment.wall))
            )
            self._on_disk = self.saved

    def _load(self) -> Saved | None:
        try:
            data = self.path.read_bytes()
            if msgspec.json.decode(data, type=Versioned).v > FORMAT_VERSION:
                raise SubletError(f"{self.path} was written by a newer Sublet; upgrade this one")
            return msgspec.json.decode(data, type=Saved)
        except FileNotFoundError:
            return None
        except (OSError, *DECODE_ERRORS) as error:
            raise SubletError(
                f"cannot read {self.path} ({error}); delete it, and lift by hand any limit that is still set"
            ) from None
