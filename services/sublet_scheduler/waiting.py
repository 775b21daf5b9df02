"""The queue. Users take turns. Each user's jobs go by priority, then by id, so an evicted job goes back to its place."""

import bisect
import heapq
from collections.abc import Callable, Collection

from sublet.contracts.jobs import Job
from sublet_scheduler.placement import Needs

# It ends with the job's id.
_Place = tuple[int, int, int, str]


def _place(job: Job) -> _Place:
    return (-job.priority, *job.order, job.id)


class Waiting:
    def __init__(self) -> None:
        # For each user: all their jobs, and a line for each kind.
        self._everyone: dict[str, list[_Place]] = {}
        self._lines: dict[str, dict[Needs, list[_Place]]] = {}
        # Jobs that are backing off, and until when.
        self.resting: dict[str, tuple[float, Job]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __contains__(self, needs: Needs) -> bool:
        return needs in self._lines.get(needs.user or "", ())

    @property
    def users(self) -> Collection[str]:
        return self._lines.keys()

    def add(self, job: Job, not_before: float | None = None) -> None:
        if not_before is None:
            place = _place(job)
            bisect.insort(self._lines.setdefault(job.user, {}).setdefault(Needs.of(job), []), place)
            bisect.insort(self._everyone.setdefault(job.user, []), place)
        else:
            self.resting[job.id] = (not_before, job)

    def remove(self, job: Job) -> None:
        if self.resting.pop(job.id, None) is None:
            place, lines, needs = _place(job), self._lines[job.user], Needs.of(job)
            for line in (lines[needs], self._everyone[job.user]):
                del line[bisect.bisect_left(line, place)]
            if not lines[needs]:
                del lines[needs]
            if not lines:
                del self._lines[job.user], self._everyone[job.user]

    def wake(self, now: float) -> None:
        for until, job in list(self.resting.values()):
            if until <= now:
                del self.resting[job.id]
                self.add(job)

    def ahead_of(self, job: Job) -> int:
        """Of the same user's."""
        own = self._everyone.get(job.user, [])
        return bisect.bisect_left(own, _place(job)[:2])

    def serve(
        self, rank: Callable[[str], float], place: Callable[[str, Needs], bool], room: Callable[[], bool]
    ) -> None:
        """Offer jobs to `place`, which removes those it takes, from the user of lowest rank. One refusal closes a line."""
        turns = [(rank(user), own[0][1], user) for user, own in self._everyone.items()]
        heapq.heapify(turns)
        heads_of: dict[str, list[tuple[_Place, Needs]]] = {}
        while turns and room():
            _, age, user = heapq.heappop(turns)
            lines = self._lines[user]
            if user not in heads_of:
                heads_of[user] = sorted((line[0], needs) for needs, line in lines.items())
            heads = heads_of[user]
            first, needs = heapq.heappop(heads)
            if place(first[-1], needs) and needs in lines:
                heapq.heappush(heads, (lines[needs][0], needs))
            if heads:
                heapq.heappush(turns, (rank(user), age, user))
