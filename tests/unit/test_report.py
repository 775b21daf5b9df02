"""The report's sums, and the scheduler's pages of attempts."""

import random
from itertools import pairwise

import msgspec
import pytest
from msgspec.structs import replace

from sublet.accounting import lent_time, report, timeline
from sublet.contracts.accounting import Transition, Use
from sublet.contracts.base import Now, encode
from sublet.contracts.gpus import Gpu
from sublet.contracts.jobs import Array, Attempt, Job, Part
from sublet.contracts.leases import LeaseEnded
from sublet.contracts.scheduler_api import Caller, ListUses, Uses
from sublet_gateway.web import panels
from sublet_scheduler.api import attempts
from sublet_scheduler.jobs.table import JobTable

HOUR = 3600
ADMIN = Caller("admin", admin=True)
RAN = Attempt(
    number=1,
    lease_id="a",
    node="n",
    gpus=(0,),
    gpu_uuids=("u",),
    executor_start_id="e",
    status="released",
    reason="exited",
    exit_code=0,
    granted_at=1,
    started_at=1,
    ended_at=2,
)


def gpu(index, state, idle_hours=None):
    idle_seconds = idle_hours and idle_hours * HOUR
    return Gpu(node="n", index=index, uuid=f"u{index}", state=state, reason="", idle_seconds=idle_seconds)


def event(index, hour, state):
    return Transition("n", index, hour * HOUR, state, 0 if state in ("idle", "harvestable") else None)


def book_of(jobs, history=10**5):
    table = JobTable(history, 10**5, lambda *_: None)
    table.restore(jobs, Now(0, 0))
    return table


def job(job_id, attempt=RAN, **facts):
    usual = {"user": "alice", "state": "succeeded", "submitted_at": 0, "ended_at": 2, "traceparent": ""}
    return Job(id=str(job_id), attempts=(attempt,) if attempt else (), **usual | facts)


def test_hours_are_cut_to_the_period_and_unknown_is_never_idle():
    changes = [(0, "harvestable"), (3, "busy"), (4, "idle"), (5, "harvestable"), (6, "quarantined")]
    events = [event(0, *it) for it in (*changes, (7, "unknown"), (9, "harvestable"))]
    events += [event(1, 0, "harvestable"), event(2, 0, "harvestable")]  # one is silent now, and one has gone
    gpus = [gpu(0, "leased", 1), gpu(1, "unknown"), gpu(3, "harvestable", 1000)]
    ran = [
        Use("1", None, 1, "alice", "n", (0, 3), 0, 3 * HOUR, "evicted", "claim", 0.5),
        Use("1", None, 2, "alice", "n", (3,), 4 * HOUR, 7 * HOUR, "succeeded"),
        Use("2", None, 1, "=bob", "n", (0,), 9 * HOUR, None, "running"),
    ]
    result = report.build(timeline.of_fleet(events, gpus, 2 * HOUR, 10 * HOUR), Uses(tuple(ran)), ADMIN, 2)
    assert report.as_csv(result).replace(".000000", "").splitlines()[1:] == [
        "total,total,3,false,12,11,6,3,2,6,22,,,,,,,,",
        "node,n,3,false,12,11,6,3,2,6,22,,,,,,,,",
        "user,'=bob,,,,,1,0,0,0,,,,,,,,,",
        "user,alice,,,,,5,3,2,6,,,,,,,,,",
        "handback,n,2,,,,,,,,,1970-01-01T03:00:00.000+00:00,1,,1,alice,0 3,claim,0.500000",
    ]
    assert (result.complete, [it[:28] for it in result.notes]) == (False, ["1 GPU fell silent while idle"])


def test_a_gpu_whose_sensor_said_that_it_stopped_leaves_the_report_complete():
    events = [event(0, 0, "harvestable"), event(0, 2, "unknown")]
    result = report.build(timeline.of_fleet(events, [gpu(0, "unknown")], 0, 5 * HOUR), Uses(()), ADMIN)
    assert (result.total.idle_gpu_hours, result.complete, result.notes) == (2, True, ())


