"""The report, against a script that reads the clock for itself."""

import csv
import io
import time

import pytest

from tests.support.cluster import until

# The script's stretches are long enough that 2% of each is well over what starting or killing a process takes.
SECONDS = 4
WORK = 'date +%s.%N; sleep "$0"; date +%s.%N'


def test_the_hours_agree_with_a_script_within_2_percent(up):
    cluster = up(gpus=3, window="0")
    client = cluster.client
    cluster.until_all_harvestable()
    began = time.time()
    evicted = client.submit(["sh", "-c", WORK, "600"], name="=1+1", requeue=False)
    evicted_from = float(until(lambda: cluster.output(evicted)))
    useful = client.submit(["sh", "-c", WORK, str(SECONDS)], gpus=2)
    client.wait(useful)
    useful_from, useful_until = map(float, cluster.output(useful).split()[:2])
    claimed_from = time.time()
    with cluster.claim(client.job(evicted).attempts[0].gpus):
        second = client.run(["sh", "-c", WORK, str(SECONDS / 2)])
        claimed_until = time.time()
    second_from, second_until = map(float, cluster.output(second.id).split()[:2])
    cluster.until_all_harvestable()
    handback_seconds = until(lambda: client.job(evicted).attempts[0].handback_seconds)

    report = client.report(within_seconds=time.time() - began, price=3600)
    idle = 3 * (report.until - report.since) - (claimed_until - claimed_from)
    worked, wasted = (
        2 * (useful_until - useful_from) + second_until - second_from,
        claimed_from - evicted_from,
    )
    for hours in (report.total, *report.nodes):
        assert [hours.idle_gpu_hours * 3600, hours.harvestable_value] == pytest.approx([idle, idle], rel=0.02)
    for hours in (report.total, *report.nodes, *report.users):
        found = [hours.lent_gpu_hours * 3600, hours.useful_value, hours.wasted_gpu_hours * 3600]
        assert found == pytest.approx([worked + wasted, worked, wasted], rel=0.02)
    assert [(it.job_id, it.signal, it.seconds) for it in report.handbacks] == [
        (evicted, "claim", handback_seconds)
    ]
    assert report.complete

    done = cluster.sublet("report", "--csv")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [it["kind"] for it in rows] == ["total", "node", "user", "handback"]
    assert (rows[-1]["job_name"], "covers only the last" in done.stderr) == ("'=1+1", True)
    text = cluster.sublet("report", "--price", "2.50").stdout
    assert all(words in text for words in ("(simulated)", "SAVED", "claim", "At 2.50 a GPU-hour"))


def test_a_cluster_that_only_observes_counts_idle_hours_but_not_while_it_is_stopped(up):
    cluster = up("--observe", gpus=1, window="0")
    cluster.until_all_harvestable()
    cluster.stop()
    stopped_at = time.time()
    cluster.start().until_all_harvestable()

    whole = cluster.json("report")["total"]
    assert (whole["harvestable_gpu_hours"] > 0, whole["lent_gpu_hours"]) == (True, 0)
    states = [it.state for it in cluster.client.transitions() if it.at < stopped_at]
    assert states[-1] == "unknown"
