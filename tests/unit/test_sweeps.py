"""Arrays, dependencies, priorities, keys and retries."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sublet.contracts import scheduler_api
from sublet.contracts.leases import Grant, Release
from sublet.jobspec import arrays
from sublet_scheduler.api.job_events import JobEvents
from tests.support.samples import TRACE, at, gpu
from tests.support.scheduler import VirtualScheduler

FAIL = ("failed", "exited", 3)


def gpus(count):
    return {"n1": [gpu(index) for index in range(count)]}


def ids(scheduler):
    return [job_id for job_id, *_ in scheduler.placed()]


def retry(scheduler, job_id, user="alice", **fields):
    sequence = scheduler.state.last_submission + 1
    scheduler.state.submit(
        sequence, user, json.dumps({"retry": job_id} | fields).encode(), TRACE, 0, at(scheduler.clock)
    )
    return scheduler.state.jobs[str(sequence)]


def test_a_huge_array_is_one_record_and_one_row_until_its_tasks_have_their_turn():
    scheduler = VirtualScheduler(**gpus(3))
    scheduler.submit(array="1-100000%2")
    assert (ids(scheduler), len(scheduler.state.jobs)) == (["1_1", "1_2"], 3)
    scheduler.end("1_2")
    assert ids(scheduler) == ["1_3"]
    (row,) = scheduler.ask().jobs(scheduler_api.ListJobs()).jobs
    assert (row.id, row.reason) == ("1", "99999 queued, 1 succeeded")
    assert scheduler.why("1_99999") == "its turn in the array has not come (2 run at once)"


def test_an_arrays_counts_are_told_now_and_then_and_its_tasks_and_its_end_at_once():
    scheduler, news = VirtualScheduler(**gpus(1)), JobEvents()

    def told(clock, *changed):
        due = news.due({it: scheduler.state.jobs[it] for it in changed}, clock)
        return [(it.id, it.array.succeeded if it.array else it.state) for it in due]

    scheduler.submit(array="1-2")
    assert (ids(scheduler), told(0, "1")) == (["1_1"], [("1", 0)])
    scheduler.end("1_1")
    assert told(0.01, "1", "1_1") == [("1_1", "succeeded")]
    assert (told(0.05), told(0.1), told(0.15)) == ([], [("1", 1)], [])
    assert ids(scheduler) == ["1_2"]
    scheduler.end("1_2")
    assert told(0.16, "1") == [("1", 2)]


def test_a_line_is_one_argument_and_a_variable_whatever_it_holds():
    scheduler = VirtualScheduler(**gpus(2))
    scheduler.submit(command=["echo", "{}", "d={}"], each_line=["skipped", "$(rm) 'a b'"], array="2")
    (grant,) = scheduler.commands(Grant)
    assert grant.launch.command == ("echo", "$(rm) 'a b'", "d={}")
    assert grant.launch.env == {
        "SUBLET_ARRAY_ID": "1",
        "SUBLET_TASK_ID": "2",
        "SUBLET_TASK_LINE": "$(rm) 'a b'",
    }


def test_an_evicted_task_keeps_its_place_and_its_slot_across_a_restart():
    scheduler = VirtualScheduler(**gpus(2))
    scheduler.submit(array="0-4:2%1")
    assert ids(scheduler) == ["1_0"]
    scheduler.end("1_0", "preempted", "owner_resumed", None)
    for task in ("1_0", "1_2", "1_4"):
        scheduler.restart()
        assert ids(scheduler) == [task]
        scheduler.end(task)
    job = scheduler.state.jobs["1"]
    assert (job.state, job.reason, job.exit_status) == ("succeeded", "3 succeeded", 0)


def test_max_fails_cancels_the_rest_and_retry_runs_only_what_did_not_succeed():
    scheduler = VirtualScheduler(**gpus(4))
    scheduler.submit(array="1-9", max_fails=1, env={"SECRET": "kept"})
    scheduler.placed()
    assert "has not finished" in retry(scheduler, "1", failed=True).reason
    for task, how in (("1_1", FAIL), ("1_2", ()), ("1_3", FAIL)):
        scheduler.end(task, *how)
    assert {it.lease_id for it in scheduler.commands(Release)} == {scheduler.lease("1_4")}
    scheduler.end("1_4", "released", "cancelled", None)
    job = scheduler.state.jobs["1"]
    assert (job.state, job.exit_status, job.array.tally) == (
        "failed",
        3,
        "1 succeeded, 2 failed, 6 cancelled",
    )
    assert scheduler.ask().find("1_9").state == "cancelled"
    assert "you have no job" in retry(scheduler, "1", user="bob").reason
    again = retry(scheduler, "1", failed=True)
    assert (again.array.indices, again.array.max_fails, again.env) == ("1,3-9", 1, {"SECRET": "kept"})


def test_a_task_can_be_cancelled_before_its_turn():
    scheduler = VirtualScheduler(**gpus(4))
    scheduler.submit(array="1-4")
    assert scheduler.ask().cancel(scheduler_api.CancelJobs(("1_3", "1_1"))).job_ids == ("1_3", "1_1")
    assert ids(scheduler) == ["1_2", "1_4"]
    scheduler.end("1_2"), scheduler.end("1_4")
    assert (scheduler.state.jobs["1"].state, scheduler.state.jobs["1"].reason) == (
        "cancelled",
        "2 succeeded, 2 cancelled",
    )


def test_a_sweeps_successes_push_nothing_else_out_of_history_and_go_with_their_array():
    scheduler = VirtualScheduler(history=2)
    scheduler.submit(), scheduler.submit(array="1-5")
    for _ in range(6):
        scheduler.end(*ids(scheduler))
    assert [*scheduler.state.jobs] == ["1", "2", "2_4", "2_5"]
    for _ in range(2):
        scheduler.submit()
        scheduler.end(*ids(scheduler))
    assert [*scheduler.state.jobs] == ["3", "4"]


def test_a_job_runs_after_others_succeed_and_a_failure_cancels_a_chain_of_any_length():
    scheduler = VirtualScheduler(history=5000, jobs_per_user=5000, **gpus(4))
    scheduler.submit(array="1-2"), scheduler.submit(after=["1"])
    for previous in range(2, 2000):
        scheduler.submit(after=[str(previous)])
    assert (ids(scheduler), scheduler.why("2")) == (["1_1", "1_2"], "it runs after job 1")
    scheduler.end("1_1")
    assert "is one task; name the whole array" in scheduler.state.jobs[scheduler.submit(after=["1_1"])].reason
    scheduler.restart()
    assert ids(scheduler) == []
    scheduler.end("1_2")
    assert ids(scheduler) == ["2"]
    scheduler.end("2", *FAIL)
    assert scheduler.state.jobs["3"].reason == "it was to run after job 2, which failed"
    assert scheduler.state.jobs["2000"].state == "cancelled"
    assert scheduler.state.jobs[scheduler.submit("bob", after=["1"])].state == "rejected"


def test_priority_orders_a_users_own_jobs_and_nobody_elses():
    scheduler = VirtualScheduler(**gpus(4))
    scheduler.submit("bob", priority=-5)
    for priority in (0, 9, 1):
        scheduler.submit(priority=priority)
    assert ids(scheduler) == ["1", "3", "4", "2"]


def test_a_repeated_key_names_the_first_job_for_that_user_alone():
    scheduler = VirtualScheduler(**gpus(4))
    scheduler.submit(key="k")
    scheduler.restart()
    repeat, others = (
        scheduler.submit(key="k", env={"PATH": "/another/shell"}),
        scheduler.submit("bob", key="k"),
    )
    changes = {"command": ["x"], "env": {"LR": "0.2"}, "cwd": "/elsewhere", "layout": {"ranks": 2}}
    different = [scheduler.submit(key="k", **{name: value}) for name, value in changes.items()]
    scheduler.restart()
    assert (scheduler.ask().find(repeat).id, ids(scheduler)) == ("1", ["1", others])
    assert all("its key is that of job 1" in scheduler.state.jobs[it].reason for it in different)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(
            ({"array": text}, "write it like")
            for text in ("5-1", "a", "1-5:0", "1-5%0", "", "%2", "1,,2", "²")
        ),
        ({"array": "1-5,5"}, "twice"),
        ({"array": "0-1000000"}, "at most"),
        ({"array": "0-1", "each_line": ["a"]}, "numbered 1 to 1"),
        ({"each_line": []}, "at least one line"),
        ({"each_line": ["a\0"]}, "NUL"),
        ({"packed_lines": "AAAA"}, "UTF-8"),
        ({"max_fails": 1}, "for an array"),
    ],
)
def test_a_malformed_array_is_rejected_with_the_cause(fields, message):
    scheduler = VirtualScheduler()
    job = scheduler.state.jobs[scheduler.submit(**fields)]
    assert (job.state, message in job.reason) == ("rejected", True)


@given(st.sets(st.integers(0, 60), min_size=1))
def test_indices_survive_being_written_down(numbers):
    found = arrays.indices(arrays.as_text(numbers))
    assert [found[found.position(it)] for it in sorted(numbers)] == [*found] == sorted(numbers)


def test_no_submission_or_cancellation_makes_a_record_too_large_for_a_message():
    scheduler = VirtualScheduler()
    job = scheduler.state.jobs[scheduler.submit(command=["echo", *["{}"] * 70], each_line=["x" * 16000])]
    assert (job.state, "70 copies of the longest line" in job.reason) == ("rejected", True)
    scheduler.submit(array="1-1000000")
    cancel = scheduler.ask().cancel
    assert cancel(scheduler_api.CancelJobs(("2_5", "2_5"))).job_ids == ("2_5",)
    refusal = cancel(scheduler_api.CancelJobs(tuple(f"2_{index}" for index in range(10, 1010))))
    assert ("cancel all of job 2" in refusal.error, scheduler.state.jobs["2"].array.early) == (True, (5,))
