"""What a job finds in SUBLET_CHECKPOINT_DIR and in its kept folders, from attempt to attempt."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import sublet
from sublet.host import processes
from sublet_scheduler.jobs.snapshots import key_of
from tests.support import writers
from tests.support.cluster import AS_NOBODY, until
from tests.support.fleet import AS_THIS_USER, module_fleet
from tests.support.needs import need_program, need_root, torch_variables

TRAIN = Path(__file__).parents[2] / "examples/train.py"
# Each attempt says what it found, commits, and is then caught in the middle of the next checkpoint.
COUNTER = """
cd "$1"
echo "found in $PWD $(ls | xargs): $(cat state shards/1 2>/dev/null | xargs)"
test "$SUBLET_ATTEMPT" = 3 && echo model > final && exit
mkdir new && echo "shard$SUBLET_ATTEMPT" > new/1 && ln -s /etc/shadow new/link && rm -rf shards && mv new shards
echo "whole$SUBLET_ATTEMPT" > draft && mv draft state
exec 3> draft; echo half >&3
echo "ready $SUBLET_ATTEMPT"; sleep 100
"""
on_one_fleet = pytest.mark.xdist_group("checkpoints")


@pytest.fixture(scope="module")
def _site(nats_server):
    """The manual's fleet, of two nodes with a GPU each. They can read `project`, and write `writable`."""
    need_root()
    need_program("bwrap", "bubblewrap")
    with module_fleet(nats_server, guest_user="nobody", nodes=("n1", "n2")) as made:
        made.project, made.writable = made.folder.parent / "project", made.folder.parent / "writable"
        (made.project / "old").mkdir(parents=True)
        (made.project / "old/mine").write_text("mine\n")
        (made.project / "link").symlink_to("old/mine")
        shutil.copy(writers.__file__, made.project)
        made.writable.mkdir()
        made.writable.chmod(0o777)
        yield made.up_with_nodes(
            "n1", "n2", gpus=1, guests_readable=made.project, guests_writable=made.writable
        )


@pytest.fixture
def site(_site):
    yield _site
    _site.end_jobs()


def evict(site, job_id, attempt, said):
    """Evict an attempt once it has said something, and have the next one go to the other node."""
    until(lambda: len(site.client().job(job_id).attempts) == attempt)
    until(lambda: said in "".join(it.text for it in site.client().logs(job_id, attempt=attempt)))
    with site.claim(site.client().job(job_id).attempts[-1].node):
        until(lambda: len(site.client().job(job_id).attempts) > attempt)


def files_in(folder):
    found = (it for it in folder.rglob("*") if it.is_symlink() or it.is_file())
    return {
        str(it.relative_to(folder)): os.readlink(it) if it.is_symlink() else it.read_text() for it in found
    }


@on_one_fleet
@pytest.mark.parametrize("folder", ["$SUBLET_CHECKPOINT_DIR", "runs/out", "old", "own"])
def test_each_attempt_starts_at_one_path_from_what_was_committed_and_the_results_come_back(
    site, tmp_path, folder
):
    cwd, keep = site.writable if folder == "own" else site.project, [] if "$" in folder else [folder]
    before = files_in(site.project)
    job_id = site.client("alice").submit(["sh", "-c", f"set -- {folder}; {COUNTER}"], cwd=cwd, keep=keep)
    for attempt in (1, 2):
        evict(site, job_id, attempt, "ready")
    job = site.client().wait(job_id)
    path = cwd / folder if keep else "/run/checkpoint"
    found = [line for line in site.output(job_id).splitlines() if line.startswith("found")]
    assert found == [
        f"found in {path} {it}" for it in (": ", *(f"shards state: whole{n} shard{n}" for n in "12"))
    ]
    assert (job.state, [it.node == job.attempts[0].node for it in job.attempts]) == (
        "succeeded",
        [True, False, True],
    )
    assert site.sublet("get", job_id, "--to", tmp_path / "got", user="alice").returncode == 0
    results = {"final": "model\n", "state": "whole2\n", "shards/1": "shard2\n", "shards/link": "/etc/shadow"}
    assert files_in(tmp_path / "got" / "".join(keep)) == results
    assert (files_in(site.project), (site.project / "runs").exists()) == (before, False)
    assert ("does NOT see" in "".join(it.text for it in site.client().logs(job_id))) == (folder == "old")
    if folder == "own":
        assert files_in(cwd / "own") == results
        assert list(files_in(cwd / "own.set-aside").values()) == ["half\n"] * 2
    until(lambda: not [*site.folder.glob("n?/node/work/*/*")], "the lease's folders to be removed")


