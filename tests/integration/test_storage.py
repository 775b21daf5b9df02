"""The store: who can read it, how its room is shared, what is removed from it, and what happens when it fails."""

import asyncio
import os
import random
import re
import shutil
import signal

import pytest

import sublet
from sublet.auth.credentials import from_url
from sublet.bus.blob_stream import BlobStream
from sublet.bus.connection import Bus
from sublet.contracts import storage
from sublet.errors import SubletError
from sublet.files import blobs
from sublet.files.transfer import Transfer
from tests.support.cluster import until

MIB = 2**20
INSIDE = "cd $SUBLET_CHECKPOINT_DIR"


def writes(mib, name="result"):
    return f"head -c {mib}M /dev/urandom > {name}.tmp; mv {name}.tmp {name}"


def waits_for(path):
    return f"echo ready; until test -e {path}; do sleep 0.1; done"


def blobs_in(folder):
    return sorted(folder.glob("sublet-*/*/*-*"), key=lambda it: it.stat().st_mtime_ns)


@pytest.fixture
def in_a_folder(up, tmp_path):
    """A cluster whose store is the folder `cluster.store`."""
    (store := tmp_path / "store").mkdir()
    (store / "admins-file").touch()
    cluster = up(gpus=1, env={"SUBLET_STORAGE_URL": str(store), "SUBLET_CHECKPOINTS_WAIT_FOR_ROOM": "0"})
    cluster.store = store
    return cluster


def test_get_overwrites_nothing_unasked_and_writes_nothing_outside_its_folder(lending, tmp_path):
    script = f"{INSIDE}; mkdir a; echo 1 > a/one; echo 2 > two; ln -s {tmp_path}/outside link"
    job_id, got = lending.client.run(["sh", "-c", script]).id, tmp_path / "got"

    def get(*more):
        done = lending.sublet("get", job_id, *more, "--to", got)
        return done.returncode, (done.stdout + done.stderr).replace(str(got), "DIR")

    assert get("a/one") == (0, "wrote 1 file (2 B) to DIR\n")
    (got / "two").write_text("mine")
    assert re.search(
        r"1 local file would be replaced .*\(DIR/two\), so nothing was written; add --overwrite", get()[1]
    )
    assert (sorted(os.listdir(got)), (got / "two").read_text()) == (["a", "two"], "mine")
    assert get("--overwrite") == (0, "wrote 2 files (2 B) to DIR; it had 1 other already\n")
    assert get("three") == (
        1,
        f"sublet: job {job_id} has no file 'three'; leave that out to get all of its files\n",
    )

    (tmp_path / "outside").mkdir()
    job_id = lending.client.run(["sh", "-c", f"{INSIDE}; mkdir link; echo 3 > link/three"]).id
    assert get("--overwrite") == (
        1,
        "sublet: DIR/link is not a folder, as the job's is; move it, or give another folder with --to\n",
    )
    assert os.listdir(tmp_path / "outside") == []
    job_id = lending.client.run(["true"]).id
    assert "kept no files; name the folder that it writes to" in get()[1]


def test_get_on_a_full_disk_says_so_and_leaves_nothing(disk, lending):
    job_id = lending.client.run(["sh", "-c", f"{INSIDE}; {writes(3)}"]).id
    disk.fill()
    with pytest.raises(SubletError, match="No space left on device; give another folder"):
        lending.client.get(job_id, to=disk.path)
    assert [it for it in os.listdir(disk.path) if "sublet" in it or it == "result"] == []


