"""The real nvidia-ml-py, over a stand-in for the driver's library."""

import os
import shlex
import shutil
import subprocess
import threading
import time
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.cluster import SUBLET, alive, guest, until
from tests.support.needs import need, need_program
from tests.support.stand_in import GPU_IS_LOST, NOT_SUPPORTED

ECHO_DEVICES = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"]


@pytest.fixture
def start(up):
    # The tests may themselves be running in a container.
    def start(nvml, env=None, **options):
        return up(gpus=None, env=nvml.env | (env or {}), lend_in_pid_namespace=True, **options)

    return start


def test_gpus_are_read_from_the_driver_and_pinned_by_uuid_or_by_pci_index(driver, start):
    """vllm-project/vllm#13815"""
    nvml = driver(3)
    nvml.set(0, pci="00000000:90:00.0", minor=1)
    nvml.set(1, minor=2, utilization=50)
    nvml.set(2, minor=0, utilization=50)
    cluster = start(nvml)
    gpu = cluster.until_gpu(0, "harvestable")
    assert (gpu.uuid, gpu.model, gpu.simulated, gpu.minor_number) == (
        nvml.uuid(0),
        "NVIDIA H100 80GB HBM3",
        False,
        1,
    )
    assert (gpu.memory_total_bytes, gpu.memory_used_bytes) == (80 * 2**30, 3 * 2**20)
    assert (
        cluster.sublet("run", "--pin", "uuid", "--", *ECHO_DEVICES).stdout == f"{nvml.uuid(0)} PCI_BUS_ID\n"
    )
    assert cluster.sublet("run", "--", *ECHO_DEVICES).stdout == "2 PCI_BUS_ID\n"
    nvml.set(1, mig=1)  # CUDA may then number the GPUs differently
    cluster.until_gpu(1, "unknown")
    assert cluster.sublet("run", "--", *ECHO_DEVICES).stdout == f"{nvml.uuid(0)} PCI_BUS_ID\n"


def test_each_reason_for_not_lending_is_shown(driver, start):
    cases = [
        ({"mig": 1, "utilization": NOT_SUPPORTED, "lists": "error 4"}, "unknown", "MIG is on"),
        ({"compute_mode": 3}, "busy", "exclusive compute mode"),
        ({"compute_mode": 2}, "busy", "PROHIBITED"),
        ({"unlisted_mib": 9216}, "busy", "9 GiB is in use by no listed process"),
        ({"utilization": NOT_SUPPORTED}, "unknown", "does not report utilization"),
        ({"unlisted_mib": NOT_SUPPORTED}, "unknown", "does not report memory"),
        ({"lists": "error 999"}, "unknown", "the driver says: Unknown Error"),
        ({"every_call": GPU_IS_LOST}, "quarantined", "GPU is lost"),
        ({}, "busy", "MPS is running"),
        ({"mig": 0}, "harvestable", ""),
    ]
    nvml = driver(len(cases))
    for index, (values, _, _) in enumerate(cases):
        nvml.set(index, **values)
    nvml.list_process(8, os.getpid(), 30, "mps")
    cluster = start(nvml)
    for index, (_, state, reason) in enumerate(cases):
        cluster.until_gpu(index, state, reason)
    assert cluster.client.gpus()[4].utilization_pct is None
    assert cluster.client.run(["true"]).attempts[0].gpus == (9,)
    nvml.set(7, every_call=None)
    assert cluster.until_gpu(7, "harvestable").uuid == nvml.uuid(7)


def test_a_private_pid_namespace_is_recognized(driver, up):
    """Project-HAMi/HAMi-core#112"""
    need_program("unshare", "util-linux")
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child=SIGTERM", "--mount-proc"]
    need(subprocess.run([*unshare, "true"]).returncode == 0, "needs user namespaces")
    cluster = up(gpus=None, env=driver(1).env, prefix=unshare)
    assert "harvest.lend_in_pid_namespace" in cluster.until_gpu(0, "unknown", "private PID namespace").reason
    cluster.process.kill()
    cluster.process.wait()
    until(lambda: not (cluster.state / "connect.json").exists())


def test_a_display_server_is_tolerated_and_never_signalled(driver, start):
    """Tencent/PocketFlow#34"""
    nvml = driver(1)
    cluster = start(nvml)
    cluster.until_gpu(0, "harvestable")
    display = cluster.spawn(shutil.copy("/bin/cat", cluster.folder / "Xorg"))
    nvml.list_process(0, display.pid, 40, "graphics")
    until(lambda: cluster.client.gpus()[0].memory_used_bytes == 43 * 2**20)
    _, (pid,) = cluster.start_guest("plain")
    with cluster.claim():
        assert (alive(pid), alive(display.pid)) == (False, True)


