"""Which programs the CUDA hold claims GPUs for, and for how long."""

import pytest

from sublet.contracts.owner_api import DeviceView
from sublet_executor.core.cuda_hold import HoldRules, Opener, is_over, needs_claim

EXECUTOR, CLAIMING = 50, 70


def named(gpus, **view):
    return {"view": DeviceView(cuda_visible_devices=gpus, **view)}


@pytest.mark.parametrize(
    ("opener", "rules", "expected"),
    [
        ({}, {}, True),
        ({"ancestors": (60, EXECUTOR, 1)}, {}, False),
        ({"is_sensor": True}, {}, False),
        ({"has_cuda": False}, {}, False),
        ({"program": "nv-hostengine"}, {}, False),
        ({"start_ticks": None}, {}, False),
        (named(" "), {}, False),
        (named("MIG-1234"), {}, False),
        (named("0,-1"), {}, True),
        ({}, {"only_named": True}, False),
        (named("1"), {"only_named": True}, True),
        # Its own claim has said which GPUs it means. The claim for a node's pods is in the name of PID 1.
        ({"ancestors": (CLAIMING, 1)}, {}, False),
        ({"ancestors": (CLAIMING, 1), **named("1")}, {}, True),
        ({"ancestors": (1,)}, {}, True),
        (named("0", slurm_job="7"), {}, False),
        (named("0", slurm_job="8"), {}, True),
        ({"has_nvml": True}, {}, True),
        ({"has_nvml": True}, {"nvml_starts_cuda": True}, False),
        ({"has_nvml": True, **named("0")}, {"nvml_starts_cuda": True}, True),
        ({}, {"nvml_starts_cuda": True}, True),
    ],
)
def test_only_an_owners_cuda_program_gets_a_claim(opener, rules, expected):
    opener = Opener(**{"number": 1, "pid": 100, "start_ticks": 5, "uid": 1000} | opener)
    rules = HoldRules(**{"only_named": False, "executor_pid": EXECUTOR} | rules)
    assert needs_claim(opener, rules, {1, CLAIMING}, {"7"}) == expected


@pytest.mark.parametrize(
    ("age", "since_first_use", "uses_every_gpu", "expected"),
    [
        (599, None, False, False),
        (601, None, False, True),
        (20, 9, False, False),
        (20, 11, False, True),
        (1, 0, True, True),
    ],
)
def test_a_claim_lasts_until_the_driver_takes_over_or_for_ten_minutes(
    age, since_first_use, uses_every_gpu, expected
):
    assert is_over(age, since_first_use, uses_every_gpu) == expected