def test_only_changed_files_are_sent_and_what_no_job_names_is_removed(in_a_folder):
    cluster, go = in_a_folder, in_a_folder.folder / "go"
    saves = "; ".join(f"{writes(2)}; {waits_for(f'{go}{number}')}" for number in range(4))
    job_id = cluster.client.submit(["sh", "-c", f"{INSIDE}; {writes(9, 'data')}; {saves}"])
    first, seen = {}, [None]
    for number in range(4):
        job = cluster.until_job(
            job_id, lambda job: (it := job.snapshot) and it.file_count == 2 and it.manifests not in seen
        )
        first = first or {it: it.stat().st_ino for it in blobs_in(cluster.store)}
        seen.append(job.snapshot.manifests)
        if number == 3:  # the two blobs of the data, and a file and a manifest for each of two generations
            until(lambda: len(os.listdir(next(cluster.store.glob("sublet-*/*")))) == 6)
        go.with_name(f"go{number}").touch()
    assert cluster.client.wait(job_id).state == "succeeded"
    until(lambda: len(os.listdir(next(cluster.store.glob("sublet-*/*")))) == 4)
    assert sum(first.get(it) == it.stat().st_ino for it in blobs_in(cluster.store)) == 2
    assert cluster.sublet("discard", "all").stdout == "discarded the files of 1 job (11 MiB)\n"
    until(lambda: not os.listdir(next(cluster.store.glob("sublet-*/*"))))
    assert (cluster.store / "admins-file").exists()
    assert "were discarded" in cluster.sublet("get", job_id).stderr


async def test_files_expire_from_the_broker(up):
    cluster = up(gpus=1, env={"SUBLET_STORAGE_KEEP": "2s"})
    hub = await Bus.connect(from_url(cluster.url_of("hub")), "test", seconds=10)
    job = cluster.client.run(["sh", "-c", f"{INSIDE}; {writes(9)}"])
    assert (job.files.kept_until - job.ended_at, job.snapshot.size_bytes) == (pytest.approx(2), 9 * MIB)
    cluster.until_job(job.id, lambda job: not job.snapshot)
    while await BlobStream(hub).listing():
        await asyncio.sleep(0.1)
    await hub.close()


@pytest.mark.parametrize("harm", ["changed", "deleted"])
def test_a_damaged_blob_is_named_and_the_older_snapshot_serves(in_a_folder, tmp_path, harm):
    cluster, go = in_a_folder, in_a_folder.folder / "go"
    script = f"{INSIDE}; test -e result && exec wc -c result; {writes(2)}; {waits_for(go)}; {writes(3)}; exec sleep 100"
    job_id = cluster.client.submit(["sh", "-c", script])
    cluster.until_job(job_id, lambda job: job.snapshot)
    go.touch()
    cluster.until_job(job_id, lambda job: len(job.files.snapshots) == 2)
    (blob,) = cluster.store.glob(f"sublet-*/*/*-{3 * MIB}")
    blob.write_bytes(random.Random(0).randbytes(3 * MIB)) if harm == "changed" else blob.unlink()
    with pytest.raises(
        SubletError, match=f"{'damaged in' if harm == 'changed' else 'missing from'} the store.*--older"
    ):
        cluster.client.get(job_id, to=tmp_path / "got")
    assert cluster.client.get(job_id, to=tmp_path / "got", older=True).size_bytes == 2 * MIB
    with cluster.claim():
        pass
    assert cluster.client.wait(job_id).state == "succeeded"
    assert re.search(
        rf"(?s)snapshot 2 cannot be restored.*resumes from snapshot 1.*{2 * MIB} result",
        cluster.output(job_id),
    )


def test_results_that_the_store_has_lost_meanwhile_are_sent_again(in_a_folder, tmp_path):
    cluster, go = in_a_folder, in_a_folder.folder / "go"
    job_id = cluster.client.submit(["sh", "-c", f"{INSIDE}; {writes(2)}; {waits_for(go)}"])
    cluster.until_job(job_id, lambda job: job.snapshot)
    for blob in blobs_in(cluster.store):
        blob.unlink()
    cluster.signal("storage", signal.SIGKILL)
    go.touch()
    assert cluster.client.wait(job_id).state == "succeeded"
    assert cluster.client.get(job_id, to=tmp_path).size_bytes == 2 * MIB


def test_a_full_store_loses_no_snapshot_and_makes_no_success(disk, up, tmp_path):
    cluster = up(gpus=1, env={"SUBLET_STORAGE_URL": str(disk.path), "SUBLET_CHECKPOINTS_WAIT_FOR_ROOM": "0"})
    go = cluster.folder / "go"
    run = cluster.spawn(
        cluster.program, "run", "--", "sh", "-c", f"{INSIDE}; {writes(1)}; {waits_for(go)}; {writes(2)}"
    )
    until(lambda: cluster.client.jobs() and cluster.client.job(1).snapshot)
    disk.fill()
    go.touch()
    said = run.communicate()[1]
    assert (run.returncode, "exited with code 0, but its results were not saved" in said) == (125, True)
    assert (cluster.client.job(1).state, cluster.client.get(1, to=tmp_path).size_bytes) == ("failed", MIB)


