"""What a job finds in SUBLET_CHECKPOINT_DIR."""

import asyncio
import io
import math
import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus
from sublet.bus.object_store import ObjectStore
from sublet.config import schema
from sublet_executor.workspace import archive as packing
from sublet_executor.workspace import lease_folders, shared_checkpoints, workspace
from tests.support.cluster import until
from tests.support.fleet import AS_THIS_USER
from tests.support.needs import need_program, need_root, torch_variables
from tests.support.samples import grant, outcome

TRAIN = Path(__file__).parents[2] / "examples/train.py"
# Each attempt says what it found, commits, and is then caught in the middle of the next checkpoint.
COUNTER = """
cd "$SUBLET_CHECKPOINT_DIR"
echo "found $(ls | xargs): $(cat state shards/1 2>/dev/null | xargs)"
test "$SUBLET_ATTEMPT" = 3 && exit
mkdir new && echo "shard$SUBLET_ATTEMPT" > new/1 && ln -s /etc/shadow new/link && rm -rf shards && mv new shards
echo "whole$SUBLET_ATTEMPT" > draft && mv draft state
echo half > draft
echo "ready $SUBLET_ATTEMPT"; sleep 100
"""


@pytest.mark.parametrize("shared", [False, True])
def test_each_attempt_starts_from_what_was_committed_by_rename(fleet, scratch, shared):
    need_root()
    need_program("bwrap", "bubblewrap")
    (store := scratch / "shared").mkdir()
    store.chmod(0o1777)
    site = fleet().up(scheduler={"checkpoints_shared": store} if shared else {}, guests_sandbox=True)
    job_id = site.client("alice").submit(["sh", "-c", COUNTER], cwd="/")
    for attempt in (1, 2):
        until(lambda: f"ready {attempt}" in site.output(job_id))  # noqa: B023
        assert bool([*store.iterdir()]) == shared
        others = f"(ls {store}; ls -R {scratch}/site0/n1/node) 2>/dev/null | grep -c -e ^{job_id}- -e ^lease_{job_id}_"
        assert site.run("bob", others)[1] == "0\n"
        with site.claim("n1"):
            pass
    assert site.client().wait(job_id).state == "succeeded"
    found = [line for line in site.output(job_id).splitlines() if line.startswith("found")]
    assert found == ["found : ", "found shards state: whole1 shard1", "found shards state: whole2 shard2"]
    until(
        lambda: not [*store.iterdir(), *scratch.glob("site0/n1/node/work/*/*")],
        "the folders to be removed",
    )


async def test_the_store_holds_one_checkpoint_of_a_job_and_says_what_it_does_not_keep(up):
    cluster = up(gpus=1, env={"SUBLET_CHECKPOINTS_MAX_SIZE": "1MiB"}, evict_grace="30s")
    script = """cd "$SUBLET_CHECKPOINT_DIR"; save() { head -c $1 /dev/zero > draft; mv draft state; }
    case $SUBLET_ATTEMPT in
    1) echo 1 > loose;;
    2) save 10; trap 'save 600000; exit' TERM;;
    3) wc -c state; save 2000000;;
    4) wc -c state; exit;;
    esac; echo ready; sleep 100 & wait"""
    job_id = cluster.client.submit(["sh", "-c", script])
    hub = await Bus.connect(from_url(cluster.url_of("hub")), "test")
    for attempt, awaited in ((1, "ready"), (2, "ready"), (3, "over the limit of 1 MiB")):
        cluster.until_job(job_id, lambda job: len(job.attempts) == attempt)  # noqa: B023
        until(lambda: awaited in cluster.output(job_id, attempt=attempt))  # noqa: B023
        if attempt == 3:  # it is an object like any other
            store = await hub.nats.jetstream().object_store("checkpoints")
            assert bytes(600000) in (await store.get(cluster.client.job(job_id).checkpoint.name)).data
        with cluster.claim():
            pass
    cluster.client.wait(job_id)
    output = cluster.output(job_id)
    assert (output.count("600000 state"), "'loose' in SUBLET_CHECKPOINT_DIR is not kept" in output) == (
        2,
        True,
    )
    while await ObjectStore(hub).names():
        pass
    await hub.close()


def test_on_a_shared_filesystem_a_superseded_attempts_commits_are_ignored(tmp_path):
    def attempt(number):
        shared = shared_checkpoints.SharedCheckpoints(str(tmp_path / "job"), number, None)
        work = tmp_path / f"work{number}"
        folder = lease_folders.enter(str(work), None)

        def commit(text):
            (work / "state").write_text(text)
            shared.rename(shared.draft(folder, {"state": math.inf}))

        return [(work / name).read_text() for name in shared.take_over(folder)], commit

    (_, first), (found, second) = attempt(1), attempt(2)
    first("too late")
    found += attempt(3)[0]
    attempt(4)[1]("whole")
    second("too late")
    assert (found, attempt(5)[0]) == ([], ["whole"])


