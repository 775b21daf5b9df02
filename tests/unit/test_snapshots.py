"""What the scheduler records of jobs' files, how the store's room is shared, and what a manifest may hold."""

import json
import random
import zlib

import pytest
from msgspec.structs import replace

from sublet.contracts import features, scheduler_api, storage
from sublet.contracts.base import encode
from sublet.contracts.jobs import Retry
from sublet.contracts.leases import Grant
from sublet.contracts.snapshots import JobFiles, NodeSave
from sublet.contracts.stored import NewerRecord
from sublet.errors import JobRejected
from sublet.files import blobs, manifests
from sublet.jobspec import job_options
from sublet_scheduler.api import storage_requests
from sublet_scheduler.jobs import snapshots
from sublet_storage import shares
from tests.support.samples import TRACE, at, gpu, outcome
from tests.support.scheduler import StoringScheduler

GIB = 2**30
EVICTED, FAILED = ("preempted", "owner_resumed", None), ("failed", "exited", 1)
FEATURES = {"features": features.KNOWN}


class Scheduler(StoringScheduler):
    def __init__(self, nodes=1, **options):
        gpus = {f"n{number + 1}": [gpu(0, node=f"n{number + 1}")] for number in range(nodes)}
        super().__init__(dict.fromkeys(gpus, FEATURES), **gpus, **options)

    def start(self):
        """Returns the next launch."""
        self.wait(2)
        self.beat()
        return next(
            it.launch
            for it in self.commands(Grant)
            if it.lease_id in self.state.jobs[it.launch.job_id].open_parts
        )

    def save(self, text, job_id="1", node=0, work=True, **details):
        """Save twice. Returns the text of each node's part of each snapshot."""
        job, self.clock = self.state.jobs[job_id], self.clock + 1
        work_at = self.clock if work is True else work or None
        save = NodeSave(manifest=text and name(text), size_bytes=5, file_count=1, work_at=work_at, **details)
        for _ in range(2):
            job = snapshots.with_save(job, job.attempts[-1].leases[node].lease_id, save, "id", self.clock)
        self.state.put(job, at(self.clock))
        return self.kept(job_id)

    def kept(self, job_id="1"):
        files = self.state.jobs[job_id].files
        return [texts(it.manifests) for it in files.snapshots] if files else []

    def retry(self, job_id, **options):
        sequence = self.state.last_submission + 1
        self.state.submit(sequence, "alice", encode(Retry(job_id, **options)), TRACE, 0, at(self.clock))

    def finish(self, job_id="1", *how):
        return self.end(job_id, *how)

    def skip(self, seconds):
        self.clock += seconds
        self.wait(1)


def name(text):
    return f"{text.encode().hex():0<64}-1"


def texts(names):
    return "+".join(bytes.fromhex(it[:64]).rstrip(b"\0").decode() if it else "" for it in names)


def resumes(launch):
    return [texts(it.manifests) for it in launch.resume.generations] if launch.resume else []


def test_two_generations_are_kept_and_logs_alone_make_no_new_one():
    scheduler = Scheduler()
    scheduler.submit()
    scheduler.start()
    assert scheduler.save("log", work=False) == ["log"]
    assert [scheduler.save(it) for it in "abc"] == [["a"], ["b", "a"], ["c", "b"]]
    saved_at = scheduler.clock
    assert scheduler.save("c log", work=saved_at) == ["c log", "b"]
    assert scheduler.finish("1", *EVICTED).attempts[0].saved_at == saved_at
    scheduler.take()
    scheduler.restart()
    assert resumes(scheduler.start()) == ["c log", "b"]
    scheduler.save("end", resumed_from=3, final=True, complete=True)
    assert (scheduler.finish().state, scheduler.kept()) == ("succeeded", ["end"])


@pytest.mark.parametrize("older_works", [True, False])
def test_an_attempt_that_fails_at_once_is_followed_by_one_from_the_older_snapshot(older_works):
    scheduler = Scheduler()
    scheduler.submit()
    scheduler.start()
    scheduler.save("good"), scheduler.save("bad")
    scheduler.finish("1", *EVICTED)
    scheduler.start()
    assert scheduler.finish("1", *FAILED).retries_used == 0
    assert resumes(scheduler.start()) == ["good"]
    if older_works:
        assert scheduler.save("next", resumed_from=1) == ["next", "good"]
    assert scheduler.finish("1", *FAILED).state == "failed"
    assert scheduler.kept() == ["next" if older_works else "bad", "good"]


