"""Decides when a changed job is published to its user."""

import math
from collections.abc import Mapping

from sublet.contracts.jobs import Job

_COUNTS_SECONDS = 0.1


class JobEvents:
    """Unpublished changes. An array's counts change with every task, so they go out ten times a second at most."""

    def __init__(self) -> None:
        self._unsent: dict[str, Job] = {}
        self._counts_sent_at = -math.inf

    def due(self, changed: Mapping[str, Job], now: float) -> list[Job]:
        self._unsent.update(changed)
        with_counts = now - self._counts_sent_at >= _COUNTS_SECONDS
        due = [it for it in self._unsent.values() if with_counts or it.finished or not it.array]
        for job in due:
            del self._unsent[job.id]
            if job.array:
                self._counts_sent_at = now
        return due