class Attempt:
    """A lease's folder on a shared filesystem, with no executor around it."""

    def __init__(self, root, number):
        settings = {"scratch": str(root / "work"), "shared": str(root)}
        self.common = workspace.Workspaces(schema.Config(checkpoints=schema.Checkpoints(**settings)), None)
        launch = replace(grant().launch, attempt=number, checkpoint_key="job", first_lease_id="a")
        self.said, self.ready = [], asyncio.get_running_loop().create_future()
        self.workspace = self.common.open(grant(launch=launch), None, self.said.append, self.ready.set_result)

    async def folder(self):
        assert await self.ready is None
        return Path(self.workspace.folders.checkpoint)

    async def report(self, *how):
        saved = asyncio.Event()
        self.workspace.close(outcome("a", *how or ("preempted", "owner_resumed", None)), saved.set)
        await saved.wait()

    async def cleared(self):
        await asyncio.gather(*self.common.busy)
        self.common.threads.shutdown()

    async def evict(self):
        await self.report()
        await self.cleared()


async def test_a_folder_that_was_half_removed_never_replaces_a_whole_one(tmp_path, monkeypatch):
    folder = await (first := Attempt(tmp_path, 1)).folder()
    (folder / "new").mkdir()
    for name in "ab":
        (folder / "new" / name).touch()
    (folder / "new").rename(folder / "shards")
    await first.evict()

    monkeypatch.setattr(packing, "_SKEW_SECONDS", -60)
    folder = await (second := Attempt(tmp_path, 2)).folder()
    (folder / "shards").rename(folder / "again")
    (folder / "again/a").unlink()
    await second.evict()
    assert second.said == ["'again' in SUBLET_CHECKPOINT_DIR changed after its commit, and is left out"]
    folder = await (third := Attempt(tmp_path, 3)).folder()
    assert sorted(os.listdir(folder / "shards")) == ["a", "b"]
    await third.evict()


async def test_the_log_names_what_the_next_attempt_will_not_find(tmp_path):
    folder = await (first := Attempt(tmp_path, 1)).folder()
    (folder / "run").mkdir()
    (folder / "run/draft").touch()
    (folder / "run/draft").rename(folder / "run/state")
    await first.report("failed", "exited", 1)
    await first.cleared()
    assert [it.partition(";")[0] for it in first.said] == ["'run' in SUBLET_CHECKPOINT_DIR is not kept"]

    folder = await (second := Attempt(tmp_path, 2)).folder()
    for name in ("mended", "state"):
        (folder / "draft").touch()
        (folder / "draft").rename(folder / name)
        (folder / name).write_text("half")
    (folder / "draft").touch()
    (folder / "draft").rename(folder / "mended")
    await second.evict()
    assert second.said == ["'state' in SUBLET_CHECKPOINT_DIR changed after its commit, and is left out"]


async def test_a_flood_of_writes_stops_reaching_the_executor_and_the_commit_is_kept(tmp_path):
    folder = await (attempt := Attempt(tmp_path, 1)).folder()
    watcher = attempt.common.watcher
    (commits,) = watcher.watched.values()
    with open(folder / "a", "wb", 0) as a, open(folder / "b", "wb", 0) as b:

        def unheard():
            before = commits.writes
            for file in [a, b] * 200:
                file.write(b"x")
            watcher.catch_up()
            return commits.writes == before

        until(unheard)
    (folder / "a").rename(folder / "state")
    await attempt.evict()
    folder = await (attempt := Attempt(tmp_path, 2)).folder()
    assert os.listdir(folder) == ["state"]
    await attempt.evict()


async def test_neither_a_hung_filesystem_nor_a_damaged_archive_takes_the_executor_along(
    tmp_path, monkeypatch
):
    folder, thaw = await (attempt := Attempt(tmp_path, 1)).folder(), threading.Event()
    monkeypatch.setattr(workspace, "_LAST_SAVE_SECONDS", 0)
    monkeypatch.setattr(packing, "pack", lambda *_: thaw.wait(40))
    (folder / "draft").touch()
    (folder / "draft").rename(folder / "state")
    await attempt.report()
    assert attempt.common.busy
    thaw.set()
    await attempt.cleared()

    with tarfile.open(tmp_path / "job/1.tar", "w") as archive:
        (entry := tarfile.TarInfo("state")).mtime = 1e300
        archive.addfile(entry, io.BytesIO())
    attempt = Attempt(tmp_path, 2)
    assert "cannot prepare its folder" in (await attempt.ready).detail
    await attempt.evict()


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
