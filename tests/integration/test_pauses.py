"""Owners who stay on their GPUs but pause."""

import os
import sys

import pytest

import sublet
from tests.support.cluster import SUBLET, alive, until

GIB = 2**30
# Does what each line of its input says, and answers.
OWNER = """if True:
    import sys, sublet
    from sublet.simulated import occupy
    occupy([0], memory_bytes=60 * 2**30, utilization_pct=0)
    for line in sys.stdin:
        exec(line)
        print("done", flush=True)
"""


def start_owner(cluster, *prefix):
    owner = cluster.spawn(*prefix, sys.executable, "-c", OWNER)

    def do(statement):
        print(statement, file=owner.stdin, flush=True)
        assert owner.stdout.readline() == "done\n"

    do("")
    return owner, do


@pytest.mark.parametrize(
    "stir",
    [
        "occupy([0], memory_bytes=2**30, utilization_pct=0)",
        "occupy([0], memory_bytes=0)",
        "sublet.claim().acquire()",
    ],
)
def test_the_quiet_rule_lends_the_room_beside_a_paused_owner_until_it_stirs(shared, stir):
    cluster = shared(gpus=1, idle_rule="quiet")
    owner, do = start_owner(cluster)
    until(lambda: cluster.until_gpu(0, "harvestable").lendable_memory_bytes == 18 * GIB)
    assert (
        "has only 18 GiB free"
        in cluster.client.why(cluster.client.submit(["true"], gpu_memory="19GiB")).reason
    )
    job, (pid,) = cluster.start_guest("plain", requeue=False)
    until(lambda: cluster.client.gpus()[0].utilization_pct == 100)
    assert alive(pid)
    do(stir)
    assert (cluster.until_ended(job.id).reason, alive(owner.pid)) == ("owner_resumed", True)


def test_the_quiet_rule_needs_the_drivers_per_process_readings(up, driver):
    nvml = driver(1)
    nvml.list_process(0, os.getpid(), 1000)
    cluster = up(gpus=None, env=nvml.env, lend_in_pid_namespace=True, idle_rule="quiet")
    cluster.until_gpu(0, "busy", "does not report its utilization")
    nvml.set(0, process_utilization="")
    job, _ = cluster.start_guest("plain")
    nvml.set(0, process_utilization=f"{os.getpid()} 40")
    assert "utilization is over the threshold" in cluster.until_ended(job.id).detail


def test_lend_offers_the_gpu_at_once_and_blocks_until_it_is_back(up):
    cluster = up(gpus=1, window="1h")
    owner, do = start_owner(cluster, SUBLET, "claim", "--")
    for _ in range(2):
        cluster.until_gpu(0, "claimed")
        do("pause = sublet.lend().__enter__()")
        job, (pid,) = cluster.start_guest("plain", requeue=False)
        do("pause.__exit__()")
        assert (alive(pid), cluster.until_ended(job.id).reason) == (False, "owner_resumed")
    do("pause = sublet.lend().__enter__()")
    job, _ = cluster.start_guest("plain")
    do("occupy([0], utilization_pct=0)")
    assert "its memory grew by 1 GiB" in cluster.until_ended(job.id).detail
    assert cluster.until_gpu(0, "idle").lendable_in_seconds > 3000
    assert alive(owner.pid)


def test_an_offer_does_not_set_aside_somebody_elses_claim(up):
    cluster = up(window="1h")
    cluster.spawn(SUBLET, "claim", "--gpu", "0", "--", "cat")
    cluster.until_gpu(0, "claimed")
    with cluster.claim(), sublet.lend(state=cluster.state):
        cluster.until_gpu(1, "harvestable")
        assert cluster.client.gpus()[0].state == "claimed"


def test_with_no_sublet_lend_warns_and_carries_on(capsys):
    with sublet.lend():
        assert "nothing is lent" in capsys.readouterr().err
