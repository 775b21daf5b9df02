"""What each GPU was doing over a period, from the sensors' events. Leases are not events, and are not here."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sublet.contracts.gpus import Gpu, GpuState
from sublet.contracts.traces import Transition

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


def of_fleet(transitions: Iterable[Transition], gpus: Iterable[Gpu], since: float, until: float) -> Timeline:
    current = {(it.node, it.index): it for it in gpus}
    events: dict[Place, list[Transition]] = {place: [] for place in current}
    for event in transitions:
        events.setdefault((event.node, event.index), []).append(event)
    stretches = {
        place: [
            Stretch(max(start, since), min(end, until), state)
            for start, end, state in _stretches(own, current.get(place), until)
            if min(end, until) > max(start, since) and state != "unknown"
        ]
        for place, own in sorted(events.items())
    }
    return Timeline(
        since,
        until,
        {place: own for place, own in stretches.items() if own or place in current},
        frozenset(it.node for it in current.values() if it.simulated),
        min((own[0].at for own in events.values() if own), default=until),
    )


def _stretches(events: Sequence[Transition], gpu: Gpu | None, now: float) -> Iterator[Stretch]:
    """The last event holds until now only if the GPU still reports: nobody knows when a silent one stopped."""
    if gpu and gpu.state != "unknown":
        events = [*events, Transition(gpu.node, gpu.index, now, gpu.unlent_state, gpu.idle_seconds)]
    if not events:
        return
    start, state = events[0].at, events[0].state
    if idle_seconds := events[0].idle_seconds:
        yield Stretch(start - idle_seconds, start, "idle")
    for event in events[1:]:
        end = max(event.at, start)  # a node's clock may have been set back
        yield Stretch(start, end, state)
        start, state = end, event.state
