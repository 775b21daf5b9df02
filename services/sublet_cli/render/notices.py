"""What became of a job's messages, as text for a person."""

from rich.table import Table

from sublet.contracts.job_notices import JobNotice
from sublet.contracts.jobs import Job
from sublet.units import plural
from sublet_cli.render.tables import date_and_time, table


def notice_parts(job: Job) -> list[Table | str]:
    notices = job.notices or (JobNotice(),) * len(job.notify)
    rows = [[to, _outcome(job, notice)] for to, notice in zip(job.notify, notices, strict=True)]
    return ["", table(["NOTIFY", "MESSAGE"], rows)] if rows else []


def notice_warning(job: Job) -> str:
    return f"; MESSAGE NOT SENT, see: sublet job {job.id}" if any(it.error for it in job.notices) else ""


def _outcome(job: Job, notice: JobNotice) -> str:
    if notice.state == "sent":
        return f"sent at {date_and_time(notice.tried_at)}"
    if notice.error:
        then = "gave up" if notice.state == "failed" else "will try again"
        return f"NOT SENT (tried {plural(notice.tries, 'time')}, {then}): {notice.error}"
    if job.state == "rejected":
        return "none, since the job was rejected"
    return "being sent" if job.finished else "will be sent when the job ends"
