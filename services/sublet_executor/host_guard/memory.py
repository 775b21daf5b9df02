"""Watches free memory: the host's, and that under any cap on a cgroup that holds the whole node."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sublet.host import cgroups, processes
from sublet.units import format_size
from sublet_executor.core import floors
from sublet_executor.core.lease import Cause
from sublet_executor.host_guard.watched import Guard

# For v2 and v1: a cgroup's cap, its use, and the prefix of the figures that include its children.
_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


class _Room(NamedTuple):
    free_bytes: int
    floor_bytes: int
    place: str


def _own_cgroups() -> list[Path]:
    own = cgroups.own_cgroup("memory") or cgroups.own_cgroup()
    return [it for it in (own, *own.parents) if (it / "memory.stat").exists()] if own else []


def _tightest(set_floor_bytes: int | None, own_cgroups: list[Path]) -> _Room | None:
    if not (host := processes.counters("/proc/meminfo")):
        return None
    total = host["MemTotal"] * 1024
    rooms = [_Room(host["MemAvailable"] * 1024, set_floor_bytes or floors.memory_floor(total), "the host")]
    for folder in own_cgroups:
        for cap_file, use_file, prefix in _FILES:
            if (cap := processes.read(f"{folder}/{cap_file}").strip()).isdigit() and int(cap) < total:
                figures = processes.counters(f"{folder}/memory.stat")
                cache = sum(figures.get(f"{prefix}{it}_file", 0) for it in ("active", "inactive"))
                free = max(int(cap) - int(processes.read(f"{folder}/{use_file}") or 0) + cache, 0)
                rooms.append(_Room(free, floors.memory_floor(int(cap)), "the node's cgroup"))
    return min(rooms, key=lambda it: it.free_bytes - it.floor_bytes)


def _shortage(room: _Room) -> str:
    return (
        f"{room.place} has {format_size(room.free_bytes)} of memory free, "
        f"under its floor of {format_size(room.floor_bytes)} (guests.min_free_memory)"
    )


def keep_floor(guard: Guard, set_floor_bytes: int | None) -> None:
    alarm, settled_at = guard.new_alarm(), 0.0
    own_cgroups: list[Path] | None = None
    while True:
        seconds = floors.idle_wait_seconds(is_tight=True)
        with suppress(OSError):  # /proc could not be read, and the next turn tries again
            own_cgroups = _own_cgroups() if own_cgroups is None else own_cgroups
            if room := _tightest(set_floor_bytes, own_cgroups):
                is_short, running = (
                    room.free_bytes < room.floor_bytes,
                    [it for it in guard.guests if it.running],
                )
                guard.set_shortage("memory", _shortage(room) if is_short else None)
                if is_short and time.monotonic() >= settled_at:
                    sizes = {it.lease_id: it.memory_bytes() for it in running}
                    for lease_id in floors.largest(sizes):
                        detail = f"it was the largest guest, with {format_size(sizes[lease_id])}, and {_shortage(room)}"
                        guard.stop(lease_id, Cause("preempted", "host_short", detail))
                        settled_at = time.monotonic() + floors.SETTLE_SECONDS
                seconds = floors.idle_wait_seconds(room.free_bytes < 4 * room.floor_bytes)
                if running:
                    seconds = floors.seconds_to_wait(floors.margin(room.free_bytes, room.floor_bytes))
        if alarm.wait(seconds):
            alarm.clear()
