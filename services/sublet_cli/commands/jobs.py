"""The commands that submit, follow, list and cancel jobs."""

import asyncio
import re
import signal
import sys
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from sublet import console
from sublet.client import job_selection
from sublet.client.aio import AsyncClient
from sublet.contracts.jobs import Job, LogChunk
from sublet.contracts.scheduler_api import Cancelled, ChangeJobs
from sublet.errors import SubletError, Unreachable
from sublet.jobspec import job_file
from sublet.jobspec import layout as layouts
from sublet.jobspec.job_options import UNSENT
from sublet_cli import hangup, output, piped_input
from sublet_cli.commands.arguments import CommandWords, JsonFlag, duration
from sublet_cli.commands.bring_back import bring_back
from sublet_cli.commands.filter_flags import FilterFlags
from sublet_cli.commands.job_flags import JobFlags
from sublet_cli.fast import jobs as fast_jobs
from sublet_cli.render.progress import bar

_MAX_RANGE = 100_000
_MAX_IDS = 1_000_000
_CANCEL_WAIT_SECONDS = 15

JobId = Annotated[str, Parameter(help="A job's id, a task's like `7_12`, or `last`.")]
JobIds = Annotated[
    str,
    Parameter(
        help="Ids like `7` or `1,3,5-8`, tasks like `9_1-50`, `last`, or `all` of yours that are unfinished."
    ),
]


def parse_ids(words: tuple[str, ...]) -> list[str]:
    ids = []
    for word in (part for given in words for part in _split_ids(given)):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", word)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if word in ("last", "all") or job_selection.TASK_RANGE.fullmatch(word):
            ids.append(word)
        elif 0 < len(span) <= _MAX_RANGE:
            ids += map(str, span)
            if len(ids) > _MAX_IDS:
                raise SubletError(f"that is over {_MAX_IDS:,} jobs; name fewer at a time, or say all")
        else:
            raise SubletError(
                f"{word!r} is not a job's id or a range of them; write it like 7, 1,3,5-8, 9_1-50, last or all"
            )
    if not ids:
        raise SubletError("say which jobs: like 7, 1,3,5-8, last or all")
    return list(dict.fromkeys(ids))


def _split_ids(given: str) -> list[str]:
    """Split a word at its commas. As in Slurm, `9_[1-3,7]` is tasks of array 9."""
    if bracketed := re.fullmatch(r"(\w+)_\[(.*)\]", given.strip()):
        return [f"{bracketed[1]}_{part.strip()}" for part in bracketed[2].split(",")]
    if unclear := re.search(r"(\w{1,18})_[0-9-]{1,19}\s*,\s*([0-9-]{1,37})\s*(?:,|$)", given):
        array, number = unclear.groups()
        raise SubletError(
            f"in {given[:60]!r}, {number} could be a task or a job; "
            f"write {array}_{number} for the task, or put a space in place of the comma for the job"
        )
    return [part.strip() for part in given.split(",")]


def _write(chunk: LogChunk, as_json: bool, to_stderr: bool = False) -> None:
    data = chunk.data
    if as_json:
        fields = {"attempt": chunk.attempt, "stream": chunk.stream, "text": chunk.text}
        data = msgspec.json.encode(fields) + b"\n"
    stream = sys.stderr if to_stderr else sys.stdout
    stream.buffer.write(data)
    stream.flush()


async def submit(*command: CommandWords, flags: JobFlags | None = None, json: JsonFlag = False) -> None:
    """Queue a job, and print its id.

    The job gets this folder, PATH, and the active virtualenv or conda environment. Example:
    `sublet submit --gpus 2 --time 4h -- python train.py --lr 0.1`
    """
    words, options = (flags or JobFlags()).job(command)
    async with AsyncClient() as client:
        _show_id(await client.submit(words, **options), json)


def _show_id(job_id: str, json: bool) -> None:
    if console.wants_json(json):
        output.show({"id": job_id}, json)
    else:
        print(job_id)


async def retry(
    id: JobId,
    /,
    *,
    failed: Annotated[bool, Parameter(help="Only the tasks that failed, expired or were cancelled.")] = False,
    fresh: Annotated[bool, Parameter(help="Start from nothing, and not from the job's saved files.")] = False,
    time: Annotated[str | None, Parameter(metavar="DURATION", help="A new time limit; 0 is none.")] = None,
    mem: Annotated[str | None, Parameter(metavar="SIZE", help="A new cap on the host's memory.")] = None,
    json: JsonFlag = False,
) -> None:
    """Queue a finished job or array again, and print the new id. It resumes from the saved files."""
    async with AsyncClient() as client:
        _show_id(await client.retry(id, failed=failed, fresh=fresh, time=time, mem=mem), json)


