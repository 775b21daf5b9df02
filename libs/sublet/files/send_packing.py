"""Reads a listed folder into blobs, and makes its manifest. Every call blocks."""

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from typing import IO

from msgspec.structs import replace

from sublet.contracts.snapshots import BLOB_BYTES, PIECE_BYTES, SENT_FOLDER, Entry
from sublet.errors import SubletError
from sublet.files import blobs, manifests
from sublet.files.send_listing import Listing

_TRIES = 5


class Packing:
    """`before` has the entries that were last sent. Their blobs are used again for the files that are the same."""

    def __init__(self, listing: Listing, before: Mapping[str, Entry]) -> None:
        self._listing = listing
        self._before = {
            path: it for path, it in before.items() if it.kind == "file" and path in listing.files
        }
        self.entries = {path: it for path, it in self._before.items() if path not in listing.changed}

    @property
    def unread_bytes(self) -> int:
        return sum(it[1] for path, it in self._listing.files.items() if path not in self.entries)

    def forget(self, missing: set[str]) -> None:
        """Have the files in these blobs read again."""
        self._before = {}
        self.entries = {path: it for path, it in self.entries.items() if missing.isdisjoint(it.blobs)}

    def blobs(self) -> Iterator[tuple[str, bytes]]:
        """Read the files that have no entry yet. Each has one once its blobs have been taken."""
        pack: dict[str, tuple[Entry, bytes]] = {}
        packed_bytes = 0
        for path in sorted(self._listing.files.keys() - self.entries.keys()):
            try:
                with _open(f"{self._listing.top}/{path}") as file:
                    if (small := _read_if_small(file)) is None:
                        yield from self._pieces_of(path, file)
                        continue
            except FileNotFoundError:
                self._listing.remembered.stamps.pop(path, None)  # so that it is sent if it comes back
                continue
            entry, old = small[0], self._before.get(path)
            if old and old.digest == entry.digest and old.size == entry.size:
                self.entries[path] = replace(entry, blobs=old.blobs, offset=old.offset)
            elif not entry.size:
                self.entries[path] = entry
            else:
                if packed_bytes + entry.size > BLOB_BYTES:
                    yield self._joined(pack)
                    pack, packed_bytes = {}, 0
                pack[path], packed_bytes = small, packed_bytes + entry.size
        if pack:
            yield self._joined(pack)

    def manifest(self) -> bytes:
        # Folders' own times change with every file that is left out, and the manifest should not.
        newest = max((it.mtime_ns for it in self.entries.values()), default=0)
        entries = {path: Entry("folder", mode, newest) for path, mode in self._listing.folders.items()}
        entries |= {path: Entry("link", 0o777, newest, target=it) for path, it in self._listing.links.items()}
        return manifests.encode({SENT_FOLDER: entries | self.entries})

    def _pieces_of(self, path: str, file: IO[bytes]) -> Iterator[tuple[str, bytes]]:
        found, names = os.fstat(file.fileno()), []
        for start in range(0, found.st_size, BLOB_BYTES):
            data = os.pread(file.fileno(), size := min(BLOB_BYTES, found.st_size - start), start)
            if len(data) < size or _was_rewritten(file, found):
                raise _keeps_changing(file)
            names.append(blobs.name_of(data))
            yield names[-1], data
        self.entries[path] = replace(_entry(found), blobs=tuple(names))

    def _joined(self, pack: dict[str, tuple[Entry, bytes]]) -> tuple[str, bytes]:
        data, offset = b"".join(it for _, it in pack.values()), 0
        name = blobs.name_of(data)
        for path, (entry, _) in pack.items():
            self.entries[path] = replace(entry, blobs=(name,), offset=offset)
            offset += entry.size
        return name, data


def _open(path: str) -> IO[bytes]:
    return open(path, "rb", 0, opener=lambda it, flags: os.open(it, flags | os.O_NOFOLLOW | os.O_NONBLOCK))


def _entry(found: os.stat_result) -> Entry:
    mtime_ns = min(max(found.st_mtime_ns, -(2**62)), 2**62)
    return Entry("file", stat.S_IMODE(found.st_mode) & 0o777, mtime_ns, found.st_size)


def _read_if_small(file: IO[bytes]) -> tuple[Entry, bytes] | None:
    for _ in range(_TRIES):
        if (found := os.fstat(file.fileno())).st_size >= PIECE_BYTES:
            return None
        data = os.pread(file.fileno(), found.st_size, 0)
        if len(data) == found.st_size and not _was_rewritten(file, found):
            return replace(_entry(found), digest=hashlib.sha256(data).hexdigest() if data else ""), data
    raise _keeps_changing(file)


def _was_rewritten(file: IO[bytes], was: os.stat_result) -> bool:
    """A file that has grown is taken for a log, of which any beginning will do."""
    now = os.fstat(file.fileno())
    return now.st_size < was.st_size or (now.st_size == was.st_size and now.st_mtime_ns != was.st_mtime_ns)


def _keeps_changing(file: IO[bytes]) -> SubletError:
    return SubletError(f"{file.name} changed while it was being sent; try again, or name it in .subletignore")
