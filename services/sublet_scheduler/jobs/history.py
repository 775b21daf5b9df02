"""Which finished jobs are kept."""

from collections import deque

from sublet.contracts.jobs import MAX_SWEEP_BYTES, Job
from sublet_scheduler.jobs.quotas import size

HISTORY_BYTES = 256 * 2**20


class History:
    """Finished jobs, oldest first, limited by count and by size."""

    def __init__(self, most: int) -> None:
        self._most = most
        # Each job's id, its size and when it ended.
        self._kept: deque[tuple[str, int, float]] = deque()
        self._bytes = 0

    def add(self, job: Job) -> list[str]:
        """Add a job, and return the ids of those that no longer fit."""
        lines = sum(len(it.stderr_tail or "") for it in job.attempts)
        self._kept.append((job.id, size(job) + lines, job.ended_at or 0))
        self._bytes += self._kept[-1][1]
        dropped = []
        while len(self._kept) > self._most or self._bytes > HISTORY_BYTES:
            job_id, freed, _ = self._kept.popleft()
            self._bytes -= freed
            dropped.append(job_id)
        return dropped

    @property
    def kept_since(self) -> float:
        """When the oldest job ended, or 0 if there is still room. A drop is not remembered across a restart."""
        full = len(self._kept) >= self._most or self._bytes > HISTORY_BYTES - 2 * MAX_SWEEP_BYTES
        return self._kept[0][2] if full and self._kept else 0
