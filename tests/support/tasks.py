"""Functions that tests run as tasks. Workers import this, so it stays light."""

import os
import time
from pathlib import Path

from tests.support import guests


def place():
    """The job and the attempt in which this runs."""
    return os.environ["SUBLET_JOB_ID"], int(os.environ["SUBLET_ATTEMPT"])


def note(path, text):
    """Write a file atomically, since a test is waiting for it."""
    Path(f"{path}.new").write_text(str(text))
    os.rename(f"{path}.new", path)


def held(folder, name="started"):
    """Write this process's PID to a file, and return once there is a file named `go`."""
    note(folder / name, os.getpid())
    while not (folder / "go").exists():
        time.sleep(0.01)
    return place()


def escaping(path):
    note(path, f"{os.getpid()} {guests.escape()}")
    guests.stay()


def taken(path):
    """In the test: wait for a file of PIDs and return them. It is removed, so that the next try writes a new one."""
    from tests.support.cluster import until

    until(path.exists, path.name)
    pids = [int(pid) for pid in path.read_text().split()]
    path.unlink()
    return pids
