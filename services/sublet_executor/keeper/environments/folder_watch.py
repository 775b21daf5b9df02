"""Learns which files in the working folder a set-up reads and writes, and describes files so that a change shows."""

from __future__ import annotations

import os
import stat
import struct
from contextlib import suppress

from sublet.host import processes
from sublet_executor.keeper.environments import entries

_CLOSE_WRITE, _OPEN, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x8, 0x20, 0x40, 0x80, 0x100, 0x200
_ATTRIB, _OVERFLOW, _IS_FOLDER = 0x4, 0x4000, 0x40000000
_CHANGES = _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_EVENT = struct.Struct("iIII")
_MOST_FOLDERS, _MOST_NAMES = 4000, 200_000
_UNWATCHED = frozenset((".git", ".cache", ".local"))
_COMPILED = "__pycache__"
# A larger file is known by its size and time.
_MOST_HASHED_BYTES = 2**22


def is_environment(path: str) -> bool:
    return os.path.exists(f"{path}/pyvenv.cfg") or os.path.isdir(f"{path}/conda-meta")


def packages(environment: str) -> list[str]:
    """The names and versions of what is installed in a virtualenv or a conda environment."""
    found: list[str] = []
    with suppress(OSError):
        for python in os.listdir(f"{environment}/lib"):
            if python.startswith("python"):
                found += os.listdir(f"{environment}/lib/{python}/site-packages")
    with suppress(OSError):
        found += os.listdir(f"{environment}/conda-meta")
    return sorted(it for it in found if it.endswith(("-info", ".egg-link", ".json")))


def listing_of(names: list[str]) -> str:
    return entries.key(sorted(it for it in names if it != _COMPILED))


def fingerprint(path: str) -> str:
    """Text that changes when a file does, or the names in a folder that is written with a slash. Empty is absent."""
    try:
        if path.endswith("/"):
            return listing_of(os.listdir(path))
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            return entries.key(packages(path)) if is_environment(path) else "folder"
        if not stat.S_ISREG(found.st_mode):
            return "special"
        if found.st_size > _MOST_HASHED_BYTES:
            return f"{found.st_size} {found.st_mtime_ns}"
        return entries.digest(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return ""
    except OSError as error:
        return f"error {error.errno}"


class FolderWatch:
    """Watches the working folder, but for `unwatched`. All other paths are relative to the working folder."""

    def __init__(self, unwatched: list[str]) -> None:
        self.opened: set[str] = set()
        self.changed: set[str] = set()
        self._listed: set[str] = set()
        # The names that were there before, and the packages of each environment among them.
        self.existed: set[str] = set()
        self.names_before: dict[str, list[str]] = {}
        self.environments: dict[str, list[str]] = {}
        self.descriptor: int = processes.libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        # Whether it has seen everything.
        self.is_complete = self.descriptor >= 0
        self._folders: dict[int, str] = {}
        top, device, waiting = os.getcwd().rstrip("/"), os.stat(".").st_dev, [""]
        for folder in waiting:
            self._watch(folder)
            names = self.names_before[folder] = []
            if folder and is_environment(folder):
                self.environments[folder.rstrip("/")] = packages(folder)
                continue
            with suppress(OSError), os.scandir(folder or ".") as listing:
                for it in listing:
                    if len(self.existed) >= _MOST_NAMES or len(waiting) >= _MOST_FOLDERS:
                        self.is_complete = False
                        break
                    self.existed.add(path := folder + it.name)
                    names.append(it.name)
                    wanted = it.name not in _UNWATCHED and f"{top}/{path}" not in unwatched
                    if wanted and it.is_dir(follow_symlinks=False) and it.stat().st_dev == device:
                        waiting.append(f"{path}/")
        self.read()
        self._listed.clear()  # by this walk

    @property
    def searched(self) -> set[str]:
        """The inner folders that were listed, and from which a file was read. A new file there would be read too."""
        return self._listed.intersection(f"{os.path.dirname(it)}/" for it in self.opened)

    def _watch(self, folder: str) -> None:
        number = processes.libc().inotify_add_watch(
            self.descriptor, os.fsencode(folder or "."), _CHANGES | _ATTRIB | _OPEN
        )
        self._folders[number] = folder
        self.is_complete &= number >= 0 or not os.access(folder or ".", os.R_OK)

    def read(self) -> None:
        """Take the events that are waiting. The kernel holds only some thousands."""
        with suppress(OSError):
            while data := os.read(self.descriptor, 2**16):
                start = 0
                while start < len(data):
                    number, mask, _, size = _EVENT.unpack_from(data, start)
                    start += _EVENT.size + size
                    self.is_complete &= not mask & _OVERFLOW
                    name = os.fsdecode(data[start - size : start].rstrip(b"\0"))
                    if name and name not in (*_UNWATCHED, _COMPILED):
                        self._note(self._folders[number], name, mask)

    def _note(self, folder: str, name: str, mask: int) -> None:
        if f"/{folder}".endswith(f"/{_COMPILED}/"):  # Python does not open a module that it has compiled
            self.opened.add(f"{folder.removesuffix(f'{_COMPILED}/')}{name.partition('.')[0]}.py")
        elif mask & _CHANGES or mask == _ATTRIB:  # a file's mode or time, but not a folder's
            self.changed.add(folder + name)
        elif mask & _IS_FOLDER:
            self._listed.add(f"{folder}{name}/")
        else:
            self.opened.add(folder + name)

    def close(self) -> None:
        self.read()
        with suppress(OSError):
            os.close(self.descriptor)
