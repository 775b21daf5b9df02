"""Holding and releasing jobs, as pure functions. A held job starts no attempt, and one that runs is left to run.

A task whose turn has not come has no record, so its array's record says whether it is held.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from sublet.contracts.jobs import Held, Job
from sublet_scheduler.jobs import arrays


def stronger(job: Job, first: Held | None, second: Held) -> Held:
    """The hold that stands when a job is held again. A user's own never takes the place of an admin's."""
    return first if first and first.by != job.user and second.by == job.user else second


def may_release(job: Job, held: Held | None, admin: bool) -> bool:
    return admin or held is None or held.by == job.user


def held(job: Job, hold: Held) -> Job:
    """The job, held. For an array, that covers the tasks whose turn has not come."""
    array = job.array and replace(job.array, released_tasks=())
    return replace(job, held=stronger(job, job.held, hold), array=array)


def released(job: Job, admin: bool) -> Job:
    array = job.array and replace(job.array, released_tasks=())
    if array and may_release(job, array.tasks_held, admin):
        array = replace(array, held_tasks=(), tasks_held=None)
    return replace(job, held=None, array=array)


def with_tasks_held(job: Job, tasks: Iterable[Job], hold: Held) -> Job:
    assert job.array
    array, indices = job.array, {it.order[1] for it in tasks}
    array = replace(
        array,
        held_tasks=tuple(sorted({*array.held_tasks, *indices})),
        tasks_held=stronger(job, array.tasks_held, hold),
        released_tasks=tuple(sorted(set(array.released_tasks).difference(indices))),
    )
    return replace(job, array=arrays.advanced(array))


def with_tasks_released(job: Job, tasks: Iterable[Job]) -> Job:
    assert job.array
    array, indices = job.array, {it.order[1] for it in tasks}
    still = tuple(sorted(set(array.held_tasks).difference(indices)))
    released_tasks = tuple(sorted({*array.released_tasks, *indices})) if job.held else ()
    tasks_held = array.tasks_held if still else None
    return replace(
        job, array=replace(array, held_tasks=still, tasks_held=tasks_held, released_tasks=released_tasks)
    )


def text(job: Job, hold: Held) -> str:
    """Who holds a job, and how to let it go on."""
    why = f" ({hold.reason})" if hold.reason else ""
    who = "" if hold.by == job.user else "ask an admin to "
    return f"held by {hold.by}{why}; {who}release it with: sublet release {job.id}"
