"""How often the verdict is wrong, on generated timings. docs/health.md states the noise model, and the rates."""

import os
import random

import pytest

from sublet.contracts.health import Conditions, GpuPulse, Run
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