def test_pages_hold_every_attempt_once_and_only_the_callers():
    array = job(2, None, array=Array(indices="1-3000", size=3000, reached=3000))
    tasks = [job(f"2_{index}", name="x" * 200) for index in range(1, 3001)]
    table = book_of([job(1), array, *tasks, job(3, user="bob")])
    pages = [attempts.page(table, ListUses(0), "alice")]
    while pages[-1].cursor:
        pages.append(attempts.page(table, ListUses(0, pages[-1].cursor), "alice"))
    assert [it.job_id for page in pages for it in page.uses] == [*(it.id for it in tasks[::-1]), "1"]
    assert len(pages) > 2
    assert max(len(encode(page)) for page in pages) < 2**19
    assert attempts.page(table, ListUses(3), None).uses == ()


def test_an_attempt_across_nodes_counts_each_and_is_handed_back_once():
    ended = LeaseEnded(
        lease_id="b", status="preempted", reason="owner_resumed", detail="", node_clock=0, ended_at=2
    )
    first = Part(node="n", lease_id="a", gpus=(0,), gpu_uuids=("u",), executor_start_id="e")
    second = replace(first, node="m", gpus=(1, 2), outcome=replace(ended, owner_signal="claim"))
    attempt = replace(
        RAN, status="preempted", owner_signal="claim", handback_seconds=1, parts=(first, second)
    )
    found = attempts.page(book_of([job(1, attempt)]), ListUses(0), None).uses
    assert [(it.node, it.gpus, it.outcome, it.owner_signal) for it in found] == [
        ("n", (0,), "evicted", None),
        ("m", (1, 2), "evicted", "claim"),
    ]


def test_it_says_when_history_has_dropped_jobs_of_the_period():
    table = book_of([job(number, ended_at=number * HOUR) for number in (1, 2, 3)], history=2)
    watched = timeline.of_fleet([event(0, 0, "busy")], [gpu(0, "busy")], 0, 5 * HOUR)
    result = report.build(watched, attempts.page(table, ListUses(0), None), ADMIN)
    assert not result.complete
    assert "only for the last 3h of this 5h" in result.notes[0]


def test_a_lane_covers_the_whole_period_however_often_or_seldom_its_gpu_changed():
    states = ["busy", "idle", "harvestable"] * 3000
    states[4] = "quarantined"
    gpus = [gpu(0, "harvestable", 1), gpu(1, "busy")]
    events = [event(0, hour, state) for hour, state in enumerate(states, 1000)]
    watched = timeline.of_fleet(events, gpus, 0, 10_000 * HOUR, recorded_since=0)
    often, seldom = (it["stretches"] for it in panels.lanes(watched, gpus, [])["lanes"])
    assert (often[0], often[-1][1]) == ((1000 * HOUR, 1009 * HOUR, "quarantined", ""), 10_000 * HOUR)
    assert len(often) == 1000
    assert seldom == [(0, 10_000 * HOUR, "busy", "")]


def test_a_hand_back_with_a_newer_node_s_signal_is_counted():
    sent = Uses((Use("1", None, 1, "alice", "n", (0,), 0, HOUR, "evicted", "telepathy", 0.5),))
    result = report.build(
        timeline.of_fleet([], [], 0, HOUR), msgspec.json.decode(encode(sent), type=Uses), ADMIN
    )
    assert [(it.signal, it.count) for it in result.handback_times] == [("telepathy", 1)]
    assert msgspec.json.decode(encode(result), type=type(result)) == result


def seconds_in(row):
    """Idle, harvestable, lent, useful and wasted."""
    kinds = "idle", "harvestable", "lent", "useful", "wasted"
    return tuple(round(getattr(row, f"{it}_gpu_hours") * HOUR, 6) for it in kinds)


