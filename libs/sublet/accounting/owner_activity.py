"""A trace: when each GPU's owner held it. On disk it is CSV, with the columns `node,gpu,start_s,end_s`."""

import csv
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sublet.contracts.accounting import Transition
from sublet.contracts.gpus import Gpu
from sublet.errors import SubletError
from sublet.formats import csv_tables

_COLUMNS = ("node", "gpu", "start_s", "end_s")
_MAX_SECONDS = 10 * 365 * 86400
# An owner who shows only by restarting the idle clock counts for this long.
_GLIMPSE_SECONDS = 1.0

Spans = list[tuple[float, float]]


class OwnerActivity(NamedTuple):
    # For each node and index, in order and apart.
    busy: dict[tuple[str, int], Spans]
    seconds: float


def _merged(spans: Spans) -> Spans:
    merged: Spans = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif end > start:
            merged.append((start, end))
    return merged


def read(path: Path) -> OwnerActivity:
    """A row of no length only declares a GPU, or how long the trace is."""
    busy: dict[tuple[str, int], Spans] = {}
    for where, (node, *cells) in csv_tables.read_rows(path, "trace", _COLUMNS):
        index, start, end = (_number(where, *it) for it in zip(_COLUMNS[1:], cells, strict=True))
        if not (node and start <= end):
            raise SubletError(f"{where}: it needs a node, and a start_s that is not after its end_s")
        busy.setdefault((node, int(index)), []).append((start, end))
    seconds = max((end for spans in busy.values() for _, end in spans), default=0)
    if not seconds:
        raise SubletError(f"{path} covers no time; end it with a row like n1,0,86400,86400")
    return OwnerActivity({gpu: _merged(spans) for gpu, spans in sorted(busy.items())}, seconds)


def _number(where: str, column: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if 0 <= value <= _MAX_SECONDS and (column != "gpu" or value.is_integer()):
        return value
    wanted = "an index, like 0" if column == "gpu" else "seconds from the trace's start, like 3600.5"
    raise SubletError(f"{where}: {column} is {text[:40]!r}; write {wanted}")


def as_csv(trace: OwnerActivity) -> str:
    rows = [(*gpu, *span) for gpu, spans in trace.busy.items() for span in spans or [(0, 0)]]
    rows += [(*gpu, trace.seconds, trace.seconds) for gpu in [*trace.busy][:1]]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows(
        (csv_tables.as_cell(node), index, f"{start:.3f}", f"{end:.3f}") for node, index, start, end in rows
    )
    return text.getvalue()


def from_events(
    transitions: Iterable[Transition], gpus: Iterable[Gpu], since: float, now: float
) -> OwnerActivity:
    """Whatever kept a GPU from being lent counts as its owner, and so does the time before it was first seen.

    It begins no sooner than the oldest event, since an idle clock that is older says nothing of the other GPUs.
    """
    events: dict[tuple[str, int], list[Transition]] = {}
    for event in transitions:
        events.setdefault((event.node, event.index), []).append(event)
    began = max(since, min((own[0].at for own in events.values()), default=since))
    current = {(it.node, it.index): it for it in gpus}
    for place in events.keys() | current.keys():
        own, it = events.setdefault(place, []), current.get(place)
        if it and it.state != "unknown":
            own.append(Transition(*place, now, it.state, it.idle_seconds))
        else:  # nobody knows when it fell silent
            own.append(Transition(*place, own[-1].at if own else now, "unknown", None))
    busy = {}
    for gpu, own in sorted(events.items()):
        spans: Spans = []
        busy_since: float | None = -math.inf
        idle_since = -math.inf
        for event in own:
            if event.idle_seconds is None:
                busy_since = event.at if busy_since is None else busy_since
                continue
            left = event.at - event.idle_seconds
            if busy_since is not None or left > idle_since + 2 * _GLIMPSE_SECONDS:
                start = left - _GLIMPSE_SECONDS if busy_since is None else busy_since
                spans.append((start, max(left, min(start + _GLIMPSE_SECONDS, event.at))))
            busy_since, idle_since = None, left
        spans += [] if busy_since is None else [(busy_since, now)]
        # GPUs are first seen a moment apart, which is no owner.
        spans = [(start, end) for start, end in spans if start >= began or end > began + _GLIMPSE_SECONDS]
        busy[gpu] = _merged([(max(start - began, 0), min(end, now) - began) for start, end in spans])
    return OwnerActivity(busy, now - began)
