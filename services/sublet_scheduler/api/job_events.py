"""Which changed jobs to tell their users of, and when."""

import math
from collections.abc import Mapping

from sublet.contracts.jobs import Job

_COUNTS_SECONDS = 0.1


class JobEvents:
    """An array's counts change with each of its tasks, so only the latest of a moment are told."""

    def __init__(self) -> None:
        self._untold: dict[str, Job] = {}
        self._counts_told_at = -math.inf

    def due(self, changed: Mapping[str, Job], now: float) -> list[Job]:
        self._untold.update(changed)
        with_counts = now - self._counts_told_at >= _COUNTS_SECONDS
        due = [it for it in self._untold.values() if with_counts or it.finished or not it.array]
        for job in due:
            del self._untold[job.id]
            if job.array:
                self._counts_told_at = now
        return due
