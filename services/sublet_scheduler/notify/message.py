"""The words of the message about a job that has ended."""

import re

from sublet.contracts.job_notices import JobEnded
from sublet.contracts.jobs import Job
from sublet.notify.mail import printable
from sublet.units import format_duration, format_size

# Chat services read mentions, links and markup in a line of text. None of those can be made in this way.
_PLAIN = re.compile(r"(?:[^\W_]|[ =,+-]|\.(?=\d)|(?<=[^\W_])_(?=[^\W_])){1,80}")
# The detail of any other end may quote the job's command, its variables or the names of its files.
_ENDS_WITH_SAFE_DETAIL = ("exited", "over_limit")
_FAILURES = {
    "could_not_start": "its command could not start",
    "not_allowed": "its node does not allow it",
    "not_kept": "its results were not saved",
}


def _reason(job: Job) -> str:
    end = job.attempts[-1].reason if job.attempts and job.state == "failed" else None
    if end is None or end in _ENDS_WITH_SAFE_DETAIL:
        return job.reason
    return f"{_FAILURES.get(end, f'its last attempt was ended ({end})')}; see: sublet job {job.id}"


def headline(job: Job, for_chat: bool = False) -> str:
    name, user = (it if it and (not for_chat or _PLAIN.fullmatch(it)) else "" for it in (job.name, job.user))
    how: str = "was cancelled" if job.state == "cancelled" else job.state
    if job.array:
        how += f": {job.array.tally}"
    elif job.state == "failed" and job.exit_code is not None:
        how += f" with exit code {job.exit_code}"
    words = "array" if job.array else "job", job.id, name and f"({name})", user and f"of {user}", how
    return " ".join(filter(None, words))


def about(job: Job, index: int) -> JobEnded:
    """The message for the destination at this index."""
    last, array = job.attempts[-1] if job.attempts else None, job.array
    return JobEnded(
        id=f"job.{job.id}.{job.submitted_at:.3f}.{index}",
        text=headline(job, for_chat=True),
        job_id=job.id,
        name=job.name,
        user=job.user,
        state=job.state,
        reason=_reason(job),
        exit_code=job.exit_code,
        submitted_at=job.submitted_at,
        ended_at=job.ended_at or job.submitted_at,
        attempts=last.number if last else 0,
        usage=last.usage if last else None,
        tasks={it: getattr(array, it) for it in ("succeeded", "failed", "cancelled")} if array else None,
    )


def mail_text(ended: JobEnded) -> str:
    facts = {
        "Job": ended.job_id,
        "Name": ended.name,
        "State": ended.state,
        "Reason": ended.reason,
        "Ended": f"{format_duration(ended.ended_at - ended.submitted_at)} after it was submitted",
        "Attempts": ended.attempts or None,
    }
    if usage := ended.usage:
        pct = usage.gpu_utilization_pct
        facts["GPU use"] = "unknown" if pct is None else f"{pct:g}%"
        for kind, size in (("GPU", usage.peak_gpu_memory_bytes), ("host", usage.peak_host_memory_bytes)):
            facts[f"Peak {kind} memory"] = "unknown" if size is None else format_size(size)
    lines = [f"{name + ':':18}{printable(str(value))}" for name, value in facts.items() if value]
    see = f"sublet jobs --array {ended.job_id}" if ended.tasks else f"sublet job {ended.job_id}"
    asked = f"{printable(ended.user)} asked for this mail with --notify."
    return "\n".join([*lines, "", f"For more, run: {see}", asked, ""])
