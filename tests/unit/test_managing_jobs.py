"""Filters, ranges of tasks, holds, updates and the end of a log: the client against the scheduler's deciding code."""

import asyncio
import fnmatch
import time
from datetime import datetime, timedelta

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet import AsyncClient, SubletError
from sublet.client import job_selection, log_tail
from sublet.contracts import scheduler_api as api
from sublet.contracts.base import encode
from sublet.contracts.jobs import LogChunk
from sublet.contracts.leases import Grant, LeaseStarted, Release
from sublet.contracts.rpc import unwrap
from sublet.jobspec import arrays
from sublet_cli.commands.jobs import parse_ids
from sublet_scheduler.api import job_search
from sublet_scheduler.api.queries import ROUTES
from tests.support.samples import TRACE, at, gpu
from tests.support.scheduler import StoringScheduler

EVICTED = ("preempted", "owner_resumed", None)
CANCELLED = ("released", "cancelled", None)


class Caller:
    """A client whose requests go, as bytes, straight to a virtual scheduler."""

    def __init__(self, scheduler, user="alice", admin=False):
        self.requests, self._client = [], AsyncClient()

        async def ask(request):
            self.requests.append(request := msgspec.json.decode(encode(request), type=type(request)))
            (route,) = [it for it in ROUTES if it.kind is type(request)]
            return unwrap(route.handler(scheduler.ask(user, admin), request))

        self._client.ask = ask

    def __getattr__(self, name):
        return lambda *ids, **options: asyncio.run(getattr(self._client, name)(*ids, **options))

    def ids(self, **options):
        return [it.id for it in self.jobs(**options)]


def cluster(gpus=1, **options):
    scheduler = StoringScheduler(**{"n1": [gpu(index) for index in range(gpus)]} | options)
    return scheduler, Caller(scheduler)


def start(scheduler):
    """Place what can be placed, and have it run."""
    ids = [job_id for job_id, *_ in scheduler.placed()]
    for job_id in ids:
        node = scheduler.state.jobs[job_id].attempts[-1].node
        scheduler.hear(LeaseStarted(scheduler.lease(job_id), at=at(scheduler.clock).wall), node=node)
    return ids


def test_each_filter_narrows_the_list_and_an_array_is_on_a_node_task_by_task():
    scheduler, alice = cluster(n2=[gpu(0, uuid="other")])
    scheduler.submit(name="tune-a", array="1-3", submitted_at=time.time() - 7200)
    assert start(scheduler) == ["1_1", "1_2"]
    node = scheduler.end("1_1").attempts[0].node
    assert start(scheduler) == ["1_3"]
    for user, name in (("alice", "tune-b"), ("alice", None), ("bob", "tune-b")):
        scheduler.submit(user, name=name, submitted_at=time.time())
    assert (alice.ids(name="tune*"), alice.ids(name="tune"), alice.ids(name="*")) == (
        ["1", "2"],
        [],
        ["1", "2"],
    )
    assert (alice.ids(since="1h"), alice.ids(before=timedelta(hours=1))) == (["2", "3"], ["1"])
    assert (alice.ids(node=node), alice.ids(node=node, states=["running"])) == (["1_1", "1_3"], ["1_3"])
    assert alice.ids(array=1, node=node, limit=1) == ["1_3"]
    assert alice.ids(ids=["last", "4", "99", "1_2-9", 1]) == ["1", "1_2", "1_3", "3"]
    admin = Caller(scheduler, "root", admin=True)
    assert (admin.ids(name="tune-b"), admin.ids(user="bob")) == (["2", "4"], ["4"])
    with pytest.raises(SubletError, match="only an admin"):
        alice.jobs(user="bob")
    scheduler.end("1_3", *EVICTED)
    assert alice.ids(node=node) == ["1_1"]


def test_a_request_looks_at_few_records_and_pages_miss_nothing(monkeypatch):
    scheduler, alice = cluster()
    scheduler.submit(array="1-12", name="rare")
    for _ in range(11):
        scheduler.end(*start(scheduler))
    for number in range(2, 21):
        scheduler.submit(name="rare" if number % 7 == 0 else "usual")
    monkeypatch.setattr(job_search, "RECORDS_A_REQUEST", 4)
    assert (alice.ids(name="rare"), len(alice.requests)) == (["1", "7", "14"], 5)
    assert alice.ids(name="rare", limit=2) == ["7", "14"]
    assert alice.ids(node="n1") == alice.ids(array=1, name="rare") == alice.ids(ids="1_1-11")
    assert len(alice.ids(node="n1")) == 11
    alice.requests.clear()
    assert (alice.cancel(name="rare"), len(alice.requests)) == (["1", "7", "14"], 6)


