"""Fair share, caps, and the penalties that a policy sets on GPUs."""

from collections import Counter

import pytest

from sublet.contracts.usage import GpuPenalty
from tests.support.samples import at, gpu
from tests.support.scheduler import Desk


def users(desk):
    return [desk.state.jobs[job_id].user for job_id, *_ in desk.placed()]


def run_in_turn(desk, count, seconds=100):
    """On one GPU."""
    served = []
    for _ in range(count):
        ((job_id, _),) = desk.placed()
        served.append(desk.state.jobs[job_id].user)
        for _ in range(seconds // 10):
            desk.wait(10), desk.beat()
        desk.end(job_id)
    return served


@pytest.mark.parametrize("restart", [False, True])
def test_behind_a_backlog_of_10000_jobs_a_second_users_job_gets_the_next_free_gpu(restart):
    desk = Desk(jobs_per_user=10_000)
    for _ in range(10_000):
        desk.submit()
    assert users(desk) == ["alice"]
    desk.submit("bob")
    desk.wait(1)
    desk.end("1")
    if restart:
        desk.restart()
    assert users(desk) == ["bob"]


def test_use_follows_the_weights_and_old_use_fades():
    desk = Desk(fair_share={"weights": {"bob": 3}, "half_life_seconds": 2000})
    desk.submit(array="1-1000")
    run_in_turn(desk, 100)
    desk.submit("bob", array="1-1000")
    served = run_in_turn(desk, 200)
    assert served[:20] == ["bob"] * 20
    assert Counter(served[100:])["bob"] == pytest.approx(75, abs=2)


def test_gpus_that_come_free_together_are_dealt_out_in_turn():
    desk = Desk(n1=[gpu(index) for index in range(4)])
    desk.submit(array="1-9"), desk.submit("bob", array="1-9")
    assert users(desk) == ["alice", "bob"] * 2


def test_a_cap_holds_a_user_back_says_so_and_refuses_what_could_never_run():
    desk = Desk(fair_share={"cap": 1, "caps": {"bob": 2}}, n1=[gpu(index) for index in range(8)])
    desk.submit(), desk.submit(), desk.submit("bob", array="1-9")
    assert sorted(users(desk)) == ["alice", "bob", "bob"]
    assert desk.why("2") == "alice may lease 1 GPU at once (the fleet's cap), and has 1"
    assert desk.state.jobs[desk.submit(layout={"ranks": 2, "gpus_per_rank": 1})].state == "rejected"


def test_a_penalty_caps_or_lowers_a_user_until_it_expires_and_why_names_it():
    desk = Desk()
    cap = GpuPenalty(user="alice", max_gpus=0, until=at(5).wall, policy="idle-gpu")
    desk.state.shares.penalize([cap, GpuPenalty(user=None, but_users=("bob",), share=0.25, policy="budget")])
    desk.submit()
    assert (users(desk), desk.why()) == (
        [],
        "alice may lease 0 GPUs at once (policy idle-gpu, for 5s more), and has 0",
    )
    desk.wait(5)
    desk.submit("bob")
    assert users(desk) == ["bob"]
    assert desk.why().endswith("; alice's share is lowered to 25% (policy budget)")
    desk.end("2")
    assert users(desk) == ["alice"]