def test_a_retry_takes_over_the_files_and_the_path_unless_it_is_fresh():
    scheduler = Scheduler()
    scheduler.submit(ttl_seconds=5, keep=["out"])
    first = scheduler.start()
    scheduler.save("a")
    scheduler.hear(replace(outcome(scheduler.lease(), "expired", "time_limit", None), wrote=(1.0, 2.0)))
    scheduler.finish()
    scheduler.retry("1", ttl_seconds=0, memory_bytes=GIB)
    again = scheduler.start()
    assert (resumes(again), again.checkpoint_key, again.memory_bytes) == (["a"], first.checkpoint_key, GIB)
    assert scheduler.finish("2", *FAILED).ttl_seconds is None
    scheduler.retry("2", fresh=True)
    fresh = scheduler.start()
    assert (resumes(fresh), fresh.resume.wrote, fresh.checkpoint_key == first.checkpoint_key) == (
        [],
        ((1, 2),),
        False,
    )


@pytest.mark.parametrize("loss", ["discarded", "not_kept"])
def test_a_retry_leaves_the_users_own_folder_as_it_stands_if_its_work_is_in_no_snapshot(loss):
    scheduler = Scheduler()
    scheduler.submit(keep=["out"])
    scheduler.start()
    scheduler.save("a")
    reason = "exited" if loss == "discarded" else loss
    scheduler.hear(replace(outcome(scheduler.lease(), "failed", reason, 1), wrote=(1.0, 2.0)))
    job = scheduler.finish()
    job = snapshots.discarded(job, 3.0) if loss == "discarded" else job
    assert (snapshots.inherited(job, fresh=False) or JobFiles()).wrote == ()
    assert snapshots.inherited(job, fresh=True).wrote == ((1, 2),)


def test_files_outlast_history_and_a_waiting_retry_and_then_expire():
    scheduler = Scheduler(history=1)
    scheduler.submit(array="1-3", keep=["out/{}"])
    for index in "123":
        assert scheduler.start().keep == (f"out/{index}",)
        scheduler.save(index, f"1_{index}")
        scheduler.finish(f"1_{index}", *FAILED)
    scheduler.retry("1")
    scheduler.state.cancel("2", "", at(scheduler.clock))
    scheduler.retry("2")
    scheduler.skip(8 * 86400)
    assert "job 3 resumes from" in scheduler.ask().discard(scheduler_api.DiscardFiles(("1",))).error
    for index in "123":
        assert resumes(scheduler.start()) == [index]
        scheduler.finish(f"3_{index}", *FAILED)
    scheduler.skip(86400)
    assert [it for it in scheduler.state.jobs if it.startswith("1")] == []
    assert scheduler.ask().discard(scheduler_api.DiscardFiles(("3_1",))) == scheduler_api.Discarded(1, 5)
    scheduler.take()
    scheduler.restart()
    assert list(scheduler.state.table.files.by_user["alice"]) == ["3_2", "3_3"]
    scheduler.skip(7 * 86400)
    assert (scheduler.state.table.files.by_user["alice"], list(scheduler.state.jobs)) == ({}, ["3"])


def test_nodes_shards_become_a_snapshot_only_together():
    scheduler = Scheduler(nodes=2)
    scheduler.submit(layout={"ranks": 2, "gpus_per_rank": 1})
    scheduler.start()
    assert scheduler.save(None, node=1, work=False) == scheduler.save("a1", work=10) == []
    assert (
        scheduler.save(None, node=1, work=False, settled=False) == scheduler.save("b1", node=1, work=11) == []
    )
    assert scheduler.save("a1", work=10) == ["a1+b1"]
    # The second node has not begun to write, but it did last time.
    assert scheduler.save("a2", work=20) == scheduler.save("b1", node=1, work=11) == ["a1+b1"]
    assert scheduler.save("a3", work=30, final=True, complete=True) == ["a1+b1"]
    job = scheduler.finish()
    assert (job.state, job.attempts[0].reason, scheduler.kept()) == ("failed", "not_kept", ["a1+b1"])


def test_the_results_are_the_older_snapshot_if_the_last_attempt_got_that_and_changed_nothing():
    scheduler = Scheduler()
    scheduler.submit()
    scheduler.start()
    scheduler.save("whole")
    scheduler.save("damaged")
    scheduler.finish("1", *EVICTED)
    scheduler.start()
    scheduler.save("whole", work=False, resumed_from=1, final=True, complete=True)
    assert (scheduler.finish().state, scheduler.kept()) == ("succeeded", ["whole"])


