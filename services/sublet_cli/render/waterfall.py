"""`sublet trace`: a job's spans as bars on one axis."""

from rich.console import Group
from rich.text import Text

from sublet.contracts.cli_output import Lifecycle, Span
from sublet.units import format_duration
from sublet_cli.render.tables import state, table

_BARS = {
    "queued": (".", "yellow"),
    "starting": ("+", "blue"),
    "running": ("#", "cyan"),
    "hand-back": ("<", "magenta"),
    "forgotten": ("?", "dim"),
}
# The columns before the bars, and the gaps.
_FIXED_COLUMNS = 27
_MIN_BAR_COLUMNS, _MAX_BAR_COLUMNS = 12, 60


def draw(life: Lifecycle, width: int) -> Group:
    columns = max(_MIN_BAR_COLUMNS, min((width - _FIXED_COLUMNS) * 9 // 20, _MAX_BAR_COLUMNS))
    whole = max(it.offset_seconds + it.seconds for it in life.spans)
    axis = "0" + format_duration(whole).rjust(columns - 1)
    rows = []
    for it in life.spans:
        length = format_duration(it.seconds) + ("+" if it.ongoing else "")
        bar = _bar(it, columns / whole if whole else 0, columns)
        rows.append([it.attempt, it.phase, length, bar, it.detail])
    took = format_duration(life.seconds) + (" so far" if life.spans[-1].ongoing else " in all")
    heading = Text.assemble(f"job {life.id}: ", state(life.state), f", {took}; trace {life.trace_id}")
    return Group(heading, Text(), table(["TRY", "PHASE", "TIME", axis, "DETAIL"], rows))


def _bar(span: Span, per_second: float, columns: int) -> Text:
    """Draw one span's bar, which is at least one column wide."""
    start = min(round(span.offset_seconds * per_second), columns - 1)
    end = round((span.offset_seconds + span.seconds) * per_second)
    mark, colour = _BARS[span.phase]
    return Text.assemble(" " * start, (mark * max(end - start, 1), colour))
