"""Backups that carry jobs' files, between real clusters."""

import asyncio
import gzip
import json
import os
import tempfile
import time

import pytest

from sublet.contracts.backup import SavedBlob, SavedJob
from sublet.files import blobs
from sublet_admin import backup, backup_files
from sublet_admin.backup_archive import Writer
from sublet_storage.stores.folder import FolderStore
from tests.support.cluster import until

# It commits a step each time that the file `go` appears, and a resumed attempt prints what it found.
STEPS = """
cd "$SUBLET_CHECKPOINT_DIR"
test "$SUBLET_ATTEMPT" = 1 || { echo resumed from $(cat step); exit; }
for n in 1 2 3 4 5 6 7 8 9; do
    echo "step $n" > draft && mv draft step
    until rm "$0/go" 2>/dev/null; do sleep 0.02; done
done
"""


@pytest.fixture
def site(fleet, scratch):
    """Starts a fleet of one GPU. With `folder`, its store is in that folder."""

    def start(folder=None, **settings):
        made = fleet()
        made.env["SUBLET_PORTS_STORAGE"] = "0"
        if folder:
            settings["storage_url"] = scratch / folder
            settings["storage_url"].mkdir(exist_ok=True)
        return made.up(scheduler=settings, gpus=1)

    return start


def with_results(site, user="alice", size=9_000_000):
    """Run a job that keeps `out`. Returns it, and the name that its large file would have as a blob."""
    script = (
        f"mkdir -p out; head -c {size} /dev/urandom > out/model; echo fine > out/notes; sha256sum < out/model"
    )
    os.chmod(folder := tempfile.mkdtemp(dir=site.folder), 0o777)
    job, printed = site.run(user, script, keep=["out"], cwd=folder)
    assert job.state == "succeeded", job.reason
    return job, f"{printed.split()[0]}-{size}"


def fetched_model(site, job):
    site.client(job.user).get(job.id, to=site.folder / "got" / job.id)
    return blobs.name_of((site.folder / "got" / job.id / "out/model").read_bytes())


def stepping(site):
    """Start STEPS, and wait for its first snapshot."""
    (site.folder / "signals").mkdir()
    (site.folder / "signals").chmod(0o777)
    job_id = site.client("bob").submit(["sh", "-c", STEPS, str(site.folder / "signals")], cwd="/")
    until(lambda: site.client().job(job_id).snapshot, "a snapshot")
    return job_id


def one_more_step(site, job_id):
    before = site.client().job(job_id).snapshot.generation
    (site.folder / "signals/go").touch()
    until(lambda: site.client().job(job_id).snapshot.generation > before, "the next snapshot")


