"""Simulates the scheduler's matching over a record of owners' activity. docs/placement.md has the workload."""

import heapq
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sublet.accounting.owner_activity import OwnerActivity
from sublet.contracts.base import Now
from sublet.contracts.gpus import Gpu
from sublet.contracts.placement import ByLength, Declared, PolicyName, Replay
from sublet_scheduler.jobs.job_queue import JobQueue, QueueClass, QueueEntry
from sublet_scheduler.jobs.requirements import Needs
from sublet_scheduler.nodes.view import NodeView
from sublet_scheduler.placement import choose
from sublet_scheduler.placement.choose import GpuOffer
from sublet_scheduler.placement.fair_share import ShareRules, Shares
from sublet_scheduler.placement.matcher import Matcher

LENGTHS_SECONDS = (600, 3600, 14400)
MAX_JOBS = 20_000_000
_BINS = 240
_USER = "guest"
# The kinds of event. At one moment, they happen in this order.
_DONE, _OWNER_LEAVES, _OWNER_COMES, _LENDABLE, _ARRIVAL = range(5)


class Settings(NamedTuple):
    policy: PolicyName
    load: float
    warmup_seconds: float
    seed: int
    declared: Declared = "exact"
    idle_window_seconds: float = 300
    # An attempt saves its work each time that it has run this long. With None, nothing is saved.
    checkpoint_seconds: float | None = None


class UsageSeries:
    """GPU-seconds of each kind, in equal steps of time after the warm-up."""

    def __init__(self, start: float, end: float) -> None:
        self.start, self.step = start, (end - start) / _BINS
        self.owner, self.completed, self.wasted = ([0.0] * _BINS for _ in range(3))

    def add(self, bins: list[float], start: float, end: float) -> None:
        first, last = max(start - self.start, 0) / self.step, (end - self.start) / self.step
        for at in range(int(first), min(math.ceil(last), _BINS)):
            bins[at] += (min(last, at + 1) - max(first, at)) * self.step


class _SimulatedGpu:
    def __init__(self, number: int, node: NodeView, index: int) -> None:
        gpu = Gpu(node=node.name, index=index, uuid=str(number), state="harvestable", reason="")
        self.offer = GpuOffer(node, gpu)
        self.key = 0.0, node.name, index
        # It counts the owner's comings and goings, which make earlier events void.
        self.generation = 0
        # The job's entry, its true length, and when it started.
        self.guest: tuple[QueueEntry, int, float] | None = None


