"""Passive checks, the pulse's schedule, and quarantine."""

from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from sublet import SubletError
from sublet.config.schema import Config, Node
from sublet.contracts.base import encode
from sublet.contracts.health import Conditions, Vitals
from sublet.contracts.health_api import ClearQuarantine, RequestPulse
from sublet.contracts.sensor_link import Guest, PulseEnded
from sublet_sensor.drivers.interface import Process
from sublet_sensor.health.saved_health import Saved, SavedHealth
from sublet_sensor.pulse.protocol import Began, Tried
from tests.support.health import EMPTY, Host
from tests.support.samples import GIB, at

IN_USE = replace(
    EMPTY, processes=(Process(pid=7, memory_bytes=GIB),), memory_used_bytes=GIB, utilization_pct=90
)
LENT = "harvestable"


def settled(**options):
    host = Host(**options).wait(6)
    assert (set(host.states), [it.trigger for it in host.pulses]) == ({LENT}, ["join"])
    host.pulses.clear()
    return host


def test_the_published_case_of_variation_fails_as_high_variance():
    host = Host(count=1, model="NVIDIA A100-SXM4-80GB")
    host.passes = [[25.488] * 4 + [193.048]]
    (result,) = host.wait(3).pulses[0].gpus
    assert (result.mean_ms, result.cv) == (pytest.approx(59), pytest.approx(1.136))
    assert (host.states, bool(result.confirming_runs)) == (["high_variance"], True)
    assert "1.136 around 59 ms" in host.gpu().reason


def test_the_published_case_of_lifetime_errors_fails_before_any_pulse():
    host = Host(count=1, model="NVIDIA A100-SXM4-80GB")
    host.set(0, ecc_lifetime=1001)
    assert (host.wait(1000).states, host.pulses) == (["pre_flight_failure"], [])
    assert host.gpu().health.quarantine.measured == {"errors": 1001, "limit_errors": 100}
    host.tracker.handle(ClearQuarantine(), at(host.clock))
    assert host.wait(10).states == [LENT]
    host.set(0, ecc_lifetime=1002)
    assert host.wait(1).states == ["pre_flight_failure"]


@pytest.mark.parametrize(
    ("model", "limit"), [("H100 PCIe", 35), ("H200", 35), ("A100-SXM4", 100), ("GB200", 15), ("A10", 500)]
)
def test_each_model_has_its_published_limit(model, limit):
    host = Host(model=f"NVIDIA {model}", check_siblings=False)
    host.passes = [[limit * 0.99] * 5, [limit * 1.01] * 5]
    assert host.wait(6).states == [LENT, "latency_threshold_exceeded"]


@pytest.mark.parametrize(
    "vitals", [{"xids": (13, 31, 43, 45, 68)}, {"clock_reasons": 0x4}, {"clock_reasons": 0x20}]
)
def test_an_applications_xid_or_a_software_cap_is_no_fault(vitals):
    """NVIDIA/NVSentinel#911, NVIDIA/DCGM#285"""
    host = settled()
    host.set(0, **vitals)
    assert (host.wait(600).states, host.pulses) == ([LENT] * 2, [])


@pytest.mark.parametrize("xid", [109, 74, 144, 149])
def test_an_unknown_xid_or_one_of_nvlinks_gets_a_pulse_before_the_next_guest(xid):
    """leptonai/gpud#1160"""
    host = settled()
    host.set(0, xids=(xid,))
    assert (host.wait(3).states, [it.trigger for it in host.pulses]) == ([LENT] * 2, ["event"])


def test_a_contained_error_clears_by_passes_and_another_waits_for_a_reset():
    """NVIDIA/gpu-operator#1065"""
    host = settled()
    host.set(0, ecc_volatile=1, ecc_lifetime=1, xids=(94,))
    host.set(1, ecc_volatile=1, ecc_lifetime=1, xids=(95,))
    assert LENT not in host.wait(1).states
    assert host.wait(1000).states == [LENT, "pre_flight_failure"]
    host.set(1, ecc_volatile=0)
    assert host.wait(1).states[1] == "pre_flight_failure"
    assert host.wait(400).states == [LENT] * 2


def test_a_power_brake_counts_only_when_it_lasts():
    """NVIDIA/NVSentinel#1666"""
    host = settled()
    for bits in [0x88, 0x88, 0x1] * 5:
        host.set(0, clock_reasons=bits)
        assert host.wait(20).states[0] == LENT
    host.set(0, clock_reasons=0x88)
    assert (host.wait(62).states[0], "power brake" in host.gpu().reason) == ("hardware_slowdown", True)


