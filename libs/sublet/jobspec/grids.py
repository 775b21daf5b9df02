"""Grids: arrays that have a task for each combination of named values. Mistakes raise `ValueError`.

Tasks are numbered from 1, and the last name changes fastest, as in nested loops.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from sublet.jobspec.arrays import MAX_TASKS

Grid = Mapping[str, Sequence[str]]

NAME = r"[A-Za-z_][A-Za-z0-9_.-]{0,63}"
_MOST_NAMES = 32
# More than a submission has room for.
_MOST_VALUES = 2**15
_HOW = "write it like lr=0.1,0.01"


def from_flags(flags: Iterable[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for flag in flags:
        name, given, values = flag.partition("=")
        if not given:
            raise ValueError(f"{flag[:40]!r} has no values; {_HOW}")
        if (name := name.strip()) in grid:
            raise ValueError(f"{name[:40]!r} is given twice; give all its values at once, with commas")
        grid[name] = _split(values)
    return grid


def from_option(given: object) -> dict[str, list[str]]:
    """A grid from Python or a job file. A name has a list of values, one value, or text as the flag takes it."""
    if not isinstance(given, Mapping):
        raise ValueError('give grid as a table of names and values, like {"lr": [0.1, 0.01]}')
    grid = {name: _values(name, values) for name, values in islice(given.items(), _MOST_NAMES + 1)}
    check(grid)
    return grid


def _values(name: object, given: object) -> list[str]:
    if isinstance(given, str):
        return _split(given)
    if isinstance(given, Mapping):
        raise ValueError(f'{name!r} in the grid is a table; join the names with a dot, like "model.lr"')
    values = list(islice(given, _MOST_VALUES + 1)) if isinstance(given, Iterable) else [given]
    if any(isinstance(it, Iterable) and not isinstance(it, str) for it in values):
        raise ValueError(
            f'a value of {name!r} in the grid is a list or a table; give it as text, like "[1,2]"'
        )
    return [str(it) for it in values]


def _split(text: str) -> list[str]:
    """Split at commas, except those inside brackets, so that `[1,2],[3,4]` is two values."""
    values, start, depth = [], 0, 0
    for found in re.finditer(r"[][(){},]", text):
        depth += (found[0] in "[({") - (found[0] in "])}")
        if found[0] == "," and depth == 0:
            values.append(text[start : found.start()].strip())
            start = found.end()
    if depth:
        raise ValueError(
            f"the brackets in {text[:40]!r} do not match; close them, or list the values in a job file"
        )
    return [*values, text[start:].strip()]


def check(grid: Grid) -> None:
    if not 0 < len(grid) <= _MOST_NAMES:
        raise ValueError(f"a grid needs 1 to {_MOST_NAMES} names; {_HOW}")
    for name, values in grid.items():
        if not (isinstance(name, str) and re.fullmatch(NAME, name)):
            advice = "start it with a letter, and use only letters, digits, _, . and -"
            raise ValueError(f"{str(name)[:70]!r} cannot be a name in a grid; {advice}")
        if not (values and all(values)):
            raise ValueError(f"{name} has an empty value, or none; {_HOW}")
        if len(values) > _MOST_VALUES:
            raise ValueError(f"{name} has over {_MOST_VALUES:,} values; use --each-line for so many")
        if any("\0" in it for it in values):
            raise ValueError(f"a value of {name} holds a NUL character; leave it out")
        value, count = Counter(values).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{name} has the value {value[:40]!r} twice; give each once")
    if size(grid) > MAX_TASKS:
        raise ValueError(
            f"an array has {MAX_TASKS:,} tasks at most, and this grid has {size(grid):,}; split it"
        )


def size(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def values_of(grid: Grid, index: int) -> dict[str, str]:
    """The values of the task that has this index."""
    chosen, rest = {}, index - 1
    for name in reversed(list(grid)):
        rest, position = divmod(rest, len(grid[name]))
        chosen[name] = grid[name][position]
    return {name: chosen[name] for name in grid}
