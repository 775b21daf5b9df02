"""Tells a stall of the whole driver from one GPU that hangs, and from a sensor that was frozen.

A process's exit holds the driver's global lock while its memory is freed, which can take tens of seconds.
No GPU can be read meanwhile, but no owner can start on one either, since that needs the same lock.
"""

# Twice the longest time between two polls of a GPU.
_QUIET_SECONDS = 2.0
# `check` is called every second. After a longer pause, the silence may have been the sensor's own.
_MISSED_CHECK_SECONDS = 3.0


class DriverStall:
    def __init__(self, now: float) -> None:
        self._answered_at = self._checked_at = now
        self._watched_throughout = True

    def answered(self, read_at: float) -> None:
        """Take note that a look at some GPU, which began then, has given its processes."""
        if read_at > self._answered_at:
            self._answered_at = read_at
            self._watched_throughout |= read_at > self._checked_at - _QUIET_SECONDS

    def check(self, now: float) -> bool:
        """Whether the whole driver is stalled."""
        if now - self._checked_at > _MISSED_CHECK_SECONDS:
            self._watched_throughout = False
        self._checked_at = now
        return self._watched_throughout and now - self._answered_at > _QUIET_SECONDS
