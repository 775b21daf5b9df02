import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sublet import JobNotFound
from sublet.contracts import scheduler_api
from sublet.contracts.base import encode
from sublet.contracts.health import Fault, Health
from sublet.contracts.jobs import Submission
from sublet.contracts.leases import (
    Grant,
    HeldLease,
    LeaseEvent,
    LeaseReturned,
    LeaseStarted,
    Recorded,
    Release,
    Renew,
    SetBreaker,
    SetDrains,
)
from sublet_scheduler.jobs import history, quotas
from sublet_scheduler.state import SchedulerRules, State
from tests.support.samples import GIB, admitted, at, body, gpu, outcome
from tests.support.scheduler import VirtualScheduler


def test_jobs_go_in_order_to_the_gpus_idle_longest():
    scheduler = VirtualScheduler(
        n1=[gpu(0, idle_seconds=10), gpu(1, idle_seconds=30)], n2=[gpu(2, idle_seconds=20)]
    )
    for _ in range(4):
        scheduler.submit()
    assert scheduler.placed() == [("1", "GPU-1"), ("2", "GPU-2"), ("3", "GPU-0")]
    assert scheduler.why("4") == "every GPU that can be lent has a job"


def test_a_job_gets_only_gpus_that_fit_all_on_one_node():
    scheduler = VirtualScheduler(
        n1=[
            gpu(0, model="NVIDIA A100-SXM4", idle_seconds=900),
            gpu(1, lendable_memory_bytes=GIB, idle_seconds=800),
        ],
        n2=[gpu(2, model="NVIDIA A10"), gpu(3), gpu(4)],
    )
    scheduler.submit(gpu_model="a10")
    scheduler.submit(gpus=2, gpu_memory_bytes=2 * GIB)
    assert scheduler.placed() == [("1", "GPU-2"), ("2", "GPU-3", "GPU-4")]


def test_a_job_that_cannot_start_yet_does_not_block_one_that_can():
    scheduler = VirtualScheduler(n1=[gpu(0), gpu(1, state="idle", lendable_in_seconds=192)])
    scheduler.wait(2)
    scheduler.submit(gpus=2)
    assert scheduler.why() == "needs 2 GPUs on one node; GPU 1 can be lent in 3m10s"
    scheduler.submit()
    assert scheduler.placed() == [("2", "GPU-0")]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"gpus": 2}, "it asks for 2 GPUs on one node, and no node has more GPUs than 1"),
        ({"gpu_memory_bytes": 81 * GIB}, "it asks for 81 GiB on a GPU, and the largest has 80 GiB"),
        ({"gpu_model": "B200"}, "no GPU's model matches 'B200'; the fleet has: NVIDIA H100"),
    ],
)
def test_an_impossible_job_is_rejected_at_once(fields, reason):
    scheduler = VirtualScheduler()
    job = scheduler.state.jobs[scheduler.submit(**fields)]
    assert (job.state, job.reason) == ("rejected", reason)


def test_a_job_for_a_node_that_is_down_waits_for_it():
    before = VirtualScheduler(big=[gpu(0), gpu(1)]).state.take(at(0))
    scheduler = VirtualScheduler()
    scheduler.state.restore([], before.nodes, 0, at(0))
    assert scheduler.why(scheduler.submit(gpus=2)) == "no node that is reporting has 2 GPUs"


def test_a_gpu_is_lent_again_only_when_its_memory_is_back():
    scheduler = VirtualScheduler()
    scheduler.submit(), scheduler.submit(), scheduler.placed()
    scheduler.hear(outcome(scheduler.lease()))
    assert scheduler.placed() == []
    scheduler.hear(LeaseReturned(scheduler.lease()))
    assert scheduler.placed() == [("2", "GPU-0")]


def test_a_preempted_job_keeps_its_place_and_its_retries():
    scheduler = VirtualScheduler()
    scheduler.submit(), scheduler.submit(), scheduler.placed()
    job = scheduler.end("1", "preempted", "owner_resumed")
    assert (job.state, job.retries_used, scheduler.placed()) == ("queued", 0, [("1", "GPU-0")])
    assert [attempt.number for attempt in scheduler.state.jobs["1"].attempts] == [1, 2]


def test_repeated_immediate_evictions_back_a_job_off():
    scheduler, waits = VirtualScheduler(), []
    scheduler.submit(), scheduler.placed()
    for _ in range(6):
        began = scheduler.clock
        scheduler.end("1", "preempted", "owner_resumed", ran=1)
        while not scheduler.placed():
            assert "times in a row" in scheduler.why()
            scheduler.wait(1)
        waits.append(scheduler.clock - began)
    assert waits == [1, 1, 1, 2, 4, 8]
    assert scheduler.end("1", "preempted", "owner_resumed", ran=60).quick_evictions == 0


