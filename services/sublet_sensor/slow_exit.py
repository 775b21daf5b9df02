"""Whether memory that no listed process accounts for is what a guest's own processes left when they exited.

The driver can take tens of seconds to free a dead process's memory, and the guest may go on meanwhile, as in
`python a.py; python b.py`.
"""

import math
from collections.abc import Sequence

from sublet_sensor.drivers.interface import Process

# A process's listed size leaves out what the driver keeps for it, such as page tables.
_WITH_OVERHEAD = 1.05


class SlowExit:
    """For one lease on one GPU."""

    def __init__(self, limit_seconds: float, slack_bytes: int) -> None:
        self._limit_seconds = limit_seconds
        self._slack_bytes = slack_bytes
        # By PID: each process's size when it was last listed, and when that was.
        self._last_listed: dict[int, tuple[int, float]] = {}
        # The least unlisted memory since the last of the guest's processes left the list.
        self._least_bytes = math.inf

    def observe(self, guests: Sequence[Process], unlisted_bytes: int, now: float) -> None:
        all_freed = unlisted_bytes <= self._slack_bytes
        self._last_listed = {
            pid: (size, at)
            for pid, (size, at) in self._last_listed.items()
            if not all_freed and now - at <= self._limit_seconds
        }
        for process in guests:  # its listed size may fall before its memory is free
            earlier_bytes, _ = self._last_listed.get(process.pid, (0, now))
            self._last_listed[process.pid] = max(process.memory_bytes or 0, earlier_bytes), now
        self._least_bytes = math.inf if guests else min(self._least_bytes, unlisted_bytes)

    def explains(self, unlisted_bytes: int) -> bool:
        """It does if it is no more than those processes had, and has not grown."""
        left_bytes = _WITH_OVERHEAD * sum(size for size, _ in self._last_listed.values())
        return unlisted_bytes <= min(left_bytes, self._least_bytes) + self._slack_bytes
