"""When a set-up runs again, and what its jobs get, in a shared folder and in copies. The set-ups are real."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from sublet.contracts.environments import check_environment
from sublet.host import processes
from sublet_executor.keeper.environments import children, image_digests, registry_proxy
from sublet_executor.keeper.environments.registry_proxy import RegistryProxy
from sublet_executor.keeper.environments.setups import Setup
from sublet_executor.keeper.protocol import CannotRun

MAKE_VENV = "mkdir -p .venv/bin && touch .venv/pyvenv.cfg"


class Node:
    """Starts jobs in `project`, or in copies of it."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.project, self._monkeypatch = folder, folder / "project", monkeypatch
        self.project.mkdir()
        # With no python3 on the PATH, no time goes into making a virtualenv.
        (folder / "bin").mkdir()
        for name in ("cat", "chmod", "mkdir", "touch"):
            (folder / "bin" / name).symlink_to(shutil.which(name))

    def start(self, setup, copy=None, within=".", **variables):
        """Returns whether the set-up ran. The job's variables are left in `env`."""
        if copy:
            shutil.rmtree(self.folder / copy, ignore_errors=True)
            shutil.copytree(self.project, self.folder / copy)
        self._monkeypatch.chdir(self.folder / (copy or "project") / within)
        wanted = {"cache": str(self.folder / "cache"), "lease_home": None, "kept": [], "nodes_folders": []}
        self.env = {"PATH": str(self.folder / "bin"), "HOME": str(self.folder)} | variables
        self.env |= {"SUBLET_SYNC_DIR": str(self.folder / copy)} if copy else {}
        (ran := self.folder / "ran").unlink(missing_ok=True)
        wanted |= {"setup": f"echo > {ran}\n{setup}", "is_own_copy": bool(copy)}
        self.environment = Setup(wanted, self.env, ["true"], None).apply(RegistryProxy(None))
        return ran.exists()


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path, monkeypatch)


@pytest.mark.parametrize("copy", [None, "copy"])
def test_it_runs_again_only_for_another_command_lock_file_or_file_that_it_read(node, copy):
    (node.project / "src").mkdir()
    for name in ("uv.lock", "train.py", "src/kernel.c"):
        (node.project / name).write_text("one")
    assert [node.start("cat src/*", copy) for _ in range(2)] == [True, False]
    for name, runs in (("train.py", False), ("uv.lock", True), ("src/kernel.c", True), ("poetry.lock", True)):
        (node.project / name).write_text("two")
        assert (node.start("cat src/*", copy), node.start("cat src/*", copy)) == (runs, False), name
    (node.project / "src/new.c").touch()
    assert (node.start("cat src/*", copy), node.start("cat src/*.c", copy)) == (True, True)


def test_only_the_variables_that_it_names_or_that_installers_read_count(node):
    assert node.start("echo $CUDA", CUDA="12")
    assert not node.start("echo $CUDA", CUDA="12", SUBLET_TASK_ID="7")
    assert node.start("echo $CUDA", CUDA="13")
    assert node.start("echo $CUDA", CUDA="13", PIP_INDEX_URL="http://mirror")
    assert node.start("echo $CUDA", CUDA="13", CMAKE_ARGS="-DGGML_CUDA=on")


def test_a_job_that_starts_deep_in_its_copy_gets_what_was_made_from_and_in_the_rest_of_it(node):
    for name in ("lib", "study"):
        (node.project / name).mkdir()
    setup = f"{MAKE_VENV}; cd ../lib; cat *.c > built"
    for text, runs in (("one", True), ("one", False), ("two", True)):
        (node.project / "lib/kernel.c").write_text(text)
        assert node.start(setup, "copy", "study") == runs
        assert (node.folder / "copy/lib/built").read_text() == text
        assert (os.getcwd(), node.env["VIRTUAL_ENV"]) == (f"{node.folder}/copy/study", f"{os.getcwd()}/.venv")


def test_every_copy_has_the_modes_that_it_sets(node):
    (node.project / "run.sh").touch()
    for _ in range(2):
        node.start("chmod +x *.sh", "copy")
        assert os.access("run.sh", os.X_OK)


def test_the_programs_of_the_python_beneath_see_what_pip_installs(node):
    below = node.folder / "below"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", below], check=True)
    starts = {
        "short": f"#!{below}/bin/python",
        "long": f"#!/bin/sh\n'''exec' \"{below}/bin/python\" \"$0\"\n' '''",
    }
    for name, start in starts.items():
        (below / "bin" / name).write_text(f"{start}\nimport sys; print(sys.prefix, *sys.argv[1:])")
        (below / "bin" / name).chmod(0o755)
    node.start(": pip install what-is-there-already", PATH=f"{below}/bin")
    assert node.environment.endswith("/layer")
    for name in starts:
        printed = subprocess.check_output([name, "a b"], env=node.env, text=True)
        assert printed == f"{node.environment} a b\n"


def test_each_copy_shares_the_environment_and_gets_its_own_of_whatever_else_was_made(node):
    setup = f"{MAKE_VENV}; mkdir out; echo built > out/lib"
    assert node.start(setup, "first")
    (node.folder / "first/out/result").touch()
    assert not node.start(setup, "second")
    second = node.folder / "second"
    assert (os.listdir(second / "out"), (second / "out/lib").read_text()) == (["lib"], "built\n")
    assert (second / ".venv").resolve() == (node.folder / "first/.venv").resolve()
    assert (node.env["VIRTUAL_ENV"], node.env["PATH"].split(":")[0]) == (
        f"{second}/.venv",
        f"{second}/.venv/bin",
    )


