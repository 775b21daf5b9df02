"""Turns a job's record into consecutive spans, for `sublet trace`.

The record's times come from the scheduler's clock and from each node's, which may disagree. So each span
is measured alone and placed after the previous one. None is negative, and running time is by the node's clock.
"""

from sublet.contracts.base import trace_id
from sublet.contracts.cli_output import Lifecycle, Phase, Span
from sublet.contracts.jobs import Job
from sublet.errors import SubletError

_SIGNALS = {
    "claim": "a claim",
    "cuda_init": "an owner's program started CUDA",
    "training": "a training event",
    "process": "an owner's process",
}


def of(job: Job, now: float) -> Lifecycle:
    if job.array:
        raise SubletError(
            f"job {job.id} is an array; name one of its tasks, from: sublet jobs --array {job.id}"
        )
    spans: list[Span] = []
    offset = 0.0

    def add(phase: Phase, attempt: int | None, start: float, end: float | None, detail: str = "") -> None:
        nonlocal offset
        seconds = max((now if end is None else end) - start, 0.0)
        spans.append(
            Span(
                phase=phase,
                attempt=attempt,
                offset_seconds=offset,
                seconds=seconds,
                ongoing=end is None,
                detail=detail,
            )
        )
        offset += 0 if phase == "hand-back" else seconds  # the job is queued again meanwhile

    since: float | None = job.submitted_at
    for it in job.attempts:
        if not spans and it.number > 1:
            add("forgotten", None, job.submitted_at, it.granted_at, f"the attempts before number {it.number}")
        else:
            add("queued", it.number, since or it.granted_at, it.granted_at)
        end = f"{it.status}: {it.detail}" if it.ended_at else ""
        if it.started_at is None:
            detail = f"on {it.place}; {end}" if end else f"on {it.place}"
            add("starting", it.number, it.granted_at, it.ended_at, detail)
        else:
            add("starting", it.number, it.granted_at, it.started_at, f"on {it.place}")
            add("running", it.number, it.started_at, it.ended_at, end)
        if it.handback_seconds is not None:
            cause = _SIGNALS.get(it.owner_signal or "", "an owner came")
            add("hand-back", it.number, 0, it.handback_seconds, f"after {cause}")
        since = it.ended_at
    if since is not None and not (job.attempts and job.ended_at == since):
        add("queued", None, since, job.ended_at, job.reason)
    return Lifecycle(
        id=job.id,
        state=job.state,
        trace_id=trace_id(job.traceparent),
        submitted_at=job.submitted_at,
        seconds=offset,
        spans=tuple(spans),
    )
