"""Functions that tests run as tasks. Workers import this, so it stays light."""

import os
import time
from pathlib import Path

from tests.support import guests


def place():
    return os.environ["SUBLET_JOB_ID"], int(os.environ["SUBLET_ATTEMPT"])


def note(path, text):
    """Whole or not at all, since a test is waiting for it."""
    Path(f"{path}.new").write_text(str(text))
    os.rename(f"{path}.new", path)


def held(folder, name="started"):
    """Notes its PID on each try, and goes on once there is a file named `go`."""
    note(folder / name, os.getpid())
    while not (folder / "go").exists():
        time.sleep(0.01)
    return place()


def escaping(path):
    note(path, f"{os.getpid()} {guests.escape()}")
    guests.stay()


def taken(path):
    """For tests: the PIDs in a note, which is removed so that the next try can be told from this one."""
    from tests.support.cluster import until

    until(path.exists, path.name)
    pids = [int(pid) for pid in path.read_text().split()]
    path.unlink()
    return pids
