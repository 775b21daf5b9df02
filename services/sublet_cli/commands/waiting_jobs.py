"""The commands that hold, release and update jobs."""

from typing import Annotated

from cyclopts import Parameter

from sublet import console
from sublet.client import job_selection
from sublet.client.aio import AsyncClient
from sublet.contracts.scheduler_api import ChangeJobs
from sublet_cli import output
from sublet_cli.commands.arguments import JsonFlag
from sublet_cli.commands.filter_flags import FilterFlags
from sublet_cli.commands.jobs import JobIds, parse_ids


async def hold(
    *ids: JobIds,
    filters: FilterFlags | None = None,
    reason: Annotated[str, Parameter(show_default=False, help="Shown with each job.")] = "",
    json: JsonFlag = False,
) -> int:
    """Keep jobs from starting, until they are released.

    A job that runs is left to run, and waits if it is evicted. Filters pick among your own jobs, unless you give --user.
    """
    return await _change(ChangeJobs("hold", reason=reason), ids, filters, json)


async def release(*ids: JobIds, filters: FilterFlags | None = None, json: JsonFlag = False) -> int:
    """Let held jobs start. Each has its old place in the queue."""
    return await _change(ChangeJobs("release"), ids, filters, json)


async def update(
    *ids: JobIds,
    priority: Annotated[
        int | None, Parameter(allow_leading_hyphen=True, help="Among your own jobs, the higher goes first.")
    ] = None,
    time: Annotated[str | None, Parameter(metavar="DURATION", help="A new time limit; 0 is none.")] = None,
    json: JsonFlag = False,
) -> int:
    """Change the priority or the time limit of waiting jobs, or of an array's waiting tasks."""
    return await _change(job_selection.build_update(priority, time), ids, None, json)


async def _change(request: ChangeJobs, ids: tuple[str, ...], filters: FilterFlags | None, json: bool) -> int:
    wanted = job_selection.build_filter(filters.given) if filters else None
    named = parse_ids(ids) if ids or not wanted else []
    async with AsyncClient() as client:
        changed = await job_selection.change(client.ask, request, named, wanted)
    output.show(changed, json, request.action)
    for refusal in changed.refusals:
        console.note(refusal)
    return 1 if changed.refusals else 0