@on_one_fleet
def test_a_read_only_working_folder_stays_readable_and_read_only(site):
    job, said = site.run(
        "alice", "cat link; touch new old/new; echo a > out/a; ls out", cwd=site.project, keep="out"
    )
    assert (said.count("Read-only file system"), job.snapshot.file_count) == (2, 1)
    assert {"mine", "a"} <= set(said.splitlines())
    assert site.run("alice", "echo a > out/a", keep="out")[0].snapshot.file_count == 1, (
        "with / as its working folder"
    )


@on_one_fleet
def test_nothing_is_saved_or_restored_that_the_guest_could_not_reach(site, tmp_path):
    (hidden := site.folder.parent / "hidden").mkdir()
    hidden.chmod(0o777)
    (hidden / "secret").write_text("secret")
    (site.writable / "leads-out").symlink_to(hidden)
    job, said = site.run("alice", "ls leads-out/; echo a > leads-out/a", cwd=site.writable, keep="leads-out")
    assert (said, job.snapshot.file_count, os.listdir(hidden)) == ("", 1, ["secret"])

    job, _ = site.run("alice", f"rmdir swapped; ln -s {hidden} swapped", cwd=site.writable, keep="swapped")
    assert (job.snapshot, job.reason.rpartition(": ")[2]) == (None, "swapped is no longer a folder")

    (site.writable / "mixed").mkdir(0o777)
    (site.writable / "mixed").chmod(0o777)
    (site.writable / "mixed/roots").write_text("secret")
    (site.writable / "mixed/roots").chmod(0o640)
    job, _ = site.run("alice", "echo a > mixed/a", cwd=site.writable, keep="mixed")
    site.client("alice").get(job.id, to=tmp_path / "got")
    assert files_in(tmp_path / "got") == {"mixed/a": "a\n"}
    assert "cannot read 'roots'" in "".join(it.text for it in site.client().logs(job.id))


@on_one_fleet
def test_tasks_may_keep_one_name_unless_it_is_one_folder(site, tmp_path):
    client, script = (
        site.client("alice"),
        "echo $SUBLET_TASK_ID > both/id; until test -e $0/go; do sleep 0.1; done",
    )
    array = client.submit(["sh", "-c", script, site.writable], cwd=site.writable, keep="both", array="1-2")
    (refused,) = until(lambda: client.jobs(array=array, states=["failed"]))
    assert re.fullmatch(
        r"job \d+_. keeps .*/both until it ends; give each task .* --keep out/{}", refused.reason
    )
    (site.writable / "go").touch()
    assert client.wait(array).array.succeeded == 1

    array = client.run(["sh", "-c", script, site.writable], cwd=site.project, keep="both", array="1-2").id
    client.get(array, to=tmp_path / "got")
    assert files_in(tmp_path / "got") == {f"{array}_1/both/id": "1\n", f"{array}_2/both/id": "2\n"}


@on_one_fleet
@pytest.mark.parametrize("style", ["trainer", "two_files"])
def test_what_is_written_in_place_is_saved_once_whole_and_resumed_on_another_node(site, tmp_path, style):
    client = site.client("alice")
    job_id = client.submit(
        ["python3", "writers.py", style, "out", "1"], cwd=site.project, keep="out", env={"PATH": "/usr/bin"}
    )
    until(lambda: client.job(job_id).attempts and client.job(job_id).attempts[0].saved_at)
    with site.claim("n1"), site.claim("n2"):
        until(lambda: client.job(job_id).attempts[0].ended_at)
        client.get(job_id, to=tmp_path)
    step = writers.newest_step(style, tmp_path / "out")
    assert (step > 0, "saving 1\n" in (tmp_path / "out/train.log").read_text()) == (True, True)
    until(lambda: site.output(job_id) == f"resumed from 0\nresumed from {step}\n")


