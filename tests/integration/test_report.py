"""The report, against a script that reads the clock for itself."""

import csv
import io
import time

import msgspec
import pytest
from msgspec.structs import replace

from sublet.contracts.accounting import Use
from sublet.contracts.base import encode
from sublet.contracts.scheduler_api import Uses
from tests.support.cluster import SUBLET, until
from tests.support.released import Released

WORK = 'date +%s.%N; sleep "$0"; date +%s.%N'


def agrees(hours, least_seconds, most_seconds):
    """The script reads the clock on both sides of each change, so a slow machine widens only the bounds."""
    return 0.98 * least_seconds <= hours * 3600 <= 1.02 * most_seconds


def test_the_hours_agree_with_a_script_within_2_percent(up):
    cluster = up(gpus=3, window="0")
    client = cluster.client

    def work(seconds, gpus):
        before = time.time()
        job = client.run(["sh", "-c", WORK, str(seconds)], gpus=gpus)
        most = time.time() - before
        start, end = map(float, cluster.output(job.id).split()[:2])
        return gpus * (end - start), gpus * most

    cluster.until_all_harvestable()
    began = time.time()
    evicted = client.submit(["sh", "-c", WORK, "600"], name="=1+1", requeue=False)
    running_from = float(until(lambda: cluster.output(evicted)))
    first = work(2, gpus=2)
    gpus, asked_at = client.job(evicted).attempts[0].gpus, time.time()
    with cluster.claim(gpus):
        held_from = time.time()
        cluster.until_gpu(gpus[0], "claimed")
        seen_from = time.time()
        second = work(1, gpus=1)
        held_until = time.time()
    cluster.until_all_harvestable()
    back_at = time.time()
    until(lambda: client.transitions()[-1].state == "harvestable", "the last event")
    handback_seconds = until(lambda: client.job(evicted).attempts[0].handback_seconds)

    report = client.report(within_seconds=time.time() - began, price=2.5)
    whole = 3 * (report.until - report.since)
    idle = whole - (back_at - asked_at), whole - (held_until - seen_from)
    useful = first[0] + second[0], first[1] + second[1]
    wasted = asked_at - max(running_from, report.since), held_from - began
    for it in (report.total, *report.nodes):
        assert agrees(it.idle_gpu_hours, *idle)
        assert agrees(it.harvestable_gpu_hours, *idle)
    for it in (report.total, *report.nodes, *report.users):
        assert agrees(it.useful_gpu_hours, *useful)
        assert agrees(it.wasted_gpu_hours, *wasted)
        assert it.lent_gpu_hours == pytest.approx(it.useful_gpu_hours + it.wasted_gpu_hours)
        assert it.useful_value == pytest.approx(2.5 * it.useful_gpu_hours)
    assert [(it.job_id, it.signal, it.seconds) for it in report.handbacks] == [
        (evicted, "claim", handback_seconds)
    ]

    done = cluster.sublet("report", "--csv")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [it["kind"] for it in rows] == ["total", "node", "user", "handback"]
    assert (rows[-1]["job_name"], "covers only the last" in done.stderr) == ("'=1+1", True)
    text = cluster.sublet("report", "--price", "2.50").stdout
    assert all(words in text for words in ("(simulated)", "SAVED", "claim", "At 2.50 a GPU-hour"))


@pytest.mark.http
def test_a_cluster_that_only_observes_counts_idle_hours_but_not_while_it_is_stopped(up):
    cluster = up("--observe", gpus=1, window="0")
    cluster.until_all_harvestable()
    cluster.stop()
    stopped_at = time.time()
    again = cluster.process = cluster.spawn(SUBLET, "up", "--observe", "--simulate", "1")
    link = next(line for line in again.stdout if "In a browser" in line).split()[-1]
    assert link.endswith(f"/#token={cluster.connect['token']}")

    whole = cluster.json("report")["total"]
    assert (whole["harvestable_gpu_hours"] > 0, whole["lent_gpu_hours"]) == (True, 0)
    states = [it.state for it in cluster.client.transitions() if it.at < stopped_at]
    assert states[-1] == "unknown"
    cluster.stop()


def test_the_time_between_a_crash_and_the_restart_is_not_idle(up):
    cluster = up("--observe", gpus=1, window="0")
    cluster.until_all_harvestable()
    until((cluster.state / "node/watching").exists)
    cluster.keep_down("sensor")
    down_at = time.time()
    cluster.let_recover()
    events = until(
        lambda: len(found := cluster.client.transitions()) >= 3 and found[-1].at > down_at and found
    )
    cluster.until_all_harvestable()
    (gap,) = [it for it in events if it.state == "unknown"]
    back_at = events[events.index(gap) + 1].at
    report = cluster.client.report()
    unwatched = report.until - (events[0].at - events[0].idle_seconds) - report.total.idle_gpu_hours * 3600
    assert (gap.at < down_at, unwatched > back_at - down_at - 0.001) == (True, True)


def assert_lent_hours_are_idle_ones(report):
    assert report.total.lent_gpu_hours > 0
    for it in (report.total, *report.nodes):
        assert it.lent_gpu_hours <= it.harvestable_gpu_hours <= it.idle_gpu_hours


def test_lent_hours_are_idle_ones_while_the_node_is_silent_and_after_a_restore(up):
    old = up(gpus=1, window="0")
    old.client.run(["sleep", "3"])
    old.keep_down("sensor")
    old.until_gpu(0, "unknown")
    silent = old.client.report()
    old.let_recover()
    assert old.sublet("backup", old.folder / "saved.gz").returncode == 0
    old.stop()
    new = up(gpus=1, window="1h")
    assert new.sublet("restore", old.folder / "saved.gz").returncode == 0
    restored = until(lambda: (it := new.client.report()).users and it)
    assert restored.total.lent_gpu_hours == silent.total.lent_gpu_hours
    assert_lent_hours_are_idle_ones(silent)
    assert_lent_hours_are_idle_ones(restored)


def test_an_attempt_lost_in_a_crash_did_not_run_while_the_node_was_down(up):
    cluster = up(gpus=1, window="0")
    job_id = cluster.client.submit(["sleep", "170"], requeue=False)
    cluster.until_job(job_id, lambda job: job.state == "running")
    until((cluster.state / "node/watching").exists)
    cluster.keep_down("executor", "sensor")
    down_at = time.time()
    cluster.let_recover()
    attempt = cluster.until_ended(job_id)
    back = until(
        lambda: [it for it in cluster.client.transitions() if it.at > down_at and it.state == "harvestable"]
    )
    report = cluster.client.report()
    most = down_at - attempt.started_at + max(attempt.ended_at - back[0].at, 0)
    assert (attempt.status, report.total.wasted_gpu_hours * 3600 <= most) == ("lost", True)


def test_the_released_client_reads_todays_uses_and_today_reads_the_released_ones(tmp_path):
    use = Use("1", None, 1, "alice", "n", (0,), 100, 120, "evicted", "claim", 0.5, saved_at=118, lost=True)
    echo = """
import msgspec, sys
from sublet.contracts.api import Uses
print(msgspec.json.encode(msgspec.json.decode(sys.argv[1], type=Uses)).decode())
"""
    echoed = Released(tmp_path).run_python(echo, encode(Uses((use,))).decode())
    assert msgspec.convert(echoed, Uses).uses == (replace(use, saved_at=None, lost=False),)