def test_restores_at_one_time_leave_the_disk_its_floor_and_wait_for_room(disk, up):
    env = {"SUBLET_CHECKPOINTS_SCRATCH": str(disk.path / "work"), "SUBLET_GUESTS_MIN_FREE_DISK": "24MiB"}
    cluster = up(gpus=3, env=env | {"SUBLET_GUESTS_DISK_PER_GPU": "30MiB"})
    script = f"{INSIDE}; test -e result && exec sleep 170; {writes(20)}"
    first = cluster.client.run(["sh", "-c", script])
    until(lambda: not [*disk.path.glob("work/*/*")], "its folder to be removed")
    with cluster.claim():
        retries = [cluster.client.retry(first.id) for _ in range(3)]

    until(lambda: cluster.logs().count("no room to restore 20 MiB") >= 2)
    (running,) = until(lambda: [it for it in retries if cluster.client.job(it).state == "running"])
    assert (shutil.disk_usage(disk.path).free > 24 * MIB, cluster.client.jobs(states=["failed"])) == (
        True,
        [],
    )
    cluster.client.cancel(running)
    until(lambda: [it for it in retries if it != running and cluster.client.job(it).state == "running"])


def test_one_users_files_block_nobody_else_and_a_full_share_is_shown_in_time_to_free_it(fleet, scratch):
    site = fleet().up(scheduler={"checkpoints_storage": "24MiB"})
    first, _ = site.run("alice", f"{INSIDE}; {writes(15)}")
    job_id = site.client("alice").submit(
        ["sh", "-c", f"{INSIDE}; {writes(3)}; {waits_for(scratch / 'go')}"], cwd="/"
    )
    until(lambda: site.client().job(job_id).unsaved)
    full = r"your share of the store is full: this save needs 3 MiB, and you use 15 MiB of 16 MiB; .*sublet discard"
    for command in (["jobs"], ["job", job_id], ["wait", job_id, "--timeout", "3s"], ["logs", job_id]):
        done = site.sublet(*command, user="alice")
        assert re.search(full, " ".join((done.stdout + done.stderr).split())), command
    assert site.run("bob", f"{INSIDE}; {writes(3)}")[0].state == "succeeded"
    (scratch / "go").touch()
    site.until_harvestable(2)
    assert site.client().job(job_id).reason == "saving its files on n1", (
        "it waits for room, but not on its GPU"
    )
    site.client("alice").discard(first.id)
    job = site.client().wait(job_id, 60)
    assert (job.state, job.unsaved, job.snapshot.size_bytes) == ("succeeded", None, 3 * MIB)


async def test_nobody_reads_or_probes_another_users_files(fleet, tmp_path):
    site = fleet(nodes=("n1", "n2")).up()
    job, _ = site.run("alice", f"{INSIDE}; echo secret > a")
    blob, running = blobs.name_of(b"secret\n"), site.client("bob").submit(["sleep", "100"], cwd="/")
    lease_id = until(lambda: site.client().job(running).open_attempt).lease_id
    with pytest.raises(sublet.JobNotFound):
        site.client("bob").get(job.id, to=tmp_path)

    async def answer(who, request):
        bus = await site.bus(who)

        async def connect():
            return bus

        try:
            return await Transfer(connect, print).ask(request)
        except SubletError as error:
            return re.sub(r" \(blob .*", "", str(error))
        finally:
            await bus.close()

    def read(name, **whose):
        return storage.ReadPiece(blob=name, index=0, user="alice", **whose)

    absent, offer = (
        "a part of it is missing from the store",
        {"save": 1, "remaining_bytes": 7, "direct": False},
    )
    assert [await answer(it, read(blob)) for it in ("alice", "admin")] == [storage.Done()] * 2
    assert [await answer("bob", read(it)) for it in (blob, blobs.name_of(b"other"))] == [absent] * 2
    assert await answer("n1", read(blob, lease_id=lease_id)) == absent
    assert not (await answer("n1", storage.OfferBlob(lease_id=lease_id, blob=blob, **offer))).stored
    assert await answer("n2", read(blob, lease_id=lease_id)) == "its attempt is over"
    while await answer("n1", read(blob, lease_id=job.attempts[0].lease_id)) != "its attempt is over":
        await asyncio.sleep(0.1)
    assert (
        await answer("bob", storage.OfferBlob(lease_id=lease_id, blob=blob, **offer)) == storage.BlobPlace()
    )
    assert await answer("bob", storage.HoldManifest(blob)) == storage.Saved(missing=(blob,))
    assert "does not know this" in await answer("bob", storage.LocateBlob(lease_id, blob))
    site.end_jobs()


