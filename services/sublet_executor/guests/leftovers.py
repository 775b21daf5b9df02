"""Finds and kills guests that survived because their executor and their keeper were killed together."""

import logging
import os
import signal
import time
from pathlib import Path

from sublet.contracts.base import Versioned
from sublet.host import cgroups, processes
from sublet.host.state_file import SetAside, StateFile
from sublet.owner import markers
from sublet_executor.guests import lease_cgroups

log = logging.getLogger(__name__)

MARKER = "SUBLET_GUEST_OF"
_KILL_SECONDS = 2.0


class CgroupNote(Versioned, frozen=True):
    """Where this executor makes its guests' cgroups. The next may be born in another, and must still find them."""

    parent: str | None


def note_file(node_dir: str) -> StateFile[CgroupNote]:
    rule = SetAside("guests that an earlier executor left are looked for by their environment")
    return StateFile(Path(node_dir, "cgroup.json"), CgroupNote, rule)


def mark(node_dir: str) -> str:
    """Return the value that marks this node's guests. The key sets apart a container's node with the same path."""
    return f"{node_dir}:{markers.key(node_dir)}"


def _kill_marked(node_dir: str) -> int:
    """Kill and count the processes with this node's mark. Without a cgroup, nothing else identifies a guest."""
    entry = os.fsencode(f"{MARKER}={mark(node_dir)}")
    spared = {os.getpid(), *processes.ancestors(os.getpid())}
    found = 0
    for pid in processes.all_pids():
        with processes.Handle(pid) as handle:
            if pid not in spared and entry in processes.read(f"/proc/{pid}/environ").split(b"\0"):
                handle.signal(signal.SIGSTOP)
                processes.signal_descendants(pid, signal.SIGKILL)
                handle.signal(signal.SIGKILL)
                found += 1
    return found


def clear(node_dir: str, note: CgroupNote | None) -> None:
    """Kill an earlier executor's guests, before anything is lent. One that will not die counts as an owner."""
    parents = (cgroups.own_cgroup(), note.parent if note else None)
    old = {it for parent in parents if parent for it in lease_cgroups.of_node(Path(parent), node_dir)}
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        occupied = list(filter(lease_cgroups.populated, old))
        for cgroup in occupied:
            lease_cgroups.kill(cgroup)
        if not (_kill_marked(node_dir) or occupied):
            break
        log.warning("killing guests left by an earlier executor")
        time.sleep(0.05)
    for cgroup in old:
        lease_cgroups.remove(cgroup)
