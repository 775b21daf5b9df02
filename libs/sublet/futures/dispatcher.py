"""Connects the pool to the cluster and to the futures.

The loop's thread talks to the cluster. The results thread unpickles results, runs futures' callbacks and prints
workers' output, so that no worker waits for those.
"""

import asyncio
import itertools
import os
import pickle
import queue
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import uvloop
from msgspec.structs import replace

from sublet.auth import logins
from sublet.bus.connection import Bus, Incoming, Refused
from sublet.client.aio import AsyncClient
from sublet.client.connection import ClusterConnection, PathLike
from sublet.contracts.base import encode
from sublet.contracts.credentials import Credentials
from sublet.contracts.jobs import LogChunk, Submission
from sublet.contracts.relay import TICKET_VARIABLE, Relayed, Ticket
from sublet.errors import SubletError
from sublet.futures import encryption, pickling, pool, worker_program
from sublet.futures.errors import RemoteTraceback, WorkerFailed
from sublet.futures.future import TaskFuture
from sublet.futures.parts import Parts
from sublet.futures.tasks import Kind, Task
from sublet.futures.worker_jobs import MakeError, WorkerJobs
from sublet.host.event_loop import in_thread
from sublet_worker import protocol
from sublet_worker.boot import CODE_REQUEST

_TICK_SECONDS = 0.05
_RETRY_SECONDS = 0.2


def _start_thread(work: Callable[[], None], name: str) -> weakref.ref[threading.Thread]:
    """The reference is weak, so that a thread that has ended is freed at once, as the standard executors' are."""
    (thread := threading.Thread(target=work, name=name, daemon=True)).start()
    return weakref.ref(thread)