def test_what_names_one_copys_path_is_not_given_to_a_copy_elsewhere(node):
    setup = f"{MAKE_VENV}; pwd > .venv/editable.pth"
    assert [node.start(setup, copy) for copy in ("first", "first", "second")] == [True, False, True]


def test_a_copys_own_file_is_never_replaced_by_a_cached_one(node):
    (node.project / "settings").write_text("old\n")
    assert node.start("echo more >> settings", "copy")
    (node.project / "settings").write_text("new\n")
    assert node.start("echo more >> settings", "copy")
    assert (node.folder / "copy/settings").read_text() == "new\nmore\n"


def test_a_lock_file_that_it_updates_in_a_copy_reaches_the_next_copy(node):
    (node.project / "uv.lock").write_text("stale\n")
    assert [node.start("echo fresh > uv.lock", "copy") for _ in range(2)] == [True, False]
    assert (node.folder / "copy/uv.lock").read_text() == "fresh\n"


def test_in_a_shared_folder_it_runs_again_when_what_it_made_is_gone_or_was_made_from_another_lock_file(node):
    setup = f"{MAKE_VENV}; cat uv.lock > built"
    for text, runs in (("one", True), ("one", False), ("two", True), ("one", True)):
        (node.project / "uv.lock").write_text(text)
        assert (node.start(setup), (node.project / "built").read_text()) == (runs, text)
        assert node.env["VIRTUAL_ENV"] == f"{node.project}/.venv"
    shutil.rmtree(node.project / ".venv")
    assert node.start(setup)


def test_its_first_failing_line_fails_it_and_nothing_is_cached(node):
    with pytest.raises(CannotRun) as raised:
        node.start("(exit 3)\ntrue")
    assert (raised.value.reason, "exited with code 3" in raised.value.text) == ("setup_failed", True)
    assert list(node.folder.glob("cache/setups/*/*")) == []


def test_an_entry_that_a_power_cut_may_have_torn_is_built_again(node, monkeypatch):
    assert node.start("true")
    monkeypatch.setattr(processes, "boot_id", lambda: "second boot")
    assert node.start("true")
    (record,) = node.folder.glob("cache/setups/*/*/record-*")
    os.utime(record, (0, 0))  # so the entry was last used long after it was written
    monkeypatch.setattr(processes, "boot_id", lambda: "third boot")
    assert not node.start("true")


def test_a_torn_entry_stays_invalid_if_its_removal_is_cut_short(node, monkeypatch):
    def evicted(entry):
        os.utime(entry)  # as removing one name from it does
        raise KeyboardInterrupt

    assert node.start("true")
    (record,) = node.folder.glob("cache/setups/*/*/record-*")
    for path in (record, record.parent):
        os.utime(path, (0, 0))
    monkeypatch.setattr(processes, "boot_id", lambda: "second boot")
    with monkeypatch.context() as patch:
        patch.setattr(children, "remove", evicted)
        with pytest.raises(KeyboardInterrupt):
            node.start("true")
    assert node.start("true")


@pytest.fixture
def proxy():
    """A proxy that lists only `mirror`, and its PID."""
    before = set(processes.children(os.getpid()))
    made = RegistryProxy(["mirror"])
    (pid,) = set(processes.children(os.getpid())) - before
    yield made, pid
    made.close()
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def test_a_closed_proxy_takes_no_connection_though_its_process_has_yet_to_exit(proxy):
    made, pid = proxy
    os.kill(pid, signal.SIGSTOP)
    port = int(made.open()["http_proxy"].rpartition(":")[2])
    made.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_the_proxy_itself_checks_the_host_that_a_listener_stands_for(proxy):
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        port = proxy[0]._listen(0, f"127.0.0.1:{unlisted.getsockname()[1]}")
        with socket.create_connection(("127.0.0.1", port), 30) as client:
            assert client.recv(1) == b""


@pytest.mark.parametrize(
    ("host", "port", "allowed"),
    [
        *(
            ("pypi.org", 443, True),
            ("PyPI.org", 80, True),
            ("pypi.org", 22, False),
            ("a.pypi.org", 443, False),
        ),
        *(("auth.docker.io", 443, True), ("notdocker.io", 443, False), ("a.docker.io.example", 443, False)),
        *(("mirror", 8080, True), ("mirror", 443, False)),
    ],
)
def test_a_registry_is_a_host_with_the_webs_ports_or_its_own(host, port, allowed):
    assert registry_proxy.allows(["pypi.org", "*.docker.io", "mirror:8080"], host, port) == allowed


@pytest.mark.parametrize(
    ("image", "parts"),
    [
        ("python", ("index.docker.io", "library/python", "latest")),
        ("pytorch/pytorch:2.4.0-cuda12.4", ("index.docker.io", "pytorch/pytorch", "2.4.0-cuda12.4")),
        ("docker.io/python:3.12", ("index.docker.io", "library/python", "3.12")),
        ("localhost:5000/a/b", ("localhost:5000", "a/b", "latest")),
    ],
)
def test_an_images_name_is_read_as_docker_reads_it(image, parts):
    check_environment(None, f"docker://{image}")
    assert image_digests.split(f"docker://{image}") == parts


@pytest.mark.parametrize(
    "image", ["python:3.12", "library://alpine", "docker://", "docker://a b", "docker://a@sha256:../x"]
)
def test_a_name_that_is_no_image_is_refused_with_an_example(image):
    with pytest.raises(ValueError, match=r"write it like docker://python:3\.12"):
        check_environment(None, image)
