"""The worker's process. Tasks run in the main thread, as signals and some libraries need.

A second thread talks to the `Executor`, and a third waits for the relay to say that the worker must exit.
"""

import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NoReturn, TypeVar

from sublet_worker import children
from sublet_worker.batch import Done, WorkerBatch
from sublet_worker.boot import Link, WorkerExit
from sublet_worker.calls import CallRunner
from sublet_worker.connection import Connection
from sublet_worker.protocol import ABANDONED, Hello, InitializerFailed, Start

_T = TypeVar("_T")

# How long an exit waits for exit handlers, and for threads that a task left running.
_EXIT_SECONDS = 30.0
_DEVICES = b"CUDA_VISIBLE_DEVICES"  # CUDA reads it only once


class ProcessState:
    """The variables, working folder and SIGTERM handler, which are reset between tasks."""

    def __init__(self) -> None:
        self._environment = dict(os.environb)
        # Comparing through `os.environb` would cost more than a quick task.
        self._raw_environ: dict[bytes, bytes] = vars(os.environb)["_data"]
        self._folder = os.getcwd()
        self._on_sigterm = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL

    def restore(self) -> bool:
        """Undo a task's changes. False if that is impossible, as when CUDA may have read the task's devices."""
        same_devices = self._raw_environ.get(_DEVICES) == self._environment.get(_DEVICES)
        if self._raw_environ != self._environment:
            os.environb.clear()
            os.environb.update(self._environment)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        try:
            os.chdir(self._folder)
        except OSError:
            return False
        return same_devices


class Worker:
    def __init__(self, path: str, gang: bool) -> None:
        self._connection = Connection(path, int(os.environ.get("RANK", 0)) if gang else 0)
        self._watched = Link(path)
        self._gang = gang
        self._calls = CallRunner(lambda part: self._or_exit(lambda: self._connection.read(part)))
        # For the main thread: a batch and the future for its last result, or None to exit.
        self._inbox: queue.SimpleQueue[tuple[WorkerBatch, Future[Done]] | None] = queue.SimpleQueue()
        self._busy = True
        self._exiting = threading.Lock()
        self._pid = os.getpid()
        self._tasks_run = 0

    def run(self) -> None:
        self._in_thread("sublet-relay", self._watched.receive)
        start = self._or_exit(lambda: self._connection.request(Hello()))
        assert isinstance(start, Start)
        self._set_up(start)
        state, self._busy = ProcessState(), False
        self._in_thread("sublet-connection", self._serve)
        while item := self._inbox.get():
            batch, finished = item
            while batch.advance(done := self._run_task(batch.call, state, start.max_tasks)):
                pass
            self._busy = False
            finished.set_result(done)
            del item, batch, finished, done  # they may be large, and the next task may not come soon

    def _set_up(self, start: Start) -> None:
        sys.argv[:] = start.argv
        multiprocessing.current_process().authkey = start.authkey
        if start.start_method:
            multiprocessing.set_start_method(start.start_method)
        children.hand_script_down()
        if part := start.initializer:
            done = self._run_call(self._or_exit(lambda: self._connection.read(part)))
            if done.failed:
                text = pickle.loads(done.result).text[-10_000:]
                self._or_exit(lambda: self._connection.request(InitializerFailed(text)))
                _exit_now(1)
            self._calls.keep_path()

    def _run_call(self, call: bytes) -> Done:
        result, outcome = self._calls.run(call)
        if os.getpid() != self._pid:  # the call forked, and this is the child
            _exit_now(outcome.value if isinstance(outcome.value, int) else int(outcome.failed))
        return Done(result, outcome.failed, outcome.spent)

    def _run_task(self, call: bytes, state: ProcessState, max_tasks: int | None) -> Done:
        done = self._run_call(call)
        self._tasks_run += 1
        return done if state.restore() and self._tasks_run != max_tasks else done._replace(spent=True)

    def _serve(self) -> None:
        raise WorkerExit(int(self._connection.serve(self._execute, self._gang)), "")

    def _execute(self, batch: WorkerBatch) -> Future[Done]:
        finished: Future[Done] = Future()
        self._busy = True
        self._inbox.put((batch, finished))
        return finished

    def _in_thread(self, name: str, work: Callable[[], object]) -> None:
        threading.Thread(target=self._or_exit, args=(work,), name=name, daemon=True).start()

    def _or_exit(self, talk: Callable[[], _T]) -> _T:
        try:
            return talk()
        except WorkerExit as stop:
            return self._exit(*stop.args)
        except ConnectionError:
            return self._exit(ABANDONED, "the node's relay has stopped")
        except BaseException:
            return self._exit(1, traceback.format_exc())

    def _exit(self, code: int, reason: str) -> NoReturn:
        if self._exiting.acquire(blocking=False):
            if reason:
                print(f"sublet: {reason}", file=sys.__stderr__)
            # A rank that failed does not wait to finalize MPI, since the others may never get that far.
            if code or self._busy:
                _exit_now(code)
            self._inbox.put(None)
        time.sleep(_EXIT_SECONDS)
        _exit_now(code)


def _exit_now(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)


def main(path: str, gang: bool) -> None:
    Worker(path, gang).run()