def test_a_filter_reaches_another_users_jobs_only_if_an_admin_names_them():
    scheduler, alice = cluster()
    for user in ("alice", "bob", "bob", "root"):
        scheduler.submit(user, name="x")
    admin = Caller(scheduler, "root", admin=True)
    for ids, options in (((), {"user": "bob"}), ((1, 2), {"name": "x"})):
        with pytest.raises(SubletError, match=r"only an admin|no job '2'"):
            alice.cancel(*ids, **options)
    assert (alice.cancel(), alice.cancel(name=None), alice.hold(), alice.cancel(1, name="y")) == ([],) * 4
    assert (admin.hold("all"), admin.cancel(name="*"), admin.cancel(2, name="x")) == (["4"], ["4"], ["2"])
    assert (admin.cancel(user="bob"), alice.job(1).state) == (["3"], "queued")


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"name": ""}, "is empty"),
        ({"states": iter(())}, "is empty"),
        ({"states": ["pending"]}, "not a state"),
        ({"nmae": "x"}, "did you mean name"),
        ({"user": 5}, "user is not valid"),
        ({"node": "typo"}, "no node 'typo'"),
        ({"since": "1h", "before": "2h"}, "since is later"),
        *(
            ({"since": it}, "not a moment")
            for it in (3600, "2", "14:30:00", "20260131", "2026-13-01", "soon")
        ),
    ],
)
def test_an_unclear_filter_cancels_nothing(filters, message):
    scheduler, alice = cluster()
    scheduler.submit()
    with pytest.raises((SubletError, TypeError), match=message):
        alice.cancel("all", **filters)
    assert alice.job(1).state == "queued"


def test_a_date_is_local_and_a_scheduler_refuses_a_filter_that_it_does_not_know():
    assert (
        job_selection.build_filter({"since": "2026-01-31 18:00"}).since
        == datetime(2026, 1, 31, 18).timestamp()
    )
    for kind, fields in ((api.ChangeJobs, {"action": "cancel"}), (api.FindJobs, {})):
        for newer in ({"filter": {"label": "x"}}, {"filter": {}, "label": "x"}):
            with pytest.raises(msgspec.ValidationError, match="unknown field `label`"):
                msgspec.convert(fields | newer, kind)


@given(st.text("ab*", max_size=6), st.text("ab", max_size=6))
def test_a_star_stands_for_any_text(pattern, name):
    assert job_search.name_matches(pattern, name) == fnmatch.fnmatchcase(name, pattern)


def test_cancelling_what_is_queued_lets_started_tasks_finish_and_the_rest_can_be_retried():
    scheduler, alice = cluster(2)
    scheduler.submit(array="1-100000")
    assert start(scheduler) == ["1_1", "1_2"]
    scheduler.end("1_2")
    assert scheduler.placed() == [("1_3", "GPU-1")]  # it is being started, and is still shown as queued
    assert alice.cancel(states=["queued"]) == ["1"]
    assert (scheduler.commands(Release), alice.job(1).array.cancelled) == ([], 99997)
    scheduler.restart()
    scheduler.end("1_3", *EVICTED)
    assert (start(scheduler), alice.cancel(1, states=["queued"])) == (["1_3"], [])
    scheduler.end("1_3")
    assert (start(scheduler), alice.cancel(1)) == ([], ["1"])
    assert [it.lease_id for it in scheduler.commands(Release)] == [scheduler.lease("1_1")]
    scheduler.end("1_1", *CANCELLED)
    scheduler.state.submit(2, "alice", b'{"retry": "1", "failed": true}', TRACE, 0, at(scheduler.clock))
    assert (alice.job(1).state, alice.job(2).array.indices) == ("cancelled", "1,4-100000")


def test_cancelling_on_a_node_leaves_the_rest_of_an_array():
    scheduler, alice = cluster(n2=[gpu(0, uuid="other")])
    scheduler.submit(array="1-3")
    start(scheduler)
    assert alice.cancel(node=alice.job("1_2").attempts[0].node) == ["1_2"]
    scheduler.end("1_2", *CANCELLED)
    assert (start(scheduler), alice.job("1_1").cancel_reason) == (["1_3"], None)


