"""Schedulers, nodes and clients of different versions never act on half of a message."""

import json
from typing import Literal

import msgspec
import pytest
from msgspec import Struct
from msgspec.structs import replace

from sublet.contracts import features, scheduler_api
from sublet.contracts.base import encode
from sublet.contracts.checkpoints import Checkpoint
from sublet.contracts.gpus import NodeReport
from sublet.contracts.jobs import Job
from sublet.contracts.leases import (
    Grant,
    HeldLease,
    Launch,
    LeaseEvent,
    Recorded,
    Release,
    Renew,
    UnreadableGrant,
    decode_command,
)
from sublet.errors import SubletError
from tests.support.samples import at, gpu, grant, outcome, report, status
from tests.support.scheduler import StoringScheduler

BUSY = {"state": "busy", "idle_seconds": None, "lendable_in_seconds": None}
CHECKPOINT = Checkpoint("name", 1, "digest", 1)
OLD = {"features": ()}


def rewritten(message, change):
    """A message's bytes, as a newer Sublet might have written them."""
    fields = json.loads(encode(message))
    change(fields)
    return json.dumps(fields).encode()


def heard(event):
    return msgspec.json.decode(encode(event), type=LeaseEvent)


@pytest.fixture
def _new_features(monkeypatch):
    """Treat some of today's fields and values as if a later version had added them."""
    monkeypatch.setattr(features, "KNOWN", ("checkpoint", "cpus", "pin=index", "ranks.mpi"))


class Mount(Struct, omit_defaults=True):
    mode: Literal["read", "write"]
    cached: bool = False


class LaterLaunch(Launch, frozen=True, kw_only=True):
    volume: str | None = None
    pin: Literal["uuid", "index", "bus"] | None = None
    mounts: tuple[Mount, ...] = ()


def test_new_fields_and_values_become_features_by_being_declared(monkeypatch):
    added = set(features._declared(LaterLaunch)) - set(features._declared(Launch))
    mounts = {"mounts", "mounts.mode", "mounts.mode=read"}
    assert added == {"volume", "pin=bus", *mounts, "mounts.mode=write", "mounts.cached"}
    monkeypatch.setattr(features, "KNOWN", tuple(added))
    plain = LaterLaunch(job_id="1", attempt=1, user="alice", command=("true",), pin="index")
    assert features.used_by(plain) == ()
    assert set(features.used_by(replace(plain, volume="", pin="bus"))) == {"volume", "pin=bus"}
    assert set(features.used_by(replace(plain, mounts=(Mount("read"),)))) == mounts


@pytest.mark.usefixtures("_new_features")
@pytest.mark.parametrize(
    ("fields", "feature"),
    [({"cpus": 2}, "cpus"), ({"pin": "index"}, "pin=index"), ({"layout": {"mpi": True}}, "ranks.mpi")],
)
def test_a_job_goes_only_to_a_node_that_understands_it(fields, feature):
    scheduler = StoringScheduler(limits={"n1": OLD}, n1=[gpu(0)], n2=[gpu(0, uuid="new", **BUSY)])
    job_id = scheduler.submit(**fields)
    assert scheduler.placed() == []
    verdict = scheduler_api.GpuVerdict(
        "n1", 0, f"is on a node whose Sublet lacks {feature}; upgrade the node"
    )
    assert verdict in scheduler.ask().explain(scheduler_api.ExplainJob(job_id)).gpus
    plain = scheduler.submit(pin="uuid")
    assert scheduler.placed() == [(plain, "GPU-0")]
    scheduler.nodes["n2"] = [gpu(0, uuid="new")]
    scheduler.beat()
    assert scheduler.placed() == [(job_id, "new")]


@pytest.mark.usefixtures("_new_features")
def test_a_job_that_no_node_understands_is_refused_until_one_is_upgraded():
    scheduler = StoringScheduler(limits={"n1": OLD})
    scheduler.take()
    scheduler.restart(nodes_up=False)
    job = scheduler.state.jobs[scheduler.submit(cpus=2)]
    assert (job.state, job.reason) == (
        "rejected",
        "it uses cpus, which is too new for every node that could run it; ask the admin to upgrade the nodes",
    )
    scheduler.limits = {"n1": {"version": "9.1"}}
    scheduler.beat()
    job_id = scheduler.submit(cpus=2)
    assert (scheduler.placed(), scheduler.state.nodes["n1"].status.version) == ([(job_id, "GPU-0")], "9.1")


@pytest.mark.usefixtures("_new_features")
def test_a_feature_that_a_job_gains_while_it_runs_holds_for_its_next_attempt():
    scheduler = StoringScheduler(limits={"n1": OLD})
    scheduler.submit()
    scheduler.take()
    scheduler.state.put(replace(scheduler.state.jobs["1"], checkpoint=CHECKPOINT), at(0))
    scheduler.end("1", "preempted", "owner_resumed", None)
    assert (scheduler.placed(), "upgrade the nodes" in scheduler.why()) == ([], True)


@pytest.mark.usefixtures("_new_features")
def test_jobs_that_a_node_understands_are_found_among_many_that_it_does_not():
    scheduler = StoringScheduler(limits={"n1": OLD}, n1=[gpu(0)], n2=[gpu(0, uuid="new", **BUSY)])
    for cores in range(1, 41):
        scheduler.submit(cpus=cores)
    plain = scheduler.submit()
    assert scheduler.placed() == [(plain, "GPU-0")]


