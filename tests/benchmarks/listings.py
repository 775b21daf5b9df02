"""`make bench`: how often steady guests make the sensor list a GPU's processes, and how soon an owner who
announces nothing is still noticed. It runs on the stand-in driver. Exits with 1 if a target is missed."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import GPUS, PHASES, Deaths, Report
from tests.support import stand_in
from tests.support.cluster import Cluster

# Longer than a listing may be reused, so that guests are steady before anything is measured.
SETTLE_SECONDS = 1.2


def listings_a_second(nvml, seconds):
    """The rate on each GPU, counted from one of its listings to another."""
    counts = [nvml.count_listings(index) for index in range(GPUS)]
    seen = [{} for _ in counts]
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        for count, times in zip(counts, seen, strict=True):
            if so_far := count():
                times.setdefault(so_far, time.monotonic())
        time.sleep(0.005)
    return [(max(it) - min(it)) / (it[max(it)] - it[min(it)]) for it in seen]


def silent_owner(nvml, index, pid):
    deaths = Deaths([pid])
    time.sleep(next(PHASES))
    began = time.perf_counter()
    with nvml.list_process(index, os.getpid(), 300):
        return deaths.seconds_since(began)


def measure(report, cluster, nvml, rounds):
    seconds = []
    for number in range(rounds):
        cluster.until_all_harvestable()
        guests = [cluster.start_guest("plain", requeue=False) for _ in range(GPUS)]
        time.sleep(SETTLE_SECONDS)
        if number == 0:
            report.figure("Listings a second, on the GPU with the most", max(listings_a_second(nvml, 10)), 1)
        seconds += [silent_owner(nvml, job.attempts[0].gpus[0], pid) for job, (pid,) in guests]
    report.row("Owner who announces nothing, to guest gone", seconds, within=0.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="about how many owners to time")
    arguments, _ = parser.parse_known_args()
    program, report = nats_binary.find(may_fetch=True, say=print), Report()
    report.heading(f"A steady guest on each of {GPUS} stand-in GPUs")
    with tempfile.TemporaryDirectory(prefix="sublet-bench-") as name:
        folder = Path(name)
        nvml = stand_in.StandIn(folder / "driver", stand_in.build(folder), GPUS)
        cluster = Cluster(folder, program, gpus=None, window="0", env=nvml.env, lend_in_pid_namespace=True)
        try:
            measure(report, cluster.start(), nvml, -(-arguments.rounds // GPUS))
        finally:
            cluster.close()
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
