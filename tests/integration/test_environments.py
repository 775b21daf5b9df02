"""Caches, set-ups and images, with real uv, pip and Apptainer, on a default fleet and under `sublet up`."""

import importlib.util
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from sublet.errors import JobRejected
from sublet.host import processes
from tests.support.cluster import NOBODY, until
from tests.support.fleet import module_fleet, scratch_folder
from tests.support.host_view import with_mounts
from tests.support.needs import need_program, need_root
from tests.support.registries import Image, Registry, apptainer_folder, lock, uv_program

pytestmark = pytest.mark.xdist_group("environments")

PRINT_VERSION = ["python", "-c", "import greeting; print(greeting.__version__)"]
RAN, BUILT = "running the set-up", "building the image"
# The submitter's virtualenv is not on the node. /usr/src is a system folder, which has uv and Apptainer here.
LAPTOP = {"PATH": "/laptop/.venv/bin:/usr/src/bin", "VIRTUAL_ENV": "/laptop/.venv"}


@pytest.fixture(scope="module")
def registry():
    with Registry() as server:
        yield server


@pytest.fixture(scope="module")
def top():
    """It has the folders `read` and `write`, which guests may read and write."""
    need_root()
    need_program("bwrap", "bubblewrap")
    with scratch_folder() as folder:
        for name in ("read", "write", "tools/bin", "tools/apptainer"):
            (folder / name).mkdir(parents=True)
        shutil.copy(uv_program(), folder / "tools/bin")
        (folder / "tools/libcuda.so.1").write_text("the driver")
        yield folder


@pytest.fixture(scope="module")
def running_fleet(nats_server, top, registry):
    with module_fleet(nats_server, guest_user="nobody") as made:
        made.env |= {"PATH": f"/usr/src/apptainer/bin:{made.env['PATH']}", "LD_LIBRARY_PATH": "/usr/src"}
        yield made.up(
            prefix=with_mounts((top / "tools", "/usr/src"), (apptainer_folder(), "/usr/src/apptainer")),
            guests_readable=top / "read",
            guests_writable=top / "write",
            guests_registries=registry.host,
            node_cores=2,
        )


@pytest.fixture
def site(running_fleet):
    yield running_fleet.until_harvestable(2)
    running_fleet.end_jobs()


@pytest.fixture
def folder(top, request):
    """Makes a working folder of the test's own."""

    def make(kind):
        (made := top / kind / request.node.originalname).mkdir()
        os.chown(made, NOBODY, NOBODY)
        return made

    return make


def log_of(client, job_id):
    return "".join(chunk.text for chunk in client.logs(job_id) if chunk.stream != "sublet")


def printed_by(client, job_id):
    return "".join(it.text for it in client.logs(job_id) if it.stream == "stdout").strip()


def run(client, command, **options):
    """Returns what a job that must succeed printed, and its whole log."""
    job = client.run(["sh", "-c", command] if isinstance(command, str) else command, **options)
    log = log_of(client, job.id)
    assert job.state == "succeeded", (job.reason, log)
    return printed_by(client, job.id), log


def sleeping(seconds):
    """The processes that run `sleep` for this long, or are shells that would."""
    pattern = re.compile(rb"sleep.%d" % seconds)
    return [it for it in processes.all_pids() if pattern.search(processes.read(f"/proc/{it}/cmdline"))]


def test_a_users_cache_lasts_between_jobs_and_no_other_user_sees_it(site):
    alice, bob = site.client("alice"), site.client("bob")
    where, _ = run(
        alice, "mkdir ~/.cache/torch && echo weights > ~/.cache/torch/m; realpath ~/.cache", cwd="/"
    )
    assert run(alice, "cat ~/.cache/torch/m", cwd="/")[0] == "weights"
    assert run(bob, f"test ! -e ~/.cache/torch && test ! -e {where} && echo private", cwd="/")[0] == "private"


