"""`sublet pulse` with no node running: the pulse's real workload, on NumPy and the stand-in driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import SUBLET, guest, until
from tests.support.needs import need

# The command starts a sensor and an executor of its own.
pytestmark = pytest.mark.cluster

REAL_CUPY = Path(sys.prefix, "cupy")
BIND_CALLS = """
import functools, inspect, json, sys
import cupy
assert "status" in dir(cupy.cuda.runtime.CUDARuntimeError(0)) and issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
assert "ptr" in dir(cupy.cuda.MemoryPointer) and "data" in dir(cupy.ndarray)

def signature(function):
    try:
        return inspect.signature(function)
    except ValueError:  # Cython gives it as the docstring's first line, with C types
        words = function.__doc__.partition("(")[2].partition(")")[0].split(",")
        names = [word.partition("=")[0].split()[-1] + "=None" * ("=" in word) for word in words if word]
        return inspect.signature(eval(f"lambda {','.join(names)}: None"))

assert [*signature(cupy.cuda.runtime.memcpyPeer).parameters] == ["dst", "dstDevice", "src", "srcDevice", "size"]
for name, count, keywords in map(json.loads, sys.stdin):
    found = functools.reduce(getattr, name.split("."), cupy)
    if callable(found) and not name.endswith("__"):
        signature(found).bind(*[None] * (count - inspect.isclass(found)), **dict.fromkeys(keywords))
