"""A whole fleet on a network of its own, judged from what its guests recorded. `make chaos` is the long form."""

import fcntl
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import sublet
from tests.support.cluster import until
from tests.support.needs import need_program, need_root
from tests.support.network import Network

JOBS, FAULTS, SEED = (
    int(os.environ.get(f"CHAOS_{name}", short)) for name, short in (("JOBS", 200), ("FAULTS", 8), ("SEED", 1))
)
BROKERS, SCHEDULERS, NODES = ("b1", "b2", "b3"), ("s1", "s2"), ("n1", "n2", "n3", "n4")
# A guest locks a file that stands for its GPU. The lock lasts exactly as long as any process of the guest.
GUEST = """
    trap '' TERM; exec 9>> "$CUDA_VISIBLE_DEVICES"
    flock -n 9 || echo "shared $SUBLET_JOB_ID $SUBLET_ATTEMPT" >> record
    echo "start $SUBLET_JOB_ID $SUBLET_ATTEMPT" >> record
    (setsid sleep 60 &); sleep "$0"
    echo "done $SUBLET_JOB_ID $SUBLET_ATTEMPT" >> record
"""


class Site:
    def __init__(self, fleet, network, **node_settings):
        self.network, self.fleet = network, fleet(brokers=3, nodes=NODES, network=network)
        self._node_settings = node_settings
        self.records = self.fleet.folder / "records"
        self.records.mkdir()
        for host in (*BROKERS, *SCHEDULERS, *NODES):
            self.boot(host)
        self.client = self.fleet.until_harvestable(2 * len(NODES)).client()
        self.gpus = until(self.client.gpus)
        for name in ("record", *(gpu.uuid for gpu in self.gpus)):
            (self.records / name).touch()
            (self.records / name).chmod(0o666)

    def boot(self, host):
        if host in BROKERS:
            self.fleet.start_broker(host)
        elif host in SCHEDULERS:
            self.fleet.start_scheduler(host, scheduler_node_timeout=11)
        else:  # each node's monotonic clock is days from the others'
            skew = ["unshare", "--time", f"--monotonic={100_000 * int(host[1])}"]
            self.fleet.start_node(host, prefix=skew, harvest_stop_grace=0.5, **self._node_settings)

    def submit(self, seconds, **options):
        return self.client.submit(["sh", "-c", GUEST, str(seconds)], cwd=self.records, check=False, **options)

    def claim(self, gpu):
        return sublet.claim([gpu.uuid], state=self.fleet.folder / gpu.node)

    def has_guest(self, gpu, for_seconds=0):
        """While this looks, a guest that starts finds the GPU shared."""
        with open(self.records / gpu.uuid) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            time.sleep(for_seconds)
            return False

    def owner_returns(self, gpu):
        with self.claim(gpu):
            line = "intruder" if self.has_guest(gpu, 0.2) else "claimed"
        with open(self.records / "record", "a") as record:
            record.write(f"{line} {gpu.node} {gpu.index}\n")

    def lines(self):
        return Counter(tuple(line.split()) for line in (self.records / "record").read_text().splitlines())

    def fault(self, kind, host, service, seconds):
        if kind == "partition":
            self.network.cut(host)
            time.sleep(seconds)
            self.network.mend(host)
        elif kind == "restart":
            self.fleet.signal(host, signal.SIGKILL)
            time.sleep(seconds)
            self.boot(host)
        else:
            pid = until(lambda: self.fleet.pid(host, service))
            os.kill(pid, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
            time.sleep(seconds if kind == "freeze" else 0)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def faults_in(lines, acknowledged, jobs, outcomes_seen):
    """Every broken promise."""
    by_id, found = {job.id: job for job in jobs}, set()
    found |= {f"a GPU was shared by job {job}" for kind, job, _ in lines if kind == "shared"}
    found |= {
        f"a guest was on {node} after a claim returned" for kind, node, _ in lines if kind == "intruder"
    }
    found |= {
        f"a lease of job {line[1]} started twice"
        for line, count in lines.items()
        if line[0] == "start" and count > 1
    }
    for job_id in acknowledged:
        job = by_id.get(job_id)
        if not (job and job.state == "succeeded" and lines["done", job_id, str(job.attempts[-1].number)]):
            found.add(f"job {job_id} was lost")
    outcomes = Counter(
        job_id for job_id, *_ in outcomes_seen | {(job.id, job.state, job.ended_at) for job in jobs}
    )
    return found | {f"job {job_id} has two outcomes" for job_id, count in outcomes.items() if count > 1}


@pytest.fixture
def network():
    need_root()
    need_program("ip", "iproute2")
    network = Network(("desk", *BROKERS, *SCHEDULERS, *NODES))
    yield network
    network.close()


@pytest.fixture
def site(network, fleet):
    return lambda **settings: Site(fleet, network, **settings)


@pytest.mark.timeout(300 + JOBS // 2)
def test_a_seeded_run_of_faults_breaks_no_promise(site):
    site, dice, calm = site(), random.Random(SEED), threading.Event()
    acknowledged, outcomes_seen, faults_done = [], set(), Counter()

    def submit(dice):
        while len(acknowledged) < JOBS:
            until(
                lambda: calm.is_set() or len(acknowledged) < JOBS * (faults_done.total() + 1) / (FAULTS + 1),
                seconds=120,
            )
            with suppress(sublet.Unreachable):
                acknowledged.append(site.submit(dice.choice([0, 0.1, 0.5])))

    def own(dice):
        while not calm.wait(dice.uniform(0.2, 1)):
            site.owner_returns(dice.choice(site.gpus))

    def look():
        while not calm.wait(2):
            with suppress(sublet.Unreachable):
                outcomes_seen.update(
                    (it.id, it.state, it.ended_at) for it in site.client.jobs(limit=300) if it.finished
                )

    with ThreadPoolExecutor() as threads:
        work = [threads.submit(job, random.Random(SEED + n)) for n, job in enumerate((submit, own, own))]
        work.append(threads.submit(look))
        try:
            busy = {}
            for number in range(FAULTS):
                hosts = (BROKERS, NODES, SCHEDULERS, NODES)[number % 4]
                host, kind = dice.choice(hosts), dice.choice(["kill", "freeze", "partition", "restart"])
                service = {
                    BROKERS: "nats",
                    SCHEDULERS: "scheduler",
                    NODES: dice.choice(["sensor", "executor"]),
                }[hosts]
                # Faults overlap, but a host has one at a time, and two brokers are never down together.
                lane = "brokers" if hosts is BROKERS else host
                if lane in busy:
                    busy[lane].result()
                busy[lane] = threads.submit(site.fault, kind, host, service, dice.uniform(1, 14))
                work.append(busy[lane])
                faults_done[kind] += 1
                time.sleep(dice.uniform(2, 4))
            for fault in busy.values():
                fault.result()
        finally:
            calm.set()
        for job in work:
            job.result()
    until(
        lambda: site.client.job(acknowledged[-1]) and not site.client.jobs(states=["queued", "running"]),
        seconds=120 + JOBS / 5,
    )
    jobs, lines = until(site.client.jobs), site.lines()
    attempts = Counter(attempt.reason for job in jobs for attempt in job.attempts)
    claims = sum(count for line, count in lines.items() if line[0] == "claimed")
    print(f"\nseed {SEED}: {len(acknowledged)} jobs, {dict(faults_done)}, {claims} claims, {dict(attempts)}")
    assert faults_in(lines, acknowledged, jobs, outcomes_seen) == set()
    assert claims >= FAULTS

    # The same checker, on the same fleet, must see a guest that Sublet does not control.
    gpu, env = site.gpus[0], {"SUBLET_JOB_ID": jobs[0].id, "SUBLET_ATTEMPT": str(jobs[0].attempts[-1].number)}
    rogue = ["sh", "-c", GUEST.replace("(setsid sleep 60 &); sleep", "read"), "line"]
    env |= {"CUDA_VISIBLE_DEVICES": gpu.uuid}
    until(lambda: not site.has_guest(gpu))
    with subprocess.Popen(rogue, cwd=site.records, env=env, stdin=subprocess.PIPE):
        until(lambda: site.lines() != lines)
        subprocess.run(rogue, cwd=site.records, env=env, input=b"")
        site.owner_returns(gpu)
    planted = faults_in(site.lines(), acknowledged, jobs[:-1], {(jobs[1].id, "failed", 0)})
    assert {text.split()[-1] for text in planted} >= {jobs[0].id, "returned", "twice", "outcomes"}
    assert f"job {acknowledged[0]} was lost" in faults_in(lines, acknowledged[:1], [], set())


def test_a_node_cut_off_from_everything_still_evicts_and_expires_and_reconciles_later(site):
    site = site(harvest_max_lease_ttl=6)
    job_id = site.submit(99)
    first = until(lambda: (job := site.client.job(job_id)).state == "running" and job).attempts[0]
    for node in set(NODES) - {first.node}:
        site.client.drain(node)
    other_id = site.submit(99)
    until(lambda: sum(line[0] == "start" for line in site.lines()) == 2)
    claimed, expiring = (gpu for gpu in site.gpus if gpu.node == first.node)
    site.network.cut(first.node)
    with site.claim(claimed) as held:
        assert (held.confirmed, site.has_guest(claimed)) == (True, False)
    until(lambda: not site.has_guest(expiring))
    until(lambda: {site.client.job(it).attempts[0].status for it in (job_id, other_id)} == {"lost"})
    site.network.mend(first.node)
    until(
        lambda: (
            [(job.state, len(job.attempts), job.retries_used) for job in site.client.jobs()]
            == [("running", 2, 0)] * 2
        )
    )
