"""Jobs across nodes, and large jobs among small ones."""

import pytest

from sublet.contracts import scheduler_api
from sublet.contracts.base import encode
from sublet.contracts.layouts import Rendezvous
from sublet.contracts.leases import Grant, HeldLease, LeaseReturned, Release, Start
from sublet_scheduler.api.queries import PAGE_BYTES
from tests.support.samples import gpu, outcome, status
from tests.support.scheduler import VirtualScheduler

TWO_NODES = {"ranks": 4, "gpus_per_rank": 1}
EVICTED, CRASHED, STOPPED = (
    ("preempted", "owner_resumed", None),
    ("failed", "exited", 1),
    ("released", "cancelled", None),
)


def fleet(gpus=2, nodes=2, **options):
    return VirtualScheduler(
        **options, **{f"n{n}": [gpu(i, uuid=f"GPU-{n}{i}") for i in range(gpus)] for n in range(1, nodes + 1)}
    )


def gang(**fields):
    scheduler = fleet()
    scheduler.submit(layout=TWO_NODES, **fields)
    assert [it.launch.ranks.own for it in scheduler.commands(Grant)] == [(0, 1), (2, 3)]
    return scheduler, scheduler.state.jobs["1"].attempts[0].parts


def reserve(scheduler, part, address="10.0.0.1"):
    held = HeldLease(part.lease_id, part.gpu_uuids, "starting", rendezvous=Rendezvous(address, 1, 2, "s"))
    scheduler.hear(status(scheduler.clock, leases=(held,)), node=part.node)


def end(scheduler, part, *how, **details):
    scheduler.hear(outcome(part.lease_id, *how, **details), LeaseReturned(part.lease_id), node=part.node)
    return scheduler.state.jobs["1"]


def test_nothing_starts_until_every_node_has_reserved_and_a_new_leader_starts_it_too():
    scheduler, (first, second) = gang()
    reserve(scheduler, first, "127.0.1.1")
    assert scheduler.commands(Start) == []
    scheduler.restart()
    reserve(scheduler, first, "127.0.1.1"), reserve(scheduler, second)
    assert {(it.lease_id, it.rendezvous.address) for it in scheduler.commands(Start)} == {
        (it.lease_id, "n1") for it in (first, second)
    }


def test_a_refusal_on_one_node_rolls_back_the_other_and_leaves_no_trace():
    scheduler, (first, second) = gang(requeue=False)
    reserve(scheduler, first)
    end(scheduler, second, "failed", "refused", None, ran=None)
    assert [it.lease_id for it in scheduler.commands(Release)] == [first.lease_id]
    job = end(scheduler, first, *STOPPED, ran=None)
    assert (job.state, job.attempts, [it.held for it in scheduler.state.nodes.values()]) == (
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
    scheduler, parts = gang()
    assert end(scheduler, parts[0], *endings[0]).open_attempt
    assert bool(scheduler.commands(Release)) == bool(endings[0])
    job = end(scheduler, parts[1], *endings[1])
    assert (job.state, job.attempts[0].reason) == (state, reason)


def test_a_node_that_falls_silent_stops_the_others_and_requeues_the_job():
    scheduler, (first, _) = gang()
    del scheduler.nodes["n2"]
    for _ in range(7):
        scheduler.wait(10), scheduler.beat()
    assert first.lease_id in {it.lease_id for it in scheduler.commands(Release)}
    job = end(scheduler, first, *STOPPED)
    assert (job.state, job.attempts[0].status) == ("queued", "lost")


def test_cores_are_reserved_and_a_node_with_only_cpu_ranks_still_holds_a_gpu():
    scheduler = fleet(cores=12, nodes=4)
    for _ in range(2):
        scheduler.submit(layout={"processes": 12, "threads_per_process": "$CPN / 3"})
    assert [(len(it.gpus), it.launch.ranks.threads) for it in scheduler.commands(Grant)] == [(1, 4)] * 4
    assert scheduler.why("2") == "its ranks do not fit on what is free: 4 GPUs and 0 cores"
    scheduler.end("1")
    assert len(scheduler.commands(Grant)) == 4


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"ranks": 5, "gpus_per_rank": 1}, "it needs 3 nodes with 8 cores and 2 GPUs"),
        ({"cores_per_rank": 9}, "each rank needs 9 cores"),
        ({"cores_per_rank": "$CPN / 9"}, "comes to 0"),
    ],
)
def test_a_layout_that_the_fleet_could_never_hold_is_refused_at_once(layout, message):
    scheduler = fleet()
    job = scheduler.state.jobs[scheduler.submit(layout=layout)]
    assert (job.state, message in job.reason) == ("rejected", True)


