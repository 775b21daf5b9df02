"""Each kind of data, as text for a person."""

import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any, cast

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from sublet import sweeps
from sublet.contracts.api import Cancelled, Drains, Explanation, Status
from sublet.contracts.backup import BackupEnd
from sublet.contracts.base import trace_id
from sublet.contracts.checks import Check, Listed
from sublet.contracts.gpus import Gpu
from sublet.contracts.health import GpuPulse, Pulse
from sublet.contracts.jobs import Attempt, Job
from sublet.contracts.layouts import Layout, Plan
from sublet.contracts.node import Claim
from sublet.contracts.report import Report
from sublet.contracts.traces import Replay
from sublet.units import format_duration, format_size, plural
from sublet_cli.output import inert

COLOURS = {
    "harvestable": "green",
    "succeeded": "green",
    "released": "green",
    "ok": "green",
    "passed": "green",
    "suspect": "yellow",
    "could_not_run": "yellow",
    "warn": "yellow",
    "leased": "cyan",
    "running": "cyan",
    "idle": "yellow",
    "queued": "yellow",
    "preempted": "yellow",
    "busy": "magenta",
    "claimed": "magenta",
    "cancelled": "dim",
}
_COMMAND_COLUMNS = 32
_LEAST_WRAPPED_COLUMNS = 12


def state(word: str) -> Text:
    return Text(word, COLOURS.get(word, "red"))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Only the last column wraps. Cells are text, never markup."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    cells = [
        [cell if isinstance(cell, Text) else Text("-" if cell is None else inert(str(cell))) for cell in row]
        for row in rows
    ]
    for heading in headings[:-1]:
        grid.add_column(heading, no_wrap=True)
    grid.add_column(headings[-1], overflow="fold")
    for row in cells:
        grid.add_row(*row)
    return grid


def show(data: object, view: str = "") -> None:
    for part in _parts(data, view):
        put(Text(inert(part)) if isinstance(part, str) else part)


def put(part: RenderableType, width_in_a_file: int = 10_000) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else width_in_a_file)
    with console.capture() as captured:
        console.print(Segments(_laid_out(part, console)) if isinstance(part, Table) else part, crop=False)
    print("\n".join(line.rstrip(" ") for line in captured.get().rstrip("\n").split("\n")))


def _laid_out(grid: Table, console: Console) -> Iterator[Segment]:
    """Rich's own layout takes seconds over a large fleet, and on a narrow terminal cuts figures and drops columns."""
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


def _parts(data: Any, view: str) -> list[Table | str]:
    if view.startswith("policies"):
        from sublet_cli import render_policies

        return render_policies.parts(data, view)
    match data:
        case Job():
            return _job(data)
        case Report():
            from sublet_cli import render_report

            return render_report.parts(data)
        case Replay():
            return _replay(data)
        case Plan():
            return _plan(data)
        case Explanation():
            return _explanation(data)
        case Status():
            return [_services(data)]
        case Cancelled(job_ids=ids):
            shown = ", ".join(ids[:20]) + (", ..." if len(ids) > 20 else "")
            return [f"cancelled {plural(len(ids), 'job')}: {shown}" if ids else "nothing was left to cancel"]
        case Drains():
            lines = [
                f"{data.node if it.gpu is None else f'GPU {it.gpu} of {data.node}'} is {it.reason}"
                + "; its driver is let go once its job has left" * it.detach
                + (f" (to lift it: sublet undrain {data.node}{'' if it.gpu is None else f' --gpu {it.gpu}'})")
                for it in data.drains
            ]
            return [*lines] or [f"nothing on {data.node} is drained"]
        case BackupEnd():
            also = f", with {plural(data.violations, 'violation')}" if data.violations else ""
            return [f"{plural(data.jobs, 'job')} and {plural(data.output_chunks, 'piece')} of output{also}"]
        case Listed():
            return [f"added {data.role} {data.name}; hand over {data.folder}"]
        case [Listed(), *_]:
            return [table(["NAME", "ROLE", "FOLDER"], ([it.name, it.role, it.folder] for it in data))]
        case [Check(), *_]:
            checks = (
                [it.name, state(it.status), it.detail + (f". To mend: {it.fix}" if it.fix else "")]
                for it in data
            )
            return [table(["CHECK", "RESULT", "DETAIL"], checks)]
        case Claim():
            return [f"broke claim {data.id} of {data.user} (PID {data.pid})"]
        case [Job(), *_]:
            return [table(["ID", "STATE", "TRIES", "TIME", "NAME", "REASON"], map(_job_row, data))]
        case Pulse():
            return [table(["GPU", "MODEL", "RESULT", "COPY", "DETAIL"], map(_pulse_row, data.gpus))]
        case [Pulse(), *_]:
            past = (
                [date_and_time(it.at), it.node, gpu.index, it.trigger, state(gpu.outcome), _finding(gpu)]
                for it in data
                for gpu in it.gpus
            )
            return [table(["WHEN", "NODE", "GPU", "WHY", "RESULT", "DETAIL"], past)]
        case [Gpu(), *_] if view == "health":
            return [table(["NODE", "GPU", "HEALTH", "TEMP", "PULSED", "DETAIL"], map(_health_row, data))]
        case [Gpu(), *_]:
            return [table(["NODE", "GPU", "MODEL", "USE", "MEMORY", "STATE", "REASON"], map(gpu_row, data))]
        case [Claim(), *_]:
            rows = ([it.id, it.user, it.pid, _ago(it.since), _numbers(it.gpus)] for it in data)
            return [table(["ID", "USER", "PID", "HELD FOR", "GPUS"], rows)]
    return ["none"]