def test_uv_sync_runs_once_for_each_lock_file_in_a_folder_that_is_read_only(site, folder, registry):
    alice, project = site.client("alice"), folder("read")
    options = {"setup": "uv sync", "cwd": project, "env": LAPTOP}
    lock(project, registry, "1.0")
    array = alice.run(PRINT_VERSION, array="1-4", **options)
    logs = [log_of(alice, f"{array.id}_{index}") for index in range(1, 5)]
    assert (array.state, sum(RAN in it for it in logs)) == ("succeeded", 1), logs
    assert [printed_by(alice, f"{array.id}_{index}") for index in range(1, 5)] == ["1.0"] * 4

    (project / "train.py").write_text("import greeting; print(greeting.__version__)")
    assert run(alice, ".venv/bin/python train.py && uv run --quiet train.py", **options) == (
        "1.0\n1.0",
        "1.0\n1.0\n",
    )
    lock(project, registry, "2.0")
    assert run(alice, PRINT_VERSION, **options)[0] == "2.0"
    assert sorted(os.listdir(project)) == ["pyproject.toml", "train.py", "uv.lock"]


def test_what_a_set_up_makes_in_a_read_only_folder_and_its_home_reaches_its_jobs(site, folder, registry):
    alice, project = site.client("alice"), folder("read")
    (project / "words").write_text("one")
    (project / "install.sh").write_text(
        f"uv venv .venv && uv pip install --index-url {registry.index} greeting==2.0\n"
        "mkdir built && cat words > built/copy && echo note > ~/note"
    )
    options = {"setup": "sh install.sh", "cwd": project, "env": LAPTOP}
    script = "python -c 'import greeting' && cat built/copy ~/note && ! touch built/result 2>/dev/null"
    assert run(alice, script, **options)[0] == "onenote"
    assert run(alice, script, **options)[1] == "onenote\n"
    (project / "words").write_text("two")  # no lock file, but the set-up read it
    assert run(alice, script, **options)[0] == "twonote"


def test_only_a_set_up_reaches_the_listed_registries_and_its_failure_names_the_setting(site, registry):
    alice, fetch = site.client("alice"), "curl --silent --fail"
    with Registry() as unlisted:
        job = alice.run(["echo", "trained"], setup=f"{fetch} {unlisted.index}/greeting/", cwd="/")
        tunnelled = alice.run(["true"], setup=f"{fetch} --proxytunnel {unlisted.index}/greeting/", cwd="/")
    assert (job.state, job.attempts[-1].reason, tunnelled.state) == ("failed", "setup_failed", "failed")
    assert job.reason == (
        "its set-up exited with code 22, so the command never ran; "
        f"it was refused {unlisted.host}, which the admin can add to guests.registries"
    )
    assert (unlisted.requests, "trained" in log_of(alice, job.id)) == ([], False)

    listed = f"{fetch} {registry.index}/greeting/"
    job = alice.run(listed.split(), setup=f"{listed} && {listed} --proxytunnel", cwd="/")
    assert (job.attempts[-1].reason, job.exit_code) == ("exited", 7)


def test_a_set_up_that_is_evicted_halfway_leaves_nothing_and_runs_again(site, folder):
    alice, project = site.client("alice"), folder("write")
    setup = "echo half >> ~/parts; test -e go || { (setsid sleep 86311 &); echo stuck; sleep 86311; }"
    job_id = alice.submit(["sh", "-c", "cat ~/parts"], setup=setup, cwd=project)
    until(lambda: "stuck" in log_of(alice, job_id).splitlines())
    with site.claim("n1"):
        assert sleeping(86311) == []
        (project / "go").touch()
    job = alice.wait(job_id, 90)
    assert [it.status for it in job.attempts] == ["preempted", "released"]
    assert printed_by(alice, job_id) == "half"


def test_an_image_is_built_once_and_shows_the_jobs_folders_and_the_driver(site, folder, top):
    alice, project = site.client("alice"), folder("write")
    Image("first").save(project / "image.tar")
    script = (
        'cat /etc/edition /.singularity.d/libs/libcuda.so.1; echo " $MOTTO $CUDA_VISIBLE_DEVICES $VIRTUAL_ENV."; '
        "echo result > out; echo step > $SUBLET_CHECKPOINT_DIR/step; test ! -e /usr/bin/python3 && "
        f"test ! -e {site.folder}/fleet && ! (echo > /etc/edition) 2>/dev/null"
    )
    options = {"image": "image.tar", "cwd": project, "env": LAPTOP}
    printed, log = run(alice, script, **options)
    assert (printed, BUILT in log) == ('firstthe driver a "b" $(c) 0 .', True)
    assert (project / "out").read_text() == "result\n"
    shutil.copy(project / "image.tar", project / "same.tar")
    assert run(alice, "cat /etc/edition", **options | {"image": "oci-archive:same.tar"})[1] == "first"
    assert run(alice, "cat ~/seen", setup="cat /etc/edition > ~/seen", **options)[0] == "first"


