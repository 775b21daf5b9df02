"""Jobs' numbers in order, so that a page of a list costs the same however many jobs there are."""

import bisect
import heapq
from collections.abc import Collection, Iterator

from sublet.contracts.jobs import Job, JobState


class IdIndex:
    """A sorted list of numbers for each state."""

    def __init__(self) -> None:
        self._numbers: dict[JobState, list[int]] = {}

    def move(self, number: int, before: Job | None, after: Job | None) -> None:
        """Move a number between states. `before` is None for a new job, and `after` for a dropped one."""
        if before:
            numbers = self._numbers[before.state]
            del numbers[bisect.bisect_left(numbers, number)]
        if after:
            bisect.insort(self._numbers.setdefault(after.state, []), number)

    def descending(self, states: Collection[JobState] = (), below: int | None = None) -> Iterator[int]:
        """The numbers in these states, or in all. Nothing may be moved while they are being read."""
        runs = []
        for state, numbers in self._numbers.items():
            if not states or state in states:
                end = len(numbers) if below is None else bisect.bisect_left(numbers, below)
                runs.append(map(numbers.__getitem__, reversed(range(end))))
        return heapq.merge(*runs, reverse=True)