def test_a_range_covers_the_tasks_that_the_array_has_even_if_history_dropped_some():
    scheduler, alice = cluster(history=1)
    scheduler.submit(array="0-90:10,5")
    for _ in range(3):
        scheduler.end(*start(scheduler))
    assert alice.cancel("last_1-45") == ["1_5", "1_30", "1_40"]
    scheduler.submit()
    for word, message in (
        ("1_91-99", "has the tasks 0-90:10,5"),
        ("2_1-5", "not an array"),
        ("3_1-5", "no job"),
    ):
        with pytest.raises(SubletError, match=message):
            alice.cancel("1_50-60", word)
    assert start(scheduler) == ["1_50"]


@given(st.sampled_from(["1-9", "20,3-5,9", "0-20:4,1-21:4,2"]), st.integers(0, 25), st.integers(0, 25))
def test_indices_within_bounds(text, low, high):
    every = arrays.indices(text)
    assert every.within(low, high) == sorted(it for it in every if low <= it <= high)
    assert every.position(low) == ([*every].index(low) if low in [*every] else None)


def test_ids_as_people_write_them():
    assert parse_ids(("3,9_1-50", "9_[1-3, 7]", "7")) == ["3", "9_1-50", "9_1-3", "9_7", "7"]
    for word, message in (("9_1-3,7", "write 9_7 for the task"), ("9_1-9_5", "like 7, 1,3,5-8, 9_1-50")):
        with pytest.raises(SubletError, match=message):
            parse_ids((word,))


def test_a_held_job_waits_through_a_restart_and_keeps_its_place():
    scheduler, alice = cluster()
    for _ in range(3):
        scheduler.submit()
    assert (alice.hold(1, reason="bad data"), start(scheduler), alice.hold(2)) == (["1"], ["2"], ["2"])
    assert scheduler.commands(Release) == []
    scheduler.restart()
    assert alice.why(1).reason == "held by alice (bad data); release it with: sublet release 1"
    assert "if it stops, it is held" in alice.job(2).reason
    scheduler.end("2", *EVICTED)
    assert (alice.release(1, 3), start(scheduler)) == (["1"], ["1"])
    scheduler.end("1")
    assert start(scheduler) == ["3"]


@pytest.mark.parametrize(("held", "tried"), [("1", "1"), ("1", "1_2"), ("1_2", "1_2"), ("1_1-2", "1")])
def test_only_an_admin_lifts_an_admins_hold(held, tried):
    scheduler, alice = cluster(2)
    scheduler.submit(array="1-2")
    admin = Caller(scheduler, "root", admin=True)
    admin.hold(held)
    alice.hold(held)
    with pytest.raises(SubletError, match="held by root; ask an admin"):
        alice.release(tried)
    assert "1_2" not in start(scheduler)
    admin.release(tried)
    assert "1_2" in start(scheduler)


def test_held_tasks_are_passed_over_and_released_ones_keep_to_the_limit():
    scheduler, alice = cluster(4)
    scheduler.submit(array="1-9%2")
    assert (alice.hold("1_1-3"), start(scheduler)) == (["1_1", "1_2", "1_3"], ["1_4", "1_5"])
    assert (alice.job(1).reason, alice.release("1_1-3")[0]) == ("2 running, 7 queued; 3 tasks held", "1_1")
    assert (start(scheduler), alice.hold(1)) == ([], ["1"])
    scheduler.end("1_4"), scheduler.end("1_5", *EVICTED)
    assert (start(scheduler), alice.release("1_9"), start(scheduler)) == ([], ["1_9"], ["1_9"])
    scheduler.end("1_9")
    assert (alice.release(1), sorted(start(scheduler))) == (["1"], ["1_1", "1_5"])


def test_a_retry_runs_the_tasks_that_were_passed_over_and_not_those_that_succeeded_early():
    scheduler, alice = cluster()
    scheduler.submit(array="1-5")
    alice.hold("1_1", 1), alice.release("1_4")
    scheduler.end(*start(scheduler))
    alice.cancel(1)
    scheduler.state.submit(2, "alice", b'{"retry": "1", "failed": true}', TRACE, 0, at(scheduler.clock))
    assert alice.job(2).array.indices == "1-3,5"


