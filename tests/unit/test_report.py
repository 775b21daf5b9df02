"""The report's sums, and the scheduler's pages of attempts."""

import msgspec
from msgspec.structs import replace

from sublet.accounting import report, timeline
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
