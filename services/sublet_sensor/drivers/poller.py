"""Looks at GPUs, from a thread, since any call into the driver may hang.

One thread takes the GPUs in turn. When it stalls on one, it is left to that GPU and a new thread takes
the rest, so a sick GPU blinds no other. A GPU is not asked again until it has answered, which caps the
threads at one for each.
"""

import asyncio
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from sublet.contracts.health import Vitals
from sublet.host import processes
from sublet_sensor.drivers.interface import Driver, Identity, Lost, Process, Sample, Unreadable

log = logging.getLogger(__name__)

DETACHED = "Sublet has let go of the driver, so the GPU can be reset"
_STALL_SECONDS = 0.05


class Poll(NamedTuple):
    gpu_index: int
    identity: Identity | None
    read_at: float
    # Or the reason why there is none.
    sample: Sample | str
    # Only now and then.
    vitals: Vitals | None = None
    lost: bool = False


def _with_lineage(process: Process) -> Process:
    pid = process.pid
    ancestors = processes.ancestors(pid)
    # `exists` is asked last, so a process that exits meanwhile is not taken for one with no known parent.
    return replace(
        process,
        ancestors=tuple(ancestors),
        start_ticks=processes.start_ticks(pid),
        program=processes.program(pid),
        uid=processes.uid(pid),
        exists=processes.exists(pid),
    )


class Poller:
    def __init__(
        self, driver: Driver, count: int, vitals_seconds: float, deliver: Callable[[list[Poll]], None]
    ) -> None:
        self._driver = driver
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._intervals = [0.5] * count
        self._asked_at = [-math.inf] * count
        self._unanswered: set[int] = set()
        self._timer: asyncio.Handle = self._loop.call_soon(self._turn)
        # Shared with the threads.
        self.per_process = False
        self.detached: frozenset[int] = frozenset()
        self._attached = set(range(count))
        self._vitals_seconds = vitals_seconds
        self._vitals_due = [-math.inf] * count
        self._urgent: set[int] = set()
        self._identities: dict[int, Identity] = {}
        self._todo: deque[int] = deque()
        self._done: deque[Poll] = deque()
        self._progress_at = 0.0
        self._wake = self._new_thread()

    def pace(self, index: int, interval_seconds: float) -> None:
        self._intervals[index] = interval_seconds

    def want_vitals(self, index: int) -> None:
        self._vitals_due[index] = -math.inf

    def ask(self, at_once: Iterable[int] = ()) -> None:
        """Look at what is due. `at_once` get a look that begins after this call."""
        for index in at_once:
            self._urgent.add(index)
            self._asked_at[index] = -math.inf
        now = time.monotonic()
        answered = [index for index in range(len(self._intervals)) if index not in self._unanswered]
        # A GPU that is nearly due comes along, so that an idle node wakes once for all of them.
        due = [it for it in answered if now - self._asked_at[it] >= self._intervals[it] * 0.75]
        if due:
            if not self._todo:
                self._progress_at = now
            for index in due:
                self._asked_at[index] = now
            self._unanswered.update(due)
            self._todo.extend(due)
            self._wake.put(True)
        waits = [self._asked_at[it] + self._intervals[it] - now for it in answered]
        self._timer.cancel()
        self._timer = self._loop.call_later(
            min([_STALL_SECONDS if self._unanswered else 1, *waits]), self._turn
        )

    def _turn(self) -> None:
        if self._todo and time.monotonic() - self._progress_at >= _STALL_SECONDS:
            self._wake.put(False)
            self._wake, self._progress_at = self._new_thread(), time.monotonic()
            self._wake.put(True)
        looks = [self._done.popleft() for _ in range(len(self._done))]
        self._unanswered.difference_update(look.gpu_index for look in looks)
        if looks:
            self._deliver(looks)
        self.ask()

    def _new_thread(self) -> queue.SimpleQueue[bool]:
        wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(target=self._work, args=(wake,), daemon=True).start()
        return wake

    def _work(self, wake: queue.SimpleQueue[bool]) -> None:
        while wake.get():
            with suppress(IndexError):
                while True:
                    index = self._todo.popleft()
                    self._progress_at = time.monotonic()
                    self._done.append(self._look(index))
            with suppress(RuntimeError):  # the event loop has closed
                self._loop.call_soon_threadsafe(self._turn)

    def _look(self, index: int) -> Poll:
        read_at, vitals, lost = time.monotonic(), None, False
        # An owner may be waiting on an urgent look, so vitals that are merely due wait for the next.
        due = self._vitals_due[index]
        with_vitals = due == -math.inf or (due <= read_at and index not in self._urgent)
        self._urgent.discard(index)
        try:
            sample = self._sample(index)
            if with_vitals and not isinstance(sample, str):
                self._vitals_due[index] = read_at + self._vitals_seconds
                vitals = self._driver.vitals(index)
        except Unreadable as error:
            sample, lost = str(error), isinstance(error, Lost)
        except Exception as error:
            log.debug("a reading failed", exc_info=True)
            sample = f"the reading failed: {error!r}"
        if isinstance(sample, str):  # it is not lent again before its health is known
            self.want_vitals(index)
        return Poll(index, self._identities.get(index), read_at, sample, vitals, lost)

    def _sample(self, index: int) -> Sample | str:
        if index in self.detached:
            if index in self._attached:
                self._attached, self._identities = set(), {}
                self._driver.let_go()
            return DETACHED
        if index not in self._identities:
            self._attached.add(index)
            self._identities[index] = self._driver.identify(index)
        sample = self._driver.sample(index, self.per_process)
        if sample.processes:
            return replace(sample, processes=tuple(map(_with_lineage, sample.processes)))
        return sample
