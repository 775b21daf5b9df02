"""A backup's file, and what a restore makes of jobs' records."""

import errno
import gzip
import os
import random

import pytest
from msgspec.structs import replace

from sublet.contracts.backup import BackupEnd, BackupStart, SavedBlob
from sublet.contracts.base import encode
from sublet.contracts.snapshots import Snapshot
from sublet.errors import SubletError
from sublet.files import blobs
from sublet_admin import backup, backup_archive, restored_jobs
from sublet_scheduler.jobs import snapshots
from tests.support.samples import at, gpu
from tests.support.scheduler import VirtualScheduler

SNAPSHOT = Snapshot(
    generation=1, manifests=(None,), size_bytes=0, file_count=1, saved_at=5, attempt=1, store_id="old"
)
MADE_AT = at(50).wall
LATER = at(5000)


def restored(scheduler):
    jobs = restored_jobs.with_attempts_ended(list(scheduler.state.jobs.values()), MADE_AT, LATER)
    return {it.id: it for it in jobs}


def test_only_blobs_that_would_shrink_much_are_compressed(tmp_path):
    # Like weights, these bytes have 7 bits of entropy each, so gzip could shrink them by a tenth.
    weights, text = bytes(random.Random(1).choices(range(128), k=500_000)), b"loss 0.25\n" * 50_000
    with backup_archive.creating(path := tmp_path / "it.gz") as file:
        for data in (weights, text):
            file.add_blob(SavedBlob("alice", blobs.name_of(data)), data)
    assert [data for _, data in backup_archive.read(path)] == [weights, text]
    assert len(weights) < path.stat().st_size < len(weights) + len(text) / 20


def test_a_draft_has_no_name_and_never_replaces_a_file_that_appeared_meanwhile(tmp_path):
    (folder := tmp_path / "backups").mkdir()
    with backup_archive.creating(folder / "first.gz"):
        assert os.listdir(folder) == []
    with pytest.raises(SubletError, match="File exists"), backup_archive.creating(folder / "it.gz"):
        (folder / "first.gz").rename(folder / "it.gz").write_text("another backup")
    assert [it.read_text() for it in folder.iterdir()] == ["another backup"]


def test_where_every_file_needs_a_name_a_draft_is_renamed_or_removed(tmp_path, monkeypatch):
    def open_on_nfs(path, flags, *mode, real=os.open):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "not supported")
        return real(path, flags, *mode)

    (folder := tmp_path / "backups").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_on_nfs)
        with backup_archive.creating(folder / "whole.gz"):
            assert [it.suffix for it in folder.iterdir()] == [".partial"]
        with pytest.raises(SubletError, match="free some"), backup_archive.creating(folder / "cut.gz"):
            raise OSError(errno.ENOSPC, "no space")
    assert [(it.name, it.stat().st_mode & 0o777) for it in folder.iterdir()] == [("whole.gz", 0o600)]


@pytest.mark.parametrize("damage", ["flipped", "cut", "without its end", "without its blob"])
async def test_a_damaged_backup_is_refused_before_the_cluster_is_touched(tmp_path, damage):
    data = random.Random(1).randbytes(10_000)
    with backup_archive.creating(path := tmp_path / "it.gz") as file:
        file.add_lines([BackupStart(0, {})])
        if damage != "without its blob":
            file.add_blob(SavedBlob("alice", blobs.name_of(data)), data)
        if damage != "without its end":
            file.add_lines([BackupEnd(0, 0, file_bytes=len(data))])
    half = len(whole := path.read_bytes()) // 2
    flipped = whole[:half] + bytes([whole[half] ^ 1]) + whole[half + 1 :]
    path.write_bytes({"flipped": flipped, "cut": whole[:half]}.get(damage, whole))
    with pytest.raises(SubletError, match=r"is not a whole backup.*nothing was restored"):
        await backup.restore(None, path)


def test_a_backup_of_the_released_version_is_dated_by_its_gzip_header(tmp_path):
    (tmp_path / "it.gz").write_bytes(gzip.compress(encode(BackupStart(0, {})) + b"\n", mtime=1234))
    assert [line.made_at for line, _ in backup_archive.read(tmp_path / "it.gz")] == [1234]


def test_open_attempts_end_at_the_backups_time_and_arrays_and_dependants_follow():
    scheduler = VirtualScheduler(n1=[gpu(0), gpu(1), gpu(2)])
    scheduler.submit()
    scheduler.submit(requeue=False)
    scheduler.submit(array="1", requeue=False)
    scheduler.submit(after=["2"])
    assert len(scheduler.placed()) == 3
    jobs = restored(scheduler)
    states = {"1": "queued", "2": "failed", "3": "failed", "3_1": "failed", "4": "cancelled"}
    assert {name: it.state for name, it in jobs.items()} == states
    assert [(it.status, it.ended_at) for job in jobs.values() for it in job.attempts] == [
        ("lost", MADE_AT)
    ] * 3


def test_an_attempt_may_have_written_to_its_own_folders_until_the_restore():
    scheduler = VirtualScheduler(n1=[gpu(0), gpu(1)])
    scheduler.submit()
    scheduler.submit()
    scheduler.placed()
    job = scheduler.state.jobs["1"]
    scheduler.state.put(snapshots.changed(job, places=("n1:/out",)), at(1))
    jobs = restored(scheduler)
    assert (jobs["1"].files.wrote, jobs["2"].files) == (((job.attempts[0].granted_at, LATER.wall),), None)


def test_time_in_a_backup_does_not_count_towards_the_expiry_of_files():
    scheduler = VirtualScheduler()
    job = snapshots.changed(
        scheduler.state.jobs[scheduler.submit()], snapshots=(SNAPSHOT,) * 2, kept_until=100
    )
    files = restored_jobs.in_store(job, "new", age_seconds=900).files
    assert (files.snapshots, files.kept_until) == ((replace(SNAPSHOT, store_id="new"),) * 2, 1000)
