"""This process's umask."""

import re

from sublet.host import processes


def current() -> int:
    """Read it from /proc, since `os.umask` must change it to read it, and another thread may be making a file."""
    found = re.search(rb"^Umask:\s*([0-7]+)", processes.read("/proc/self/status"), re.M)
    return int(found[1], 8) if found else 0o022
