"""GPUs, their health and a cluster's services, as text for a person."""

from collections.abc import Iterable, Iterator
from statistics import median

from rich.table import Table

from sublet.accounting.coverage import describe_coverage, nodes_by_coverage
from sublet.contracts.gpus import Gpu
from sublet.contracts.health import GpuPulse
from sublet.contracts.scheduler_api import Status
from sublet_cli.render.tables import state, table, time_since

# A newer node may send a value that these lack.
_CLEARS = {"passes": "clears by itself", "reset": "clears after a reset", "person": "until cleared by hand"}
_LAST_PULSE = {
    "passed": "",
    "failed": "cleared since its pulse failed: ",
    "could_not_run": "the pulse could not run: ",
}


def gpu_row(gpu: Gpu) -> list[object]:
    used, total = gpu.memory_used_bytes, gpu.memory_total_bytes
    memory = None if used is None or total is None else f"{used / 2**30:.0f}/{total / 2**30:.0f} GiB"
    use = None if gpu.utilization_pct is None else f"{gpu.utilization_pct}%"
    model = gpu.model and gpu.model.removeprefix("NVIDIA ")
    faults = gpu.health.faults
    shown_only = f"; not enforced: {faults[0].text}" if faults and not gpu.health.quarantine else ""
    return [gpu.node, gpu.index, model, use, memory, state(gpu.state), gpu.reason + shown_only]


def hold_lines(gpus: Iterable[Gpu]) -> Iterator[str]:
    for coverage, nodes in nodes_by_coverage(gpus).items():
        yield f"On {nodes}, {describe_coverage(coverage)}."


def pulse_finding(gpu: GpuPulse) -> str:
    return f"{gpu.reason}: {gpu.detail}" if gpu.reason else gpu.detail


def pulse_row(gpu: GpuPulse) -> list[object]:
    speeds = [it.gb_per_second or 0 for it in gpu.copies]
    model = gpu.model and gpu.model.removeprefix("NVIDIA ")
    speed = f"{median(speeds):.3g} GB/s" if speeds else None
    return [gpu.index, model, state(gpu.outcome), speed, pulse_finding(gpu)]


def health_row(gpu: Gpu) -> list[object]:
    health, last = gpu.health, gpu.health.last_pulse
    details = [
        f"{it.text} ({_CLEARS.get(it.clears, it.clears) if it.enforced else 'not enforced'})"
        for it in health.faults
    ]
    if last and not details:
        details.append(_LAST_PULSE.get(last.outcome, f"{last.outcome}: ") + last.detail)
    word = "quarantined" if health.quarantine else "suspect" if health.faults else "ok"
    if gpu.state == "unknown":
        word, details = "unknown", [gpu.reason, *details]
    temperature = None if health.temperature_c is None else f"{health.temperature_c} °C"
    pulsed = f"{time_since(last.at)} ago" if last else None
    return [
        gpu.node,
        gpu.index,
        state(word),
        temperature,
        pulsed,
        "; ".join([*details, *health.notes]) or None,
    ]


def services_table(status: Status) -> Table:
    rows = []
    for it in status.services:
        running = state("running" if it.running else "down")
        rows.append([it.name, it.node, it.pid, running, it.restarts, it.version, it.metrics_url])
    return table(["SERVICE", "NODE", "PID", "STATE", "RESTARTS", "VERSION", "METRICS"], rows)
