"""No submission stops the scheduler, and an error never leaves its state half changed."""

import base64
import errno
import json
import zlib
from collections import Counter
from unittest import mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet.contracts import scheduler_api
from sublet.contracts.base import encode
from sublet.contracts.jobs import Retry, Submission
from sublet.contracts.leases import LeaseCommand
from sublet.jobspec import layout
from sublet_scheduler.api import attempts
from sublet_scheduler.jobs import arrays, length_forecast, lifecycle
from tests.support.samples import GIB, TRACE, at, gpu
from tests.support.scheduler import StoringScheduler
from tests.support.strategies import fields_of, json_of

BROKERS_LIMIT_BYTES = 2**20 - 1024
INTERNAL_ERROR = "the scheduler could not handle it"

COUNTS = st.sampled_from(
    [0, 1, 2, 3, 8, 10**6, 0.5, 1e308, "$CPN", "$GPN - 2", "1/($GPN-2)", "2:2", "MPI", True]
)
LINES = st.lists(st.text() | st.just("\x01" * 2**14), min_size=1, max_size=4)
LIKELY = {
    "command": st.sampled_from([["true"], ["echo", "{}", "{}"], ["x", *["{}"] * 20_000]]),
    "gpu_model": st.sampled_from(["h100", "A10", "a100", "0"]),
    "gpu_memory_bytes": st.sampled_from([24 * GIB, 40 * GIB, 80 * GIB, 80 * GIB + 1]),
    "memory_bytes": st.sampled_from([GIB, 8 * GIB, 16 * GIB + 1]),
    "cwd": st.text().map("/{}".format),
    "array": st.sampled_from(["1-3", "0", "%1", "3,1", "999999999", "1-1000000%1", "0-9:4%2"]),
    "each_line": LINES,
    "packed_lines": LINES.map(lambda it: base64.b64encode(zlib.compress("\n".join(it).encode())).decode()),
    "after": st.lists(st.sampled_from(["1", "2", "3", "1_1"]), max_size=3),
    "key": st.just("k"),
    "sync": st.just({"folder": "", "manifest": f"{'a' * 64}-1"}),
    "node": st.sampled_from([["n1"], ["n[2-3]"]]),
    "exclude": st.sampled_from([["n1"], ["n[1-3]"]]),
    "layout": st.dictionaries(st.sampled_from(sorted(layout.KEYS)), COUNTS, max_size=3),
}
FIELDS, SUBMISSIONS = fields_of(Submission, LIKELY), json_of(Submission, LIKELY)
RETRIES = json_of(Retry, {"retry": st.sampled_from(["1", "2", "1_1"])})


def fleet():
    """Nodes that differ in every way that a rule looks at."""

    def cards(node, count, model, mebibytes):
        memory = {"memory_total_bytes": mebibytes * 2**20, "lendable_memory_bytes": (mebibytes - 600) * 2**20}
        return [gpu(index, uuid=f"{node}{index}", model=model, **memory) for index in range(count)]

    return StoringScheduler(
        n1=cards("a", 2, "NVIDIA H100", 81559),
        n2=cards("b", 4, "NVIDIA A100", 40960),
        n3=cards("c", 1, "NVIDIA A10", 23028),
        limits={
            "n1": {"cpus_per_gpu": 4, "memory_per_gpu_bytes": 8 * GIB},
            "n2": {"cpus_per_gpu": 0.1, "memory_per_gpu_bytes": GIB, "renews": False},
            "n3": {"cpus_per_gpu": 2, "network": False},
        },
    )


def send(scheduler, fields):
    sequence = scheduler.state.last_submission + 1
    body = json.dumps(fields, ensure_ascii=False).encode()
    scheduler.state.submit(sequence, "alice", body, TRACE, at(scheduler.clock).wall, at(scheduler.clock))
    return str(sequence)


def commit(scheduler):
    """All that would be stored or sent must fit in a message, and read back."""
    decisions = scheduler.take()
    for _, command in decisions.commands:
        assert len(data := encode(command)) < BROKERS_LIMIT_BYTES
        assert msgspec.json.decode(data, type=LeaseCommand) == command
    for _, job in decisions.changes:
        assert len(encode(job)) < BROKERS_LIMIT_BYTES
        assert INTERNAL_ERROR not in job.reason


def look_at_everything(scheduler):
    for job in list(scheduler.state.jobs.values()):
        page = scheduler.ask().jobs(scheduler_api.ListJobs(array_id=job.id))
        for reply in (
            scheduler.ask().explain(scheduler_api.ExplainJob(job.id)),
            scheduler.ask().job(scheduler_api.GetJob(job.id)),
            page,
        ):
            assert len(encode(reply)) < BROKERS_LIMIT_BYTES
    attempts.page(scheduler.state.table, scheduler_api.ListUses(0), None)
    listed = scheduler.ask().jobs(scheduler_api.ListJobs())
    assert len(encode(listed)) < BROKERS_LIMIT_BYTES
    assert listed.more or {it.id for it in listed.jobs} == {
        it for it in scheduler.state.jobs if "_" not in it
    }


def running(scheduler):
    return [job.id for job in scheduler.state.jobs.values() if job.open_attempt]


