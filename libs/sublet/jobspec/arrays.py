"""The indices and lines of an array, as users write them and as they are stored. Mistakes raise `ValueError`."""

import bisect
import re
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, chain, groupby, pairwise
from typing import Generic, TypeVar

from sublet.units import format_size

MAX_TASKS = 1_000_000
MAX_LINES_BYTES = 16 * 2**20
_MAX_LINE_BYTES = 2**14
_BLOCK_BYTES = 2**15
_CACHE_BYTES = 128 * 2**20
_NOT_TEXT = "the lines must be UTF-8 text, with no NUL character"
_TOO_MANY_LINES = f"the lines are over {format_size(MAX_LINES_BYTES)}, or over {MAX_TASKS:,}; split them"

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")
_HOW = "write it like 1-500, 1-500%20, 0-90:10 or 1,3,5-8"


class Indices:
    """An array's indices, in the order in which they were written."""

    def __init__(self, text: str) -> None:
        self._ranges = []
        for word in text.split(","):
            found = _RANGE.fullmatch(word.strip())
            step = int(found[3] or 1) if found else 0
            if not (found and step and (span := range(int(found[1]), int(found[2] or found[1]) + 1, step))):
                raise ValueError(f"{word[:40]!r} is not an index or a rising range of them; {_HOW}")
            self._ranges.append(span)
        self._starts = [0, *accumulate(map(len, self._ranges))]
        if len(self) > MAX_TASKS:
            raise ValueError(
                f"an array has {MAX_TASKS:,} tasks at most, and this has {len(self):,}; split it"
            )
        # Each range with its first position, from the lowest up.
        self._rising = sorted(zip(self._ranges, self._starts, strict=False), key=_lowest)
        overlap = self._overlap = any(
            first[-1] >= second[0] for (first, _), (second, _) in pairwise(self._rising)
        )
        if overlap and len(set(self)) < len(self):
            raise ValueError("the array names an index twice; name each once")
        # About how much memory this takes.
        self.size_bytes = 1000 + 300 * len(self._ranges)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._ranges)

    def __getitem__(self, position: int) -> int:
        which = bisect.bisect_right(self._starts, position) - 1
        return self._ranges[which][position - self._starts[which]]

    def position(self, index: int) -> int | None:
        for span, start in self._near(index, index):
            if index in span:
                return start + span.index(index)
        return None

    def within(self, lowest: int, highest: int) -> list[int]:
        spans = (span for span, _ in self._near(lowest, highest))
        return sorted(
            chain.from_iterable(
                it[bisect.bisect_left(it, lowest) : bisect.bisect_right(it, highest)] for it in spans
            )
        )

    def _near(self, lowest: int, highest: int) -> list[tuple[range, int]]:
        """The ranges that may have an index within these bounds."""
        first = 0 if self._overlap else max(bisect.bisect_right(self._rising, lowest, key=_lowest) - 1, 0)
        return self._rising[first : bisect.bisect_right(self._rising, highest, key=_lowest)]

    @property
    def bounds(self) -> tuple[int, int]:
        return min(span[0] for span in self._ranges), max(span[-1] for span in self._ranges)


def _lowest(entry: tuple[range, int]) -> int:
    return entry[0][0]


