"""Admission, placement and `why` agree on what a GPU could ever run."""

import pytest

from sublet.contracts import scheduler_api
from sublet.units import parse_size
from tests.support.samples import GIB, gpu
from tests.support.scheduler import StoringScheduler

MIB = 2**20
BUSY = {"state": "busy", "idle_seconds": None, "lendable_in_seconds": None}

# For each rule: what a job asks for, the node's limits that rule it out, the refusal, and the words of `why`.
CASES = [
    ({"cpus": 10000}, {"cpus_per_gpu": 4}, "10000 cores for each GPU", "comes with only 4 cores"),
    (
        {"memory_bytes": 2**50},
        {"memory_per_gpu_bytes": GIB},
        "lower --mem",
        "comes with only 1 GiB of host memory",
    ),
    ({"ttl_seconds": 1801}, {"renews": False}, "lower --time", "is lent for 30m at most"),
    ({}, {"users": ("bob",)}, "no node runs jobs of alice", "is on a node that does not run jobs of alice"),
]


@pytest.mark.parametrize(("fields", "limits", "refusal", "_"), CASES)
def test_what_no_node_allows_is_refused_at_once_even_while_the_node_is_down(fields, limits, refusal, _):
    scheduler = StoringScheduler(limits={"n1": limits})
    first = scheduler.submit(**fields)
    scheduler.take()
    scheduler.restart(nodes_up=False)
    for job in map(scheduler.state.jobs.get, (first, scheduler.submit(**fields))):
        assert (job.state, refusal in job.reason) == ("rejected", True)


@pytest.mark.parametrize(("fields", "limits", "_", "obstacle"), CASES)
def test_what_one_node_allows_waits_for_that_node(fields, limits, _, obstacle):
    scheduler = StoringScheduler(limits={"n1": limits}, n1=[gpu(0)], n2=[gpu(0, uuid="other", **BUSY)])
    job_id = scheduler.submit(**fields)
    assert scheduler.placed() == []
    assert (
        scheduler_api.GpuVerdict("n1", 0, obstacle)
        in scheduler.ask().explain(scheduler_api.ExplainJob(job_id)).gpus
    )
    scheduler.nodes["n2"] = [gpu(0, uuid="other")]
    scheduler.beat()
    assert scheduler.placed() == [(job_id, "other")]


def test_a_node_with_no_network_runs_a_job_with_ranks_whole_or_not_at_all():
    def fleet(*without_network):
        nodes = {name: [gpu(0, uuid=f"{name}-0"), gpu(1, uuid=f"{name}-1")] for name in ("n1", "n2", "n3")}
        return StoringScheduler(limits={name: {"network": False} for name in without_network}, **nodes)

    scheduler = fleet("n1", "n2", "n3")
    for layout in ({"ranks": 4, "gpus_per_rank": 1}, {"ranks": 2, "ranks_per_node": 1}):
        job = scheduler.state.jobs[scheduler.submit(layout=layout)]
        assert (job.state, "guests.network" in job.reason) == ("rejected", True)
    scheduler.submit(layout={"ranks": 2, "gpus_per_rank": 1})
    assert [len(gpus) for _, *gpus in scheduler.placed()] == [2]

    scheduler = fleet("n1")
    scheduler.submit(layout={"ranks": 4, "gpus_per_rank": 1})
    assert sorted(first for _, first, _ in scheduler.placed()) == ["n2-0", "n3-0"]


def test_one_node_must_pass_every_rule():
    limits = {"n1": {"cpus_per_gpu": 2}, "n2": {"cpus_per_gpu": 64}}
    scheduler = StoringScheduler(limits=limits, n1=[gpu(0)], n2=[gpu(0, uuid="other", model="L4")])
    job = scheduler.state.jobs[scheduler.submit(gpu_model="H100", cpus=8)]
    assert job.reason == "it asks for 8 cores for each GPU, and a GPU comes with only 2; lower --cpus"


def test_the_cores_of_several_gpus_add_up():
    scheduler = StoringScheduler(limits={"n1": {"cpus_per_gpu": 0.7}}, n1=[gpu(index) for index in range(3)])
    assert [scheduler.state.jobs[scheduler.submit(gpus=3, cpus=it)].state for it in (2.1, 2.2)] == [
        "queued",
        "rejected",
    ]


def test_a_job_that_was_let_in_before_any_node_was_known_says_that_none_could_run_it():
    scheduler = StoringScheduler(limits={"n1": {"cpus_per_gpu": 4}}, n1=[])
    scheduler.submit(cpus=10000)
    scheduler.nodes["n1"] = [gpu(0)]
    scheduler.beat()
    assert scheduler.why().endswith("a GPU comes with only 4; lower --cpus")


@pytest.mark.parametrize(
    ("sold_as", "total_mib"), [(40, 40960), (80, 81920), (80, 81559), (141, 143771), (16, 15360), (48, 46068)]
)
@pytest.mark.parametrize("unit", ["GiB", "GB", "G"])
def test_the_size_that_a_card_is_sold_as_runs_when_it_is_empty_and_no_more_is_let_in(
    sold_as, total_mib, unit
):
    def card(taken_mib):
        free = (total_mib - taken_mib) * MIB
        return [gpu(0, memory_total_bytes=total_mib * MIB, lendable_memory_bytes=free)]

    scheduler = StoringScheduler(n1=card(total_mib // 4))
    job_id = scheduler.submit(gpu_memory_bytes=parse_size(f"{sold_as}{unit}"))
    assert (scheduler.placed(), scheduler.why().endswith(" free")) == ([], True)
    scheduler.nodes["n1"] = card(620)
    scheduler.beat()
    assert scheduler.placed() == [(job_id, "GPU-0")]
    larger = scheduler.state.jobs[scheduler.submit(gpu_memory_bytes=(sold_as + 1) * GIB)]
    assert larger.reason == f"it asks for {sold_as + 1} GiB on a GPU, and the largest has {sold_as} GiB"
