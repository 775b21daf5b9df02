"""What a job's attempts used, and the last lines of its failure, as text for a person."""

from rich.table import Table

from sublet.contracts.jobs import Job
from sublet.contracts.lease_usage import Caps, Usage
from sublet.units import format_size
from sublet_cli.render.tables import table

_UNKNOWN = "unknown"
_HEADINGS = ["TRY", "GPU USE", "PEAK GPU MEMORY", "PEAK HOST MEMORY", "CAPS"]


def usage_parts(job: Job) -> list[Table | str]:
    parts: list[Table | str] = []
    if ran := [it for it in job.attempts if it.started_at]:
        parts += ["", table(_HEADINGS, ([it.number, *_figures(it.usage)] for it in ran))]
    if failed := next((it for it in reversed(job.attempts) if it.stderr_tail), None):
        lines = (failed.stderr_tail or "").expandtabs().split("\n")
        parts += ["", f"the last lines of stderr, from try {failed.number}:", *(f"  {it}" for it in lines)]
    return parts


def _figures(usage: Usage | None) -> list[str]:
    if usage is None:
        return [_UNKNOWN] * 4
    peaks = usage.peak_gpu_memory_bytes, usage.peak_host_memory_bytes
    sizes = (_UNKNOWN if it is None else format_size(it) for it in peaks)
    return [_percent(usage.gpu_utilization_pct), *sizes, _caps(usage.caps)]


def _percent(value: float | None) -> str:
    if value is None:
        return _UNKNOWN
    return "<1%" if 0 < value < 1 else f"{value:.0f}%"


def _caps(caps: Caps) -> str:
    given = (
        caps.cpus and f"{caps.cpus:g} {'core' if caps.cpus == 1 else 'cores'}",
        caps.memory_bytes and f"{format_size(caps.memory_bytes)} of host memory",
        caps.processes and f"{caps.processes} processes",
    )
    return ", ".join(str(it) for it in given if it) or "none"