def test_heat_is_a_fault_only_after_the_cool_down():
    host = settled()
    host.samples[0] = IN_USE
    host.set(0, temperature_c=83)
    assert host.wait(600).states[0] == "busy"
    host.samples[0] = EMPTY
    assert [host.wait(299).states[0], host.wait(3).states[0]] == [LENT, "pre_flight_failure"]


@pytest.mark.parametrize(
    "sample",
    [
        replace(EMPTY, mig=True, processes=None, utilization_pct=None, memory_used_bytes=None),
        replace(IN_USE, compute_mode="exclusive", utilization_pct=0),
        "the driver says: Unknown Error",
    ],
)
def test_a_gpu_that_may_be_at_work_is_not_too_hot(sample):
    host = settled()
    host.samples[0] = sample
    host.set(0, temperature_c=83)
    assert host.wait(600).gpu().health.faults == ()
    host.samples[0] = EMPTY
    assert [host.wait(299).states[0], host.wait(3).states[0]] == [LENT, "pre_flight_failure"]


def test_a_fault_that_needs_a_person_outlasts_the_reading_that_showed_it():
    host = settled()
    host.set(0, sram_threshold_exceeded=True)
    host.wait(1).set(0, sram_threshold_exceeded=None)
    assert host.wait(1000).states[0] == "pre_flight_failure"


def test_a_card_that_reports_nothing_is_lent_and_says_what_was_not_checked():
    host = Host(count=1)
    host.vitals = [Vitals()]
    host.set = lambda *_, **__: None
    assert host.wait(6).states == [LENT]
    assert host.gpu().health.notes == (
        "not reported, so not checked: ECC, row remapping, Xids, temperature, slowdowns",
    )


def test_utilization_stuck_at_100_gets_one_pulse_which_frees_the_gpu():
    """Datura-ai/lium-io#1142"""
    host = settled()
    host.samples[0] = replace(EMPTY, utilization_pct=100)
    assert (host.wait(100).states[0], [it.trigger for it in host.pulses]) == ("busy", ["event"])
    host.samples[0] = EMPTY
    assert host.wait(7).states[0] == LENT


def test_no_pulse_touches_a_gpu_in_use_or_claimed():
    host = Host(count=3)
    host.samples[0] = IN_USE
    host.hold(claimed={"GPU-1": "claimed by olga"})
    host.hold = lambda *guests: Host.hold(host, *guests, claimed={"GPU-1": "claimed by olga"})
    host.wait(10).tracker.handle(RequestPulse("r"), at(host.clock))
    assert [[gpu.outcome for gpu in it.gpus] for it in host.wait(10).pulses] == [
        ["passed"],
        ["could_not_run", "could_not_run", "passed"],
    ]


def test_pulses_come_on_schedule_and_after_a_boot_but_not_after_a_restart():
    host = settled(interval=100)
    assert [it.trigger for it in host.wait(250).pulses] == ["schedule"] * 2
    assert Host(kept=host.tracker.kept, clock=host.clock).wait(20).pulses == []
    assert [it.trigger for it in Host(kept=host.tracker.kept, boot="next").wait(20).pulses] == ["boot"]


def test_a_gpu_with_no_siblings_is_judged_by_its_own_past_which_a_slow_decline_does_not_move():
    host = settled(count=1, interval=10)
    host.wait(60)
    for step in range(1, 11):
        host.passes = [[0.4 * 1.02**step] * 5]
        assert (host.wait(14).states == [LENT]) == (1.02**step < 1.15)


def test_a_fault_clears_only_after_two_passes_in_a_row():
    host, slow, usual = settled(interval=300), [0.5] * 5, [0.4] * 5
    seen = []
    for host.passes[1] in (slow, usual, slow, usual, usual):
        count = len(host.pulses)
        while not any(gpu.index == 1 for it in host.pulses[count:] for gpu in it.gpus):
            host.wait(1)
        seen.append(host.states[1] == LENT)
    assert seen == [False, False, False, False, True]


def test_a_bad_link_is_put_down_to_the_gpu_that_all_its_copies_share():
    host = settled(count=4, interval=10)
    host.speed = lambda *ends: 37 if 2 in ends else 370
    assert host.wait(15).states == [LENT, LENT, "interconnect_degraded", LENT]


def with_a_bad_link_mended(count):
    host = settled(count=count)
    host.speed = lambda *ends: 37 if 0 in ends else 370
    host.tracker.handle(RequestPulse("r"), at(host.clock))
    assert host.wait(5).states[0] == "interconnect_degraded"
    host.speed = lambda *ends: 370
    return host