class Lines:
    """An array's lines. They are kept compressed in small blocks, so that reading one line unpacks little."""

    def __init__(self, packed: bytes) -> None:
        opener = zlib.decompressobj()
        try:
            data = opener.decompress(packed, MAX_LINES_BYTES)
        except zlib.error:
            raise ValueError(_NOT_TEXT) from None
        if not opener.eof and len(data) < MAX_LINES_BYTES:
            raise ValueError(_NOT_TEXT)
        if not opener.eof or data.count(b"\n") >= MAX_TASKS:
            raise ValueError(_TOO_MANY_LINES)
        self._blocks: list[bytes] = []
        # The position of each block's first line, and then the number of lines.
        self._starts = [0]
        start = 0
        while start <= len(data):
            end = data.find(b"\n", start + _BLOCK_BYTES)
            block = data[start : len(data) if end < 0 else end]
            _check_text(block)
            self._blocks.append(zlib.compress(block, 1))
            self._starts.append(self._starts[-1] + block.count(b"\n") + 1)
            start += len(block) + 1
        self.size_bytes = 1000 + len(packed) + sum(len(it) + 100 for it in self._blocks)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(zlib.decompress(it).decode().split("\n") for it in self._blocks)

    def __getitem__(self, position: int) -> str:
        which = bisect.bisect_right(self._starts, position) - 1
        return _unpacked(self._blocks[which])[position - self._starts[which]].decode()


@lru_cache(maxsize=8)  # a range of tasks reads one block many times over
def _unpacked(block: bytes) -> list[bytes]:
    return zlib.decompress(block).split(b"\n")


def _check_text(block: bytes) -> None:
    try:
        text = block.decode()
    except UnicodeDecodeError:
        raise ValueError(_NOT_TEXT) from None
    if "\0" in text:
        raise ValueError(_NOT_TEXT)
    if max(map(len, text.split("\n"))) > _MAX_LINE_BYTES:
        raise ValueError(
            f"a line is over {_MAX_LINE_BYTES} characters; put it in a file, and name that instead"
        )


_Key = TypeVar("_Key", str, bytes)
_Parsed = TypeVar("_Parsed", Indices, Lines)


class _Cache(Generic[_Key, _Parsed]):
    """A cache of parsed values, limited by size: it holds thousands of ordinary arrays, or hundreds of the largest."""

    def __init__(self, parse: Callable[[_Key], _Parsed]) -> None:
        self._parse: Callable[[_Key], _Parsed] = parse
        self._kept: OrderedDict[_Key, _Parsed] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def __call__(self, key: _Key) -> _Parsed:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = self._parse(key)
                self._size_bytes += self._kept[key].size_bytes
            self._kept.move_to_end(key)
            while self._size_bytes > _CACHE_BYTES:
                self._size_bytes -= self._kept.popitem(last=False)[1].size_bytes
            return self._kept[key]


indices = _Cache(Indices)
lines = _Cache(Lines)


def parse(array: str | None, count: int | None, what: str = "lines") -> tuple[str, int | None]:
    """Split `--array` into the indices and how many tasks may run at once.

    `count` is the number of lines, or of a grid's combinations, which the indices then number from 1.
    """
    text, limited, limit = (array or "").partition("%")
    if limited and not re.fullmatch(r"0*[1-9][0-9]{0,8}", limit.strip()):
        raise ValueError(f"{limit[:40]!r} after % is not a number of tasks; {_HOW}")
    text = text.strip() or (f"1-{count}" if count else "")
    lowest, highest = indices(text).bounds
    if count is not None and not 1 <= lowest <= highest <= count:
        raise ValueError(
            f"the array goes from {lowest} to {highest}, and the {what} are numbered 1 to {count}"
        )
    return text, int(limit) if limited else None


def as_text(numbers: Iterable[int]) -> str:
    runs = ([it for _, it in run] for _, run in groupby(enumerate(sorted(numbers)), lambda it: it[1] - it[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def pack(each_line: Iterable[str]) -> bytes:
    """Join and compress an array's lines. Reading stops at the limits, so an endless iterator is refused."""
    kept: list[bytes] = []
    size = -1
    for line in each_line:
        kept.append(line.encode())
        size += len(kept[-1]) + 1
        if size > MAX_LINES_BYTES or len(kept) > MAX_TASKS:
            raise ValueError(_TOO_MANY_LINES)
    data = b"\n".join(kept)
    if data.count(b"\n") != len(kept) - 1:
        raise ValueError("each_line needs at least one line, and none may hold a newline")
    return zlib.compress(data)
