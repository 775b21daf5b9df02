"""The policies, what they learn, and replays."""

import pytest
from msgspec.structs import replace

from sublet import SubletError
from sublet.accounting import owner_activity
from sublet.contracts.accounting import Transition
from sublet_scheduler.placement.idle_forecast import IdleForecast, band
from sublet_scheduler.placement.matcher import _leaving_first
from sublet_scheduler.placement.simulator import Settings, replay
from tests.support.samples import gpu
from tests.support.scheduler import VirtualScheduler
from tests.support.traces import DAY, HOUR, generate


def taught(idle_seconds):
    """What comes of 200 spells of each of these lengths."""
    idle_forecast = IdleForecast(None, 0)
    for number, seconds in enumerate(idle_seconds * 200):
        idle_forecast.idle(number, 0, 0)
        idle_forecast.idle_ended(number, seconds, by_owner=True)
    idle_forecast.tick(600)
    return idle_forecast


def test_with_no_data_the_longest_idle_is_safest_and_with_regular_owners_it_is_not():
    assert IdleForecast(None, 0).order == [(float("inf"), 0)]
    risks = taught([10 * HOUR]).risks
    assert risks[band(HOUR)] < risks[band(9 * HOUR)] / 10


def test_a_spell_under_way_counts_and_one_that_could_not_be_watched_is_no_return():
    idle_forecast = IdleForecast(None, 0)
    idle_forecast.idle("a", 0, 300), idle_forecast.idle("b", 0, 300), idle_forecast.idle("c", 0, 300)
    idle_forecast.idle_ended("b", 400, by_owner=False)
    idle_forecast.idle("c", 500, 800)  # its owner came and went between two reports
    idle_forecast.tick(1000)
    assert (sum(idle_forecast.learned.returns), sum(idle_forecast.learned.seconds)) == pytest.approx(
        (1, 1200), rel=0.001
    )


def test_the_gpus_left_for_longer_jobs_are_the_last_resort_with_the_safest_last():
    assert [at for span in _leaving_first([range(5, 7), range(3)], 3) for at in span] == [1, 2, 0, 6, 5]


def scheduler_that_has_learned(*ages):
    scheduler = VirtualScheduler(n1=[gpu(index, idle_seconds=age) for index, age in enumerate(ages)])
    scheduler.restart(taught([1000, 1000, 30 * DAY]).learned)
    return scheduler


def test_a_short_job_leaves_the_safest_gpu_to_long_ones_and_overtakes_only_on_a_risky_gpu():
    scheduler = scheduler_that_has_learned(3 * DAY, 2 * DAY, DAY)
    scheduler.submit(ttl_seconds=4 * HOUR)
    assert scheduler.placed() == [("1", "GPU-0")]
    scheduler.submit(ttl_seconds=600)
    assert scheduler.placed() == [("2", "GPU-2")]
    for age, waited, first in ((400, 2 * HOUR, "2"), (5 * DAY, 2 * HOUR, "1"), (400, 49 * HOUR, "1")):
        scheduler = scheduler_that_has_learned(age)
        scheduler.submit(ttl_seconds=4 * HOUR), scheduler.submit(ttl_seconds=600, submitted_at=waited)
        assert scheduler.placed() == [(first, "GPU-0")]


def test_a_kinds_length_is_learned_and_recalled_and_neither_fair_share_nor_priority_gives_way():
    scheduler = scheduler_that_has_learned(400)
    scheduler.submit(command=["quick", "1"])
    scheduler.placed(), scheduler.wait(5), scheduler.end("1", ran=5)
    scheduler.restart(scheduler.state.matcher.idle_forecast.learned)
    (
        scheduler.submit(command=["slow"]),
        scheduler.submit(command=["quick", "22"]),
        scheduler.submit(command=["slow"], priority=1),
    )
    scheduler.submit("bob", ttl_seconds=DAY)
    order = []
    for _ in range(4):
        order += [job_id for job_id, _ in scheduler.placed()]
        scheduler.end(order[-1], ran=HOUR)
    assert order == ["5", "4", "3", "2"]


def test_a_replay_counts_what_a_hand_count_gives():
    """The owner's pauses are 30 minutes, less the window, so only the shortest jobs ever finish."""
    trace = owner_activity.OwnerActivity(
        {("n", 0): [(at + 1800.0, at + 3600.0) for at in range(0, 10 * DAY, 3600)]}, 10 * DAY
    )
    result, course = replay(trace, Settings("longest-idle", 0.9, DAY, 1))
    assert (result.idle_gpu_hours, result.completions["3600"], result.completions["14400"]) == (108, 0, 0)
    assert result.completed_gpu_hours == pytest.approx(result.completions["600"] / 6, abs=0.01)
    assert 85 < result.completed_gpu_hours + result.wasted_gpu_hours <= 216 * 25 / 60
    assert (
        max(map(sum, zip(course.owner, course.completed, course.wasted, strict=True))) <= course.step + 1e-6
    )


