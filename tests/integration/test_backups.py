"""Backups that carry jobs' files, between real clusters."""

import asyncio
import gzip
import json
import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from sublet.contracts.backup import SavedBlob, SavedJob
from sublet.contracts.snapshots import PIECE_BYTES
from sublet.errors import SubletError
from sublet.files import blobs
from sublet_admin import backup, backup_files
from sublet_admin.backup_archive import Writer
from sublet_storage.stores.folder import FolderStore
from tests.support.cluster import until
from tests.support.fleet import module_fleet

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("backups")]

# It commits a step each time that the file `go` appears, and a resumed attempt prints what it found.
STEPS = """
cd "$SUBLET_CHECKPOINT_DIR"
test "$SUBLET_ATTEMPT" = 1 || { echo resumed from $(cat step); exit; }
for n in 1 2 3 4 5 6 7 8 9; do
    echo "step $n of $0" > draft && mv draft step
    until rm "$0/go" 2>/dev/null; do sleep 0.2; done
done
"""


@pytest.fixture(scope="module")
def _old(nats_server):
    with module_fleet(nats_server) as site:
        (site.folder / "store").mkdir()
        site.up(scheduler={"storage_url": site.folder / "store"}, gpus=1)
        site.finished, site.model = with_results(site, 9_000_000)
        yield site


@pytest.fixture
def old(_old):
    """A fleet whose store is a folder. Its job `finished` has a result whose name as a blob is `model`."""
    yield _old
    _old.end_jobs()


@pytest.fixture
def new(fleet):
    """Starts a fleet that has no node."""

    def start(**settings):
        site = fleet()
        site.start_broker("b1")
        site.start_scheduler(**settings)
        return until_serving(site)

    return start


def until_serving(site):
    until(lambda: any(it.name == "storage" and it.running for it in site.client().status().services))
    return site


def open_folder(site):
    os.chmod(folder := tempfile.mkdtemp(dir=site.folder), 0o777)
    return folder


def with_results(site, size):
    """Run a job that keeps `out`. Returns it, and the name that its large file would have as a blob."""
    script = (
        f"mkdir -p out; head -c {size} /dev/urandom > out/model; echo fine > out/notes; sha256sum < out/model"
    )
    job, printed = site.run("alice", script, keep=["out"], cwd=open_folder(site))
    assert job.state == "succeeded", job.reason
    return job, f"{printed.split()[0]}-{size}"


def fetched_model(site, job):
    site.client(job.user).get(job.id, to=(folder := Path(open_folder(site))))
    return blobs.name_of((folder / "out/model").read_bytes())


def stepping(site):
    """Start STEPS, and wait for its first snapshot."""
    client, signals = site.client("bob"), open_folder(site)
    job_id = client.submit(["sh", "-c", STEPS, signals], cwd="/")
    until(lambda: client.job(job_id).snapshot, "a snapshot")

    def step():
        before = client.job(job_id).snapshot.generation
        Path(signals, "go").touch()
        return until(lambda: (it := client.job(job_id).snapshot).generation > before and it, "a new snapshot")

    return SimpleNamespace(id=job_id, step=step, text=lambda number: f"step {number} of {signals}\n")


def as_hub(site, command, *arguments, **options):
    """Back up or restore in this process, where a test can step in."""

    async def run():
        bus = await site.bus("scheduler")
        try:
            return await command(bus, *arguments, **options)
        finally:
            await bus.close()

    return asyncio.run(run())


