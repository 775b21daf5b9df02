"""Summaries of attempts, a page at a time, for the report and the timeline."""

from collections.abc import Iterator

from sublet.contracts import scheduler_api
from sublet.contracts.accounting import Use, UseOutcome
from sublet.contracts.base import encode
from sublet.contracts.jobs import Attempt, Job
from sublet_scheduler.jobs.table import JobTable

# A page ends only between jobs, so this leaves room in a message for one more.
_PAGE_BYTES = 2**18


def page(table: JobTable, request: scheduler_api.ListUses, user: str | None) -> scheduler_api.Uses:
    """One page of a user's attempts. With no user, of everybody's."""
    found: list[Use] = []
    kept_since, size = table.kept_since, 0
    for job in _newest_first(table, request, user):
        if job.attempts and job.attempts[0].number > 1:  # a record keeps only its latest attempts
            kept_since = max(kept_since, job.attempts[0].granted_at)
        for attempt in job.attempts:
            if attempt.ended_at is None or attempt.ended_at >= request.since:
                uses = list(_uses(job, attempt))
                found += uses
                size += len(encode(uses))
        if size >= _PAGE_BYTES:
            return scheduler_api.Uses(tuple(found), job.order, kept_since)
    return scheduler_api.Uses(tuple(found), None, kept_since)


def _newest_first(table: JobTable, request: scheduler_api.ListUses, user: str | None) -> Iterator[Job]:
    number, index = request.cursor or (None, None)
    for job in table.newest_first(user, before=None if number is None else number + 1):
        if job.ended_at and job.ended_at < request.since:
            continue
        resumed = job.order[0] == number
        if job.array:
            yield from table.tasks_of(job, before=index if resumed else None)
        elif not resumed:
            yield job


def _uses(job: Job, attempt: Attempt) -> Iterator[Use]:
    parts = attempt.leases
    # An owner can come back while the guest is still being started.
    started_at = attempt.started_at or (attempt.ended_at if attempt.owner_signal else None)
    if started_at is None:
        return
    signalled = next((it for it in parts if it.outcome and it.outcome.owner_signal), parts[0])
    for part in parts:
        # A part's GPUs can be lent again as soon as it ends, while the other parts run on.
        own = part.outcome
        yield Use(
            job.id,
            job.name if part is signalled else None,
            attempt.number,
            job.user,
            part.node,
            part.gpus,
            (own.started_at or min(started_at, own.ended_at)) if own else started_at,
            own.ended_at if own else attempt.ended_at,
            _outcome(attempt),
            attempt.owner_signal if part is signalled else None,
            attempt.handback_seconds if part is signalled else None,
            attempt.saved_at,
            own.reason == "lost" if own else attempt.status == "lost",
        )


def _outcome(attempt: Attempt) -> UseOutcome:
    if attempt.status == "running":
        return "running"
    if attempt.status in ("preempted", "lost") or attempt.reason == "not_renewed":
        return "evicted"
    return "succeeded" if (attempt.reason, attempt.exit_code) == ("exited", 0) else "stopped"