def _write(chunk: LogChunk) -> None:
    stream = sys.stderr if chunk.stream == "stderr" else sys.stdout
    with suppress(OSError, ValueError, AttributeError):  # it is closed, or this program has none
        encoding = stream.encoding or "utf-8"
        stream.write(chunk.text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


class Dispatcher:
    def __init__(
        self,
        url: str | None,
        state: PathLike | None,
        named: PathLike | Credentials | None,
        workers: pool.Pool,
        echo: bool,
    ) -> None:
        self._finder = ClusterConnection(url, state, named)
        self._fleet = self._finder.fleet()
        # These change when a personal cluster comes back on another port, or with new passwords.
        self._credentials = logins.for_tasks(self._fleet or self._finder.personal())
        self._subject, self._key = f"tasks.{os.urandom(8).hex()}", encryption.new_key()
        self._client = AsyncClient(url, state=state if self._fleet else self._finder.state, credentials=named)
        self._cluster = ClusterConnection(None, None, self._credentials)
        self._cipher = encryption.Cipher(self._key)
        self._pool = workers
        self._echo = echo
        self.parts = Parts()
        self._start_held: object = None
        # The traceback of an initializer that failed.
        self._broken: str | None = None
        self._task_ids = itertools.count()
        self._futures: dict[int, TaskFuture[Any]] = {}
        self._lock = threading.RLock()
        self._closing = False
        self._loop = uvloop.new_event_loop()
        self._events: asyncio.Queue[pool.Event] = asyncio.Queue()
        self._replies: asyncio.Queue[tuple[pool.Address, bytes]] = asyncio.Queue()
        self._timer: asyncio.TimerHandle | None = None
        self._deliveries: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._connected: Future[None] = Future()
        self._loop_thread = _start_thread(self._run_loop, "sublet-executor")
        self._results_thread = _start_thread(self._deliver, "sublet-results")
        self._connected.result()

    # Any thread may call these.

    def start_workers_with(self, start: protocol.Start, held: object) -> None:
        """Call this before the first `submit`. `held` keeps in memory what `start` leaves out."""
        self._start_held = held
        self._post(partial(self._pool.start_workers_with, start))

    def submit(
        self, kind: Kind, call: pickling.Packed, priority: float, timeout: float | None
    ) -> TaskFuture[Any]:
        with self._lock:
            self.check_open()
            task = Task(next(self._task_ids), kind, call.data, priority, timeout, held=call.held)
            cancel = partial(self._cancel, task.id, kind)
            future = self._futures[task.id] = TaskFuture(partial(self._post, cancel))
            self._post(partial(self._pool.submit, task))
        return future

    def check_open(self) -> None:
        if self._broken:
            raise self._initializer_error()
        if self._closing or not self._is_alive():
            raise RuntimeError("cannot schedule new futures after shutdown, or after a fork")

    def close(self) -> None:
        """Take no more tasks, and end the workers when the tasks are done."""
        if self._is_alive():
            with self._lock:
                self._closing = True
                self._post(self._pool.tick)

    def cancel_waiting(self) -> None:
        """Cancel the tasks that have not started. A process pool starts its first at once, so that one may stay."""
        futures = self._futures.copy()
        waiting = [task for task, future in futures.items() if not future.running()]
        if waiting and len(waiting) == len(futures):
            self._post(partial(self._pool.cancel_unless_a_gpu_is_free, waiting.pop(0)))
        for task in reversed(waiting):
            if not futures[task].running():
                futures[task].cancel()

    def unfinished(self) -> list[TaskFuture[Any]]:
        return list(self._futures.copy().values())

    def join(self) -> None:
        if threading.current_thread() is not self._results_thread():
            for thread in filter(None, [self._loop_thread(), self._results_thread()]):
                thread.join()

    def _is_alive(self) -> bool:
        return (thread := self._results_thread()) is not None and thread.is_alive()

    def _initializer_error(self) -> WorkerFailed:
        text = self._broken or ""
        error = WorkerFailed(
            f"the initializer failed, so the executor takes no tasks: {text.splitlines()[-1]}"
        )
        error.__cause__ = RemoteTraceback(f"\n{text}")
        return error

    def _post(self, event: pool.Event) -> None:
        with suppress(RuntimeError):  # the loop has ended, and every future with it
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    # This runs in the results thread.

    def _deliver(self) -> None:
        while delivery := self._deliveries.get():
            try:
                delivery()
            except InvalidStateError:
                pass  # cancelled in the meantime
            except BaseException:  # such as a callback's `sys.exit`; the other futures still need this thread
                traceback.print_exc()
            del delivery

    # The rest run in the loop's thread.

    def _run_loop(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        except BaseException as error:
            if not self._connected.done():
                return self._connected.set_exception(error)
            with self._lock:
                self._closing = True
            crash = SubletError("the executor failed, which is a bug in Sublet")
            crash.__cause__ = error
            self._fail(tuple(self._futures), lambda: crash)
        finally:
            self._deliveries.put(None)

    async def _serve(self) -> None:
        try:
            await self._connect()
            async with asyncio.TaskGroup() as group:
                self._worker_jobs = WorkerJobs(
                    self._client, group, self._pool, self._events, self._print if self._echo else None
                )
                listening = asyncio.create_task(self._listen())
                while not (self._closing and not self._futures):
                    self._handle(await self._events.get())
                self._apply(self._pool.close())
                # Leaving the group waits for the workers' jobs to end. Their requests are answered meanwhile.
                answering = asyncio.create_task(self._handle_events_for_ever())
            for task in (listening, answering):
                task.cancel()
        finally:
            await self._cluster.close()
            await self._client.close()

    async def _connect(self) -> None:
        try:
            await self._cluster.bus()
        except Refused as error:
            raise Refused(f"{error}, or if other commands work, have the broker upgraded for tasks") from None
        self._connected.set_result(None)

    def _handle(self, event: pool.Event) -> None:
        self._apply(event(self._loop.time()))

    async def _handle_events_for_ever(self) -> None:
        while True:
            self._handle(await self._events.get())

    async def _listen(self) -> None:
        while True:
            with suppress(SubletError):
                await self._refresh_credentials()
                async with self._cluster.listening(self._on_request, self._subject) as bus:
                    sending = asyncio.create_task(self._send(bus))
                    try:
                        await bus.closed.wait()
                    finally:
                        sending.cancel()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _refresh_credentials(self) -> None:
        if self._fleet:
            return
        credentials = logins.for_tasks(await in_thread(self._finder.personal))
        if credentials != self._credentials:
            await self._cluster.close()
            self._credentials, self._cluster = credentials, ClusterConnection(None, None, credentials)
            self._events.put_nowait(self._pool.replace_workers)

    def _submission(self, kind: Kind) -> Submission:
        """The job for a worker of this kind, with a ticket that has the present password."""
        submission = msgspec.json.decode(kind.submission, type=Submission)
        ticket = Ticket(password=self._credentials.password or "", subject=self._subject, key=self._key)
        return replace(submission, env=submission.env | {TICKET_VARIABLE: encode(ticket).decode()})

    async def _send(self, bus: Bus) -> None:
        while True:
            address, reply = await self._replies.get()
            with suppress(SubletError):  # the relay will ask again
                await bus.publish(address.subject, self._cipher.encrypt_reply(reply, address.nonce))

    def _reply(self, address: pool.Address, reply: protocol.Reply) -> None:
        self._replies.put_nowait((address, b"" if isinstance(reply, protocol.Exit) else pickle.dumps(reply)))

    def _on_request(self, message: Incoming) -> None:
        if (relayed := self._cipher.decrypt_request(message.data)) and message.reply:
            worker = self._worker_jobs.worker_of.get(relayed.job_id)
            if worker is not None or not self._worker_jobs.submitting:
                self._answer(worker, relayed, pool.Address(message.reply, encryption.nonce_of(message.data)))

    def _answer(self, worker: int | None, relayed: Relayed, address: pool.Address) -> None:
        if relayed.data == CODE_REQUEST:
            return self._replies.put_nowait((address, worker_program.code()))
        rank, body = pickle.loads(relayed.data) if relayed.data else (0, protocol.Ping())
        match body:
            case protocol.FetchPart(digest, offset):
                data = self.parts.piece(digest, offset)  # it is gone only if the task was cancelled
                return self._reply(address, protocol.Piece(0, offset, data) if data else protocol.Exit())
            case protocol.InitializerFailed(text) if not self._broken:
                with self._lock:
                    self._broken = text
                    self._post(self._fail_all)  # after every task that was submitted
        request = protocol.Request(relayed.job_id, relayed.attempt, rank, body)
        return self._events.put_nowait(partial(self._pool.handle_request, worker, request, address))

    def _fail_all(self, now: float) -> list[pool.Effect]:
        self._fail(tuple(self._futures), self._initializer_error)
        return self._pool.close()

    async def _print(self, chunk: LogChunk) -> None:
        printed: Future[None] = Future()
        self._deliveries.put(partial(_write, chunk))
        self._deliveries.put(partial(printed.set_result, None))
        await asyncio.wrap_future(printed)

    def _cancel(self, task: int, kind: Kind, now: float) -> list[pool.Effect]:
        self._futures.pop(task, None)
        return self._pool.cancel(task, kind, now)

    def _tick(self, now: float) -> list[pool.Effect]:
        self._timer = None
        return self._pool.tick(now)

    def _apply(self, effects: list[pool.Effect]) -> None:
        for effect in effects:
            match effect:
                case pool.Send():
                    self._reply(effect.address, effect.reply)
                case pool.Running(task, running):
                    self._futures[task].on_a_worker = running
                case pool.Finish(task, result):
                    self._deliveries.put(partial(pickling.set_result, self._futures.pop(task), result))
                case pool.Cancel(task):
                    self._deliveries.put(self._futures.pop(task).cancel)
                case pool.TimeOut(task, seconds):
                    message = f"the task was stopped at its timeout, {seconds:g} s"
                    self._fail((task,), partial(TimeoutError, message))
                case pool.Fail(tasks, worker, reason):
                    self._worker_jobs.explain_failure(worker, reason, partial(self._fail, tasks))
                case pool.StartWorker(worker, kind):
                    self._worker_jobs.start(worker, self._submission(kind))
                case pool.StopWorker(worker, told_to_exit):
                    self._worker_jobs.stop(worker, told_to_exit)
        if self._timer is None and not self._pool.empty:
            self._timer = self._loop.call_later(_TICK_SECONDS, self._events.put_nowait, self._tick)

    def _fail(self, tasks: tuple[int, ...], make_error: MakeError) -> None:
        for task in tasks:
            if future := self._futures.pop(task, None):
                self._deliveries.put(partial(future.set_exception, make_error()))
        self._events.put_nowait(self._pool.tick)  # wakes `_serve`, which ends if these were the last
