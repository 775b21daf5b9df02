"""The executor's and the keepers' file and socket calls fail at random, and the promises hold.

`FAULT_SEEDS=20` runs more seeds. A seed fixes which calls fail, by their number, but not the order of the calls.
"""

import mmap
import os
import random
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.support.cluster import until
from tests.support.needs import need_program
from tests.support.promises import Records, broken_promises

SEEDS = range(1, 1 + int(os.environ.get("FAULT_SEEDS", 2)))
CALLS_IN_A_ROUND = 1500


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    need_program("cc", "gcc libc6-dev")
    source, built = (
        Path(__file__).parents[1] / "support/faults.c",
        tmp_path_factory.mktemp("faults") / "faults.so",
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", built, source], check=True)
    return built


def assert_only_injected_errors_crash(cluster):
    """Python itself can meet an injected error, and print it. Any other traceback is a bug."""
    logs = (log.read_text() for log in cluster.log_files())
    entries = [it for log in logs for it in re.split(r"\n(?=\{)", log) if "Traceback" in it]
    assert [it for it in entries if not re.search(r"OSError: \[Errno (5|24|28)\]", it)] == []


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_the_promises_hold_while_calls_fail(tmp_path, library, up, seed):
    (file := tmp_path / "faults").write_bytes(bytes(20))
    with open(file, "r+b") as opened:
        shared = memoryview(mmap.mmap(opened.fileno(), 0)).cast("I")
    env = {"LD_PRELOAD": str(library), "LD_FAULTS_FILE": str(file), "LD_FAULTS_SEED": str(seed)}
    cluster = up(
        gpus=4,
        window="0",
        stop_grace=0.2,
        env=env | {"SUBLET_NODE_CONTAINMENT": ("auto", "subreaper")[seed % 2]},
    )
    cluster.assert_no_traceback = partial(assert_only_injected_errors_crash, cluster)
    gpus, calm, dice = cluster.client.gpus(), threading.Event(), random.Random(seed)
    records, acknowledged = Records(tmp_path / "records", gpus), []

    def hold_throughout():
        while not calm.is_set():
            records.owner_uses(gpus[0], 0.5)

    def come_and_go(dice):
        while not calm.wait(dice.uniform(0.05, 0.4)):
            with cluster.claim([(gpu := dice.choice(gpus[1:])).uuid]):
                records.owner_uses(gpu, 0.1)

    with cluster.claim([gpus[0].uuid]), ThreadPoolExecutor() as threads:
        owners = [threads.submit(hold_throughout), threads.submit(come_and_go, random.Random(seed))]
        try:
            for round_number, per_million in enumerate((2_000, 10_000, 100_000, 5_000), 1):
                acknowledged += [
                    records.submit(cluster.client, dice.choice([0, 0.1, 0.5])) for _ in range(12)
                ]
                shared[0], enough = per_million, shared[4] + CALLS_IN_A_ROUND
                if round_number == 4:  # the next executor starts with its calls failing
                    cluster.signal("executor", signal.SIGKILL)
                until(lambda enough=enough: shared[4] > enough, "the executor to make its calls")
            shared[0] = 0
            until(lambda: not cluster.client.jobs(states=["queued", "running"]))
        finally:
            calm.set()
        for owner in owners:
            owner.result()
    jobs = cluster.client.jobs()
    print(f"seed {seed}: {shared[4]} calls; failed with EMFILE, ENOSPC and EIO: {list(shared[1:4])}")
    assert [(job.id, job.reason) for job in jobs if job.state != "succeeded"] == []
    assert broken_promises(records.lines(), acknowledged, jobs, set()) == set()
    assert min(shared[1:4]) > 0
    assert not [it for job in jobs for it in job.attempts if it.started_at and 0 in it.gpus]
    cluster.until_all_harvestable()
    assert not any(map(records.has_guest, gpus))