def live_through(submissions, retries=()):
    """Submit, place, evict, end and cancel, with a restart at each step. Returns the state that each job ends in."""
    scheduler = fleet()
    ids = [send(scheduler, it) for it in submissions]
    look_at_everything(scheduler)
    for ending in (("preempted", "owner_resumed", None), (), ("failed", "exited", 1), ()):
        commit(scheduler)
        # What admission lets in, placement can place: on an idle fleet nothing waits.
        assert running(scheduler) or all(job.finished for job in scheduler.state.jobs.values())
        stored = dict(scheduler.state.jobs)
        scheduler.restart()
        assert scheduler.state.jobs == stored
        look_at_everything(scheduler)
        for job_id in running(scheduler):
            scheduler.end(job_id, *ending)
    ids += [send(scheduler, it) for it in retries]
    commit(scheduler)
    scheduler.ask().cancel(scheduler_api.CancelJobs(tuple(ids)))
    for job_id in running(scheduler):
        scheduler.end(job_id, "released", "cancelled", None)
    commit(scheduler)
    scheduler.restart()
    assert all(job.finished for job in scheduler.state.jobs.values())
    assert (len(scheduler.state.table.waiting), scheduler.state.shares.leased("alice")) == (0, 0)
    return [scheduler.ask().find(it).state for it in ids]


def test_the_shortest_time_limit_is_run():
    assert live_through([{"command": ["true"], "ttl_seconds": 1e-322}]) == ["succeeded"]


@pytest.mark.parametrize("name", FIELDS)
@settings(max_examples=25)
@given(data=st.data())
def test_any_value_of_one_field_is_refused_or_runs_and_survives_restarts(name, data):
    live_through([{"command": ["true"], name: data.draw(FIELDS[name])}])


def test_any_submissions_together_are_refused_or_run_and_survive_restarts():
    outcomes = Counter()

    @settings(max_examples=300)
    @given(st.lists(SUBMISSIONS, min_size=1, max_size=3), st.lists(RETRIES, max_size=1))
    def check(submissions, retries):
        outcomes.update(live_through(submissions, retries))

    check()
    assert min(outcomes["rejected"], outcomes["succeeded"]) > 50, "the examples do not reach far enough"


def break_for(monkeypatch, module, name):
    """Plant a bug that only a job named `poison` meets."""
    sound = getattr(module, name)

    def broken(job, *rest):
        if job.name == "poison":
            raise ArithmeticError("planted")
        return sound(job, *rest)

    monkeypatch.setattr(module, name, broken)


@pytest.mark.parametrize(
    ("module", "name", "fields", "state"),
    [
        (arrays, "admit", {}, "rejected"),
        (length_forecast, "kind_of", {}, "rejected"),
        (lifecycle, "granted", {}, "failed"),
        (arrays, "task", {"array": "1-9"}, "cancelled"),
    ],
)
def test_a_bug_that_one_submission_meets_ends_that_job_alone(monkeypatch, module, name, fields, state):
    break_for(monkeypatch, module, name)
    scheduler = StoringScheduler()
    bad, dependant, good = (
        scheduler.submit(name="poison", **fields),
        scheduler.submit(after=["1"]),
        scheduler.submit(),
    )
    assert scheduler.placed() == [(good, "GPU-0")]
    scheduler.restart()
    assert [scheduler.state.jobs[it].state for it in (bad, dependant)] == [state, "cancelled"]
    assert f"{INTERNAL_ERROR} (ArithmeticError('planted'))" in scheduler.state.jobs[bad].reason
    assert scheduler.end(good).state == "succeeded"


def test_a_lack_of_descriptors_rejects_no_job(monkeypatch):
    scheduler = StoringScheduler()
    scheduler.take()
    with monkeypatch.context() as patch:
        patch.setattr(length_forecast, "kind_of", mock.Mock(side_effect=OSError(errno.EMFILE, "too many")))
        with pytest.raises(OSError, match="too many"):
            scheduler.submit()
    scheduler.restart()
    assert scheduler.state.jobs == {}
    assert scheduler.state.last_submission == 0, "so the submission is read again"


def test_a_stored_job_that_meets_a_bug_fails_and_the_scheduler_starts(monkeypatch):
    scheduler = StoringScheduler(n1=[])
    bad, good = scheduler.submit(name="poison"), scheduler.submit()
    scheduler.take()
    break_for(monkeypatch, length_forecast, "kind_of")
    scheduler.nodes = {"n1": [gpu(0)]}
    scheduler.restart()
    assert scheduler.placed() == [(good, "GPU-0")]
    scheduler.restart()
    assert (scheduler.state.jobs[bad].state, INTERNAL_ERROR in scheduler.state.jobs[bad].reason) == (
        "failed",
        True,
    )


def test_nothing_is_stored_of_a_request_that_fails_half_way(monkeypatch):
    scheduler = StoringScheduler(n1=[])
    ids = scheduler.submit(), scheduler.submit(name="poison")
    scheduler.take()
    break_for(monkeypatch, lifecycle, "cancel")
    with pytest.raises(ArithmeticError):
        scheduler.ask().cancel(scheduler_api.CancelJobs(ids))
    with pytest.raises(Exception, match="an earlier change failed"):
        scheduler.take()
    scheduler.restart()
    assert [job.state for job in scheduler.state.jobs.values()] == ["queued", "queued"]