def test_a_dead_owner_whose_worker_holds_the_memory_is_not_idle(driver, start):
    """GaTech-RL2/EgoVerse#682"""
    cluster = start(driver(1))
    cluster.until_gpu(0, "harvestable")  # or the memory would be put down to the pulse
    owner = cluster.spawn(*guest("dies_leaving_its_memory", 0))
    owner.wait()
    cluster.until_gpu(0, "busy", f"PID {owner.pid} (exited, but its memory is held)")
    print(file=owner.stdin, flush=True)
    owner.communicate()
    cluster.until_gpu(0, "harvestable")


def test_nonsense_pids_from_a_mismatched_driver_count_as_an_owner(driver, start):
    """XuehaiPan/nvitop#75"""
    nvml = driver(1)
    for pid in (0, 2**32 - 1):
        nvml.list_process(0, pid, 100)
    assert "and 1 more" in start(nvml).until_gpu(0, "busy").reason


def test_a_claim_returns_only_when_the_driver_has_freed_the_memory(driver, start):
    """sgl-project/sglang#39545"""
    nvml = driver(1)
    cluster = start(nvml)
    job, (pid,) = cluster.start_guest("plain")
    nvml.set(0, slow_release=1)
    claim = cluster.claim()
    owner = threading.Thread(target=claim.acquire)
    owner.start()
    assert (cluster.until_ended(job.id).status, alive(pid)) == ("preempted", False)
    impatient = cluster.sublet("claim", "--timeout", "0.5", "--", "true")
    assert f"GPU 0 still has memory of job {job.id}" in impatient.stderr
    assert owner.is_alive()
    nvml.set(0, slow_release=None)
    owner.join()
    claim.release()
    assert claim.confirmed


def test_a_gpu_that_reads_100_percent_after_a_kill_is_lent_again(driver, start):
    """Datura-ai/lium-io#1142"""
    nvml = driver(1)
    cluster = start(nvml)
    job, _ = cluster.start_guest("plain")
    nvml.set(0, utilization=100)
    cluster.client.cancel(job.id)
    idle = cluster.until_gpu(0, "harvestable").idle_seconds
    until(lambda: cluster.client.gpus()[0].idle_seconds > idle + 3)
    assert cluster.client.run(["true"]).state == "succeeded"


@pytest.mark.parametrize(
    ("fault", "ending", "state", "reason"),
    [
        ("hang", "gpu_unreadable", "unknown", "stopped answering"),
        (GPU_IS_LOST, "quarantined", "quarantined", "GPU is lost"),
    ],
)
def test_one_sick_gpu_loses_its_guest_and_does_not_blind_the_others(
    driver, start, fault, ending, state, reason
):
    """NVIDIA/NVSentinel#1576"""
    nvml = driver(2)
    cluster = start(nvml)
    (job, (evicted,)), (other, (spared,)) = cluster.start_guest("plain"), cluster.start_guest("plain")
    (sick,) = job.attempts[0].gpus
    nvml.set(sick, every_call=fault)
    assert (cluster.until_ended(job.id).reason, alive(evicted), alive(spared)) == (ending, False, True)
    cluster.until_gpu(sick, state, reason)

    def exported():
        return [
            it.partition(",")[0]
            for it in cluster.metrics("sensor")
            if it.startswith("sublet_gpu_temperature")
        ]

    until(
        lambda: exported() == [f'sublet_gpu_temperature_celsius{{gpu="{1 - sick}"'], "its temperature to go"
    )
    with cluster.claim(other.attempts[0].gpus):
        assert not alive(spared)


def test_a_claim_kills_without_waiting_for_a_driver_that_hangs(driver, start):
    nvml = driver(1)
    cluster = start(nvml)
    job, _ = cluster.start_guest("plain")
    nvml.set(0, every_call="hang")
    assert "GPU 0 " in cluster.sublet("claim", "--timeout", "0.5", "--", "true").stderr
    assert cluster.until_ended(job.id).owner_signal == "claim"


