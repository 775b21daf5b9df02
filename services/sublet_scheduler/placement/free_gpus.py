"""The GPUs that could be lent now, in order of how long they have been idle."""

import bisect
from collections.abc import Iterable, Iterator
from itertools import chain

from sublet_scheduler.placement.choose import GpuOffer

# A GPU's key is the time since when it has been idle, its node's name, and its index.
Key = tuple[float, str, int]


class FreeGpus:
    def __init__(self) -> None:
        self._ranked: list[Key] = []
        self._offers: dict[Key, GpuOffer] = {}

    def __len__(self) -> int:
        return len(self._ranked)

    def __iter__(self) -> Iterator[GpuOffer]:
        return map(self._offers.__getitem__, self._ranked)

    def add(self, key: Key, offer: GpuOffer) -> None:
        if key not in self._offers:
            bisect.insort(self._ranked, key)
        self._offers[key] = offer

    def discard(self, key: Key) -> None:
        if self._offers.pop(key, None):
            del self._ranked[bisect.bisect_left(self._ranked, key)]

    def aged(self, order: Iterable[tuple[float, float]], now: float) -> list[range]:
        """For each range of idle ages, given from older to younger, the positions of the GPUs in it."""
        ranked, found = self._ranked, []
        for older, younger in order:
            end = bisect.bisect_left(ranked, (now - younger,)) if younger else len(ranked)
            if span := range(bisect.bisect_left(ranked, (now - older,)), end):
                found.append(span)
        return found

    def since(self, position: int) -> float:
        return self._ranked[position][0]

    def at(self, positions: Iterable[range]) -> Iterator[GpuOffer]:
        return map(self._offers.__getitem__, map(self._ranked.__getitem__, chain.from_iterable(positions)))