def test_a_mended_link_clears_though_its_other_ends_are_free_only_between_jobs():
    host = with_a_bad_link_mended(3)
    jobs = [Guest(lease_id=f"l{n}", job_id="j", gpus=(f"GPU-{n}",), phase="running") for n in (1, 2)]
    for _ in range(2):
        host.hold = lambda *guests: Host.hold(host, *guests, *jobs)
        host.hold()
        assert host.wait(400).states[0] == "interconnect_degraded"
        del host.hold
        host.hold()
        host.wait(2)
    assert host.states == [LENT] * 3


def test_a_bad_link_clears_when_the_gpu_at_its_other_end_has_been_replaced():
    old = with_a_bad_link_mended(2)
    host = Host(kept=old.tracker.kept, boot="next", clock=old.clock)
    host.answer(1, "GPU-01")
    assert host.wait(700).states == [LENT] * 2


def hanging_on_gpu_0(start):
    output = encode(Began("GPU-0", Conditions())).decode()
    return PulseEnded(lease_id=start.lease_id, reason="exited", detail="", exit_code=142, output=output)


def test_a_gpu_that_only_the_confirming_process_reached_is_judged_too():
    host = settled(interval=10)
    host.passes[1] = [0.8] * 5
    troubles = [hanging_on_gpu_0]
    host.run = lambda start: troubles.pop()(start) if troubles else Host.run(host, start)
    assert host.wait(8).states == [LENT, "latency_threshold_exceeded"]
    assert [[gpu.outcome for gpu in it.gpus] for it in host.pulses] == [
        ["passed", "could_not_run"],
        ["passed", "failed"],
    ]


def test_a_gpu_whose_hang_is_no_fault_does_not_keep_the_others_from_their_pulse():
    host = settled(check_completion=False, interval=10)
    host.run = lambda start: hanging_on_gpu_0(start) if "GPU-0" in start.gpus else Host.run(host, start)
    assert (host.wait(8).states, [it.outcome for it in host.pulses]) == (
        [LENT] * 2,
        ["could_not_run", "passed"],
    )


def test_a_pulse_that_hangs_and_will_not_die_needs_no_second_process():
    host = Host(check_siblings=False)

    def hang(start):
        stuck = Guest(lease_id="p", job_id="pulse", gpus=start.gpus, phase="stopping", pulse=True, stuck=True)
        host.hold(stuck)
        return replace(hanging_on_gpu_0(start), reason="time_limit", exit_code=None)

    host.run = hang
    assert host.wait(10).states == ["pulse_error", "quarantined"]
    assert host.gpu(1).health.faults == ()


@pytest.mark.parametrize("reason", ["over_limit", "wrong_gpu", "refused"])
def test_a_pulse_that_is_stopped_every_time_does_not_withhold_a_gpu_for_ever(reason):
    host = Host()
    host.run = lambda start: PulseEnded(lease_id=start.lease_id, reason=reason, detail="")
    assert (host.wait(200).states, len(host.pulses)) == ([LENT] * 2, 3)


@pytest.mark.parametrize(("settings", "state"), [({}, LENT), ({"require_pulse": True}, "idle")])
def test_a_pulse_that_times_out_at_start_up_blames_no_gpu(settings, state):
    host = Host(**settings)
    host.run = lambda start: PulseEnded(lease_id=start.lease_id, reason="exited", detail="", exit_code=142)
    assert (host.wait(200).states, [it.outcome for it in host.pulses]) == ([state] * 2, ["could_not_run"])
    assert host.gpu().health.last_pulse.detail == "its process timed out at start-up"


@pytest.mark.parametrize(
    ("switch", "vitals"),
    [
        ("ecc", {"ecc_volatile": 1}),
        ("lifetime_ecc", {"ecc_lifetime": 101}),
        ("remap", {"remap_failed": True}),
        ("xid", {"xids": (79,)}),
        ("recovery", {"recovery_action": 1}),
        ("temperature", {"temperature_c": 90}),
        ("slowdown", {"clock_reasons": 0x40}),
    ],
)
def test_each_check_has_its_own_switch(switch, vitals):
    for on in (True, False):
        host = Host(count=1, cool_down=1, slowdown_for=1, **{f"check_{switch}": on})
        host.set(0, **vitals)
        assert [it.check for it in host.wait(9).gpu().health.faults] == [switch] * on


def test_the_breaker_overrules_a_threshold_but_never_the_hardwares_own_word():
    host = settled(cool_down=0)
    host.set(0, temperature_c=71)
    host.set(1, xids=(79,))
    host.tracker.overruled = frozenset(["temperature", "xid"])
    assert host.wait(10).states == [LENT, "hardware_fault"]
    host.tracker.overruled = frozenset()
    assert host.wait(1).states == ["pre_flight_failure", "hardware_fault"]


def restarted(host, **options):
    return Host(kept=host.tracker.kept, clock=host.clock, **options)


