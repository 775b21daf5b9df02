"""Health in a running cluster."""

import signal
import sys

import pytest

import sublet
from tests.support.cluster import alive, until

QUICK = {"SUBLET_HEALTH_POLL": "0.1", "SUBLET_HEALTH_RECHECK": "0.3"}


def test_a_slow_gpu_is_quarantined_shown_everywhere_kept_across_a_restart_and_cleared_by_passes(up):
    cluster = up(gpus=3, env=QUICK)
    cluster.until_all_harvestable()
    cluster.sublet("impair", "slow", "--gpu", "1")
    done = cluster.sublet("pulse")
    assert (
        done.returncode,
        done.stdout.count("passed"),
        done.stdout.count("latency_threshold_exceeded"),
    ) == (3, 2, 1)
    fault = cluster.until_gpu(1, "quarantined", "longer than its own usual").health.quarantine
    assert fault.measured["mean_ms"] == pytest.approx(0.57, rel=0.02)
    metrics = cluster.metrics("sensor")
    assert metrics['gpu_validator_straggler_detected_total{reason="latency_threshold_exceeded"}'] == 1
    assert metrics['gpu_validator_pulse_duration_seconds_count{device="1"}'] >= 2
    assert [name for name in metrics if name.startswith("sublet_gpu_fault_measured") and "limit_ms" in name]
    past = until(lambda: (found := cluster.json("pulses"))[1:] and found)
    assert [(it["trigger"], it["outcome"]) for it in past[:2]] == [("join", "passed"), ("request", "failed")]
    assert "there is no node 'typo'" in cluster.sublet("pulses", "typo").stderr
    warned = cluster.sublet("claim", "--gpu", "1", "--", "true")
    assert (warned.returncode, "GPU 1 is quarantined (latency_threshold_exceeded" in warned.stderr) == (
        0,
        True,
    )

    cluster.stop()
    cluster.start()
    assert cluster.until_gpu(1, "quarantined").health.quarantine.since == fault.since
    assert 1 not in cluster.client.run(["true"], gpus=2).attempts[0].gpus
    cluster.sublet("impair", "none", "--gpu", "1")
    assert cluster.until_gpu(1, "harvestable").health.faults == ()


def test_a_quarantine_by_hand_evicts_at_no_cost_and_no_pass_clears_it(up):
    cluster = up(env=QUICK)
    job, pids = cluster.start_guest("first_attempt_stays")
    index = job.attempts[0].gpus[0]
    assert (
        cluster.sublet("quarantine", "set", cluster.node, "--gpu", index, "--reason", "[red]fan").returncode
        == 0
    )
    job = cluster.client.wait(job.id)
    assert (job.state, job.retries_used, [it.reason for it in job.attempts]) == (
        "succeeded",
        0,
        ["quarantined", "exited"],
    )
    assert not alive(pids[0])
    for _ in range(2):
        assert cluster.client.pulse(cluster.node, [index]).outcome == "passed"
    cluster.signal("sensor", signal.SIGKILL)
    cluster.until_gpu(index, "quarantined")
    assert "manual: [red]fan (until cleared by hand)" in cluster.sublet("health").stdout
    assert "there is no GPU 7" in cluster.sublet("quarantine", "clear", "--gpu", 7).stderr
    cluster.sublet("quarantine", "clear")
    cluster.until_all_harvestable()


def test_a_job_that_dies_of_a_hardware_fault_runs_again_and_one_that_dies_of_its_own_does_not(up, driver):
    gpus = driver(2)
    cluster = up(gpus=0, env=gpus.env | {"SUBLET_HEALTH_POLL": "1h"})

    def dies_with(xid):
        program = (
            "import os, pathlib\n"
            "if os.environ['SUBLET_ATTEMPT'] == '1':\n"
            f"    pathlib.Path('{gpus.root}/gpu' + os.environ['CUDA_VISIBLE_DEVICES'][4] + '/xid').write_text('{xid}')\n"
            "    exit(1)"
        )
        return cluster.client.run([sys.executable, "-c", program], pin="uuid")

    assert [it.reason for it in dies_with(31).attempts] == ["exited"]
    job = dies_with(79)
    assert (job.state, [it.reason for it in job.attempts]) == ("succeeded", ["quarantined", "exited"])
    assert cluster.until_gpu(job.attempts[0].gpus[0], "quarantined").reason.startswith(
        "hardware_fault: Xid 79"
    )


