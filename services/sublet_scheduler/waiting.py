"""The queue. Each user has a line for each kind of job. A job's place is by priority, then by id."""

import bisect
from typing import NamedTuple

from sublet.contracts.jobs import Job
from sublet_scheduler import lengths
from sublet_scheduler.placement import Needs

# A user with more lines than this has further jobs told apart only coarsely, so that a round stays quick.
_FINE_LINES = 16


class Line(NamedTuple):
    needs: Needs
    kind: str = ""
    # Roughly how long its jobs have run before without finishing.
    ran_seconds: float = 0

    def having_run(self, seconds: float) -> "Line":
        """That says nothing new of a job with a time limit, and a minute says nothing of any."""
        if self.needs.seconds or seconds < 60:
            return self
        return self._replace(ran_seconds=max(self.ran_seconds, lengths.rounded_up(seconds)))


class Ticket(NamedTuple):
    """It sorts in the order of its line."""

    lowness: int
    order: tuple[int, int]
    submitted_at: float
    job_id: str
    line: Line

    @classmethod
    def of(cls, job: Job) -> "Ticket":
        ran = max(
            (it.ended_at - it.started_at for it in job.attempts if it.ended_at and it.started_at), default=0
        )
        line = Line(Needs.of(job), lengths.kind_of(job)).having_run(ran)
        return cls(-job.priority, job.order, job.submitted_at, job.id, line)


class Waiting:
    def __init__(self) -> None:
        self.lines: dict[str, dict[Line, list[Ticket]]] = {}
        self._tickets: dict[str, Ticket] = {}
        # Jobs that are backing off, and until when.
        self.resting: dict[str, tuple[float, Ticket]] = {}

    def __len__(self) -> int:
        return len(self._tickets)

    def has(self, needs: Needs) -> bool:
        return any(line.needs == needs for line in self.lines.get(needs.user or "", ()))

    def add(self, ticket: Ticket, not_before: float | None = None) -> None:
        if not_before is not None:
            self.resting[ticket.job_id] = not_before, ticket
            return
        line = ticket.line
        lines = self.lines.setdefault(line.needs.user or "", {})
        if line not in lines and len(lines) >= _FINE_LINES:
            line = Line(line.needs._replace(seconds=lengths.rounded_up(line.needs.seconds)))
        tickets = lines.setdefault(line, [])
        # They share one line, rather than each holding a copy.
        self._tickets[ticket.job_id] = ticket = Ticket(*ticket[:-1], tickets[0].line if tickets else line)
        bisect.insort(tickets, ticket)

    def remove(self, job_id: str) -> None:
        if self.resting.pop(job_id, None) is None:
            ticket = self._tickets.pop(job_id)
            lines = self.lines[user := ticket.line.needs.user or ""]
            tickets = lines[ticket.line]
            del tickets[bisect.bisect_left(tickets, ticket)]
            if not tickets:
                del lines[ticket.line]
            if not lines:
                del self.lines[user]

    def wake(self, now: float) -> None:
        for until, ticket in list(self.resting.values()):
            if until <= now:
                del self.resting[ticket.job_id]
                self.add(ticket)

    def ahead_of(self, job: Job) -> int:
        """Of the same user's."""
        place = -job.priority, (job.order[0], 0)
        return sum(bisect.bisect_left(tickets, place) for tickets in self.lines.get(job.user, {}).values())