@pytest.mark.parametrize(("kind", "share"), [("heavy-tailed", 0.9), ("regular", 0.9)])
def test_survival_wastes_less_from_a_cold_start_and_finishes_the_long_jobs(kind, share):
    trace = generate(kind, gpus=96, days=8)
    plain, learning = (
        replay(trace, Settings(policy, 0.8, 0, 1))[0] for policy in ("longest-idle", "survival")
    )
    assert learning.wasted_gpu_hours < share * plain.wasted_gpu_hours
    assert learning.completions["14400"] >= 0.99 * plain.completions["14400"]
    assert replay(trace, Settings("survival", 0.8, 0, 1))[0] == learning


def test_events_become_a_trace_that_reads_back(tmp_path):
    events = [
        Transition("=n", 0, 1000, "idle", 0),
        Transition("=n", 0, 1300, "harvestable", 300),
        Transition("=n", 0, 1400, "claimed", None),
        Transition("=n", 0, 1450, "busy", None),
        Transition("=n", 0, 1501, "idle", 1),
        Transition("=n", 0, 1900, "idle", 0),  # a training sample
    ]
    now = [gpu(0, node="=n", idle_seconds=100), gpu(1, idle_seconds=5000), gpu(2, idle_seconds=None)]
    (tmp_path / "t.csv").write_text(
        owner_activity.as_csv(owner_activity.from_events(events, now, 1100, 2000))
    )
    busy = {("'=n", 0): [(300, 400), (799, 800)], ("n1", 1): [], ("n1", 2): [(0, 900)]}
    assert owner_activity.read(tmp_path / "t.csv") == (busy, 900)


def test_a_trace_begins_with_the_oldest_event_and_with_no_owner_who_was_not_there():
    events = [Transition("n1", 0, 1000, "idle", 0), Transition("n1", 1, 1000.01, "idle", 0)]
    now = [gpu(0, idle_seconds=1000), gpu(1, idle_seconds=999.99), gpu(2, idle_seconds=1900)]
    assert owner_activity.from_events(events, now, 0, 2000) == ({("n1", it): [] for it in range(3)}, 1000)


@pytest.mark.parametrize("now", [[], [gpu(0, state="unknown", idle_seconds=None)]])
def test_a_node_that_fell_silent_or_was_removed_is_not_idle_after_its_last_event(now):
    events = [Transition("n1", 0, 1000, "idle", 0), Transition("n1", 0, 1300, "harvestable", 300)]
    assert owner_activity.from_events(events, now, 0, 2000) == ({("n1", 0): [(300, 1000)]}, 1000)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,0,5,1", "line 2: it needs"),
        ("a,0.0,0,1\na,-1,0,1", "line 3: gpu is '-1'; write an index"),
        ("a,0,nan,1", "start_s is 'nan'"),
        ("a,0,0,1700000000", "end_s is '1700000000'; write seconds from the trace's start"),
        ("a,0,1", "3 cells"),
        ("a,0,0,0", "no time"),
    ],
)
def test_a_bad_trace_names_the_line_and_the_cause(tmp_path, rows, message):
    (tmp_path / "t.csv").write_text(f"node,gpu,start_s,end_s\n{rows}\n")
    with pytest.raises(SubletError, match=message):
        owner_activity.read(tmp_path / "t.csv")


def test_a_job_in_a_coarse_line_is_still_judged_by_its_own_time_limit():
    scheduler = VirtualScheduler()
    scheduler.beat(renews=False, max_lease_ttl_seconds=2700)
    for hours in range(1, 17):
        scheduler.submit(ttl_seconds=hours * HOUR)
    assert [(scheduler.submit(ttl_seconds=2400), "GPU-0")] == scheduler.placed()


def test_a_replay_of_a_few_seconds_keeps_its_length():
    result, _ = replay(owner_activity.OwnerActivity({("n1", 0): []}, 9), Settings("survival", 0.8, 0, 1))
    assert (result.hours, result.idle_gpu_hours) == (0.0025, 0.0025)


def test_with_checkpoints_an_evicted_job_loses_only_the_time_since_its_last_one():
    """The GPU is lent for 25 minutes at a time, to a queue that is never empty."""
    busy = [(at + 1800.0, at + 3600.0) for at in range(0, 10 * DAY, 3600)]
    trace, settings = (
        owner_activity.OwnerActivity({("n", 0): busy}, 10 * DAY),
        Settings("longest-idle", 10, DAY, 1),
    )
    result, _ = replay(trace, settings._replace(checkpoint_seconds=600))
    assert min(result.completions.values()) > 0
    # Only the first stretch can differ, since the first job arrives in the middle of it.
    assert result.evictions in (215, 216)
    assert result.wasted_gpu_hours == pytest.approx(216 * 5 / 60, abs=0.1)
    assert result.completed_gpu_hours == pytest.approx(216 * 20 / 60, abs=0.4)
    finished = sum(it.completed * it.length_seconds for it in result.lengths) / HOUR
    assert 0 <= round(result.completed_gpu_hours - finished, 3) < 4

    too_seldom, _ = replay(trace, settings._replace(checkpoint_seconds=1800))
    assert replace(too_seldom, checkpoint_seconds=None) == replay(trace, settings)[0]