def test_a_node_that_stops_finishes_its_upload_first(up):
    cluster = up(gpus=1)
    job_id = cluster.client.submit(
        [
            "sh",
            "-c",
            f"{INSIDE}; test -e result && exec wc -c result; {writes(40)}; echo ready; exec sleep 100",
        ]
    )
    store = cluster.signal("storage", signal.SIGSTOP)
    until(lambda: "ready" in cluster.output(job_id))
    cluster.process.terminate()
    until(lambda: "finishing the upload of jobs' files" in cluster.log.read_text())
    os.kill(store, signal.SIGCONT)
    assert cluster.process.wait(60) == 0
    cluster.start()
    assert cluster.client.wait(job_id, 60).state == "succeeded"
    assert f"{40 * MIB} result" in cluster.output(job_id)


def test_a_node_that_dies_before_the_results_are_sent_reports_no_success(up, tmp_path):
    cluster = up(gpus=1)
    store = cluster.signal("storage", signal.SIGSTOP)
    job_id = cluster.client.submit(["sh", "-c", f"{INSIDE}; echo $SUBLET_ATTEMPT > result"])
    until(lambda: (it := cluster.state / "node/outcomes.json").exists() and "lease_" in it.read_text())
    cluster.signal("executor", signal.SIGKILL)
    os.kill(store, signal.SIGCONT)
    job = cluster.client.wait(job_id, 60)
    assert "its results were not saved: the node stopped before they were sent" in job.attempts[0].detail
    cluster.client.get(job_id, to=tmp_path)
    assert (job.state, (tmp_path / "result").read_text()) == ("succeeded", "2\n")


def test_uploads_and_downloads_outlast_the_death_of_every_service_on_their_way(up, tmp_path):
    cluster = up(gpus=1)
    job_id = cluster.client.submit(["sh", "-c", f"{INSIDE}; {writes(120)}; cksum result"])
    for mib, service in ((10, "storage"), (40, "scheduler"), (70, "nats")):
        until(
            lambda size=mib * MIB: (
                sum(it.stat().st_size for it in cluster.state.glob("broker/**/FILES/msgs/*.blk")) > size
            )
        )
        cluster.signal(service, signal.SIGKILL)
    job = until(lambda: (it := cluster.client.job(job_id)).finished and it, seconds=100)
    killed = []

    def kill_once(*_):
        killed or killed.append(os.kill(store, signal.SIGKILL))

    store = until(lambda: (it := cluster.service("storage")).running and it.pid)
    cluster.client.get(job_id, to=cluster.folder, on_progress=kill_once)
    assert (job.state, len(job.attempts), len(killed)) == ("succeeded", 1, 1)
    assert cluster.spawn("cksum", "result").stdout.read() in cluster.output(job_id)


def test_a_store_that_is_not_there_is_named_and_files_saved_before_it_was_set_still_come(up, tmp_path):
    cluster = up(gpus=1)
    before = cluster.client.run(["sh", "-c", f"{INSIDE}; {writes(1)}"]).id
    cluster.stop()
    cluster.env["SUBLET_STORAGE_URL"] = str(store := tmp_path / "unmounted")
    job_id = cluster.start().client.retry(before)
    problem = cluster.until_job(job_id, lambda job: job.unsaved).unsaved
    assert f"cannot use {store} (storage.url): No such file or directory" in problem
    store.mkdir()
    assert cluster.client.wait(job_id, 60).state == "succeeded"
    assert [cluster.client.get(it, to=tmp_path / it).size_bytes for it in (before, job_id)] == [MIB] * 2
