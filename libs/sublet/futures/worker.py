"""The program that a worker's job runs. Tasks get the main thread, as signals and some libraries need."""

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
from sublet.futures.worker_connection import Leave, WorkerConnection

# For exit handlers, and for threads that a task left running.
_EXIT_SECONDS = 30.0
_DEVICES = b"CUDA_VISIBLE_DEVICES"


class Surroundings:
    """What one task must not change for the next."""

    def __init__(self, same_python: bool) -> None:
        self._same_python = same_python
        self._path = list(sys.path)
        self._environment = dict(os.environb)
        # Comparing through `os.environb` would cost more than a quick task.
        self._live: dict[bytes, bytes] = vars(os.environb)["_data"]
        self._folder = os.getcwd()

    def set_path(self, clients: list[str]) -> None:
        sys.path[:] = dict.fromkeys(clients + self._path if self._same_python else self._path + clients)

    def restore(self) -> bool:
        """False if that cannot be done. CUDA reads its variable once, and may have read a task's value."""
        same_devices = self._live.get(_DEVICES) == self._environment.get(_DEVICES)
        if self._live != self._environment:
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
        self._surroundings = Surroundings(ticket.same_python)
        # Tasks and where their last result goes, or the code to exit with.
        self._orders: queue.SimpleQueue[tuple[WorkerBatch, asyncio.Future[Done]] | int] = queue.SimpleQueue()
        self._busy = False
        self._pid = os.getpid()
        self._loop = uvloop.new_event_loop()

    def run(self) -> int:
        threading.Thread(target=self._talk, name="sublet-uplink", daemon=True).start()
        while not isinstance(order := self._orders.get(), int):
            batch, finished = order
            while batch.goes_on_after(done := self._run_one(batch.call)):
                pass
            self._busy = False
            self._loop.call_soon_threadsafe(finished.set_result, done)
            del order, batch, finished, done  # they may be large, and the next task may be long in coming
        return order

    def _run_one(self, call: bytes) -> Done:
        try:
            result, verdict = pickling.run(call, self._surroundings.set_path)
        except SystemExit as asked:
            if os.getpid() == self._pid:
                print(f"sublet: the task called sys.exit({asked.code!r})", file=sys.stderr)
            _exit_now(asked.code if isinstance(asked.code, int) else int(asked.code is not None))
        if os.getpid() != self._pid:  # the task forked, and this is the child
            _exit_now(int(verdict.failed))
        return Done(result, verdict.failed, not self._surroundings.restore() or verdict.spent)

    def _talk(self) -> None:
        code = 1
        try:
            self._loop.run_until_complete(self._connection.serve(self._execute))
        except Leave as leave:
            code = leave.code
            if leave.why:
                print(f"sublet: {leave.why}", file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        # A rank that failed does not wait to finalize MPI, since the others may never get that far.
        if not (code or self._busy):
            self._orders.put(code)
            time.sleep(_EXIT_SECONDS)
        _exit_now(code)

    def _execute(self, batch: WorkerBatch) -> asyncio.Future[Done]:
        finished: asyncio.Future[Done] = self._loop.create_future()
        self._busy = True
        self._orders.put((batch, finished))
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
        return f"sublet: {sys.executable} has another version of Sublet than the client; install the same in both"
    if ticket.python != sys.implementation.cache_tag:
        return (
            f"sublet: {sys.executable} is {sys.implementation.cache_tag} and the client is {ticket.python}, "
            "so it cannot run the client's functions; name another with python="
        )
    return Worker(ticket).run()


if __name__ == "__main__":
    sys.exit(main())
