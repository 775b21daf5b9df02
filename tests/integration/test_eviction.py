"""Owners who do not claim, guests that misbehave, and what is left afterwards."""

import ctypes
import os
import signal
import time

import pytest

from sublet.host import processes
from tests.support.cluster import alive, guest, until

PTRACE_SEIZE = 0x4206


def test_an_evicted_job_finishes_on_another_gpu(shared):
    cluster = shared()
    job, _ = cluster.start_guest("first_attempt_stays")
    (first,) = job.attempts[0].gpus
    with cluster.claim([first]):
        job = cluster.client.wait(job.id)
    assert [(it.status, it.gpus) for it in job.attempts] == [
        ("preempted", (first,)),
        ("released", (1 - first,)),
    ]
    assert (job.state, job.retries_used) == ("succeeded", 0)
    assert cluster.until_job(job.id, lambda job: job.attempts[0].handback_seconds)
    assert "was preempted: the owner returned" in cluster.output(job.id, attempt=1).splitlines()[-1]


def test_an_owner_who_announces_nothing_evicts_that_gpus_guest_and_no_other(shared):
    cluster = shared(cuda_hold="off")
    (evicted, (gone,)), (spared, (stays,)) = cluster.start_guest("plain"), cluster.start_guest("plain")
    owner = cluster.spawn(*guest("plain", *evicted.attempts[0].gpus))
    ended = cluster.until_ended(evicted.id)
    assert (ended.status, ended.reason, ended.owner_signal) == ("preempted", "owner_resumed", "process")
    cluster.until_gpu(ended.gpus[0], "busy", f"PID {owner.pid}")
    assert (alive(gone), alive(stays), alive(owner.pid)) == (False, True, True)
    assert cluster.client.job(spared.id).open_parts == spared.open_parts
    owner.kill()
    cluster.until_job(evicted.id, lambda job: job.state == "running")


def test_a_training_event_evicts_the_gpus_it_names_and_a_bad_body_evicts_all(shared):
    cluster = shared()
    one, other = (cluster.start_guest("plain", requeue=False)[0] for _ in range(2))
    cluster.publish(f"training.resumed.{cluster.node}", b'{"gpus": [%d], "step": 5}' % one.attempts[0].gpus)
    assert cluster.until_ended(one.id).owner_signal == "training"
    assert (cluster.client.job(one.id).state, cluster.client.job(other.id).state) == ("failed", "running")
    cluster.publish(f"training.resumed.{cluster.node}", b'{"loss": NaN')
    assert cluster.until_ended(other.id).owner_signal == "training"


def test_training_events_that_waited_longer_than_the_idle_window_evict_nobody(shared):
    cluster = shared()
    job, (pid,) = cluster.start_guest("plain")
    other, _ = cluster.start_guest("plain")
    subject = f"training.resumed.{cluster.node}"
    executor = cluster.signal("executor", signal.SIGSTOP)
    for _ in range(3):
        cluster.publish(subject, b'{"gpus": [%d]}' % job.attempts[0].gpus)
    time.sleep(2.2)  # the age is what is being tested
    os.kill(executor, signal.SIGCONT)
    cluster.publish(subject, b'{"gpus": [%d]}' % other.attempts[0].gpus)
    assert cluster.until_ended(other.id).owner_signal == "training"
    assert alive(pid)


def test_fifty_short_jobs_run_back_to_back_with_no_eviction_and_no_new_idle_window(up):
    cluster = up(gpus=1, window="2s")
    cluster.until_all_harvestable()
    began = time.monotonic()
    # Through a shell, so that the process on the GPU is one that only the driver ever names.
    ids = [
        cluster.client.submit(["sh", "-c", '"$@"; true', "sh", *guest("brief", n % 5 * 0.03)])
        for n in range(50)
    ]
    assert {tuple(it.status for it in cluster.client.wait(job_id).attempts) for job_id in ids} == {
        ("released",)
    }
    elapsed = time.monotonic() - began
    assert cluster.until_gpu(0, "harvestable").idle_seconds > elapsed