def test_each_passive_check_reads_the_driver(up, driver):
    cases = [
        ({"ecc_volatile": 1}, "ecc"),
        ({"ecc_lifetime": 1001}, "lifetime_ecc"),
        ({"remap_pending": 1}, "remap"),
        ({"remap_failed": 1}, "remap"),
        ({"recovery_action": 1}, "recovery"),
        ({"temperature": 71}, "temperature"),
        ({"clock_reasons": 0x88}, "slowdown"),
        ({"every_call": "error 15"}, "lost"),
        ({"clock_reasons": 0x4, "temperature": 70, "ecc_lifetime": 100, "xid": 45}, None),
    ]
    gpus = driver(len(cases))
    for index, (values, _) in enumerate(cases):
        gpus.set(index, **values)
    env = QUICK | {"SUBLET_HEALTH_COOL_DOWN": "0", "SUBLET_HEALTH_SLOWDOWN_FOR": "0"}
    cluster = up("--observe", gpus=0, env=gpus.env | env)
    until(
        lambda: (
            [(it := gpu.health.quarantine) and it.check for gpu in cluster.client.gpus()]
            == [it[1] for it in cases]
        )
    )
    healthy = cluster.until_gpu(len(cases) - 1, "harvestable").health
    assert healthy.notes == (
        "100 uncorrectable ECC errors in its lifetime",
        "the last Xid was 45, an application's fault",
    )
    # A node that only observes starts nothing, even for an admin elsewhere.
    assert (healthy.last_pulse, healthy.pulse_due) == (None, False)
    with pytest.raises(sublet.SubletError, match="runs no pulses"):
        cluster.client.pulse(cluster.node)


def test_an_owner_evicts_a_pulse_like_any_guest(up, driver):
    gpus = driver(1)
    gpus.set(0, pulse="hang")
    cluster = up(gpus=0, env=gpus.with_cupy)
    pid = int(until(lambda: [*gpus.root.glob("gpu0/compute/*_500")])[0].name.partition("_")[0])
    cluster.until_gpu(0, "leased", "running a health pulse")
    job_id = cluster.client.submit(["true"])
    assert "health pulse" in cluster.client.why(job_id).reason
    with cluster.claim():
        assert not alive(pid)
        last = until(lambda: cluster.client.gpus()[0].health.last_pulse)
        assert (last.outcome, last.detail.startswith("evicted: the owner returned")) == (
            "could_not_run",
            True,
        )
        gpus.set(0, pulse=None)
    job = cluster.client.wait(job_id)
    health = cluster.client.health().gpus[0].health
    assert (health.last_pulse.outcome, health.last_pulse.at < job.attempts[0].granted_at) == ("passed", True)


def test_require_pulse_holds_a_gpu_whose_pulse_cannot_run(up, driver):
    cluster = up(gpus=0, env=driver(1).env | {"SUBLET_HEALTH_REQUIRE_PULSE": "true"})
    cluster.until_gpu(0, "idle", "the last could not run: CuPy is not installed")
    assert "health.require_pulse" in cluster.client.why(cluster.client.submit(["true"])).reason


def test_observe_mode_shows_a_fault_and_lends_all_the_same(up):
    cluster = up(gpus=1, env=QUICK | {"SUBLET_HEALTH_MODE": "observe"})
    cluster.sublet("impair", "ecc")
    until(lambda: "not enforced: pre_flight_failure" in cluster.sublet("gpus").stdout)
    assert cluster.client.run(["true"]).state == "succeeded"


def test_one_bad_threshold_does_not_take_a_fleet_out_and_only_an_admin_gives_orders(fleet):
    site = fleet(nodes=("n1", "n2"))
    site.start_broker("b1")
    site.start_scheduler()
    for name in ("n1", "n2"):
        site.start_node(name, health_idle_temp_max=30, health_cool_down=0, health_poll=0.1)
    until(
        lambda: [[it.enforced for it in gpu.health.faults] for gpu in site.client().gpus()] == [[False]] * 4
    )
    site.until_harvestable(4)
    assert "only an admin" in site.sublet("quarantine", "set", "n1", user="alice").stderr
    site.client().quarantine("n2", [1])
    site.until_harvestable(3)


def test_health_is_checked_with_lending_off_and_no_broker(fleet):
    site = fleet()
    site.start("n1", "node", "--simulate", 2, state=site.folder / "n1", health_pulse=True)
    with sublet.Client(state=site.folder / "n1") as client:
        until(lambda: all(gpu.health.last_pulse for gpu in client.health().gpus))
        assert client.pulse().outcome == "passed"
