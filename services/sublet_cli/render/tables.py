"""Builds and prints tables, and formats the cells that many of them share."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from sublet.console import escape_controls
from sublet.units import format_duration

_COLOURS = {
    **dict.fromkeys(["harvestable", "succeeded", "released", "ok", "passed"], "green"),
    **dict.fromkeys(["suspect", "could_not_run", "warn", "idle", "queued", "preempted"], "yellow"),
    **dict.fromkeys(["leased", "running"], "cyan"),
    **dict.fromkeys(["busy", "claimed"], "magenta"),
    "cancelled": "dim",
}
_LEAST_WRAPPED_COLUMNS = 12


def state(word: str) -> Text:
    return Text(word, _COLOURS.get(word, "red"))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a table in which only the last column wraps. Cells are text, never markup."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings[:-1]:
        grid.add_column(heading, no_wrap=True)
    grid.add_column(headings[-1], overflow="fold")
    for row in rows:
        cells = (
            it if isinstance(it, Text) else Text("-" if it is None else escape_controls(str(it)))
            for it in row
        )
        grid.add_row(*cells)
    return grid


def put(part: RenderableType, width_in_a_file: int = 10_000) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else width_in_a_file)
    with console.capture() as captured:
        console.print(Segments(_laid_out(part, console)) if isinstance(part, Table) else part, crop=False)
    print("\n".join(line.rstrip(" ") for line in captured.get().rstrip("\n").split("\n")))


def _laid_out(grid: Table, console: Console) -> Iterator[Segment]:
    """Lay a table out. Rich takes seconds over a large fleet, and cuts figures and columns on a narrow terminal."""
    columns = [[Text(str(it.header), "bold"), *cast(Iterable[Text], it.cells)] for it in grid.columns]
    widths = [max(cell.cell_len for cell in column) + 2 for column in columns[:-1]]
    room = console.width - sum(widths)
    for *cells, last in zip(*columns, strict=True):
        for cell, width in zip(cells, widths, strict=True):
            yield Segment(cell.plain, console.get_style(cell.style) if cell.style else None)
            yield Segment(" " * (width - cell.cell_len))
        lines = last.wrap(console, room) if _LEAST_WRAPPED_COLUMNS <= room < last.cell_len else [last]
        text = ("\n" + " " * sum(widths)).join(line.plain for line in lines)
        yield Segment(text, console.get_style(last.style) if last.style else None)
        yield Segment.line()


def comma_separated(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def time_since(moment: float) -> str:
    return format_duration(time.time() - moment)


def date_and_time(moment: float | None) -> str | None:
    return None if moment is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