def layout(
    file: Annotated[Path, Parameter(help="A job file. It needs no command.")],
    /,
    *,
    cores_per_node: Annotated[int, Parameter(help="$CPN: the cores that a node lends.")],
    gpus_per_node: Annotated[int, Parameter(help="$GPN.")] = 8,
    json: JsonFlag = False,
) -> None:
    """Show how a job's ranks would be laid out on nodes of one size, without running it."""
    if cores_per_node < 1 or gpus_per_node < 0:
        raise SubletError("--cores-per-node must be at least 1, and --gpus-per-node at least 0")
    options = job_file.read(file)[1]
    try:
        described = options.get("layout") or {"gpus_per_rank": options.get("gpus", 1)}
        output.show(layouts.plan(layouts.parse(described), cores_per_node, gpus_per_node), json)
    except ValueError as error:
        raise SubletError(f"{file}: {error}") from None


async def run(*command: CommandWords, flags: JobFlags | None = None, json: JsonFlag = False) -> int:
    """Run a job, show its output, and exit with its code.

    Ctrl-C cancels it. With --json the output goes to standard error, and the finished job is printed.
    Example: `sublet run -- python train.py`
    """
    as_json = console.wants_json(json)
    task = asyncio.current_task()
    assert task
    # SIGHUP keeps its default action, which ends this process and leaves the job running.
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGTERM, lambda: task.cancelling() or task.cancel()
        )
    words, options = (flags or JobFlags()).job(command)
    async with AsyncClient() as client:
        job_id = await client.submit(words, check=False, **options)
        try:
            finished = await _follow(client, job_id, as_json)
        except Unreachable as error:
            raise Unreachable(
                f"{error}; job {job_id} is queued, follow it with: sublet logs -f {job_id}"
            ) from None
        except (asyncio.CancelledError, OSError) as error:
            reader_left = isinstance(error, BrokenPipeError) and not hangup.explains(error)
            # An interrupt ends in an OSError if the status line cannot be cleared.
            if not (task.cancelling() or reader_left):
                raise
            try:
                await client.cancel(job_id, reason="sublet run was interrupted")
                console.note(f"cancelled job {job_id}")
            except Unreachable as error:
                console.note(f"job {job_id} may still run ({error}); later, run: sublet cancel {job_id}")
            return 130
        is_back = await bring_back(client, finished) if finished.sync else None
    log_says_why = finished.attempts and finished.reason == finished.attempts[-1].detail
    if as_json:
        output.show(finished, json)
        sys.stdout.flush()
    elif finished.state != "succeeded" and not log_says_why:
        console.note(f"job {job_id} {finished.state}: {finished.reason}")
    if finished.state == "failed" and options.get("stdin") is UNSENT:
        piped_input.explain_if_late()
    if is_back is not None:
        return finished.exit_status or (0 if is_back else 125)
    if finished.keep and not as_json and (finished.snapshot or (finished.array and finished.array.succeeded)):
        console.note(f"to fetch its files: sublet get {job_id}")
    return finished.exit_status


async def _follow(client: AsyncClient, job_id: str, as_json: bool) -> Job:
    line, warned = console.StatusLine(), None
    try:
        async with aclosing(client.watch(job_id)) as updates:
            async for item in updates:
                if isinstance(item, LogChunk):
                    line.clear()
                    if not (item.stream == "sublet" and item.data.endswith(b" ended: exited with code 0\n")):
                        _write(item, as_json=False, to_stderr=as_json or item.stream != "stdout")
                elif item.finished:
                    return item
                elif item.array:
                    if item.unsaved and item.unsaved != warned:
                        line.clear()
                        console.note(f"files are NOT being saved: {item.unsaved}")
                    warned = item.unsaved
                    if sys.stderr.isatty() or not item.array.running:
                        line.set(f"{_bar(_finished_tasks(item), _tasks(item))}array {job_id}: {item.reason}")
                elif item.open_attempt:
                    line.clear()
                else:
                    line.set(f"job {job_id} is waiting: {item.reason}")
    finally:
        line.clear()
    raise AssertionError("a watch ends with the finished job")


