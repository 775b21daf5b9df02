"""Reads the files of one save and stores them as blobs. It fails if any is no longer as it was listed."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from sublet.contracts.snapshots import BLOB_BYTES, PIECE_BYTES, Entry
from sublet.files import blobs, folder_tree
from sublet.files.download import InThread
from sublet.files.transfer import Transfer, for_each
from sublet_executor.core import file_kinds
from sublet_executor.core.settling import Choice, Found
from sublet_executor.saver.kept_folder import KeptFolder
from sublet_executor.saver.listing import mtime_of

# Smaller files share blobs.
_SMALL_BYTES = PIECE_BYTES
# An open file can still be read once the guest has deleted or replaced it.
_MOST_OPEN = 512


class Changed(Exception):
    """A file, which is the argument, changed before it had all been read."""


class _Source:
    """One file to read."""

    def __init__(self, folder: KeptFolder, path: str, found: Found, growing: bool) -> None:
        self.folder, self.path, self.found, self.size = folder, path, found, found.size
        self.blobs: dict[int, str] = {}
        self.offset, self.digest = 0, ""
        self._growing = growing
        self._descriptor: int | None = None
        # Where it begins in the file that it was copied to, if it was.
        self._copied_at: int | None = None

    def hold_open(self, stack: ExitStack) -> None:
        if self._descriptor is None:
            self._descriptor = stack.enter_context(self._opened(self.folder.open_listed))

    def cut_at_last_line(self) -> None:
        if self._growing and file_kinds.holds_lines(self.path):
            start = max(self.size - PIECE_BYTES, 0)
            if (end := self.read(start, self.size - start).rfind(b"\n")) >= 0 or not start:
                self.size = start + end + 1

    def copy_to(self, copies: int) -> None:
        at, done = os.lseek(copies, 0, os.SEEK_CUR), 0
        with self._opened() as descriptor:
            while done < self.size and (sent := os.sendfile(copies, descriptor, done, self.size - done)):
                done += sent
            self._check(descriptor)
        self._descriptor, self._copied_at = copies, at

    def read(self, offset: int, size: int) -> bytes:
        with self._opened() as descriptor:
            data = os.pread(descriptor, size, (self._copied_at or 0) + offset)
            if self._copied_at is None:
                self._check(descriptor)
        if len(data) < size:
            raise Changed(self.path)
        return data

    @contextmanager
    def _opened(self, opener: Callable[[str], int] | None = None) -> Iterator[int]:
        if self._descriptor is not None:
            yield self._descriptor
            return
        try:
            descriptor = (opener or partial(folder_tree.open_file, self.folder.descriptor))(self.path)
        except OSError as error:
            raise Changed(self.path) if folder_tree.has_gone(error) else error from None
        with folder_tree.closing(descriptor):
            self._check(descriptor)
            yield descriptor

    def _check(self, descriptor: int) -> None:
        now, was = os.fstat(descriptor), self.found
        # Its ctime also changes when it is renamed or deleted, which does no harm.
        same = (now.st_size, mtime_of(now)) == (was.size, was.mtime_ns)
        is_it = stat.S_ISREG(now.st_mode) and now.st_ino == was.inode
        if not (is_it and (same or (self._growing and now.st_size >= was.size))):
            raise Changed(self.path)


class _Piece(NamedTuple):
    source: _Source
    offset: int
    size: int


class Upload:
    """Making one, and `copy_to`, block and run as the guest. The files stay open until `stack` is closed."""

    def __init__(self, choices: Mapping[KeptFolder, Choice], stack: ExitStack) -> None:
        self.choices = choices
        self._sources = [
            _Source(folder, path, found, path in choice.growing)
            for folder, choice in choices.items()
            for path, found in sorted(choice.take.items())
            if found.kind == "file"
        ]
        # Those at the top are the likeliest to be replaced.
        for source in sorted(self._sources, key=lambda it: ("/" in it.path, -it.size))[: _MOST_OPEN // 2]:
            source.hold_open(stack)
        for source in sorted(self._sources, key=lambda it: -it.size)[: _MOST_OPEN // 2]:
            source.hold_open(stack)
        for source in self._sources:
            source.cut_at_last_line()
        self.size_bytes = sum(it.size for it in self._sources)

    def copy_to(self, copies: int) -> None:
        """Copy the files to the node's disk first, for a guest that rewrites them faster than they can be sent."""
        for source in self._sources:
            source.copy_to(copies)

    async def send(
        self, transfer: Transfer, save: int, in_thread: InThread, on_progress: Callable[[], None]
    ) -> None:
        remaining, begun = self.size_bytes, set[str]()

        async def send_blob(pieces: list[_Piece]) -> None:
            nonlocal remaining
            name, data = await in_thread(partial(_read_blob, pieces))
            remaining -= len(data)
            if name not in begun:  # two uploads of one blob at once would interrupt each other
                begun.add(name)
                await transfer.put(name, data, save, remaining + len(data))
            on_progress()

        await for_each(self._blobs(), send_blob)

    def entries(self) -> dict[KeptFolder, dict[str, Entry]]:
        """Each folder's entries with these changes made. Call this once the files are sent."""
        after = {}
        for folder, choice in self.choices.items():
            after[folder] = {path: it for path, it in folder.entries.items() if path not in choice.drop}
            for path, found in choice.take.items():
                target = found.target if found.kind == "link" else ""
                after[folder][path] = Entry(found.kind, found.mode, found.mtime_ns, target=target)
        for it in self._sources:
            names = tuple(name for _, name in sorted(it.blobs.items()))
            entry = Entry("file", it.found.mode, it.found.mtime_ns, it.size, names, it.offset, it.digest)
            after[it.folder][it.path] = entry
        return after

    def _blobs(self) -> Iterator[list[_Piece]]:
        # A blob stays while any file in it does, so files that will soon be replaced are packed apart from the others.
        small: dict[bool, list[_Source]] = {False: [], True: []}
        for it in self._sources:
            if it.size >= _SMALL_BYTES:
                yield from (
                    [_Piece(it, at, min(BLOB_BYTES, it.size - at))] for at in range(0, it.size, BLOB_BYTES)
                )
            elif it.size:
                small[it.path in it.folder.entries or bool(file_kinds.step_folder_of(it.path))].append(it)
        for sources in small.values():
            yield from _packs(sources)


def _packs(sources: list[_Source]) -> Iterator[list[_Piece]]:
    pack: list[_Piece] = []
    packed_bytes = 0
    for it in sources:
        if packed_bytes + it.size > BLOB_BYTES:
            yield pack
            pack, packed_bytes = [], 0
        pack.append(_Piece(it, 0, it.size))
        packed_bytes += it.size
    if pack:
        yield pack


def _read_blob(pieces: list[_Piece]) -> tuple[str, bytes]:
    parts = [source.read(offset, size) for source, offset, size in pieces]
    data, position = b"".join(parts), 0
    name = blobs.name_of(data)
    for (source, offset, size), part in zip(pieces, parts, strict=True):
        source.blobs[offset] = name
        if source.size < _SMALL_BYTES:
            source.offset, source.digest = position, hashlib.sha256(part).hexdigest()
        position += size
    return name, data
