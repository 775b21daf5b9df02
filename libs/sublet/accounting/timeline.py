"""What each GPU was doing over a period, from the sensors' events. Leases are not events, and are not here."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sublet.contracts.accounting import Transition
from sublet.contracts.gpus import Gpu, GpuState

Place = tuple[str, int]


class Stretch(NamedTuple):
    start: float
    end: float
    state: GpuState


class Timeline(NamedTuple):
    since: float
    until: float
    # By node and index. In order, and with no stretch for time of which nothing is known.
    stretches: dict[Place, list[Stretch]]
    simulated_nodes: frozenset[str]
    # When the oldest event that is kept came.
    recorded_since: float
    # How many GPUs were idle when they fell silent. Nobody knows how long that last stretch was.
    cut_short: int


def of_fleet(
    transitions: Iterable[Transition],
    gpus: Iterable[Gpu],
    since: float,
    until: float,
    recorded_since: float | None = None,
) -> Timeline:
    """For a part of the fleet, give the whole's `recorded_since`."""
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
        sum(it.state in ("idle", "harvestable") for it in last_of_silent),
    )


def _stretches(
    events: Sequence[Transition], gpu: Gpu | None, recorded_since: float, now: float
) -> Iterator[Stretch]:
    """The last event holds until now only if the GPU still reports: nobody knows when a silent one stopped."""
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
    """A GPU of which no event is kept has been as it is for as long as any are, or as its idle clock allows."""
    if latest.idle_seconds is None:
        return replace(latest, at=recorded_since)
    unchanged = min(latest.at - recorded_since, latest.idle_seconds)
    return replace(latest, at=latest.at - unchanged, idle_seconds=latest.idle_seconds - unchanged)
