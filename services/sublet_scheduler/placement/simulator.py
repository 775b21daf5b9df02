"""The scheduler's matching, over a record of owners' activity in virtual time. docs/placement.md has the workload."""

import heapq
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sublet.accounting.owner_activity import OwnerActivity
from sublet.contracts.base import Now
from sublet.contracts.gpus import Gpu
from sublet.contracts.placement import ByLength, Declared, PolicyName, Replay
from sublet_scheduler.jobs.job_queue import JobQueue, QueueClass, QueueEntry
from sublet_scheduler.jobs.requirements import Needs
from sublet_scheduler.nodes.view import NodeView
from sublet_scheduler.placement import choose, fair_share
from sublet_scheduler.placement.choose import GpuOffer
from sublet_scheduler.placement.matcher import Matcher

LENGTHS_SECONDS = (600, 3600, 14400)
MAX_JOBS = 20_000_000
_BINS = 240
_USER = "guest"
# At one moment, they happen in this order.
_DONE, _OWNER_LEAVES, _OWNER_COMES, _LENDABLE, _ARRIVAL = range(5)


class Settings(NamedTuple):
    policy: PolicyName
    load: float
    warmup_seconds: float
    seed: int
    declared: Declared = "exact"
    idle_window_seconds: float = 300


class Course:
    """GPU-seconds of each kind, in equal steps of time after the warm-up."""

    def __init__(self, start: float, end: float) -> None:
        self.start, self.step = start, (end - start) / _BINS
        self.owner, self.completed, self.wasted = ([0.0] * _BINS for _ in range(3))

    def add(self, bins: list[float], start: float, end: float) -> None:
        first, last = max(start - self.start, 0) / self.step, (end - self.start) / self.step
        for at in range(int(first), min(math.ceil(last), _BINS)):
            bins[at] += (min(last, at + 1) - max(first, at)) * self.step


class _Slot:
    """A GPU."""

    def __init__(self, number: int, node: NodeView, index: int) -> None:
        self.offer = GpuOffer(
            node, Gpu(node=node.name, index=index, uuid=str(number), state="harvestable", reason="")
        )
        self.key = 0.0, node.name, index
        # It counts the owner's comings and goings, which make earlier events void.
        self.turn = 0
        # The job's ticket, its true length, and when it started.
        self.guest: tuple[QueueEntry, int, float] | None = None


