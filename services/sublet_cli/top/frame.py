"""One frame of `sublet top`. It shows each GPU if they fit, else each node, else each model."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from sublet.console import escape_controls
from sublet.contracts.cli_output import Overview
from sublet.contracts.gpus import Gpu, GpuState
from sublet.contracts.jobs import Job
from sublet.units import format_duration, plural
from sublet_cli.render.fleet import gpu_row
from sublet_cli.render.jobs import job_name
from sublet_cli.render.tables import comma_separated, state, table

MARKS: dict[GpuState, str] = {
    "busy": "#",
    "claimed": "C",
    "idle": "-",
    "harvestable": ".",
    "leased": "L",
    "quarantined": "!",
    "unknown": "?",
}
_NAME_COLUMNS = 20
_BAR_COLUMNS = 40
_WIDE_COLUMNS = 110

_Part = tuple[RenderableType, int]  # a part of the frame, and its height


def draw(view: Overview, width: int, height: int, lost: str | None = None) -> Group:
    """Draw a frame. `lost` is the error, if the cluster can no longer be read."""
    head = [*_warning(view, lost), _heading(view), *_wrap(_legend(view.gpus), width), Text()]
    room = height - len(head) - 2  # less the gap, and the jobs' tally
    jobs = len(view.running) + len(view.queued)
    job_lines = min(jobs + 1 if jobs else 0, room // 2)
    fleet = _fleet(view.gpus, width, max(room - job_lines, 2))
    queue = _queue(view, width, room - sum(lines for _, lines in fleet))
    return Group(*head, *(part for part, _ in fleet), Text(), *queue)


def _line(text: str | Text, style: str = "", columns: int | None = None) -> Text:
    line = Text(escape_controls(text), style) if isinstance(text, str) else text
    line.no_wrap, line.overflow = True, "ellipsis"
    if columns:
        line.truncate(columns)
    return line


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> _Part:
    """A table in which no row wraps."""
    return table(headings, ([*row[:-1], _line(str(row[-1]))] for row in rows)), len(rows) + 1


def _wrap(cells: Sequence[Text], width: int) -> list[Text]:
    lines: list[Text] = []
    used = width
    for cell in cells:
        if used + 2 + cell.cell_len > width:
            lines.append(_line(cell.copy()))
            used = cell.cell_len
        else:
            lines[-1].append("  ").append(cell)
            used += 2 + cell.cell_len
    return lines


def _group_by(key: Callable[[Gpu], str], gpus: Iterable[Gpu]) -> dict[str, list[Gpu]]:
    groups = defaultdict(list)
    for gpu in gpus:
        groups[key(gpu)].append(gpu)
    return groups


def _clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def _warning(view: Overview, lost: str | None) -> list[Text]:
    if lost is None:
        return []
    text = f"LOST THE CLUSTER. Trying again; all below is as it was at {_clock(view.at)}."
    return [_line(text, "bold reverse red"), _line(lost, "red")]


def _heading(view: Overview) -> Text:
    count, nodes = len(view.gpus), len({it.node for it in view.gpus})
    simulated = sum(it.simulated for it in view.gpus)
    label = f" ({'all' if simulated == count else simulated} simulated)" if simulated else ""
    return _line(f"{_clock(view.at)}  {plural(count, 'GPU')}{label} on {plural(nodes, 'node')}", "bold")


def _marks(name: GpuState, count: int = 1) -> Text:
    return Text(MARKS[name] * count, state(name).style)


def _legend(gpus: Sequence[Gpu]) -> list[Text]:
    counts = Counter(it.state for it in gpus)
    return [Text.assemble(_marks(it), f" {counts[it]} ", state(it)) for it in MARKS if counts[it]]


def _fleet(gpus: Sequence[Gpu], width: int, room: int) -> list[_Part]:
    if not gpus:
        return [(_line("no GPUs to show; see: sublet gpus"), 1)]
    if len(gpus) < room:
        headings = ["NODE", "GPU", "MODEL", "USE", "MEMORY", "STATE", "REASON"]
        rows = [[_line(it.node, columns=_NAME_COLUMNS), *gpu_row(it)[1:]] for it in gpus]
        if width < _WIDE_COLUMNS:
            headings, rows = [*headings[:2], *headings[3:]], [[*row[:2], *row[3:]] for row in rows]
        return [_table(headings, rows)]
    parts = _nodes(gpus, width, room) or _models(gpus, width, room)
    return parts + _unhealthy(gpus, room - sum(lines for _, lines in parts))


def _nodes(gpus: Sequence[Gpu], width: int, room: int) -> list[_Part]:
    """Show each node's GPUs as marks. Returns nothing if the nodes do not fit."""
    nodes = {escape_controls(name): its for name, its in _group_by(lambda it: it.node, gpus).items()}
    name_columns, most = max(map(len, nodes)), max(map(len, nodes.values()))
    if len(nodes) > (width + 2) // (name_columns + most + 3) * room:
        return []
    cells = []
    for name, its in nodes.items():
        marks = (_marks(it.state) for it in its)
        cells.append(Text.assemble(name.ljust(name_columns + 1), *marks, " " * (most - len(its))))
    return [(line, 1) for line in _wrap(cells, width)]


