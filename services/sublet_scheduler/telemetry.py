"""The scheduler's logs, metrics and spans."""

import logging
from collections.abc import Iterable
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from sublet.contracts.base import trace_id
from sublet.contracts.jobs import Attempt, Job, JobState
from sublet.contracts.leases import Outcome
from sublet.telemetry import tracing
from sublet.telemetry.metrics import SECONDS_BUCKETS
from sublet_scheduler.jobs.table import Change
from sublet_scheduler.nodes.health_breaker import Overruled

log = logging.getLogger(__name__)

_JOBS = Gauge("sublet_jobs", "Jobs that are not finished", ["state"])
_UNSAVED = Gauge("sublet_jobs_unsaved", "Unfinished jobs whose files are not being saved", ["state"])
_FINISHED = Counter("sublet_jobs_finished", "Jobs that reached their outcome", ["state"])
_ATTEMPTS = Counter("sublet_attempts_ended", "Attempts that ended", ["status"])
_WAIT = Histogram(
    "sublet_queue_wait_seconds",
    "From entering the queue to a grant",
    buckets=(*SECONDS_BUCKETS, 300, 1800, 7200),
)
_BREAKER = Gauge(
    "sublet_health_breaker_open", "1 while a check quarantines no GPU of a model", ["check", "model"]
)
_SILENT = Gauge("sublet_node_silent", "1 for each node whose sensor or executor is not heard", ["node"])
LEADER = Gauge("sublet_scheduler_leader", "1 on the scheduler that leads, 0 on a standby")
JOURNAL_WRITE = Histogram(
    "sublet_journal_write_seconds", "To store one batch of decisions", buckets=SECONDS_BUCKETS
)


def lease_span(job: Job, lease_id: str) -> str:
    return tracing.child(job.traceparent, lease_id)


def stepped_down() -> None:
    """Clear the leader's gauges, which a standby must not go on exporting."""
    LEADER.set(0)
    for gauge in (_JOBS, _UNSAVED, _BREAKER, _SILENT):
        gauge.clear()


class Telemetry:
    def __init__(self, tracer: tracing.Tracer, jobs: Iterable[Job]) -> None:
        self._tracer = tracer
        # Jobs whose submitter sent no trace, so that the first span is the scheduler's to record.
        self.untraced: set[str] = set()
        self._overruled: Overruled = frozenset()
        self._silent: set[str] = set()
        # Prometheus sees no increase in a series that starts at 1.
        for state in get_args(JobState):
            if state in ("queued", "running"):
                _JOBS.labels(state).set(0)
                _UNSAVED.labels(state).set(0)
            else:
                _FINISHED.labels(state)
        for status in (*get_args(Outcome), "lost"):
            _ATTEMPTS.labels(status)
        for job in jobs:
            if job.array:
                _JOBS.labels("queued").inc(_unrecorded(job))
            elif not job.finished:
                _JOBS.labels(job.state).inc()
                _count_unsaved(job, 1)

    def note(self, change: Change, at: float) -> None:
        before, job = change
        if before is None and job.id in self.untraced:
            self.untraced.remove(job.id)
            self._tracer.record("submit", job.traceparent, None, job.submitted_at, at, _about(job))
        if job.array:  # its tasks are the jobs that count
            _JOBS.labels("queued").inc(_unrecorded(job) - _unrecorded(before))
            return
        _count_unsaved(before, -1)
        _count_unsaved(job, 1)
        was_open, is_open = before.open_attempt if before else None, job.open_attempt
        if before and not before.finished and not was_open and (is_open or job.finished):
            self._record_wait(before, is_open.granted_at if is_open else at)
        if was_open and not is_open and job.attempts and job.attempts[-1].lease_id == was_open.lease_id:
            self._record_attempt(job, job.attempts[-1])
        if before is None or before.state != job.state:
            if before:
                _JOBS.labels(before.state).dec()
            (_FINISHED if job.finished else _JOBS).labels(job.state).inc()
            fields = {"state": job.state, "reason": job.reason, "trace_id": trace_id(job.traceparent)}
            level = logging.INFO if job.finished else logging.DEBUG
            log.log(level, f"job {job.state}", extra=_about(job) | fields)

    def note_breaker(self, overruled: Overruled) -> None:
        for check, model in overruled ^ self._overruled:
            is_open = (check, model) in overruled
            _BREAKER.labels(check, model or "").set(is_open)
            what = "opened" if is_open else "closed"
            log.warning(f"health breaker {what}", extra={"check": check, "model": model})
        self._overruled = overruled

    def note_silence(self, silent: set[str]) -> None:
        for name in silent - self._silent:
            _SILENT.labels(name).set(1)
        for name in self._silent - silent:
            _SILENT.remove(name)
        self._silent = silent

    def _record_wait(self, job: Job, until: float) -> None:
        since = (job.attempts[-1].ended_at if job.attempts else None) or job.submitted_at
        _WAIT.observe(max(0.0, until - since))
        if self._tracer.enabled:
            span = tracing.child(job.traceparent, f"queued until {until}")
            self._tracer.record("queued", span, job.traceparent, since, until, _about(job))

    def _record_attempt(self, job: Job, attempt: Attempt) -> None:
        _ATTEMPTS.labels(attempt.status).inc()
        if self._tracer.enabled:
            attributes: tracing.Attributes = {
                **_about(job),
                "attempt": attempt.number,
                "lease_id": attempt.lease_id,
                "node": attempt.node,
                "gpus": ",".join(attempt.gpu_uuids),
                "simulated": attempt.simulated,
                "status": attempt.status,
                "reason": attempt.reason,
                "exit_code": attempt.exit_code,
            }
            error = attempt.detail if attempt.status in ("failed", "lost") else None
            span, end = lease_span(job, attempt.lease_id), attempt.ended_at or attempt.granted_at
            self._tracer.record("lease", span, job.traceparent, attempt.granted_at, end, attributes, error)


def _count_unsaved(job: Job | None, change: int) -> None:
    if job and job.unsaved and not job.finished:
        _UNSAVED.labels(job.state).inc(change)


def _unrecorded(job: Job | None) -> int:
    return job.array.unrecorded if job and job.array and not (job.finished or job.array.stopped) else 0


def _about(job: Job) -> dict[str, str]:
    return {"job_id": job.id, "user": job.user}