def test_a_user_whose_jobs_cannot_finish_saving_leaves_the_node_to_others():
    scheduler, waiting = Scheduler(), []
    for _ in range(7):
        scheduler.submit()
    for job_id in "123456":
        assert scheduler.start().job_id == job_id
        waiting += scheduler.state.jobs[job_id].open_parts
        scheduler.limits["n1"] = FEATURES | {
            "saving": tuple(waiting),
            "unsaved": dict.fromkeys(waiting, "full"),
        }
        scheduler.beat()
    scheduler.submit("bob")
    assert (scheduler.start().user, scheduler.state.jobs["1"].unsaved) == ("bob", "full")
    scheduler.finish("8")
    scheduler.limits["n1"] = FEATURES | {"saving": tuple(waiting[:1])}
    for job_id in "23456":
        scheduler.finish(job_id)
    assert (scheduler.start().job_id, scheduler.state.jobs["1"].unsaved) == ("7", None)


def test_a_job_does_not_fail_because_one_of_its_nodes_is_too_old_to_save():
    scheduler = Scheduler(nodes=2)
    scheduler.submit(layout={"ranks": 2, "gpus_per_rank": 1})
    scheduler.start()
    assert scheduler.save("a", final=True, complete=True) == []
    assert scheduler.finish().state == "succeeded"


def test_every_manifest_of_a_user_is_listed_once_however_many_pages_that_takes(monkeypatch):
    monkeypatch.setattr(storage_requests, "_PAGE_MANIFESTS", 3)
    scheduler = Scheduler()
    for number in range(1, 9):
        scheduler.submit("bob" if number == 4 else "alice")
        scheduler.start()
        scheduler.save(f"{number}", f"{number}")
        scheduler.finish(f"{number}")
    requests, found = storage_requests.StorageRequests(scheduler.state, "", None), []
    request = storage.ListManifests(1, "alice", ())
    while request:
        found += (page := requests._manifests(None, request)).manifests
        request = request.next_page(page)
    assert texts(found) == "1+2+3+5+6+7+8"


def test_whatever_others_store_each_user_can_have_an_equal_part_of_half_the_room():
    for seed in range(200):
        chance, used = random.Random(seed), dict.fromkeys("abcd", 0)
        for user in chance.choices("abc", k=12):
            used[user] = chance.choice([0, 1, 1, 0.5]) * shares.share(user, used, 800, 4, None) // 1
            assert sum(used.values()) <= 800
            assert all(shares.share(it, used, 800, 4, None) >= max(used[it], 100) for it in used), seed
    assert shares.share("a", {}, 800, 1, None) == 800
    assert shares.share("a", {"b": 750}, 800, 4, 200) == 50


def test_the_room_follows_the_disk_and_leaves_some_of_it_free():
    def room(size, free, used=0, setting=None):
        return shares.room(storage.DiskSpace(size * GIB, free * GIB), used * GIB, setting) // GIB

    assert [room(1000, 900), room(1000, 300), room(1000, 200, used=100), room(1000, 40)] == [
        500,
        200,
        200,
        20,
    ]
    assert [room(1000, 900, setting=it * GIB) for it in (4, 5000)] == [4, 800]


@pytest.mark.parametrize(
    ("folder", "path", "entry"),
    [
        *(("out", it, ["folder", 0, 0]) for it in ("../x", "/etc/x", "a/../../x", "", "a\0")),
        *((it, "x", ["folder", 0, 0]) for it in ("..", "/etc")),
        ("out", "x", ["file", 0o4755, 0]),
        ("out", "x", ["file", 0, 0, 9, [name("a")]]),
        ("out", "x", ["file", 0, 0, 1, ["../a-1"]]),
        ("out", "x", ["link", 0, 0]),
    ],
)
def test_a_manifest_that_leads_elsewhere_or_contradicts_itself_is_damaged(folder, path, entry):
    with pytest.raises(blobs.Damaged, match="the list of its files"):
        manifests.decode(zlib.compress(json.dumps({"v": 1, "folders": {folder: {path: entry}}}).encode()))


def test_a_newer_manifest_is_not_taken_for_a_damaged_one():
    with pytest.raises(NewerRecord, match="version 2"):
        manifests.decode(zlib.compress(b'{"v": 2}'))


def test_kept_folders_are_taken_as_people_type_them():
    with pytest.raises(JobRejected, match="keep must be a folder's name"):
        job_options.build(["x"], {"keep": 3})
    assert job_options.build(["x"], {"cwd": "/a", "keep": ["./out/", "/a/b/c", "out"]}).keep == ("out", "b/c")
    assert job_options.build(["x"], {"keep": "out"}).keep == ("out",)
    for keep, said in {".": "not a folder inside", "../x": "another --cwd", ("a", "a/b"): "overlap"}.items():
        with pytest.raises(JobRejected, match=said):
            job_options.build(["x"], {"keep": keep})
