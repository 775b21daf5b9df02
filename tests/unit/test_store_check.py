"""Telling a damaged block from the server's own work, and what is made of a journal with gaps."""

import os

import pytest

from sublet.bus.streams import Extent
from sublet.contracts.jobs import Array, Job
from sublet_supervisor.broker import store_check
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
