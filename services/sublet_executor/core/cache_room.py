"""How much room users' caches may take, and which parts of them go when they take more."""

from collections.abc import Iterable

from msgspec import Struct

from sublet_executor.core import floors


class Part(Struct, frozen=True):
    """What is kept or deleted whole: a model, a tool's downloads, a set-up or an image."""

    cache: str
    path: str
    size_bytes: int
    used_at: float


def cap(set_cap_bytes: int | None, disk_bytes: int) -> int:
    """One user's cap. The default is a tenth of the disk."""
    return disk_bytes // 10 if set_cap_bytes is None else set_cap_bytes


def floor(set_floor_bytes: int | None, disk_bytes: int, free_bytes: int, held_bytes: int) -> int:
    if set_floor_bytes is None:
        return floors.disk_floor(disk_bytes, free_bytes + held_bytes)
    return set_floor_bytes


def room(floor_bytes: int, free_bytes: int, held_bytes: int) -> int:
    """What all caches may hold together: half of what is free above the floor without them. Leases need the rest."""
    return max(free_bytes + held_bytes - floor_bytes, 0) // 2


def to_delete(parts: Iterable[Part], excess_bytes: int, cap_bytes: int) -> list[Part]:
    """The parts that have gone unused the longest. One that could never fit goes first, so that it costs no other."""
    chosen = []
    for part in sorted(parts, key=lambda it: (it.size_bytes <= cap_bytes, it.used_at)):
        if excess_bytes <= 0:
            break
        chosen.append(part)
        excess_bytes -= part.size_bytes
    return chosen
