"""Which worker runs which task, and when workers are hired and let go. No I/O and no clock.

    queued <-> loading -> idle <-> busy

A worker is a job, and an eviction takes it from any phase back to queued, and its task back into line.
What became of a worker is learned only from its job's record, never from its silence. A gang's task ends
with its job, not with its ranks' results: a rank also fails when an owner evicts one of its peers.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from sublet.contracts.jobs import Job
from sublet.futures import protocol
from sublet.futures.protocol import Dismissed, Fetch, Keep, Next, Noted, Piece, Reply, Request
from sublet.futures.tasks import Assignment, Backlog, Kind, Task

# A worker that has been queued this long is waiting for GPUs, and not just for the scheduler.
PATIENCE_SECONDS = 0.5
LOADING_SECONDS = 300.0
# After a worker fails to start, no more of its kind are hired for this long.
REST_SECONDS = 5.0
FIRST_WORKERS = 2
MOST_QUEUED = 4
# From this many quick evictions the scheduler holds a job back. Short tasks lose little, so a new job is used.
_HELD_BACK = 3


class Address(NamedTuple):
    """Where the answer to one request goes."""

    subject: str
    nonce: bytes


class Send(Struct, frozen=True):
    address: Address
    reply: Reply


class StartWorkers(Struct, frozen=True):
    worker: int
    kind: Kind


class Release(Struct, frozen=True):
    worker: int
    # It has been told to leave, so its job should end by itself.
    told: bool = False


class Running(Struct, frozen=True):
    task: int
    running: bool


class Finish(Struct, frozen=True):
    task: int
    result: bytes | bytearray


class TimeOut(Struct, frozen=True):
    task: int
    seconds: float


class Fail(Struct, frozen=True):
    """These tasks fail for what happened to this worker."""

    tasks: tuple[int, ...]
    worker: int
    what: str


Effect = Send | StartWorkers | Release | Running | Finish | TimeOut | Fail
_Phase = Literal["queued", "loading", "idle", "busy"]


class _Worker(Struct, eq=False):
    id: int
    kind: Kind
    since: float
    phase: _Phase = "queued"
    # Earlier attempts are over, whatever they may still say.
    attempt: int = 1
    served: int = 0
    wanted: int = 1
    run: Assignment | None = None
    # The ranks that have asked for a task, and have had no answer.
    asking: dict[int, Address] = {}


class _KindQueue:
    """One kind's tasks and workers."""

    def __init__(self) -> None:
        self.backlog = Backlog()
        self.workers: dict[int, _Worker] = {}
        # The last to become idle is the first to be used, so that the spare ones stay idle and go.
        self.idle: dict[int, _Worker] = {}
        self.rests_until = -math.inf

    def those(self, *phases: _Phase) -> list[_Worker]:
        return [worker for worker in self.workers.values() if worker.phase in phases]


