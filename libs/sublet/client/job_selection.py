"""Picking jobs by filters and by ranges of tasks, and the requests that list and change what is picked."""

import re
import time
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, Protocol, TypedDict, get_args

import msgspec
from msgspec.structs import replace

from sublet.contracts import scheduler_api as api
from sublet.contracts.jobs import Job, JobState
from sublet.contracts.rpc import Reply, Request, all_pages
from sublet.errors import JobNotFound, SubletError
from sublet.jobspec import arrays, job_options
from sublet.units import parse_duration

TASK_RANGE = re.compile(r"([0-9]{1,18}|last)_([0-9]{1,9})(?:-([0-9]{1,9}))?")
_MOST_IDS = 2 * arrays.MAX_TASKS
_FIND_BATCH = 500
# How a scheduler refuses a request, or a field of one, that it does not know.
_NOT_KNOWN = re.compile(
    r"the request is not valid: (Invalid value .* `\$\.type`$|Object contains unknown field)"
)

Moment = str | datetime | timedelta


class Ask(Protocol):
    async def __call__(self, request: Request[Reply]) -> Reply: ...


class Filters(TypedDict, total=False):
    """What a job must be to be picked. A moment is text like "2h" (ago) or "2026-01-31 18:00", or its Python type."""

    # The whole name, in which `*` stands for any text.
    name: str | None
    user: str | None
    # Where it runs, or where it ended.
    node: str | None
    # When it was submitted.
    since: Moment | None
    before: Moment | None


class StateFilters(Filters, total=False):
    states: Iterable[JobState] | None


def build_filter(given: Filters) -> api.JobFilter | None:
    """None if nothing is given. An empty value is refused, since it may come from a variable that was not set."""
    job_options.check_names(given, StateFilters.__annotations__)
    fields: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name, value in fields.items():
        if name == "states":
            value = fields[name] = (value,) if isinstance(value, str) else job_options.listed(value, name)
            if unknown := [it for it in value if it not in get_args(JobState)]:
                raise SubletError(f"{unknown[0]!r} is not a state; use {', '.join(get_args(JobState))}")
        if value in ("", ()):
            raise SubletError(f"the filter {name} is empty; give it a value, or leave it out")
        if name in ("since", "before"):
            fields[name] = _unix_time(name, value)
    if fields.get("since", -1e18) >= fields.get("before", 1e18):
        raise SubletError(
            "no job fits, as since is later than before; for the day before last: --since 2d --before 1d"
        )
    return _checked(fields, api.JobFilter) if fields else None


def _checked(fields: dict[str, Any], kind: Any) -> Any:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).partition(" - at `$.")
        raise SubletError(f"{field.rstrip('`')} is not valid: {problem.lower()}".replace("`", "")) from None


def _unix_time(name: str, moment: object) -> float:
    """A number, or a time of day alone, could mean several things, so neither is taken."""
    try:
        match moment:
            case datetime():
                return moment.timestamp()
            case timedelta():
                return time.time() - moment.total_seconds()
            case str() if re.match(r"\s*[0-9]{4}-[0-9]{2}-[0-9]{2}", moment):
                return datetime.fromisoformat(moment.strip()).timestamp()
            case str() if moment.strip()[-1:].isalpha():
                return time.time() - parse_duration(moment)
    except (ValueError, OverflowError):
        pass
    raise SubletError(
        f"{name}: {str(moment)[:40]!r} is not a moment; say how long ago, like 2h or 3d, "
        "or when, like 2026-01-31 or '2026-01-31 18:00'"
    )


async def expand(ask: Ask, job_ids: Iterable[str | int]) -> list[str]:
    """The ids, with each range like `9_1-50` replaced by the tasks that array 9 has in that range."""
    found: list[str] = []
    known: dict[str, Job] = {}
    for word in map(str, job_ids):
        span = TASK_RANGE.fullmatch(word)
        if span and (span[1] == "last" or span[3]):
            job = known[span[1]] = known.get(span[1]) or (await ask(api.GetJob(span[1]))).jobs[0]
            found += _tasks_within(job, word, int(span[2]), int(span[3] or span[2]))
        else:
            found.append(word)
        if len(found) > _MOST_IDS:
            raise SubletError(
                f"that is over {_MOST_IDS:,} jobs and tasks; name fewer at a time, or whole arrays"
            )
    return list(dict.fromkeys(found))