def test_a_sif_runs_and_a_file_that_is_no_image_is_named(site, folder):
    alice, project = site.client("alice"), folder("read")
    Image("squashed").save_as_sif(project / "image.sif")
    options = {"image": "image.sif", "setup": "cat /etc/edition > made", "cwd": project}
    ranks = {"ranks": 2, "gpus_per_rank": 1}
    assert run(alice, "cat made", layout=ranks, **options)[0] == "squashedsquashed"
    (project / "recipe").write_text("Bootstrap: docker\nFrom: alpine\n")
    for image, problem in (("recipe", "is not a SIF or an OCI archive"), ("alpine", "No such file")):
        job = alice.run(["true"], image=image, cwd=project)
        assert (job.state, f"{project}/{image}" in job.reason, problem in job.reason) == (
            "failed",
            True,
            True,
        )


def test_a_tag_is_pulled_once_for_each_digest_and_only_from_a_listed_registry(site, registry):
    alice, options = site.client("alice"), {"image": f"docker://{registry.host}/team/tool:v1", "cwd": "/"}
    for edition, builds in (("old", True), (None, False), ("new", True)):
        registry.tags |= {"v1": Image(edition)} if edition else {}
        printed, log = run(alice, "cat /etc/edition", **options)
        assert (printed, BUILT in log) == (edition or "old", builds)
    with Registry() as unlisted:
        job = alice.run(["true"], image=f"docker://{unlisted.host}/tool", cwd="/")
    assert (job.state, "guests.registries" in job.reason, unlisted.requests) == ("failed", True, [])


def test_under_sublet_up_a_set_up_and_an_image_leave_the_users_own_files_alone(up, tmp_path, registry):
    (project := tmp_path / "project").mkdir()
    path = f"{apptainer_folder()}/bin:{os.environ['PATH']}"
    env = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache"), "PATH": path}
    client = up(window="0", env=env).client
    options = {"cwd": project, "env": {"PATH": str(Path(uv_program()).parent)}}
    lock(project, registry, "1.0")
    assert run(client, PRINT_VERSION, setup="uv sync", **options)[0] == "1.0"
    assert run(client, PRINT_VERSION, setup="uv sync", **options)[1] == "1.0\n"
    assert not (project / ".venv").exists()

    # pip installs beside the submitter's packages, and not among them.
    setup = f"pip install --quiet --isolated --index-url {registry.index} greeting==2.0"
    assert (
        run(
            client, "python -c 'import greeting, pytest; print(greeting.__version__)'", setup=setup, **options
        )[0]
        == "2.0"
    )
    assert importlib.util.find_spec("greeting") is None

    Image("plain").save(project / "image.tar")
    assert run(client, "cat /etc/edition; echo > out", image="image.tar", **options)[0] == "plain"
    assert (project / "out").exists()


@pytest.mark.skipif(shutil.which("apptainer") is not None, reason="this machine has Apptainer on its PATH")
def test_an_image_is_refused_where_no_node_has_apptainer(shared):
    with pytest.raises(JobRejected, match="--image needs Apptainer"):
        shared(window="0").client.run(["true"], image="train.sif")


def test_a_set_up_that_makes_no_environment_does_not_get_the_job_the_nodes_python(site):
    options = {"setup": "true", "cwd": "/", "env": LAPTOP}
    alice = site.client("alice")
    job = alice.run(["python3", "-c", "pass"], **options)
    assert (job.exit_code, "lacks your Python environment /laptop/.venv" in job.reason) == (127, True)
    assert run(alice, "python3 -c pass || echo $?", **options)[0] == "127"


# Task 1 hangs in its first attempt, and leaves a process that is not its child.
TRAIN = """
if [ $SUBLET_TASK_ID = 1 ] && [ ! -e ~/.cache/{name} ]; then
    : > ~/.cache/{name}; (sleep 86312 &); echo hanging; sleep 86312
fi
echo submitted $({shown}) > out/$SUBLET_TASK_ID
"""


