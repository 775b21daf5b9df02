"""The warden's Prometheus metrics. Policies query them by name, so they must stay as stable as messages."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from sublet.contracts.usage import HostUsage

_LABELS = ["host", "user", "kind"]
_PER_USER = {
    "memory_bytes": "Memory in use, without page cache",
    "gpus": "GPUs that a guest has leased, or that a login user has a process on",
    "idle_gpus": "Those of them that do no work",
    "gpu_memory_bytes": "GPU memory in use",
}
_PER_PROGRAM = {
    "cpu_cores": "Cores in use, over the last interval",
    "memory_bytes": "Anonymous memory in use",
    "processes": "Processes",
}
_PER_LIMIT = {"cpu_cores": "The CPU limit that is set", "memory_bytes": "The memory limit that is set"}


class Metrics(Collector):
    def __init__(self, host: str) -> None:
        self._host = host
        self._cpu_seconds: dict[tuple[str, str], float] = defaultdict(float)
        self._families: list[Metric] = []

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)

    def update(self, report: HostUsage) -> None:
        cpu = CounterMetricFamily("sublet_user_cpu_seconds", "CPU time used", labels=_LABELS)
        users = _gauges("user", _PER_USER, _LABELS)
        programs = _gauges("program", _PER_PROGRAM, [*_LABELS, "program", "path"])
        limits = _gauges("user_limit", _PER_LIMIT, _LABELS)
        for use in report.users:
            labels = [self._host, use.user, use.kind]
            self._cpu_seconds[use.user, use.kind] += (use.cpu_cores or 0) * report.interval_seconds
            cpu.add_metric(labels, self._cpu_seconds[use.user, use.kind])
            _add(users, labels, use)
            for program in use.programs:
                _add(programs, [*labels, program.name, program.path or ""], program)
        for applied in report.applied:
            _add(limits, [self._host, applied.user, "login"], applied)
        enforcing = GaugeMetricFamily("sublet_warden_enforcing", "1 if it applies limits", labels=["host"])
        enforcing.add_metric([self._host], report.enforcing)
        self._families = [cpu, *users.values(), *programs.values(), *limits.values(), enforcing]


def _gauges(prefix: str, fields: dict[str, str], labels: list[str]) -> dict[str, GaugeMetricFamily]:
    return {
        it: GaugeMetricFamily(f"sublet_{prefix}_{it}", text, labels=labels) for it, text in fields.items()
    }


def _add(gauges: dict[str, GaugeMetricFamily], labels: list[str], source: object) -> None:
    for field, gauge in gauges.items():
        if (value := getattr(source, field)) is not None:
            gauge.add_metric(labels, value)
