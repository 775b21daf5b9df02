"""Whether an owner who is resident on a GPU is still paused."""

from collections.abc import Sequence

from sublet.contracts.sensor_link import Offered
from sublet.units import format_size
from sublet_sensor.drivers.interface import Process

_GROWTH_BYTES = 16 * 2**20
# Utilization covers the driver's last sample period, so just after an offer it still shows the work before.
_SETTLE_SECONDS = 2.0


class PausedOwner:
    def __init__(self, threshold_pct: float) -> None:
        self._threshold_pct = threshold_pct
        # The least memory that each process has had since it last showed a sign of work.
        self._memory: dict[int, int] = {}
        self._offer: Offered | None = None

    def forget(self) -> None:
        self._memory = {}

    def sign_of_work(
        self, owners: Sequence[Process], utilization_pct: int | None, offer: Offered | None, now: float
    ) -> str | None:
        """What shows that the owner is working, if anything. Pass no `utilization_pct` if a guest shares in it."""
        if any(process.memory_bytes is None or not process.exists for process in owners):
            return "the driver does not report its memory"
        memory = {process.pid: process.memory_bytes or 0 for process in owners}
        before = memory if offer and offer != self._offer else self._memory
        self._offer, self._memory = offer, memory
        if memory.keys() - before.keys():
            return "it has just arrived"
        if (growth := max(size - before[pid] for pid, size in memory.items())) > _GROWTH_BYTES:
            return f"its memory grew by {format_size(growth)}"
        self._memory = {pid: min(size, before[pid]) for pid, size in memory.items()}
        if not offer and any(process.utilization_pct is None for process in owners):
            return "the driver does not report its utilization"
        busiest = max(utilization_pct or 0, *(process.utilization_pct or 0 for process in owners))
        if busiest > self._threshold_pct and not (offer and now - offer.since <= _SETTLE_SECONDS):
            return "its utilization is over the threshold"
        return None
