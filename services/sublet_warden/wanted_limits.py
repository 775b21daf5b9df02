"""Decides which limits apply to a user, and what values to set. None means no limit.

No deadline compares two hosts' clocks. A limit's length comes from two readings of its writer's clock, and
its age from two readings of the broker's. The time that is left is counted on this host's clock.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.usage import HostLimits, Limit

# CPU limits are in microseconds of CPU time a second, and memory limits in bytes.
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


class TimedLimit(Struct, frozen=True):
    limit: Limit
    # On this boot's clock.
    ends_at: float | None


def with_deadlines(asked: HostLimits, age_seconds: float, clock: float) -> tuple[TimedLimit, ...]:
    return tuple(
        TimedLimit(it, None if it.until is None else clock + it.until - asked.written_at - age_seconds)
        for it in asked.limits
    )


def after_reboot(limits: Iterable[TimedLimit], saved: Now, now: Now) -> tuple[TimedLimit, ...]:
    """Move deadlines to the new boot's clock, by way of the wall clock. If that went back, no time has passed."""
    shift = now.clock - saved.clock - max(now.wall - saved.wall, 0)
    return tuple(it if it.ends_at is None else replace(it, ends_at=it.ends_at + shift) for it in limits)


def unexpired(limits: Iterable[TimedLimit], clock: float) -> tuple[TimedLimit, ...]:
    return tuple(it for it in limits if it.ends_at is None or clock < it.ends_at)


def covers(limit: Limit, account: Account) -> bool:
    names = {account.name, str(account.uid)}
    meant = names.isdisjoint(limit.but_users) if limit.user is None else limit.user in names
    return meant and set(account.groups).isdisjoint(limit.but_groups)


def lowest(limits: Sequence[Limit]) -> dict[Resource, int]:
    """The lowest limit on each resource, rounded to a value that can be set exactly."""
    found: dict[Resource, int] = {}
    if cores := [it.cpu_cores for it in limits if it.cpu_cores is not None]:
        found["cpu"] = max(round(max(min(*cores, _MOST_CORES), 0) * CORE / _CPU_STEP), 1) * _CPU_STEP
    if sizes := [it.memory_bytes for it in limits if it.memory_bytes is not None]:
        found["memory"] = max(min(*sizes, _MOST_BYTES) // _MEMORY_STEP, 1) * _MEMORY_STEP
    return found


def wanted(limits: Sequence[Limit], exemption: str | None) -> tuple[dict[Resource, int], str | None]:
    """The values to set, and why they differ from those asked for. `exemption` says why the user is an owner."""
    asked = lowest(limits)
    allowed = lowest([it for it in limits if it.named]) if exemption else asked
    if allowed == asked:
        return asked, None
    return allowed, f"{exemption}, so only a policy that names this host and this user limits them"


def tighter(one: int | None, other: int | None) -> int | None:
    return min((it for it in (one, other) if it is not None), default=None)


class Peaks:
    """Each user's highest recent use. A program that frees its memory and takes it again has not shrunk."""

    def __init__(self, window_seconds: float) -> None:
        self._window_seconds = window_seconds
        self._samples: dict[int, list[tuple[float, int]]] = {}

    def note(self, uid: int, size: int, clock: float) -> int:
        """Record a user's use, and return their peak within the window."""
        higher = [it for it in self._samples.get(uid, ()) if it[0] > clock and it[1] > size]
        self._samples[uid] = [*higher, (clock + self._window_seconds, size)]
        return self._samples[uid][0][1]


def harmless_memory(goal: int, present: int | None, unreclaimable_bytes: int) -> int:
    """The limit nearest to `goal` that kills nothing. It never rises above `present`, however use grows."""
    room = max(unreclaimable_bytes // 10, _LEAST_HEADROOM_BYTES)
    floor = math.ceil((unreclaimable_bytes + room) / _HEADROOM_STEP) * _HEADROOM_STEP
    return max(goal, floor if present is None else min(present, floor))
