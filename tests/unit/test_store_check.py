"""Telling a damaged block from the server's own work, and what is made of a journal with gaps."""

import json
import os

import pytest

from sublet.bus.streams import Extent
from sublet.contracts.credentials import Credentials
from sublet.contracts.jobs import Array, Job
from sublet_supervisor.broker import store_check
from sublet_supervisor.broker.raft_files import RaftFiles
from sublet_supervisor.broker.replica_store import ReplicaStore
from sublet_supervisor.broker.store_files import StoreFiles

RECORD = (40).to_bytes(4, "little") + b"x" * 36


@pytest.fixture
def watched(tmp_path):
    """A journal of two blocks, with two records in each."""
    files = StoreFiles(tmp_path)
    (folder := files.root / "JOURNAL/msgs").mkdir(parents=True)
    for name in ("9.blk", "10.blk"):
        (folder / name).write_bytes(RECORD * 2)
    files.begin_watch()
    return folder, lambda live_records: files.damaged({"JOURNAL": Extent(size_bytes=40 * live_records)})


def test_appending_dropping_the_oldest_block_and_rewriting_one_are_no_damage(watched):
    folder, damaged = watched
    (folder / "10.blk").write_bytes(RECORD * 3)
    assert damaged(5) == set()
    (folder / "9.blk").unlink()
    assert damaged(3) == set()
    (folder / "10.blk").write_bytes(RECORD)
    assert damaged(1) == set()


def test_a_cut_shows_even_after_the_server_has_written_past_it(watched):
    folder, damaged = watched
    (folder / "10.blk").write_bytes(RECORD * 2 + RECORD[:-10] + bytes(10) + RECORD)
    os.truncate(folder / "9.blk", 70)
    assert damaged(2) == {"JOURNAL/msgs/9.blk", "JOURNAL/msgs/10.blk"}


def test_a_lost_newest_block_shows_though_dropped_records_make_up_the_size(watched):
    folder, damaged = watched
    (folder / "10.blk").unlink()
    assert damaged(2) == {"JOURNAL/msgs/10.blk"}


def test_an_array_counts_only_the_unfinished_tasks_whose_records_are_left():
    def job(job_id, state, array=None):
        return Job(id=job_id, user="alice", state=state, submitted_at=0, traceparent="", array=array)

    array = Array(indices="1-10", size=10, reached=4, queued=7, running=3, active=4)
    jobs = {it.id: it for it in (job("1", "running", array), job("1_4", "running"))}
    after = store_check._recounted(jobs)["1"].array
    assert (after.queued, after.running, after.active) == (6, 1, 1)


@pytest.mark.parametrize(
    ("line", "failed", "damaged"),
    [
        ("Temporary Client Accept Error(accept tcp [::]:4222: accept4: too many open files)", False, False),
        ("RAFT [IJAv3Q5J - _meta_] Resetting WAL state", False, False),
        ("RAFT [IJAv3Q5J - _meta_] Critical write error: write 1.blk: no space left on device", False, False),
        ("RAFT [IJAv3Q5J - _meta_] Critical write error: open tav.idx: too many open files", True, False),
        (
            "RAFT [IJAv3Q5J - S-R3M-6aJA] Error reading snapshot: open snap.4.8: too many open files",
            True,
            False,
        ),
        (
            "RAFT [IJAv3Q5J - S-R3F-w77n] Error reading snapshot: open snap.4.8: too many open files",
            True,
            True,
        ),
        (
            "RAFT [IJAv3Q5J - _meta_] Error reading snapshot: open snap.43.861: too many open files",
            True,
            True,
        ),
    ],
)
async def test_a_replica_is_stopped_after_a_file_error_and_kept_out_if_it_forgot_its_votes(
    tmp_path, line, failed, damaged
):
    store = ReplicaStore(tmp_path, tmp_path, Credentials(urls=()))
    assert store.has_failed(f"[7] 2026/01/01 00:00:00.000000 [WRN] {line}\n".encode()) == failed
    await store.after_stop()
    assert bool(json.loads((tmp_path / "stored.json").read_text())["damaged"]) == damaged


def test_a_snapshot_that_a_full_disk_cut_short_does_not_replace_a_whole_one(tmp_path):
    raft = RaftFiles(tmp_path)
    sizes = {"_meta_/snapshots/snap.1.5": 2500, "_meta_/snapshots/snap.2.9": 0, "S/snapshots/snap.1.1": 4096}
    for name, size in sizes.items():
        (raft.groups / name).parent.mkdir(parents=True, exist_ok=True)
        (raft.groups / name).write_bytes(bytes(size))
    raft.mend()
    assert sorted(it.name for it in raft.groups.glob("*/snapshots/*")) == ["snap.1.1", "snap.1.5"]
