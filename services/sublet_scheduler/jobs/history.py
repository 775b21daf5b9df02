"""Which finished jobs are kept, so that no user's history crowds out another's."""

from collections import deque

from sublet.contracts.jobs import MAX_SWEEP_BYTES, Job
from sublet_scheduler.jobs.quotas import size

HISTORY_BYTES = 256 * 2**20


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
