"""Decides when a GPU's processes must be listed again, and when the last list will do.

A listing takes the driver's global lock, which owners' allocations and guests' exits need too. Reading the
memory in use is cheap, and a process cannot start to use a GPU without changing that.
"""

import math
from collections.abc import Callable

from sublet_sensor.drivers.interface import Process

_AT_LEAST_EVERY_SECONDS = 1.0


class LastListing:
    """One GPU's last list of processes."""

    def __init__(self) -> None:
        # Somebody is waiting for a dead guest to leave the list.
        self.awaiting_exit = False
        self._processes: tuple[Process, ...] = ()
        self._memory_used_bytes: int | None = None
        self._reuse_until = -math.inf

    def forget(self) -> None:
        self._reuse_until = -math.inf

    def processes(
        self, memory_used_bytes: int | None, now: float, list_now: Callable[[], tuple[Process, ...] | None]
    ) -> tuple[Process, ...] | None:
        """The GPU's processes, given the memory that was in use just now."""
        same = memory_used_bytes is not None and memory_used_bytes == self._memory_used_bytes
        if same and now < self._reuse_until and (self._exit_would_show() or not self.awaiting_exit):
            return self._processes
        self.forget()
        if (listed := list_now()) is not None:
            self._processes, self._memory_used_bytes = listed, memory_used_bytes
            # A new process's memory can show before its entry does, so the look after a change lists too.
            if same:
                self._reuse_until = now + _AT_LEAST_EVERY_SECONDS
        return listed

    def _exit_would_show(self) -> bool:
        """Whether each listed process still has memory to give back, so that its going will change the total."""
        sizes = [process.memory_bytes or 0 for process in self._processes]
        return all(sizes) and sum(sizes) <= (self._memory_used_bytes or 0)
