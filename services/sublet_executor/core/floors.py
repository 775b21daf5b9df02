"""How much disk and memory must stay free for the owner, and which guests must go when less is."""

from collections.abc import Collection, Mapping

from msgspec import Struct

_MIB, _GIB = 2**20, 2**30
# Evicting a guest that holds less than this would help nobody.
LEAST_BYTES = _MIB
# What an evicted guest held gets this long to come back, before the next largest goes.
SETTLE_SECONDS = 2.0
# Some filesystems show a write in their free space only seconds later.
_WRITES_HALF_LIFE_SECONDS = 5.0
# Looks at what is free come often enough for a guest that takes it at this speed.
_FASTEST_BYTES_A_SECOND = 8 * _GIB
_SHORTEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.005, 0.5


def memory_floor(total_bytes: int) -> int:
    """The default: a twentieth, but from 256 MiB to 16 GiB, and never over an eighth."""
    return min(max(total_bytes // 20, 256 * _MIB), 16 * _GIB, total_bytes // 8)


def disk_floor(size_bytes: int, left_by_owner_bytes: int) -> int:
    """The default: a tenth of the disk, but from 1 GiB to 100 GiB, and never over half of what its owner left free."""
    return min(max(size_bytes // 10, _GIB), 100 * _GIB, left_by_owner_bytes // 2)


def disk_quota(size_bytes: int, gpus: int, gpu_count: int) -> int:
    """The default: half of the disk, divided equally among the node's GPUs."""
    return size_bytes * gpus // (2 * max(gpu_count, 1))


def margin(free_bytes: int, floor_bytes: int) -> int:
    """How much guests can take before the node must look again."""
    return free_bytes - floor_bytes if free_bytes >= floor_bytes else free_bytes // 8


def seconds_to_wait(margin_bytes: int) -> float:
    return min(max(margin_bytes / _FASTEST_BYTES_A_SECOND, _SHORTEST_WAIT_SECONDS), _LONGEST_WAIT_SECONDS)


def idle_wait_seconds(is_tight: bool) -> float:
    """The time between looks while no guest runs. A guest's start brings a look at once."""
    return 2.0 if is_tight else 10.0


def largest(sizes: Mapping[str, int]) -> list[str]:
    """The one lease that holds the most, if any holds enough to matter."""
    return sorted((it for it in sizes if sizes[it] >= LEAST_BYTES), key=sizes.__getitem__)[-1:]


class GuestWrites(Struct, frozen=True):
    # All that it has written so far, to any disk. None if that cannot be read.
    written_bytes: int | None
    # What its own folders and its deleted files on this disk held when last measured, and when that was.
    measured_bytes: int = 0
    measured_at: float = 0


class _Account(Struct):
    held_bytes: int = 0
    written_bytes: int = 0
    # Recent writes that no fall in free space has been put down to.
    unmatched_bytes: float = 0
    measured_at: float = 0


class DiskLedger:
    """How much of one disk each guest has taken, wherever on it the files are.

    The kernel says how much a guest writes, but not where. So a fall in free space is put down to the guests that
    were writing, up to the amount that they wrote, and the rest is the owner's. A rise is put down to guests first.
    """

    def __init__(self, set_floor_bytes: int | None, size_bytes: int, free_bytes: int, now: float) -> None:
        self.size_bytes, self.free_bytes = size_bytes, free_bytes
        self._set_floor_bytes = set_floor_bytes
        self._accounts: dict[str, _Account] = {}
        self._left_behind_bytes = 0
        self._looked_at = now
        self._settled_at = now

    @property
    def taken_bytes(self) -> int:
        """All that guests hold, with what earlier guests left behind."""
        return self._left_behind_bytes + sum(it.held_bytes for it in self._accounts.values())

    @property
    def floor_bytes(self) -> int:
        if self._set_floor_bytes is None:
            return disk_floor(self.size_bytes, min(self.free_bytes + self.taken_bytes, self.size_bytes))
        return self._set_floor_bytes

    @property
    def is_short(self) -> bool:
        return self.free_bytes < self.floor_bytes

    def held_by(self, lease_id: str) -> int:
        return self._accounts[lease_id].held_bytes

    def look(
        self, free_bytes: int, guests: Mapping[str, GuestWrites], running: Collection[str], now: float
    ) -> list[str]:
        """Take a new reading, and return those of `running` that must be evicted."""
        for lease_id in self._accounts.keys() - guests.keys():
            self._left_behind_bytes += self._accounts.pop(lease_id).held_bytes
        fall = self.free_bytes - free_bytes
        writers = self._note_writes(guests, max(fall, 0), now - self._looked_at)
        charged = self._charge(fall) if fall >= 0 else self._credit(-fall)
        for lease_id, guest in guests.items():
            if (account := self._accounts[lease_id]).measured_at < guest.measured_at:
                account.held_bytes = max(account.held_bytes, guest.measured_bytes)
                account.measured_at = guest.measured_at
        self.free_bytes, self._looked_at = free_bytes, now
        if not self.is_short:
            return []
        # One that is still filling the disk cannot wait for its turn.
        victims = {it for it in running if it in writers and charged.get(it, 0) >= LEAST_BYTES}
        if now >= self._settled_at:
            victims.update(largest({it: self.held_by(it) for it in running}))
        if victims:
            self._settled_at = now + SETTLE_SECONDS
        return sorted(victims)

    def _note_writes(self, guests: Mapping[str, GuestWrites], fall: int, seconds: float) -> set[str]:
        """Returns the guests that may have written since the last look."""
        writers = set()
        for lease_id, guest in guests.items():
            account = self._accounts.setdefault(lease_id, _Account())
            account.unmatched_bytes *= 0.5 ** (seconds / _WRITES_HALF_LIFE_SECONDS)
            if guest.written_bytes is None:
                account.unmatched_bytes += fall
            elif guest.written_bytes > account.written_bytes:
                account.unmatched_bytes += guest.written_bytes - account.written_bytes
                account.written_bytes = guest.written_bytes
            else:
                continue
            writers.add(lease_id)
        return writers

    def _charge(self, fall: int) -> dict[str, int]:
        share = min(fall / max(sum(it.unmatched_bytes for it in self._accounts.values()), 1), 1)
        charged = {lease_id: int(it.unmatched_bytes * share) for lease_id, it in self._accounts.items()}
        for lease_id, size in charged.items():
            self._accounts[lease_id].held_bytes += size
            self._accounts[lease_id].unmatched_bytes -= size
        return charged

    def _credit(self, rise: int) -> dict[str, int]:
        kept = max(1 - rise / max(self.taken_bytes, 1), 0)
        self._left_behind_bytes = int(self._left_behind_bytes * kept)
        for account in self._accounts.values():
            account.held_bytes = int(account.held_bytes * kept)
        return {}
