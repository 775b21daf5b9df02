"""The CPU priority of one keeper's cgroup. It is idle only while a command runs, since starting and dying take CPU too."""

from contextlib import suppress

from sublet.host import processes
from sublet_executor.guests.guest_cgroups import GuestCgroups

# For each version: the file of a cgroup's weight, and its least, usual and greatest value.
_V1_WEIGHTS = ("cpu.shares", 2, 1024, 102_400)
_V2_WEIGHTS = ("cpu.weight", 1, 100, 10_000)


class CpuPriority:
    """Each call may be repeated, and then makes only the writes that failed before."""

    def __init__(self, cgroups: GuestCgroups) -> None:
        self._folder, is_v1 = cgroups.folders["cpu"], cgroups.is_v1("cpu")
        self._weight_file, self._least, self._usual, self._most = _V1_WEIGHTS if is_v1 else _V2_WEIGHTS
        self._no_cap = ("cpu.cfs_quota_us", "-1") if is_v1 else ("cpu.max", "max")
        self._folder.mkdir(exist_ok=True)
        self._has_idle = (self._folder / "cpu.idle").exists()  # since Linux 5.15
        self._weight: int | None = None

    def lower(self) -> None:
        """Give the guest only the CPU time that no other cgroup wants."""
        self._set(self._least)

    def lift(self) -> None:
        self._set(self._usual)

    def hurry(self, capped: bool) -> None:
        """Put a killed guest first, and lift its cap, since an owner waits for it to exit."""
        if capped and self._weight != self._most:
            with suppress(OSError):
                self._write(*self._no_cap)
        self._set(self._most)

    def _set(self, weight: int) -> None:
        if weight == self._weight:
            return
        idle = self._has_idle and weight == self._least
        with suppress(OSError):
            if self._has_idle:
                self._write("cpu.idle", str(int(idle)))
            if not idle:
                self._write(self._weight_file, str(weight))
            self._weight = weight

    def _write(self, name: str, value: str) -> None:
        processes.write(f"{self._folder}/{name}", value)