def _tasks_within(job: Job, word: str, lowest: int, highest: int) -> list[str]:
    if job.array is None:
        raise JobNotFound(f"job {job.id} is not an array, so {word} names no task")
    if not (indices := arrays.indices(job.array.indices).within(lowest, highest)):
        raise JobNotFound(f"{word} names no task; job {job.id} has the tasks {job.array.indices[:200]}")
    return [f"{job.id}_{index}" for index in indices]


async def _all_pages(ask: Ask, request: Request[Reply]) -> list[Reply]:
    try:
        return await all_pages(ask, request)
    except SubletError as error:
        if _NOT_KNOWN.match(str(error)):
            raise SubletError(
                "the scheduler runs an older Sublet, which cannot pick or change jobs in this way; "
                "ask the admin to upgrade the scheduler"
            ) from None
        raise


async def find(ask: Ask, request: api.FindJobs, ids: str | int | Iterable[str | int] | None) -> list[Job]:
    """The jobs that pass, oldest first. With ids, only those that they name."""
    if ids is None:
        return [job for page in await _all_pages(ask, request) for job in page.jobs][::-1]
    job_ids = await expand(ask, [ids] if isinstance(ids, str | int) else ids)
    if "last" in job_ids:
        job_ids = [*job_ids, (await ask(api.GetJob("last"))).jobs[0].id]
    newest_first = sorted(set(job_ids) - {"last"}, key=_order, reverse=True)
    found: dict[str, Job] = {}
    for start in range(0, len(newest_first), _FIND_BATCH):
        left = None if request.limit is None else request.limit - len(found)
        if left == 0:
            break
        some = replace(request, job_ids=tuple(newest_first[start : start + _FIND_BATCH]), limit=left)
        found |= {job.id: job for page in await _all_pages(ask, some) for job in page.jobs}
    return [*found.values()][::-1]


def _order(job_id: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,18})(?:_([0-9]{1,9}))?", job_id)):
        raise SubletError(f"{job_id[:40]!r} is not a job's id; write it like 7, 9_3, 9_1-50 or last")
    return int(found[1]), int(found[2] or -1)


def build_update(priority: int | None, time_limit: float | str | None) -> api.ChangeJobs:
    if priority is None and time_limit is None:
        raise SubletError("say what to change: give a priority, a time limit, or both")
    try:
        seconds = None if time_limit is None else job_options.time_limit(time_limit)
    except ValueError as error:
        raise SubletError(f"--time: {error}") from None
    fields = {"action": "update", "priority": priority, "ttl_seconds": seconds}
    request: api.ChangeJobs = _checked(fields, api.ChangeJobs)
    return request


async def change(
    ask: Ask, request: api.ChangeJobs, job_ids: Iterable[str | int], wanted: api.JobFilter | None
) -> api.Changed:
    """Change the named jobs that pass the filter. With "all", or with a filter alone, look among all of a user's.

    Raises `SubletError` if jobs were refused and none was changed.
    """
    named = await expand(ask, job_ids)
    requests = []
    if "all" in named or (wanted and not named):
        waiting = api.JobFilter(states=("queued",) if request.action == "update" else ())
        requests.append(replace(request, filter=wanted or waiting))
    named = [it for it in named if it != "all"]
    batches = (named[start : start + api.MOST_NAMED] for start in range(0, len(named), api.MOST_NAMED))
    # The named ones go first, so that an unknown id is refused before anything has changed.
    requests[:0] = [replace(request, job_ids=tuple(it), filter=wanted) for it in batches]
    pages = [page for each in requests for page in await _all_pages(ask, each)]
    changed = api.Changed(
        tuple(sorted({job_id for page in pages for job_id in page.job_ids}, key=_order)),
        {array_id: count for page in pages for array_id, count in page.waiting_tasks.items()},
        tuple(refusal for page in pages for refusal in page.refusals),
    )
    if changed.refusals and not changed.touched:
        raise SubletError(changed.refusals[0])
    return changed
