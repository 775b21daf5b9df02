"""When each GPU was lent, and what came of that time, from the records of attempts."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

from sublet.accounting.timeline import Place, Span, Timeline
from sublet.contracts.accounting import Use, UseOutcome

# An evicted attempt's time is `saved` up to its newest saved work, and `evicted` after that.
LoanOutcome = UseOutcome | Literal["saved"]


class Loan(NamedTuple):
    """A time in which one attempt had one GPU."""

    start: float
    end: float
    outcome: LoanOutcome
    use: Use


def by_gpu(timeline: Timeline, uses: Iterable[Use]) -> dict[Place, list[Loan]]:
    """Each GPU's loans within the timeline's period. They are in order, and do not overlap."""
    ran = defaultdict[Place, list[Use]](list)
    for use in sorted(uses, key=lambda it: (it.started_at, _end(it, timeline))):
        for index in use.gpus:
            ran[use.node, index].append(use)
    loans = {
        place: [
            Loan(max(start, timeline.since), min(end, timeline.until), outcome, use)
            for start, end, outcome, use in _loans(own, timeline, timeline.not_idle.get(place, ()))
            if end >= timeline.since and start <= timeline.until
        ]
        for place, own in ran.items()
    }
    return {place: own for place, own in loans.items() if own}


def _end(use: Use, timeline: Timeline) -> float:
    """The two times of a use may come from different clocks, so its end may seem to be before its start."""
    return max(timeline.until if use.ended_at is None else use.ended_at, use.started_at)


def _loans(uses: Sequence[Use], timeline: Timeline, not_idle: Sequence[Span]) -> Iterator[Loan]:
    for use, following in zip_longest(uses, uses[1:]):
        start, end = use.started_at, _end(use, timeline)
        if following:  # a GPU has one lease at a time, whatever the clocks say
            end = min(end, following.started_at)
        if use.outcome == "evicted" and use.saved_at is not None and use.saved_at > start:
            saved_at = min(use.saved_at, end)
            yield Loan(start, saved_at, "saved", use)
            start = saved_at
        # A lost attempt's end is only when the loss was noticed. The sensor may know that it had ended before.
        for span in without((start, end), not_idle) if use.lost else [(start, end)]:
            yield Loan(*span, use.outcome, use)


def without(span: Span, holes: Sequence[Span] | Sequence[Loan]) -> Iterator[Span]:
    """The parts of a span that are in no hole. The holes must be in order, and must not overlap."""
    start, end = span
    at = bisect_right(holes, start, key=lambda it: it[1])
    while at < len(holes) and holes[at][0] < end:
        if holes[at][0] > start:
            yield start, holes[at][0]
        start, at = holes[at][1], at + 1
    if start < end:
        yield start, end
