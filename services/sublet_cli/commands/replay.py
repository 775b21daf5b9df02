"""`sublet export-trace` and `sublet replay`, which try placement on a record of owners' activity."""

import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import sublet
from sublet import console
from sublet.accounting import owner_activity
from sublet.contracts.placement import Declared, PolicyName
from sublet.errors import SubletError
from sublet.units import format_duration
from sublet_cli import output
from sublet_cli.commands.arguments import JsonFlag, duration
from sublet_cli.commands.report import Since, period


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise SubletError(f"cannot write {path}: {error.strerror}") from None


def replay(
    trace: Annotated[Path, Parameter(help="When owners held their GPUs, in CSV from sublet export-trace.")],
    /,
    *,
    policy: Annotated[
        PolicyName, Parameter(help="The rule that decides which job gets which GPU.")
    ] = "survival",
    load: Annotated[float, Parameter(help="Work submitted, as a fraction of the idle GPU-hours.")] = 0.8,
    warmup: Annotated[
        str, Parameter(metavar="DURATION", help="Learn from this much of the trace, and do not score it.")
    ] = "0",
    seed: Annotated[int, Parameter(help="The seed for the jobs' random arrivals.")] = 1,
    declared: Annotated[Declared, Parameter(help="What jobs declare about their run times.")] = "exact",
    idle_window: Annotated[
        str, Parameter(metavar="DURATION", help="How long a GPU must be idle before it is lent.")
    ] = "5m",
    checkpoint_every: Annotated[
        str | None,
        Parameter(metavar="DURATION", help="Jobs save their work this often, and resume after an eviction."),
    ] = None,
    chart: Annotated[Path | None, Parameter(metavar="FILE.svg", help="Also draw a chart.")] = None,
    json: JsonFlag = False,
) -> None:
    """Simulate lending on a trace of owners' activity. It needs no cluster.

    Jobs of 10 minutes, 1 hour and 4 hours arrive at random, and are placed by the scheduler's own code.
    """
    from sublet_scheduler.placement.simulator import Settings, replay

    if not 0.001 <= load <= 10:
        raise SubletError("--load must be from 0.001 to 10; 0.8 offers work for 80% of the idle time")
    if chart and chart.suffix.lower() != ".svg":
        raise SubletError("the chart is SVG; give --chart a name that ends in .svg")
    every = None if checkpoint_every is None else duration("--checkpoint-every", checkpoint_every)
    if every is not None and every < 1:
        raise SubletError(
            "--checkpoint-every must be at least 1s; write it like 10m, or leave it out for jobs that save nothing"
        )
    window = duration("--idle-window", idle_window)
    settings = Settings(policy, load, duration("--warmup", warmup), seed, declared, window, every)
    recorded = owner_activity.read(trace)
    if settings.warmup_seconds >= recorded.seconds:
        raise SubletError(f"{trace} covers only {format_duration(recorded.seconds)}; give a shorter --warmup")
    try:
        result, course = replay(recorded, settings)
    except ValueError as error:
        raise SubletError(f"{trace}: {error}") from None
    if chart:
        from sublet_cli.render import charts

        _write(chart, charts.replay(trace.name, result, course))
    output.show(result, json)
    if not any(it.submitted for it in result.lengths):
        console.note("no guest arrived: the trace has too little idle time for this load; record a few days")


async def export_trace(
    file: Annotated[Path | None, Parameter(help="Where to write. Default: standard output.")] = None,
    /,
    *,
    since: Since = "30d",
) -> None:
    """Write when owners held their GPUs, as CSV for sublet replay. It works on a cluster that only observes."""
    seconds = period(since)
    async with sublet.AsyncClient() as client:
        events, gpus, now = await client.transitions(), await client.gpus(), time.time()
    if not gpus:
        raise SubletError("no node has reported any GPUs yet; see: sublet status")
    text = owner_activity.as_csv(owner_activity.from_events(events, gpus, now - seconds, now))
    if file:
        _write(file, text)
    else:
        print(text, end="")