def run(site, *arguments):
    done = site.sublet(*arguments, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def stored(folder, blob):
    return list(folder.glob(f"sublet-*/*/{blob}"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"), [(None, "store"), ("store", None)], ids=["to a folder", "to the broker"]
)
def test_results_come_back_and_a_running_job_resumes(site, scratch, before, after):
    old = site(before)
    finished, model = with_results(old)
    running = stepping(old)
    saved = run(old, "backup", scratch / "all.gz")
    backed_up_at = time.time()
    assert (saved["jobs_with_files"], saved["damaged"], saved["file_bytes"] > 9_000_000) == (2, [], True)
    old.close()

    new = site(after)
    assert run(new, "restore", scratch / "all.gz") == saved
    job = new.client().wait(running, 40)
    assert (job.state, new.output(running)) == ("succeeded", "resumed from step 1\n")
    assert (job.attempts[0].status, job.attempts[0].ended_at < backed_up_at) == ("lost", True)
    assert fetched_model(new, finished) == model
    assert new.client().job(finished.id).snapshot.store_id != finished.snapshot.store_id
    assert bool(stored(scratch / "store", finished.snapshot.manifests[0]))
    lent = sum(it.ended_at - it.started_at for it in (*finished.attempts, *job.attempts))
    assert new.client().report().total.lent_gpu_hours * 3600 == pytest.approx(lent, abs=0.1)


@pytest.mark.slow
def test_a_restored_copy_in_the_same_folder_leaves_the_live_fleets_files_alone(site, scratch):
    live = site("store")
    job, model = with_results(live, size=1000)
    run(live, "backup", scratch / "all.gz")
    copy = site("store")
    run(copy, "restore", scratch / "all.gz")
    (manifest,) = job.snapshot.manifests
    assert len(stored(scratch / "store", manifest)) == 2
    until(lambda: copy.client("alice").discard(job.id))
    until(lambda: len(stored(scratch / "store", manifest)) == 1, "the copy's files to be collected")
    assert fetched_model(live, job) == model


@pytest.mark.slow
async def test_a_snapshot_that_is_collected_before_it_is_read_gives_way_to_a_newer_one(
    site, scratch, monkeypatch
):
    old = await asyncio.to_thread(site, "store")
    job_id = await asyncio.to_thread(stepping, old)
    copy = backup_files.FileCopier.copy

    def move_on(job):
        one_more_step(old, job_id)
        one_more_step(old, job_id)
        until(lambda: not stored(scratch / "store", job.snapshot.manifests[0]), "it to be collected")

    async def late_copy(self, job):
        await asyncio.to_thread(move_on, job)
        return await copy(self, job)

    monkeypatch.setattr(backup_files.FileCopier, "copy", late_copy)
    bus = await old.bus("scheduler")
    assert (await backup.save(bus, scratch / "all.gz")).damaged == ()
    await bus.close()

    def resumed():
        old.close()
        run(new := site(), "restore", scratch / "all.gz")
        new.client().wait(job_id, 40)
        return new.output(job_id)

    assert await asyncio.to_thread(resumed) == "resumed from step 3\n"


@pytest.mark.slow
async def test_a_snapshot_that_is_being_read_is_not_collected(site, scratch, monkeypatch):
    old = await asyncio.to_thread(site, "store")
    job_id = await asyncio.to_thread(stepping, old)
    add_blob = Writer.add_blob

    def add_late(self, line, data):
        if line.is_manifest:
            one_more_step(old, job_id)
            (second,) = old.client().job(job_id).snapshot.manifests
            one_more_step(old, job_id)
            one_more_step(old, job_id)
            until(lambda: not stored(scratch / "store", second), "a newer snapshot to be collected")
        add_blob(self, line, data)

    monkeypatch.setattr(Writer, "add_blob", add_late)
    bus = await old.bus("scheduler")
    assert (await backup.save(bus, scratch / "all.gz")).damaged == ()
    await bus.close()
    (job,) = [it.job for it in backup.lines(scratch / "all.gz") if isinstance(it, SavedJob)]
    assert (job.snapshot.generation, b"step 1\n" in gzip.decompress((scratch / "all.gz").read_bytes())) == (
        1,
        True,
    )


@pytest.mark.slow
async def test_a_slow_restore_is_not_collected_under_its_feet(site, scratch, monkeypatch):
    def prepare():
        old = site()
        made = with_results(old, size=1000)
        run(old, "backup", scratch / "all.gz")
        old.close()
        return *made, site("store")

    job, model, new = await asyncio.to_thread(prepare)
    bus, flush, beats = await new.bus("scheduler"), FolderStore.flush, []
    heartbeat = backup.Journal.write_heartbeat

    async def counted(self, *arguments):
        await heartbeat(self, *arguments)
        beats.append(time.monotonic())

    def outlast_a_term():
        # A scheduler that starts now would take over, and its storage service would list the store and sweep it.
        new.stop("s1")
        new.start_scheduler(storage_url=scratch / "store")
        began = time.monotonic()
        until(lambda: beats[-1] > began + 2 * backup.Journal.term_seconds, "two terms of heartbeats")

    async def slow_flush(self, user):
        await asyncio.to_thread(outlast_a_term)
        await flush(self, user)

    monkeypatch.setattr(backup.Journal, "write_heartbeat", counted)
    monkeypatch.setattr(FolderStore, "flush", slow_flush)
    await backup.restore(bus, scratch / "all.gz")
    await bus.close()
    assert await asyncio.to_thread(until, lambda: fetched_model(new, job)) == model


@pytest.mark.slow
def test_damage_is_reported_by_job_and_the_rest_is_saved_even_with_no_scheduler(site, scratch):
    old = site("store")
    (changed, first), (missing, second), (sound, model) = (
        with_results(old, size=5_000_000) for _ in range(3)
    )
    stored(scratch / "store", first)[0].write_bytes(os.urandom(5_000_000))
    stored(scratch / "store", second)[0].unlink()
    old.stop("s1")
    direct = old.sublet("backup", scratch / "direct.gz")
    old.start_scheduler(storage_url=scratch / "store")
    until(lambda: all(it.running for it in old.client().status().services))
    for done in (direct, old.sublet("backup", scratch / "all.gz")):
        one, other = done.stderr.splitlines()
        assert (done.returncode, "the files of 3 jobs" in done.stdout) == (0, True)
        assert all(it in one for it in (f"job {changed.id} are NOT whole", "damaged"))
        assert all(it in other for it in (f"job {missing.id} are NOT whole", "missing"))
    old.close()

    new = site()
    assert new.sublet("restore", scratch / "direct.gz").stderr == direct.stderr
    assert until(lambda: fetched_model(new, sound)) == model
    assert "missing from the store" in new.sublet("get", missing.id, user="alice").stderr
    assert new.sublet("get", missing.id, "out/notes", user="alice").returncode == 0


@pytest.mark.slow
def test_without_files_the_restored_jobs_say_that_theirs_are_gone(site, scratch):
    old = site()
    job, _ = with_results(old, size=1000)
    array = old.client("alice").submit(["sh", "-c", "echo > $SUBLET_CHECKPOINT_DIR/a"], cwd="/", array="1-2")
    assert old.client().wait(array, 40).state == "succeeded"
    assert run(old, "backup", scratch / "quick.gz", "--no-files")["jobs_with_files"] == 0
    assert not any(isinstance(it, SavedBlob) for it in backup.lines(scratch / "quick.gz"))
    old.close()

    run(new := site(), "restore", scratch / "quick.gz")
    assert until(lambda: new.client().job(job.id)).snapshot is None
    for job_id in (job.id, array):
        assert "its saved files are gone" in new.sublet("get", job_id, user="alice").stderr


@pytest.mark.slow
def test_a_restore_that_cannot_succeed_changes_nothing(site, scratch):
    old = site()
    job, _ = with_results(old, size=3_000_000)
    run(old, "backup", scratch / "all.gz")
    old.close()
    whole = (scratch / "all.gz").read_bytes()
    (scratch / "flipped.gz").write_bytes(
        whole[:1_500_000] + bytes([whole[1_500_000] ^ 1]) + whole[1_500_001:]
    )
    (scratch / "cut.gz").write_bytes(whole[:1_500_000])

    new = site("store", checkpoints_storage="2MiB")
    for name, cause in {
        "flipped": "is not a whole backup",
        "cut": "is not a whole backup",
        "all": "has room for 2",
    }.items():
        done = new.sublet("restore", scratch / f"{name}.gz")
        assert (cause in done.stderr, "nothing was restored" in done.stderr) == (True, True), done.stderr
    (scratch / "store").rename(scratch / "unmounted")
    assert "cannot use this cluster's store" in new.sublet("restore", scratch / "all.gz").stderr
    assert (new.client().jobs(), stored(scratch / "unmounted", "*")) == ([], [])
    run(new, "restore", scratch / "all.gz", "--no-files")
    assert "its saved files are gone" in until(lambda: new.client().job(job.id)).unsaved


def test_a_full_disk_leaves_no_part_of_a_backup(disk, site):
    old = site()
    with_results(old, size=70_000_000)
    done = old.sublet("backup", disk.path / "all.gz")
    assert (done.returncode != 0, [it.name for it in disk.path.iterdir()]) == (True, ["lost+found"])
    assert (
        "No space left on device; free some, name a file on another disk, or give --no-files" in done.stderr
    )
    assert run(old, "backup", disk.path / "all.gz", "--no-files")["jobs"] == 1


@pytest.mark.slow
def test_what_an_attempt_tore_in_the_users_own_folder_after_the_backup_is_moved_aside(up, tmp_path):
    script = """
    test "$SUBLET_ATTEMPT" = 1 || { ls out; exit; }
    mkdir -p out; echo whole > out/draft; mv out/draft out/saved; exec sleep 99
    """
    old = up(gpus=1, window="0", stop_grace=0, env={"SUBLET_PORTS_STORAGE": "0"})
    job_id = old.client.submit(["sh", "-c", script], cwd=str(tmp_path), keep=["out"])
    old.until_job(job_id, lambda job: job.snapshot)
    run(old, "backup", tmp_path / "all.gz")
    (tmp_path / "out/torn").write_text("half")
    old.stop()

    run(new := up(gpus=1, window="0", env={"SUBLET_PORTS_STORAGE": "0"}), "restore", tmp_path / "all.gz")
    assert new.client.wait(job_id, 40).state == "succeeded"
    listed = "".join(it.text for it in new.client.logs(job_id) if it.stream == "stdout").split()
    assert ("saved" in listed, "torn" in listed) == (True, False)
    assert [it.read_text() for it in tmp_path.glob("**/torn")] == ["half"]
