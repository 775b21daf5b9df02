"""Jobs across nodes, and large jobs among small ones."""

import pytest

from sublet.contracts import scheduler_api
from sublet.contracts.base import encode
from sublet.contracts.layouts import Rendezvous
from sublet.contracts.leases import Grant, HeldLease, LeaseReturned, Release, Start
from sublet_scheduler.api.queries import PAGE_BYTES
from tests.support.samples import gpu, outcome, status
from tests.support.scheduler import Desk

TWO_NODES = {"ranks": 4, "gpus_per_rank": 1}
EVICTED, CRASHED, STOPPED = (
    ("preempted", "owner_resumed", None),
    ("failed", "exited", 1),
    ("released", "cancelled", None),
)


def fleet(gpus=2, nodes=2, **options):
    return Desk(
        **options, **{f"n{n}": [gpu(i, uuid=f"GPU-{n}{i}") for i in range(gpus)] for n in range(1, nodes + 1)}
    )


def gang(**fields):
    desk = fleet()
    desk.submit(layout=TWO_NODES, **fields)
    assert [it.launch.ranks.own for it in desk.commands(Grant)] == [(0, 1), (2, 3)]
    return desk, desk.state.jobs["1"].attempts[0].parts


def reserve(desk, part, address="10.0.0.1"):
    held = HeldLease(part.lease_id, part.gpu_uuids, "starting", rendezvous=Rendezvous(address, 1, 2, "s"))
    desk.hear(status(desk.clock, leases=(held,)), node=part.node)


def end(desk, part, *how, **details):
    desk.hear(outcome(part.lease_id, *how, **details), LeaseReturned(part.lease_id), node=part.node)
    return desk.state.jobs["1"]


def test_nothing_starts_until_every_node_has_reserved_and_a_new_leader_starts_it_too():
    desk, (first, second) = gang()
    reserve(desk, first, "127.0.1.1")
    assert desk.commands(Start) == []
    desk.restart()
    reserve(desk, first, "127.0.1.1"), reserve(desk, second)
    assert {(it.lease_id, it.rendezvous.address) for it in desk.commands(Start)} == {
        (it.lease_id, "n1") for it in (first, second)
    }


def test_a_refusal_on_one_node_rolls_back_the_other_and_leaves_no_trace():
    desk, (first, second) = gang(requeue=False)
    reserve(desk, first)
    end(desk, second, "failed", "refused", None, ran=None)
    assert [it.lease_id for it in desk.commands(Release)] == [first.lease_id]
    job = end(desk, first, *STOPPED, ran=None)
    assert (job.state, job.attempts, [it.held for it in desk.state.nodes.values()]) == (
        "queued",
        (),
        [{}, {}],
    )


@pytest.mark.parametrize(
    ("endings", "state", "reason"),
    [
        ((CRASHED, EVICTED), "queued", "owner_resumed"),
        ((EVICTED, STOPPED), "queued", "owner_resumed"),
        ((CRASHED, ("failed", "refused", None)), "queued", "gang_broken"),
        ((CRASHED, STOPPED), "failed", "exited"),
        (((), CRASHED), "failed", "exited"),
        (((), ()), "succeeded", "exited"),
    ],
)
def test_the_attempt_ends_with_its_last_lease_and_an_eviction_excuses_a_peers_crash(endings, state, reason):
    desk, parts = gang()
    assert end(desk, parts[0], *endings[0]).open_attempt
    assert bool(desk.commands(Release)) == bool(endings[0])
    job = end(desk, parts[1], *endings[1])
    assert (job.state, job.attempts[0].reason) == (state, reason)


def test_a_node_that_falls_silent_stops_the_others_and_requeues_the_job():
    desk, (first, _) = gang()
    del desk.nodes["n2"]
    for _ in range(7):
        desk.wait(10), desk.beat()
    assert first.lease_id in {it.lease_id for it in desk.commands(Release)}
    job = end(desk, first, *STOPPED)
    assert (job.state, job.attempts[0].status) == ("queued", "lost")