def run(site, *arguments):
    done = site.sublet(*arguments, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def stored(site, blob):
    return list(site.folder.glob(f"store/sublet-*/*/{blob}"))


def assert_holds_step(path, job, number):
    (saved,) = [it.job for it in backup.lines(path) if isinstance(it, SavedJob) and it.job.id == job.id]
    assert saved.snapshot.generation == number
    assert job.text(number).encode() in gzip.decompress(path.read_bytes())


@pytest.mark.timeout(400)  # it starts three fleets
def test_files_go_from_a_folder_to_the_broker_and_back_and_a_running_job_resumes(
    old, new, scratch, monkeypatch
):
    running = stepping(old)
    saved = run(old, "backup", scratch / "first.gz")
    backed_up_at = time.time()
    assert (saved["damaged"], saved["file_bytes"] > 9_000_000) == ([], True)

    second = new()
    assert run(second, "restore", scratch / "first.gz") == saved
    second.start_node(gpus=1)
    job = until(lambda: (it := second.client().job(running.id)).finished and it)
    assert (job.state, second.output(job.id)) == ("succeeded", f"resumed from {running.text(1)}")
    assert (job.attempts[0].status, job.attempts[0].ended_at < backed_up_at) == ("lost", True)
    assert second.client().job(old.finished.id).snapshot.store_id != old.finished.snapshot.store_id
    assert as_hub(second, backup.save, scratch / "second.gz").damaged == ()
    second.close()

    # The third fleet shares the first one's `storage.url`. Its restore outlasts a scheduler's term.
    third, beats = new(storage_url=old.folder / "store"), []
    flush, heartbeat = FolderStore.flush, backup.Journal.write_heartbeat
    seconds = backup.Journal.term_seconds + 2 * backup.Journal.heartbeat_seconds

    async def counted(self, *arguments):
        await heartbeat(self, *arguments)
        beats.append(time.monotonic())

    async def slow_flush(self, user):
        await asyncio.to_thread(until, lambda: beats[-1] > beats[0] + seconds, "more than a term")
        await flush(self, user)

    monkeypatch.setattr(backup.Journal, "write_heartbeat", counted)
    monkeypatch.setattr(FolderStore, "flush", slow_flush)
    as_hub(third, backup.restore, scratch / "second.gz")
    assert fetched_model(until_serving(third), old.finished) == old.model
    (manifest,) = job.snapshot.manifests
    before = len(stored(old, manifest))
    third.client("bob").discard(job.id)
    until(lambda: len(stored(old, manifest)) == before - 1, "the copy's files to be collected")
    assert fetched_model(old, old.finished) == old.model


def test_a_snapshot_that_is_collected_before_it_is_read_gives_way_to_a_newer_one(old, scratch, monkeypatch):
    running, copy = stepping(old), backup_files.FileCopier.copy

    def move_on(manifest):
        running.step()
        running.step()
        until(lambda: not stored(old, manifest), "it to be collected")

    async def late_copy(self, job):
        if job.id == running.id:
            await asyncio.to_thread(move_on, job.snapshot.manifests[0])
        return await copy(self, job)

    monkeypatch.setattr(backup_files.FileCopier, "copy", late_copy)
    assert as_hub(old, backup.save, scratch / "all.gz").damaged == ()
    assert_holds_step(scratch / "all.gz", running, 3)


def test_a_snapshot_that_is_being_read_is_not_collected(old, scratch, monkeypatch):
    running, add_blob = stepping(old), Writer.add_blob
    first = old.client().job(running.id).snapshot

    def add_late(self, line, data):
        if line.blob in first.manifests:
            second, _, _ = (running.step() for _ in range(3))
            until(lambda: not stored(old, second.manifests[0]), "a newer snapshot to be collected")
        add_blob(self, line, data)

    monkeypatch.setattr(Writer, "add_blob", add_late)
    assert as_hub(old, backup.save, scratch / "all.gz").damaged == ()
    assert_holds_step(scratch / "all.gz", running, 1)


def test_a_full_disk_leaves_no_part_of_a_backup(disk, old):
    (spare := disk.path / "spare").write_bytes(bytes(2**20))
    disk.fill()
    spare.unlink()
    with pytest.raises(SubletError, match=r"No space left on device; free some, .* or give --no-files"):
        as_hub(old, backup.save, disk.path / "all.gz")
    assert sorted(os.listdir(disk.path)) == ["filler", "lost+found"]


def test_a_restore_with_no_room_changes_nothing_and_one_without_files_says_that_they_are_gone(
    old, new, scratch, monkeypatch
):
    array = old.client("alice").submit(["sh", "-c", "echo > $SUBLET_CHECKPOINT_DIR/a"], cwd="/", array="1")
    assert old.client().wait(array, 40).state == "succeeded"
    as_hub(old, backup.save, scratch / "all.gz")
    assert run(old, "backup", scratch / "quick.gz", "--no-files")["jobs_with_files"] == 0
    assert not any(isinstance(it, SavedBlob) for it in backup.lines(scratch / "quick.gz"))

    (scratch / "store").mkdir()
    site = new(storage_url=scratch / "store", checkpoints_storage="2MiB")
    with pytest.raises(SubletError, match="has room for 2 MiB; nothing was restored"):
        as_hub(site, backup.restore, scratch / "all.gz")
    (scratch / "store").rename(scratch / "unmounted")
    monkeypatch.setattr(backup_files, "_ANSWER_SECONDS", 0)
    with pytest.raises(SubletError, match=r"cannot use this cluster's store .* nothing was restored"):
        as_hub(site, backup.restore, scratch / "all.gz")
    assert (site.client().jobs(), list(scratch.glob("unmounted/*/*/*"))) == ([], [])

    as_hub(site, backup.restore, scratch / "quick.gz")
    assert until(lambda: site.client().job(old.finished.id)).snapshot is None
    for job_id in (old.finished.id, array):
        assert "its saved files are gone" in site.sublet("get", job_id, user="alice").stderr


def test_damage_is_reported_by_job_and_a_restore_that_failed_on_files_can_be_run_again(
    old, new, scratch, monkeypatch
):
    # Smaller files would share a blob.
    (changed, first), (missing, second) = (with_results(old, PIECE_BYTES) for _ in range(2))
    stored(old, first)[0].write_bytes(os.urandom(PIECE_BYTES))
    stored(old, second)[0].unlink()
    old.stop("s1")
    try:
        direct = as_hub(old, backup.save, scratch / "direct.gz")
    finally:
        old.start_scheduler(storage_url=old.folder / "store")
    done = until_serving(old).sublet("backup", scratch / "all.gz")
    for job in (changed, missing):
        old.client("alice").discard(job.id)
    assert (done.returncode, [it.job_id for it in direct.damaged]) == (3, [changed.id, missing.id])
    one, other = done.stderr.splitlines()
    assert all(it in one for it in (f"job {changed.id} are NOT whole", "damaged"))
    assert all(it in other for it in (f"job {missing.id} are NOT whole", "missing"))

    async def fail(self, user):
        raise SubletError("the disk failed")

    (scratch / "store").mkdir()
    site = new(storage_url=scratch / "store")
    monkeypatch.setattr(FolderStore, "flush", fail)
    with pytest.raises(SubletError, match=r"\(the disk failed\); no job was restored; try again"):
        as_hub(site, backup.restore, scratch / "direct.gz")
    restored = site.sublet("restore", scratch / "direct.gz")
    assert (restored.returncode, restored.stderr) == (3, done.stderr)
    assert fetched_model(until_serving(site), old.finished) == old.model
    with pytest.raises(SubletError, match="missing from the store"):
        fetched_model(site, missing)
    site.client("alice").get(missing.id, "out/notes", to=scratch / "got")
