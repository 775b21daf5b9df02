"""Which limits hold on a user, and what to set. None is no limit.

No deadline compares two hosts' clocks. A limit's length comes from two readings of its writer's clock, its
age from two of the broker's, and what is left is counted on this host's own.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.usage import HostLimits, Limit

# Microseconds of CPU time a second, and bytes.
Resource = Literal["cpu", "memory"]
RESOURCES: tuple[Resource, ...] = ("cpu", "memory")
CORE = 1_000_000

# What the kernel and systemd both keep exactly: a hundredth of a core, and whole pages of any size.
_CPU_STEP = CORE // 100
_MEMORY_STEP = 2**16
_MOST_CORES = 100_000
_MOST_BYTES = 2**60
_LEAST_HEADROOM_BYTES = 32 * 2**20
_HEADROOM_STEP = 8 * 2**20


class Account(NamedTuple):
    uid: int
    name: str
    groups: tuple[str, ...] = ()


class Order(Struct, frozen=True):
    limit: Limit
    # On this boot's clock.
    ends_at: float | None


def take(asked: HostLimits, age_seconds: float, clock: float) -> tuple[Order, ...]:
    return tuple(
        Order(it, None if it.until is None else clock + it.until - asked.written_at - age_seconds)
        for it in asked.limits
    )


def after_reboot(orders: Iterable[Order], saved: Now, now: Now) -> tuple[Order, ...]:
    """Only the wall clock spans a reboot. If it has gone back, no time is taken to have passed."""
    shift = now.clock - saved.clock - max(now.wall - saved.wall, 0)
    return tuple(it if it.ends_at is None else replace(it, ends_at=it.ends_at + shift) for it in orders)


def live(orders: Iterable[Order], clock: float) -> tuple[Order, ...]:
    return tuple(it for it in orders if it.ends_at is None or clock < it.ends_at)


def covers(limit: Limit, account: Account) -> bool:
    names = {account.name, str(account.uid)}
    meant = names.isdisjoint(limit.but_users) if limit.user is None else limit.user in names
    return meant and set(account.groups).isdisjoint(limit.but_groups)


def least(limits: Sequence[Limit]) -> dict[Resource, int]:
    found: dict[Resource, int] = {}
    if cores := [it.cpu_cores for it in limits if it.cpu_cores is not None]:
        found["cpu"] = max(round(max(min(*cores, _MOST_CORES), 0) * CORE / _CPU_STEP), 1) * _CPU_STEP
    if sizes := [it.memory_bytes for it in limits if it.memory_bytes is not None]:
        found["memory"] = max(min(*sizes, _MOST_BYTES) // _MEMORY_STEP, 1) * _MEMORY_STEP
    return found


def wanted(limits: Sequence[Limit], shield: str | None) -> tuple[dict[Resource, int], str | None]:
    """What to set, and why that is not what was asked. `shield` is what marks the user as an owner at work."""
    asked = least(limits)
    allowed = least([it for it in limits if it.named]) if shield else asked
    if allowed == asked:
        return asked, None
    return allowed, f"{shield}, so only a policy that names this host and this user limits them"


def tighter(one: int | None, other: int | None) -> int | None:
    return min((it for it in (one, other) if it is not None), default=None)


class Peaks:
    """Each user's highest recent use. A program that frees its memory and takes it again has not shrunk."""

    def __init__(self, window_seconds: float) -> None:
        self._window_seconds = window_seconds
        self._samples: dict[int, list[tuple[float, int]]] = {}

    def note(self, uid: int, size: int, clock: float) -> int:
        higher = [it for it in self._samples.get(uid, ()) if it[0] > clock and it[1] > size]
        self._samples[uid] = [*higher, (clock + self._window_seconds, size)]
        return self._samples[uid][0][1]


def harmless_memory(goal: int, present: int | None, pinned_bytes: int) -> int:
    """The nearest limit to `goal` that kills nothing. On its way there it never rises, however use grows."""
    room = max(pinned_bytes // 10, _LEAST_HEADROOM_BYTES)
    floor = -(-(pinned_bytes + room) // _HEADROOM_STEP) * _HEADROOM_STEP
    return max(goal, floor if present is None else min(present, floor))
