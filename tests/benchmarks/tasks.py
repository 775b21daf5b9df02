"""`make bench`: no-op tasks beside Parsl's HighThroughputExecutor. Exits with 1 if the target is missed.

The sides take turns within one run, each with the same number of warm workers.
"""

import argparse
import logging
import os
import statistics
import sys
import time
from functools import partial

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.logconfigs.noop import NoopLogging
from parsl.providers import LocalProvider

import sublet
from sublet.parsl import SubletExecutor
from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import GPUS, running

WORKERS = GPUS // 2
TARGET = 1.0
PEER, OURS = "HighThroughputExecutor", "SubletExecutor"


def nothing():
    pass


def worker_pid():
    import os
    import time

    time.sleep(0.2)
    return os.getpid()


def warm(call):
    """Until every worker has run a task."""
    seen = set()
    while len(seen) < WORKERS:
        seen |= {future.result(60) for future in [call() for _ in range(2 * WORKERS)]}


def rate(call, count):
    began = time.perf_counter()
    for future in [call() for _ in range(count)]:
        future.result()
    return count / (time.perf_counter() - began)


def round_trip(call):
    began = time.perf_counter()
    call().result()
    return time.perf_counter() - began


def config(cluster):
    peer = HighThroughputExecutor(
        label=PEER,
        address="127.0.0.1",
        max_workers_per_node=WORKERS,
        cores_per_worker=0.01,
        provider=LocalProvider(init_blocks=1, max_blocks=1),
    )
    ours = SubletExecutor(OURS, max_workers=WORKERS, idle_timeout="1h", state=cluster.state)
    return parsl.Config(
        [peer, ours],
        run_dir=str(cluster.folder / "runinfo"),
        strategy="none",
        usage_tracking=0,
        initialize_logging=NoopLogging(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", type=int, default=2000)
    arguments = parser.parse_args()
    # HighThroughputExecutor looks for its programs on the PATH.
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    logging.disable()
    with (
        running(nats_binary.find(may_fetch=True, say=print)) as cluster,
        parsl.load(config(cluster)),
        sublet.Executor(WORKERS, idle_timeout="1h", state=cluster.state) as plain,
    ):
        wrappers = {name: parsl.python_app(executors=[name]) for name in (PEER, OURS)}
        wrappers["sublet.Executor"] = lambda function: partial(plain.submit, function)
        for wrap in wrappers.values():
            warm(wrap(worker_pid))
        calls = {name: wrap(nothing) for name, wrap in wrappers.items()}
        rates, trips = {name: [] for name in calls}, {name: [] for name in calls}
        for _ in range(arguments.rounds):
            for name, call in calls.items():
                rates[name].append(rate(call, arguments.tasks))
                trips[name] += [round_trip(call) for _ in range(100)]
    print(f"\n{f'No-op tasks on {WORKERS} workers, medians':<42}{'a second':>10}{'round trip':>14}")
    ratios = {name: statistics.median(rates[name]) / statistics.median(rates[PEER]) for name in calls}
    met = ratios[OURS] >= TARGET
    for name in calls:
        note = f"{ratios[name]:.2f} times the rate" * (name != PEER)
        note += f" (target {TARGET} times: {'met' if met else 'MISSED'})" * (name == OURS)
        print(
            f"  {name:<40}{statistics.median(rates[name]):10.0f}{statistics.median(trips[name]) * 1000:11.2f} ms  {note}"
        )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