def test_cores_are_reserved_and_a_node_with_only_cpu_ranks_still_holds_a_gpu():
    desk = fleet(cores=12, nodes=4)
    for _ in range(2):
        desk.submit(layout={"processes": 12, "threads_per_process": "$CPN / 3"})
    assert [(len(it.gpus), it.launch.ranks.threads) for it in desk.commands(Grant)] == [(1, 4)] * 4
    assert desk.why("2") == "its ranks do not fit on what is free: 4 GPUs and 0 cores"
    desk.end("1")
    assert len(desk.commands(Grant)) == 4


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"ranks": 5, "gpus_per_rank": 1}, "it needs 3 nodes with 8 cores and 2 GPUs"),
        ({"cores_per_rank": 9}, "each rank needs 9 cores"),
        ({"cores_per_rank": "$CPN / 9"}, "comes to 0"),
    ],
)
def test_a_layout_that_the_fleet_could_never_hold_is_refused_at_once(layout, message):
    desk = fleet()
    job = desk.state.jobs[desk.submit(layout=layout)]
    assert (job.state, message in job.reason) == ("rejected", True)


@pytest.mark.parametrize("large", [{"gpus": 2}, {"layout": TWO_NODES}, {"layout": {"cores_per_rank": 8}}])
def test_an_endless_stream_of_small_jobs_does_not_starve_a_large_one(large):
    desk, running = fleet(), []
    desk.submit(array="1-4", layout={"ranks": 1})
    running += [job_id for job_id, *_ in desk.placed()]
    running.sort(key=lambda it: desk.state.jobs[it].attempts[0].gpus)
    big = desk.submit(**large)
    desk.submit(array="1-1000", layout={"ranks": 1})
    for _ in range(20):
        desk.end(running.pop(0))
        running += [job_id for job_id, *_ in desk.placed()]
        if big in running:
            break
    assert (big in running, desk.clock > 10) == (True, True)


def test_a_short_job_may_use_what_is_kept_and_nothing_is_kept_while_an_owner_is_in_the_way():
    desk = fleet(nodes=1)
    desk.submit(ttl_seconds=600), desk.submit(gpus=2)
    desk.placed()
    desk.wait(11), desk.beat()
    desk.submit(), desk.submit(ttl_seconds=60)
    assert [job_id for job_id, *_ in desk.placed()] == ["4"]
    desk.end("4"), desk.placed()
    assert desk.why("3").startswith("GPU 1 is kept for job 2, which is larger; a job with --time under 9m48s")
    desk.nodes["n1"][0] = gpu(0, uuid="GPU-10", state="claimed", idle_seconds=None, lendable_in_seconds=None)
    desk.end("1", *EVICTED)
    assert [job_id for job_id, *_ in desk.placed()] == ["1"]


def test_a_wide_job_that_is_evicted_again_and_again_still_fits_in_a_message():
    desk = fleet(cores=2048)
    desk.submit(layout={"ranks": 4096})
    for _ in range(30):
        desk.placed(), desk.end("1", *EVICTED)
    for _ in range(4):
        desk.submit(command=["x" * 120_000])
    assert len(desk.state.jobs["1"].attempts) == 30
    assert len(encode(desk.state.jobs["1"])) < PAGE_BYTES / 2
    page = desk.ask().jobs(scheduler_api.ListJobs())
    assert (len(page.jobs), page.more) == (4, True)


@pytest.mark.parametrize("layout", [{"gpu_processes": "$GPN * 2"}, {"ranks": 4, "cores_per_rank": 8}])
def test_a_layout_that_would_hold_more_gpus_than_its_user_may_is_refused(layout):
    desk = fleet(nodes=4, fair_share={"cap": 3, "caps": {"bob": 4}})
    hers, his = (desk.state.jobs[desk.submit(user, layout=layout)] for user in ("alice", "bob"))
    assert (hers.state, hers.reason) == ("rejected", "it needs 4 GPUs, and you may lease 3 at once")
    assert (his.state, sum(len(it.gpus) for it in desk.commands(Grant))) == ("queued", 4)
