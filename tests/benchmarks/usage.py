"""What processes cost, from /proc."""

import os

from sublet.host import processes


def cpu_seconds(*pids, of_children=False):
    """Children count once they have been reaped."""
    which = slice(13, 15) if of_children else slice(11, 13)
    fields = (processes.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[which] for pid in pids)
    return sum(int(ticks) for own in fields for ticks in own) / os.sysconf("SC_CLK_TCK")


def mebibytes(pid, name=b"Pss:", file="smaps_rollup"):
    return int(processes.read(f"/proc/{pid}/{file}").partition(b"\n" + name)[2].split()[0]) / 1024
