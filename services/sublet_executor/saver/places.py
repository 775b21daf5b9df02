"""Decides where each of a job's kept folders is. Every call blocks, and runs as the guest.

A folder is the user's own if the guest can write to it, in the sandbox as well as on the host. Otherwise one of the
lease's stands in for it, and the files in the folder on the host are never read.
"""

import errno
import os
import socket
from pathlib import PurePath

from sublet.errors import SubletError
from sublet.files import folder_tree
from sublet.host import cgroups
from sublet_executor.keeper.runtimes import sandbox_mounts
from sublet_executor.saver.listing import OWN_PREFIX, Identity
from sublet_executor.saver.protocol import Place

View = list[tuple[str, str]] | None

_REMOTE_KINDS = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "ceph",
    "beegfs",
    "wekafs",
    "fuse.",
    "9p",
    "virtiofs",
)


def open_path(path: str, make: bool = False) -> int:
    """Open a folder by its real path. No link is followed, so a guest cannot lead this anywhere else."""
    with folder_tree.closing(os.open("/", folder_tree.FOLDER | os.O_PATH)) as root:
        return folder_tree.open_folder(root, path, make)


def may_write(view: View, path: str) -> bool:
    return view is None or sandbox_mounts.is_writable(view, path)


def find(name: str, cwd: str, stand_in: str, view: View) -> Place:
    real = os.path.realpath(os.path.join(cwd, name))
    try:
        real.encode()
        if os.path.isdir(cwd) and may_write(view, real):
            with folder_tree.closing(open_path(real, make=True)) as folder:
                clock_of(folder)
            return Place(name, real, real, own=True)
    except UnicodeEncodeError:
        raise SubletError(f"cannot keep {name}: its path has bytes that are not UTF-8; rename it") from None
    except NotADirectoryError:
        raise SubletError(f"cannot keep {name}, which is a file on the node; give --keep a folder") from None
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise SubletError(f"cannot keep {real}: {error.strerror}") from None
    return Place(name, stand_in, real)


def hides_files(place: Place, view: View) -> bool:
    """Whether a stand-in covers files that the guest could otherwise read."""
    if place.own or not (view is None or sandbox_mounts.is_shown(view, place.seen_as)):
        return False
    try:
        with folder_tree.closing(open_path(place.seen_as)) as folder, os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return False


def clock_of(folder: int) -> float:
    """The time on the folder's filesystem, which may be a server's. Raises `OSError` if it cannot be written."""
    name = f"{OWN_PREFIX}{os.urandom(8).hex()}"
    os.mkdir(name, dir_fd=folder)
    try:
        return os.lstat(name, dir_fd=folder).st_ctime
    finally:
        os.rmdir(name, dir_fd=folder)


def hidden_in(place: Place, view: View) -> set[Identity]:
    """What the sandbox covers inside a folder of the user's own."""
    covered = sandbox_mounts.covered_within(view, place.folder) if view and place.own else ()
    return {(it.st_dev, it.st_ino) for it in map(os.stat, covered)}


def is_remote(path: str) -> bool:
    above = [it for it in cgroups.mounts() if PurePath(path).is_relative_to(it.point)]
    return max(reversed(above), key=lambda it: len(it.point.parts)).kind.startswith(_REMOTE_KINDS)


def fleet_name(place: Place) -> str:
    """A name that is the same on every node that sees this very folder."""
    return f"{'' if is_remote(place.folder) else socket.gethostname()}:{place.folder}"
