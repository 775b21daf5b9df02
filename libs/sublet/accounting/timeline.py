"""What each GPU was doing over a period, from the sensors' events. Those do not include leases."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from sublet.contracts.accounting import Transition
from sublet.contracts.gpus import Gpu, GpuState

Place = tuple[str, int]
Span = tuple[float, float]

_IDLE_STATES = ("idle", "harvestable")


class Stretch(NamedTuple):
    start: float
    end: float
    state: GpuState


class Timeline(NamedTuple):
    since: float
    until: float
    # By node and GPU index, in order. Time in which a GPU's state is unknown has no stretch.
    stretches: dict[Place, list[Stretch]]
    simulated_nodes: frozenset[str]
    # The time of the oldest event that is kept.
    recorded_since: float
    # How many GPUs were idle when they stopped reporting. The length of that last stretch is unknown.
    cut_short: int
    # When each GPU's own events say that it was not idle, in order. This includes when its sensor was down.
    not_idle: dict[Place, list[Span]]


def of_fleet(
    transitions: Iterable[Transition],
    gpus: Iterable[Gpu],
    since: float,
    until: float,
    recorded_since: float | None = None,
) -> Timeline:
    """Build the timeline. For only a part of the fleet, pass the whole fleet's `recorded_since`."""
    current = {(it.node, it.index): it for it in gpus}
    events: dict[Place, list[Transition]] = {place: [] for place in current}
    for event in transitions:
        events.setdefault((event.node, event.index), []).append(event)
    if recorded_since is None:
        recorded_since = min((own[0].at for own in events.values() if own), default=until)
    stretches = {
        place: [
            Stretch(max(start, since), min(end, until), state)
            for start, end, state in _stretches(own, current.get(place), recorded_since, until)
            if min(end, until) > max(start, since) and state != "unknown"
        ]
        for place, own in sorted(events.items())
    }
    last_of_silent = (
        own[-1]
        for place, own in events.items()
        if own and (current[place].state == "unknown" if place in current else own[-1].at >= since)
    )
    return Timeline(
        since,
        until,
        {place: own for place, own in stretches.items() if own or place in current},
        frozenset(it.node for it in current.values() if it.simulated),
        recorded_since,
        sum(it.state in _IDLE_STATES for it in last_of_silent),
        {place: _not_idle(own, until) for place, own in events.items()},
    )


def _not_idle(events: Sequence[Transition], now: float) -> list[Span]:
    times = accumulate([*(it.at for it in events), now], max)  # a node's clock may have been set back
    return [span for it, span in zip(events, pairwise(times), strict=True) if it.state not in _IDLE_STATES]


def _stretches(
    events: Sequence[Transition], gpu: Gpu | None, recorded_since: float, now: float
) -> Iterator[Stretch]:
    """Yield one GPU's stretches. If it no longer reports, the last is left out, since its end is unknown."""
    if gpu and gpu.state != "unknown":
        latest = Transition(gpu.node, gpu.index, now, gpu.unlent_state, gpu.idle_seconds)
        events = [*(events or [_unchanged_since(latest, recorded_since)]), latest]
    if not events:
        return
    start, state = events[0].at, events[0].state
    if idle_seconds := events[0].idle_seconds:
        yield Stretch(start - idle_seconds, start, "idle")
    for event in events[1:]:
        end = max(event.at, start)  # a node's clock may have been set back
        yield Stretch(start, end, state)
        start, state = end, event.state


def _unchanged_since(latest: Transition, recorded_since: float) -> Transition:
    """Date a GPU's state when it has no events: from `recorded_since`, or when it became idle if that is later."""
    if latest.idle_seconds is None:
        return replace(latest, at=recorded_since)
    unchanged = min(latest.at - recorded_since, latest.idle_seconds)
    return replace(latest, at=latest.at - unchanged, idle_seconds=latest.idle_seconds - unchanged)
