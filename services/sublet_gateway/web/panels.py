"""The data that each panel of the page is sent, cut down to what it draws."""

import shlex
from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec.structs import replace

from sublet.accounting import lent_time
from sublet.accounting.timeline import Timeline
from sublet.contracts.accounting import Report, Use
from sublet.contracts.base import trace_id
from sublet.contracts.gpus import Gpu
from sublet.contracts.health import Pulse
from sublet.contracts.jobs import Job

# A fleet this small has every GPU on the timeline. A larger one has one node's.
_TIMELINE_GPUS = 32
_ROWS = 50
_TITLE_CHARACTERS = 200
_SLICES = 1000

# Start, end, a GPU's state or a loan's outcome, and the job if there is one.
_Span = tuple[float, float, str, str]


class Fleet:
    """One listing of the GPUs."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.gpus = gpus
        self.nodes = {name: list(own) for name, own in groupby(gpus, lambda it: it.node)}
        self.layout = [(name, len(own), any(it.simulated for it in own)) for name, own in self.nodes.items()]
        # One letter a GPU, since no two states have the same first letter.
        self.states = "".join(it.state[0] for it in gpus)
        self.unwell = [it for it in gpus if it.health.faults or it.state == "quarantined"]

    @property
    def small(self) -> bool:
        return len(self.gpus) <= _TIMELINE_GPUS

    def in_focus(self, node: str) -> Sequence[Gpu]:
        return self.gpus if self.small else self.nodes.get(node) or next(iter(self.nodes.values()))


def job_row(job: Job) -> dict[str, object]:
    last = job.attempts[-1] if job.attempts else None
    return {
        "id": job.id,
        "title": job.name or shlex.join(job.command)[:_TITLE_CHARACTERS],
        "user": job.user,
        "state": job.state,
        "reason": job.reason,
        "unsaved": job.unsaved,
        "tasks": job.array and job.array.size,
        "tries": last.number if last else 0,
        "started_at": last and last.started_at,
        "ended_at": last and last.ended_at,
    }


def job_detail(job: Job) -> dict[str, object]:
    return job_row(job) | {
        "command": shlex.join(job.command),
        "submitted_at": job.submitted_at,
        "exit_code": job.exit_code,
        "keep": job.keep,
        "snapshot": job.snapshot
        and {name: getattr(job.snapshot, name) for name in ("saved_at", "size_bytes", "file_count")},
        "kept_until": job.files and job.files.kept_until,
        "trace_id": trace_id(job.traceparent),
        "attempts": [
            {
                "number": it.number,
                "status": it.status,
                "place": it.place,
                "detail": it.detail,
                "started_at": it.started_at,
                "ended_at": it.ended_at,
                "handback_seconds": it.handback_seconds,
            }
            for it in job.attempts
        ],
    }


def lanes(timeline: Timeline, gpus: Iterable[Gpu], uses: Iterable[Use]) -> dict[str, object]:
    """A lane for each GPU. Stretches are its states, and guests are drawn over them."""
    nodes = {node for node, _ in timeline.stretches}
    loans = lent_time.by_gpu(timeline, (it for it in uses if it.node in nodes))
    guests = {
        place: [(it.start, it.end, it.outcome, it.use.job_id) for it in loans.get(place, ())]
        for place in timeline.stretches
    }
    starts = [own[0].start for own in timeline.stretches.values() if own]
    began = min(starts + [own[0][0] for own in guests.values() if own], default=timeline.since)
    finest = (timeline.until - began) / _SLICES
    return {
        "since": began,
        "until": timeline.until,
        "lanes": [
            {
                "gpu": gpu,
                "stretches": _join_short(
                    ((*it, "") for it in timeline.stretches[gpu.node, gpu.index]), finest
                ),
                "guests": _join_short(guests[gpu.node, gpu.index], finest),
            }
            for gpu in gpus
        ],
    }


def _join_short(spans: Iterable[_Span], finest: float) -> list[_Span]:
    """Join neighbours too short to draw apart. A joined span names no job, and still shows an eviction or quarantine."""
    drawn: list[_Span] = []
    for span in spans:
        if drawn and span[1] - drawn[-1][0] < finest:
            start, _, kind, _ = drawn[-1]
            drawn[-1] = start, span[1], kind if kind in ("evicted", "quarantined") else span[2], ""
        else:
            drawn.append(span)
    return drawn


def hours(report: Report) -> Report:
    """The whole report's totals, with only the first rows of each table."""
    return replace(
        report,
        nodes=(),
        users=tuple(sorted(report.users, key=lambda it: -it.lent_gpu_hours)[:_ROWS]),
        handbacks=report.handbacks[-_ROWS:],
    )


def health(fleet: Fleet, pulses: Sequence[Pulse]) -> dict[str, object]:
    past = [
        (pulse.at, pulse.node, it.index, pulse.trigger, it.outcome, it.detail)
        for pulse in pulses[-_ROWS:]
        for it in reversed(pulse.gpus)
    ]
    return {
        "unwell_count": len(fleet.unwell),
        "unwell": [
            (
                it.node,
                it.index,
                "quarantined" if it.state == "quarantined" else "suspect",
                "; ".join(fault.text for fault in it.health.faults) or it.reason,
            )
            for it in fleet.unwell[:_ROWS]
        ],
        "pulses": past[::-1][:_ROWS],
    }
