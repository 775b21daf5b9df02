"""The files in which nats-server keeps its streams, read without the server.

A running server does not notice that one was removed or cut short. It goes on acknowledging messages that it
will not find at its next start. These checks only say where to look: the server's own checksums decide what is lost.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sublet.auth import logins
from sublet.bus.streams import JOURNAL, SUBMISSIONS, Extent

# A block is a run of records. Each starts with its length, whose top bit is a flag, and ends with a checksum.
_LENGTH_BYTES = 4
_LENGTH_MASK = 2**31 - 1
_CHECKSUM_BYTES = 8
_SHORTEST_RECORD_BYTES = 30


def _whole_until(block: Path, start: int) -> int:
    """Where the block's whole records end, given that one ended at `start`.

    Writing on after a cut leaves zeros in place of what was cut, so a checksum of zeros marks the damage.
    """
    with open(block, "rb") as file:

        def ends_a_record(offset: int) -> bool:
            file.seek(offset - _CHECKSUM_BYTES)
            checksum = file.read(_CHECKSUM_BYTES)
            return len(checksum) == _CHECKSUM_BYTES and any(checksum)

        if start and not ends_a_record(start):
            return 0
        while True:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little") & _LENGTH_MASK
            if length < _SHORTEST_RECORD_BYTES or not ends_a_record(start + length):
                return start
            start += length


class StoreFiles:
    """The blocks of all streams. A block is named by its path under `root`, like JOURNAL/msgs/1.blk."""

    def __init__(self, store: Path) -> None:
        self.root = store / "jetstream" / logins.HUB / "streams"
        # How far each block was whole at the last check.
        self._whole: dict[str, int] = {}

    def streams(self) -> set[str]:
        return {path.name for path in self.root.glob("[!.]*/")}

    def sizes(self, stream: str = "*") -> dict[str, int]:
        """Each block's size, in the order in which a stream's blocks were written."""
        sizes = {}
        for path in self.root.glob(f"{stream}/msgs/*.blk"):
            with suppress(FileNotFoundError):
                sizes[str(path.relative_to(self.root))] = path.stat().st_size
        return dict(sorted(sizes.items(), key=lambda it: (len(it[0]), it[0])))

    def shorter_than(self, sizes: Mapping[str, int]) -> set[str]:
        found = self.sizes()
        return {name for name, size in sizes.items() if found.get(name, 0) < size}

    def torn(self, stream: str) -> set[str]:
        """The stream's last block, if it ends in part of a record."""
        last = list(self.sizes(stream).items())[-1:]
        return {name for name, size in last if _whole_until(self.root / name, 0) < size}

    def remove(self, stream: str, names: Iterable[str]) -> None:
        """Remove files of a stream that the server can make again."""
        for name in names:
            (self.root / stream / name).unlink(missing_ok=True)

    def begin_watch(self) -> None:
        self._whole = self.sizes()

    def damaged(self, extents: Mapping[str, Extent]) -> set[str]:
        """Blocks that do not match what a running server reports. Check twice, since it may be in mid-write."""
        return {name for stream, it in extents.items() for name in self._damaged_in(stream, it.size_bytes)}

    def broken(self, streams: Iterable[str]) -> set[str]:
        """Like `damaged`, without the server's report. It finds only states that the server itself never leaves."""
        found = set()
        for stream in streams:
            sizes = self.sizes(stream)
            found |= {name for name, size in sizes.items() if not self._is_whole(name, size)}
            if not any(sizes.values()):
                found |= {
                    name for name, size in self._whole.items() if size and name.startswith(f"{stream}/")
                }
        return found

    def _damaged_in(self, stream: str, stored_bytes: int) -> set[str]:
        sizes = self.sizes(stream)
        before = {name: size for name, size in self._whole.items() if name.startswith(f"{stream}/")}
        gone = {name for name, size in before.items() if size and not sizes.get(name)}
        found = {name for name, size in sizes.items() if not self._is_whole(name, size)}
        # The server removes blocks too, but it leaves one, and it empties these two streams from the front.
        if sum(sizes.values()) < max(stored_bytes, bool(gone)):
            found |= gone or {f"{stream}/msgs"}
        elif (
            stream in (JOURNAL, SUBMISSIONS)
            and gone
            and sizes.get(oldest := next(iter(before)), 0) >= before[oldest]
        ):
            found |= gone
        if not found:
            for name in before.keys() - sizes.keys():
                del self._whole[name]
        return found

    def _is_whole(self, name: str, size: int) -> bool:
        known = self._whole.get(name, 0)
        if size in (known, 0):
            return True
        try:
            end = _whole_until(self.root / name, known)
            if end < size:  # the server may have written the block anew, without its deleted messages
                end = _whole_until(self.root / name, 0)
        except FileNotFoundError:
            return True
        if end >= size:
            self._whole[name] = end
        return end >= size