def _numbers(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def _ago(moment: float) -> str:
    return format_duration(time.time() - moment)


def date_and_time(moment: float | None) -> str | None:
    return None if moment is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _ran_for(attempt: Attempt) -> str | None:
    return (
        format_duration((attempt.ended_at or time.time()) - attempt.started_at)
        if attempt.started_at
        else None
    )


def job_name(job: Job) -> str:
    return job.name or " ".join([job.command[0].rpartition("/")[2], *job.command[1:]] if job.command else "-")


def _job_row(job: Job) -> list[object]:
    name = Text(inert(job_name(job)))
    name.truncate(_COMMAND_COLUMNS, overflow="ellipsis")
    last = job.attempts[-1] if job.attempts else None
    return [
        f"{job.id}[{job.array.size}]" if job.array else job.id,
        state(job.state),
        last.number if last else None if job.array else 0,
        _ran_for(last) if last else None,
        name,
        job.reason,
    ]


def _job(job: Job) -> list[Table | str]:
    needs = [
        _layout(job.layout) if job.layout else plural(job.gpus, "GPU"),
        job.gpu_model,
        job.gpu_memory_bytes and f"{format_size(job.gpu_memory_bytes)} free",
    ]
    facts = {
        "state": state(job.state),
        "reason": job.reason,
        "exit code": job.exit_code,
        "name": job.name,
        "user": job.user,
        "owner label": job.owner,
        "command": shlex.join(job.command) or None,
        "folder": job.cwd,
        "variables": ", ".join(job.env) or None,
        "needs": ", ".join(str(need) for need in needs if need) if job.command else None,
        "tasks": job.array and f"{job.array.indices[:200]}; see: sublet jobs --array {job.id}",
        "at once": job.array and job.array.limit,
        "after": ", ".join(job.after) or None,
        "priority": job.priority or None,
        "key": job.key,
        "checkpoint": job.checkpoint
        and f"{format_size(job.checkpoint.size_bytes)}, from attempt {job.checkpoint.attempt}",
        "time limit": format_duration(job.ttl_seconds) if job.ttl_seconds else None,
        "retries": f"{job.retries_used} of {job.retries} used" if job.retries else None,
        "submitted": date_and_time(job.submitted_at),
        "ended": date_and_time(job.ended_at),
        "trace": trace_id(job.traceparent),
    }
    parts: list[Table | str] = [
        table(["JOB", job.id], (fact for fact in facts.items() if fact[1] is not None))
    ]
    if job.attempts:
        parts += ["", table(["TRY", "STATUS", "TIME", "WHERE", "END"], map(_attempt_row, job.attempts))]
    if job.attempts and (last := job.attempts[-1].parts):
        rows = ([it.node, _numbers(it.gpus), it.cores, sweeps.as_text(it.ranks)] for it in last)
        parts += ["", table(["NODE", "GPUS", "CORES", "RANKS"], rows)]
    return parts


def _layout(layout: Layout) -> str:
    usual = Layout()
    given = {name: getattr(layout, name) for name in Layout.__struct_fields__}
    return ", ".join(
        f"{name} = {value}"
        for name, value in given.items()
        if name == "cpu_processes" or value != getattr(usual, name)
    )


def gpu_hours(value: float) -> str:
    return f"{value:,.0f} GPU-hours" if value >= 100 else f"{value:.3g} GPU-hours"


def _replay(result: Replay) -> list[Table | str]:
    def hours(value: float | None) -> str | None:
        return None if value is None else format_duration(value * 3600)

    facts = {
        "idle": f"{gpu_hours(result.idle_gpu_hours)}, on {plural(result.gpus, 'GPU')} in {hours(result.hours)}",
        "completed": gpu_hours(result.completed_gpu_hours),
        "wasted": f"{gpu_hours(result.wasted_gpu_hours)}, in {plural(result.evictions, 'eviction')}",
        "mean turnaround": hours(result.mean_turnaround_hours),
    }
    rows = (
        [format_duration(it.length_seconds), it.submitted, it.completed, hours(it.mean_turnaround_hours)]
        for it in result.lengths
    )
    heading = ["POLICY", f"{result.policy}, at load {result.load:g}"]
    return [
        table(heading, facts.items()),
        "",
        table(["LENGTH", "SUBMITTED", "COMPLETED", "TURNAROUND"], rows),
    ]


def _plan(plan: Plan) -> list[Table | str]:
    ranks = f"{plural(plan.ranks, 'MPI rank' if plan.mpi else 'rank')} of {plural(plan.threads_per_process, 'thread')}"
    total = f"{ranks}: {plural(plan.cores, 'core')} and {plural(plan.gpus, 'GPU')}, on {plural(plan.nodes, 'node')}"
    rows = ([number, it.cores, it.gpus, sweeps.as_text(it.ranks)] for number, it in enumerate(plan.per_node))
    parts: list[Table | str] = [total, "", table(["NODE", "CORES", "GPUS", "RANKS"], rows)]
    if not all(it.gpus for it in plan.per_node):
        parts += [
            "",
            "A node with no GPU in use still holds one, since cores are lent only along with a GPU.",
        ]
    return parts


def _attempt_row(attempt: Attempt) -> list[object]:
    back = f"; handed back in {format_duration(attempt.handback_seconds)}" if attempt.handback_seconds else ""
    return [
        attempt.number,
        state(attempt.status),
        _ran_for(attempt),
        attempt.place,
        attempt.detail + back or None,
    ]


def _explanation(why: Explanation) -> list[Table | str]:
    parts: list[Table | str] = [f"job {why.id} is {why.state}: {why.reason}"]
    if why.gpus:
        rows = ([it.node, it.index, it.obstacle or "is free"] for it in why.gpus)
        parts += ["", table(["NODE", "GPU", "FOR THIS JOB, IT"], rows)]
    return parts


def gpu_row(gpu: Gpu) -> list[object]:
    used, total = gpu.memory_used_bytes, gpu.memory_total_bytes
    memory = None if used is None or total is None else f"{used / 2**30:.0f}/{total / 2**30:.0f} GiB"
    use = None if gpu.utilization_pct is None else f"{gpu.utilization_pct}%"
    model = gpu.model and gpu.model.removeprefix("NVIDIA ")
    shown_only = "".join(
        f"; not enforced: {it.text}" for it in gpu.health.faults[:1] if not gpu.health.quarantine
    )
    return [gpu.node, gpu.index, model, use, memory, state(gpu.state), gpu.reason + shown_only]


def _finding(gpu: GpuPulse) -> str:
    return f"{gpu.reason}: {gpu.detail}" if gpu.reason else gpu.detail


def _pulse_row(gpu: GpuPulse) -> list[object]:
    speeds = [it.gb_per_second or 0 for it in gpu.copies]
    model = gpu.model and gpu.model.removeprefix("NVIDIA ")
    return [
        gpu.index,
        model,
        state(gpu.outcome),
        f"{median(speeds):.3g} GB/s" if speeds else None,
        _finding(gpu),
    ]


def _health_row(gpu: Gpu) -> list[object]:
    health, last = gpu.health, gpu.health.last_pulse
    clears = {
        "passes": "clears by itself",
        "reset": "clears after a reset",
        "person": "until cleared by hand",
    }
    details = [f"{it.text} ({clears[it.clears] if it.enforced else 'not enforced'})" for it in health.faults]
    if last and not details:
        how = {
            "passed": "",
            "failed": "cleared since its pulse failed: ",
            "could_not_run": "the pulse could not run: ",
        }
        details.append(how[last.outcome] + last.detail)
    word = "quarantined" if health.quarantine else "suspect" if health.faults else "ok"
    if gpu.state == "unknown":
        word, details = "unknown", [gpu.reason, *details]
    return [
        gpu.node,
        gpu.index,
        state(word),
        None if health.temperature_c is None else f"{health.temperature_c} °C",
        f"{_ago(last.at)} ago" if last else None,
        "; ".join([*details, *health.notes]) or None,
    ]


def _services(status: Status) -> Table:
    rows = (
        [it.name, it.node, it.pid, state("running" if it.running else "down"), it.restarts, it.metrics_url]
        for it in status.services
    )
    return table(["SERVICE", "NODE", "PID", "STATE", "RESTARTS", "METRICS"], rows)
