"""Finding the jobs that pass a filter. A request looks at a limited number of records, however few of them pass."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from sublet.contracts import scheduler_api as api
from sublet.contracts.base import encode
from sublet.contracts.jobs import Job
from sublet.contracts.rpc import PAGE_BYTES
from sublet_scheduler.jobs.table import JobTable

RECORDS_A_REQUEST = 2000


def name_matches(pattern: str, name: str) -> bool:
    """Whether the whole name fits a pattern, in which only `*` is special."""
    first, *rest = pattern.split("*")
    if not rest:
        return name == pattern
    at, end = len(first), len(name) - len(rest[-1])
    if at > end or not (name.startswith(first) and name.endswith(rest[-1])):
        return False
    for part in filter(None, rest[:-1]):
        if (at := name.find(part, at, end)) < 0:
            return False
        at += len(part)
    return True


def submitted_as(wanted: api.JobFilter, job: Job) -> bool:
    """Whether a job passes the parts of a filter in which an array and its tasks are alike."""
    return (
        wanted.user in (None, job.user)
        and (wanted.name is None or (job.name is not None and name_matches(wanted.name, job.name)))
        and (wanted.since is None or job.submitted_at >= wanted.since)
        and (wanted.before is None or job.submitted_at < wanted.before)
    )


def passes(wanted: api.JobFilter, job: Job) -> bool:
    if (wanted.states and job.state not in wanted.states) or not submitted_as(wanted, job):
        return False
    if wanted.node is None:
        return True
    # A job that waits after an eviction is on no node.
    attempt = job.attempts[-1] if job.attempts and (job.finished or job.open_attempt) else None
    return bool(
        attempt and (attempt.node == wanted.node or any(it.node == wanted.node for it in attempt.parts))
    )


def candidates(
    table: JobTable, wanted: api.JobFilter, user: str | None, after: api.Place | None
) -> Iterator[Job]:
    """The records to look at, newest first. With a node, that includes arrays' tasks."""
    if wanted.node is None:
        yield from table.newest_first(user, wanted.states, after[0] if after else None)
        return
    for job in table.newest_first(user, before=after[0] + 1 if after else None):
        resumed = after if after and after[0] == job.order[0] else None
        if not resumed:
            yield job
        if job.array and submitted_as(wanted, job):
            yield from table.tasks_of(job, wanted.states, resumed[1] if resumed else None)


def page(
    records: Iterable[tuple[api.Place, Job | None]], request: api.FindJobs, shown: Callable[[Job], Job]
) -> api.Found:
    """The first of these records that pass, and the place of the last that was looked at if there may be more."""
    found: list[Job] = []
    size, place, records = 0, None, iter(records)
    for next_place, job in islice(records, RECORDS_A_REQUEST):
        if job and passes(request.filter, job):
            size += len(encode(job := shown(job)))
            if found and (size > PAGE_BYTES or len(found) == request.limit):
                return api.Found(tuple(found), place)
            found.append(job)
        place = next_place
    return api.Found(tuple(found), place if next(records, None) else None)