def report_of(ran, events=(), gpus=(), since=0, until=200):
    """The report on one job for each of these attempts, as it is after the scheduler's reply has been decoded."""
    table = book_of([job(number, it, ended_at=until) for number, it in enumerate(ran, 1)])
    uses = msgspec.json.decode(encode(attempts.page(table, ListUses(since), None)), type=Uses)
    return report.build(timeline.of_fleet(events, gpus, since, until), uses, ADMIN, price=HOUR)


EVICTED = replace(
    RAN, status="preempted", reason="owner_resumed", owner_signal="claim", started_at=100, ended_at=120
)
LOST = replace(EVICTED, status="lost", reason="lost", owner_signal=None)


@pytest.mark.parametrize(
    ("saved_at", "since", "useful", "wasted"),
    [
        (None, 0, 0, 20),
        (118, 0, 18, 2),
        (118, 110, 8, 2),
        (118, 119, 0, 1),
        (50, 0, 0, 20),  # these two come from a clock that is off
        (500, 0, 20, 0),
    ],
)
@pytest.mark.parametrize("attempt", [EVICTED, LOST], ids=["evicted", "lost"])
def test_only_the_time_after_the_newest_saved_work_is_wasted(attempt, saved_at, since, useful, wasted):
    result = report_of([replace(attempt, saved_at=saved_at)], since=since)
    assert seconds_in(result.total)[2:] == (useful + wasted, useful, wasted)
    assert result.users[0].useful_value == pytest.approx(useful)
    assert len(result.handbacks) == (attempt is EVICTED)


@pytest.mark.parametrize(("exit_code", "useful"), [(0, 20), (1, 0)])
def test_saved_work_changes_nothing_for_an_attempt_that_ended_by_itself(exit_code, useful):
    attempt = replace(RAN, started_at=100, ended_at=120, saved_at=110, exit_code=exit_code)
    assert seconds_in(report_of([attempt]).total)[2:] == (20, useful, 0)


def test_a_lane_shows_saved_work_apart_and_reaches_back_to_guests_from_before_a_restore():
    gpus = [gpu(0, "busy")]
    watched = timeline.of_fleet([Transition("n", 0, 150, "busy", None)], gpus, 0, 200)
    uses = attempts.page(book_of([job(1, replace(EVICTED, saved_at=118))]), ListUses(0), None).uses
    drawn = panels.lanes(watched, gpus, uses)
    assert drawn["lanes"][0]["guests"] == [(100, 118, "saved", "1"), (118, 120, "evicted", "1")]
    assert drawn["since"] == 100


@pytest.mark.parametrize(
    ("changes", "now", "idle", "harvestable"),
    [
        pytest.param([], None, 20, 20, id="restored, and the node is gone"),
        pytest.param([(190, "harvestable", 0)], "harvestable", 30, 30, id="restored"),
        pytest.param([(40, "idle", 0), (50, "harvestable", 10)], "unknown", 30, 20, id="silent"),
        pytest.param([(190, "harvestable", 150)], "harvestable", 160, 30, id="older events have expired"),
        pytest.param([(50, "harvestable", 0), (110, "claimed", None)], "claimed", 70, 70, id="slow to stop"),
        pytest.param([(50, "harvestable", 0)], "harvestable", 150, 150, id="nothing is counted twice"),
    ],
)
def test_lent_time_is_idle_and_harvestable_whatever_the_events_lack(changes, now, idle, harvestable):
    events = [Transition("n", 0, *it) for it in changes]
    result = report_of([EVICTED], events, [gpu(0, now)] if now else [])
    for it in (result.total, *result.nodes):
        assert (it.gpus, *seconds_in(it)[:3]) == (1, idle, harvestable, 20)


@pytest.mark.parametrize(("state", "at", "ran"), [("unknown", 105, 5), ("unknown", 95, 0), ("busy", 105, 5)])
def test_a_lost_attempt_did_not_run_while_its_node_was_down_or_its_owner_was_back(state, at, ran):
    events = [Transition("n", 0, 90, "harvestable", 0), Transition("n", 0, at, state, None)]
    result = report_of([LOST], events, [gpu(0, state)])
    assert seconds_in(result.total) == (at - 90, at - 90, ran, 0, ran)


