"""Decides which worker runs which task, and when workers start and stop. No I/O and no clock.

A worker is a job, with the phases queued <-> loading -> idle <-> busy. An eviction sends it back to
queued from any phase, and puts its task back in the backlog. Only the job's record says what happened to
a worker: its silence proves nothing. A task of several ranks (a gang) ends when its job ends, not when
the ranks send results, because a rank also fails when an owner evicts one of its peers.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from sublet.contracts.jobs import Job
from sublet.futures.tasks import Assignment, Backlog, Kind, Task
from sublet_worker import protocol
from sublet_worker.protocol import Ack, Exit, Fetch, Hello, Keep, Next, Piece, Reply, Request, Start

# A worker that has been queued this long is waiting for GPUs, and not just for the scheduler.
GPU_WAIT_SECONDS = 0.5
LOADING_SECONDS = 300.0
# After a worker fails to start, no more of its kind are started for this long.
BACKOFF_SECONDS = 5.0
# After this many have failed to start, one after another, tasks no longer wait for others that are loading.
MAX_FAILED_STARTS = 3
FIRST_WORKERS = 2
MAX_QUEUED = 4
# After this many quick evictions the scheduler delays a job. Short tasks lose little, so the job is replaced.
_MAX_QUICK_EVICTIONS = 3


class Address(NamedTuple):
    """Where to send the reply to one request."""

    subject: str
    nonce: bytes


class Send(Struct, frozen=True):
    address: Address
    reply: Reply


class StartWorker(Struct, frozen=True):
    worker: int
    kind: Kind


class StopWorker(Struct, frozen=True):
    worker: int
    # The worker was told to exit, so its job should end without being cancelled.
    told_to_exit: bool = False


class Running(Struct, frozen=True):
    task: int
    running: bool


class Finish(Struct, frozen=True):
    task: int
    result: bytes | bytearray


class Cancel(Struct, frozen=True):
    task: int


class TimeOut(Struct, frozen=True):
    task: int
    seconds: float


class Fail(Struct, frozen=True):
    """Fail these tasks, because of what happened to this worker."""

    tasks: tuple[int, ...]
    worker: int
    reason: str


Effect = Send | StartWorker | StopWorker | Running | Finish | Cancel | TimeOut | Fail
# A call of one of `Pool`'s methods, which lacks only the time.
Event = Callable[[float], list[Effect]]
_Phase = Literal["queued", "loading", "idle", "busy"]


class _Worker(Struct, eq=False):
    id: int
    kind: Kind
    since: float
    phase: _Phase = "queued"
    # The job's current attempt. A request from an earlier one is answered with `Exit`.
    attempt: int = 1
    # Its process has started, and may be running an initializer.
    said_hello: bool = False
    tasks_done: int = 0
    batch_size: int = 1
    assigned: Assignment | None = None
    # The ranks that have asked for a task, and still wait for the reply.
    waiting_ranks: dict[int, Address] = {}


class _KindQueue:
    """The tasks and the workers of one kind."""

    def __init__(self) -> None:
        self.backlog = Backlog()
        self.workers: dict[int, _Worker] = {}
        # The worker that became idle last is used first, so that spare workers stay idle and time out.
        self.idle: dict[int, _Worker] = {}
        self.backoff_until = -math.inf
        self.failed_starts = 0

    def in_phase(self, *phases: _Phase) -> list[_Worker]:
        return [worker for worker in self.workers.values() if worker.phase in phases]


class Pool:
    def __init__(self, max_workers: int | None, idle_seconds: float) -> None:
        self._max_workers = max_workers or math.inf
        self._idle_seconds = idle_seconds
        self._queues: defaultdict[Kind, _KindQueue] = defaultdict(_KindQueue)
        self._workers: dict[int, _Worker] = {}
        self._last_id = 0
        self._start: Start | None = None
        # The task that is cancelled if no worker can take it soon.
        self._optional: int | None = None
        self._effects: list[Effect] = []

    @property
    def empty(self) -> bool:
        return not self._queues

    def start_workers_with(self, start: Start, now: float) -> list[Effect]:
        self._start = start
        return []

    def submit(self, task: Task, now: float) -> list[Effect]:
        queue = self._queues[task.kind]
        queue.backlog.add(task)
        self._assign_tasks(queue, now)
        if not queue.workers:
            self._grow(task.kind, now)
        return self._take_effects()

    def cancel(self, task_id: int, kind: Kind, now: float) -> list[Effect]:
        queue = self._queues[kind]
        queue.backlog.discard(task_id)
        for worker in queue.in_phase("busy"):
            if worker.assigned and task_id in worker.assigned.tasks:
                self._requeue(queue, (it for it in worker.assigned.tasks.values() if it.id != task_id), now)
                self._stop(worker)
        return self._take_effects()

    def cancel_unless_a_gpu_is_free(self, task_id: int, now: float) -> list[Effect]:
        if any(task_id in queue.backlog for queue in self._queues.values()):
            self._optional = task_id
        return []

    def close(self) -> list[Effect]:
        for worker in list(self._workers.values()):
            self._stop(worker)
        self._queues.clear()
        return self._take_effects()

    def replace_workers(self, now: float) -> list[Effect]:
        """Stop every worker and requeue its tasks, because the cluster's address or passwords changed."""
        assignments = [worker.assigned for worker in self._workers.values() if worker.assigned]
        for worker in list(self._workers.values()):
            self._set_phase(worker, "queued", now)  # not even an idle worker can be told to exit
            self._stop(worker)
        for assigned in assignments:
            self._requeue(self._queues[assigned.task.kind], assigned.tasks.values(), now)
        return self._take_effects()

    def handle_request(
        self, worker_id: int | None, request: Request, address: Address, now: float
    ) -> list[Effect]:
        worker = None if worker_id is None else self._workers.get(worker_id)
        if worker is None or request.attempt < worker.attempt:
            return [Send(address, Exit())]
        self._note_attempt(worker, request.attempt, now)
        reply: Reply | None = Ack()
        match request.body, worker.assigned:
            case Hello(), _:
                worker.said_hello, reply = True, self._start
            case Next() as asked, _:
                reply = self._on_next(worker, request.rank, asked, address, now)
            case Keep(earlier, task), _:
                self._keep_only(worker, earlier, task, now)
            case Fetch(task, offset), Assignment() as assigned if task == assigned.task.id:
                reply = assigned.piece(offset)
            case Piece() as piece, Assignment() as assigned:
                assigned.store(request.rank, piece)
        if reply is not None:
            self._effects.append(Send(address, reply))
        return self._take_effects()

    def job_changed(self, worker_id: int, job: Job, now: float) -> list[Effect]:
        if (worker := self._workers.get(worker_id)) is None:
            return []
        between_attempts = not (job.finished or job.open_attempt)
        latest = job.attempts[-1].number if job.attempts else 0
        attempt = latest + 1 if between_attempts else latest
        self._note_attempt(worker, attempt, now)
        if job.finished:
            self._on_job_ended(worker, job, now)
        elif attempt == worker.attempt and worker.phase in ("queued", "loading"):
            self._set_phase(worker, "queued" if between_attempts else "loading", now)
            if between_attempts and job.quick_evictions >= _MAX_QUICK_EVICTIONS:
                self._stop(worker)
        return self._take_effects()

    def job_lost(self, worker_id: int, reason: str, now: float) -> list[Effect]:
        """Fail a worker whose job could not be submitted, or can no longer be watched."""
        if worker := self._workers.get(worker_id):
            self._fail(worker, reason, now)
        return self._take_effects()

    def tick(self, now: float) -> list[Effect]:
        for worker in list(self._workers.values()):
            self._check_deadline(worker, now)
        for queue in self._queues.values():
            self._drop_optional(queue, now)
        lacking = {kind for kind, queue in self._queues.items() if self._lacks_workers(queue, now)}
        for kind, queue in self._queues.items():
            # Idle workers stop at once if another kind needs their GPUs, or their place under `max_workers`.
            self._shrink(queue, 0 if lacking - {kind} else self._idle_seconds, now)
        for kind in sorted(self._queues, key=lambda kind: len(self._queues[kind].workers)):
            self._grow(kind, now)
            if not (self._queues[kind].workers or self._queues[kind].backlog):
                del self._queues[kind]
        return self._take_effects()

    def _take_effects(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects

    def _set_phase(self, worker: _Worker, phase: _Phase, now: float) -> None:
        if phase != worker.phase:
            idle = self._queues[worker.kind].idle
            idle.pop(worker.id, None)
            worker.phase, worker.since = phase, now
            if phase == "idle":
                idle[worker.id] = worker

    def _on_next(self, worker: _Worker, rank: int, asked: Next, address: Address, now: float) -> Reply | None:
        """Take a result and give out more work. Returns None if the reply is sent once there is work."""
        if asked.last:
            self._keep_only(worker, asked.earlier, asked.last.task, now)
        worker.batch_size, self._queues[worker.kind].failed_starts = asked.batch_size, 0
        if assigned := worker.assigned:
            if not assigned.store_last_piece(rank, asked):
                return assigned.work()
            if worker.kind.gang:
                return Ack()
            self._effects.append(Finish(assigned.task.id, assigned.result() or bytearray()))
            worker.assigned, worker.tasks_done = None, worker.tasks_done + 1
        elif asked.last:  # a repeated request: have the worker ask again, without the result
            return Ack()
        worker.waiting_ranks[rank] = address
        self._set_phase(worker, "idle", now)
        if asked.spent:
            self._stop(worker)
        else:
            self._assign_tasks(self._queues[worker.kind], now)
        return None

    def _keep_only(self, worker: _Worker, earlier: Iterable[Piece], kept: int, now: float) -> None:
        """Reduce a batch to the task `kept`: finish the tasks before it, and requeue those after it."""
        if worker.assigned and worker.assigned.extras and kept in worker.assigned.tasks:
            others = dict(worker.assigned.tasks)
            worker.assigned = Assignment(others.pop(kept))
            self._effects += [Finish(others.pop(piece.task).id, piece.data) for piece in earlier]
            self._requeue(self._queues[worker.kind], others.values(), now)

    def _assign_tasks(self, queue: _KindQueue, now: float) -> None:
        while queue.backlog and queue.idle:
            worker = next(reversed(queue.idle.values()))
            share = math.ceil(len(queue.backlog) / len(queue.idle))
            assigned = worker.assigned = Assignment(*queue.backlog.take(min(worker.batch_size, share)))
            self._set_phase(worker, "busy", now)
            self._effects += [Running(task, True) for task in assigned.tasks]
            if self._optional in assigned.tasks:
                self._optional = None
            self._reply_to_ranks(worker, assigned.work())

    def _reply_to_ranks(self, worker: _Worker, reply: Reply) -> None:
        self._effects += [Send(address, reply) for address in worker.waiting_ranks.values()]
        worker.waiting_ranks = {}

    def _requeue(self, queue: _KindQueue, tasks: Iterable[Task], now: float) -> None:
        for task in tasks:
            self._effects.append(Running(task.id, False))
            queue.backlog.add(task)
        self._assign_tasks(queue, now)

    def _note_attempt(self, worker: _Worker, attempt: int, now: float) -> None:
        """Start the worker afresh and requeue its tasks, if its job has reached a later attempt."""
        if attempt > worker.attempt:
            worker.attempt, worker.tasks_done, worker.waiting_ranks = attempt, 0, {}
            worker.said_hello = False
            self._set_phase(worker, "queued", now)
            if assigned := worker.assigned:
                worker.assigned = None
                self._requeue(self._queues[worker.kind], assigned.tasks.values(), now)

    def _on_job_ended(self, worker: _Worker, job: Job, now: float) -> None:
        if not (assigned := worker.assigned):
            return self._fail(worker, f"could not start: {job.reason}", now)
        result = assigned.first_failure() or (assigned.result() if job.state == "succeeded" else None)
        # A node that does not renew leases ends a worker at a fixed age. A new worker may have enough time.
        too_old = job.state == "expired" and worker.tasks_done
        if result:
            self._effects.append(Finish(assigned.task.id, result))
        elif job.exit_code == protocol.ABANDONED or too_old or assigned.extras:
            suspects = (task._replace(suspect=True) for task in assigned.tasks.values())
            self._requeue(self._queues[worker.kind], suspects, now)
        else:
            return self._fail(worker, f"ended during this task: {job.reason}", now)
        return self._stop(worker)

    def _fail(self, worker: _Worker, reason: str, now: float) -> None:
        """Stop a failed worker, and fail its tasks."""
        queue = self._queues[worker.kind]
        failed: tuple[int, ...] = ()
        if worker.assigned:
            failed = tuple(worker.assigned.tasks)
        elif worker.phase != "idle":
            # It may only have met a bad node, so the backlog fails only if no other worker has started.
            queue.backoff_until, queue.failed_starts = now + BACKOFF_SECONDS, queue.failed_starts + 1
            loading = queue.in_phase("loading") if queue.failed_starts < MAX_FAILED_STARTS else []
            if not {*loading, *queue.in_phase("idle", "busy")} - {worker}:
                failed = queue.backlog.clear()
        if failed:
            self._effects.append(Fail(failed, worker.id, reason))
        self._stop(worker)

    def _check_deadline(self, worker: _Worker, now: float) -> None:
        age, at_work = now - worker.since, worker.said_hello or worker.kind.prepares
        if worker.assigned and (limit := worker.assigned.task.timeout_seconds) and age >= limit:
            self._effects.append(TimeOut(worker.assigned.task.id, limit))
            self._stop(worker)
        elif worker.phase == "loading" and age >= LOADING_SECONDS and not at_work:
            self._fail(worker, f"could not start: it asked for no task in {LOADING_SECONDS:g} s", now)

    def _drop_optional(self, queue: _KindQueue, now: float) -> None:
        if self._optional is None or self._optional not in queue.backlog:
            return
        if len(self._waiting_for_gpus(queue, now)) == len(queue.workers):
            queue.backlog.discard(self._optional)
            self._effects.append(Cancel(self._optional))

    def _lacks_workers(self, queue: _KindQueue, now: float) -> bool:
        full = len(self._workers) >= self._max_workers
        return bool(queue.backlog) and (full or bool(self._waiting_for_gpus(queue, now)))

    def _waiting_for_gpus(self, queue: _KindQueue, now: float) -> list[_Worker]:
        return [worker for worker in queue.in_phase("queued") if now - worker.since >= GPU_WAIT_SECONDS]

    def _shrink(self, queue: _KindQueue, idle_seconds: float, now: float) -> None:
        spare = max(len(queue.in_phase("queued", "loading")) - len(queue.backlog), 0)
        unused = [worker for worker in queue.idle.values() if now - worker.since >= idle_seconds]
        for worker in unused + self._waiting_for_gpus(queue, now)[::-1][:spare]:
            self._stop(worker)

    def _grow(self, kind: Kind, now: float) -> None:
        """Start more workers. Their number at most doubles, so that short tasks end before many have started."""
        queue = self._queues[kind]
        if now < queue.backoff_until and queue.workers:
            return
        starting = len(queue.in_phase("queued", "loading"))
        wanted = min(len(queue.backlog), max(FIRST_WORKERS, len(queue.workers) - starting)) - starting
        room = min(MAX_QUEUED - len(queue.in_phase("queued")), self._max_workers - len(self._workers))
        for _ in range(int(min(wanted, room))):
            self._last_id += 1
            queue.workers[self._last_id] = self._workers[self._last_id] = _Worker(self._last_id, kind, now)
            self._effects.append(StartWorker(self._last_id, kind))

    def _stop(self, worker: _Worker) -> None:
        queue = self._queues[worker.kind]
        del self._workers[worker.id], queue.workers[worker.id]
        self._reply_to_ranks(worker, Exit())
        self._effects.append(StopWorker(worker.id, told_to_exit=queue.idle.pop(worker.id, None) is not None))
