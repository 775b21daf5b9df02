"""`sublet selftest`, on simulated GPUs and through the driver's API on a stand-in."""

import ctypes
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from sublet.host import processes
from sublet_admin.selftest import devices
from tests.support import cuda
from tests.support.cluster import SUBLET, until
from tests.support.needs import need_program

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture
def selftest(scratch):
    """Starts it, and gives a function that waits for its exit code and its JSON. It must leave nothing behind."""
    need_program("bwrap", "bubblewrap")
    for name in ("tmp", "home"):
        (scratch / name).mkdir()
    env = os.environ | {
        "TMPDIR": str(scratch / "tmp"),
        "HOME": str(scratch / "home"),
        "XDG_RUNTIME_DIR": str(scratch / "tmp"),
    }
    started = []

    def start(*flags, prefix=(), **variables):
        started.append(
            subprocess.Popen([*prefix, SUBLET, "selftest", *flags], env=env | variables, cwd=scratch)
        )
        return lambda: (started[-1].wait(), json.loads((scratch / "sublet-selftest.json").read_text()))

    yield start
    for process in started:
        process.terminate()
        process.wait()
    mark = f"TMPDIR={scratch}/tmp".encode()
    until(lambda: not [it for it in processes.all_pids() if mark in processes.read(f"/proc/{it}/environ")])
    assert [*scratch.glob("tmp/*"), *scratch.glob("home/.nv/*/*")] == []


def results(report):
    return {it["name"]: it["status"] for it in report["checks"]}


def test_it_passes_on_simulated_gpus_where_owners_without_the_hold_run_out_of_memory(selftest):
    code, report = selftest("--simulate", "2")()
    names = ("sandbox", "CUDA hold", "guests' PIDs", "unchanged owners")
    assert (code, report["verdict"], results(report)) == (0, "passed", dict.fromkeys(names, "ok"))
    measured = report["measurements"]
    assert (measured["with_hold"]["owners"], measured["with_hold"]["out_of_memory"]) == (20, 0)
    assert [it["memory_free_seconds"] is not None for it in measured["release_after_kill"]] == [True] * 3


def test_it_fails_with_the_hold_off(selftest):
    code, report = selftest("--simulate", "2", SUBLET_HARVEST_CUDA_HOLD="off")()
    assert (code, report["verdict"], results(report)["unchanged owners"]) == (1, "failed", "fail")


@pytest.mark.parametrize("owner", [["claim", "--strict", "--", "true"], ["occupy", "--", "true"]])
def test_a_real_owner_kills_all_of_it_and_ends_the_test(selftest, scratch, owner):
    finish = selftest("--simulate", "1")
    (state,) = until(lambda: [it.parent for it in scratch.glob("tmp/*/findings.json")])
    done = subprocess.run([SUBLET, *owner], env=os.environ | {"SUBLET_STATE": str(state)})
    trial = [
        it
        for it in processes.all_pids()
        if f"{state}/inner".encode() in processes.read(f"/proc/{it}/environ")
    ]
    code, report = finish()
    assert (done.returncode, trial, code, report["verdict"]) == (0, [], 75, "interrupted")


def test_it_passes_through_the_drivers_api_on_an_idle_gpu_beside_a_busy_one(selftest, driver, scratch):
    etc = cuda.OwnEtc(scratch / "etc")
    nvml = driver(2)
    nvml.set(1, release_ms=200)
    with nvml.list_process(0, os.getpid(), 1000):
        code, report = selftest(prefix=etc.prefix, **nvml.env | {"SUBLET_HARVEST_CUDA_HOLD": "all"})()
    etc.close()
    assert (report["checks"][1]["detail"][:32], list(etc.changes.glob("nvidia/*/*"))) == (
        "covers the programs of all users",
        [],
    )
    assert (code, report["verdict"], report["simulated"]) == (0, "passed", False)
    measured = report["measurements"]
    assert (measured["without_hold"]["out_of_memory"], measured["monitor_opens_hold_file"]["pynvml"]) == (
        3,
        False,
    )


def test_each_call_that_it_makes_is_in_nvidias_library():
    library = ctypes.CDLL(cuda.real_library() / "libcuda.so.1")
    calls = set(re.findall(r'["\.](cu[A-Z]\w+)', Path(devices.__file__).read_text()))
    assert (len(calls), [it for it in calls if not hasattr(library, it)]) == (13, [])
