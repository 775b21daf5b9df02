"""`--sync` from end to end: on a fleet whose sandboxes hide the client's folder, and under `sublet up`."""

import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from sublet import JobRejected
from sublet.contracts.backup import SavedBlob
from sublet.files import manifests
from sublet_admin import backup, backup_archive
from tests.support.cluster import SUBLET, until
from tests.support.fleet import module_fleet
from tests.support.needs import need_program, need_root
from tests.support.projects import read, write

# Its first task spoils its own copy, saves, and waits to be evicted.
TRAIN = """
cd "$(dirname "$0")"
echo "$(cat lib/version uv.lock) $PWD $(ls -A | tr '\\n' ' ')" > "out/draft$1"
mv "out/draft$1" "out/$1-$SUBLET_ATTEMPT"
if [ "$1 $SUBLET_ATTEMPT" = "1 1" ]; then echo spoilt > lib/version; touch stray; exec sleep 600; fi
mkdir -p env/bin lib/__pycache__
touch env/pyvenv.cfg env/bin/python lib/__pycache__/a.pyc
echo "$1" | tee "plot$1.png" > same-name
"""


@pytest.fixture(scope="module")
def running_fleet(nats_server):
    need_root()
    need_program("bwrap", "bubblewrap")
    with module_fleet(nats_server, nodes=("n1", "n2"), guest_user="nobody") as made:
        yield made.up_with_nodes("n1", "n2", gpus=1, node_cores=1, guests_network=True)


@pytest.fixture
def site(running_fleet):
    yield running_fleet.until_harvestable(2)
    running_fleet.end_jobs()


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", {"train.sh": TRAIN, "lib/version": "v1 ", "uv.lock": "locked"})


