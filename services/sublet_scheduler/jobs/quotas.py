"""Limits for each user, so that one cannot crowd out the rest."""

from collections import Counter

from sublet.contracts.base import encode
from sublet.contracts.job_spec import RunSpec, spec_values
from sublet.contracts.jobs import Job
from sublet.units import format_size

QUEUED_BYTES_PER_USER = 256 * 2**20
_BURST_SECONDS = 2


def size(job: Job) -> int:
    """The bytes that the journal takes for the parts of a job that can be large."""
    grid = job.array.grid if job.array else job.grid_values
    return len(encode([*spec_values(job, RunSpec).values(), grid, *job.notify])) + len(job.lines or b"")


class Quotas:
    """Each user's unfinished jobs, by count and by size."""

    def __init__(self, jobs_per_user: int) -> None:
        self._jobs_per_user = jobs_per_user
        self._jobs: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    def count(self, job: Job, change: int) -> None:
        if change:
            self._jobs[job.user] += change
            self._bytes[job.user] += change * size(job)

    def excess(self, job: Job) -> str | None:
        if self._jobs[job.user] >= self._jobs_per_user:
            return f"you have {self._jobs_per_user} unfinished jobs, which is the limit; wait, or cancel some"
        if self._bytes[job.user] + size(job) > QUEUED_BYTES_PER_USER:
            limit = format_size(QUEUED_BYTES_PER_USER)
            return f"your unfinished jobs' commands and variables are over {limit}; wait, or cancel some"
        return None


class RateLimiter:
    """A token bucket for each user."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._buckets: dict[str, tuple[float, float]] = {}

    def allows(self, user: str, now: float) -> bool:
        full = self._per_second * _BURST_SECONDS
        tokens, at = self._buckets.get(user, (full, now))
        tokens = min(full, tokens + (now - at) * self._per_second)
        self._buckets[user] = (tokens - (tokens >= 1), now)
        return tokens >= 1