def test_without_a_working_driver_up_says_so_and_simulates_nothing(driver, nats_server):
    nvml = driver(1)
    nvml.set(None, init="error 9")
    env = os.environ | nvml.env | {"SUBLET_NATS_SERVER": str(nats_server)}
    done = subprocess.run([SUBLET, "up"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("sublet: the NVIDIA driver does not work (Driver Not Loaded)")
    assert done.stderr.endswith("sublet up --simulate 4\n")


def test_a_claim_waits_for_the_memory_even_when_the_executor_has_just_died(driver, start):
    nvml = driver(1)
    cluster = start(nvml)
    cluster.start_guest("plain")
    until(lambda: cluster.client.gpus()[0].memory_used_bytes > 2**30)
    nvml.set(0, slow_release=1)
    cluster.keep_down("executor")
    assert cluster.sublet("claim", "--strict", "--timeout", "1", "--", "true").returncode == 125
    nvml.set(0, slow_release=None)
    assert cluster.sublet("claim", "--strict", "--", "true").returncode == 0


def test_a_gpu_that_hangs_from_the_start_does_not_deafen_the_node_to_training_events(driver, start):
    nvml = driver(2)
    nvml.set(0, every_call="hang")
    cluster = start(nvml)
    job, _ = cluster.start_guest("plain")
    cluster.publish(f"training.resumed.{cluster.node}", b'{"gpus": [1]}')
    assert cluster.until_ended(job.id).owner_signal == "training"


def test_a_guest_goes_on_while_the_driver_frees_what_its_first_program_left(driver, start):
    """sgl-project/sglang#32829"""
    nvml = driver(1)
    nvml.set(0, release_ms=3500)
    script = f"{shlex.join(guest('brief', 1))}; sleep 4"
    job = start(nvml).client.run(["sh", "-c", script], requeue=False)
    assert [(it.status, it.reason) for it in job.attempts] == [("released", "exited")]


def test_a_stall_of_the_whole_driver_stops_lending_and_evicts_only_for_an_owner(driver, start):
    nvml = driver(4)
    cluster = start(nvml)
    jobs, pids = zip(*(cluster.start_guest("plain", requeue=False) for _ in range(3)), strict=True)
    claimed, entered, kept = (job.attempts[0].gpus[0] for job in jobs)
    idle_before = cluster.client.gpus()[kept].idle_seconds
    with nvml.stalled():
        until(lambda: {gpu.state for gpu in cluster.client.gpus()} == {"unknown"})
        waiting = cluster.client.submit(["true"])
        cluster.sublet("claim", "--gpu", claimed, "--timeout", "1", "--", "true")
        assert ([alive(pid) for (pid,) in pids], cluster.client.job(waiting).state) == (
            [False, True, True],
            "queued",
        )
        nvml.list_process(entered, os.getpid(), 300)
    assert cluster.until_ended(jobs[1].id).owner_signal == "process"
    assert cluster.until_gpu(kept, "leased").idle_seconds >= idle_before
    assert (cluster.client.wait(waiting).state, alive(pids[2][0])) == ("succeeded", True)


def test_a_steady_guest_is_listed_once_a_second_and_an_owner_with_no_memory_is_still_seen(driver, start):
    nvml = driver(1)
    cluster = start(nvml)
    job, _ = cluster.start_guest("plain")
    began, listings = time.monotonic(), nvml.count_listings(0)
    until(lambda: listings() >= 6)
    # The guest's own arrival may account for two, and the first may come at once.
    assert listings() <= time.monotonic() - began + 3
    nvml.list_process(0, os.getpid(), 0)
    assert cluster.until_ended(job.id).owner_signal == "process"


def test_a_gpu_on_which_cuda_cannot_start_is_not_lent_even_without_cupy(driver, start):
    nvml = driver(2)
    nvml.set(0, cuda_init="error 802")
    cluster = start(nvml, {"SUBLET_HEALTH_RECHECK": "0.5"})
    cluster.until_gpu(0, "unknown", "start nvidia-fabricmanager")
    assert cluster.client.run(["true"]).attempts[0].gpus == (1,)
    nvml.set(0, cuda_init=None)
    assert "CuPy is not installed" in cluster.until_gpu(0, "harvestable").health.last_pulse.detail


def test_a_driver_that_lists_guests_under_other_pids_is_refused(driver, start):
    nvml = driver(1)
    nvml.set(None, pid_offset=2**22)
    start(nvml).until_gpu(0, "unknown", "does not list Sublet's processes under their own PIDs")


def test_two_sublets_share_a_machine_by_the_variable_and_by_the_setting(driver, start):
    nvml = driver(3)
    first = start(nvml, {"CUDA_VISIBLE_DEVICES": "2"})
    assert first.client.run(["true"]).attempts[0].gpus == (2,)
    others = [first.until_gpu(index, "busy", "names only 2") for index in (0, 1)]
    assert [gpu.health.last_pulse for gpu in others] == [None, None]
    second = start(nvml, {"SUBLET_NODE_GPUS": f"0,{nvml.uuid(1)[:12]}"})
    assert second.client.run(["true"], gpus=2).attempts[0].gpus == (0, 1)


def test_the_bindings_that_misread_pids_cannot_be_installed():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (wanted,) = (it for it in map(Requirement, project["dependencies"]) if it.name == "nvidia-ml-py")
    assert "12.535.77" not in wanted.specifier