@pytest.mark.parametrize("where", ["on each node", "in checkpoints.shared", "in one folder"])
def test_ranks_on_several_nodes_each_write_their_shard(fleet, scratch, tmp_path, where):
    need_root()
    need_program("bwrap", "bubblewrap")
    (shared := scratch / "shared").mkdir()
    shared.chmod(0o1777)
    settings = {
        "in checkpoints.shared": {"checkpoints_shared": shared},
        "in one folder": {"guests_writable": shared},
    }
    site = fleet(guest_user="nobody", nodes=("n1", "n2"))
    site.up_with_nodes("n1", "n2", gpus=1, guests_network=True, node_cores=1, **settings.get(where, {}))
    script = """cd ${OUT:-$SUBLET_CHECKPOINT_DIR}; echo "rank $RANK has $(cat shard-* 2>/dev/null | xargs)"
    test $SUBLET_ATTEMPT = 2 && echo $RANK > done-$RANK &&
        until test $RANK$WAIT != 0yes -o -e done-1; do sleep 0.1; done && exit
    echo "s$RANK" > $RANK.tmp; mv $RANK.tmp shard-$RANK; exec sleep 100"""
    options = (
        {"cwd": shared, "keep": "out", "env": {"OUT": "out"}} if where == "in one folder" else {"cwd": "/"}
    )
    options["env"] = options.get("env", {}) | {"WAIT": "yes" * (where == "in checkpoints.shared")}
    client = site.client("alice")
    job_id = client.submit(["sh", "-c", script], layout={"ranks": 2, "gpus_per_rank": 1}, **options)
    until(lambda: (it := client.job(job_id).snapshot) and it.file_count >= 2)
    with site.claim("n2"):
        pass
    assert client.wait(job_id, 60).state == "succeeded"
    assert sorted(site.output(job_id).splitlines()[-2:]) == ["rank 0 has s0 s1", "rank 1 has s0 s1"]
    client.get(job_id, to=tmp_path / "got")
    got = {name.removeprefix("out/"): text for name, text in files_in(tmp_path / "got").items()}
    assert got == {"shard-0": "s0\n", "shard-1": "s1\n", "done-0": "0\n", "done-1": "1\n"}
    until(lambda: [it.name for it in shared.iterdir()] == ["out"] * (where == "in one folder"))


def test_without_a_sandbox_the_path_is_the_same_and_a_read_only_working_folder_works(scratch, up):
    need_root()
    (scratch / "input").write_text("input\n")
    (scratch / "open").mkdir()
    (scratch / "open").chmod(0o777)
    cluster = up(gpus=1, prefix=AS_NOBODY, state=scratch / "open/state")
    script = """echo $SUBLET_CHECKPOINT_DIR $(ls out); test -e out/a && exit
    cp input out/b; mv out/b out/a; echo ready; exec sleep 100"""
    job_id = cluster.client.submit(["sh", "-c", script], cwd=scratch, keep="out")
    until(lambda: "ready" in cluster.output(job_id))
    cluster.client.cancel(job_id)
    cluster.client.wait(job_id)
    again = cluster.client.wait(cluster.client.retry(job_id))
    path = cluster.output(job_id).splitlines()[0]
    assert (again.state, f"{path} a\n" in cluster.output(again.id), (scratch / "out").exists()) == (
        "succeeded",
        True,
        False,
    )


def test_under_sublet_up_an_array_that_would_share_a_kept_folder_is_refused_at_once(lending):
    with pytest.raises(sublet.JobRejected, match=r"like --keep out/\{\}"):
        lending.client.submit(["true"], cwd=lending.folder, keep="out", array="1-2")
    job = lending.client.run(
        ["sh", "-c", "echo $0 > out/$0/a", "{}"], cwd=lending.folder, keep="out/{}", each_line=["x", "../y"]
    )
    assert (files_in(lending.folder / "out"), job.array.failed) == ({"x/a": "x\n"}, 1)


