"""The changes of an array's state, as pure functions. Its record counts its tasks, and it finishes with the last of them."""

from collections.abc import Iterable

from msgspec.structs import replace

from sublet.contracts.jobs import Array, Held, Job, JobState, Submission
from sublet.jobspec import arrays, grids, placeholders
from sublet_scheduler.jobs import snapshots, task_texts

# The most tasks that may be cancelled or held before their turn, since the array's record lists each of them.
MOST_EARLY = 1000


def admit(asked: Submission) -> tuple[Array | None, bytes | None]:
    """A submission's array and its packed lines. Raises `ValueError`."""
    packed = asked.packed_lines if asked.each_line is None else arrays.pack(asked.each_line)
    if asked.grid is not None:
        if packed is not None:
            raise ValueError("an array has a grid or lines, not both; give the lines as values of the grid")
        grids.check(asked.grid)
        text, limit = arrays.parse(asked.array, grids.size(asked.grid), "grid's tasks")
    elif packed is not None or asked.array is not None:
        text, limit = arrays.parse(asked.array, None if packed is None else len(arrays.lines(packed)))
    elif asked.max_fails is not None:
        raise ValueError("max_fails is for an array; give array, each_line or grid too")
    else:
        return None, None
    task_texts.check(asked, arrays.lines(packed) if packed else None, arrays.indices(text).bounds[1])
    return fresh(text, limit, asked.max_fails, bool(packed), asked.grid or {}), packed


def fresh(
    indices: str, limit: int | None, max_fails: int | None, has_lines: bool, grid: dict[str, tuple[str, ...]]
) -> Array:
    size = len(arrays.indices(indices))
    return Array(
        indices=indices,
        size=size,
        queued=size,
        limit=limit,
        max_fails=max_fails,
        has_lines=has_lines,
        grid=grid,
    )


def wants_a_gpu(job: Job, array: Array) -> bool:
    ready = len(array.released_tasks) if job.held else array.unrecorded - len(array.held_tasks)
    return ready > 0 and not array.stopped and array.active < (array.limit or array.size)


def task(job: Job, index: int) -> Job:
    """The record of an array's task, as it is before the task is first placed."""
    line = arrays.lines(job.lines)[index - 1] if job.lines else None
    values = grids.values_of(job.array.grid, index) if job.array else {}
    texts = task_texts.of(job).filled(str(index) if line is None else line, values)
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
        command=tuple(texts.command),
        env={**texts.env, **env},
        keep=tuple(texts.keep),
        grid_values=values,
        files=None,
        array=None,
        lines=None,
        key=None,
        repeats=(),
        notify=(),
        notices=(),
        after=(),
        cancel_reason=None,
        held=_hold_on(job, job.array, index) if job.array else None,
    )


def _hold_on(job: Job, array: Array, index: int) -> Held | None:
    """The hold on a task that has no record. An admin's comes before the user's own."""
    of_array = None if index in array.released_tasks else job.held
    of_task = array.tasks_held if index in array.held_tasks else None
    return of_array if of_array and of_array.by != job.user else of_task or of_array


def folder_in_common(job: Job) -> str | None:
    """Why an array cannot run where its kept folders are the user's own, if several tasks would keep one at once."""
    if job.array is None or job.sync or min(job.array.limit or job.array.size, job.array.size) == 1:
        return None
    varied = [name for name, values in job.array.grid.items() if len(values) > 1]
    for path in job.keep:
        named = placeholders.names_in([path])
        missing = [f"{{{it}}}" for it in varied if it not in named]
        if placeholders.PLAIN not in path and (missing or not varied):
            which = "several of its tasks would" if named else "its tasks would all"
            own = "-".join(missing) or placeholders.PLAIN
            return f"{which} keep {path} at once; give each a folder of its own, like --keep {path}/{own}"
    return None


def with_problem_of(job: Job, task: Job) -> Job:
    """The array's job, showing why one task's files are not saved. It shows the first such task."""
    prefix = f"task {task.id}: "
    if job.unsaved and not job.unsaved.startswith(prefix):
        return job
    return snapshots.changed(job, unsaved=task.unsaved and prefix + task.unsaved)


def has_index(array: Array, index: int) -> bool:
    return arrays.indices(array.indices).position(index) is not None


def is_unrecorded(array: Array, index: int) -> bool:
    position = arrays.indices(array.indices).position(index)
    if position is None:
        return False
    return index not in array.early if position >= array.reached else index in array.passed_over


def next_index(array: Array) -> int:
    held = set(array.held_tasks)
    first = next((it for it in array.released_tasks or array.passed_over if it not in held), None)
    return arrays.indices(array.indices)[array.reached] if first is None else first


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


def stop(job: Job, array: Array, reason: str, at: float, let_finish: bool = False) -> Job:
    """Start no more of an array's tasks. Unless `let_finish`, the caller is to cancel those that have a record."""
    if not cancels_tasks(array):
        rest = 0 if array.stopped else array.unrecorded
        array = replace(array, stopped=reason, queued=array.queued - rest, cancelled=array.cancelled + rest)
        array = replace(
            array, lets_tasks_finish=let_finish, held_tasks=(), tasks_held=None, released_tasks=()
        )
    return _finished_if_done(replace(job, array=array), array, at)


def cancels_tasks(array: Array | None) -> str | None:
    """Why an array's unfinished tasks are to be cancelled."""
    return array.stopped if array and not array.lets_tasks_finish else None


def unsuccessful(array: Array, tasks: Iterable[Job]) -> str | None:
    """The indices to try again, or None if history has dropped some of them."""
    every = arrays.indices(array.indices)
    found = {every[position] for position in range(array.reached, array.size)}.difference(array.early)
    found.update(array.passed_over, (it.order[1] for it in tasks if it.state != "succeeded"))
    return arrays.as_text(found) if len(found) == array.size - array.succeeded else None


def advanced(array: Array) -> Array:
    """The array, with its turn moved past the tasks that have a record already or are held."""
    every, early, held = arrays.indices(array.indices), set(array.early), set(array.held_tasks)
    reached, passed_over = array.reached, [*array.passed_over]
    while reached < array.size and ((index := every[reached]) in early or index in held):
        if index in early:
            early.remove(index)
        else:
            passed_over.append(index)
        reached += 1
    return replace(array, reached=reached, early=tuple(sorted(early)), passed_over=tuple(passed_over))


def _recorded(array: Array, index: int) -> Array:
    def without(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(it for it in indices if it != index) if index in indices else indices

    held_tasks = without(array.held_tasks)
    array = replace(
        array,
        early=array.early if index in array.passed_over else (*array.early, index),
        passed_over=without(array.passed_over),
        held_tasks=held_tasks,
        tasks_held=array.tasks_held if held_tasks else None,
        released_tasks=without(array.released_tasks),
        active=array.active + 1,
    )
    return advanced(array)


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
