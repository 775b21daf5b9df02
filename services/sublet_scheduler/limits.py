"""What keeps one user from crowding out the rest."""

from collections import Counter, deque

from sublet.contracts.base import encode
from sublet.contracts.jobs import MAX_SWEEP_BYTES, Job
from sublet.units import format_size

QUEUED_BYTES_PER_USER = 256 * 2**20
HISTORY_BYTES = 256 * 2**20
_BURST_SECONDS = 2


def size(job: Job) -> int:
    """What was submitted, as the journal stores it."""
    return len(encode((job.command, job.env, job.cwd))) + len(job.lines or b"")


class History:
    """Finished jobs, oldest first, limited by count and by size."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._sizes: deque[tuple[str, int, float]] = deque()
        self._bytes = 0

    def add(self, job: Job) -> list[str]:
        """Returns the jobs that no longer fit."""
        self._sizes.append((job.id, size(job), job.ended_at or 0))
        self._bytes += self._sizes[-1][1]
        dropped = []
        while len(self._sizes) > self._most or self._bytes > HISTORY_BYTES:
            job_id, freed, _ = self._sizes.popleft()
            self._bytes -= freed
            dropped.append(job_id)
        return dropped

    @property
    def kept_since(self) -> float:
        """0 while it has room. Judged by how full it is, since nothing remembers a drop across a restart."""
        full = len(self._sizes) >= self._most or self._bytes > HISTORY_BYTES - 2 * MAX_SWEEP_BYTES
        return self._sizes[0][2] if full and self._sizes else 0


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


class Pace:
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
