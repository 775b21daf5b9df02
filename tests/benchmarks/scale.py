"""`make bench`: one broker and two schedulers under light nodes and a long queue, at two sizes. Exits with 1 on a miss."""

import argparse
import asyncio
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sublet.contracts import subjects
from sublet.contracts.base import encode
from sublet.jobspec.job_options import build
from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import timed
from tests.benchmarks.usage import cpu_seconds, mebibytes
from tests.support.cluster import until
from tests.support.fleet import Fleet

USERS = ("alice", "bob")
JOBS_PER_NODE = 80
MEASURED_PLACEMENTS = 5000


class LightFleet:
    def __init__(self, site, count):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.light_nodes", str(site.file_of("scheduler")), str(count)],
            stdout=(site.folder / "totals").open("w"),
        )
        self._file = site.folder / "totals"

    def totals(self):
        """Grants, messages and bytes, as of the next line."""
        before = self._file.stat().st_size
        until(lambda: self._file.stat().st_size > before)
        return [int(word) for word in self._file.read_text().splitlines()[-1].split()]


async def submit(site, count, command):
    """Each is a job of its own, with what `sublet submit` carries, and one of three time limits."""
    bodies = [encode(build(command, {"time": limit})) for limit in ("10m", "1h", "4h")]
    buses = [await site.bus(user) for user in USERS]

    async def some(start):
        for number in range(start, count, 64):
            await buses[number % 2].store(subjects.SUBMIT_DIRECT, bodies[number % 3], timeout=60)

    await asyncio.gather(*map(some, range(64)))
    for bus in buses:
        await bus.close()


def over(light, scheduler, enough):
    """The scheduler's CPU time, the time, and the light nodes' totals, until `enough` of those."""

    def look():
        return [*light.totals(), cpu_seconds(scheduler), time.monotonic()]

    first = look()
    while not enough(change := [now - then for now, then in zip(look(), first, strict=True)]):
        pass
    return change


def measure(program, nodes):
    jobs, found = nodes * JOBS_PER_NODE, {}
    with tempfile.TemporaryDirectory(prefix="sublet-bench-") as folder:
        site, light = Fleet(Path(folder, "site"), program, nodes=(), users=USERS), None
        try:
            site.start_broker("b1")
            site.start_scheduler("s1", log_level="warning")
            client = site.client()
            until(client.status)
            site.start_scheduler("s2", log_level="warning")
            scheduler, light = site.pid("s1", "scheduler"), LightFleet(site, nodes)
            until(lambda: sum(gpu.state == "harvestable" for gpu in client.gpus()) == 8 * nodes, seconds=120)
            over(light, scheduler, lambda it: it[-1] > 10)
            _, messages, size, cpu, seconds = over(light, scheduler, lambda it: it[-1] > 11.5)
            idle = found["Idle scheduler, % of a core"] = 100 * cpu / seconds
            found["Idle node, messages a second"] = messages / seconds / nodes
            found["Idle node, bytes a second"] = size / seconds / nodes

            # Every GPU has a long job and the rest wait. Then a tenth of the GPUs are freed for quick ones.
            asyncio.run(submit(site, jobs + 8 * nodes, ["sleep", "9999"]))
            until(lambda: client.job(jobs + 8 * nodes), seconds=300)
            found["Listing the newest 50 jobs, ms"] = 1000 * timed(
                lambda: until(lambda: client.jobs(limit=50))
            )
            found["Listing every GPU, ms"] = 1000 * timed(client.gpus)
            site.client("alice").submit(["true"], array="1-1000000", priority=1, check=False)
            site.client("bob").submit(["true"], array="1-1000000", priority=1, check=False)
            client.cancel(*(job.id for job in client.jobs(states=["running"], limit=8 * nodes // 10)))
            grants, _, _, cpu, seconds = over(light, scheduler, lambda it: it[0] > MEASURED_PLACEMENTS)
            found["Placements a second"] = grants / seconds
            found["CPU for each, beyond idle, ms"] = 1000 * (cpu - idle / 100 * seconds) / grants
            found["Scheduler's peak memory, MiB"] = mebibytes(scheduler, b"VmHWM:", "status")

            site.signal("s1", signal.SIGKILL)
            began, grants = time.monotonic(), light.totals()[0]
            until(lambda: light.totals()[0] > grants + 8 * nodes // 10, seconds=120)
            found["Leader killed, to placements again, s"] = time.monotonic() - began
        finally:
            if light:
                light.process.kill()
                light.process.wait()
            site.close()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1250)
    nodes = parser.parse_args().nodes
    program = nats_binary.find(may_fetch=True, say=print)
    small, large = measure(program, nodes // 10), measure(program, nodes)
    print(
        f"\n{f'Nodes of 8 GPUs, with {JOBS_PER_NODE} waiting jobs for each':<46}{nodes // 10:>10}{nodes:>10}"
    )
    limits = {
        "CPU for each, beyond idle, ms": 2 * small["CPU for each, beyond idle, ms"],
        "Scheduler's peak memory, MiB": 500,
        "Leader killed, to placements again, s": 15,
    }
    for name in small:
        verdict = (
            f"(target {limits[name]:.3g}: {'met' if large[name] <= limits[name] else 'MISSED'})"
            if name in limits
            else ""
        )
        print(f"  {name:<44}{small[name]:10.2f}{large[name]:10.2f}  {verdict}")
    return int(any(large[name] > limit for name, limit in limits.items()))


if __name__ == "__main__":
    sys.exit(main())
