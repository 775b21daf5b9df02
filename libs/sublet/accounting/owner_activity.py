"""When each GPU's owner held it, which commands call a trace. It is saved as CSV: `node,gpu,start_s,end_s`."""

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
from sublet.units import MAX_SECONDS

_COLUMNS = ("node", "gpu", "start_s", "end_s")
# An owner whose only sign is that the idle clock restarted is taken to have held the GPU for this long.
_BRIEF_USE_SECONDS = 1.0

Spans = list[tuple[float, float]]


class OwnerActivity(NamedTuple):
    # By node and GPU index. The spans are in order, and do not overlap.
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
    """Read a trace. A row of zero length only declares a GPU, or the trace's length."""
    busy: dict[tuple[str, int], Spans] = {}
    for where, (node, *cells) in csv_tables.Table(path, "trace", _COLUMNS).rows(_COLUMNS):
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
    if 0 <= value <= MAX_SECONDS and (column != "gpu" or value.is_integer()):
        return value
    wanted = "an index, like 0" if column == "gpu" else "seconds from the trace's start, like 3600.5"
    raise SubletError(f"{where}: {column} is {text[:40]!r}; write {wanted}")


def as_csv(trace: OwnerActivity) -> str:
    rows = [(*gpu, *span) for gpu, spans in trace.busy.items() for span in spans or [(0, 0)]]
    if trace.busy:  # the last row gives the trace's length
        rows.append((*next(iter(trace.busy)), trace.seconds, trace.seconds))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for node, index, start, end in rows:
        writer.writerow((csv_tables.as_cell(node), index, f"{start:.3f}", f"{end:.3f}"))
    return text.getvalue()


def from_events(
    transitions: Iterable[Transition], gpus: Iterable[Gpu], since: float, now: float
) -> OwnerActivity:
    """Make a trace from GPUs' events. Whatever kept a GPU from being lent counts as its owner's use.

    So does the time before the GPU was first seen. The trace starts no sooner than the oldest event, since
    one GPU's older idle clock says nothing of the others.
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
        else:  # when it stopped reporting is unknown
            own.append(Transition(*place, own[-1].at if own else now, "unknown", None))
    busy = {gpu: _busy_spans(own, began, now) for gpu, own in sorted(events.items())}
    return OwnerActivity(busy, now - began)


def _busy_spans(events: Iterable[Transition], began: float, now: float) -> Spans:
    spans: Spans = []
    busy_since: float | None = -math.inf
    idle_since = -math.inf
    for event in events:
        if event.idle_seconds is None:
            busy_since = event.at if busy_since is None else busy_since
            continue
        owner_left = event.at - event.idle_seconds
        if busy_since is not None or owner_left > idle_since + 2 * _BRIEF_USE_SECONDS:
            start = owner_left - _BRIEF_USE_SECONDS if busy_since is None else busy_since
            spans.append((start, max(owner_left, min(start + _BRIEF_USE_SECONDS, event.at))))
        busy_since, idle_since = None, owner_left
    if busy_since is not None:
        spans.append((busy_since, now))
    # GPUs are first seen a moment apart, and that moment is not an owner's use.
    spans = [(start, end) for start, end in spans if start >= began or end > began + _BRIEF_USE_SECONDS]
    return _merged([(max(start - began, 0), min(end, now) - began) for start, end in spans])