@pytest.mark.parametrize(
    ("fields", "how", "state", "attempts"),
    [
        ({}, ("failed", "exited", 3), "failed", 1),
        ({"retries": 1}, ("failed", "exited", 3), "queued", 1),
        ({"retries": 1}, ("expired", "time_limit", None), "expired", 1),
        ({}, ("expired", "not_renewed", None), "queued", 1),
        ({}, ("failed", "lost", None), "queued", 1),
        ({"requeue": False}, ("failed", "lost", None), "failed", 1),
        ({"requeue": False}, ("preempted", "owner_resumed", None), "failed", 1),
        ({"requeue": False}, ("failed", "refused", None), "queued", 0),
    ],
)
def test_what_each_outcome_does_to_its_job(fields, how, state, attempts):
    scheduler = VirtualScheduler()
    scheduler.submit(**fields), scheduler.placed()
    job = scheduler.end("1", *how)
    assert (job.state, len(job.attempts)) == (state, attempts)


def test_a_status_is_answered_with_whatever_the_node_missed():
    scheduler = VirtualScheduler()
    scheduler.submit()
    sent = scheduler.commands(Grant)
    scheduler.beat()
    assert scheduler.commands(Grant) == sent
    scheduler.beat(
        leases=(HeldLease(scheduler.lease(), ("GPU-0",), "running"), HeldLease("old", ("GPU-9",), "running"))
    )
    assert scheduler.commands(object) == [
        SetDrains(1, ()),
        Renew(1, (scheduler.lease(),), "boot", 0, 1800),
        Release(1, "old", "its job has moved on"),
    ]
    assert scheduler.state.jobs["1"].state == "running"


def test_a_silent_nodes_attempt_is_lost_and_the_first_outcome_stands():
    scheduler = VirtualScheduler()
    scheduler.submit(), scheduler.placed()
    scheduler.wait(60)
    assert scheduler.state.jobs["1"].open_attempt
    scheduler.wait(1)
    scheduler.hear(outcome(scheduler.lease()))
    assert (scheduler.state.jobs["1"].state, scheduler.state.jobs["1"].attempts[0].status) == (
        "queued",
        "lost",
    )
    assert scheduler.commands(object) == [Recorded(1, scheduler.lease())] * 2
    assert [gpu.state for gpu in scheduler.ask().gpus(scheduler_api.ListGpus()).gpus] == ["unknown"]


def test_a_scheduler_that_was_itself_frozen_blames_no_node():
    scheduler = VirtualScheduler()
    scheduler.submit(), scheduler.placed()
    scheduler.clock = 500
    scheduler.wait(5)
    assert scheduler.state.jobs["1"].open_attempt


def test_a_node_cannot_end_another_nodes_lease():
    scheduler = VirtualScheduler()
    scheduler.submit(), scheduler.placed()
    scheduler.hear(outcome(scheduler.lease()), node="n2")
    assert scheduler.state.jobs["1"].open_attempt


def test_cancelling_in_each_state():
    scheduler = VirtualScheduler()
    scheduler.submit(), scheduler.submit(), scheduler.placed()
    scheduler.hear(LeaseStarted(scheduler.lease(), 1))
    assert scheduler.ask().cancel(scheduler_api.CancelJobs(("1", "2"), "typo")).job_ids == ("1", "2")
    assert scheduler.commands(object) == [Release(1, scheduler.lease(), "cancelled by alice: typo")]
    assert [job.state for job in scheduler.state.jobs.values()] == ["running", "cancelled"]
    assert scheduler.end("1", "preempted", "owner_resumed").state == "cancelled"
    assert scheduler.ask().cancel(scheduler_api.CancelJobs(("1", "2"))).job_ids == ()


def test_a_user_sees_only_their_own_jobs_and_nobody_sees_variables():
    scheduler = VirtualScheduler()
    scheduler.submit(env={"KEY": "secret"}, owner="bob"), scheduler.submit(user="bob")
    assert [(job.id, job.env) for job in scheduler.ask().jobs(scheduler_api.ListJobs()).jobs] == [
        ("1", {"KEY": "***"})
    ]
    assert [job.id for job in scheduler.ask(admin=True).jobs(scheduler_api.ListJobs()).jobs] == ["2", "1"]
    with pytest.raises(JobNotFound):
        scheduler.ask().cancel(scheduler_api.CancelJobs(("1", "2")))
    assert not scheduler.state.jobs["1"].finished


