"""The indices and lines of an array, as users write them and as they are stored. Mistakes raise `ValueError`."""

import bisect
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, groupby

from sublet.units import format_size

# A whole argument of the command that the task's line, or else its index, replaces.
PLACEHOLDER = "{}"
MAX_TASKS = 1_000_000
MAX_LINES_BYTES = 16 * 2**20
_MAX_LINE_BYTES = 2**14

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")
_HOW = "write it like 1-500, 1-500%20, 0-90:10 or 1,3,5-8"


class Indices:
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
        if len(self._ranges) > 1 and len(set(self)) < len(self):
            raise ValueError("the array names an index twice; name each once")

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._ranges)

    def __getitem__(self, position: int) -> int:
        which = bisect.bisect_right(self._starts, position) - 1
        return self._ranges[which][position - self._starts[which]]

    def position(self, index: int) -> int | None:
        found = (
            start + span.index(index)
            for start, span in zip(self._starts, self._ranges, strict=False)
            if index in span
        )
        return next(found, None)

    @property
    def bounds(self) -> tuple[int, int]:
        return min(span[0] for span in self._ranges), max(span[-1] for span in self._ranges)


indices = lru_cache(maxsize=256)(Indices)


def parse(array: str | None, lines: int | None) -> tuple[str, int | None]:
    """The indices, and how many tasks may run at once. With lines, the indices are their numbers, from 1."""
    text, limited, limit = (array or "").partition("%")
    if limited and not re.fullmatch(r"0*[1-9][0-9]{0,8}", limit.strip()):
        raise ValueError(f"{limit[:40]!r} after % is not a number of tasks; {_HOW}")
    text = text.strip() or (f"1-{lines}" if lines else "")
    lowest, highest = indices(text).bounds
    if lines is not None and not 1 <= lowest <= highest <= lines:
        raise ValueError(
            f"the array goes from {lowest} to {highest}, and the lines are numbered 1 to {lines}"
        )
    return text, int(limit) if limited else None


def as_text(numbers: Iterable[int]) -> str:
    runs = ([it for _, it in run] for _, run in groupby(enumerate(sorted(numbers)), lambda it: it[1] - it[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def pack(lines: Sequence[str]) -> bytes:
    if not lines or any("\n" in line for line in lines):
        raise ValueError("each_line needs at least one line, and none may hold a newline")
    return zlib.compress("\n".join(lines).encode())


@lru_cache(maxsize=4)
def unpack(packed: bytes) -> list[str]:
    opener = zlib.decompressobj()
    try:
        text = opener.decompress(packed, MAX_LINES_BYTES).decode()
    except (zlib.error, UnicodeDecodeError):
        text = "\0"
    if "\0" in text:
        raise ValueError("the lines must be UTF-8 text, with no NUL character")
    if not opener.eof or text.count("\n") >= MAX_TASKS:
        raise ValueError(
            f"the lines are over {format_size(MAX_LINES_BYTES)}, or over {MAX_TASKS:,}; split them"
        )
    lines = text.split("\n")
    if max(map(len, lines)) > _MAX_LINE_BYTES:
        raise ValueError(
            f"a line is over {_MAX_LINE_BYTES} characters; put it in a file, and name that instead"
        )
    return lines
