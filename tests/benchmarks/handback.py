"""`make bench`: how soon a GPU is confirmed empty, and the worst cases. Exits with 1 if a target is missed.

Each comparison alternates its two sides within one run, so that both see the same machine.
"""

import argparse
import itertools
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from sublet import simulated
from sublet.host import processes
from sublet_supervisor.broker import nats_binary
from tests.support.cluster import Cluster, until
from tests.support.needs import cgroups_work

GPUS = 8
# Two processes that ignore SIGTERM, one of them double-forked into its own session.
ESCAPING = ["sh", "-c", 'trap "" TERM; (setsid sleep 600 & echo $! >> "$0"); echo $$ >> "$0"; exec sleep 600']
# Long enough for start-up to be over, so that both sides kill processes that are asleep.
SETTLE_SECONDS = 0.15
# Delays that spread an event over the sensor's polling period.
PHASES = itertools.cycle(step * 0.037 % 0.1 for step in range(100))


class Deaths:
    """Notes when the last of some processes has died, from a thread that sleeps on their pidfds."""

    def __init__(self, pids):
        self._descriptors = [os.pidfd_open(pid) for pid in pids]
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        time.sleep(SETTLE_SECONDS)

    def _watch(self):
        for descriptor in reversed(self._descriptors):
            select.select([descriptor], [], [], 30)
        self._at = time.perf_counter()

    def seconds_since(self, began):
        self._thread.join()
        for descriptor in self._descriptors:
            os.close(descriptor)
        return self._at - began


@contextmanager
def running(program, **options):
    with tempfile.TemporaryDirectory(prefix="sublet-bench-") as folder:
        cluster = Cluster(Path(folder), program, gpus=GPUS, window="0", **options).start()
        try:
            yield cluster
        finally:
            cluster.close()


def launch(cluster, count, start, guest=ESCAPING):
    """Start so many guests. Returns their PIDs."""
    listing = cluster.folder / "pids"
    listing.write_text("")
    for _ in range(count):
        start([*guest, str(listing)])
    return until(lambda: len(pids := listing.read_text().split()) == 2 * count and [int(pid) for pid in pids])


def lend(cluster, count, guest=ESCAPING):
    cluster.until_all_harvestable()
    return launch(cluster, count, lambda command: cluster.client.submit(command, requeue=False), guest)


def bare_kill(cluster):
    """The floor: a parent that already knows every PID signals each one."""
    pids = launch(cluster, GPUS, lambda command: os.posix_spawnp(command[0], command, os.environ))
    deaths = Deaths(pids)
    began = time.perf_counter()
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    seconds = deaths.seconds_since(began)
    for pid in pids:
        os.waitpid(pid, 0)
    return seconds


def claim(cluster, guest=ESCAPING):
    deaths = Deaths(lend(cluster, GPUS, guest))
    began = time.perf_counter()
    with cluster.claim() as held:
        returned = time.perf_counter() - began
        assert held.evicted == GPUS
        return deaths.seconds_since(began), returned


def start_delay(cluster, start):
    """From asking to the command's first act, which is to open a pipe that this process is waiting on."""
    pipe = cluster.folder / "started"
    pipe.unlink(missing_ok=True)
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    time.sleep(0.02)
    began = time.perf_counter()
    started = start(["sh", "-c", 'echo > "$0"', str(pipe)])
    select.select([reader], [], [], 30)
    seconds = time.perf_counter() - began
    os.close(reader)
    if isinstance(started, subprocess.Popen):
        started.wait()
    return seconds


def until_gone_after(cluster, act):
    """Seconds from `act` to the death of one guest. `act` returns how to undo it."""
    deaths = Deaths(lend(cluster, 1))
    time.sleep(next(PHASES))
    (gpu,) = [gpu for gpu in cluster.client.gpus() if gpu.state == "leased"]
    began = time.perf_counter()
    undo = act(gpu)
    seconds = deaths.seconds_since(began)
    undo()
    until(lambda: not cluster.client.jobs(states=["queued", "running"]))
    return seconds


def silent_owner(gpu):
    (descriptor,) = simulated.occupy([gpu.index])
    return lambda: os.close(descriptor)


def until_gone_after_signal(cluster, service, number):
    pid = until(lambda: (it := cluster.service(service)).running and it.pid)

    def act(_):
        os.kill(pid, number)
        return lambda: number == signal.SIGSTOP and os.kill(pid, signal.SIGCONT)

    return until_gone_after(cluster, act)


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


class Report:
    def __init__(self):
        self.missed = False
        # For a chart: what was compared, the ratio, and its target.
        self.ratios = []

    def heading(self, text):
        print(f"\n{text:<58}{'median':>10}{'worst':>11}", flush=True)

    def row(self, name, samples, *, floor=None, times=None, within=None, chart=None):
        median, worst = statistics.median(samples), max(samples)
        note = ""
        if floor:
            ratio = median / statistics.median(floor)
            if chart:
                self.ratios.append((chart, ratio, times))
            note = f"{ratio:.2f} times" + (self._verdict(ratio <= times, f"{times} times") if times else "")
        if within:
            note = self._verdict(worst <= within, f"{within} s").strip()
        print(f"  {name:<56}{median * 1000:7.2f} ms{worst * 1000:8.1f} ms  {note}", flush=True)

    def figure(self, name, value, under):
        print(f"  {name:<56}{value:7.2f}{self._verdict(value < under, f'under {under}'):>38}", flush=True)

    def _verdict(self, met, target):
        self.missed |= not met
        return f" (target {target}: {'met' if met else 'MISSED'})"


def measure(report, cluster, rounds, limits):
    os.environ["SUBLET_STATE"] = str(cluster.state)
    claim(cluster)  # starts the keepers
    bare, claims = zip(*((bare_kill(cluster), claim(cluster)) for _ in range(rounds)), strict=True)
    report.row("Bare kill, to 8 guests gone", bare)
    report.row("Claim, to its return with the memory confirmed", [it[1] for it in claims], floor=bare)
    if not limits:
        return
    unannounced = [until_gone_after(cluster, silent_owner) for _ in range(rounds)]
    report.row("Owner who announces nothing, to guest gone", unannounced, within=0.5)
    killed = [until_gone_after_signal(cluster, "executor", signal.SIGKILL) for _ in range(3)]
    report.row("Executor killed, to guest gone", killed, within=1)
    for service in ("executor", "sensor"):
        report.row(
            f"{service.title()} frozen, to guest gone",
            [until_gone_after_signal(cluster, service, signal.SIGSTOP)],
            within=10,
        )
    for service in ("scheduler", "nats"):
        cluster.signal(service, signal.SIGSTOP)
        report.row(
            f"Frozen {service}, to the error from `sublet jobs`",
            [timed(lambda: cluster.sublet("jobs"))],
            within=2,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--no-limits", action="store_true", help="skip the slow checks of worst cases")
    arguments = parser.parse_args()
    program = nats_binary.find(may_fetch=True, say=print)
    processes.become_subreaper()
    report = Report()
    print(
        f"{GPUS} simulated GPUs, {os.cpu_count()} cores. No figure includes a driver's time to free memory."
    )
    for containment in ["cgroup", "subreaper"] if cgroups_work() else ["subreaper"]:
        report.heading(f"Containment: {containment}")
        # With the hold, no owner would be unannounced.
        with running(program, env={"SUBLET_NODE_CONTAINMENT": containment}, cuda_hold="off") as cluster:
            measure(report, cluster, arguments.rounds, not arguments.no_limits)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