@pytest.mark.parametrize("containment", ["auto", "subreaper"])
def test_what_a_guest_leaves_behind_is_swept_after_a_normal_exit(shared, containment):
    """smg-project/smg#1837, meta-pytorch/monarch#4398, GaTech-RL2/EgoVerse#682"""
    cluster = shared(env={"SUBLET_NODE_CONTAINMENT": containment})
    job, pids = cluster.start_guest("leaves_a_child")
    assert (cluster.client.wait(job.id).state, any(map(alive, pids))) == ("succeeded", False)
    assert cluster.until_gpu(job.attempts[0].gpus[0], "harvestable").memory_used_bytes == 0


def test_a_lease_ends_when_its_job_is_killed_from_outside(shared):
    """russellb/canhazgpu#30"""
    cluster = shared()
    job, (pid,) = cluster.start_guest("plain")
    os.kill(pid, signal.SIGKILL)
    assert cluster.client.wait(job.id).reason == "killed by SIGKILL"
    cluster.until_gpu(job.attempts[0].gpus[0], "harvestable")


def test_a_guest_that_touches_another_gpu_is_stopped_with_that_reason(shared):
    cluster = shared()
    innocent, (pid,) = cluster.start_guest("plain")
    (index,) = innocent.attempts[0].gpus
    job = cluster.client.run(guest("plain", index))
    assert (job.state, job.attempts[0].reason) == ("failed", "wrong_gpu")
    assert job.reason.startswith(f"it used GPU {index}, which is not in its lease")
    assert alive(pid)


def test_a_claim_on_one_gpu_of_a_lease_ends_the_whole_lease(shared):
    cluster = shared()
    _, (pid,) = cluster.start_guest("plain", gpus=2)
    with cluster.claim([1]) as held:
        assert (held.gpus, held.evicted, alive(pid)) == ([1], 1, False)
        assert cluster.client.wait(cluster.client.submit(["true"])).attempts[0].gpus == (0,)


def test_a_guest_that_will_not_die_marks_its_gpu_stuck_and_the_rest_keep_working(up):
    """pytorch/pytorch#185414. Until its tracer lets go, a killed process cannot be reaped."""
    cluster = up(stuck_after="0.5s")
    job, (pid,) = cluster.start_guest("first_attempt_stays")
    (index,) = job.attempts[0].gpus
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None) == 0
    try:
        strict = cluster.sublet("claim", "--gpu", index, "--timeout", "1s", "--strict", "--", "echo", "ran")
        assert (strict.returncode, strict.stdout) == (125, "")
        assert f"still held after 1s: GPU {index} still has processes of job {job.id}" in strict.stderr
        lenient = cluster.sublet("claim", "--gpu", index, "--timeout", "0.3", "--", "echo", "ran")
        assert (lenient.returncode, lenient.stdout, "carrying on" in lenient.stderr) == (0, "ran\n", True)
        cluster.until_gpu(index, "quarantined", "stuck")
        assert cluster.client.wait(job.id).attempts[1].gpus == (1 - index,)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    cluster.until_gpu(index, "harvestable")


def test_a_flood_of_output_is_capped_and_does_not_keep_a_claim_from_returning(up):
    cluster = up(max_log_size="1MiB")
    job, (pid,) = cluster.start_guest("floods", requeue=False)
    until(lambda: "has reached the cap of 1 MiB" in cluster.output(job.id))
    with cluster.claim():
        assert not alive(pid)
    cluster.client.wait(job.id)
    log = cluster.output(job.id)
    assert len(log) < 2**20 + 1000
    assert "was preempted" in log.splitlines()[-1]


@pytest.mark.parametrize("containment", ["auto", "subreaper"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_guest_does_not_outlive_a_claim_when_its_keeper_is_killed_or_frozen(shared, containment, number):
    cluster = shared(env={"SUBLET_NODE_CONTAINMENT": containment})
    _, pids = cluster.start_guest("stubborn", requeue=False)
    os.kill(processes.parent(pids[0]), number)
    with cluster.claim():
        assert not any(map(alive, pids))
    assert cluster.client.run(["true"]).state == "succeeded"
