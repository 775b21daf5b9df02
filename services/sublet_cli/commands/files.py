"""The commands that fetch and remove jobs' stored files."""

import sys
import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sublet import console
from sublet.client.aio import AsyncClient
from sublet.units import format_duration, format_size, plural
from sublet_cli import output
from sublet_cli.commands.arguments import JsonFlag
from sublet_cli.commands.bring_back import note_set_aside
from sublet_cli.commands.jobs import JobId, parse_ids
from sublet_cli.render.progress import bar


async def get(
    id: JobId,
    path: Annotated[str | None, Parameter(help="Only this file or folder, like `out/model.pt`.")] = None,
    /,
    *,
    to: Annotated[Path, Parameter(metavar="DIR", help="The folder to put them in.")] = Path(),
    overwrite: Annotated[bool, Parameter(help="Replace local files that differ.")] = False,
    older: Annotated[bool, Parameter(help="The snapshot before the newest.")] = False,
    json: JsonFlag = False,
) -> None:
    """Fetch a job's results, or the last snapshot of one that runs.

    Each task of an array gets a folder of its own. Example: `sublet get last --to results`
    """
    line = console.StatusLine()

    def show(done: int, total: int) -> None:
        if sys.stderr.isatty():
            line.set(f"{bar(done, total)} {format_size(done)} of {format_size(total)}")

    async with AsyncClient() as client:
        job = await client.job(id)
        try:
            fetched = await client.get(
                job.id, path, to=to, overwrite=overwrite, older=older, on_progress=show
            )
        finally:
            line.clear()
    output.show(fetched, json)
    note_set_aside(fetched)
    if fetched.tasks_with_no_files:
        console.note(
            f"it has no files for {plural(fetched.tasks_with_no_files, 'task')}; see: sublet job {job.id}"
        )
    if job.state != "succeeded":
        age = (
            f", from {format_duration(max(time.time() - job.snapshot.saved_at, 0))} ago"
            if job.snapshot
            else ""
        )
        state = f"is {job.state}" if not job.finished else f"did not succeed ({job.state})"
        console.note(f"job {job.id} {state}; these are the files of its last snapshot{'' if older else age}")
    if job.unsaved:
        console.note(f"its latest files were NOT saved: {job.unsaved}")


async def discard(
    *ids: Annotated[
        str, Parameter(help="Ids like `7` or `1,3,5-8`, or `last`, or `all` of yours that have finished.")
    ],
    json: JsonFlag = False,
) -> None:
    """Remove finished jobs' stored files now, to free your share of the store.

    No folder of your own is touched.
    """
    wanted = parse_ids(ids)
    async with AsyncClient() as client:
        if "all" in wanted:
            mine = await client.jobs(only_mine=True)
            wanted = [it for it in wanted if it != "all"]
            needed = {job_id for it in mine for job_id in it.resumes_from}
            wanted += [
                it.id
                for it in mine
                if it.finished and (it.array or it.snapshot or it.sync) and it.id not in needed
            ]
        output.show(await client.discard(*wanted), json)