"""


def pulse(env, *flags):
    done = subprocess.run(
        [SUBLET, "pulse", "--json", *flags], env=os.environ | env, capture_output=True, text=True
    )
    return done.returncode, json.loads(done.stdout)


def verdicts(evidence):
    return [gpu["reason"] or gpu["outcome"] for gpu in evidence["gpus"]]


def test_evidence_is_written_with_no_cluster_and_every_call_fits_the_real_cupy(driver):
    gpus = driver(2)
    gpus.set(0, serial="1654321")
    code, evidence = pulse(gpus.with_cupy, "--runs", "10")
    assert (code, evidence["v"], verdicts(evidence)) == (0, 1, ["passed", "passed"])
    first = evidence["gpus"][0]
    assert (first["serial"], first["conditions"]["driver"], first["vitals"]["temperature_c"]) == (
        "1654321",
        "580.65.06",
        33,
    )
    # None of the slow first products is among the timed ones.
    assert [run["passes_ms"] for run in first["runs"]] == [[pytest.approx(0.4)] * 5] * 10
    assert (first["sm_clock_mhz"], first["limits"]["published_mean_ms"], first["skipped"]) == (1980, 35, [])
    assert [(copy["intact"], copy["peer_access"]) for copy in first["copies"]] == [(True, True)] * 2

    need(REAL_CUPY.exists(), f"needs CuPy itself: pip install --target {REAL_CUPY} cupy-cuda12x")
    calls = (gpus.root / "calls").read_text()
    assert len(calls.splitlines()) == 15
    env = os.environ | {"PYTHONPATH": str(REAL_CUPY)}
    subprocess.run([sys.executable, "-c", BIND_CALLS], input=calls, text=True, env=env, check=True)


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ({"product_ms": 0.5}, "latency_threshold_exceeded"),
        ({"clock": 900}, "clock_degraded"),
        ({"pulse": "wrong"}, "wrong_result"),
        ({"pulse": "error"}, "pulse_error"),
        ({"pulse": "hang"}, "pulse_error"),
    ],
)
def test_a_bad_gpu_fails_after_a_second_process_and_its_sibling_passes(driver, trouble, reason):
    gpus = driver(2)
    gpus.set(1, **trouble)
    env = {"SUBLET_HEALTH_CHECK_COPY": "false"} | (
        {"SUBLET_HEALTH_PULSE_TIMEOUT": "6"} if "hang" in trouble.values() else {}
    )
    code, evidence = pulse(gpus.with_cupy | env)
    assert (code, verdicts(evidence)) == (3, ["passed", reason])
    assert len(evidence["gpus"][0]["confirming_runs"]) == 10


def test_a_copy_that_delivers_one_wrong_byte_fails_both_ends(driver):
    gpus = driver(2)
    gpus.set(1, pulse="bad_copy")
    assert verdicts(pulse(gpus.with_cupy)[1]) == ["wrong_result"] * 2


def test_a_pulse_that_cannot_run_is_neither_a_pass_nor_a_failure(driver):
    gpus = driver(2)
    gpus.set(1, ecc_lifetime=1001)
    code, evidence = pulse(gpus.env, "--gpu", "0")
    assert (code, verdicts(evidence)) == (4, ["could_not_run"])
    assert (
        evidence["gpus"][0]["detail"]
        == "CuPy is not installed; install Sublet with its extra cuda12 or cuda13"
    )

    gpus.set(0, cuda_pci="0000:99:00.0")
    code, evidence = pulse(gpus.with_cupy)
    assert (code, verdicts(evidence)) == (3, ["could_not_run", "pre_flight_failure"])
    assert "is at 0000:99:00.0" in evidence["gpus"][0]["detail"]


def test_a_gpu_in_use_is_left_alone_and_a_hot_one_fails_after_its_cool_down(driver):
    gpus = driver(2)
    gpus.set(1, temperature=71)
    with subprocess.Popen(guest("plain", 0), env=os.environ | gpus.env) as owner:
        until(lambda: [*(gpus.root / "gpu0/compute").iterdir()])
        _, evidence = pulse(gpus.with_cupy | {"SUBLET_HEALTH_COOL_DOWN": "1", "SUBLET_HEALTH_POLL": "0.1"})
        owner.kill()
    assert verdicts(evidence) == ["could_not_run", "pre_flight_failure"]
    assert f"in use by PID {owner.pid}" in evidence["gpus"][0]["detail"]
    assert not (gpus.root / "calls").exists()


def test_power_capped_cards_on_narrow_links_pass(driver):
    gpus = driver(2)
    for index in range(2):
        gpus.set(
            index, name="NVIDIA L4", cores=7424, clock=960, max_clock=2040, clock_reasons=4, product_ms=1.8
        )
        gpus.set(index, pcie_generation=3, pcie_lanes=1 + 3 * index, peer_access=0, copy_seconds=0.05)
    code, evidence = pulse(gpus.with_cupy | {"P2P_MIN_GBS": ""})
    assert (code, verdicts(evidence)) == (0, ["passed", "passed"])
    assert {(it["gb_per_second"] < 5, it["pcie_gb_per_second"]) for it in evidence["gpus"][0]["copies"]} == {
        (True, 0.985)
    }


def test_a_lone_gpu_that_is_slow_from_the_start_fails(driver):
    gpus = driver(1)
    gpus.set(0, product_ms=2)
    (result,) = pulse(gpus.with_cupy)[1]["gpus"]
    assert result["detail"] == "a product takes 2 ms, over the limit of 1.03"


def test_each_way_in_which_cuda_does_not_start_is_named_and_the_sound_gpu_is_still_measured(driver):
    gpus = driver(4)
    gpus.set(0, cuda_init="error 802")
    gpus.set(1, cuda_context="error 999")
    gpus.set(2, cuda_init="hang")
    _, evidence = pulse(gpus.with_cupy | {"SUBLET_HEALTH_PULSE_TIMEOUT": "10"})
    assert verdicts(evidence) == ["could_not_run"] * 3 + ["passed"]
    assert [it["detail"].removeprefix("CUDA cannot start on it: ") for it in evidence["gpus"][:3]] == [
        "cuInit gave CUDA_ERROR_SYSTEM_NOT_READY (802); start nvidia-fabricmanager",
        "cuDevicePrimaryCtxRetain gave error (999); check nvidia-smi and dmesg",
        "it hung for 8 s; check nvidia-smi and dmesg",
    ]
