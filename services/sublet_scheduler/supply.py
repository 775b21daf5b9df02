"""Keeps the matcher's view of the GPUs in step with the nodes, a node at a time."""

from sublet_scheduler.fleet import NodeView
from sublet_scheduler.market import Key
from sublet_scheduler.matching import Matcher
from sublet_scheduler.placement import ANY_JOB, Offer, obstacle


class Supply:
    def __init__(self, matcher: Matcher) -> None:
        self._market, self._spells = matcher.market, matcher.spells
        self._keys_of: dict[str, list[Key]] = {}
        self._stale: dict[str, NodeView] = {}

    def changed(self, node: NodeView) -> None:
        self._stale[node.name] = node

    def reported(self, node: NodeView, now: float) -> None:
        for gpu in node.gpus:
            if gpu.idle_seconds is None or gpu.lendable_in_seconds:
                # A GPU that is back in its idle window has seen its owner.
                by_owner = gpu.state not in ("unknown", "quarantined") and not gpu.drained
                self._spells.over((node.name, gpu.index), now, by_owner=by_owner)
            else:
                self._spells.idle((node.name, gpu.index), node.idle_since(gpu), now)

    def lost_sight_of(self, node: NodeView) -> None:
        self._withdraw(node.name)
        for gpu in node.gpus:
            self._spells.over((node.name, gpu.index), node.report_heard_at, by_owner=False)

    def refresh(self, now: float) -> None:
        for node in list(self._stale.values()):
            self._withdraw(node.name)
            keys = self._keys_of[node.name] = []
            for gpu in node.gpus:
                if gpu.uuid not in node.held and not obstacle(ANY_JOB, node, gpu, now):
                    keys.append((node.idle_since(gpu), node.name, gpu.index))
                    self._market.add(keys[-1], Offer(node, gpu))

    def taken(self, node: NodeView, index: int) -> None:
        for key in self._keys_of[node.name]:
            if key[2] == index:
                self._market.discard(key)

    def _withdraw(self, name: str) -> None:
        self._stale.pop(name, None)
        for key in self._keys_of.pop(name, ()):
            self._market.discard(key)
