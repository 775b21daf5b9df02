"""The breaker: a threshold that fails too many GPUs of one model, on several nodes, quarantines none of them."""

from collections import Counter
from collections.abc import Collection

from sublet.contracts.health import trips_breaker
from sublet_scheduler.nodes.view import NodeView


def tripped(nodes: Collection[NodeView], breaker_pct: float) -> frozenset[tuple[str, str | None]]:
    """Each is a check and a model."""
    gpus = Counter(key for node in nodes for key in node.failing)
    if not gpus:
        return frozenset()
    hosts = Counter(key for node in nodes for key in set(node.failing))
    totals = Counter(gpu.model for node in nodes for gpu in node.hardware)
    return frozenset(key for key in gpus if trips_breaker(gpus[key], totals[key[1]], hosts[key], breaker_pct))


def overruled_on(node: NodeView, open_for: frozenset[tuple[str, str | None]]) -> tuple[str, ...]:
    return tuple(
        sorted({check for check, model in open_for if any(it.model == model for it in node.hardware)})
    )