def test_history_drops_the_oldest_finished_jobs_only():
    scheduler = VirtualScheduler(history=2)
    scheduler.submit()
    for _ in range(3):
        scheduler.ask().cancel(scheduler_api.CancelJobs((scheduler.submit(),)))
    assert list(scheduler.state.jobs) == ["1", "3", "4"]
    for _ in range(1100):
        scheduler.submit(gpus=9)
    assert (list(scheduler.state.jobs)[:3], len(scheduler.state.jobs)) == (["1", "3", "4"], 1003)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not JSON"),
        (b'{"command": ["\xff"]}', "UTF-8"),
        (b'["python"]', "send an object like"),
        (body(command="python x.py"), "Expected `array`, got `str` - at `$.command`"),
        (body(command=[]), "`$.command`"),
        (body(command=[""]), "must name a program"),
        (body(command=["a\0"]), "NUL"),
        (body(ttl=5), "unknown field `ttl`; did you mean `ttl_seconds`?"),
        (body(user="root"), "unknown field `user`"),
        (body(ttl_seconds=-1), "`$.ttl_seconds`"),
        (body(cwd="here"), "absolute"),
        (body(env={"CUDA_VISIBLE_DEVICES": "0"}), "set by Sublet"),
        (body(v=2), "`$.v`"),
        pytest.param(body(name="x" * 200_000), "over the limit of 128 KiB", id="oversized"),
    ],
)
def test_a_bad_submission_becomes_a_rejected_job_that_names_the_cause(data, cause):
    job = admitted("1", data)
    assert job.state == "rejected"
    assert cause in job.reason


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=5
)


@given(
    st.binary()
    | st.dictionaries(st.sampled_from(Submission.__struct_fields__) | st.text(), JSON).map(
        lambda it: body(**it)
    )
)
def test_any_submission_becomes_a_job_that_can_be_stored(data):
    job = admitted("1", data)
    assert job.state == "queued" or (job.state == "rejected" and job.reason)
    assert len(encode(job)) < len(data) + 2000


@pytest.mark.parametrize(
    "change", [{"status": "x" * 600}, {"detail": "x" * 600}, {"lease_id": "x" * 600}, {"ended_at": 1e300}]
)
def test_an_outcome_that_would_harm_the_journal_does_not_decode(change):
    sound = outcome("a")
    assert msgspec.json.decode(encode(sound), type=LeaseEvent) == sound
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(encode(msgspec.structs.replace(sound, **change)), type=LeaseEvent)


def test_a_users_queue_and_the_history_are_limited_by_their_stored_size(monkeypatch):
    monkeypatch.setattr(quotas, "QUEUED_BYTES_PER_USER", 200_000)
    monkeypatch.setattr(history, "HISTORY_BYTES", 200_000)
    scheduler, hollow = VirtualScheduler(), ["x"] + [""] * 30_000
    assert [scheduler.state.jobs[scheduler.submit(command=hollow)].state for _ in range(3)] == [
        "queued",
        "queued",
        "rejected",
    ]
    scheduler.ask().cancel(scheduler_api.CancelJobs(("1", "2")))
    scheduler.ask().cancel(scheduler_api.CancelJobs((scheduler.submit(command=hollow),)))
    assert list(scheduler.state.jobs) == ["2", "3", "4"]


def test_a_quarantine_costs_a_job_nothing_until_it_has_died_with_a_gpu_too_often():
    def after(*exit_codes):
        scheduler = VirtualScheduler()
        job_id = scheduler.submit()
        for code in exit_codes:
            (granted,) = scheduler.commands(Grant)
            ended = outcome(granted.lease_id, "preempted", "quarantined", code, scheduler.clock, ran=1)
            scheduler.hear(ended, LeaseReturned(granted.lease_id))
            scheduler.wait(1)
            scheduler.beat()
        return scheduler.state.jobs[job_id].state

    assert [after(*[None] * 6), after(1, 1, 1), after(1, 1, 1, 1)] == ["queued", "queued", "failed"]


def test_the_breaker_opens_for_a_threshold_that_fails_much_of_one_model_on_several_nodes():
    hot = Health(faults=(Fault(check="temperature", reason="pre_flight_failure", detail=""),))

    def told(*failing, check=hot):
        nodes = {
            f"n{n}": [gpu(i, health=check if i < count else Health()) for i in range(4)]
            for n, count in enumerate(failing)
        }
        scheduler.nodes = nodes | {"other": [gpu(0, model="L4")]}
        scheduler.beat()
        scheduler.wait(1)
        commands = scheduler.state.take(at(scheduler.clock)).commands
        return {name: it.overruled for name, it in commands if isinstance(it, SetBreaker) and it.overruled}

    scheduler = VirtualScheduler(other=[gpu(0, model="L4")])
    scheduler.state = State(1, SchedulerRules(60, 100, 100, breaker_pct=25), at(0))
    assert told(4, 0, 0) == told(2, 1, 0) == {}
    assert told(4, 4, 4, check=Health(faults=(Fault(check="xid", reason="hardware_fault", detail=""),))) == {}
    assert told(2, 2, 0) == dict.fromkeys(["n0", "n1", "n2"], ("temperature",))
    told(0, 0, 0)
    assert scheduler.state.overruled == frozenset()
