"""The verdict's fixed limits, and how often it is wrong on generated timings. docs/health.md has the noise model."""

import os
import random
from itertools import permutations

import pytest

from sublet.contracts.health import Conditions, Copy, GpuPulse, Run
from sublet_sensor.health.pulse_checks import PulseChecks, summary
from sublet_sensor.pulse.protocol import Measurements
from tests.support.health import health_rules

H100 = Conditions(model="NVIDIA H100")
RULES = health_rules()
SCALE = int(os.environ.get("VERDICT_SCALE", "1"))


def process(dice, gpus, runs):
    """`gpus` has each one's usual time, and its chance of stalling in a pass."""
    found = Measurements(conditions=dict.fromkeys(gpus, H100))
    for uuid, (usual_ms, stall) in gpus.items():
        today = usual_ms * dice.lognormvariate(0, 0.015)
        passes = [today * dice.lognormvariate(0, 0.02) for _ in range(5 * runs)]
        passes[0] *= dice.uniform(1.5, 10)  # as if the warm-up had done nothing
        passes = [it * dice.uniform(1.2, 3) if dice.random() < 0.005 else it for it in passes]
        passes = [it * dice.uniform(2, 8) if dice.random() < stall else it for it in passes]
        found.runs[uuid] = tuple(Run(passes_ms=tuple(passes[at : at + 5])) for at in range(0, 5 * runs, 5))
    return found


def failures(dice, count, with_past, slower=1.0, stall=0.0):
    """Which GPUs of one node fail one pulse. Only GPU 0 is made slower, or to stall."""
    gpus = {str(index): (0.38 * dice.lognormvariate(0, 0.015), 0) for index in range(count)}
    past = process(dice, gpus, RULES.runs)
    judge = PulseChecks(RULES, {uuid: [summary(H100, past.runs[uuid])] * with_past for uuid in gpus})
    gpus["0"] = gpus["0"][0] * slower, stall
    first = process(dice, gpus, RULES.runs)
    second = process(dice, gpus, 2 * RULES.runs) if judge.suspects(first) else None
    blanks = (GpuPulse(index=0, uuid=uuid, outcome="could_not_run") for uuid in gpus)
    return [judge.verdict(blank, first, second).outcome == "failed" for blank in blanks]


NODES = pytest.mark.parametrize(("count", "with_past"), [(1, True), (2, False), (4, True)])


@NODES
def test_under_one_healthy_pulse_in_a_thousand_is_a_quarantine(count, with_past):
    dice = random.Random(1)
    found = [it for _ in range(3000 * SCALE // count) for it in failures(dice, count, with_past)]
    print(f"{sum(found)} false in {len(found)}")
    assert sum(found) < len(found) / 1000


@NODES
@pytest.mark.parametrize("fault", [{"slower": 1.25}, {"stall": 0.2}], ids=["slow", "stalling"])
def test_99_in_100_bad_gpus_are_caught_by_one_pulse(count, with_past, fault):
    dice = random.Random(2)
    found = [failures(dice, count, with_past, **fault)[0] for _ in range(400 * SCALE)]
    print(f"{sum(found)} caught in {len(found)}")
    assert sum(found) >= 0.99 * len(found)


def first_pulse(runs, copies=(), conditions=H100, count=1, **settings):
    """The reason why each GPU fails a pulse that has no history, or None."""
    uuids = [str(index) for index in range(count)]
    found = Measurements(
        conditions=dict.fromkeys(uuids, conditions), runs=dict.fromkeys(uuids, tuple(runs)), copies=[*copies]
    )
    judge = PulseChecks(health_rules(**settings), dict.fromkeys(uuids, ()))
    blanks = (GpuPulse(index=0, uuid=uuid, outcome="could_not_run") for uuid in uuids)
    return [judge.verdict(blank, found, found).reason for blank in blanks]


@pytest.mark.parametrize(
    ("reasons", "reason"),
    [
        ([0x4] * 5, None),
        ([0x2] * 5, None),
        ([0x4, 0, 0, 0x1, 0], None),
        ([0] * 5, "clock_degraded"),
        ([None] * 5, "clock_degraded"),
        ([0x44] * 5, "clock_degraded"),
    ],
)
def test_a_low_clock_is_no_fault_when_only_a_cap_holds_it_down(reasons, reason):
    runs = [Run(passes_ms=(1.8,) * 5, sm_clock_mhz=960, clock_reasons=it, ideal_ms=1.2) for it in reasons]
    assert first_pulse(runs, conditions=Conditions(model="NVIDIA L4", max_sm_clock_mhz=2040)) == [reason]


def test_a_lone_gpus_first_pulse_is_held_to_what_its_cores_can_do_unless_a_limit_is_set():
    def verdict(ms, **settings):
        return first_pulse([Run(passes_ms=(ms,) * 5, ideal_ms=0.26)] * 5, **settings)

    assert (verdict(1), verdict(1.1)) == ([None], ["latency_threshold_exceeded"])
    assert verdict(1.1, pulse_threshold_ms=35) == [None]


def with_copies(count, copy, **settings):
    copies = (Copy(source=str(a), target=str(b), **copy({a, b})) for a, b in permutations(range(count), 2))
    return first_pulse([Run(passes_ms=(0.4,) * 5)] * 5, copies, count=count, **settings)


@pytest.mark.parametrize(
    ("speed", "link", "direct", "settings", "passes"),
    [
        (3, 3.9, True, {}, True),
        (3, 31.5, False, {}, True),
        (3, None, False, {}, True),
        (3, 31.5, True, {}, False),
        (3, None, True, {}, False),
        (1, 31.5, False, {}, False),
        (3, 3.9, True, {"p2p_min_gbs": 5}, False),
    ],
)
def test_a_copy_is_held_to_what_its_link_can_carry_unless_a_limit_is_set(
    speed, link, direct, settings, passes
):
    """NVIDIA/nccl#1127"""
    copy = {"gb_per_second": speed, "pcie_gb_per_second": link, "peer_access": direct}
    assert with_copies(2, lambda _: copy, **settings) == [None if passes else "interconnect_degraded"] * 2


@pytest.mark.parametrize(("link", "reason"), [(7.9, None), (31.5, "interconnect_degraded")])
def test_a_gpu_in_a_narrow_slot_may_be_slower_than_its_siblings(link, reason):
    def copy(ends):
        speed, carries = (6, link) if 0 in ends else (25, 31.5)
        return {"gb_per_second": speed, "pcie_gb_per_second": carries, "peer_access": True}

    assert with_copies(4, copy) == [reason, None, None, None]
