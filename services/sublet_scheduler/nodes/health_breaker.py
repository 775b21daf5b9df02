"""The health breaker: a threshold that fails too many GPUs of one model, on several nodes, quarantines none of them."""

from collections import Counter
from collections.abc import Collection

from sublet.contracts.health import trips_breaker
from sublet_scheduler.nodes.view import NodeView

# Each pair is a health check, and the model of GPU that it must not quarantine.
Overruled = frozenset[tuple[str, str | None]]


def tripped(nodes: Collection[NodeView], breaker_pct: float) -> Overruled:
    gpus = Counter(key for node in nodes for key in node.failing)
    if not gpus:
        return frozenset()
    hosts = Counter(key for node in nodes for key in set(node.failing))
    totals = Counter(gpu.model for node in nodes for gpu in node.hardware)
    return frozenset(key for key in gpus if trips_breaker(gpus[key], totals[key[1]], hosts[key], breaker_pct))
