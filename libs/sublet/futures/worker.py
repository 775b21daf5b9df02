"""The program that a worker's job runs. Tasks run in the main thread, as signals and some libraries need."""

import asyncio
import os
import queue
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NoReturn

import msgspec
import uvloop

from sublet.contracts.base import DECODE_ERRORS
from sublet.futures import pickling, protocol
from sublet.futures.protocol import Ticket
from sublet.futures.worker_batch import Done, WorkerBatch
from sublet.futures.worker_connection import WorkerConnection, WorkerExit

# How long an exit waits for exit handlers, and for threads that a task left running.
_EXIT_SECONDS = 30.0
_DEVICES = b"CUDA_VISIBLE_DEVICES"  # CUDA reads it only once


class ProcessState:
    """The import path, variables, working folder and SIGTERM handler, which are reset between tasks."""

    def __init__(self, same_python: bool) -> None:
        self._same_python = same_python
        self._path = list(sys.path)
        self._environment = dict(os.environb)
        # Comparing through `os.environb` would cost more than a quick task.
        self._raw_environ: dict[bytes, bytes] = vars(os.environb)["_data"]
        self._folder = os.getcwd()

    def set_path(self, client_path: list[str]) -> None:
        client_path = list(map(self._in_copy, client_path))
        joined = client_path + self._path if self._same_python else self._path + client_path
        sys.path[:] = dict.fromkeys(joined)

    def _in_copy(self, entry: str) -> str:
        """With `sync`, modules come from the copy. What was not sent, like a virtualenv, stays where it is."""
        source, copy = os.environ.get("SUBLET_SYNC_SOURCE"), os.environ.get("SUBLET_SYNC_DIR")
        if not (source and copy and f"{(real := os.path.realpath(entry))}/".startswith(f"{source}/")):
            return entry
        return moved if os.path.exists(moved := copy + real.removeprefix(source)) else entry

    def restore(self) -> bool:
        """Undo a task's changes. False if that is impossible, as when CUDA may have read the task's devices."""
        same_devices = self._raw_environ.get(_DEVICES) == self._environment.get(_DEVICES)
        if self._raw_environ != self._environment:
            os.environb.clear()
            os.environb.update(self._environment)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            os.chdir(self._folder)
        except OSError:
            return False
        return same_devices


class Worker:
    def __init__(self, ticket: Ticket) -> None:
        self._connection = WorkerConnection(ticket)
        self._process_state = ProcessState(ticket.same_python)
        # For the main thread: a batch and the future for its last result, or an exit code.
        self._inbox: queue.SimpleQueue[tuple[WorkerBatch, asyncio.Future[Done]] | int] = queue.SimpleQueue()
        self._busy = False
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()

    def run(self) -> int:
        threading.Thread(target=self._run_connection, name="sublet-connection", daemon=True).start()
        while not isinstance(item := self._inbox.get(), int):
            batch, finished = item
            while batch.advance(done := self._run_one(batch.call)):
                pass
            self._busy = False
            self._loop.call_soon_threadsafe(finished.set_result, done)
            del item, batch, finished, done  # they may be large, and the next task may not come soon
        return item

    def _run_one(self, call: bytes) -> Done:
        try:
            result, outcome = pickling.run(call, self._process_state.set_path)
        except SystemExit as asked:
            if os.getpid() == self._pid:
                print(f"sublet: the task called sys.exit({asked.code!r})", file=sys.stderr)
            _exit_now(asked.code if isinstance(asked.code, int) else int(asked.code is not None))
        if os.getpid() != self._pid:  # the task forked, and this is the child
            _exit_now(int(outcome.failed))
        restored = self._process_state.restore()
        return Done(result, outcome.failed, outcome.spent or not restored)

    def _run_connection(self) -> None:
        code = 1
        try:
            self._loop.run_until_complete(self._connection.serve(self._execute))
        except WorkerExit as stop:
            code = stop.code
            if stop.reason:
                print(f"sublet: {stop.reason}", file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        # A rank that failed does not wait to finalize MPI, since the others may never get that far.
        if not (code or self._busy):
            self._inbox.put(code)
            time.sleep(_EXIT_SECONDS)
        _exit_now(code)

    def _execute(self, batch: WorkerBatch) -> asyncio.Future[Done]:
        finished: asyncio.Future[Done] = self._loop.create_future()
        self._busy = True
        self._inbox.put((batch, finished))
        return finished


def _exit_now(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)


def main() -> int | str:
    try:
        ticket = msgspec.json.decode(os.environ.pop(protocol.TICKET_VARIABLE), type=Ticket)
    except KeyError:
        return "sublet: this program is started by sublet.Executor, and has no other use"
    except DECODE_ERRORS:
        ticket = None
    if ticket is None or ticket.version != protocol.VERSION:
        return f"sublet: {sys.executable} has another version of Sublet than the client; upgrade the older of the two"
    if ticket.python != sys.implementation.cache_tag:
        return (
            f"sublet: {sys.executable} is {sys.implementation.cache_tag} and the client is {ticket.python}, "
            "so it cannot run the client's functions; name another with python="
        )
    return Worker(ticket).run()


if __name__ == "__main__":
    sys.exit(main())
