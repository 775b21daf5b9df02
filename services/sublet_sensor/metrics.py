"""The sensor's Prometheus metrics."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from sublet.contracts.gpus import Gpu, GpuState

_PER_GPU = {
    "idle_seconds": "Time since the owner was last seen",
    "utilization_pct": "Utilization, as the driver reports it",
    "memory_used_bytes": "Memory in use",
}


class _GpuCollector(Collector):
    def __init__(self, gpus: Callable[[], tuple[Gpu, ...]]) -> None:
        self._gpus = gpus

    def collect(self) -> Iterator[Metric]:
        gpus = self._gpus()
        simulated = str(any(gpu.simulated for gpu in gpus)).lower()
        counts = Counter(gpu.state for gpu in gpus)
        by_state = GaugeMetricFamily("sublet_gpus", "GPUs in each state", labels=["state", "simulated"])
        for state in get_args(GpuState):
            by_state.add_metric([state, simulated], counts[state])
        yield by_state
        for field, text in _PER_GPU.items():
            name = f"sublet_gpu_{field}".replace("_pct", "_percent")
            family = GaugeMetricFamily(name, text, labels=["gpu", "uuid", "simulated"])
            for gpu in gpus:
                if (value := getattr(gpu, field)) is not None:
                    family.add_metric([str(gpu.index), gpu.uuid, simulated], value)
            yield family


def export(gpus: Callable[[], tuple[Gpu, ...]]) -> None:
    REGISTRY.register(_GpuCollector(gpus))
