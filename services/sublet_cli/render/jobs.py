"""Jobs, layouts and the reasons why a job waits, as text for a person."""

import shlex
import time

from rich.table import Table
from rich.text import Text

from sublet.console import escape_controls
from sublet.contracts.base import trace_id
from sublet.contracts.jobs import Attempt, Job
from sublet.contracts.layouts import Layout, Plan
from sublet.contracts.scheduler_api import Explanation
from sublet.jobspec import arrays
from sublet.units import format_duration, format_size, plural
from sublet_cli.render.notices import notice_parts, notice_warning
from sublet_cli.render.tables import comma_separated, date_and_time, state, table
from sublet_cli.render.usage import usage_parts

_COMMAND_COLUMNS = 32


def _ran_for(attempt: Attempt) -> str | None:
    if not attempt.started_at:
        return None
    return format_duration((attempt.ended_at or time.time()) - attempt.started_at)


def _grid_values(job: Job) -> str:
    return " ".join(f"{name}={value}" for name, value in job.grid_values.items())


def job_name(job: Job) -> str:
    if job.name or not job.command:
        return job.name or "-"
    return " ".join([job.command[0].rpartition("/")[2], *job.command[1:]])


def reason_with_warning(job: Job) -> str:
    return (
        f"FILES NOT SAVED: {job.unsaved}; {job.reason}"
        if job.unsaved and job.unsaved not in job.reason
        else job.reason
    )


def _snapshot(job: Job) -> str | None:
    if not (it := job.snapshot):
        return "none yet" if job.keep and not (job.finished or job.array) else None
    age = format_duration(max(time.time() - it.saved_at, 0))
    return f"{plural(it.file_count, 'file')}, {format_size(it.size_bytes)}, saved {age} ago; see: sublet get {job.id}"


def job_row(job: Job) -> list[object]:
    name = Text(escape_controls(job_name(job)))
    name.truncate(_COMMAND_COLUMNS, overflow="ellipsis")
    if job.grid_values:  # they are what tells one task from another, so they are shown in its place
        name = Text(escape_controls(_grid_values(job)))
        name.truncate(4 * _COMMAND_COLUMNS, overflow="ellipsis")
    last = job.attempts[-1] if job.attempts else None
    never_tried = None if job.array else 0  # an array's tasks have tries, and it has none of its own
    return [
        f"{job.id}[{job.array.size}]" if job.array else job.id,
        state(job.state),
        last.number if last else never_tried,
        _ran_for(last) if last else None,
        name,
        reason_with_warning(job) + notice_warning(job),
    ]


def job_details(job: Job) -> list[Table | str]:
    needs = [
        _layout(job.layout) if job.layout else plural(job.gpus, "GPU"),
        job.gpu_model,
        job.gpu_memory_bytes and f"{format_size(job.gpu_memory_bytes)} free",
    ]
    facts = {
        "state": state(job.state),
        "reason": job.reason,
        "exit code": job.exit_code,
        "name": job.name,
        "user": job.user,
        "owner label": job.owner,
        "command": shlex.join(job.command) or None,
        "set-up": job.setup,
        "image": job.image,
        "folder": job.cwd,
        "sent": job.sync
        and f"{job.sync.folder}: {plural(job.sync.file_count, 'file')}, {format_size(job.sync.size_bytes)}",
        "only on": ", ".join(job.node) or None,
        "not on": ", ".join(job.exclude) or None,
        "variables": ", ".join(job.env) or None,
        "needs": ", ".join(str(need) for need in needs if need) if job.command else None,
        "tasks": job.array and f"{job.array.indices[:200]}; see: sublet jobs --array {job.id}",
        "grid": job.array
        and (" ".join(f"{name}={','.join(it)[:200]}" for name, it in job.array.grid.items()) or None),
        "values": _grid_values(job) or None,
        "at once": job.array and job.array.limit,
        "after": ", ".join(job.after) or None,
        "held tasks": job.array and (arrays.as_text(job.array.held_tasks)[:200] or None),
        "priority": job.priority or None,
        "key": job.key,
        "keeps": ", ".join(job.keep) or None,
        "snapshot": _snapshot(job),
        "NOT SAVED": job.unsaved,
        "files stay until"
        if job.snapshot or (job.files and job.files.holds_sent)
        else "files removed": job.files and date_and_time(job.files.kept_until),
        "checkpoint": job.checkpoint
        and f"{format_size(job.checkpoint.size_bytes)}, from attempt {job.checkpoint.attempt}",
        "time limit": format_duration(job.ttl_seconds) if job.ttl_seconds else None,
        "retries": f"{job.retries_used} of {job.retries} used" if job.retries else None,
        "submitted": date_and_time(job.submitted_at),
        "ended": date_and_time(job.ended_at),
        "trace": trace_id(job.traceparent),
    }
    parts: list[Table | str] = [
        table(["JOB", job.id], (fact for fact in facts.items() if fact[1] is not None))
    ]
    if job.attempts:
        parts += ["", table(["TRY", "STATUS", "TIME", "WHERE", "END"], map(_attempt_row, job.attempts))]
    if job.attempts and (last := job.attempts[-1].parts):
        rows = ([it.node, comma_separated(it.gpus), it.cores, arrays.as_text(it.ranks)] for it in last)
        parts += ["", table(["NODE", "GPUS", "CORES", "RANKS"], rows)]
    return parts + notice_parts(job) + usage_parts(job)


def _layout(layout: Layout) -> str:
    usual = Layout()
    given = {name: getattr(layout, name) for name in Layout.__struct_fields__}
    return ", ".join(
        f"{name} = {value}"
        for name, value in given.items()
        if name == "cpu_processes" or value != getattr(usual, name)
    )


def plan_table(plan: Plan) -> list[Table | str]:
    ranks = f"{plural(plan.ranks, 'MPI rank' if plan.mpi else 'rank')} of {plural(plan.threads_per_process, 'thread')}"
    total = f"{ranks}: {plural(plan.cores, 'core')} and {plural(plan.gpus, 'GPU')}, on {plural(plan.nodes, 'node')}"
    rows = ([number, it.cores, it.gpus, arrays.as_text(it.ranks)] for number, it in enumerate(plan.per_node))
    parts: list[Table | str] = [total, "", table(["NODE", "CORES", "GPUS", "RANKS"], rows)]
    if not all(it.gpus for it in plan.per_node):
        parts += [
            "",
            "A node with no GPU in use still holds one, since cores are lent only along with a GPU.",
        ]
    return parts


def _attempt_row(attempt: Attempt) -> list[object]:
    back = f"; handed back in {format_duration(attempt.handback_seconds)}" if attempt.handback_seconds else ""
    end = attempt.detail + back
    return [attempt.number, state(attempt.status), _ran_for(attempt), attempt.place, end or None]


def explanation_parts(why: Explanation) -> list[Table | str]:
    parts: list[Table | str] = [f"job {why.id} is {why.state}: {why.reason}"]
    if why.gpus:
        rows = ([it.node, it.index, it.obstacle or "is free"] for it in why.gpus)
        parts += ["", table(["NODE", "GPU", "FOR THIS JOB, IT"], rows)]
    return parts
