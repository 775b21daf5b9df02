"""The kernel's count of a guest's deaths for lack of memory. A shell or a sandbox shows those only as an exit code."""

from typing import NamedTuple

from sublet.host import processes
from sublet_executor.guests.guest_cgroups import GuestCgroups


class OomCounts(NamedTuple):
    kills: int = 0
    # How often the guest has met its own cap. A kill without that was for the host's lack of memory.
    at_cap: int = 0


def read(guest: GuestCgroups) -> OomCounts:
    if (folder := guest.folders.get("memory")) is None:
        return OomCounts()
    if guest.is_v1("memory"):
        at_cap = int(processes.read(f"{folder}/memory.failcnt") or 0)
        return OomCounts(processes.counters(f"{folder}/memory.oom_control").get("oom_kill", 0), at_cap)
    events = processes.counters(f"{folder}/memory.events")
    return OomCounts(events.get("oom_kill", 0), events.get("oom", 0))
