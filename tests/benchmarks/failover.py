"""`make bench`: how long scheduling stops when the leader dies. Exits with 1 past 15 s."""

import signal
import sys
import tempfile
import time
from pathlib import Path

from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import Report
from tests.support.cluster import until
from tests.support.fleet import Fleet

ROUNDS = 3


def outage(fleet, broker):
    """From SIGKILL of the leader, and of a broker if one is named, until a job submitted afterwards has run."""
    leader, client = fleet.leader(), fleet.client()
    began = time.perf_counter()
    for role in filter(None, (leader, broker)):
        fleet.signal(role, signal.SIGKILL)
    job_id = until(lambda: client.submit(["true"], cwd="/", check=False))
    started_at = until(lambda: client.wait(job_id)).attempts[-1].started_at
    seconds = time.perf_counter() - began - (time.time() - started_at)
    fleet.start_scheduler(leader)
    if broker:
        fleet.start_broker(broker)
    time.sleep(8)  # for them to rejoin
    return seconds


def main():
    report = Report()
    report.heading("Three brokers and two schedulers, over TLS")
    with tempfile.TemporaryDirectory(prefix="sublet-bench-") as folder:
        fleet = Fleet(Path(folder, "site"), nats_binary.find(may_fetch=True, say=print), brokers=3)
        try:
            fleet.up().start_scheduler("s2")
            time.sleep(3)  # for it to be standing by
            report.row(
                "Leader killed, to a new job running", [outage(fleet, None) for _ in range(ROUNDS)], within=15
            )
            report.row(
                "Leader and each broker in turn killed, to the same",
                [outage(fleet, it) for it in fleet.brokers],
                within=15,
            )
        finally:
            fleet.close()
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
