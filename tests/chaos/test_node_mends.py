"""A node deletes only what it made, loses no write, and gets over what is done to its files and its keepers."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from sublet.host import processes
from sublet_executor.guests import lease_cgroups
from sublet_executor.workspace import lease_folders
from tests.support.cluster import SUBLET, alive, guest, http, until
from tests.support.needs import need_program, need_root
from tests.support.silent_fuse import SilentFuse


def tree(folder):
    return sorted((str(path.relative_to(folder)), path.lstat().st_mode) for path in folder.rglob("*"))


@pytest.mark.parametrize("name", ["cgroup", "cgroup.json"])
def test_a_wrong_note_of_the_cgroup_removes_no_folder(up, name):
    need_program("git", "git")
    cluster = up(gpus=1)
    subprocess.run(["git", "init", "--quiet", project := cluster.folder / "project"], check=True)
    (project / lease_cgroups.name_for(str(cluster.state / "node")) / "empty").mkdir(parents=True)
    before = tree(project)
    for note in ("", str(project) if name == "cgroup" else json.dumps({"parent": str(project)})):
        cluster.stop()
        (cluster.state / "node" / name).write_text(note)
        assert cluster.start().client.run(["true"]).state == "succeeded"
        assert tree(project) == before


def test_a_scratch_folder_that_has_other_files_keeps_them_and_its_mode(tmp_path, up):
    (shared := tmp_path / "scratch").mkdir()
    shared.chmod(0o1777)
    for name in ("lease_agreements", "lease_12_1_1"):
        (shared / name).mkdir()
        (shared / name / "2024.pdf").touch()
    before = tree(shared)
    cluster = up(gpus=1, env={"SUBLET_CHECKPOINTS_SCRATCH": str(shared)})
    job = cluster.client.run(["sh", "-c", "echo $SUBLET_CHECKPOINT_DIR"])
    assert cluster.output(job.id).startswith(f"{shared}/")
    assert (set(before) <= set(tree(shared)), shared.stat().st_mode & 0o7777) == (True, 0o1777)


def test_other_files_in_the_nodes_folders_are_left_alone(tmp_path, up):
    theirs = [
        tmp_path / "state/node" / name for name in ("claims/notes", "simulated/runs/1", "work/lease_terms/a")
    ]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    cluster = up(gpus=1, state=tmp_path / "state")
    assert cluster.client.run(guest("brief", 0)).state == "succeeded"
    assert [path.read_text() for path in theirs] == ["mine"] * 3


def test_a_filesystem_mounted_in_a_leases_folder_is_not_emptied(tmp_path):
    need_root()
    (data := tmp_path / "data").mkdir()
    (data / "set").touch()
    (point := tmp_path / "lease one/data").mkdir(parents=True)
    subprocess.run(["mount", "--bind", data, point], check=True)
    try:
        lease_folders.remove(str(point.parent))
    finally:
        subprocess.run(["umount", point], check=True)
    assert (data / "set").exists()
    lease_folders.remove(str(point.parent))
    assert not point.parent.exists()


def test_in_the_sandbox_a_write_is_kept_or_fails(fleet, scratch):
    need_root()
    need_program("bwrap", "bubblewrap")
    (scratch / "work").mkdir()
    writable = f"{scratch}/work/{{user}}/out,{scratch}/unmounted/{{user}}"
    made = fleet().up(guests_sandbox=True, guests_writable=writable)
    refused, _ = made.run("alice", "true")
    assert (refused.state, f"cannot make {scratch}/unmounted/alice" in refused.reason) == ("failed", True)
    (scratch / "unmounted").mkdir()
    node = made.folder / "n1/node"
    kept = [
        f"{scratch}/work/alice/out",
        f"{scratch}/unmounted/alice",
        "/tmp",
        "/dev/shm",
        "$SUBLET_CHECKPOINT_DIR",
    ]
    others = [
        f"{scratch}/work",
        f"{scratch}/work/bob",
        f"{scratch}/work/alice",
        "/run",
        "/dev",
        node,
        "$SUBLET_CHECKPOINT_DIR/..",
    ]
    script = "".join(
        f"(mkdir -p {it} && echo weights > {it}/model) 2>/dev/null; echo $?;" for it in kept + others
    )
    _, output = made.run("alice", script)
    assert [code == "0" for code in output.split()] == [True] * len(kept) + [False] * len(others)
    assert (scratch / "work/alice/out/model").read_text() == "weights\n"


def test_a_newer_file_of_outcomes_stops_the_node_and_is_kept(up):
    cluster = up(gpus=1)
    cluster.stop()
    (file := cluster.state / "node/outcomes.json").write_text(newer := '[{"v": 2, "lease": {"id": 1}}]')
    done = subprocess.run(
        [SUBLET, "up", "--simulate=1"], env=cluster.env, capture_output=True, text=True, timeout=30
    )
    assert (done.returncode, f"{file} was written by a newer Sublet" in done.stderr) == (1, True)
    assert file.read_text() == newer


def test_a_failed_write_of_drains_is_reported_and_made_good(up):
    cluster = up()
    file = cluster.state / "node/drains.json"
    (draft := file.with_name(f"drains.json.{cluster.service('executor').pid}.tmp")).mkdir()
    cluster.client.drain(cluster.node, [0], reason="bad fan")
    until(lambda: f"cannot write {file}" in cluster.logs())
    draft.rmdir()
    until(lambda: file.exists() and "bad fan" in file.read_text())


@pytest.mark.http
def test_with_its_drains_damaged_a_node_lends_nothing_until_the_scheduler_answers(up):
    cluster = up()
    lease = f"{cluster.connect['node_url']}/v1/harvest/lease", {"command": ["true"]}, cluster.connect["token"]
    cluster.client.drain(cluster.node, reason="new fans")
    until(lambda: "new fans" in (cluster.state / "node/drains.json").read_text())
    scheduler = cluster.signal("scheduler", signal.SIGSTOP)
    cluster.keep_down("executor")
    (cluster.state / "node/drains.json").write_text('{"type": "set_dr')
    cluster.let_recover()
    until(lambda: "is drained" in str(http(*lease)))
    until(lambda: "drains.json is damaged" in cluster.logs())
    os.kill(scheduler, signal.SIGCONT)
    cluster.until_gpu(0, "busy", "new fans")


def test_lending_goes_on_after_the_work_folder_is_removed(shared):
    cluster = shared()
    shutil.rmtree(cluster.state / "node/work")
    assert cluster.client.wait(cluster.client.submit(["true"]), timeout=30).state == "succeeded"


def test_a_guest_that_stops_its_keeper_is_seen_to_exit(shared):
    cluster = shared()
    assert (
        cluster.client.wait(cluster.client.submit(guest("stops_its_keeper", "exit")), timeout=30).state
        == "succeeded"
    )
    job = cluster.client.wait(cluster.client.submit(guest("stops_its_keeper", "again")), timeout=30)
    assert (job.state, "kept stopping" in job.reason) == ("failed", True)


def test_a_guest_that_stopped_its_keeper_dies_with_the_executor(shared):
    cluster = shared()
    _, (pid,) = cluster.start_guest("plain")
    cluster.process.send_signal(signal.SIGSTOP)
    executor = cluster.signal("executor", signal.SIGSTOP)
    os.kill(keeper := processes.parent(pid), signal.SIGSTOP)
    until(lambda: b"(stopped)" in processes.read(f"/proc/{keeper}/status"))
    os.kill(executor, signal.SIGKILL)
    until(lambda: not alive(pid), "the guest to die")


@pytest.fixture
def hanging(scratch):
    fuse = SilentFuse(scratch / "hanging")
    yield fuse
    fuse.close()


@pytest.mark.parametrize("where", ["entering its folder", "in its command"])
def test_a_guest_that_hangs_on_a_filesystem_holds_up_no_claim_and_no_gpu(up, hanging, where):
    cluster = up(gpus=1, stuck_after=5)
    command, cwd = (
        (["true"], hanging.path) if where == "entering its folder" else (["ls", str(hanging.path)], "/")
    )
    job_id = cluster.client.submit(command, cwd=cwd, requeue=False)
    until(lambda: hanging.requests)
    with cluster.claim(timeout=20) as held:
        assert (held.confirmed, held.evicted) == (True, 1)
    assert cluster.until_ended(job_id).reason == "owner_resumed"
    assert cluster.client.run(["true"]).state == "succeeded"
    cluster.keep_down("executor")
    cluster.claim(timeout=20).acquire().release()
    cluster.let_recover()
    # The old keeper still kills its guest's cgroup once a second.
    assert cluster.client.run(["sleep", "1.2"]).state == "succeeded"


def test_a_job_whose_folder_hangs_fails_and_names_it(up, hanging):
    cluster = up(gpus=1, start_timeout=1)
    job = cluster.client.wait(cluster.client.submit(["true"], cwd=hanging.path), timeout=30)
    assert (job.state, f"its working folder ({hanging.path})" in job.reason) == ("failed", True)
    cluster.until_all_harvestable()


def test_a_guest_that_hangs_while_it_has_gpu_memory_is_still_waited_for(up, hanging):
    cluster = up(gpus=1)
    cluster.client.submit([SUBLET, "occupy", "--", "ls", str(hanging.path)], cwd="/", requeue=False)
    until(lambda: hanging.requests)
    done = cluster.sublet("claim", "--strict", "--timeout=2", "--", "true")
    assert (done.returncode, "still has processes" in done.stderr) == (125, True)
    hanging.close()
    cluster.until_all_harvestable()