def test_an_attempt_that_was_given_up_late_ends_when_the_next_one_starts():
    result = report_of([LOST, replace(RAN, started_at=110, ended_at=130)])
    assert seconds_in(result.total) == (30, 30, 30, 20, 10)


def test_each_part_of_an_attempt_counts_only_while_it_ran():
    ended = LeaseEnded(
        lease_id="a", status="released", reason="exited", detail="", node_clock=0, ended_at=105
    )
    first = Part(**RAN.location, outcome=ended)
    second = replace(first, node="m", outcome=replace(ended, started_at=101, ended_at=120))
    result = report_of([replace(RAN, started_at=100, ended_at=120, parts=(first, second))])
    assert {it.name: seconds_in(it)[2] for it in result.nodes} == {"n": 5, "m": 19}


def test_a_part_that_never_started_takes_no_time_from_the_next_job_on_its_gpu():
    ended = LeaseEnded(
        lease_id="a", status="released", reason="cancelled", detail="", node_clock=0, ended_at=105
    )
    first = Part(**RAN.location, outcome=ended)
    second = replace(first, node="m", outcome=replace(ended, ended_at=120, owner_signal="claim"))
    never_started = replace(EVICTED, started_at=None, parts=(first, second))
    result = report_of([never_started, replace(RAN, started_at=110, ended_at=130)])
    assert (seconds_in(result.total)[2:], len(result.handbacks)) == ((20, 20, 0), 1)


def random_history(chance):
    """Events, GPUs and uses that need not agree with each other, with times from clocks that jump."""

    def moment():
        return chance.choice([chance.uniform(0, 120), chance.randrange(0, 120, 10)])

    states = "busy", "idle", "harvestable", "harvestable", "claimed", "quarantined", "unknown"
    events, gpus, uses = [], [], []
    for node, index in ("n", 0), ("n", 1), ("m", 0), ("m", 1):
        times = [moment() for _ in range(chance.randrange(6))]
        for at in times if chance.random() < 0.2 else sorted(times):
            state = chance.choice(states)
            events.append(Transition(node, index, at, state, moment() if state in states[1:3] else None))
        if chance.random() < 0.8:
            gpus.append(replace(gpu(index, chance.choice(states)), node=node))
    for number in range(chance.randrange(8)):
        who = str(number), None, 1, chance.choice(["alice", "bob"])
        where = chance.choice("nm"), chance.choice([(0,), (1,), (0, 1)])
        outcome = chance.choice(["running", "succeeded", "evicted", "evicted", "stopped"])
        times = moment(), None if outcome == "running" else moment()
        saved_at, lost = chance.choice([None, moment()]), outcome == "evicted" and chance.random() < 0.5
        uses.append(Use(*who, *where, *times, outcome, saved_at=saved_at, lost=lost))
    return events, gpus, tuple(uses)


def test_each_kind_of_hours_includes_the_next_in_any_history():
    for seed in range(500):
        events, gpus, uses = random_history(random.Random(seed))
        watched = timeline.of_fleet(events, gpus, 10, 110)
        result = report.build(watched, Uses(uses), ADMIN)
        for it in (result.total, *result.nodes):
            ended = it.useful_gpu_hours + it.wasted_gpu_hours
            assert 0 <= ended <= it.lent_gpu_hours <= it.harvestable_gpu_hours <= it.idle_gpu_hours, seed
            assert seconds_in(it)[0] <= it.gpus * 100, seed
        for rows in (result.nodes, result.users):
            assert sum(it.lent_gpu_hours for it in rows) == pytest.approx(result.total.lent_gpu_hours), seed
        unlent = report.build(watched, Uses(()), ADMIN).total.idle_gpu_hours
        assert -1e-9 <= result.total.idle_gpu_hours - unlent <= result.total.lent_gpu_hours + 1e-9, seed
        for own in lent_time.by_gpu(watched, uses).values():
            assert all(a <= b for a, b in pairwise(at for it in own for at in it[:2])), seed
