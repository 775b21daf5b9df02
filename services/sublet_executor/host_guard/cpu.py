"""Measures the CPUs' use for `core.cpu_sharing`, and pauses the guests that it names."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

from sublet.host import processes
from sublet_executor.core import cpu_sharing
from sublet_executor.core.cpu_sharing import GuestLoad, Sharing, Window, Yielding
from sublet_executor.host_guard.watched import Guard

_WINDOW_SECONDS = 0.2
# A window is at least this many times as long as measuring it takes.
_THRIFT = 20


class _Totals(NamedTuple):
    at: float
    idle_seconds: dict[int, float]
    guests: dict[str, tuple[float, frozenset[int]]]


def _read(guard: Guard) -> _Totals:
    rows = [line.split() for line in processes.read("/proc/stat").splitlines() if line[3:4].isdigit()]
    ticks = os.sysconf("SC_CLK_TCK")
    idle = {int(row[0][3:]): (int(row[4]) + int(row[5])) / ticks for row in rows}
    return _Totals(time.monotonic(), idle, {it.lease_id: it.cpu_use() for it in guard.guests if it.running})


def _between(first: _Totals, last: _Totals) -> Window:
    seconds = last.at - first.at
    idle = {cpu: (it - first.idle_seconds.get(cpu, it)) / seconds for cpu, it in last.idle_seconds.items()}
    guests = {
        lease_id: GuestLoad(max(used - first.guests[lease_id][0], 0) / seconds, cpus)
        for lease_id, (used, cpus) in last.guests.items()
        if lease_id in first.guests
    }
    return Window(last.at, seconds, idle, guests)


def keep_sharing(guard: Guard) -> None:
    alarm = guard.new_alarm()
    while alarm.wait():
        alarm.clear()
        state: Sharing | Yielding = Sharing()
        last: _Totals | None = None
        paused: frozenset[str] = frozenset()
        while any(it.running for it in guard.guests):
            began = time.thread_time()
            with suppress(OSError):  # /proc could not be read, so the next window is longer
                latest = _read(guard)
                state, last = cpu_sharing.step(state, _between(last, latest)) if last else state, latest
            if paused != (wanted := state.paused if isinstance(state, Yielding) else frozenset()):
                guard.pause_only(paused := wanted)
            time.sleep(max(_WINDOW_SECONDS, _THRIFT * (time.thread_time() - began)))
        guard.pause_only(frozenset())
