"""The queue. A job's place is its id, so an evicted job goes back to where it was."""

import bisect
import heapq
from collections.abc import Callable

from sublet_scheduler.placement import Needs


class Waiting:
    def __init__(self) -> None:
        self._lines: dict[Needs, list[int]] = {}
        self._everyone: list[int] = []
        # Jobs that are backing off: until when, and their line.
        self.resting: dict[int, tuple[float, Needs]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, job_id: int, needs: Needs, not_before: float | None = None) -> None:
        if not_before is None:
            bisect.insort(self._lines.setdefault(needs, []), job_id)
            bisect.insort(self._everyone, job_id)
        else:
            self.resting[job_id] = (not_before, needs)

    def remove(self, job_id: int, needs: Needs) -> None:
        if self.resting.pop(job_id, None) is None:
            line = self._lines[needs]
            del line[bisect.bisect_left(line, job_id)]
            del self._everyone[bisect.bisect_left(self._everyone, job_id)]
            if not line:
                del self._lines[needs]

    def wake(self, now: float) -> None:
        for job_id, (until, needs) in list(self.resting.items()):
            if until <= now:
                del self.resting[job_id]
                self.add(job_id, needs)

    def ahead_of(self, job_id: int) -> int:
        return bisect.bisect_left(self._everyone, job_id)

    def serve(self, place: Callable[[int, Needs], bool]) -> None:
        """Offer jobs to `place`, oldest first. It removes those it takes. One refusal closes a whole line."""
        heads = [(line[0], needs) for needs, line in self._lines.items()]
        heapq.heapify(heads)
        while heads:
            job_id, needs = heapq.heappop(heads)
            if place(job_id, needs) and needs in self._lines:
                heapq.heappush(heads, (self._lines[needs][0], needs))