def start_run(env, project, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([SUBLET, "run", "--sync", ".", *arguments], env=env, cwd=project, **pipes)


def named(client, name):
    return until(lambda: [it.id for it in client.jobs() if it.name == name], f"the job {name}")[0]


@pytest.mark.xdist_group("sync")
def test_every_task_runs_the_submitted_code_through_an_edit_and_an_eviction(site, project):
    write(project, {".env": "KEY=1", ".gitignore": "data/", "data/big": "", ".venv/pyvenv.cfg": ""})
    alice, env = site.client("alice"), site.env | {"SUBLET_CREDENTIALS": str(site.file_of("alice"))}
    with ExitStack() as on_n1, ExitStack() as on_n2:
        on_n1.enter_context(site.claim("n1"))
        on_n2.enter_context(site.claim("n2"))
        flags = "--name", "sweep", "--array", "1-3", "--keep", "out"
        run = start_run(env, project, *flags, "--", "sh", f"{project}/train.sh", "{}")
        array = named(alice, "sweep")
        write(project, {"train.sh": "exit 9", "lib/version": "v2"})
        before = read(project)
        on_n1.close()
        until(lambda: alice.job(f"{array}_1").snapshot, "the first task to save")
        assert list(site.folder.glob("n1/node/work/*/*/code/train.sh"))
        on_n1.enter_context(site.claim("n1"))
        on_n2.close()
        said = run.communicate(timeout=90)[1]
    assert run.returncode == 0, said
    assert [it.node for it in alice.job(f"{array}_1").attempts] == ["n1", "n2"]
    saw = "v1 locked /run/code .gitignore lib out train.sh uv.lock \n"
    results = {f"out/{it}": saw for it in ("1-1", "1-2", "2-1", "3-1")}
    assert read(project) == before | results | {f"plot{it}.png": f"{it}\n" for it in "123"}
    for line in ("(secrets): .env", "(virtualenvs): .venv/", "(.gitignore): data/", "of one name: same-name"):
        assert line in said
    until(lambda: not list(site.folder.glob("n?/node/work/*/*")), "the copies to be removed")


@pytest.mark.xdist_group("sync")
def test_each_node_of_a_job_has_the_copy_and_its_results_are_kept(site, project, tmp_path):
    alice, script = site.client("alice"), 'echo "$PWD $(cat version)" > "rank$RANK"'
    options = {"sync": project, "cwd": project / "lib", "layout": {"ranks": 2, "gpus_per_rank": 1}}
    job = alice.run(["sh", "-c", script], **options)
    alice.get(job.id, to=tmp_path / "got")
    assert read(tmp_path / "got") == dict.fromkeys(("lib/rank0", "lib/rank1"), "/run/code/lib v1 \n")
    # Another user who learns the manifest's name gets nothing with it.
    with pytest.raises(JobRejected, match="send it again"):
        site.client("bob").submit(["true"], sync=job.sync)


@pytest.mark.xdist_group("sync")
def test_programs_on_the_path_are_those_of_the_copy(site, project):
    write(project, {"bin/outer": "#!/bin/sh\ninner", "bin/inner": "#!/bin/sh\necho $0"})
    for name in ("outer", "inner"):
        (project / "bin" / name).chmod(0o755)
    job = site.client("alice").run(["outer"], sync=project, env={"PATH": f"{project}/bin:/usr/bin:/bin"})
    assert site.output(job.id) == "/run/code/bin/inner\n", job.reason


@pytest.mark.xdist_group("sync")
def test_a_job_whose_folder_no_node_shows_tries_each_and_names_sync(site):
    done = site.sublet("run", "--", "true", user="alice")
    assert (done.returncode, done.stderr.splitlines()[-1].endswith("with: --sync .")) == (126, True)
    assert sorted(it.node for it in site.client("alice").job("last").attempts) == ["n1", "n2"]


@pytest.mark.xdist_group("sync")
def test_a_backup_has_the_folder_of_a_job_that_waits(site, project, tmp_path):
    with site.claim("n1"):
        job_id = site.client("alice").submit(["true"], sync=write(project, {"only-here": "new"}), node="n1")
        assert site.sublet("backup", tmp_path / "backup", user="admin").returncode == 0
    manifest = site.client("alice").job(job_id).sync.manifest
    held = {
        it.blob: data for it, data in backup_archive.read(tmp_path / "backup") if isinstance(it, SavedBlob)
    }
    blobs = manifests.blobs_of(manifests.decode(held[manifest]))
    assert {("alice", it) for it in (manifest, *blobs)} <= backup._check(tmp_path / "backup").blobs


def test_results_come_back_and_no_local_file_is_lost(lending, project, tmp_path):
    files = dict.fromkeys(("edited", "untouched", "out/old", "model.pt"), "mine") | {".gitignore": "*.pt"}
    write(project, files)
    script = (
        f"until [ -e {tmp_path}/go ]; do sleep 0.02; done; cat out/old; rm lib/version; "
        "for it in edited untouched model.pt out/new made-here; do printf job > $it; done"
    )
    run = start_run(
        lending.env, project, "--name", project.parent.name, "--keep", "out", "--", "sh", "-c", script
    )
    job_id = named(lending.client, project.parent.name)
    write(project, dict.fromkeys(("edited", "out/old", "made-here"), "later"))
    before = read(project)
    (tmp_path / "go").touch()
    printed, said = run.communicate(timeout=90)
    assert (run.returncode, printed) == (0, "mine"), said
    aside = re.search(r"are now in .*/(\.sublet-set-aside/.*)", said)[1]
    moved = {f"{aside}/untouched": "mine", f"{aside}/model.pt": "mine", ".sublet-set-aside/.gitignore": "*\n"}
    assert read(project) == before | dict.fromkeys(("untouched", "model.pt", "out/new"), "job") | moved
    assert "after the job was submitted: edited, made-here; see: sublet get" in said
    assert "3 local files would be replaced" in lending.sublet("get", job_id, "--to", project).stderr


def test_a_sweep_that_is_run_again_brings_back_each_tasks_file_and_spares_a_secret(lending, project):
    write(project, {"out/1": "first", "out/2": "first", ".env": "KEY=1"})
    script = 'printf second > "out/$SUBLET_TASK_ID"; touch .env'
    job = lending.client.run(["sh", "-c", script], sync=project, keep="out", array="1-2")
    assert [*lending.client.bring_back(job.id).left] == [".env"]
    assert (read(project / "out"), read(project)[".env"]) == ({"1": "second", "2": "second"}, "KEY=1")


def test_get_sets_aside_a_sent_file_that_it_replaces(lending, project):
    job = lending.client.run(["sh", "-c", "printf new > uv.lock"], sync=project)
    aside = re.search("are now in (.*)", lending.sublet("get", job.id, "--to", project).stderr)[1]
    assert (read(project)["uv.lock"], read(project / aside)) == ("new", {"uv.lock": "locked"})


def test_a_retry_runs_what_was_sent_at_the_same_path_from_its_snapshot(lending, project, tmp_path):
    script = (
        "echo $PWD $(cat lib/version; ls . out); touch crash; rm -f out/sent; touch a; mv a out/saved; exit 3"
    )
    client = lending.client
    job = client.run(["sh", "-c", script], sync=write(project, {"out/sent": ""}), keep="out")
    assert [*client.bring_back(job.id).left] == ["crash"]
    write(project, {"lib/version": "v2"})
    again = client.wait(client.retry(job.id), 90)
    [path, *saw], [same_path, *saw_again] = (
        next(line for line in lending.output(it.id).splitlines() if line.startswith("/")).split()
        for it in (job, again)
    )
    rest = ["v1", ".:", "lib", "out", "train.sh", "uv.lock", "out:"]
    assert (same_path, saw, saw_again) == (path, [*rest, "sent"], [*rest, "saved"])
    client.get(again.id, to=tmp_path / "got")
    assert sorted(read(tmp_path / "got")) == ["crash", "out/saved"]


def test_a_folder_is_sent_once_for_many_jobs_and_outlasts_the_storage_service(lending, project):
    client = lending.client
    sent = client.send(write(project, {"src/mine.py": f"print('as sent')  # {project}"}))
    write(project, {"src/mine.py": "print('edited')"})
    lending.signal("storage", 9)
    # On a busy machine, starting again can take longer than a client waits for the store.
    until(lambda: client.send(project / "lib"), "the storage service")
    for _ in range(2):
        job = client.run(
            [sys.executable, "-c", "import mine"], sync=sent, env={"PYTHONPATH": f"{project}/src"}
        )
        assert (lending.output(job.id).splitlines()[0], job.snapshot) == ("as sent", None)
    lost = replace(sent, manifest=f"{'0' * 64}-10")
    with pytest.raises(JobRejected, match="no longer has what was sent"):
        client.submit(["true"], sync=lost)


def test_every_worker_of_an_executor_imports_what_was_first_sent(lending, project):
    script = """
import pathlib, sublet, mine
with sublet.Executor(sync=".") as executor:
    print(executor.submit(mine.version).result())
    pathlib.Path("mine.py").write_text("def version(): return 'edited'")
    print(executor.options(name="another worker").submit(mine.version).result())
"""
    write(project, {"main.py": script, "mine.py": "def version(): return 'as sent'"})
    env = lending.env
    done = subprocess.run([sys.executable, "main.py"], cwd=project, env=env, capture_output=True, timeout=90)
    assert done.stdout == b"as sent\nas sent\n", done.stderr


def test_changes_that_cannot_be_saved_fail_the_job_and_spare_its_kept_folder(lending, project):
    script = "echo result > out/a; mkdir -p $(printf 'long-name/%.0s' $(seq 210))"
    job = lending.client.run(["sh", "-c", script], sync=project, keep="out")
    assert (job.state, job.attempts[0].reason) == ("failed", "not_kept")
    assert "its copy of the sent folder: a path in it is over 2,000 characters" in job.reason
    lending.client.bring_back(job.id)
    assert (project / "out/a").read_text() == "result\n"
