"""Lists of nodes' names as Slurm writes them, like `gpu[01-04,7],big`."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

MOST_NAMES = 1000

_MOST_CHARACTERS = 253
_MOST_BYTES = 2**15
_PART = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_SPAN = re.compile(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*")
_ADVICE = "write it like gpu1,gpu2 or gpu[1-4,7]"


def expand(lists: Iterable[str]) -> tuple[str, ...]:
    """Every name in these lists, once. Raises `ValueError`."""
    names = list(islice((name for text in lists for name in _names_in(text)), MOST_NAMES + 1))
    if len(names) > MOST_NAMES or len("".join(names).encode()) > _MOST_BYTES:
        raise ValueError(f"a job may name {MOST_NAMES:,} nodes at most, in 32 KiB; name fewer")
    return tuple(dict.fromkeys(names))


def _names_in(text: str) -> Iterator[str]:
    parts = _PART.findall(text)
    if not parts or re.search(r"[\[\]]", _PART.sub("", text)) or max(map(len, parts)) > _MOST_CHARACTERS:
        raise ValueError(f"{text[:60]!r} is not a list of nodes; {_ADVICE}")
    for part in parts:
        yield from _spelt_out(part)


def _spelt_out(part: str) -> Iterator[str]:
    head, bracket, rest = part.partition("[")
    if not bracket:
        yield part
        return
    spans, _, tail = rest.partition("]")
    for span in spans.split(","):
        found = _SPAN.fullmatch(span)
        if not (found and (numbers := range(int(found[1]), int(found[2] or found[1]) + 1))):
            raise ValueError(f"{span[:60]!r} is not a range of nodes' numbers; {_ADVICE}")
        yield from (f"{head}{it:0{len(found[1])}}{end}" for it in numbers for end in _spelt_out(tail))
