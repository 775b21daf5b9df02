"""The changes of an array's state, as pure functions. Its record counts its tasks, and it finishes with the last of them."""

from collections.abc import Iterable

from msgspec.structs import replace

from sublet.contracts.base import encode
from sublet.contracts.jobs import MAX_SUBMISSION_BYTES, Array, Job, JobState, Submission
from sublet.jobspec import arrays
from sublet.units import format_size
from sublet_scheduler.jobs import snapshots

# The most tasks that may be cancelled before their turn, since the array's record lists each of them.
MOST_EARLY = 1000


def admit(asked: Submission) -> tuple[Array | None, bytes | None]:
    """A submission's array and its packed lines. Raises `ValueError`."""
    packed = asked.packed_lines if asked.each_line is None else arrays.pack(asked.each_line)
    if packed is None and asked.array is None:
        if asked.max_fails is not None:
            raise ValueError("max_fails is for an array; give array or each_line too")
        return None, None
    text, limit = arrays.parse(asked.array, None if packed is None else len(arrays.lines(packed)))
    if packed and (copies := asked.command.count(arrays.PLACEHOLDER)) > 1:
        longest = max(map(len, map(encode, arrays.lines(packed))))
        if copies * longest > MAX_SUBMISSION_BYTES:
            raise ValueError(
                f"{copies} copies of the longest line are over {format_size(MAX_SUBMISSION_BYTES)}; "
                "use fewer {}, or read SUBLET_TASK_LINE"
            )
    return fresh(text, limit, asked.max_fails, bool(packed)), packed


def fresh(indices: str, limit: int | None, max_fails: int | None, has_lines: bool) -> Array:
    size = len(arrays.indices(indices))
    return Array(
        indices=indices, size=size, queued=size, limit=limit, max_fails=max_fails, has_lines=has_lines
    )


def wants_a_gpu(array: Array) -> bool:
    return bool(array.unrecorded) and not array.stopped and array.active < (array.limit or array.size)


def task(job: Job, index: int) -> Job:
    """The record of an array's task, as it is before the task is first placed."""
    line = arrays.lines(job.lines)[index - 1] if job.lines else None
    word = str(index) if line is None else line
    env = {"SUBLET_ARRAY_ID": job.id, "SUBLET_TASK_ID": str(index)}
    if line is not None:
        env["SUBLET_TASK_LINE"] = line
    stopped = (job.array and job.array.stopped) or (job.reason if job.finished else None)
    return replace(
        job,
        id=f"{job.id}_{index}",
        state="cancelled" if stopped else "queued",
        reason=stopped or "",
        exit_code=None,
        command=tuple(word if it == arrays.PLACEHOLDER else it for it in job.command),
        env=job.env | env,
        keep=tuple(it.replace(arrays.PLACEHOLDER, word) for it in job.keep),
        files=None,
        array=None,
        lines=None,
        key=None,
        repeats=(),
        after=(),
        cancel_reason=None,
    )


def folder_in_common(job: Job) -> str | None:
    """Why an array cannot run where its kept folders are the user's own, if several tasks would keep one at once."""
    common = next((it for it in job.keep if arrays.PLACEHOLDER not in it), None)
    if common and job.array and min(job.array.limit or job.array.size, job.array.size) > 1:
        return f"its tasks would all keep {common} at once; give each a folder of its own, like --keep {common}/{{}}"
    return None


def with_problem_of(job: Job, task: Job) -> Job:
    """The array's job, showing why one task's files are not saved. It shows the first such task."""
    prefix = f"task {task.id}: "
    if job.unsaved and not job.unsaved.startswith(prefix):
        return job
    return snapshots.changed(job, unsaved=task.unsaved and prefix + task.unsaved)


def is_unrecorded(array: Array, index: int) -> bool:
    position = arrays.indices(array.indices).position(index)
    return position is not None and position >= array.reached and index not in array.early


def next_index(array: Array) -> int:
    return arrays.indices(array.indices)[array.reached]


def counted(job: Job, array: Array, before: Job | None, after: Job, at: float) -> Job:
    """The array's job, after a change to one of its tasks."""
    if before is None:
        array = _recorded(array, after.order[1])
    was, now = _counted_as(before.state if before else "queued"), _counted_as(after.state)
    if was != now:
        counts = {was: getattr(array, was) - 1, now: getattr(array, now) + 1}
        array = replace(array, active=array.active - after.finished, **counts)
    job = replace(job, array=array, state="running" if now == "running" else job.state)
    if now == "failed" and job.exit_code is None:
        job = replace(job, exit_code=after.exit_status)
    if array.max_fails is not None and array.failed > array.max_fails:
        return stop(job, array, f"more than {array.max_fails} of its array's tasks failed (--max-fails)", at)
    return _finished_if_done(job, array, at)


def stop(job: Job, array: Array, reason: str, at: float) -> Job:
    """Start no more of an array's tasks. Those that have a record are left for the caller to cancel."""
    if not array.stopped:
        rest = array.unrecorded
        array = replace(array, stopped=reason, queued=array.queued - rest, cancelled=array.cancelled + rest)
    return _finished_if_done(replace(job, array=array), array, at)


def unsuccessful(array: Array, tasks: Iterable[Job]) -> str | None:
    """The indices to try again, or None if history has dropped some of them."""
    every = arrays.indices(array.indices)
    found = {it.order[1] for it in tasks if it.state != "succeeded"}
    found.update(every[position] for position in range(array.reached, array.size))
    return arrays.as_text(found) if len(found) == array.size - array.succeeded else None


def _recorded(array: Array, index: int) -> Array:
    every, early, reached = arrays.indices(array.indices), {index, *array.early}, array.reached
    while reached < array.size and every[reached] in early:
        early.remove(every[reached])
        reached += 1
    return replace(array, reached=reached, early=tuple(sorted(early)), active=array.active + 1)


def _counted_as(state: JobState) -> str:
    return "failed" if state in ("expired", "rejected") else state


def _finished_if_done(job: Job, array: Array, at: float) -> Job:
    if array.queued or array.running:
        return job
    state: JobState = "cancelled" if array.cancelled else "succeeded"
    if array.failed and not job.cancel_reason:
        state = "failed"
    reason = array.tally + (f"; {array.stopped}" if array.stopped else "")
    exit_code = 0 if state == "succeeded" else job.exit_code
    return replace(job, state=state, reason=reason, ended_at=at, exit_code=exit_code)