def test_a_crash_on_the_newest_snapshot_gets_the_older_and_a_retry_resumes_unless_it_is_fresh(lending):
    script = """cd out; echo "found $(cat state 2>/dev/null)."; save() { echo $1 > new; mv new state; }
    case $(cat state 2>/dev/null) in bad) exit 3;; good) exec sleep 100;; esac
    save good; until test -e ../go; do sleep 0.1; done; save bad; echo ready; exec sleep 100"""
    client = lending.client
    job_id = client.submit(["sh", "-c", script], cwd=lending.folder, keep="out")
    lending.until_job(job_id, lambda job: job.snapshot)
    (lending.folder / "go").touch()
    until(lambda: "ready" in lending.output(job_id))
    with lending.claim():
        pass
    until(lambda: "found good" in lending.output(job_id))
    assert re.findall(r"found (\w*)", lending.output(job_id)) == ["", "bad", "good"]
    assert "since an attempt failed at once on a newer one" in lending.output(job_id)
    assert re.search(r"snapshot +1 file, 4 B, saved .* ago", lending.sublet("job", job_id).stdout)
    client.cancel(job_id)
    client.wait(job_id)

    again = lending.sublet("retry", job_id, "--time", "2s", "--mem", "1GiB").stdout.strip()
    job = client.wait(again)
    assert (job.state, job.memory_bytes, re.findall(r"found (\w*)", lending.output(again))[-1]) == (
        "expired",
        2**30,
        "good",
    )
    fresh = client.retry(again, fresh=True, time=0)
    until(lambda: "found ." in lending.output(fresh))


def test_what_the_folder_held_before_the_job_outlasts_an_early_eviction(lending):
    (out := lending.folder / "earlier").mkdir()
    (out / "results.csv").write_text("old\n")
    script = (
        "echo $SUBLET_ATTEMPT >> earlier/results.csv; echo ready; test $SUBLET_ATTEMPT = 2 || exec sleep 100"
    )
    job_id = lending.client.submit(["sh", "-c", script], cwd=lending.folder, keep=["earlier", "typo"])
    until(lambda: "ready" in lending.output(job_id))
    with lending.claim():
        pass
    assert lending.client.wait(job_id).state == "succeeded"
    # On a slow machine, the first attempt's row may have come to rest.
    assert (out / "results.csv").read_text() in ("old\n2\n", "old\n1\n2\n")
    assert re.findall(r"it left nothing in (\w+)", lending.output(job_id)) == ["typo"]


def test_a_running_arrays_results_are_not_discarded_with_all_and_get_says_what_is_missing(lending, tmp_path):
    script = "test $SUBLET_TASK_ID = 2 && exec sleep 100; echo a > $SUBLET_CHECKPOINT_DIR/a"
    array = lending.client.submit(["sh", "-c", script], array="1-2")
    lending.until_job(array, lambda job: job.array.succeeded)
    assert lending.sublet("discard", "all").returncode == 0
    done = lending.sublet("get", array, "--to", tmp_path / "got")
    assert (files_in(tmp_path / "got"), "no files for 1 task" in done.stderr) == (
        {f"{array}_1/a": "a\n"},
        True,
    )
    lending.client.discard(array)
    assert "were discarded" in lending.sublet("get", array).stderr


def test_a_script_may_remove_its_kept_folder_and_make_it_again(lending):
    job = lending.client.run(
        ["sh", "-c", "rm -r out; mkdir out; echo a > out/a"], cwd=lending.folder, keep="out"
    )
    assert (job.state, job.snapshot.file_count) == ("succeeded", 1)


