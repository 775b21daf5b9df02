"""One thread per GPU, so that a call that hangs blinds that GPU alone. A hung thread is never replaced."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from sublet import procs
from sublet_sensor.samples import Driver, Identity, Process, Sample, Unreadable

log = logging.getLogger(__name__)


class Look(NamedTuple):
    gpu_index: int
    identity: Identity | None
    read_at: float
    # Or the reason why there is none.
    sample: Sample | str


def _with_lineage(process: Process) -> Process:
    pid = process.pid
    ancestors = procs.ancestors(pid)
    # `exists` is asked last, so a process that exits meanwhile is not taken for one with no known parent.
    return replace(
        process,
        ancestors=tuple(ancestors),
        start_ticks=procs.start_ticks(pid),
        program=procs.program(pid),
        exists=procs.exists(pid),
    )


class Poller:
    def __init__(self, driver: Driver, index: int, deliver: Callable[[Look], None]) -> None:
        self.interval_seconds = 0.5
        self._driver = driver
        self._index = index
        self._deliver = deliver
        self._identity: Identity | None = None
        self._pokes: queue.SimpleQueue[None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name=f"gpu-{index}", daemon=True).start()

    def poke(self) -> None:
        """Look again now, even if a look is under way."""
        if self._pokes.empty():
            self._pokes.put(None)

    def _run(self) -> None:
        while True:
            read_at = time.monotonic()
            sample = self._look()
            try:
                self._deliver(Look(self._index, self._identity, read_at, sample))
            except RuntimeError:  # the event loop has closed
                return
            with suppress(queue.Empty):
                self._pokes.get(timeout=self.interval_seconds)

    def _look(self) -> Sample | str:
        try:
            self._identity = self._identity or self._driver.identify(self._index)
            sample = self._driver.sample(self._index)
        except Unreadable as error:
            return str(error)
        except Exception as error:
            log.debug("a reading failed", exc_info=True)
            return f"the reading failed: {error!r}"
        if sample.processes:
            return replace(sample, processes=tuple(map(_with_lineage, sample.processes)))
        return sample
