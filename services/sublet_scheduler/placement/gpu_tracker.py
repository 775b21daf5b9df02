"""Keeps the matcher's view of the GPUs in step with the nodes, a node at a time."""

from sublet_scheduler.nodes.view import NodeView
from sublet_scheduler.placement.choose import ANY_JOB, GpuOffer, obstacle
from sublet_scheduler.placement.free_gpus import Key
from sublet_scheduler.placement.matcher import Matcher


class GpuTracker:
    def __init__(self, matcher: Matcher) -> None:
        self._free_gpus, self._idle_forecast = matcher.free_gpus, matcher.idle_forecast
        self._keys_of: dict[str, list[Key]] = {}
        self._stale: dict[str, NodeView] = {}

    def changed(self, node: NodeView) -> None:
        self._stale[node.name] = node

    def reported(self, node: NodeView, now: float) -> None:
        for gpu in node.gpus:
            if gpu.idle_seconds is None or gpu.lendable_in_seconds:
                # A GPU that is back in its idle window has seen its owner.
                by_owner = gpu.state not in ("unknown", "quarantined") and not gpu.drained
                self._idle_forecast.idle_ended((node.name, gpu.index), now, by_owner=by_owner)
            else:
                self._idle_forecast.idle((node.name, gpu.index), node.idle_since(gpu), now)

    def lost_sight_of(self, node: NodeView) -> None:
        self._withdraw(node.name)
        for gpu in node.gpus:
            self._idle_forecast.idle_ended((node.name, gpu.index), node.report_heard_at, by_owner=False)

    def refresh(self, now: float) -> None:
        for node in list(self._stale.values()):
            self._withdraw(node.name)
            keys = self._keys_of[node.name] = []
            for gpu in node.gpus:
                if gpu.uuid not in node.held and not obstacle(ANY_JOB, node, gpu, now):
                    keys.append((node.idle_since(gpu), node.name, gpu.index))
                    self._free_gpus.add(keys[-1], GpuOffer(node, gpu))

    def taken(self, node: str, indices: tuple[int, ...]) -> None:
        for key in self._keys_of[node]:
            if key[2] in indices:
                self._free_gpus.discard(key)

    def _withdraw(self, name: str) -> None:
        self._stale.pop(name, None)
        for key in self._keys_of.pop(name, ()):
            self._free_gpus.discard(key)
