"""The queue of waiting jobs. Each user has a queue for each class of job, in order of priority and then of id.

A round of placement tries the first job of each class. The jobs of a class usually have equal needs, so one
refusal settles the whole class. A user with many kinds of job has the further ones in a few mixed classes, which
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

# A user with this many classes has further jobs in mixed ones. Past the second number, those mix GPU models too.
_EXACT_CLASSES = 16
_CLASSES_BY_MODEL = 64
# The search of a mixed class stops after this many tries in one round, and goes on from there in the next.
_TRIES_A_ROUND = 256


class QueueClass(NamedTuple):
    # In a mixed class, these are only the rough size and length of its jobs.
    needs: Needs
    kind: str = ""
    # Roughly how long its jobs have run before without finishing.
    ran_seconds: float = 0
    mixed: bool = False

    def having_run(self, seconds: float) -> "QueueClass":
        """The class of a job that ran this long without finishing. A time limit says more, and a minute says nothing."""
        if self.needs.seconds or seconds < 60:
            return self
        return self._replace(ran_seconds=max(self.ran_seconds, length_forecast.rounded_up(seconds)))


class QueueEntry(NamedTuple):
    """A waiting job. Entries sort in the order in which they are tried."""

    negated_priority: int
    order: tuple[int, int]
    submitted_at: float
    job_id: str
    queue_class: QueueClass
    needs: Needs

    @classmethod
    def of(cls, job: Job) -> "QueueEntry":
        runs = (it.ended_at - it.started_at for it in job.attempts if it.ended_at and it.started_at)
        queue_class = QueueClass(Needs.of(job), length_forecast.kind_of(job)).having_run(max(runs, default=0))
        return cls(-job.priority, job.order, job.submitted_at, job.id, queue_class, queue_class.needs)

    @property
    def position(self) -> int:
        """The entry's place in the order, as one number that is not negative."""
        return (self.negated_priority + 2**30) << 128 | self.order[0] << 64 | self.order[1]


_position = attrgetter("position")


class ClassQueue:
    """The entries of one class, in order.

    Entries whose positions begin with the same bits form a run, and the runs form a binary tree. The least
    needs of each run are remembered, so that a search can pass over a whole run in which no job could fit.
    """

    def __init__(self) -> None:
        self.entries: list[QueueEntry] = []
        # By how many of their last bits a run's positions may differ in, and then by the other bits.
        self._least: dict[int, dict[int, Needs]] = {}
        self._tries = 0
        # Where the last round's search stopped, if it ran out of tries.
        self._stopped_at = 0
        self._searching = False

    def add(self, entry: QueueEntry) -> None:
        bisect.insort(self.entries, entry)
        self._forget_runs_of(entry)

    def remove(self, entry: QueueEntry) -> None:
        del self.entries[bisect.bisect_left(self.entries, entry)]
        self._forget_runs_of(entry)

    def begin_round(self) -> QueueEntry:
        self._tries, self._searching = 0, False
        return self.entries[0]

    def following(self, tried: QueueEntry, placed: bool, fits: Callable[[Needs], bool]) -> QueueEntry | None:
        """The next entry worth trying in this round. An array's entry stays when one of its tasks is placed."""
        if not self.entries or not (placed or tried.queue_class.mixed):
            return None
        if placed and not self._searching:
            return self.entries[0]
        start = max(tried.position if placed else tried.position + 1, self._stopped_at)
        self._stopped_at, self._searching, self._tries = 0, True, 0 if placed else self._tries
        return self._search(0, len(self.entries), start, fits)

    def _search(self, low: int, high: int, start: int, fits: Callable[[Needs], bool]) -> QueueEntry | None:
        if self._stopped_at or self.entries[high - 1].position < start:
            return None
        if self._tries >= _TRIES_A_ROUND:
            self._stopped_at = max(self.entries[low].position, start)
            return None
        self._tries += 1
        if not fits(self._least_of(low, high)):
            return None
        if high - low == 1:
            return self.entries[low]
        middle = self._middle(low, high)
        return self._search(low, middle, start, fits) or self._search(middle, high, start, fits)

    def _least_of(self, low: int, high: int) -> Needs:
        if high - low == 1:
            return self.entries[low].needs
        bits = self._differing_bits(low, high)
        runs, run = self._least.setdefault(bits, {}), self.entries[low].position >> bits
        if run not in runs:
            middle = self._middle(low, high)
            runs[run] = self._least_of(low, middle).least(self._least_of(middle, high))
        return runs[run]

    def _middle(self, low: int, high: int) -> int:
        bits = self._differing_bits(low, high) - 1
        second_half = self.entries[high - 1].position >> bits << bits
        return bisect.bisect_left(self.entries, second_half, low, high, key=_position)

    def _differing_bits(self, low: int, high: int) -> int:
        return (self.entries[low].position ^ self.entries[high - 1].position).bit_length()

    def _forget_runs_of(self, entry: QueueEntry) -> None:
        for bits, runs in self._least.items():
            runs.pop(entry.position >> bits, None)


class JobQueue:
    def __init__(self) -> None:
        self.by_user: dict[str, dict[QueueClass, ClassQueue]] = {}
        self._entries: dict[str, QueueEntry] = {}
        # Jobs that are backing off, and until when.
        self.backing_off: dict[str, tuple[float, QueueEntry]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def has(self, queue_class: QueueClass) -> bool:
        return queue_class in self.by_user.get(queue_class.needs.user, ())

    def add(self, entry: QueueEntry, not_before: float | None = None) -> None:
        if not_before is not None:
            self.backing_off[entry.job_id] = not_before, entry
            return
        queue_class, needs = entry.queue_class, entry.needs
        queues = self.by_user.setdefault(needs.user, {})
        if queue_class not in queues and len(queues) >= _EXACT_CLASSES:
            queue_class = _mixed(needs, needs.model)
            if queue_class not in queues and len(queues) >= _CLASSES_BY_MODEL:
                queue_class = _mixed(needs, "")
        if queue := queues.get(queue_class):  # the entries share one class, rather than each holding a copy
            queue_class = queue.entries[0].queue_class
        else:
            queue = queues[queue_class] = ClassQueue()
        entry = QueueEntry(*entry[:-2], queue_class, needs if queue_class.mixed else queue_class.needs)
        self._entries[entry.job_id] = entry
        queue.add(entry)

    def remove(self, job_id: str) -> None:
        self.backing_off.pop(job_id, None)
        if entry := self._entries.pop(job_id, None):
            queues = self.by_user[user := entry.needs.user]
            queues[entry.queue_class].remove(entry)
            if not queues[entry.queue_class].entries:
                del queues[entry.queue_class]
            if not queues:
                del self.by_user[user]

    def wake(self, now: float) -> None:
        for until, entry in list(self.backing_off.values()):
            if until <= now:
                del self.backing_off[entry.job_id]
                self.add(entry)

    def ahead_of(self, job: Job) -> int:
        """How many of the same user's jobs come before this one."""
        place = -job.priority, (job.order[0], 0)
        return sum(bisect.bisect_left(it.entries, place) for it in self.by_user.get(job.user, {}).values())


def _mixed(needs: Needs, model: str) -> QueueClass:
    gpus, seconds = 2 ** (needs.gpus - 1).bit_length(), length_forecast.rounded_up(needs.seconds)
    layout = Layout() if needs.layout else None
    return QueueClass(Needs(gpus, 0, model, seconds, needs.user, layout=layout), mixed=True)
