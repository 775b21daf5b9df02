"""The queue. Each user has a line for each kind of job. A job's place is by priority, then by id.

A round of placement tries the first job of each line. The jobs of a line usually have equal needs, so one
refusal settles the whole line. A user with many kinds of job has the further ones in a few mixed lines, which
are searched instead. So the cost of a round does not grow with the queue.
"""

import bisect
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from sublet.contracts.jobs import Job
from sublet.contracts.layouts import Layout
from sublet_scheduler.jobs import length_forecast
from sublet_scheduler.jobs.requirements import Needs

# A user with this many lines has further jobs in mixed ones. Past the second number, those mix GPU models too.
_EXACT_LINES = 16
_LINES_BY_MODEL = 64
# The search of a mixed line stops after this many tries in one round, and goes on from there in the next.
_TRIES_A_ROUND = 256


class QueueClass(NamedTuple):
    # Of a mixed line, only the rough size and length of its jobs.
    needs: Needs
    kind: str = ""
    # Roughly how long its jobs have run before without finishing.
    ran_seconds: float = 0
    mixed: bool = False

    def having_run(self, seconds: float) -> "QueueClass":
        """That says nothing new of a job with a time limit, and a minute says nothing of any."""
        if self.needs.seconds or seconds < 60:
            return self
        return self._replace(ran_seconds=max(self.ran_seconds, length_forecast.rounded_up(seconds)))


class QueueEntry(NamedTuple):
    """It sorts in the order of its line."""

    lowness: int
    order: tuple[int, int]
    submitted_at: float
    job_id: str
    line: QueueClass
    needs: Needs

    @classmethod
    def of(cls, job: Job) -> "QueueEntry":
        ran = max(
            (it.ended_at - it.started_at for it in job.attempts if it.ended_at and it.started_at), default=0
        )
        line = QueueClass(Needs.of(job), length_forecast.kind_of(job)).having_run(ran)
        return cls(-job.priority, job.order, job.submitted_at, job.id, line, line.needs)

    @property
    def position(self) -> int:
        """The same order, as one number that is not negative."""
        return (self.lowness + 2**30) << 128 | self.order[0] << 64 | self.order[1]


_position = attrgetter("position")


class ClassQueue:
    """The tickets of one line, in order.

    Tickets whose positions begin with the same bits form a run, and the runs form a binary tree. The least
    needs of each run are remembered, so that a search can pass over a whole run in which no job could fit.
    """

    def __init__(self) -> None:
        self.tickets: list[QueueEntry] = []
        # By how many of their last bits a run's positions may differ in, and then by the other bits.
        self._least: dict[int, dict[int, Needs]] = {}
        self._tries = 0
        # Where the last round's search stopped, if it ran out of tries.
        self._stopped_at = 0
        self._searching = False

    def add(self, ticket: QueueEntry) -> None:
        bisect.insort(self.tickets, ticket)
        self._forget_runs_of(ticket)

    def remove(self, ticket: QueueEntry) -> None:
        del self.tickets[bisect.bisect_left(self.tickets, ticket)]
        self._forget_runs_of(ticket)

    def begin_round(self) -> QueueEntry:
        self._tries, self._searching = 0, False
        return self.tickets[0]

    def following(self, tried: QueueEntry, placed: bool, fits: Callable[[Needs], bool]) -> QueueEntry | None:
        """The next ticket worth trying in this round. An array's ticket stays when one of its tasks is placed."""
        if not self.tickets or not (placed or tried.line.mixed):
            return None
        if placed and not self._searching:
            return self.tickets[0]
        start = max(tried.position + (not placed), self._stopped_at)
        self._stopped_at, self._searching, self._tries = 0, True, 0 if placed else self._tries
        return self._search(0, len(self.tickets), start, fits)

    def _search(self, low: int, high: int, start: int, fits: Callable[[Needs], bool]) -> QueueEntry | None:
        if self._stopped_at or self.tickets[high - 1].position < start:
            return None
        if self._tries >= _TRIES_A_ROUND:
            self._stopped_at = max(self.tickets[low].position, start)
            return None
        self._tries += 1
        if not fits(self._least_of(low, high)):
            return None
        if high - low == 1:
            return self.tickets[low]
        middle = self._middle(low, high)
        return self._search(low, middle, start, fits) or self._search(middle, high, start, fits)

    def _least_of(self, low: int, high: int) -> Needs:
        if high - low == 1:
            return self.tickets[low].needs
        bits = self._differing_bits(low, high)
        runs, run = self._least.setdefault(bits, {}), self.tickets[low].position >> bits
        if run not in runs:
            middle = self._middle(low, high)
            runs[run] = self._least_of(low, middle).least(self._least_of(middle, high))
        return runs[run]

    def _middle(self, low: int, high: int) -> int:
        bits = self._differing_bits(low, high) - 1
        second_half = self.tickets[high - 1].position >> bits << bits
        return bisect.bisect_left(self.tickets, second_half, low, high, key=_position)

    def _differing_bits(self, low: int, high: int) -> int:
        return (self.tickets[low].position ^ self.tickets[high - 1].position).bit_length()

    def _forget_runs_of(self, ticket: QueueEntry) -> None:
        for bits, runs in self._least.items():
            runs.pop(ticket.position >> bits, None)


class JobQueue:
    def __init__(self) -> None:
        self.lines: dict[str, dict[QueueClass, ClassQueue]] = {}
        self._tickets: dict[str, QueueEntry] = {}
        # Jobs that are backing off, and until when.
        self.resting: dict[str, tuple[float, QueueEntry]] = {}

    def __len__(self) -> int:
        return len(self._tickets)

    def has(self, line: QueueClass) -> bool:
        return line in self.lines.get(line.needs.user or "", ())

    def add(self, ticket: QueueEntry, not_before: float | None = None) -> None:
        if not_before is not None:
            self.resting[ticket.job_id] = not_before, ticket
            return
        line, needs = ticket.line, ticket.needs
        lines = self.lines.setdefault(needs.user or "", {})
        if line not in lines and len(lines) >= _EXACT_LINES:
            line = _mixed(needs, needs.model)
            line = line if line in lines or len(lines) < _LINES_BY_MODEL else _mixed(needs, "")
        if queue := lines.get(line):  # the tickets share one line, rather than each holding a copy
            line = queue.tickets[0].line
        else:
            queue = lines[line] = ClassQueue()
        ticket = QueueEntry(*ticket[:-2], line, needs if line.mixed else line.needs)
        self._tickets[ticket.job_id] = ticket
        queue.add(ticket)

    def remove(self, job_id: str) -> None:
        self.resting.pop(job_id, None)
        if ticket := self._tickets.pop(job_id, None):
            lines = self.lines[user := ticket.needs.user or ""]
            lines[ticket.line].remove(ticket)
            if not lines[ticket.line].tickets:
                del lines[ticket.line]
            if not lines:
                del self.lines[user]

    def wake(self, now: float) -> None:
        for until, ticket in list(self.resting.values()):
            if until <= now:
                del self.resting[ticket.job_id]
                self.add(ticket)

    def ahead_of(self, job: Job) -> int:
        """How many of the same user's jobs come before this one."""
        place = -job.priority, (job.order[0], 0)
        return sum(bisect.bisect_left(it.tickets, place) for it in self.lines.get(job.user, {}).values())


def _mixed(needs: Needs, model: str) -> QueueClass:
    gpus, seconds = 2 ** (needs.gpus - 1).bit_length(), length_forecast.rounded_up(needs.seconds)
    return QueueClass(
        Needs(gpus, 0, model, seconds, needs.user, layout=needs.layout and Layout()), mixed=True
    )
