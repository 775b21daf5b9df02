"""`make soak`: jobs and owners come and go for half an hour. Exits with 1 if anything grows once history is full."""

import argparse
import asyncio
import os
import random
import sys
import time
from statistics import median

from sublet import simulated
from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus
from sublet.host import processes
from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import GPUS, running
from tests.benchmarks.usage import mebibytes
from tests.support.cluster import cgroups_of

# Small enough to be reached within the first third.
RETENTION = {"SUBLET_SCHEDULER_HISTORY": "300", "SUBLET_SCHEDULER_LOG_STORAGE": "1MiB"}
SAVES = 'cd "$SUBLET_CHECKPOINT_DIR"; date > draft; mv draft state; echo saved; sleep 1'
KINDS = (
    (["sh", "-c", "seq 500; sleep 0.5"], {}),
    (["sh", "-c", SAVES], {}),
    (["false"], {"retries": 1}),
    (["sleep", "0.3"], {"array": "1-4"}),
    (["sleep", "0.5"], {"layout": {"ranks": 2, "gpus_per_rank": 1}}),
)


async def consumers(cluster):
    hub = await Bus.connect(from_url(cluster.url_of("hub")), "soak", seconds=10)
    try:
        return (await hub.nats.jetstream().account_info()).consumers
    finally:
        await hub.close()


def measure(cluster):
    node = cluster.state / "node"
    found = {
        "consumers": asyncio.run(consumers(cluster)),
        "processes": len(processes.descendants(cluster.process.pid)),
    }
    found["files on the node"] = sum(len(files + folders) for _, folders, files in os.walk(node))
    found["cgroups"] = sum(len([*os.walk(it)]) for it in cgroups_of(node))
    for service in cluster.client.status().services:
        assert service.restarts == 0, f"{service.name} restarted"
        found[f"{service.name}, MiB"] = mebibytes(service.pid, b"RssAnon:", "status")
        found[f"{service.name}, descriptors"] = len(os.listdir(f"/proc/{service.pid}/fd"))
    return found


def add_jobs_and_an_owner(cluster, dice):
    client, gpu = cluster.client, dice.randrange(GPUS)
    for _ in range(2 if len(client.jobs(states=["queued"])) < 10 else 0):
        command, options = dice.choice(KINDS)
        job_id = client.submit(command, **options)
        client.cancel(job_id) if dice.random() < 0.1 else cluster.output(job_id)
    if dice.random() < 0.5:
        with cluster.claim([gpu]):
            time.sleep(0.4)
    else:
        (descriptor,) = simulated.occupy([gpu])
        time.sleep(0.4)
        os.close(descriptor)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds, dice, samples = parser.parse_args().minutes * 60, random.Random(1), []
    with running(nats_binary.find(may_fetch=True, say=print), env=RETENTION) as cluster:
        os.environ["SUBLET_STATE"], began = str(cluster.state), time.monotonic()
        while (spent := time.monotonic() - began) < seconds:
            add_jobs_and_an_owner(cluster, dice)
            if spent / seconds * 90 >= len(samples):
                samples.append(measure(cluster))
        jobs = cluster.client.job("last").id
    print(f"\n{f'{jobs} submissions; medians':<34}{'middle third':>14}{'last third':>12}")
    grew, third = False, len(samples) // 3
    for name in samples[0]:
        before, after = (
            median(it[name] for it in part) for part in (samples[third:-third], samples[-third:])
        )
        # Counts move with the jobs that happen to be running.
        grown = after > before * 1.05 + (2 if "MiB" in name else GPUS)
        grew |= grown
        print(f"  {name:<32}{before:14.1f}{after:12.1f}  {'GREW' if grown else ''}")
    return int(grew)


if __name__ == "__main__":
    sys.exit(main())
