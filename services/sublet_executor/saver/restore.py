"""Puts a snapshot back into one kept folder. Every method blocks, and runs as the guest.

In a folder of the user's own, what this job wrote after the snapshot may be torn, so it is moved aside. A file
counts as this job's if it belongs to the guest's account, and was last changed while one of the job's attempts ran.
Every other file stays as it is. Nothing is moved until the whole snapshot has been fetched.
"""

import ctypes
import errno
import itertools
import os
import shutil
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sublet.contracts.leases import Launch
from sublet.contracts.snapshots import Entry, Period
from sublet.errors import SubletError
from sublet.files import download, folder_tree
from sublet.files.download import Download
from sublet.files.relative_paths import ancestors
from sublet.host import processes
from sublet.units import format_size, plural
from sublet_executor.core import file_kinds, floors
from sublet_executor.core.settling import Found
from sublet_executor.saver import places
from sublet_executor.saver.kept_folder import KeptFolder
from sublet_executor.saver.listing import OWN_PREFIX, is_cut_short

_MOST_NAMED = 3
_AT_SYMLINK_NOFOLLOW, _STATX_BTIME, _BTIME_OFFSET = 0x100, 0x800, 80


class NoRoomToRestore(SubletError):
    """The snapshot would take the node's disk below its floor."""


def some_of(paths: Sequence[str]) -> str:
    """Name the first few of these paths, or of the steps' folders that hold them."""
    names = sorted({file_kinds.step_folder_of(it) or it for it in paths})
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(repr(it[-80:]) for it in names[:_MOST_NAMED]) + more


def has_room(folder: int, size_bytes: int, set_floor_bytes: int | None) -> bool:
    disk = os.statvfs(folder)
    size, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
    floor = floors.disk_floor(size, free) if set_floor_bytes is None else set_floor_bytes
    return not (size and size_bytes) or free - size_bytes >= floor


