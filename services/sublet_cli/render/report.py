"""The savings report and a replay's result, as text for a person."""

from rich.table import Table

from sublet.contracts.accounting import Hours, Report
from sublet.contracts.placement import Replay
from sublet.units import format_duration, plural
from sublet_cli.render.tables import comma_separated, date_and_time, table


def parts(report: Report) -> list[Table | str]:
    priced = report.price is not None
    # A cluster that is minutes old has only thousandths of an hour to show.
    idle_hours = report.total.idle_gpu_hours or 0
    places = 1 if idle_hours >= 100 else 2 if idle_hours >= 1 else 4

    def lending(it: Hours) -> list[str]:
        hours = (it.lent_gpu_hours, it.useful_gpu_hours, it.wasted_gpu_hours)
        cells = [f"{value:,.{places}f}" for value in hours]
        return [*cells, f"{it.useful_value or 0:,.2f}"] if priced else cells

    def node(it: Hours) -> list[object]:
        idle = (f"{value or 0:,.{places}f}" for value in (it.idle_gpu_hours, it.harvestable_gpu_hours))
        label = " (simulated)" if it.simulated and it is not report.total else ""
        return [it.name + label, it.gpus, *idle, *lending(it)]

    lent = ["LENT", "USEFUL", "WASTED", "SAVED"] if priced else ["LENT", "USEFUL", "WASTED"]
    sections: list[Table | str] = [
        f"GPU-hours from {date_and_time(report.since)} to {date_and_time(report.until)}",
        table(["NODE", "GPUS", "IDLE", "HARVESTABLE", *lent], map(node, (*report.nodes, report.total))),
    ]
    if report.users:
        sections.append(table(["USER", *lent], ([it.name, *lending(it)] for it in report.users)))
    sections += _handbacks(report) if report.handbacks else ["No owner had to take a GPU back from a guest."]
    if report.needless:
        rows = ([it.program, it.node, it.times, it.guests_evicted] for it in report.needless)
        sections.append(table(["STARTED CUDA, SEEN ON NO GPU", "NODE", "TIMES", "GUESTS EVICTED"], rows))
    spaced: list[Table | str] = [part for section in sections for part in ("", section)][1:]
    if priced or report.notes:
        spaced.append("")
    if priced:
        spaced.append(
            f"At {report.price:,.2f} a GPU-hour, useful work saved {report.total.useful_value:,.2f}. "
            f"All the harvestable hours were worth {report.total.harvestable_value:,.2f}."
        )
    return [*spaced, *report.notes]


def _handbacks(report: Report) -> list[Table]:
    each = []
    for it in report.handbacks:
        gpus = comma_separated(it.gpus)
        each.append([date_and_time(it.at), it.node, gpus, it.job_id, it.user, it.signal, _took(it.seconds)])
    summed = (
        [it.signal, it.count, _took(it.median_seconds), _took(it.slowest_seconds)]
        for it in report.handback_times
    )
    return [
        table(["HANDED BACK", "NODE", "GPUS", "JOB", "USER", "SIGNAL", "TOOK"], each),
        table(["SIGNAL", "HAND-BACKS", "MEDIAN", "SLOWEST"], summed),
    ]


def _took(seconds: float | None) -> str:
    return "not confirmed" if seconds is None else format_duration(seconds)


def gpu_hours(value: float) -> str:
    return f"{value:,.0f} GPU-hours" if value >= 100 else f"{value:.3g} GPU-hours"


def replay_settings(result: Replay) -> str:
    every = result.checkpoint_seconds
    checkpoints = f", with a checkpoint every {format_duration(every)}" if every else ""
    return f"at load {result.load:g}{checkpoints}"


def replay_table(result: Replay) -> list[Table | str]:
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
    heading = ["POLICY", f"{result.policy}, {replay_settings(result)}"]
    return [
        table(heading, facts.items()),
        "",
        table(["LENGTH", "SUBMITTED", "COMPLETED", "TURNAROUND"], rows),
    ]