class _Run:
    def __init__(self, trace: OwnerActivity, settings: Settings) -> None:
        self.course = Course(settings.warmup_seconds, trace.seconds)
        self._settings, self._end, self._now = settings, trace.seconds, 0.0
        self._dice = [random.Random(f"{settings.seed} {length}") for length in LENGTHS_SECONDS]
        self._errors = random.Random(settings.seed)
        self._waiting = JobQueue()
        self._matcher = Matcher(
            settings.policy, self._waiting, fair_share.Shares(fair_share.ShareRules()), None, 0
        )
        nodes = {name: NodeView(name, 0) for name, _ in trace.busy}
        self._slots = [_Slot(number, nodes[name], index) for number, (name, index) in enumerate(trace.busy)]
        self._events: list[tuple[float, int, int, int]] = []
        self._owners: list[tuple[float, int, int, int]] = [(math.inf, 0, 0, 0)]
        for number, spans in enumerate(trace.busy.values()):
            self._push(settings.idle_window_seconds, _LENDABLE, number)
            for start, end in spans:
                self._owners += [(start, _OWNER_COMES, number, 0), (end, _OWNER_LEAVES, number, 0)]
                self.course.add(self.course.owner, start, end)
        self._owners.sort(reverse=True)
        self.seconds = trace.seconds - settings.warmup_seconds
        self.idle_seconds = max(len(self._slots) * self.seconds - sum(self.course.owner), 0)
        each = settings.load * self.idle_seconds / len(LENGTHS_SECONDS) / self.seconds
        self._rates = [each / length for length in LENGTHS_SECONDS]
        if sum(self._rates) * self.seconds > MAX_JOBS:
            raise ValueError(
                f"that would be over {MAX_JOBS:,} jobs; shorten the trace, and check that it is in seconds"
            )
        self._lines = [self._line(length) for length in LENGTHS_SECONDS]
        self._length_of: dict[str, int] = {}
        self._jobs = self.evictions = 0
        self.submitted, self.completed, self.turnaround = (
            dict.fromkeys(LENGTHS_SECONDS, 0) for _ in range(3)
        )
        for which in range(len(LENGTHS_SECONDS)) if each else ():
            self._next_arrival(which, settings.warmup_seconds)

    def play(self) -> None:
        events, owners, matcher = self._events, self._owners, self._matcher
        handlers = self._done, self._owner_leaves, self._owner_comes, self._lendable, self._arrival
        self._push(math.inf, 0, 0)
        while (now := min(events[0][0], owners[-1][0])) <= self._end:
            self._now = now
            matcher.idle_forecast.tick(now)
            while (event := min(events[0], owners[-1]))[0] == now:
                heapq.heappop(events) if event is events[0] else owners.pop()
                handlers[event[1]](event[2], event[3])
            matcher.serve(self._place, lambda _: bool(matcher.free_gpus), Now(now, now))

    def _push(self, at: float, kind: int, number: int, turn: int = 0) -> None:
        heapq.heappush(self._events, (at, kind, number, turn))

    def _line(self, length: int) -> QueueClass:
        declared, told = self._settings.declared, float(length)
        if declared == "wrong":
            told *= 3 ** self._errors.uniform(-1, 1)
        return QueueClass(
            Needs(1, 0, "", told * (declared in ("exact", "wrong")), _USER),
            str(length) * (declared == "program"),
        )

    def _next_arrival(self, which: int, after: float) -> None:
        self._push(after + self._dice[which].expovariate(self._rates[which]), _ARRIVAL, which)

    def _arrival(self, which: int, _: int) -> None:
        length, self._jobs = LENGTHS_SECONDS[which], self._jobs + 1
        line = self._line(length) if self._settings.declared == "wrong" else self._lines[which]
        self._length_of[job_id := str(self._jobs)] = length
        self._waiting.add(QueueEntry(0, (self._jobs, 0), self._now, job_id, line, line.needs))
        self.submitted[length] += 1
        self._next_arrival(which, self._now)

    def _place(self, ticket: QueueEntry, seconds: float, offers: Iterator[GpuOffer]) -> bool:
        if (choice := choose.choose(ticket.needs, offers, NodeView.free_cores)) is None:
            return False
        slot, length = (
            self._slots[number := int(choice.picks[0].gpus[0].uuid)],
            self._length_of[ticket.job_id],
        )
        self._waiting.remove(ticket.job_id)
        self._matcher.free_gpus.discard(slot.key)
        self._matcher.hold(number, seconds, 1)
        slot.guest = ticket, length, self._now
        self._push(self._now + length, _DONE, number, slot.turn)
        return True

    def _done(self, number: int, turn: int) -> None:
        if (slot := self._slots[number]).turn == turn and slot.guest:
            (ticket, length, started), slot.guest = slot.guest, None
            del self._length_of[ticket.job_id]
            self.completed[length] += 1
            self.turnaround[length] += round(self._now - ticket.submitted_at)
            self.course.add(self.course.completed, started, self._now)
            if ticket.line.kind:
                self._matcher.lengths.succeeded(ticket.line.kind, length)
            self._matcher.let_go(number)
            self._matcher.free_gpus.add(slot.key, slot.offer)

    def _owner_comes(self, number: int, _: int) -> None:
        slot = self._slots[number]
        slot.turn += 1
        self._matcher.free_gpus.discard(slot.key)
        self._matcher.idle_forecast.over(number, self._now, by_owner=True)
        if slot.guest:
            (ticket, _, started), slot.guest = slot.guest, None
            self.evictions += 1
            self.course.add(self.course.wasted, started, self._now)
            self._matcher.let_go(number)
            self._waiting.add(ticket._replace(line=ticket.line.having_run(self._now - started)))

    def _owner_leaves(self, number: int, _: int) -> None:
        slot = self._slots[number]
        slot.turn, slot.key = slot.turn + 1, (self._now, *slot.key[1:])
        self._push(self._now + self._settings.idle_window_seconds, _LENDABLE, number, slot.turn)

    def _lendable(self, number: int, turn: int) -> None:
        if (slot := self._slots[number]).turn == turn:
            self._matcher.idle_forecast.idle(number, slot.key[0], self._now)
            self._matcher.free_gpus.add(slot.key, slot.offer)


def replay(trace: OwnerActivity, settings: Settings) -> tuple[Replay, Course]:
    """Raises `ValueError` if it would take too long."""
    run = _Run(trace, settings)
    run.play()

    def mean_hours(of: Sequence[int]) -> float | None:
        count = sum(run.completed[it] for it in of)
        return round(sum(run.turnaround[it] for it in of) / count / 3600, 4) if count else None

    result = Replay(
        policy=settings.policy,
        load=settings.load,
        seed=settings.seed,
        declared=settings.declared,
        gpus=len(trace.busy),
        hours=round(run.seconds / 3600, 6),
        idle_gpu_hours=round(run.idle_seconds / 3600, 6),
        completed_gpu_hours=round(sum(run.course.completed) / 3600, 6),
        wasted_gpu_hours=round(sum(run.course.wasted) / 3600, 6),
        evictions=run.evictions,
        mean_turnaround_hours=mean_hours(LENGTHS_SECONDS),
        completions={str(length): count for length, count in run.completed.items()},
        lengths=tuple(
            ByLength(it, run.submitted[it], run.completed[it], mean_hours([it])) for it in LENGTHS_SECONDS
        ),
    )
    return result, run.course