class Restore:
    def __init__(
        self, folder: KeptFolder, wanted: Mapping[str, Entry], launch: Launch, lease_id: str, uid: int
    ) -> None:
        self._folder, self._top = folder, folder.descriptor
        self._wanted = wanted
        self._launch = launch
        self._uid = uid
        self._wrote: Sequence[Period] = launch.resume.wrote if launch.resume else ()
        self._is_fresh = launch.attempt == 1 and not (launch.resume and launch.resume.generations)
        # A file server's clock may differ from the nodes'.
        self._skew = places.clock_of(self._top) - time.time() if folder.is_remote and folder.place.own else 0
        self._found = folder.scan().found
        self._torn: dict[str, Found] = {}
        self._in_the_way: list[str] = []
        missing = {path: it for path, it in wanted.items() if path not in self._found}
        for path, found in self._found.items():
            entry = wanted.get(path)
            with suppress(FileNotFoundError, NotADirectoryError):  # another node restores this folder too
                if found.kind == "folder" or self._is_as_saved(path, found, entry):
                    missing |= {path: entry} if entry and entry.kind != found.kind else {}
                elif self._is_this_jobs(path, found, entry):
                    self._torn[path] = found
                    missing |= {path: entry} if entry else {}
                elif entry:
                    self._in_the_way.append(path)
        self._drafts_prefix = f"{OWN_PREFIX}restore-{launch.checkpoint_key}-"
        self.download = Download(
            self._top, f"{self._drafts_prefix}{launch.first_lease_id}-{lease_id}", missing
        )

    def make_room(self, set_floor_bytes: int | None) -> None:
        """Remove the drafts of a restore that was killed, and take the room for this one's. Raises `NoRoomToRestore`."""
        ours = f"{self._drafts_prefix}{self._launch.first_lease_id}-"
        for name in os.listdir(self._top):
            if name.startswith(self._drafts_prefix) and not name.startswith(ours):
                shutil.rmtree(name, ignore_errors=True, dir_fd=self._top)
        size = sum(it.size for it in self.download.entries.values())
        if not has_room(self._top, size, set_floor_bytes):
            raise NoRoomToRestore(
                f"the node has no room to restore {format_size(size)} to {self._folder.label} (guests.min_free_disk)"
            )
        if size:
            self.download.make_drafts(take_room=not self._folder.is_remote)

    def put_in_place(self, view: places.View) -> list[str]:
        """Returns lines for the job's log."""
        notes, label = [], self._folder.label
        if self._torn:
            where = self._move_aside(view)
            notes.append(
                f"moved aside {plural(len(self._torn), 'file')} in {label} ({some_of([*self._torn])}) that an earlier "
                f"attempt wrote and that this one does not resume from; see {where}"
            )
        self._remove_emptied_folders()
        for path, entry in sorted(self.download.entries.items()):
            try:
                self.download.place(path)
            except (FileExistsError, NotADirectoryError):
                with suppress(OSError):
                    if download.is_same(self._top, path, entry):
                        continue
                self._in_the_way.append(path)
        if self._in_the_way:
            notes.append(
                f"{some_of(self._in_the_way)} in {label} was changed by someone else, and is left as it is"
            )
        return notes

    def _is_as_saved(self, path: str, found: Found, entry: Entry | None) -> bool:
        if (
            found.kind == "file"
            and file_kinds.kind_of(path) == "log"
            and found.size >= (entry.size if entry else 0)
        ):
            step = file_kinds.step_folder_of(path)
            return step is None or step in self._wanted
        if entry is None or (found.kind, found.size) != (entry.kind, entry.size):
            return False
        if found.kind == "link":
            return found.target == entry.target
        return found.mtime_ns == entry.mtime_ns or download.is_same(self._top, path, entry)

    def _is_this_jobs(self, path: str, found: Found, entry: Entry | None) -> bool:
        if not self._folder.place.own:
            return False  # the lease's folder began empty, so another node of this attempt has been here
        with folder_tree.parent_of(self._top, path) as (folder, name):
            # A file server may give the account another UID.
            is_owner = self._folder.is_remote or os.lstat(name, dir_fd=folder).st_uid == self._uid
            born = None if entry or self._is_fresh else _birth_time(folder, name)
        if not (is_owner and self._was_running(found.ctime_ns / 1e9)):
            return False
        # One that the job only changed, and that the snapshot cannot give back, holds what was there before.
        return not born or self._was_running(born) or (found.kind == "file" and is_cut_short(self._top, path))

    def _was_running(self, at: float) -> bool:
        return any(start <= at - self._skew <= end for start, end in self._wrote)

    def _move_aside(self, view: places.View) -> str:
        """Move the torn files to a folder beside this one, or if there can be none, to a hidden one inside it."""
        folder = self._folder.place.folder
        if places.may_write(view, f"{folder}.set-aside"):
            try:
                return self._move_to(f"{folder}.set-aside")
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EXDEV, errno.ENOTDIR):
                    raise
        return self._move_to(f"{folder}/{OWN_PREFIX}set-aside")

    def _move_to(self, above: str) -> str:
        with folder_tree.closing(places.open_path(above, make=True)) as holder:
            stem = f"job-{self._launch.job_id}-before-attempt-{self._launch.attempt}"
            for name in (f"{stem}-{number}" if number else stem for number in itertools.count()):
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=holder)
                    break
            for path, found in self._torn.items():
                with suppress(FileNotFoundError), folder_tree.parent_of(self._top, path) as (source, last):
                    if os.lstat(last, dir_fd=source).st_ino == found.inode:
                        with folder_tree.parent_of(holder, f"{name}/{path}", make=True) as (target, _):
                            os.rename(last, last, src_dir_fd=source, dst_dir_fd=target)
            # The top comes last, so if this fails, only the account can look inside.
            with suppress(OSError):
                for path in (*{it for torn in self._torn for it in ancestors(torn)}, ""):
                    _copy_access(self._top, path, holder, f"{name}/{path}")
        return f"{above}/{name}"

    def _remove_emptied_folders(self) -> None:
        """A trainer takes even an empty folder for a checkpoint. Only those that this job made are removed."""
        needed = {it for path in self._wanted for it in ancestors(path)}
        needed |= {path for path, it in self._wanted.items() if it.kind == "folder"}
        for path in sorted((it for it, found in self._found.items() if found.kind == "folder"), reverse=True):
            if path not in needed:
                with suppress(OSError), folder_tree.parent_of(self._top, path) as (folder, name):
                    if self._was_running(_birth_time(folder, name) or self._found[path].ctime_ns / 1e9):
                        os.rmdir(name, dir_fd=folder)


def _copy_access(top: int, path: str, other_top: int, other_path: str) -> None:
    """Open a folder to those who may read another, and to nobody else."""
    with (
        folder_tree.closing(folder_tree.open_folder(top, path)) as source,
        folder_tree.closing(folder_tree.open_folder(other_top, other_path)) as target,
    ):
        found = os.fstat(source)
        mask = 0o777 if found.st_gid == os.fstat(target).st_gid else 0o707
        os.chmod(target, found.st_mode & mask | 0o700)


def _birth_time(folder: int, name: str) -> float | None:
    answer = ctypes.create_string_buffer(256)
    failed = processes.libc().statx(folder, os.fsencode(name), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer)
    if failed or not struct.unpack_from("I", answer)[0] & _STATX_BTIME:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return float(seconds + nanoseconds / 1e9)
