"""Watches the free space of one filesystem. Each has a thread, so one that hangs hides no other."""

import os
import threading
import time
from contextlib import suppress

from sublet.units import format_size
from sublet_executor.core import floors
from sublet_executor.core.floors import DiskLedger, GuestWrites
from sublet_executor.core.lease import Cause
from sublet_executor.host_guard.watched import Guard, WatchedGuest

_LEDGER_SECONDS = 1.0
_LEAST_CHANGE_BYTES = 2**18
# The kernel counts writes to these as writes to a disk. For any other kind, every write counts.
_COUNTED_KINDS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "nfs", "nfs4", "overlay")


class DiskWatch:
    def __init__(self, point: str, kind: str, set_floor_bytes: int | None, guard: Guard) -> None:
        self.point = point
        # Whether the node's own settings send guests' files there, and whether any guest may be writing there.
        self.is_configured = self.is_used = False
        # These three are known once `has_looked` is set.
        self.device = self.size_bytes = self.floor_bytes = 0
        self.has_looked = threading.Event()
        self._counted = kind in _COUNTED_KINDS
        self._set_floor_bytes = set_floor_bytes
        self._guard = guard
        self._ledger: DiskLedger | None = None
        self._ledger_due = 0.0

    def run(self) -> None:
        """Watch until no guest uses the filesystem, and what guests left there is no longer a shortage."""
        alarm, matters = self._guard.new_alarm(), True
        while matters or self.is_configured or self.is_used:
            seconds, matters = floors.idle_wait_seconds(is_tight=True), False
            with suppress(OSError):  # the next turn tries again
                margin_bytes, matters = self._look()
                is_tight = margin_bytes < 3 * self.floor_bytes or bool(self._guard.guests)
                seconds = floors.idle_wait_seconds(is_tight or not self.is_configured)
                if any(it.gone_at is None for it in self._guard.guests):
                    seconds = floors.seconds_to_wait(margin_bytes)
            self.has_looked.set()
            if alarm.wait(seconds):
                alarm.clear()
        self._guard.set_shortage(self.point, None)

    def _look(self) -> tuple[int, bool]:
        """Returns the margin, and whether what guests took is keeping the floor up."""
        found, now = os.statvfs(self.point), time.monotonic()
        size, free = found.f_blocks * found.f_frsize, found.f_bavail * found.f_frsize
        if not size:  # it has no limit
            return 2**62, False
        if (ledger := self._ledger) is None:
            self.device = os.stat(self.point).st_dev
            ledger = self._ledger = DiskLedger(self._set_floor_bytes, size, free, now)
        step = max(floors.margin(ledger.free_bytes, ledger.floor_bytes) // 8, _LEAST_CHANGE_BYTES)
        if now >= self._ledger_due or abs(free - ledger.free_bytes) >= step:
            ledger.size_bytes, self._ledger_due = size, now + _LEDGER_SECONDS
            self._settle(ledger, free, now)
            self.size_bytes, self.floor_bytes = size, ledger.floor_bytes
        is_low = free < max(ledger.floor_bytes, floors.disk_floor(size, size))
        return floors.margin(free, ledger.floor_bytes), is_low and ledger.taken_bytes >= floors.LEAST_BYTES

    def _settle(self, ledger: DiskLedger, free: int, now: float) -> None:
        guests = self._guard.guests
        writes = {it.lease_id: self._writes(it) for it in guests}
        victims = ledger.look(free, writes, [it.lease_id for it in guests if it.running], now)
        shortage = (
            f"the disk at {self.point} has {format_size(free)} free, "
            f"under its floor of {format_size(ledger.floor_bytes)} (guests.min_free_disk)"
        )
        blocks = ledger.is_short and (self.is_configured or ledger.taken_bytes >= floors.LEAST_BYTES)
        self._guard.set_shortage(self.point, f"{shortage}; make room there" if blocks else None)
        for lease_id in victims:
            detail = f"it had written {format_size(ledger.held_by(lease_id))}, and {shortage}"
            self._guard.stop(lease_id, Cause("preempted", "host_short", detail))

    def _writes(self, guest: WatchedGuest) -> GuestWrites:
        written = guest.written()
        size = None if written is None else written.to_disks if self._counted else max(written)
        return GuestWrites(size, *guest.measured.get(self.point, (0, 0.0)))