def _models(gpus: Sequence[Gpu], width: int, room: int) -> list[_Part]:
    models = _group_by(lambda it: (it.model or "unread").removeprefix("NVIDIA "), gpus)
    kept = sorted(models.items(), key=lambda it: -len(it[1]))
    if len(kept) > (most := max(room // 2, 1)):
        others = kept[most - 1 :]
        kept[most - 1 :] = [(f"{len(others)} other models", [gpu for _, its in others for gpu in its])]
    columns = max(min(width - _NAME_COLUMNS - 30, _BAR_COLUMNS), len(MARKS))
    rows = []
    for model, its in kept:
        counts = Counter(it.state for it in its)
        sizes = {it: max(round(columns * counts[it] / len(its)), 1) for it in MARKS if counts[it]}
        while sum(sizes.values()) != columns:
            sizes[max(sizes, key=sizes.__getitem__)] += 1 if sum(sizes.values()) < columns else -1
        bar = Text.assemble(*(_marks(it, size) for it, size in sizes.items()))
        name = _line(model, columns=_NAME_COLUMNS)
        rows.append([name, len(its), bar, counts["leased"], counts["harvestable"]])
    return [_table(["MODEL", "GPUS", "STATES (for nodes: --node)", "LEASED", "HARVESTABLE"], rows)]


def _unhealthy(gpus: Sequence[Gpu], room: int) -> list[_Part]:
    unhealthy = sorted((it for it in gpus if it.state in ("quarantined", "unknown")), key=lambda it: it.state)
    groups = list(_group_by(lambda it: f"{it.node} {it.state}", unhealthy).values())
    if not groups or room < 4:
        return []
    shown = groups if len(groups) <= room - 2 else groups[: room - 3]
    rows = []
    for its in shown:
        indices = _line(comma_separated(it.index for it in its), columns=15)
        rows.append([_line(its[0].node, columns=_NAME_COLUMNS), indices, state(its[0].state), its[0].reason])
    parts = [(Text(), 1), _table(["NODE", "GPUS", "STATE", "REASON"], rows)]
    if left_out := sum(map(len, groups[len(shown) :])):
        parts.append((_line(f"and {plural(left_out, 'GPU')} more; see: sublet health", "dim"), 1))
    return parts


def _count(jobs: Sequence[Job], more: bool) -> str:
    return f"{len(jobs)}+" if more else str(len(jobs))


def _queue(view: Overview, width: int, room: int) -> list[RenderableType]:
    running, queued = view.running, view.queued
    if not (running or queued):
        return [_line("no job is running or queued", "bold")]
    tally = f"jobs: {_count(running, view.more_running)} running, {_count(queued, view.more_queued)} queued"
    rows = max(room - 1, 0)
    first = min(len(running), max(rows - len(queued), (rows + 1) // 2))
    shown = [*running[::-1][:first], *queued[::-1][: rows - first]]
    if len(shown) < len(running) + len(queued) or view.more_running or view.more_queued:
        tally += "; for all of them: sublet jobs"
    parts: list[RenderableType] = [_line(tally, "bold")]
    if shown:
        headings = ["ID", "USER", "STATE", "FOR", "NAME", "REASON"]
        parts.append(_table(headings, [_job_row(it, view.at, width) for it in shown])[0])
    return parts


def _job_row(job: Job, now: float, width: int) -> list[object]:
    last = job.attempts[-1] if job.attempts else None
    since = (last and (last.ended_at or last.started_at)) or job.submitted_at
    return [
        f"{job.id}[{job.array.size}]" if job.array else job.id,
        _line(job.user, columns=12),
        state(job.state),
        format_duration(now - since),
        _line(job_name(job), columns=width // 5),
        job.reason,
    ]