def test_what_a_trainer_writes_in_place_on_sigterm_is_kept_if_it_exits_with_0(up):
    cluster = up(gpus=2, evict_grace="30s")
    script = """cd $SUBLET_CHECKPOINT_DIR; trap 'echo saved > state.pt; exit $0' TERM
    sh -c 'echo ready; exec sleep 100' & wait"""
    jobs = [cluster.client.submit(["sh", "-c", script, code], requeue=False) for code in ("0", "143")]
    until(lambda: all("ready" in cluster.output(it) for it in jobs))
    with cluster.claim():
        assert [bool(cluster.client.wait(it).snapshot) for it in jobs] == [True, False]
    assert "leaves out the last changes to 1 file in SUBLET_CHECKPOINT_DIR ('state.pt')" in cluster.output(
        jobs[1]
    )


def test_a_saver_that_is_killed_is_replaced_and_no_snapshot_is_lost(lending, tmp_path):
    script = "echo 1 > out/new; mv out/new out/first; until test -e go; do sleep 0.1; done; echo 2 > out/last"
    job_id = lending.client.submit(["sh", "-c", script], cwd=lending.folder, keep="out")
    lending.until_job(job_id, lambda job: job.snapshot)
    for pid in processes.children(lending.service("executor").pid):
        if b"saver" in processes.read(f"/proc/{pid}/cmdline"):
            os.kill(pid, signal.SIGKILL)
    (lending.folder / "go").touch()
    assert lending.client.wait(job_id).state == "succeeded"
    lending.client.get(job_id, "out", to=tmp_path / "got")
    assert files_in(tmp_path / "got") == {"out/first": "1\n", "out/last": "2\n"}
    assert "the process that saves its files died; the last snapshot stands" in lending.output(job_id)


def test_a_checkpoint_that_the_released_version_left_in_the_shared_folder_resumes(up, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    cluster = up(gpus=1, env={"SUBLET_CHECKPOINTS_SHARED": str(shared)})
    job_id = cluster.client.submit(["sh", "-c", "cat $SUBLET_CHECKPOINT_DIR/state || exec sleep 100"])
    job = cluster.until_job(job_id, lambda job: job.state == "running")
    (shared / key_of(job)).mkdir()
    with tarfile.open(shared / key_of(job) / "1.tar", "w") as archive:
        (entry := tarfile.TarInfo("state")).size = 7
        archive.addfile(entry, io.BytesIO(b"step 7\n"))
    with cluster.claim():
        pass
    assert (cluster.client.wait(job_id).snapshot.file_count, "step 7" in cluster.output(job_id)) == (1, True)


def test_the_pytorch_example_evicted_twice_across_nodes_ends_with_the_same_weights(fleet, scratch):
    """The nodes have a folder each, and share none."""
    variables = torch_variables()
    command = [sys.executable, str(TRAIN), "--epochs", "12", "--lr"]
    undisturbed = subprocess.Popen(
        [*command, "0.03"], env=os.environ | variables, cwd=scratch, stdout=subprocess.PIPE, text=True
    )
    site = fleet(nodes=("n1", "n2")).up_with_nodes("n1", "n2", gpus=1, **AS_THIS_USER)
    client = site.client("alice")
    task = (
        client.submit([*command, "{}", "--pause", "0.3"], each_line=["0.03"], env=variables, cwd="/") + "_1"
    )

    def evict(number):
        until(lambda: "loss" in "".join(it.text for it in client.logs(task, attempt=number)))
        with site.claim(client.job(task).attempts[-1].node):
            until(lambda: len(client.job(task).attempts) > number)

    until(lambda: client.job(task).attempts)
    evict(1)
    evict(2)
    job, output = client.wait(task), site.output(task)
    first, second, third = (it.node for it in job.attempts)
    assert first == third != second
    assert len(re.findall(r"resumed after epoch [1-9]", output)) == 2
    assert output.splitlines()[-1] == undisturbed.communicate()[0].splitlines()[-1]


def test_a_node_that_cannot_make_folders_fails_no_job_and_says_why(up):
    cluster = up(gpus=1)
    shutil.rmtree(cluster.state / "node/work")
    (cluster.state / "node/work").touch()
    job_id = cluster.client.submit(["true"])
    until(lambda: "cannot prepare its folder" in cluster.client.why(job_id).reason)
    (cluster.state / "node/work").unlink()
    assert len(cluster.client.wait(job_id).attempts) == 1
