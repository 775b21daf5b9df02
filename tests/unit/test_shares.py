"""Fair share, caps, and the penalties that a policy sets on GPUs."""

from collections import Counter

import pytest

from sublet.contracts.usage import GpuPenalty
from tests.support.samples import at, gpu
from tests.support.scheduler import VirtualScheduler


def users(scheduler):
    return [scheduler.state.jobs[job_id].user for job_id, *_ in scheduler.placed()]


def run_in_turn(scheduler, count, seconds=100):
    """On one GPU."""
    served = []
    for _ in range(count):
        ((job_id, _),) = scheduler.placed()
        served.append(scheduler.state.jobs[job_id].user)
        for _ in range(seconds // 10):
            scheduler.wait(10), scheduler.beat()
        scheduler.end(job_id)
    return served


@pytest.mark.parametrize("restart", [False, True])
def test_behind_a_backlog_of_10000_jobs_a_second_users_job_gets_the_next_free_gpu(restart):
    scheduler = VirtualScheduler(jobs_per_user=10_000)
    for _ in range(10_000):
        scheduler.submit()
    assert users(scheduler) == ["alice"]
    scheduler.submit("bob")
    scheduler.wait(1)
    scheduler.end("1")
    if restart:
        scheduler.restart()
    assert users(scheduler) == ["bob"]


def test_use_follows_the_weights_and_old_use_fades():
    scheduler = VirtualScheduler(fair_share={"weights": {"bob": 3}, "half_life_seconds": 2000})
    scheduler.submit(array="1-1000")
    run_in_turn(scheduler, 100)
    scheduler.submit("bob", array="1-1000")
    served = run_in_turn(scheduler, 200)
    assert served[:20] == ["bob"] * 20
    assert Counter(served[100:])["bob"] == pytest.approx(75, abs=2)


def test_gpus_that_come_free_together_are_dealt_out_in_turn():
    scheduler = VirtualScheduler(n1=[gpu(index) for index in range(4)])
    scheduler.submit(array="1-9"), scheduler.submit("bob", array="1-9")
    assert users(scheduler) == ["alice", "bob"] * 2


def test_a_cap_holds_a_user_back_says_so_and_refuses_what_could_never_run():
    scheduler = VirtualScheduler(
        fair_share={"cap": 1, "caps": {"bob": 2}}, n1=[gpu(index) for index in range(8)]
    )
    scheduler.submit(), scheduler.submit(), scheduler.submit("bob", array="1-9")
    assert sorted(users(scheduler)) == ["alice", "bob", "bob"]
    assert scheduler.why("2") == "alice may lease 1 GPU at once (the fleet's cap), and has 1"
    assert scheduler.state.jobs[scheduler.submit(layout={"ranks": 2, "gpus_per_rank": 1})].state == "rejected"


def test_a_penalty_caps_or_lowers_a_user_until_it_expires_and_why_names_it():
    scheduler = VirtualScheduler()
    cap = GpuPenalty(user="alice", max_gpus=0, until=at(5).wall, policy="idle-gpu")
    scheduler.state.shares.penalize(
        [cap, GpuPenalty(user=None, but_users=("bob",), share=0.25, policy="budget")]
    )
    scheduler.submit()
    assert (users(scheduler), scheduler.why()) == (
        [],
        "alice may lease 0 GPUs at once (policy idle-gpu, for 5s more), and has 0",
    )
    scheduler.wait(5)
    scheduler.submit("bob")
    assert users(scheduler) == ["bob"]
    assert scheduler.why().endswith("; alice's share is lowered to 25% (policy budget)")
    scheduler.end("2")
    assert users(scheduler) == ["alice"]