def test_a_gpu_that_the_driver_will_not_name_keeps_its_faults_however_long_that_lasts():
    old = settled()
    old.set(1, xids=(79,))
    host = restarted(old.wait(1), boot="next", hung=[1])
    assert (host.wait(5).tracker.checked, host.wait(1).tracker.checked) == (False, True)
    assert (host.wait(1000).states, host.gpu(1).uuid) == ([LENT, "hardware_fault"], "unknown-1")
    assert host.answer(1).wait(310).states == [LENT] * 2


def test_clearing_a_gpu_that_the_driver_will_not_name_lasts():
    old = Host()
    old.set(1, ecc_lifetime=500)
    host = restarted(old.wait(1), hung=[1]).wait(6)
    host.tracker.handle(ClearQuarantine((1,)), at(host.clock))
    assert (host.wait(1).states[1], host.gpu(1).reason) == ("unknown", "the driver has stopped answering")
    for it in (restarted(host), host.answer(1)):
        it.set(1, ecc_lifetime=500)
        assert it.wait(7).states == [LENT] * 2


def test_clearing_a_lost_gpu_that_never_had_a_name_outlasts_a_restart():
    def lost(host):
        host.tracker.observe(1, None, at(host.clock), lost=True, detached=False)
        return host

    host = lost(Host(hung=[1]))
    assert host.states[1] == "hardware_fault"
    host.tracker.handle(ClearQuarantine(), at(host.clock))
    assert lost(restarted(host, hung=[1])).states[1] == "unknown"
    assert sorted(host.answer(1).wait(1).tracker.kept) == ["GPU-0", "GPU-1"]


def test_a_fault_stays_with_its_card_when_that_is_moved_or_replaced():
    old = Host()
    old.set(1, remap_failed=True)
    old.wait(1)
    moved = restarted(old, boot="next", hung=[0, 1]).wait(6).answer(0, "GPU-1")
    assert moved.wait(1).states == ["pre_flight_failure", "unknown"]
    replaced = restarted(old, boot="next").answer(1, "GPU-01").wait(1)
    assert restarted(replaced, hung=[1]).wait(6).states == [LENT, "unknown"]


def test_stored_health_opens_whole_and_a_damaged_or_newer_file_is_never_overwritten(tmp_path):
    config, file = Config(node=Node(directory=str(tmp_path))), tmp_path / "health.json"
    stored = (Path(__file__).parents[1] / "stored/v1/health.json").read_bytes()
    file.write_bytes(stored)
    kept = SavedHealth(config).saved
    assert msgspec.json.decode(encode(Saved(kept))) == msgspec.json.decode(stored)
    assert Host(kept=kept, boot="next").wait(6).states == ["manual", LENT]
    unknown_values = [stored.replace(known, b'"new"') for known in (b'"manual"', b'"person"')]
    newer = [(data, "newer Sublet") for data in (b'{"v": 2}', *unknown_values)]
    for data, advice in ((stored[:50], "delete it"), *newer):
        file.write_bytes(data)
        with pytest.raises(SubletError, match=advice):
            SavedHealth(config)


@pytest.mark.parametrize("reason", ["exited", "owner_resumed"])
def test_a_gpu_on_which_cuda_cannot_start_is_not_lent_until_it_can_even_after_a_restart(reason):
    def no_cuda(start):
        output = encode(Tried("GPU-0", "no CUDA")).decode()
        return PulseEnded(lease_id=start.lease_id, reason=reason, detail="", exit_code=0, output=output)

    old = settled(count=1, interval=10)
    old.run = no_cuda
    assert (old.wait(3000).states, old.gpu().reason, old.gpu().health.faults) == (["unknown"], "no CUDA", ())
    host = restarted(old, count=1, interval=0)
    host.run = no_cuda
    assert host.wait(7).states == ["unknown"]
    del host.run
    assert host.wait(10).states == [LENT]


@pytest.mark.parametrize("fail", ["hang", "error"])
def test_a_gpu_that_cannot_be_read_has_no_temperature(fail):
    host = settled()
    if fail == "hang":
        host.hung.add(0)
    else:
        host.samples[0] = "the driver says: Unknown Error"
    assert [host.wait(6).gpu(index).health.temperature_c for index in (0, 1)] == [None, 35]


def test_a_gpu_that_is_not_the_nodes_own_gets_no_pulse_even_on_request():
    host = Host()
    host.clocks[1].excluded = "not ours"
    host.wait(6).tracker.handle(RequestPulse("r"), at(host.clock))
    results = [[(gpu.index, gpu.outcome) for gpu in it.gpus] for it in host.wait(6).pulses]
    assert results == [[(0, "passed")], [(0, "passed"), (1, "could_not_run")]]
    assert (host.states, host.gpu(1).health.pulse_due) == ([LENT, "busy"], False)
