"""Long queues and long lists. These count steps and bytes; tests/benchmarks/growth.py measures time."""

import random
import zlib
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet.contracts import scheduler_api
from sublet.contracts.layouts import Layout
from sublet.jobspec import arrays
from sublet_scheduler.nodes.view import NodeView
from sublet_scheduler.placement import choose, explain
from tests.support.samples import GIB, gpu
from tests.support.scheduler import StoringScheduler, VirtualScheduler

BUSY = {"state": "busy", "idle_seconds": None, "lendable_in_seconds": None}
SMALL = {"memory_total_bytes": 24 * GIB, "lendable_memory_bytes": 24 * GIB, "model": "L4"}


def counting(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def one_small_gpu_free():
    limits = {"n1": {"cpus_per_gpu": 4, "memory_per_gpu_bytes": 8 * GIB}}
    big = [gpu(index, uuid=f"big{index}", **BUSY) for index in range(2)]
    return StoringScheduler(limits=limits, cores=2000, n1=[gpu(0, **SMALL)], n2=big)


@pytest.mark.parametrize(
    "fields",
    [
        lambda n: {"gpus": 2, "memory_bytes": GIB + n},
        lambda n: {"gpu_memory_bytes": 25 * GIB + n},
        lambda n: {"cpus": 5 + n / 1000, "priority": n % 7},
        lambda n: {"gpu_model": "H100", "ttl_seconds": 1 + n},
        lambda n: {"layout": {"ranks": 2 + n, "gpu_processes": 2}},
    ],
)
def test_distinct_jobs_that_do_not_fit_cost_a_round_little_and_hold_up_no_job_that_does(fields):
    scheduler = one_small_gpu_free()
    for number in range(600):
        scheduler.submit(**fields(number))
    late, later = scheduler.submit(memory_bytes=GIB), scheduler.submit(memory_bytes=GIB + 1)
    with counting(choose, "choose") as searches:
        assert scheduler.placed() == [(late, "GPU-0")]
        scheduler.end(late)
        assert scheduler.placed() == [(later, "GPU-0")]
        scheduler.end(later)
        assert scheduler.placed() == []
    assert searches.call_count < 3 * 50
    assert len(scheduler.state.table.waiting) == 600


def test_a_search_that_can_rule_out_nothing_in_bulk_is_spread_over_rounds():
    scheduler = one_small_gpu_free()
    for number in range(1000):
        scheduler.submit(**{"cpus": 5 + number} if number % 2 else {"memory_bytes": 9 * GIB + number})
    late = scheduler.submit()
    rounds = []
    for _ in range(10):
        with counting(choose, "choose") as searches:
            rounds += scheduler.placed()
        assert searches.call_count < 300
    assert rounds == [(late, "GPU-0")]


def test_a_node_is_kept_for_a_large_job_in_a_mixed_class():
    scheduler = VirtualScheduler(n1=[gpu(0), gpu(1)], n2=[gpu(0, uuid="other", **BUSY | SMALL)])
    for number in range(20):
        scheduler.submit(gpu_model="L4", memory_bytes=GIB + number)
    first = scheduler.submit()
    assert scheduler.placed() == [(first, "GPU-0")]
    large = scheduler.submit(gpus=2)
    scheduler.placed(), scheduler.wait(11), scheduler.beat()
    scheduler.submit()
    assert scheduler.placed() == []
    scheduler.end(first)
    assert scheduler.placed() == [(large, "GPU-0", "GPU-1")]


JOBS = st.fixed_dictionaries(
    {
        "gpus": st.integers(1, 3),
        "gpu_memory_bytes": st.integers(1, 40).map(GIB.__mul__),
        "cpus": st.integers(1, 12),
        "priority": st.integers(-1, 1),
    }
)


@settings(max_examples=40)
@given(st.lists(JOBS, min_size=30, max_size=60))
def test_jobs_in_mixed_classes_start_in_the_order_that_trying_each_in_turn_gives(asked):
    big = [gpu(index, uuid=f"big{index}", **BUSY) for index in range(3)]
    scheduler = StoringScheduler(
        limits={"n1": {"cpus_per_gpu": 4}}, n1=[gpu(it, **SMALL) for it in range(5)], n2=big
    )
    scheduler.rules = scheduler.rules._replace(reserve_after_seconds=10**6)
    scheduler.take(), scheduler.restart()
    waiting = {}
    for some in (asked[:25], asked[25:30], asked[30:]):
        waiting |= {scheduler.submit(**it): it for it in some}
        free, expected = 5, []
        for job_id, it in sorted(waiting.items(), key=lambda it: -it[1]["priority"]):
            if it["gpus"] <= free and it["gpu_memory_bytes"] <= 24 * GIB and it["cpus"] <= 4 * it["gpus"]:
                free -= waiting.pop(job_id)["gpus"]
                expected.append(job_id)
        assert [job_id for job_id, *_ in scheduler.placed()] == expected
        for job_id in expected:
            scheduler.end(job_id, ran=3600)


COUNTS = st.sampled_from([0, 1, 2, 3, 5, "$GPN", "$GPN - 2", "$CPN / 2"])
LAYOUTS = st.builds(Layout, **dict.fromkeys(Layout.__struct_fields__[:5], COUNTS))
ROOMS = st.lists(st.tuples(st.integers(1, 8), st.integers(1, 3)), min_size=1, max_size=4)


@settings(max_examples=300)
@given(LAYOUTS, LAYOUTS, ROOMS)
def test_the_least_of_two_layouts_fits_wherever_one_of_them_does(one, other, rooms):
    offers = []
    for number, (cores, gpus) in enumerate(rooms):
        node = NodeView(str(number), 0)
        node.cores, node.hardware = cores, (None,) * gpus
        offers += [choose.GpuOffer(node, gpu(index)) for index in range(gpus)]
    first, second = (choose.ANY_JOB._replace(layout=it) for it in (one, other))
    fits = [choose.choose(it, offers, NodeView.free_cores) for it in (first, second, first.least(second))]
    assert fits[2] or not any(fits)


def test_listing_many_distinct_jobs_on_a_large_fleet_explains_the_first_and_points_to_why_for_the_rest():
    scheduler = VirtualScheduler(**{f"n{number}": [gpu(0, **BUSY)] for number in range(500)})
    for number in range(50):
        scheduler.submit(memory_bytes=GIB + number)
    with counting(explain, "obstacle") as looks:
        listed = scheduler.ask().jobs(scheduler_api.ListJobs()).jobs
    assert looks.call_count == 5000
    assert ("is busy" in listed[0].reason, listed[-1].reason) == (
        True,
        "waiting for a GPU; see: sublet why 1",
    )
    assert "is busy" in scheduler.why("1")


def test_pages_of_every_filter_hold_each_job_once_as_states_change_and_history_drops_jobs():
    scheduler, dice = VirtualScheduler(history=15, n1=[gpu(index) for index in range(4)]), random.Random(1)
    array = scheduler.submit(array="40-60,1-20%2")
    for _ in range(40):
        scheduler.submit(dice.choice(["alice", "bob"]), gpus=dice.choice([1, 1, 1, 9]))
        scheduler.placed()
        job = dice.choice([it for it in scheduler.state.jobs.values() if it.open_attempt])
        scheduler.end(job.id, *dice.choice([(), ("failed", "exited", 1)]))
    newest_first = sorted(scheduler.state.jobs.values(), key=lambda it: it.order, reverse=True)
    for states in ((), ("queued",), ("failed", "rejected", "succeeded")):
        for admin, array_id in ((True, None), (False, None), (False, array)):
            found, more = [], True
            while more:
                before = found[-1].order[bool(array_id)] if found else None
                page = scheduler.ask(admin=admin).jobs(
                    scheduler_api.ListJobs(states, before, 3, array_id=array_id)
                )
                found, more = [*found, *page.jobs], page.more
            assert [it.id for it in found] == [
                it.id
                for it in newest_first
                if it.array_id == array_id
                and (admin or it.user == "alice")
                and it.state in (states or [it.state])
            ]


def test_a_job_after_many_is_stored_twice_and_still_says_which_it_waits_for():
    scheduler = StoringScheduler(history=5)
    others = [scheduler.submit() for _ in range(50)]
    last = scheduler.submit(after=others)
    for done, job_id in enumerate(others):
        assert scheduler.placed() == [(job_id, "GPU-0")]
        if done % 20 == 0:  # history has dropped most of those that succeeded
            scheduler.restart()
        assert scheduler.ask().job(scheduler_api.GetJob(last)).jobs[0].waiting_for == tuple(others[done:])
        scheduler.end(job_id)
    assert scheduler.placed() == [(last, "GPU-0")]
    assert sum(f'"id":"{last}"'.encode() in batch for batch in scheduler.journal) == 2


def test_a_failure_after_many_successes_cancels_the_job_and_a_cancelled_job_keeps_what_it_waited_for():
    scheduler = StoringScheduler()
    others = [scheduler.submit() for _ in range(3)]
    kept, cancelled = scheduler.submit(after=others), scheduler.submit(after=others)
    scheduler.placed(), scheduler.end("1"), scheduler.placed()
    scheduler.ask().cancel(scheduler_api.CancelJobs((cancelled,)))
    scheduler.take(), scheduler.restart()
    scheduler.end("2", "failed", "exited", 1)
    assert scheduler.state.jobs[kept].reason == "it was to run after job 2, which failed"
    assert scheduler.state.jobs[cancelled].waiting_for == ("2", "3")


def test_a_task_unpacks_little_of_its_arrays_lines_however_many_arrays_take_turns():
    scheduler = VirtualScheduler()
    arrays = [scheduler.submit(each_line=[f"{name} {'x' * 200}"] * 2000) for name in range(12)]
    with counting(zlib, "decompressobj") as whole:
        for index in (1, 1000, 2000):
            lines = [scheduler.ask().find(f"{it}_{index}").env["SUBLET_TASK_LINE"] for it in arrays]
            assert lines == [f"{name} {'x' * 200}" for name in range(12)]
    assert whole.call_count == 0


@given(st.lists(st.sampled_from(["", "a", "é" * 9000, "b" * 2**14]), min_size=1, max_size=12))
def test_lines_read_back_across_their_blocks(lines):
    found = arrays.lines(arrays.pack(lines))
    assert [found[position] for position in range(len(found))] == [*found] == lines
