"""For how long the store keeps a folder that was sent with a job."""

from types import SimpleNamespace

import pytest

from sublet.contracts import scheduler_api, storage
from sublet.contracts.base import Now
from sublet_admin import restored_jobs
from sublet_scheduler.api.storage_requests import StorageRequests
from sublet_storage import holds
from tests.support.samples import TRACE, at
from tests.support.scheduler import StoringScheduler

MANIFEST = f"{'a' * 64}-100"
SENT = {"sync": {"folder": "/home/a/p", "manifest": MANIFEST, "size_bytes": 7}, "cwd": "/home/a/p/sub"}
WEEK = 7 * 86400


def wanted(scheduler):
    request = storage.ListManifests(scheduler.state.epoch, "alice", ())
    return StorageRequests(scheduler.state, "", None)._manifests(None, request).manifests


def run(scheduler, job_id):
    scheduler.take()
    scheduler.end(job_id)
    scheduler.take()


def retry(scheduler, job_id):
    state = scheduler.state
    state.submit(state.last_submission + 1, "alice", b'{"retry": "%b"}' % job_id.encode(), TRACE, 0, at(0))
    return state.jobs[str(state.last_submission)]


def pass_time(scheduler, seconds):
    scheduler.state.tick(Now(scheduler.clock, at(scheduler.clock).wall + seconds))


def test_it_stays_while_an_array_waits_and_for_a_week_after_and_for_a_retry():
    scheduler = StoringScheduler()
    scheduler.submit(array="1-2", **SENT)
    run(scheduler, "1_1")
    scheduler.restart()
    pass_time(scheduler, 2 * WEEK)
    assert wanted(scheduler) == (MANIFEST,)
    run(scheduler, "1_2")
    pass_time(scheduler, WEEK - 100)
    assert retry(scheduler, "1_2").state == "queued"
    pass_time(scheduler, WEEK)
    assert wanted(scheduler) == (MANIFEST,)
    assert (
        retry(scheduler, "1").reason == "the store no longer has the folder that job 1 sent; submit it anew"
    )
    run(scheduler, "2")
    pass_time(scheduler, WEEK)
    assert wanted(scheduler) == ()


def test_it_goes_when_discarded_or_when_history_drops_the_job():
    scheduler = StoringScheduler(history=1)
    run(scheduler, scheduler.submit(**SENT))
    assert scheduler.ask().discard(scheduler_api.DiscardFiles(("1",))) == scheduler_api.Discarded(1, 7)
    assert wanted(scheduler) == ()
    run(scheduler, scheduler.submit(**SENT))
    run(scheduler, scheduler.submit())
    pass_time(scheduler, 2 * WEEK)
    assert (list(scheduler.state.jobs), wanted(scheduler)) == (["3"], ())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"gpus": 9}, "9 GPUs"),
        ({"sync": {"folder": "/home/a/p"}}, "names no manifest"),
        ({"cwd": "/home/a/p/../q"}, "outside the folder"),
    ],
)
def test_a_job_that_is_refused_keeps_nothing(changes, reason):
    scheduler = StoringScheduler()
    assert reason in scheduler.state.jobs[scheduler.submit(**SENT | changes)].reason
    assert wanted(scheduler) == ()


def test_a_key_gives_the_first_job_though_the_folder_has_changed_since():
    scheduler = StoringScheduler()
    first = scheduler.submit(key="k", **SENT)
    changed = SENT | {"sync": SENT["sync"] | {"manifest": f"{'b' * 64}-1"}}
    assert scheduler.state.table.find(scheduler.submit(key="k", **changed)).id == first
    assert scheduler.state.jobs[scheduler.submit(key="k", cwd=SENT["cwd"])].state == "rejected"
    assert wanted(scheduler) == (MANIFEST,)


def test_the_time_in_a_backup_does_not_count():
    scheduler = StoringScheduler()
    run(scheduler, scheduler.submit(**SENT))
    job = scheduler.state.jobs["1"]
    assert restored_jobs.in_store(job, "new", 100).files.kept_until == job.files.kept_until + 100


async def test_a_folder_is_held_until_a_scheduler_has_had_time_to_admit_its_job(monkeypatch):
    clock, stored, other = SimpleNamespace(now=0), {}, f"{'b' * 64}-1"

    async def store(subject, data):
        stored[subject] = 1, data

    async def last(stream, subject):
        return stored.get(subject)

    monkeypatch.setattr(holds, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    monkeypatch.setattr(holds, "Streams", lambda _: SimpleNamespace(last=last))
    held = holds.Holds(bus := SimpleNamespace(store=store), "alice")
    await held.add(MANIFEST, for_a_job=False)
    await held.add(MANIFEST, for_a_job=True)
    await held.add(other, for_a_job=True)
    assert await held.in_force() == {MANIFEST, other}
    clock.now = 61
    assert await held.in_force() == {MANIFEST}
    clock.now, held = WEEK, holds.Holds(bus, "alice")
    assert await held.in_force() == {MANIFEST}
    clock.now += 61
    assert await held.in_force() == set()
