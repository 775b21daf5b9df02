"""The sensor's Prometheus metrics."""

from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from sublet.contracts.gpus import Gpu, GpuState
from sublet.contracts.health import Fault, Pulse

_PER_GPU = {
    "idle_seconds": "Time since the owner was last seen",
    "utilization_pct": "Utilization, as the driver reports it",
    "memory_used_bytes": "Memory in use",
}

_PULSES = Counter("sublet_pulses", "Pulses of one GPU", ["outcome"])
# These three have the names that dashboards for GPU validators already use.
_PULSE_SECONDS = Histogram(
    "gpu_validator_pulse_duration_seconds",
    "The mean time of one matrix product in a pulse",
    ["device"],
    buckets=[0.000125 * 2**power for power in range(14)],
)
_PULSE_CV = Gauge("gpu_validator_pulse_cv", "The variation of the last pulse's times", ["device"])
_DETECTED = Counter("gpu_validator_straggler_detected", "Faults found", ["reason"])


def note_pulse(pulse: Pulse) -> None:
    for gpu in pulse.gpus:
        _PULSES.labels(gpu.outcome).inc()
        if gpu.mean_ms is not None and gpu.cv is not None:
            _PULSE_SECONDS.labels(gpu.index).observe(gpu.mean_ms / 1000)
            _PULSE_CV.labels(gpu.index).set(gpu.cv)


def note_fault(fault: Fault) -> None:
    _DETECTED.labels(fault.reason).inc()


def _per_gpu(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"sublet_gpu_{name}", text, labels=["gpu", "uuid", "simulated", *labels])


def _health(gpus: tuple[Gpu, ...], simulated: str) -> Iterator[Metric]:
    heat = _per_gpu("temperature_celsius", "Temperature")
    faults = _per_gpu("fault", "1 for each fault; an enforced one quarantines", "check", "reason", "enforced")
    measured = _per_gpu("fault_measured", "The values and limits behind a fault", "check", "quantity")
    for gpu in gpus:
        labels = [str(gpu.index), gpu.uuid, simulated]
        if gpu.health.temperature_c is not None:
            heat.add_metric(labels, gpu.health.temperature_c)
        for fault in gpu.health.faults:
            faults.add_metric([*labels, fault.check, fault.reason, str(fault.enforced).lower()], 1)
            for quantity, value in fault.measured.items():
                measured.add_metric([*labels, fault.check, quantity], value)
    yield from (heat, faults, measured)


class GpuCollector(Collector):
    def __init__(self, gpus: Callable[[], tuple[Gpu, ...]]) -> None:
        self._gpus = gpus

    def collect(self) -> Iterator[Metric]:
        gpus = self._gpus()
        simulated = str(any(gpu.simulated for gpu in gpus)).lower()
        by_state = GaugeMetricFamily("sublet_gpus", "GPUs in each state", labels=["state", "simulated"])
        for state in get_args(GpuState):
            by_state.add_metric([state, simulated], sum(gpu.state == state for gpu in gpus))
        yield by_state
        for field, text in _PER_GPU.items():
            family = _per_gpu(field.replace("_pct", "_percent"), text)
            for gpu in gpus:
                if (value := getattr(gpu, field)) is not None:
                    family.add_metric([str(gpu.index), gpu.uuid, simulated], value)
            yield family
        yield from _health(gpus, simulated)
