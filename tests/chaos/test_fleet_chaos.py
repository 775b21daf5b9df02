"""A whole fleet on a network of its own, judged from what its guests recorded. `make chaos` is the long form."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import sublet
from tests.support.cluster import all_beneath, remove_cgroups_of, until
from tests.support.disk import Disk
from tests.support.needs import need_program, need_root
from tests.support.network import Network
from tests.support.promises import GUEST, Records, broken_promises

pytestmark = pytest.mark.slow

JOBS, FAULTS, SEED = (
    int(os.environ.get(f"CHAOS_{name}", short)) for name, short in (("JOBS", 120), ("FAULTS", 8), ("SEED", 1))
)
BROKERS, SCHEDULERS, NODES = ("b1", "b2", "b3"), ("s1", "s2"), ("n1", "n2", "n3", "n4")
_CATCH_UP_SECONDS = 5
_STALL_SECONDS = 180
KINDS = ("kill", "freeze", "partition", "restart", "full disk", "lost file", "few descriptors")


class Site:
    def __init__(self, fleet, network, disks, **node_settings):
        self.network, self.fleet = network, fleet(brokers=3, nodes=NODES, network=network)
        self._node_settings, self.disks = node_settings, disks
        for host in (*BROKERS, *SCHEDULERS, *NODES):
            self.boot(host)
        self.client = self.fleet.until_harvestable(2 * len(NODES)).client()
        self.gpus = until(self.client.gpus)
        self.records = Records(self.fleet.folder / "records", self.gpus)

    def folder_of(self, host):
        return self.disks[host].path / host

    def boot(self, host, *flags):
        if host in BROKERS:
            self.fleet.start_broker(host, "--store", self.folder_of(host), *flags)
        elif host in SCHEDULERS:
            self.fleet.start_scheduler(host, scheduler_node_timeout=11)
        else:  # each node's monotonic clock is days from the others'
            skew = ["unshare", "--time", f"--monotonic={100_000 * int(host[1])}"]
            self.fleet.start_node(
                host, prefix=skew, state=self.folder_of(host), harvest_stop_grace=0.5, **self._node_settings
            )

    def submit(self, seconds, **options):
        return self.records.submit(self.client, seconds, **options)

    def claim(self, gpu):
        """Half the GPUs' owners are on the node's own network, and the others as if in a container."""
        claim = sublet.claim([gpu.uuid], state=self.folder_of(gpu.node))
        return self.network.on(gpu.node if gpu.index else "desk", claim.acquire)

    def owner_returns(self, gpu, seconds=0.2):
        with self.claim(gpu):
            self.records.owner_uses(gpu, seconds)

    def started(self, host, service):
        """The service's PID, once Python has loaded it. A role that failed to start is run again, as its unit would."""
        if self.fleet.roles[host].poll() is not None:
            self.boot(host)
        with suppress(FileNotFoundError):
            if pid := self.fleet.pid(host, service):
                return any("socket" in os.readlink(it) for it in Path(f"/proc/{pid}/fd").iterdir()) and pid
        return None

    def fault(self, kind, host, service, seconds, dice):
        pid = until(lambda: self.started(host, service), f"{service} on {host}")
        if kind == "partition":
            self.network.cut(host)
            time.sleep(seconds)
            self.network.mend(host)
        elif kind == "restart":
            self.fleet.signal(host, signal.SIGKILL)
            time.sleep(seconds)
            self.boot(host)
        elif kind == "full disk":
            self.disks[host].fill()
            time.sleep(seconds)
            self.disks[host].make_room()
        elif kind == "lost file":
            lost = dice.choice(sorted(all_beneath(self.folder_of(host))))
            shutil.rmtree(lost, ignore_errors=True) if lost.is_dir() else lost.unlink(missing_ok=True)
            time.sleep(seconds)
        else:
            with suppress(ProcessLookupError):  # it may be ending by itself
                self._hurt(pid, kind, seconds, dice)
        if host in BROKERS:
            time.sleep(0.5)
            for broker in BROKERS:
                if self._refuses_its_store(broker) or (broker, kind) == (host, "lost file"):
                    self._copy_from_the_others(broker)

    def _refuses_its_store(self, broker):
        marks = self.folder_of(broker) / "stored.json"
        return marks.exists() and bool(json.loads(marks.read_text()).get("damaged"))

    def _copy_from_the_others(self, broker):
        """As docs/recovery.md says, and one at a time. The broker refuses until the other two are sound."""

        def is_started():
            if self.fleet.roles[broker].poll() is not None:
                self.boot(broker, "--accept-loss")
            return self.fleet.pid(broker, "nats")

        self.fleet.stop(broker)
        until(is_started, f"{broker} to accept its loss")
        until(lambda: list(self.folder_of(broker).glob("jetstream/*/streams/JOURNAL/msgs/*.blk")))
        time.sleep(_CATCH_UP_SECONDS)

    def _hurt(self, pid, kind, seconds, dice):
        if kind == "few descriptors":
            limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (dice.choice([3, 16, 32]), limits[1]))
            time.sleep(seconds)
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        elif kind == "freeze":
            os.kill(pid, signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(pid, signal.SIGCONT)
        else:
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def network():
    need_root()
    need_program("ip", "iproute2")
    network = Network(("desk", *BROKERS, *SCHEDULERS, *NODES))
    yield network
    network.close()


@pytest.fixture
def disks(scratch):
    made = {host: Disk(scratch / f"disk-{host}", mib=512) for host in (*BROKERS, *NODES)}
    yield made
    for disk in made.values():
        remove_cgroups_of(disk.path)
        disk.close()


@pytest.fixture
def site(network, disks, fleet):
    return lambda **settings: Site(fleet, network, disks, **settings)


@pytest.mark.timeout(300 + JOBS // 2 + 5 * FAULTS)
def test_a_seeded_run_of_faults_breaks_no_promise(site):
    site, dice, calm = site(), random.Random(SEED), threading.Event()
    acknowledged, outcomes_seen, faults_done, failed = [], set(), Counter(), threading.Event()

    def submit(dice):
        while len(acknowledged) < JOBS and not failed.is_set():
            until(
                lambda: calm.is_set() or len(acknowledged) < JOBS * (faults_done.total() + 1) / (FAULTS + 1),
                seconds=120,
            )
            with suppress(sublet.Unreachable):
                acknowledged.append(site.submit(dice.choice([0, 0.1, 0.5])))

    def own(gpus, dice):
        while not calm.wait(dice.uniform(0.2, 1)):
            # Some claims last long enough for a fault to come and go under them.
            site.owner_returns(dice.choice(gpus), dice.choice([0.2, 0.2, 0.2, 5]))

    def look():
        while not calm.wait(2):
            with suppress(sublet.Unreachable):
                outcomes_seen.update(
                    (it.id, it.state, it.ended_at) for it in site.client.jobs(limit=300) if it.finished
                )

    owners = [partial(own, site.gpus[half::2]) for half in (0, 1)]
    with ThreadPoolExecutor(16) as threads:
        work = [threads.submit(job, random.Random(SEED + n)) for n, job in enumerate((submit, *owners))]
        work.append(threads.submit(look))
        try:
            busy, ended, ended_at = {}, 0, time.monotonic()
            for number in range(FAULTS):
                if len(outcomes_seen) > ended:
                    ended, ended_at = len(outcomes_seen), time.monotonic()
                assert time.monotonic() - ended_at < _STALL_SECONDS, "jobs have stopped ending"
                for job in work:
                    if job.done():
                        job.result()  # raises now what would otherwise be seen only at the end
                hosts = (BROKERS, NODES, SCHEDULERS, NODES)[number % 4]
                host = dice.choice(hosts)
                # A scheduler keeps no files. Each kind comes once before any comes twice.
                kinds = [it for it in KINDS if host in site.disks or it not in ("full disk", "lost file")]
                kind = dice.choice([it for it in kinds if not faults_done[it]] or kinds)
                service = {
                    BROKERS: "nats",
                    SCHEDULERS: "scheduler",
                    NODES: dice.choice(["sensor", "executor"]),
                }[hosts]
                # Faults overlap, but a host has one at a time, and two brokers are never down together.
                lane = "brokers" if hosts is BROKERS else host
                if lane in busy:
                    busy[lane].result()
                seconds = 1 + 13 * dice.random() ** 2  # most are short, and some outlast every timeout
                busy[lane] = threads.submit(
                    site.fault, kind, host, service, seconds, random.Random(dice.random())
                )
                work.append(busy[lane])
                faults_done[kind] += 1
                print(f"{time.strftime('%T')} fault {number + 1}: {kind} on {host}", flush=True)
                time.sleep(dice.uniform(0.5, 2))
            for fault in busy.values():
                fault.result()
        except BaseException:
            failed.set()
            raise
        finally:
            calm.set()
        for job in work:
            job.result()
    until(
        lambda: site.client.job(acknowledged[-1]) and not site.client.jobs(states=["queued", "running"]),
        seconds=120 + JOBS / 5,
    )
    jobs, lines = until(site.client.jobs), site.records.lines()
    attempts = Counter(attempt.reason for job in jobs for attempt in job.attempts)
    claims = sum(count for line, count in lines.items() if line[0] == "claimed")
    print(f"\nseed {SEED}: {len(acknowledged)} jobs, {dict(faults_done)}, {claims} claims, {dict(attempts)}")
    assert broken_promises(lines, acknowledged, jobs, outcomes_seen) == set()
    assert claims >= FAULTS / 2
    assert faults_done.keys() == set(KINDS)

    # The same checker, on the same fleet, must see a guest that Sublet does not control.
    gpu, env = site.gpus[0], {"SUBLET_JOB_ID": jobs[0].id, "SUBLET_ATTEMPT": str(jobs[0].attempts[-1].number)}
    rogue = ["sh", "-c", GUEST.replace("(setsid sleep 60 &); sleep", "read"), "line"]
    env |= {"CUDA_VISIBLE_DEVICES": gpu.uuid}
    until(lambda: not site.records.has_guest(gpu))
    with subprocess.Popen(rogue, cwd=site.records.folder, env=env, stdin=subprocess.PIPE):
        until(lambda: site.records.lines() != lines)
        subprocess.run(rogue, cwd=site.records.folder, env=env, input=b"")
        site.owner_returns(gpu)
    planted = broken_promises(site.records.lines(), acknowledged, jobs[:-1], {(jobs[1].id, "failed", 0)})
    assert {text.split()[-1] for text in planted} >= {jobs[0].id, "returned", "twice", "outcomes"}
    assert f"job {acknowledged[0]} was lost" in broken_promises(lines, acknowledged[:1], [], set())


def test_a_node_cut_off_from_everything_still_evicts_and_expires_and_reconciles_later(site):
    site = site(harvest_max_lease_ttl=6)
    job_id = site.submit(99)
    first = until(lambda: (job := site.client.job(job_id)).state == "running" and job).attempts[0]
    for node in set(NODES) - {first.node}:
        site.client.drain(node)
    other_id = site.submit(99)
    until(lambda: sum(line[0] == "start" for line in site.records.lines()) == 2)
    claimed, expiring = (gpu for gpu in site.gpus if gpu.node == first.node)
    site.network.cut(first.node)
    with site.claim(claimed) as held:
        assert (held.confirmed, site.records.has_guest(claimed)) == (True, False)
    until(lambda: not site.records.has_guest(expiring))
    until(lambda: {site.client.job(it).attempts[0].status for it in (job_id, other_id)} == {"lost"})
    site.network.mend(first.node)
    until(
        lambda: (
            [(job.state, len(job.attempts), job.retries_used) for job in site.client.jobs()]
            == [("running", 2, 0)] * 2
        )
    )