@pytest.mark.parametrize("in_image", [False, True])
def test_a_laptops_project_runs_as_submitted_though_it_is_edited_and_evicted(
    site, registry, tmp_path, in_image
):
    alice, project = site.client("alice"), tmp_path / "project"
    project.mkdir()
    lock(project, registry, "2.0")
    venv = [uv_program(), "venv", "--quiet", "--no-cache", "--python", "/usr/bin/python3"]
    subprocess.run(venv, cwd=project, check=True)
    if in_image:
        Image("2.0").save(project / "image.tar")
        script, text = "train.sh", TRAIN.format(name="hung-in-image", shown="cat made")
        words = ["--image", "image.tar", "--setup", "cat /etc/edition > made", "--", "sh", script]
    else:
        text = TRAIN.format(name="hung-in-uv", shown="echo $1")
        script, text = (
            "train.py",
            f"import greeting, os; os.execlp('sh', 'sh', '-c', {text!r}, 'sh', greeting.__version__)",
        )
        words = ["--setup", "uv sync", "--", "python", script]
    (project / script).write_text(text)
    env = site.env | {
        "SUBLET_CREDENTIALS": str(site.file_of("alice")),
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "VIRTUAL_ENV": f"{project}/.venv",
        "PATH": f"{project}/.venv/bin:/usr/src/bin:/usr/bin:/bin",
    }
    command = [site.program, "run", "--sync", ".", "--keep", "out", "--array", "1-2", *words]
    with ExitStack() as stack:
        with site.claim("n1"):
            client = stack.enter_context(
                subprocess.Popen(command, cwd=project, env=env, stdin=subprocess.DEVNULL)
            )
            stack.callback(client.kill)
            array = until(lambda: alice.jobs(states=["queued"]))[0].id.partition("_")[0]
            (project / script).write_text("exit(1)")
        until(lambda: "hanging" in log_of(alice, f"{array}_1").splitlines())
        with site.claim("n1"):
            assert sleeping(86312) == []
        assert client.wait(90) == 0
    assert {it.name: it.read_text() for it in (project / "out").iterdir()} == dict.fromkeys(
        "12", "submitted 2.0\n"
    )
    assert [it.status for it in alice.job(f"{array}_1").attempts][-2:] == ["preempted", "released"]


def test_uv_run_leaves_alone_the_environment_that_jobs_share(site, registry, tmp_path):
    lock(tmp_path, registry, "1.0")
    with (tmp_path / "pyproject.toml").open("a") as file:
        file.write('[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n')
    (tmp_path / "src/study").mkdir(parents=True)
    (tmp_path / "src/study/__init__.py").write_text("print('study')")
    command = ["uv", "run", "python", "-c", "import study"]
    options = {"setup": "uv sync", "sync": tmp_path, "cwd": tmp_path, "env": LAPTOP}
    run(site.client("alice"), command, **options)
    assert run(site.client("alice"), command, **options)[1] == "study\n"


def test_a_sent_project_keeps_its_cached_set_up_through_edits_and_runs_from_an_image(
    site, registry, tmp_path
):
    alice, project = site.client("alice"), tmp_path / "project"
    project.mkdir()
    lock(project, registry, "1.0")
    options = {"sync": project, "cwd": project, "keep": "out", "env": LAPTOP}
    for setup in ("uv sync", "uv sync && .venv/bin/python -c 'import greeting' && mkdir built"):
        for edit, runs in (("first", True), ("second", False)):
            (project / "train.py").write_text(f"import greeting; print({edit!r}, greeting.__version__)")
            printed, log = run(alice, "python train.py; .venv/bin/python train.py", setup=setup, **options)
            assert (printed, RAN in log) == (f"{edit} 1.0\n{edit} 1.0", runs)
    setup = f"uv venv && uv pip install --index-url {registry.index} greeting==2.0"
    assert run(alice, PRINT_VERSION, setup=setup, **options)[0] == "2.0"
    Image("sent").save(project / "image.tar")
    for builds in (True, False):
        printed, log = run(
            alice,
            "cat made > out/result; cat out/result",
            image="image.tar",
            setup="cat /etc/edition > made",
            **options,
        )
        assert (printed, BUILT in log, RAN in log) == ("sent", builds, builds)
