"""Chooses the text for a command's result, by the result's type."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from rich.table import Table
from rich.text import Text

from sublet.console import escape_controls
from sublet.contracts.accounting import Report
from sublet.contracts.backup import BackupEnd
from sublet.contracts.cli_output import Check, Fetched, Listed
from sublet.contracts.gpus import Gpu
from sublet.contracts.health import Pulse
from sublet.contracts.jobs import Job
from sublet.contracts.layouts import Plan
from sublet.contracts.leases import Drain
from sublet.contracts.owner_api import Claim
from sublet.contracts.placement import Replay
from sublet.contracts.scheduler_api import Cancelled, Changed, Discarded, Drains, Explanation, Status
from sublet.units import format_size, plural
from sublet_cli.render import changes, report
from sublet_cli.render.fleet import gpu_row, health_row, hold_lines, pulse_finding, pulse_row, services_table
from sublet_cli.render.jobs import explanation_parts, job_details, job_row, plan_table
from sublet_cli.render.tables import comma_separated, date_and_time, put, state, table, time_since


def show(data: object, view: str = "") -> None:
    for part in _parts(data, view):
        put(Text(escape_controls(part)) if isinstance(part, str) else part)


def _drain_line(node: str, drain: Drain) -> str:
    what, flag = (node, "") if drain.gpu is None else (f"GPU {drain.gpu} of {node}", f" --gpu {drain.gpu}")
    detach = "; its driver is let go once its job has left" if drain.detach else ""
    return f"{what} is {drain.reason}{detach} (to lift it: sublet undrain {node}{flag})"


def _parts(data: Any, view: str) -> list[Table | str]:
    if view.startswith("policies"):
        from sublet_cli.render import policies

        return policies.parts(data, view)
    match data:
        case Job():
            return job_details(data)
        case Report():
            return report.parts(data)
        case Replay():
            return report.replay_table(data)
        case Plan():
            return plan_table(data)
        case Explanation():
            return explanation_parts(data)
        case Status():
            return [services_table(data)]
        case Cancelled() | Changed():
            return [changes.line(data, view or "cancel")]
        case Fetched(files=0):
            return [f"{data.folder} has the job's {plural(data.unchanged, 'file')} already"]
        case Fetched():
            same = f"; it had {plural(data.unchanged, 'other')} already" if data.unchanged else ""
            return [
                f"wrote {plural(data.files, 'file')} ({format_size(data.size_bytes)}) to {data.folder}{same}"
            ]
        case Discarded():
            return [f"discarded the files of {plural(data.jobs, 'job')} ({format_size(data.size_bytes)})"]
        case Drains():
            lines: list[Table | str] = [_drain_line(data.node, it) for it in data.drains]
            return lines or [f"nothing on {data.node} is drained"]
        case BackupEnd():
            also = f", with {plural(data.violations, 'violation')}" if data.violations else ""
            if data.jobs_with_files:
                also += (
                    f"; the files of {plural(data.jobs_with_files, 'job')} ({format_size(data.file_bytes)})"
                )
            return [f"{plural(data.jobs, 'job')} and {plural(data.output_chunks, 'piece')} of output{also}"]
        case Listed():
            return [f"added {data.role} {data.name}; hand over {data.folder}"]
        case [Listed(), *_]:
            return [table(["NAME", "ROLE", "FOLDER"], ([it.name, it.role, it.folder] for it in data))]
        case [Check(), *_]:
            checks = (
                [it.name, state(it.status), it.detail + (f". To mend: {it.fix}" if it.fix else "")]
                for it in data
            )
            return [table(["CHECK", "RESULT", "DETAIL"], checks)]
        case Claim():
            return [f"broke claim {data.id} of {data.user} (PID {data.pid})"]
        case [Job(), *_]:
            return [table(["ID", "STATE", "TRIES", "TIME", "NAME", "REASON"], map(job_row, data))]
        case Pulse():
            return [table(["GPU", "MODEL", "RESULT", "COPY", "DETAIL"], map(pulse_row, data.gpus))]
        case [Pulse(), *_]:
            past = (
                [date_and_time(it.at), it.node, gpu.index, it.trigger, state(gpu.outcome), pulse_finding(gpu)]
                for it in data
                for gpu in it.gpus
            )
            return [table(["WHEN", "NODE", "GPU", "WHY", "RESULT", "DETAIL"], past)]
        case [Gpu(), *_] if view == "health":
            return [table(["NODE", "GPU", "HEALTH", "TEMP", "PULSED", "DETAIL"], map(health_row, data))]
        case [Gpu(), *_]:
            return [
                table(["NODE", "GPU", "MODEL", "USE", "MEMORY", "STATE", "REASON"], map(gpu_row, data)),
                *hold_lines(data),
            ]
        case [Claim(), *_]:
            rows = ([it.id, it.user, it.pid, time_since(it.since), comma_separated(it.gpus)] for it in data)
            return [table(["ID", "USER", "PID", "HELD FOR", "GPUS"], rows)]
        case Struct():
            return [table(["FIELD", "VALUE"], (it for it in asdict(data).items() if it[0] != "v"))]
    return ["none"]