class _Simulation:
    def __init__(self, activity: OwnerActivity, settings: Settings) -> None:
        self.course = UsageSeries(settings.warmup_seconds, activity.seconds)
        self._settings, self._end, self._now = settings, activity.seconds, 0.0
        self._arrivals = [random.Random(f"{settings.seed} {length}") for length in LENGTHS_SECONDS]
        self._errors = random.Random(settings.seed)
        self._waiting = JobQueue()
        self._matcher = Matcher(settings.policy, self._waiting, Shares(ShareRules()), None, 0)
        nodes = {name: NodeView(name, 0) for name, _ in activity.busy}
        self._gpus = [_SimulatedGpu(at, nodes[name], index) for at, (name, index) in enumerate(activity.busy)]
        self._events: list[tuple[float, int, int, int]] = []
        self._owners: list[tuple[float, int, int, int]] = [(math.inf, 0, 0, 0)]
        for number, spans in enumerate(activity.busy.values()):
            self._push(settings.idle_window_seconds, _LENDABLE, number)
            for start, end in spans:
                self._owners += [(start, _OWNER_COMES, number, 0), (end, _OWNER_LEAVES, number, 0)]
                self.course.add(self.course.owner, start, end)
        self._owners.sort(reverse=True)
        self.seconds = activity.seconds - settings.warmup_seconds
        self.idle_seconds = max(len(self._gpus) * self.seconds - sum(self.course.owner), 0)
        each = settings.load * self.idle_seconds / len(LENGTHS_SECONDS) / self.seconds
        self._rates = [each / length for length in LENGTHS_SECONDS]
        if sum(self._rates) * self.seconds > MAX_JOBS:
            raise ValueError(
                f"that would be over {MAX_JOBS:,} jobs; shorten the trace, and check that it is in seconds"
            )
        self._classes = [self._class_for(length) for length in LENGTHS_SECONDS]
        self._length_of: dict[str, int] = {}
        # For each unfinished job, the seconds of work that no checkpoint holds.
        self._work_left: dict[str, float] = {}
        self._jobs = self.evictions = 0
        # For each length of job: how many were submitted and completed, and the seconds that the latter took.
        self.submitted, self.completed, self.turnaround = Counter[int](), Counter[int](), Counter[int]()
        for which, rate in enumerate(self._rates):
            if rate:
                self._next_arrival(which, settings.warmup_seconds)

    def simulate(self) -> None:
        events, owners, matcher = self._events, self._owners, self._matcher
        handlers = self._done, self._owner_leaves, self._owner_comes, self._lendable, self._arrival
        self._push(math.inf, 0, 0)
        while (now := min(events[0][0], owners[-1][0])) <= self._end:
            self._now = now
            matcher.idle_forecast.tick(now)
            while (event := min(events[0], owners[-1]))[0] == now:
                if event is events[0]:
                    heapq.heappop(events)
                else:
                    owners.pop()
                handlers[event[1]](event[2], event[3])
            matcher.serve(self._place, lambda _: bool(matcher.free_gpus), Now(now, now))

    def _push(self, at: float, kind: int, number: int, generation: int = 0) -> None:
        heapq.heappush(self._events, (at, kind, number, generation))

    def _class_for(self, length: int) -> QueueClass:
        declared = self._settings.declared
        limit = length if declared in ("exact", "wrong") else 0.0
        if declared == "wrong":
            limit *= 3 ** self._errors.uniform(-1, 1)
        return QueueClass(Needs(1, 0, "", limit, _USER), str(length) if declared == "program" else "")

    def _next_arrival(self, which: int, after: float) -> None:
        self._push(after + self._arrivals[which].expovariate(self._rates[which]), _ARRIVAL, which)

    def _arrival(self, which: int, _: int) -> None:
        length, self._jobs = LENGTHS_SECONDS[which], self._jobs + 1
        queue_class = self._class_for(length) if self._settings.declared == "wrong" else self._classes[which]
        job_id = str(self._jobs)
        self._length_of[job_id] = self._work_left[job_id] = length
        self._waiting.add(QueueEntry(0, (self._jobs, 0), self._now, job_id, queue_class, queue_class.needs))
        self.submitted[length] += 1
        self._next_arrival(which, self._now)

    def _place(self, entry: QueueEntry, offers: Iterator[GpuOffer]) -> bool:
        if (choice := choose.choose(entry.needs, offers, NodeView.free_cores)) is None:
            return False
        number = int(choice.picks[0].gpus[0].uuid)
        gpu, length = self._gpus[number], self._length_of[entry.job_id]
        self._waiting.remove(entry.job_id)
        self._matcher.free_gpus.discard(gpu.key)
        self._matcher.lease_opened(number, entry.queue_class, 1)
        gpu.guest = entry, length, self._now
        self._push(self._now + self._work_left[entry.job_id], _DONE, number, gpu.generation)
        return True

    def _done(self, number: int, generation: int) -> None:
        if (gpu := self._gpus[number]).generation == generation and gpu.guest:
            (entry, length, started), gpu.guest = gpu.guest, None
            del self._length_of[entry.job_id], self._work_left[entry.job_id]
            self.completed[length] += 1
            self.turnaround[length] += round(self._now - entry.submitted_at)
            self.course.add(self.course.completed, started, self._now)
            if entry.queue_class.kind:  # like the scheduler, it counts the work that earlier attempts saved
                self._matcher.lengths.succeeded(entry.queue_class.kind, length)
            self._matcher.lease_closed(number)
            self._matcher.free_gpus.add(gpu.key, gpu.offer)

    def _owner_comes(self, number: int, _: int) -> None:
        gpu = self._gpus[number]
        gpu.generation += 1
        self._matcher.free_gpus.discard(gpu.key)
        self._matcher.idle_forecast.idle_ended(number, self._now, by_owner=True)
        if gpu.guest:
            (entry, _, started), gpu.guest = gpu.guest, None
            self.evictions += 1
            saved = 0.0
            if every := self._settings.checkpoint_seconds:
                saved = min((self._now - started) // every * every, self._work_left[entry.job_id])
                self._work_left[entry.job_id] -= saved
                self.course.add(self.course.completed, started, started + saved)
            self.course.add(self.course.wasted, min(started + saved, self._now), self._now)
            self._matcher.lease_closed(number)
            queue_class = entry.queue_class.having_run(self._now - started)
            self._waiting.add(entry._replace(queue_class=queue_class))

    def _owner_leaves(self, number: int, _: int) -> None:
        gpu = self._gpus[number]
        gpu.generation, gpu.key = gpu.generation + 1, (self._now, *gpu.key[1:])
        self._push(self._now + self._settings.idle_window_seconds, _LENDABLE, number, gpu.generation)

    def _lendable(self, number: int, generation: int) -> None:
        if (gpu := self._gpus[number]).generation == generation:
            self._matcher.idle_forecast.idle(number, gpu.key[0], self._now)
            self._matcher.free_gpus.add(gpu.key, gpu.offer)


def replay(activity: OwnerActivity, settings: Settings) -> tuple[Replay, UsageSeries]:
    """Run the simulation. Raises `ValueError` if it would take too long."""
    run = _Simulation(activity, settings)
    run.simulate()

    def mean_hours(of: Sequence[int]) -> float | None:
        count = sum(run.completed[it] for it in of)
        return round(sum(run.turnaround[it] for it in of) / count / 3600, 4) if count else None

    result = Replay(
        policy=settings.policy,
        load=settings.load,
        seed=settings.seed,
        declared=settings.declared,
        checkpoint_seconds=settings.checkpoint_seconds,
        gpus=len(activity.busy),
        hours=round(run.seconds / 3600, 6),
        idle_gpu_hours=round(run.idle_seconds / 3600, 6),
        completed_gpu_hours=round(sum(run.course.completed) / 3600, 6),
        wasted_gpu_hours=round(sum(run.course.wasted) / 3600, 6),
        evictions=run.evictions,
        mean_turnaround_hours=mean_hours(LENGTHS_SECONDS),
        completions={str(length): run.completed[length] for length in LENGTHS_SECONDS},
        lengths=tuple(
            ByLength(it, run.submitted[it], run.completed[it], mean_hours([it])) for it in LENGTHS_SECONDS
        ),
    )
    return result, run.course