def test_a_node_that_advertises_nothing_gets_a_grant_with_only_the_original_fields():
    """A field that is sent with every grant would be dropped by the released node. Put new ones in `Launch`."""
    scheduler = StoringScheduler(n1=[gpu(0)])
    silent = rewritten(status(1, cores=8), lambda it: (it.pop("version"), it.pop("features")))
    scheduler.hear(msgspec.json.decode(silent, type=LeaseEvent))
    scheduler.submit(layout={"ranks": 2, "mpi": True}, pin="index")
    [sent] = scheduler.commands(Grant)
    assert (scheduler.state.nodes["n1"].status.version, features.used_by(sent.launch)) == (None, ())
    assert set(json.loads(encode(sent))) == {
        *("type", "v", "epoch", "lease_id", "gpus", "launch", "start_id", "node_clock"),
        *("duration_seconds", "time_limit_seconds"),
    }


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda it: it.update(v=2), "version 2"),
        (lambda it: it.update(terms=1), "terms"),
        (lambda it: it["launch"].update(volume="ubuntu"), "volume"),
        (lambda it: it["launch"].update(pin="bus"), "bus"),
        (lambda it: it["launch"]["checkpoint"].update(manifest="m"), "manifest"),
    ],
)
def test_a_grant_that_is_not_wholly_understood_is_not_decoded(change, named):
    whole = grant("a", epoch=7, launch=replace(grant().launch, checkpoint=CHECKPOINT))
    assert decode_command(rewritten(whole, lambda _: None)) == whole
    unreadable = decode_command(rewritten(whole, change))
    assert (type(unreadable), unreadable.epoch, unreadable.lease_id) == (UnreadableGrant, 7, "a")
    assert unreadable.detail.startswith("upgrade the node")
    assert named in unreadable.detail


def test_an_order_to_stop_is_obeyed_whatever_else_it_holds():
    release = Release(1, "a", "cancelled")
    assert decode_command(rewritten(release, lambda it: it.update(grace_seconds=1))) == release


@pytest.mark.parametrize(
    ("lease_status", "reason", "retries", "state"),
    [
        ("preempted", "terms_ended", 0, "queued"),
        ("expired", "budget_spent", 0, "expired"),
        ("failed", "pull_failed", 0, "failed"),
        ("failed", "pull_failed", 1, "queued"),
        ("released", "upload_lost", 0, "failed"),
        ("migrated", "exited", 0, "failed"),
        ("running", "moved", 0, "failed"),
    ],
)
@pytest.mark.parametrize("layout", [None, {"ranks": 2}])
def test_an_outcome_from_a_newer_node_is_recorded_and_never_counts_as_success(
    lease_status, reason, retries, state, layout
):
    scheduler = StoringScheduler()
    scheduler.submit(retries=retries, layout=layout)
    scheduler.take()
    ended = replace(outcome(scheduler.lease(), lease_status, reason), owner_signal="cuda_hold")
    scheduler.hear(heard(ended))
    assert ended.lease_id in [it.lease_id for it in scheduler.commands(Recorded)]
    scheduler.restart(nodes_up=False)
    job = scheduler.state.jobs["1"]
    assert (job.state, job.open_attempt, job.attempts[0].reason) == (state, None, reason)
    assert job.exit_status != 0


def test_a_lease_in_an_unknown_phase_is_renewed_if_it_is_wanted_and_released_if_not():
    scheduler = StoringScheduler()
    scheduler.submit()
    scheduler.take()
    leases = tuple(HeldLease(it, (), "pulling") for it in (scheduler.lease(), "stray"))
    scheduler.hear(heard(status(1, leases=leases)))
    commands = [it for _, it in scheduler.take().commands]
    assert {it.lease_ids for it in commands if isinstance(it, Renew)} == {(scheduler.lease(),)}
    assert {it.lease_id for it in commands if isinstance(it, Release)} == {"stray"}


def test_a_gpu_in_an_unknown_state_is_shown_with_its_reason_and_not_lent():
    scheduler = StoringScheduler()
    paused = rewritten(
        report([gpu(0)], 1), lambda it: it["gpus"][0].update(state="paused", reason="for lunch")
    )
    scheduler.state.report("n1", msgspec.json.decode(paused, type=NodeReport), at(0))
    scheduler.submit()
    assert (scheduler.placed(), scheduler.why()) == ([], "GPU 0 is unknown: for lunch")


def test_a_client_reads_a_newer_job_and_a_scheduler_refuses_to_store_it():
    scheduler = StoringScheduler()
    scheduler.submit()
    scheduler.take()
    job = scheduler.end()
    scheduler.take()
    newer = rewritten(job, lambda it: (it.update(wheels=1), it["attempts"][0].update(reason="new_reason")))
    assert msgspec.json.decode(newer, type=Job).attempts[0].reason == "new_reason"
    assert encode(job) in scheduler.journal[-1]
    scheduler.journal[-1] = scheduler.journal[-1].replace(encode(job), newer)
    with pytest.raises(SubletError, match=r"wheels.*upgrade"):
        scheduler.restart()
