"""Builds the savings report, by summing the GPUs' timeline and the attempts that ran in it."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from statistics import median
from typing import get_args

from msgspec.structs import asdict, replace

from sublet.accounting import lent_time
from sublet.accounting.timeline import Timeline
from sublet.contracts.accounting import Handback, HandbackTimes, Hours, NeedlessProgram, Report
from sublet.contracts.gpus import NeedlessEviction
from sublet.contracts.leases import OwnerSignal
from sublet.contracts.scheduler_api import Caller, Uses
from sublet.formats.csv_tables import as_cell
from sublet.units import format_duration, plural

# GPU-seconds, by a loan's outcome, or by the state of a GPU that was not lent.
_Seconds = defaultdict[str, float]


def build(
    timeline: Timeline,
    uses: Uses,
    caller: Caller,
    price: float | None = None,
    needless: Sequence[NeedlessEviction] = (),
) -> Report:
    total: _Seconds = defaultdict(float)
    nodes: defaultdict[str, _Seconds] = defaultdict(lambda: defaultdict(float))
    users: dict[str, _Seconds] = {it.user: defaultdict(float) for it in uses.uses}
    loans = lent_time.by_gpu(timeline, uses.uses)
    sizes = Counter(node for node, _ in timeline.stretches.keys() | loans.keys())
    for (node, index), stretches in timeline.stretches.items():
        for stretch in stretches:
            for start, end in lent_time.without((stretch.start, stretch.end), loans.get((node, index), ())):
                for seconds in (total, nodes[node]):
                    seconds[stretch.state] += end - start
    for (node, _), own in loans.items():
        for loan in own:
            for seconds in (total, nodes[node], users[loan.use.user]):
                seconds[loan.outcome] += loan.end - loan.start
    handbacks = _handbacks(uses, timeline.since)
    gaps = tuple(_gaps(timeline, uses))
    notes = list(gaps)
    if not caller.admin:
        notes.append(f"Lent hours and hand-backs are only those of {caller.user}'s jobs.")
    if simulated := timeline.simulated_nodes:
        notes.append("These figures include simulated GPUs.")
    return Report(
        since=timeline.since,
        until=timeline.until,
        user=None if caller.admin else caller.user,
        price=price,
        total=_gpu_hours("total", total, price, sizes.total(), bool(simulated)),
        nodes=tuple(
            _gpu_hours(name, nodes[name], price, sizes[name], name in simulated) for name in sorted(sizes)
        ),
        users=tuple(_lent_hours(name, seconds, price) for name, seconds in sorted(users.items())),
        handback_times=tuple(_handback_times(handbacks)),
        handbacks=handbacks,
        complete=not gaps,
        notes=tuple(notes),
        needless=_by_program(needless),
    )


def _lent_hours(name: str, seconds: _Seconds, price: float | None) -> Hours:
    useful = (seconds["succeeded"] + seconds["saved"]) / 3600
    wasted = seconds["evicted"] / 3600
    return Hours(
        name=name,
        lent_gpu_hours=useful + wasted + (seconds["running"] + seconds["stopped"]) / 3600,
        useful_gpu_hours=useful,
        wasted_gpu_hours=wasted,
        useful_value=None if price is None else useful * price,
    )


def _gpu_hours(name: str, seconds: _Seconds, price: float | None, gpus: int, simulated: bool) -> Hours:
    lent = _lent_hours(name, seconds, price)
    # Only a harvestable GPU is lent, so lent time is harvestable even where the sensor's events are missing.
    harvestable = seconds["harvestable"] / 3600 + lent.lent_gpu_hours
    return replace(
        lent,
        gpus=gpus,
        simulated=simulated,
        idle_gpu_hours=seconds["idle"] / 3600 + harvestable,
        harvestable_gpu_hours=harvestable,
        harvestable_value=None if price is None else harvestable * price,
    )


def _handbacks(uses: Uses, since: float) -> tuple[Handback, ...]:
    found = (
        Handback(
            at=it.ended_at,
            node=it.node,
            gpus=it.gpus,
            job_id=it.job_id,
            job_name=it.job_name,
            attempt=it.attempt,
            user=it.user,
            signal=it.owner_signal,
            seconds=it.handback_seconds,
        )
        for it in uses.uses
        if it.owner_signal and it.ended_at and it.ended_at >= since
    )
    return tuple(sorted(found, key=lambda it: it.at))


def _handback_times(handbacks: Sequence[Handback]) -> Iterator[HandbackTimes]:
    # A newer node may give a signal that this version does not know.
    for signal in dict.fromkeys([*get_args(OwnerSignal), *(it.signal for it in handbacks)]):
        if own := [it.seconds for it in handbacks if it.signal == signal]:
            times = [it for it in own if it is not None]
            yield HandbackTimes(
                signal=signal,
                count=len(own),
                unconfirmed=len(own) - len(times),
                median_seconds=median(times) if times else None,
                slowest_seconds=max(times, default=None),
            )


def _by_program(needless: Sequence[NeedlessEviction]) -> tuple[NeedlessProgram, ...]:
    guests = defaultdict[tuple[str, str], list[int]](list)
    for it in needless:
        guests[it.program, it.node].append(it.guests)
    rows = (
        NeedlessProgram(program=program, node=node, times=len(each), guests_evicted=sum(each))
        for (program, node), each in guests.items()
    )
    return tuple(sorted(rows, key=lambda it: (-it.guests_evicted, it.program, it.node)))


def _gaps(timeline: Timeline, uses: Uses) -> Iterator[str]:
    period = format_duration(timeline.until - timeline.since)
    if timeline.recorded_since > timeline.since:
        kept = format_duration(timeline.until - timeline.recorded_since)
        yield f"GPUs' history covers only the last {kept} of this {period}."
    if timeline.cut_short:
        silent = plural(timeline.cut_short, "GPU")
        yield f"{silent} fell silent while idle, so only lent hours count as idle since the last change of state."
    if uses.kept_since > timeline.since:
        kept = format_duration(timeline.until - uses.kept_since)
        yield f"Jobs' history is whole only for the last {kept} of this {period}, so more may have been lent."


def as_csv(report: Report) -> str:
    """The report as one table. The column `kind` says whether a row is the total, a node, a user or a hand-back."""
    extra = ("at", "job_id", "job_name", "attempt", "user", "gpu_indices", "signal", "handback_seconds")
    text = io.StringIO()
    writer = csv.DictWriter(text, ("kind", *Hours.__struct_fields__, *extra), lineterminator="\n")
    writer.writeheader()
    rows: list[dict[str, object]] = [
        {"kind": kind, **asdict(it)}
        for kind, each in (("total", (report.total,)), ("node", report.nodes), ("user", report.users))
        for it in each
    ]
    for it in report.handbacks:
        at = datetime.fromtimestamp(it.at, UTC).isoformat(timespec="milliseconds")
        indices = " ".join(map(str, it.gpus))
        cells = (at, it.job_id, it.job_name, it.attempt, it.user, indices, it.signal, it.seconds)
        named = dict(zip(extra, cells, strict=True))
        rows.append({"kind": "handback", "name": it.node, "gpus": len(it.gpus), **named})
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6f}"
    return as_cell(value) if isinstance(value, str) else value
