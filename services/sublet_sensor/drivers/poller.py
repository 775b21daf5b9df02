"""Polls GPUs from a thread, since any call into the driver may hang.

One thread polls the GPUs in turn. If it stalls on one GPU, a new thread takes over the rest, so one hung
GPU does not stop the readings of the others. A GPU is not polled again until it has answered, so there is
at most one thread for each. When the whole driver stalls, every GPU ends up with one.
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
from sublet_sensor.drivers.last_listing import LastListing

log = logging.getLogger(__name__)

DETACHED = "Sublet has let go of the driver, so the GPU can be reset"
_STALL_SECONDS = 0.05


class Poll(NamedTuple):
    gpu_index: int
    identity: Identity | None
    read_at: float
    # The sample, or the reason why there is none.
    sample: Sample | str
    # Only some polls read these.
    vitals: Vitals | None = None
    lost: bool = False


def _with_proc_details(process: Process) -> Process:
    pid = process.pid
    ancestors = processes.ancestors(pid)
    # `exists` is read last, so that a process that exits meanwhile is not taken for a living one with no parent.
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
        self._polled_at = [-math.inf] * count
        self._unanswered: set[int] = set()
        self._timer: asyncio.Handle = self._loop.call_soon(self._collect)
        # Shared with the threads.
        self.per_process = False
        self.detached: frozenset[int] = frozenset()
        self._attached = set(range(count))
        self._vitals_seconds = vitals_seconds
        self._vitals_due = [-math.inf] * count
        self._urgent: set[int] = set()
        self._identities: dict[int, Identity] = {}
        self._listings = [LastListing() for _ in range(count)]
        self._todo: deque[int] = deque()
        self._done: deque[Poll] = deque()
        self._progress_at = 0.0
        self._wake = self._new_thread()

    def set_interval(self, index: int, interval_seconds: float, *, awaiting_exit: bool) -> None:
        self._intervals[index] = interval_seconds
        self._listings[index].awaiting_exit = awaiting_exit

    def want_vitals(self, index: int) -> None:
        self._vitals_due[index] = -math.inf

    def poll_due(self, at_once: Iterable[int] = ()) -> None:
        """Start to poll the GPUs that are due. Each GPU in `at_once` gets a poll that begins after this call."""
        for index in at_once:
            self._urgent.add(index)
            self._polled_at[index] = -math.inf
        now = time.monotonic()
        answered = [index for index in range(len(self._intervals)) if index not in self._unanswered]
        # A GPU that is nearly due is polled too, so that an idle node wakes once for all of them.
        due = [it for it in answered if now - self._polled_at[it] >= self._intervals[it] * 0.75]
        if due:
            if not self._todo:
                self._progress_at = now
            for index in due:
                self._polled_at[index] = now
            self._unanswered.update(due)
            self._todo.extend(due)
            self._wake.put(True)
        waits = [self._polled_at[it] + self._intervals[it] - now for it in answered]
        self._timer.cancel()
        delay = min([_STALL_SECONDS if self._unanswered else 1, *waits])
        self._timer = self._loop.call_later(delay, self._collect)

    def _collect(self) -> None:
        """Replace the thread if it has stalled, deliver the finished polls, and start the next."""
        if self._todo and time.monotonic() - self._progress_at >= _STALL_SECONDS:
            self._wake.put(False)
            self._wake, self._progress_at = self._new_thread(), time.monotonic()
            self._wake.put(True)
        polls = [self._done.popleft() for _ in range(len(self._done))]
        self._unanswered.difference_update(poll.gpu_index for poll in polls)
        if polls:
            self._deliver(polls)
        self.poll_due()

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
                    self._done.append(self._poll(index))
            with suppress(RuntimeError):  # the event loop has closed
                self._loop.call_soon_threadsafe(self._collect)

    def _poll(self, index: int) -> Poll:
        read_at, vitals, lost = time.monotonic(), None, False
        # An owner may be waiting for an urgent poll, so vitals that are only due by the clock wait for the next.
        due = self._vitals_due[index]
        with_vitals = due == -math.inf or (due <= read_at and index not in self._urgent)
        if index in self._urgent:
            self._urgent.discard(index)
            self._listings[index].forget()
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
        if isinstance(sample, str):  # the GPU must not be lent again before its health is known
            self.want_vitals(index)
            self._listings[index].forget()
        return Poll(index, self._identities.get(index), read_at, sample, vitals, lost)

    def _sample(self, index: int) -> Sample | str:
        if index in self.detached:
            if index in self._attached:
                self._attached, self._identities = set(), {}
                self._driver.detach()
            return DETACHED
        if index not in self._identities:
            self._attached.add(index)
            self._identities[index] = self._driver.identify(index)
        sample = self._driver.sample(index, self.per_process, self._listings[index])
        if sample.processes:
            return replace(sample, processes=tuple(map(_with_proc_details, sample.processes)))
        return sample
