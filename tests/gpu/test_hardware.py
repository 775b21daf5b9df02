"""`pytest -m gpu`. These need an idle NVIDIA GPU, and Sublet's extra cuda12 or cuda13."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support.cluster import SUBLET, alive, until
from tests.support.cuda import OwnEtc

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="needs an NVIDIA GPU"),
    pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy: pip install '.[cuda12]'"),
]

WORK = """
import os, cupy
a = cupy.ones((8192, 8192), dtype="float32")
(a @ a).device.synchronize()
print("pid", os.getpid(), flush=True)
while True:
    (a @ a).device.synchronize()
"""


@pytest.fixture
def cluster(up, tmp_path):
    cluster = up(gpus=0, window="2s", lend_in_pid_namespace=True, env={"HOME": str(tmp_path)})
    until(
        lambda: any(gpu.state == "harvestable" for gpu in cluster.client.gpus()), "an idle GPU", seconds=300
    )
    return cluster


def test_the_machine_passes_its_self_test(tmp_path):
    """It runs with an /etc of its own, since as root it puts a link there."""
    etc = OwnEtc(tmp_path / "etc") if os.geteuid() == 0 else None
    env = os.environ | {"HOME": str(tmp_path), "SUBLET_HARVEST_LEND_IN_PID_NAMESPACE": "true"}
    done = subprocess.run([*(etc.prefix if etc else ()), SUBLET, "selftest", "--json"], env=env, cwd=tmp_path)
    if etc:
        etc.close()
    assert done.returncode == 0


def test_a_gpu_passes_its_pulse_before_it_is_lent(cluster):
    gpu = next(gpu for gpu in cluster.client.gpus() if gpu.state == "harvestable")
    assert gpu.health.last_pulse.outcome == "passed", gpu.health.last_pulse.detail
    (result,) = cluster.client.pulse(gpus=[gpu.index], runs=10).gpus
    print(result)
    # No GPU does 17 GFLOP of FP32 in 0.1 ms, so a shorter time was not waited for.
    assert (result.outcome, len(result.runs), 0.1 < result.mean_ms < 20) == ("passed", 10, True)


@pytest.mark.parametrize("signal", ["claim", "cuda_init"])
def test_an_owner_gets_back_a_gpu_that_is_in_mid_kernel(cluster, signal):
    job_id = cluster.client.submit([sys.executable, "-c", WORK], requeue=False)
    pid = int(until(lambda: cluster.output(job_id).partition("pid ")[2], seconds=120))
    attempt = cluster.client.job(job_id).attempts[0]
    if signal == "claim":
        with cluster.claim(list(attempt.gpu_uuids)):
            assert not alive(pid)
            assert cluster.client.health().gpus[attempt.gpus[0]].memory_used_bytes < 2**28
    else:
        owner = cluster.spawn(sys.executable, "-c", WORK, env={"CUDA_VISIBLE_DEVICES": attempt.gpu_uuids[0]})
        cluster.until_gpu(attempt.gpus[0], "busy")
        owner.kill()
    ended = cluster.until_job(job_id, lambda job: job.attempts[0].handback_seconds).attempts[0]
    print(f"handed back in {ended.handback_seconds:.3f} s")
    assert ended.owner_signal == signal
    assert cluster.until_gpu(attempt.gpus[0], "harvestable").health.faults == ()
