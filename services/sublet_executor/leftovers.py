"""Guests that survived because their executor and their keeper were killed together."""

import logging
import os
import signal
import time
from pathlib import Path

from sublet import procs
from sublet_executor import cgroups

log = logging.getLogger(__name__)

MARKER = "SUBLET_GUEST_OF"
_CGROUP_NOTE = "cgroup"
_PATIENCE_SECONDS = 2.0


def mark(node_dir: str) -> str:
    """The inode tells this node from one in a container that has the same path."""
    found = os.stat(node_dir)
    return f"{node_dir}:{found.st_dev}:{found.st_ino}"


def _kill_marked(node_dir: str) -> int:
    """Without a cgroup, the mark in a guest's environment is all that is left to know it by."""
    entry = os.fsencode(f"{MARKER}={mark(node_dir)}")
    own_line = {os.getpid(), *procs.ancestors(os.getpid())}
    found = 0
    for pid in procs.all_pids():
        with procs.Handle(pid) as handle:
            if pid not in own_line and entry in procs.read(f"/proc/{pid}/environ").split(b"\0"):
                handle.signal(signal.SIGSTOP)
                procs.signal_descendants(pid, signal.SIGKILL)
                handle.signal(signal.SIGKILL)
                found += 1
    return found


def clear(node_dir: str) -> None:
    """Kill them, before anything is lent. One that will not die keeps its GPU busy, as an owner would."""
    note = Path(node_dir, _CGROUP_NOTE)
    old = Path(note.read_text()) if note.exists() else None
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        in_cgroup = old is not None and cgroups.populated(old)
        if old and in_cgroup:
            cgroups.kill(old)
        if not (_kill_marked(node_dir) or in_cgroup):
            break
        log.warning("killing guests left by an earlier executor")
        time.sleep(0.05)
    if old:
        cgroups.remove(old)
    note.unlink(missing_ok=True)


def note_cgroup(node_dir: str, cgroup: Path) -> None:
    """The next executor may be born in another cgroup, and must still find this one."""
    Path(node_dir, _CGROUP_NOTE).write_text(str(cgroup))
