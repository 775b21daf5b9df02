"""`--node` and `--exclude`, and jobs whose working folder a node lacks."""

import pytest
from msgspec.structs import replace

from sublet.contracts import scheduler_api
from sublet.contracts.leases import LeaseReturned
from sublet.jobspec import node_names
from sublet_executor.keeper import like_shell
from sublet_executor.keeper.protocol import CannotRun
from tests.support.samples import gpu, outcome
from tests.support.scheduler import StoringScheduler

BUSY = {"state": "busy", "idle_seconds": None, "lendable_in_seconds": None}
MISSING = "cannot enter the working folder /home/a: No such file or directory; give another --cwd"


def fleet(count=3, busy=()):
    names = [f"n{number}" for number in range(1, count + 1)]
    return StoringScheduler(**{it: [gpu(0, uuid=it, **BUSY if it in busy else {})] for it in names})


def lacks_folder(scheduler, job_id="1", on=None, detail=MISSING):
    """End the job's attempt as a node does that lacks its folder. The nodes other than `on` are then stopped."""
    for part in scheduler.state.jobs[job_id].attempts[-1].leases:
        ended = outcome(part.lease_id, "released", "cancelled", None, scheduler.clock, ran=None)
        if on in (None, part.node):
            ended = replace(ended, status="failed", reason="could_not_start", exit_code=126, detail=detail)
        scheduler.hear(ended, LeaseReturned(part.lease_id), node=part.node)
    scheduler.wait(1)
    scheduler.beat()
    return scheduler.placed()


def test_lists_and_ranges_are_slurms():
    names = ("a", "gpu08", "gpu09", "gpu10", "gpu7", "r1n1", "r1n2", "b")
    assert node_names.expand(["a,gpu[08-10, 7]", "r[1]n[1-2], b a"]) == names


def test_a_job_runs_only_where_it_may_and_why_says_so():
    scheduler = fleet(busy=["n2"])
    scheduler.submit(node=["n[1-2]"], exclude=["n1"])
    scheduler.take()
    scheduler.restart()
    assert scheduler.placed() == []
    why = scheduler.ask().explain(scheduler_api.ExplainJob("1"))
    assert why.reason.startswith("GPU 0 of n2 is busy")
    assert [(it.node, it.obstacle) for it in why.gpus[1:]] == [
        ("n1", "is on a node that --exclude names"),
        ("n3", "is on a node that --node does not name"),
    ]
    scheduler.nodes["n2"] = [gpu(0, uuid="n2")]
    scheduler.beat()
    assert scheduler.placed() == [("1", "n2")]


def test_a_job_that_fits_is_found_among_many_that_name_other_nodes():
    scheduler = fleet(40, busy=[f"n{number}" for number in range(2, 41)])
    for number in range(40, 0, -1):
        last = scheduler.submit(node=[f"n{number}"])
    assert scheduler.placed() == [(last, "n1")]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"node": ["N1"]}, "there is no node 'N1' (--node); did you mean n1?"),
        ({"exclude": ["n1,other"]}, "there is no node 'other' (--exclude); see: sublet gpus"),
        ({"node": ["n1"], "exclude": ["n1"]}, "no node is left for it by --node and --exclude"),
        (
            {"exclude": ["n1,n2"], "layout": {"ranks": 2, "gpus_per_rank": 1}},
            "left for it by --exclude, its layout",
        ),
        ({"node": [""]}, "'' is not a list of nodes"),
        ({"node": ["n[1"]}, "'n[1' is not a list of nodes"),
        ({"node": ["n[3-1]"]}, "'3-1' is not a range"),
        ({"node": ["n[1-999999999][1-999999999]"]}, "1,000 nodes at most"),
    ],
)
def test_names_that_cannot_work_are_refused(fields, reason):
    scheduler = fleet()
    job = scheduler.state.jobs[scheduler.submit(**fields)]
    assert job.state == "rejected"
    assert reason in job.reason


def test_a_job_tries_each_node_once_for_its_folder_and_then_names_sync():
    scheduler = fleet(busy=["n3"])
    scheduler.submit(requeue=False)
    assert scheduler.placed() + lacks_folder(scheduler) + lacks_folder(scheduler) == [
        ("1", "n1"),
        ("1", "n2"),
    ]
    scheduler.restart()
    why = scheduler.ask().explain(scheduler_api.ExplainJob("1"))
    assert [it.obstacle for it in why.gpus[1:]] == [
        "is on a node that lacks its working folder or its environment (see --sync and --setup)"
    ] * 2
    scheduler.nodes["n3"] = [gpu(0, uuid="n3")]
    scheduler.beat()
    assert scheduler.placed() + lacks_folder(scheduler) == [("1", "n3")]
    job = scheduler.state.jobs["1"]
    assert (job.state, job.exit_status) == ("failed", 126)
    assert job.reason == f"{MISSING}, or send your folder with: --sync ."


@pytest.mark.parametrize(
    ("lending", "silent_seconds", "state"),
    [(False, 0, "failed"), (True, 700, "failed"), (True, 60, "queued")],
)
def test_a_job_does_not_wait_to_look_on_a_node_that_observes_or_is_long_down(lending, silent_seconds, state):
    scheduler = fleet(2)
    scheduler.limits["n2"] = {"lending": lending}
    scheduler.beat()
    if silent_seconds:
        del scheduler.nodes["n2"]
        scheduler.wait(silent_seconds)
        scheduler.beat()
    scheduler.submit()
    assert scheduler.placed() + lacks_folder(scheduler) == [("1", "n1")]
    assert scheduler.state.jobs["1"].state == state


@pytest.mark.parametrize("view", [None, []])
def test_a_job_tries_each_node_for_its_python_environment(tmp_path, view):
    python = tmp_path / "bin/python"
    if view is not None:
        python.parent.mkdir()
        python.touch(0o755)
    with pytest.raises(CannotRun) as failure:
        like_shell.require_programs(
            {"programs": {"python": str(python)}, "view": view, "lacking_folder": None}, "python", {}
        )
    scheduler = fleet(2)
    scheduler.submit()
    tried = scheduler.placed() + lacks_folder(scheduler, detail=failure.value.text)
    assert (tried, lacks_folder(scheduler, detail=failure.value.text)) == ([("1", "n1"), ("1", "n2")], [])
    assert (scheduler.state.jobs["1"].state, scheduler.state.jobs["1"].reason) == (
        "failed",
        failure.value.text,
    )


def test_a_task_gives_up_after_ten_nodes_and_its_array_counts_it():
    scheduler = fleet(12)
    scheduler.submit(array="1")
    scheduler.placed()
    assert [len(lacks_folder(scheduler, "1_1")) for _ in range(10)] == [1] * 9 + [0]
    assert (scheduler.state.jobs["1"].state, scheduler.state.jobs["1"].exit_status) == ("failed", 126)


def test_a_job_across_nodes_avoids_only_the_node_that_lacks_its_folder():
    scheduler = fleet()
    scheduler.submit(layout={"ranks": 2, "gpus_per_rank": 1})
    assert scheduler.placed() == [("1", "n1"), ("1", "n2")]
    assert sorted(lacks_folder(scheduler, on="n2")) == [("1", "n1"), ("1", "n3")]