def test_an_arrays_record_lists_only_so_many_held_tasks():
    scheduler, alice = cluster()
    scheduler.submit(array="1-5000")
    assert len(alice.hold("1_1-1000")) == len(alice.hold("1_1-1000")) == 1000
    with pytest.raises(SubletError, match="hold all of job 1"):
        alice.hold(1, "1_1001")
    assert (start(scheduler), alice.hold(1)) == (["1_1001"], ["1"])
    with pytest.raises(SubletError, match="release all of job 1"):
        alice.release("1_2000-3000")


STEPS = st.tuples(
    st.sampled_from(["hold", "hold", "release", "release", "cancel", "end", "evict", "restart"]),
    st.sampled_from(["1", "1_1", "1_2-3", "1_4", "1_3-6", "1_6"]),
)


@settings(max_examples=100)
@given(st.lists(STEPS, max_size=12))
def test_whatever_is_held_and_released_no_held_task_starts_and_every_other_runs_once(steps):
    scheduler, alice = cluster(3)
    scheduler.submit(array="1-6%2")
    held, cancelled, succeeded = set(), set(), []

    def running():
        return [it for it in scheduler.state.jobs.values() if it.open_attempt]

    def place():
        for job in running():
            if job.cancel_reason:
                scheduler.end(job.id, *CANCELLED)
        assert not (held | cancelled).intersection(start(scheduler))
        assert len(running()) <= 2

    for action, word in [*steps, ("release", "1"), *[("end", "")] * 6]:
        low, _, high = (word[2:] or "1-6").partition("-")
        tasks = {f"1_{index}" for index in range(int(low), int(high or low) + 1)}
        if action in ("hold", "release"):
            getattr(alice, action)(word)
            held = held | tasks if action == "hold" else held - tasks
        elif action == "cancel":
            alice.cancel(word)
            cancelled |= tasks - set(succeeded)
        elif action == "restart":
            scheduler.take()
            scheduler.restart()
        for job in running()[:1] if action in ("end", "evict") else ():
            succeeded += (
                [job.id] if scheduler.end(job.id, *(EVICTED if action == "evict" else ())).finished else []
            )
        place()
    array = alice.job(1).array
    assert sorted([*succeeded, *cancelled]) == [f"1_{index}" for index in range(1, 7)]
    assert (array.succeeded, array.cancelled, alice.job(1).finished) == (len(succeeded), len(cancelled), True)


def test_an_update_moves_a_job_in_the_queue_and_reaches_its_grant():
    scheduler, alice = cluster(limits={"n1": {"renews": False}})
    scheduler.submit(), scheduler.submit(), scheduler.submit(array="1-2", ttl_seconds=60)
    assert (start(scheduler), alice.update(3, priority=5, time="10m")) == (["1"], ["3"])
    for ids, options, message in (
        ([1], {"priority": 1}, "job 1 has started"),
        ([2], {"time": "9h"}, "could then never run"),
        (["3_2"], {"priority": 1}, "update the whole array"),
        ([2], {}, "say what to change"),
        ([2], {"time": "soon"}, "not a duration"),
        ([2], {"priority": 10**10}, "priority is not valid"),
    ):
        with pytest.raises(SubletError, match=message):
            alice.update(*ids, **options)
    scheduler.end("1")
    assert {(it.launch.job_id, it.time_limit_seconds) for it in scheduler.commands(Grant)} == {("3_1", 600)}
    assert alice.update("all", time=0) == ["2", "3"]
    scheduler.take()
    scheduler.restart()
    assert [(it.priority, it.ttl_seconds) for it in alice.jobs(ids="3_1-2")] == [(5, 600), (5, None)]


@given(st.lists(st.text("a\n", max_size=4), max_size=5), st.integers(0, 6))
def test_the_tail_is_that_of_the_whole_output_however_it_was_cut(pieces, count):
    text = "".join(pieces)
    end = "[sublet] ended\n" if text.endswith("\n") or not text else "\n[sublet] ended\n"
    chunks = [
        *(LogChunk(1, 0, "stdout", it.encode()) for it in pieces),
        LogChunk(1, 0, "sublet", end.encode()),
    ]
    kept, cut = log_tail.last_lines(chunks, count)
    lines = text.splitlines()
    assert "".join(it.text for it in kept).splitlines() == [
        *lines[max(len(lines) - count, 0) :],
        "[sublet] ended",
    ]
    assert cut == (len(lines) > count)