@pytest.mark.parametrize("large", [{"gpus": 2}, {"layout": TWO_NODES}, {"layout": {"cores_per_rank": 8}}])
def test_an_endless_stream_of_small_jobs_does_not_starve_a_large_one(large):
    scheduler, running = fleet(), []
    scheduler.submit(array="1-4", layout={"ranks": 1})
    running += [job_id for job_id, *_ in scheduler.placed()]
    running.sort(key=lambda it: scheduler.state.jobs[it].attempts[0].gpus)
    big = scheduler.submit(**large)
    scheduler.submit(array="1-1000", layout={"ranks": 1})
    for _ in range(20):
        scheduler.end(running.pop(0))
        running += [job_id for job_id, *_ in scheduler.placed()]
        if big in running:
            break
    assert (big in running, scheduler.clock > 10) == (True, True)


def test_a_short_job_may_use_what_is_kept_and_nothing_is_kept_while_an_owner_is_in_the_way():
    scheduler = fleet(nodes=1)
    scheduler.submit(ttl_seconds=600), scheduler.submit(gpus=2)
    scheduler.placed()
    scheduler.wait(11), scheduler.beat()
    scheduler.submit(), scheduler.submit(ttl_seconds=60)
    assert [job_id for job_id, *_ in scheduler.placed()] == ["4"]
    scheduler.end("4"), scheduler.placed()
    assert scheduler.why("3").startswith(
        "GPU 1 is kept for job 2, which is larger; a job with --time under 9m48s"
    )
    scheduler.nodes["n1"][0] = gpu(
        0, uuid="GPU-10", state="claimed", idle_seconds=None, lendable_in_seconds=None
    )
    scheduler.end("1", *EVICTED)
    assert [job_id for job_id, *_ in scheduler.placed()] == ["1"]


def test_a_wide_job_that_is_evicted_again_and_again_still_fits_in_a_message():
    scheduler = fleet(cores=2048)
    scheduler.submit(layout={"ranks": 4096})
    for _ in range(30):
        scheduler.placed(), scheduler.end("1", *EVICTED)
    for _ in range(4):
        scheduler.submit(command=["x" * 120_000])
    assert len(scheduler.state.jobs["1"].attempts) == 30
    assert len(encode(scheduler.state.jobs["1"])) < PAGE_BYTES / 2
    page = scheduler.ask().jobs(scheduler_api.ListJobs())
    assert (len(page.jobs), page.more) == (4, True)


@pytest.mark.parametrize("layout", [{"gpu_processes": "$GPN * 2"}, {"ranks": 4, "cores_per_rank": 8}])
def test_a_layout_that_would_hold_more_gpus_than_its_user_may_is_refused(layout):
    scheduler = fleet(nodes=4, fair_share={"cap": 3, "caps": {"bob": 4}})
    hers, his = (scheduler.state.jobs[scheduler.submit(user, layout=layout)] for user in ("alice", "bob"))
    assert (hers.state, hers.reason) == ("rejected", "it needs 4 GPUs, and you may lease 3 at once")
    assert (his.state, sum(len(it.gpus) for it in scheduler.commands(Grant))) == ("queued", 4)
