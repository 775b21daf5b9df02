"""The shell around the pool. One thread talks to the cluster. Another unpickles results and runs
futures' callbacks, so that neither holds up a worker."""

import asyncio
import itertools
import os
import queue
import threading
import traceback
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
from sublet.contracts.jobs import Job, Submission
from sublet.errors import SubletError
from sublet.futures import encryption, pickling, pool, protocol
from sublet.futures.future import TaskFuture
from sublet.futures.tasks import Kind, Task
from sublet.futures.worker_jobs import WorkerJobs
from sublet.host.event_loop import in_thread

_TICK_SECONDS = 0.05
_RETRY_SECONDS = 0.2


class Dispatcher:
    def __init__(
        self,
        url: str | None,
        state: PathLike | None,
        named: PathLike | Credentials | None,
        workers: pool.Pool,
    ) -> None:
        self._finder = ClusterConnection(url, state, named)
        self._fleet = self._finder.fleet()
        self.first_credentials = logins.for_tasks(self._fleet or self._finder.personal())
        # These change when a personal cluster comes back on another port, or with new passwords.
        self._credentials = self.first_credentials
        self.subject, self.key = f"tasks.{os.urandom(8).hex()}", encryption.new_key()
        self._client = AsyncClient(url, state=state if self._fleet else self._finder.state, credentials=named)
        self._line = ClusterConnection(None, None, self._credentials)
        self._cipher = encryption.Cipher(self.key)
        self._pool = workers
        self._ids = itertools.count()
        self._futures: dict[int, TaskFuture[Any]] = {}
        self._gate = threading.RLock()
        self._closing = False
        self._loop = uvloop.new_event_loop()
        self._events: asyncio.Queue[Callable[[float], list[pool.Effect]]] = asyncio.Queue()
        self._outbox: asyncio.Queue[pool.Send] = asyncio.Queue()
        self._timer: asyncio.TimerHandle | None = None
        self._deliveries: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._connected: Future[None] = Future()
        self._courier = threading.Thread(target=self._deliver, name="sublet-results", daemon=True)
        self._courier.start()
        threading.Thread(target=self._live, name="sublet-executor", daemon=True).start()
        self._connected.result()

    # For any thread.

    def submit(self, kind: Kind, call: bytes, priority: float, timeout: float | None) -> TaskFuture[Any]:
        with self._gate:
            self.check_open()
            task = Task(next(self._ids), kind, call, priority, timeout)
            future = self._futures[task.id] = TaskFuture(
                partial(self._post, partial(self._cancel, task.id, kind))
            )
            self._post(partial(self._pool.submit, task))
        return future

    def check_open(self) -> None:
        if self._closing or not self._courier.is_alive():
            raise RuntimeError("cannot schedule new futures after shutdown, or after a fork")

    def close(self) -> None:
        """Take no more tasks, and end the workers when the tasks are done."""
        if self._courier.is_alive():
            with self._gate:
                self._closing = True
                self._post(self._pool.tick)

    def unfinished(self) -> list[TaskFuture[Any]]:
        return list(self._futures.copy().values())

    def join(self) -> None:
        if threading.current_thread() is not self._courier:
            self._courier.join()

    def _post(self, event: Callable[[float], list[pool.Effect]]) -> None:
        with suppress(RuntimeError):  # the loop has ended, and every future with it
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    # The courier's thread.

    def _deliver(self) -> None:
        while delivery := self._deliveries.get():
            try:
                delivery()
            except InvalidStateError:
                pass  # cancelled in the meantime
            except BaseException:  # such as a callback's `sys.exit`; the other futures still need this thread
                traceback.print_exc()
            del delivery

    # The loop's thread.

    def _live(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        except BaseException as error:
            if not self._connected.done():
                return self._connected.set_exception(error)
            with self._gate:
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
                self._worker_jobs = WorkerJobs(self._client, group, self)
                listening = asyncio.create_task(self._listen())
                while not (self._closing and not self._futures):
                    self._apply((await self._events.get())(self._loop.time()))
                self._apply(self._pool.close())
                answering = asyncio.create_task(self._see_workers_off())
            for task in (listening, answering):
                task.cancel()
        finally:
            await self._line.close()
            await self._client.close()

    async def _connect(self) -> None:
        try:
            await self._line.bus()
        except Refused as error:
            raise Refused(f"{error}, or if other commands work, have the broker upgraded for tasks") from None
        self._connected.set_result(None)

    async def _see_workers_off(self) -> None:
        while True:
            self._apply((await self._events.get())(self._loop.time()))

    async def _listen(self) -> None:
        while True:
            with suppress(SubletError):
                await self._follow_cluster()
                async with self._line.listening(self._hear, self.subject) as bus:
                    sending = asyncio.create_task(self._send(bus))
                    try:
                        await bus.closed.wait()
                    finally:
                        sending.cancel()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow_cluster(self) -> None:
        if self._fleet:
            return
        credentials = logins.for_tasks(await in_thread(self._finder.personal))
        if credentials != self._credentials:
            await self._line.close()
            self._credentials, self._line = credentials, ClusterConnection(None, None, credentials)
            self._events.put_nowait(self._pool.replace_workers)

    def _submission(self, kind: Kind) -> Submission:
        """The job for a worker of this kind, with a ticket that says where the cluster is now."""
        asked = msgspec.json.decode(kind.submission, type=Submission)
        ticket = msgspec.json.decode(asked.env[protocol.TICKET_VARIABLE], type=protocol.Ticket)
        current = encode(replace(ticket, credentials=self._credentials)).decode()
        return replace(asked, env=asked.env | {protocol.TICKET_VARIABLE: current})

    async def _send(self, bus: Bus) -> None:
        while True:
            send = await self._outbox.get()
            with suppress(SubletError):  # the worker will ask again
                await bus.publish(send.address.subject, self._cipher.close(send.reply, send.address.nonce))

    def _hear(self, message: Incoming) -> None:
        if (request := self._cipher.open_request(message.data)) and message.reply:
            worker = self._worker_jobs.worker_of.get(request.job_id)
            if worker is not None or not self._worker_jobs.submitting:
                address = pool.Address(message.reply, encryption.nonce_of(message.data))
                self._events.put_nowait(partial(self._pool.hear, worker, request, address))

    def job_changed(self, worker: int, job: Job) -> None:
        self._events.put_nowait(partial(self._pool.job_changed, worker, job))

    def out_of_reach(self, worker: int, why: str) -> None:
        self._events.put_nowait(partial(self._pool.out_of_reach, worker, why))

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
                    self._outbox.put_nowait(effect)
                case pool.Running(task, running):
                    self._futures[task].on_a_worker = running
                case pool.Finish(task, result):
                    self._deliveries.put(partial(pickling.settle, self._futures.pop(task), result))
                case pool.TimeOut(task, seconds):
                    self._fail(
                        (task,), partial(TimeoutError, f"the task was stopped at its timeout, {seconds:g} s")
                    )
                case pool.Fail(tasks, worker, what):
                    self._worker_jobs.blame(worker, what, partial(self._fail, tasks))
                case pool.StartWorkers(worker, kind):
                    self._worker_jobs.start_workers(worker, self._submission(kind))
                case pool.Release(worker, told):
                    self._worker_jobs.release(worker, told)
        if self._timer is None and not self._pool.empty:
            self._timer = self._loop.call_later(_TICK_SECONDS, self._events.put_nowait, self._tick)

    def _fail(self, tasks: tuple[int, ...], make_error: Callable[[], BaseException]) -> None:
        for task in tasks:
            if future := self._futures.pop(task, None):
                self._deliveries.put(partial(future.set_exception, make_error()))
        self._events.put_nowait(self._pool.tick)  # they may have been the last