async def jobs(
    *ids: Annotated[
        str, Parameter(help="Only these: ids like `7` or `1,3,5-8`, tasks like `9_1-50`, or `last`.")
    ],
    filters: FilterFlags | None = None,
    limit: Annotated[
        int | None, Parameter(help="The newest so many; 0 is all. Default: 50, or all as JSON.")
    ] = None,
    array: Annotated[
        str | None, Parameter(metavar="ID", help="Instead, this array's tasks that have had their turn.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """List jobs, each with the reason for its state. An array is one row."""
    if limit is not None and limit < 0:
        raise SubletError("--limit cannot be negative; 0 lists every job")
    given = (filters or FilterFlags()).given
    states, named = given.pop("states") or (), parse_ids(ids) if ids else None
    await fast_jobs.show(json, limit, states=states, array=array, ids=named, **given)


async def job(id: JobId, /, *, json: JsonFlag = False) -> None:
    """Show a job and its attempts."""
    async with AsyncClient() as client:
        output.show(await client.job(id), json)


async def why(id: JobId, /, *, json: JsonFlag = False) -> None:
    """Explain why a job is waiting, GPU by GPU."""
    async with AsyncClient() as client:
        output.show(await client.why(id), json)


async def logs(
    id: JobId,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f", help="Keep printing until the job has finished.")] = False,
    attempt: Annotated[int | None, Parameter(help="Only this attempt, counted from 1.")] = None,
    tail: Annotated[
        int | None,
        Parameter(alias="-n", metavar="N", help="Start with the last N lines; for an array, of each task."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Print a job's output. Each attempt's ends with a line that says why it ended.

    With --json, each piece of output is one object on a line of its own.
    """
    async with (
        AsyncClient() as client,
        aclosing(client.logs(id, attempt=attempt, follow=follow, tail=tail)) as chunks,
    ):
        async for chunk in chunks:
            _write(chunk, console.wants_json(json))


async def wait(
    *ids: JobIds,
    timeout: Annotated[str | None, Parameter(metavar="DURATION", help="Give up after this long.")] = None,
    json: JsonFlag = False,
) -> int:
    """Wait for jobs, and exit with the code of the first that did not succeed."""
    wanted = parse_ids(ids)
    single = len(wanted) == 1 and wanted != ["all"] and "-" not in wanted[0]
    line = console.StatusLine()
    finished: list[Job] = []
    async with AsyncClient() as client:
        wanted = await job_selection.expand(client.ask, wanted)
        found = [await client.job(job_id) for job_id in wanted if job_id != "all"]
        if "all" in wanted:
            found += await client.jobs(states=("queued", "running"), only_mine=True)
        done, total = 0, sum(map(_tasks, found))
        try:
            async with asyncio.timeout(None if timeout is None else duration("--timeout", timeout)):
                for known in found:
                    finished.append(await _wait_for(client, known, line, done, total))
                    done += _tasks(known)
        except TimeoutError:
            raise SubletError(
                f"job {found[len(finished)].id} has not finished after {timeout}; it goes on"
            ) from None
        finally:
            line.clear()
    output.show(finished[0] if single and console.wants_json(json) else finished, json)
    return next((it.exit_status for it in finished if it.exit_status), 0)


async def _wait_for(client: AsyncClient, known: Job, line: console.StatusLine, done: int, total: int) -> Job:
    warned = None
    if not known.finished:
        async with aclosing(client.watch(known.id, output=False)) as updates:
            async for item in updates:
                if isinstance(item, Job):
                    if item.unsaved and item.unsaved != warned:
                        line.clear()
                        console.note(f"the files of job {item.id} are NOT being saved: {item.unsaved}")
                    known, warned = item, item.unsaved
                    if sys.stderr.isatty():
                        progress = _bar(done + _finished_tasks(item), total)
                        line.set(f"{progress}job {item.id} is {item.state}: {item.reason}")
    return known


def _tasks(job: Job) -> int:
    return job.array.size if job.array else 1


def _finished_tasks(job: Job) -> int:
    return job.array.size - job.array.queued - job.array.running if job.array else int(job.finished)


def _bar(done: int, total: int) -> str:
    return f"{bar(done, total)} {done}/{total}  " if total > 1 else ""


async def cancel(
    *ids: JobIds,
    filters: FilterFlags | None = None,
    reason: Annotated[str, Parameter(show_default=False, help="Recorded with each job.")] = "",
    json: JsonFlag = False,
) -> None:
    """Cancel jobs. One that runs gets SIGTERM, then SIGKILL after the node's grace.

    Filters narrow the ids down. With no ids they pick among your own jobs, unless you give --user.
    """
    wanted = job_selection.build_filter(filters.given) if filters else None
    named = parse_ids(ids) if ids or not wanted else []
    async with AsyncClient() as client:
        if wanted:
            changed = await job_selection.change(
                client.ask, ChangeJobs("cancel", reason=reason), named, wanted
            )
            result = Cancelled(changed.job_ids, changed.waiting_tasks)
        else:
            result = Cancelled(tuple(await client.cancel(*named, reason=reason)))
        cancelled = result.job_ids
        output.show(result, json)
        sys.stdout.flush()
        with suppress(Unreachable):
            unfinished = await client.jobs(states=("queued", "running")) if cancelled else []
            try:
                async with asyncio.timeout(_CANCEL_WAIT_SECONDS):
                    tasks = [it for it in cancelled if "_" in it]
                    for job_id in {it.id for it in unfinished}.intersection(cancelled).union(tasks):
                        await client.wait(job_id)
            except TimeoutError:
                console.note("some are still stopping; see: sublet jobs")