class Pool:
    def __init__(self, max_workers: int | None, idle_seconds: float) -> None:
        self._max_workers = max_workers or math.inf
        self._idle_seconds = idle_seconds
        self._lines: defaultdict[Kind, _KindQueue] = defaultdict(_KindQueue)
        self._workers: dict[int, _Worker] = {}
        self._hired = 0
        self._effects: list[Effect] = []

    @property
    def empty(self) -> bool:
        return not self._lines

    def submit(self, task: Task, now: float) -> list[Effect]:
        line = self._lines[task.kind]
        line.backlog.add(task)
        self._hand_out(line, now)
        if not line.workers:
            self._grow(task.kind, now)
        return self._taken()

    def cancel(self, task_id: int, kind: Kind, now: float) -> list[Effect]:
        line = self._lines[kind]
        line.backlog.discard(task_id)
        for worker in line.those("busy"):
            if worker.run and task_id in worker.run.tasks:
                self._requeue(line, (it for it in worker.run.tasks.values() if it.id != task_id), now)
                self._release(worker)
        return self._taken()

    def close(self) -> list[Effect]:
        for worker in list(self._workers.values()):
            self._release(worker)
        self._lines.clear()
        return self._taken()

    def replace_workers(self, now: float) -> list[Effect]:
        """The cluster has moved, and no worker knows where to. Their tasks wait for new workers."""
        runs = [worker.run for worker in self._workers.values() if worker.run]
        for worker in list(self._workers.values()):
            self._enter(worker, "queued", now)  # even an idle one cannot be told to leave
            self._release(worker)
        for run in runs:
            self._requeue(self._lines[run.task.kind], run.tasks.values(), now)
        return self._taken()

    def hear(self, worker_id: int | None, request: Request, address: Address, now: float) -> list[Effect]:
        worker = None if worker_id is None else self._workers.get(worker_id)
        if worker is None or request.attempt < worker.attempt:
            return [Send(address, Dismissed())]
        self._advance(worker, request.attempt, now)
        match request.question, worker.run:
            case Next() as asked, _:
                self._next(worker, request.rank, asked, address, now)
            case Keep(earlier, task), _:
                self._narrow(worker, earlier, task, now)
                self._effects.append(Send(address, Noted()))
            case Fetch(task, offset), Assignment() as run if task == run.task.id:
                self._effects.append(Send(address, run.piece(offset)))
            case Piece() as piece, Assignment() as run:
                run.store(request.rank, piece)
                self._effects.append(Send(address, Noted()))
            case _:
                self._effects.append(Send(address, Noted()))
        return self._taken()

    def job_changed(self, worker_id: int, job: Job, now: float) -> list[Effect]:
        if (worker := self._workers.get(worker_id)) is None:
            return []
        between_attempts = not (job.finished or job.open_attempt)
        attempt = (job.attempts[-1].number if job.attempts else 0) + between_attempts
        self._advance(worker, attempt, now)
        if job.finished:
            self._ended(worker, job, now)
        elif attempt == worker.attempt and worker.phase in ("queued", "loading"):
            self._enter(worker, "queued" if between_attempts else "loading", now)
            if between_attempts and job.quick_evictions >= _HELD_BACK:
                self._release(worker)
        return self._taken()

    def out_of_reach(self, worker_id: int, why: str, now: float) -> list[Effect]:
        """The worker's job could not be submitted, or can no longer be followed."""
        if worker := self._workers.get(worker_id):
            self._lose(worker, why, now)
        return self._taken()

    def tick(self, now: float) -> list[Effect]:
        for worker in list(self._workers.values()):
            self._check_deadline(worker, now)
        starved = {kind for kind, line in self._lines.items() if self._starved(line, now)}
        for kind, line in self._lines.items():
            self._shrink(line, 0 if starved - {kind} else self._idle_seconds, now)
        for kind in sorted(self._lines, key=lambda kind: len(self._lines[kind].workers)):
            self._grow(kind, now)
            if not (self._lines[kind].workers or self._lines[kind].backlog):
                del self._lines[kind]
        return self._taken()

    def _taken(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    def _enter(self, worker: _Worker, phase: _Phase, now: float) -> None:
        if phase != worker.phase:
            idle = self._lines[worker.kind].idle
            idle.pop(worker.id, None)
            worker.phase, worker.since = phase, now
            if phase == "idle":
                idle[worker.id] = worker

    # Tasks.

    def _next(self, worker: _Worker, rank: int, asked: Next, address: Address, now: float) -> None:
        if asked.last:
            self._narrow(worker, asked.earlier, asked.last.task, now)
        worker.wanted = asked.wanted
        if run := worker.run:
            if not run.ends_with(rank, asked):
                return self._effects.append(Send(address, run.work()))
            if worker.kind.gang:
                return self._effects.append(Send(address, Noted()))
            self._effects.append(Finish(run.task.id, run.result() or bytearray()))
            worker.run, worker.served = None, worker.served + 1
        elif asked.last:  # a repeat: have it ask again without the result
            return self._effects.append(Send(address, Noted()))
        worker.asking[rank] = address
        self._enter(worker, "idle", now)
        if asked.spent:
            return self._release(worker)
        return self._hand_out(self._lines[worker.kind], now)

    def _narrow(self, worker: _Worker, earlier: Iterable[Piece], kept: int, now: float) -> None:
        if worker.run and worker.run.extras and kept in worker.run.tasks:
            others = dict(worker.run.tasks)
            worker.run = Assignment(others.pop(kept))
            self._effects += [Finish(others.pop(piece.task).id, piece.data) for piece in earlier]
            self._requeue(self._lines[worker.kind], others.values(), now)

    def _hand_out(self, line: _KindQueue, now: float) -> None:
        while line.backlog and line.idle:
            worker = next(reversed(line.idle.values()))
            share = math.ceil(len(line.backlog) / len(line.idle))
            run = worker.run = Assignment(*line.backlog.take(min(worker.wanted, share)))
            self._enter(worker, "busy", now)
            self._effects += [Running(task, True) for task in run.tasks]
            self._answer(worker, run.work())

    def _answer(self, worker: _Worker, reply: Reply) -> None:
        self._effects += [Send(address, reply) for address in worker.asking.values()]
        worker.asking = {}

    def _requeue(self, line: _KindQueue, tasks: Iterable[Task], now: float) -> None:
        for task in tasks:
            self._effects.append(Running(task.id, False))
            line.backlog.add(task)
        self._hand_out(line, now)

    # A worker's fate.

    def _advance(self, worker: _Worker, attempt: int, now: float) -> None:
        if attempt > worker.attempt:
            worker.attempt, worker.served, worker.asking = attempt, 0, {}
            self._enter(worker, "queued", now)
            if run := worker.run:
                worker.run = None
                self._requeue(self._lines[worker.kind], run.tasks.values(), now)

    def _ended(self, worker: _Worker, job: Job, now: float) -> None:
        if not (run := worker.run):
            return self._lose(worker, f"could not start: {job.reason}", now)
        result = run.first_failure() or (run.result() if job.state == "succeeded" else None)
        # A node that does not renew leases ends a worker at a fixed age. A new one may have time enough.
        too_old = job.state == "expired" and worker.served
        if result:
            self._effects.append(Finish(run.task.id, result))
        elif job.exit_code == protocol.ABANDONED or too_old or run.extras:
            suspects = (task._replace(suspect=True) for task in run.tasks.values())
            self._requeue(self._lines[worker.kind], suspects, now)
        else:
            return self._lose(worker, f"ended during this task: {job.reason}", now)
        return self._release(worker)

    def _lose(self, worker: _Worker, what: str, now: float) -> None:
        """One that fails to start may only have met a bad node. With no other in sight, nothing can run."""
        line = self._lines[worker.kind]
        doomed: tuple[int, ...] = ()
        if worker.run:
            doomed = tuple(worker.run.tasks)
        elif worker.phase != "idle":
            line.rests_until = now + REST_SECONDS
            if not set(line.those("loading", "idle", "busy")) - {worker}:
                doomed = line.backlog.clear()
        if doomed:
            self._effects.append(Fail(doomed, worker.id, what))
        self._release(worker)

    def _check_deadline(self, worker: _Worker, now: float) -> None:
        age = now - worker.since
        if worker.run and (limit := worker.run.task.timeout_seconds) and age >= limit:
            self._effects.append(TimeOut(worker.run.task.id, limit))
            self._release(worker)
        elif worker.phase == "loading" and age >= LOADING_SECONDS:
            self._lose(worker, f"could not start: it asked for no task in {LOADING_SECONDS:g} s", now)

    # The number of workers.

    def _starved(self, line: _KindQueue, now: float) -> bool:
        full = len(self._workers) >= self._max_workers
        return bool(line.backlog) and (full or bool(self._kept_waiting(line, now)))

    def _kept_waiting(self, line: _KindQueue, now: float) -> list[_Worker]:
        return [worker for worker in line.those("queued") if now - worker.since >= PATIENCE_SECONDS]

    def _shrink(self, line: _KindQueue, idle_seconds: float, now: float) -> None:
        spare = max(len(line.those("queued", "loading")) - len(line.backlog), 0)
        unused = [worker for worker in line.idle.values() if now - worker.since >= idle_seconds]
        for worker in unused + self._kept_waiting(line, now)[::-1][:spare]:
            self._release(worker)

    def _grow(self, kind: Kind, now: float) -> None:
        """At most double, so that short tasks are done before they have started many workers."""
        line = self._lines[kind]
        if now < line.rests_until and line.workers:
            return
        coming = len(line.those("queued", "loading"))
        wanted = min(len(line.backlog), max(FIRST_WORKERS, len(line.workers) - coming)) - coming
        room = min(MOST_QUEUED - len(line.those("queued")), self._max_workers - len(self._workers))
        for _ in range(int(min(wanted, room))):
            self._hired += 1
            line.workers[self._hired] = self._workers[self._hired] = _Worker(self._hired, kind, now)
            self._effects.append(StartWorkers(self._hired, kind))

    def _release(self, worker: _Worker) -> None:
        line = self._lines[worker.kind]
        del self._workers[worker.id], line.workers[worker.id]
        self._answer(worker, Dismissed())
        self._effects.append(Release(worker.id, told=line.idle.pop(worker.id, None) is not None))
