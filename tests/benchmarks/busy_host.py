"""`make bench`: what guests that spin on every core cost an owner. Exits with 1 if a target is missed.

The owner spins on every core too. Each comparison alternates its two sides within one run.
"""

import argparse
import os
import signal
import statistics
import sys
import time
from contextlib import contextmanager

from sublet.host import processes
from sublet_executor.guests import resource_limits
from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import GPUS, SETTLE_SECONDS, Report, running
from tests.support.cluster import NO_HTTP, until

CORES = len(os.sched_getaffinity(0))
# Each guest has a process for every core. They wait until all guests have started, and then sleep or spin.
GUEST = 'for n in $(seq "$1"); do (: < "$0.go"; {}) & done; echo >> "$0"; wait'
SLEEPING, SPINNING = GUEST.format("exec sleep 600"), GUEST.format("while :; do :; done")
# A node with no cgroup takes this long to see that guests are in the owner's way.
NOTICE_SECONDS = 0.6


class Owner:
    """One spinning process for each core, in a session of its own. They run only inside `working`."""

    def __init__(self):
        self._pids = [self._fork() for _ in range(CORES)]

    def _fork(self):
        if pid := os.fork():
            os.waitpid(pid, os.WUNTRACED)
            return pid
        os.setsid()
        processes.stop_with_parent(signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGSTOP)
        while True:
            sum(range(10_000))

    def signal(self, number):
        for pid in self._pids:
            os.kill(pid, number)

    @contextmanager
    def working(self):
        self.signal(signal.SIGCONT)
        yield
        self.signal(signal.SIGSTOP)

    def cpu_seconds(self):
        return sum(map(processes.cpu_seconds, self._pids))

    def throughput(self, seconds, guests=()):
        """The cores that it got, and the CPU time of these guests as a share of its own.

        CPU time stands for throughput, since a virtual machine's speed varies by more than the target.
        """

        def totals():
            by_guests = sum(map(processes.cpu_seconds, guests))
            return time.perf_counter(), by_guests, self.cpu_seconds()

        with self.working():
            time.sleep(NOTICE_SECONDS)
            before = totals()
            time.sleep(seconds)
            took, by_guests, own = (last - first for first, last in zip(before, totals(), strict=True))
        return own / took, by_guests / own


def lend(cluster, script):
    listing, go = cluster.folder / "guests", cluster.folder / "guests.go"
    listing.write_text("")
    go.unlink(missing_ok=True)
    os.mkfifo(go)
    cluster.until_all_harvestable()
    for _ in range(GPUS):
        cluster.client.submit(["sh", "-c", script, str(listing), str(CORES)], requeue=False)
    until(lambda: len(listing.read_text()) == GPUS, "the guests to start")
    with open(go, "w"):
        time.sleep(SETTLE_SECONDS)


def hand_back(cluster):
    began = time.perf_counter()
    with cluster.claim() as held:
        assert held.evicted == GPUS
        return time.perf_counter() - began


def measure(report, cluster, owner, rounds, seconds):
    alone = [owner.throughput(seconds / 4)[0]]
    lend(cluster, SPINNING)
    beside, share = owner.throughput(seconds, processes.descendants(cluster.service("executor").pid))
    hand_back(cluster)
    alone.append(owner.throughput(seconds / 4)[0])
    report.figure("CPU time that the owner lost, in percent", 100 - 100 * beside / statistics.mean(alone), 5)
    report.figure("Guests' CPU time, in percent of the owner's", 100 * share, 5)
    quiet, busy = [], []
    for _ in range(rounds):
        lend(cluster, SLEEPING)
        quiet.append(hand_back(cluster))
        lend(cluster, SPINNING)
        with owner.working():
            time.sleep(NOTICE_SECONDS)
            busy.append(hand_back(cluster))
    report.row("Claim of 8 GPUs, on a quiet host", quiet)
    report.row("The same, with guests and owner spinning", busy, floor=quiet, times=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=10, help="how long the owner works beside guests")
    arguments = parser.parse_args()
    program, report, owner = nats_binary.find(may_fetch=True, say=print), Report(), Owner()
    print(f"{GPUS} simulated GPUs, {CORES} cores. No figure includes a driver's time to free memory.")
    ways = {"subreaper": "No cgroups"}
    if "cpu" not in resource_limits.lacking():
        ways = {"auto": "With the CPU controller"} | ways
    try:
        for containment, heading in ways.items():
            report.heading(heading)
            with running(program, env=NO_HTTP | {"SUBLET_NODE_CONTAINMENT": containment}) as cluster:
                measure(report, cluster, owner, arguments.rounds, arguments.seconds)
    finally:
        owner.signal(signal.SIGKILL)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
