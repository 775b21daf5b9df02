"""Writing a manifest's files into a folder. All are fetched and checked before any gets its name."""

import asyncio
import hashlib
import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from sublet.contracts.snapshots import PIECE_BYTES, Entry
from sublet.files import blobs, folder_tree
from sublet.files.transfer import Transfer, for_each

# Runs blocking work in a thread, under whichever account is to own the files.
InThread = Callable[[Callable[[], Any]], Awaitable[Any]]


class _Use(NamedTuple):
    """Where some of a blob's bytes go."""

    draft: str
    position: int
    start: int
    size: int


def is_same(top: int, path: str, entry: Entry) -> bool:
    """Whether what is at this path has the entry's contents. Raises `FileNotFoundError` if nothing is there."""
    with folder_tree.parent_of(top, path) as (folder, name):
        found = os.lstat(name, dir_fd=folder)
        if entry.kind == "link":
            return stat.S_ISLNK(found.st_mode) and os.readlink(name, dir_fd=folder) == entry.target
    if entry.kind == "folder":
        return stat.S_ISDIR(found.st_mode)
    if not stat.S_ISREG(found.st_mode) or found.st_size != entry.size:
        return False
    with open(folder_tree.open_file(top, path), "rb") as file:
        if entry.digest:
            return hashlib.sha256(file.read(entry.size)).hexdigest() == entry.digest
        return all(blobs.name_of(file.read(blobs.size_of(it))) == it for it in entry.blobs)


class Download:
    """Files on their way into the folder `top`. They wait in a folder of drafts inside it, until `place`."""

    def __init__(self, top: int, drafts_name: str, entries: Mapping[str, Entry]) -> None:
        self.entries = entries
        self._top = top
        self._drafts_name = drafts_name
        self._drafts: int | None = None
        self._names = {path: str(number) for number, path in enumerate(entries)}

    async def fetch(
        self, transfer: Transfer, on_progress: Callable[[int], None], in_thread: InThread = asyncio.to_thread
    ) -> None:
        """Raises `Damaged`, and `OSError` for the folder's own trouble."""
        uses: defaultdict[str, list[_Use]] = defaultdict(list)
        for path, entry in self.entries.items():
            position = 0
            for blob in entry.blobs:
                size = entry.size if entry.digest else blobs.size_of(blob)
                uses[blob].append(_Use(self._names[path], position, entry.offset, size))
                position += size

        async def fetch_blob(blob: str) -> None:
            await in_thread(partial(self._write, await transfer.get(blob), uses[blob]))
            on_progress(sum(it.size for it in uses[blob]))

        if self.entries:
            if self._drafts is None:
                await in_thread(self.make_drafts)
            await for_each(uses, fetch_blob)

    def place(self, path: str, replace: bool = False) -> None:
        """Give one entry its name. Raises `FileExistsError` or `NotADirectoryError` if something is in the way."""
        entry, draft = self.entries[path], self._names[path]
        if entry.kind == "folder":
            os.close(folder_tree.open_folder(self._top, path, make=True))
            return
        if entry.kind == "file":
            os.chmod(draft, entry.mode | 0o400, dir_fd=self._drafts)
        os.utime(draft, ns=(entry.mtime_ns, entry.mtime_ns), dir_fd=self._drafts, follow_symlinks=False)
        with folder_tree.parent_of(self._top, path, make=True) as (folder, name):
            if not replace:
                with suppress(FileNotFoundError):
                    os.lstat(name, dir_fd=folder)
                    raise FileExistsError(path)
            os.rename(draft, name, src_dir_fd=self._drafts, dst_dir_fd=folder)

    def finish(self) -> None:
        """Remove what is left of the drafts, and date the new folders, since trainers choose among them by time."""
        if self._drafts is not None:
            os.close(self._drafts)
            self._drafts = None
            shutil.rmtree(self._drafts_name, ignore_errors=True, dir_fd=self._top)
        for path, entry in self.entries.items():
            if entry.kind == "folder":
                with (
                    suppress(OSError),
                    folder_tree.closing(folder_tree.open_folder(self._top, path)) as folder,
                ):
                    os.chmod(folder, entry.mode | 0o700)
                    os.utime(folder, ns=(entry.mtime_ns, entry.mtime_ns))

    def make_drafts(self, take_room: bool = False) -> None:
        os.mkdir(self._drafts_name, 0o700, dir_fd=self._top)
        self._drafts = os.open(self._drafts_name, folder_tree.FOLDER, dir_fd=self._top)
        for path, entry in self.entries.items():
            if entry.kind == "link":
                os.symlink(entry.target, self._names[path], dir_fd=self._drafts)
            elif entry.kind == "file":
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with folder_tree.closing(
                    os.open(self._names[path], flags, 0o600, dir_fd=self._drafts)
                ) as file:
                    if take_room and entry.size:
                        os.posix_fallocate(file, 0, entry.size)

    def _write(self, data: bytes, uses: list[_Use]) -> None:
        for use in uses:
            if (drafts := self._drafts) is None:  # it was given up meanwhile
                return
            with open(os.open(use.draft, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=drafts), "wb") as file:
                file.seek(use.position)
                file.write(memoryview(data)[use.start : use.start + use.size])
                if use.size > PIECE_BYTES:
                    # This starts writing it to the disk now. It stays in the cache, since it is not yet written.
                    os.posix_fadvise(file.fileno(), use.position, use.size, os.POSIX_FADV_DONTNEED)
