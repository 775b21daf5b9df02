"""When to pause guests so that others keep the CPU, on a node where no cgroup can do that.

A guest may be in somebody's way if the CPUs that it runs on are never idle, and others use them too. It is then
paused. Whatever it used that does not become idle is what it cost them, and the pause lasts until that cost,
spread over the whole cycle, is small. A guest that cost nothing goes on at once, and is left alone for a while.
"""

from collections.abc import Iterable

from msgspec import Struct

# The shares of their CPU time that others may lose to guests that are paused, and to those that use too little for that.
_TOLERATED, _SPARED = 0.025, 0.01
# The kernel counts in hundredths of a second, so less than this many cores in one window is noise.
_NOISE_CORES = 0.1
_SPARE_CORES, _SPARE_FOR_EACH_CPU = 0.2, 0.02
_REST_SECONDS = 3.0


class GuestLoad(Struct, frozen=True):
    cores: float
    # The CPUs that it may run on.
    cpus: frozenset[int]


class Window(Struct, frozen=True):
    """How the CPUs were used for a fraction of a second."""

    ended_at: float
    seconds: float
    # The share of the time that each CPU was idle.
    idle: dict[int, float]
    guests: dict[str, GuestLoad]

    def cpus_of(self, lease_ids: Iterable[str]) -> frozenset[int]:
        return frozenset(cpu for it in lease_ids for cpu in self.guests[it].cpus if cpu in self.idle)

    def idle_on(self, cpus: frozenset[int]) -> float:
        return sum(self.idle.get(cpu, 1) for cpu in cpus)

    def is_full(self, cpus: frozenset[int]) -> bool:
        return self.idle_on(cpus) < _SPARE_CORES + _SPARE_FOR_EACH_CPU * len(cpus)

    def cores_of(self, lease_ids: Iterable[str]) -> float:
        return sum(self.guests[it].cores for it in lease_ids if it in self.guests)

    def others_on(self, cpus: frozenset[int]) -> float:
        """The cores that all but guests used there."""
        by_guests = sum(it.cores for it in self.guests.values() if not it.cpus.isdisjoint(cpus))
        return max(len(cpus) - self.idle_on(cpus) - by_guests, 0)

    def crowding(self) -> frozenset[str]:
        """The guests that may be in somebody's way. The smallest are spared, while together they take next to nothing."""
        found, cores = set(), 0.0
        for lease_id, it in sorted(self.guests.items(), key=lambda item: item[1].cores):
            if self.is_full(it.cpus) and (others := self.others_on(it.cpus)) >= _NOISE_CORES:
                cores += it.cores
                if cores > _SPARED * others:
                    found.add(lease_id)
        return frozenset(found)


class Sharing(Struct, frozen=True):
    """Every guest runs. Until `rests_until`, none is paused unless others or guests use more than these cores."""

    rests_until: float = 0
    others_cores: float = 0
    guests_cores: float = 0


class Yielding(Struct, frozen=True):
    paused: frozenset[str]
    # The last window in which they ran, and their CPUs.
    before: Window
    cpus: frozenset[int]
    # The CPU time that they have had since, as a pause takes a moment to begin.
    late_seconds: float = 0


def step(state: Sharing | Yielding, window: Window) -> Sharing | Yielding:
    crowding = window.crowding()
    cpus = window.cpus_of(crowding)
    if isinstance(state, Sharing):
        others = window.others_on(frozenset(window.idle))
        growth = max(others - state.others_cores, window.cores_of(window.guests) - state.guests_cores)
        resting = window.ended_at < state.rests_until and growth < 3 * _NOISE_CORES
        return Yielding(crowding, window, cpus) if crowding and not resting else state
    paused, before, cpus = state.paused | crowding, state.before, state.cpus | cpus
    wanted, paused_seconds = window.others_on(cpus), window.ended_at - before.ended_at
    # What the guests used and is not idle now has gone to others.
    lost = before.cores_of(paused) - (window.idle_on(cpus) - before.idle_on(cpus))
    late_seconds = state.late_seconds + window.cores_of(paused) * window.seconds
    if lost <= (0 if window.is_full(cpus) else max(_TOLERATED * wanted, _NOISE_CORES)):
        if paused_seconds > 1.5 * window.seconds:  # whoever needed the CPU has stopped, perhaps not for long
            return Sharing()
        others = window.others_on(frozenset(window.idle))
        return Sharing(window.ended_at + _REST_SECONDS, others, before.cores_of(before.guests))
    if lost * before.seconds + late_seconds <= _TOLERATED * wanted * (before.seconds + paused_seconds):
        return Sharing()
    return Yielding(paused, before, cpus, late_seconds)
