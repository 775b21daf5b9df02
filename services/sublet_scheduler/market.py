"""The GPUs that could be lent now, longest idle first. It is kept up to date a node at a time."""

import bisect
from collections.abc import Iterator

from sublet_scheduler.fleet import NodeView
from sublet_scheduler.placement import ANY_JOB, Offer, obstacle

# Since when it has been idle, its node's name, and its index.
_Key = tuple[float, str, int]


class Market:
    def __init__(self) -> None:
        self._ranked: list[_Key] = []
        self._offers: dict[_Key, Offer] = {}
        self._keys_of: dict[str, list[_Key]] = {}
        self._stale: dict[str, NodeView] = {}

    def __len__(self) -> int:
        return len(self._ranked)

    def __iter__(self) -> Iterator[Offer]:
        return map(self._offers.__getitem__, self._ranked)

    def changed(self, node: NodeView) -> None:
        self._stale[node.name] = node

    def forget(self, name: str) -> None:
        self._stale.pop(name, None)
        for key in self._keys_of.pop(name, ()):
            del self._ranked[bisect.bisect_left(self._ranked, key)], self._offers[key]

    def refresh(self, now: float) -> None:
        for node in list(self._stale.values()):
            self.forget(node.name)
            free = (
                gpu
                for gpu in node.gpus
                if gpu.uuid not in node.held and not obstacle(ANY_JOB, node, gpu, now)
            )
            offers = {(node.idle_since(gpu), node.name, gpu.index): Offer(node, gpu) for gpu in free}
            self._keys_of[node.name] = list(offers)
            self._offers.update(offers)
            for key in offers:
                bisect.insort(self._ranked, key)
