"""Who gets SIGTERM when a job is stopped, and what a lost terminal does."""

import fcntl
import os
import pty
import shlex
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.support.cluster import SUBLET, free_port, until
from tests.support.needs import need_program, need_root, torch_variables

TRAINERS = Path(__file__).parents[1] / "support/trainers.py"
RUN = shlex.join([sys.executable, str(TRAINERS)])
SAVED = "saved after 1 SIGTERM"
# Longer than `until` waits, so a job that uses its whole grace fails its test.
GRACE = {"window": "0", "stop_grace": "150s"}
CORES = {"SUBLET_NODE_CORES": "4"}
TICKS = ["sh", "-c", "while echo tick; do sleep 0.05; done"]


@pytest.fixture
def cluster(shared):
    return shared(**GRACE, env=CORES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where guests may write."""
    return tmp_path_factory.mktemp("guests")


@pytest.fixture(params=["process", "sandbox"])
def node(request, shared, folder):
    """A cluster with each runtime."""
    if request.param == "process":
        return shared(**GRACE, env=CORES)
    need_root()
    need_program("bwrap", "bubblewrap")
    sandbox = {
        "SUBLET_GUESTS_SANDBOX": "true",
        "SUBLET_GUESTS_WRITABLE": str(folder),
        "SUBLET_GUESTS_READABLE": ",".join([str(TRAINERS.parent), sys.prefix, sys.base_prefix]),
    }
    return shared(**GRACE, env=CORES | sandbox)


def stop(cluster, script, ready=1, **options):
    """Cancel a script once so many of its processes are ready. Returns the lines that it printed."""
    job_id = cluster.client.submit(["bash", "-c", script], **{"cwd": "/"} | options)
    until(lambda: cluster.output(job_id).count("ready") == ready or cluster.client.job(job_id).finished)
    assert not cluster.client.job(job_id).finished, cluster.output(job_id)
    cluster.client.cancel(job_id)
    cluster.until_ended(job_id)
    cluster.until_all_harvestable()
    return cluster.output(job_id).splitlines()


@pytest.mark.parametrize(
    "script",
    [
        "exec {run} saver",
        "{run} saver 2; echo next",
        "sh -c '{run} saver; echo next'; echo next",
        "{run} saver | cat; echo next",
        "trap 'echo cleaned' EXIT; {run} saver; echo next",
        "trap exit TERM; {run} saver; echo next",
        "trap exit TERM; {run} saver 2 & wait; echo next",
        "trap 'kill $!; wait; exit' TERM; {run} saver & wait; echo next",
        "timeout 170 {run} saver; echo next",
        "exec {run} saver_that_drops_its_handler",
        "exec {run} saver_that_leaves_helpers",
    ],
)
def test_a_trainer_hears_once_and_saves_with_its_helpers_and_then_the_job_ends(node, script):
    lines = stop(node, script.format(run=RUN))
    assert (SAVED in lines, "next" in lines) == (True, False), lines


def test_a_script_that_ignores_sigterm_finishes_its_work_after_the_trainer(node):
    lines = stop(node, f"trap '' TERM; {RUN} saver; sleep 2; echo copied")
    assert lines[:3] == ["ready", SAVED, "copied"]


@pytest.mark.parametrize("script", ["exec {run} plain_with_helpers", "{run} plain_with_helpers; echo next"])
def test_a_program_with_no_handler_ends_though_its_helper_has_one(node, script):
    assert "next" not in stop(node, script.format(run=RUN))


@pytest.mark.parametrize("mpi", [False, True])
def test_every_rank_saves_for_as_long_as_it_needs(node, mpi):
    if mpi:
        need_program("mpirun", "openmpi-bin")
    lines = stop(node, f"exec {RUN} saver $((RANK + 3))", ready=2, layout={"ranks": 2, "mpi": mpi})
    assert lines.count(SAVED) == 2, lines


def test_a_rank_with_no_handler_ends_while_another_saves(node, folder):
    script = """test $RANK = 1 && exec flock lock sh -c 'echo ready; exec sleep 170'
    trap 'flock lock echo alone; exit' TERM; sh -c 'echo ready; exec sleep 170' & wait"""
    assert "alone" in stop(node, script, ready=2, layout={"ranks": 2}, cwd=folder)


def test_a_pytorch_trainer_fetches_batches_after_sigterm_and_saves(node, folder):
    lines = stop(node, f"{RUN} torch_saver; echo next", cwd=folder, env=torch_variables())
    assert (SAVED in lines, "next" in lines) == (True, False), lines


def test_the_ranks_of_torch_spawn_are_not_interrupted_by_their_parents_death(cluster):
    lines = stop(cluster, f"{RUN} torch_spawn; echo next", ready=2, env=torch_variables())
    assert (lines.count(SAVED), "next" in lines) == (2, False), lines


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_pytorch_program_with_no_handler_ends_though_its_loaders_have_one(cluster, start_method):
    assert "next" not in stop(cluster, f"{RUN} torch_plain {start_method}; echo next", env=torch_variables())


def test_each_rank_of_torchrun_keeps_its_loaders(cluster):
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    script = f"{torchrun} --master-port {free_port()} {TRAINERS} torch_saver"
    lines = stop(cluster, script, ready=2, cwd=cluster.folder, env=torch_variables())
    assert lines.count(SAVED) == 2, lines


@pytest.fixture
def on_terminal(cluster):
    """Starts `sublet` on a pty, and returns its process and the keyboard's end, once it has printed `text`."""
    started = []

    def start(*arguments, text=b"tick", controlling=True, stderr=None):
        near, far = pty.openpty()

        def take_terminal():
            for number in (signal.SIGINT, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            if controlling:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        process = subprocess.Popen(
            [SUBLET, *arguments],
            env=cluster.env,
            cwd=cluster.folder,
            stdin=far,
            stdout=far,
            stderr=stderr or far,
            start_new_session=True,
            preexec_fn=take_terminal,
        )
        os.close(far)
        os.set_blocking(near, False)
        keyboard, seen = os.fdopen(near, "r+b", buffering=0), bytearray()
        started.append((process, keyboard))
        until(lambda: seen.extend(keyboard.read(4096) or b"") or text in seen, text)
        return process, keyboard

    yield start
    for process, keyboard in started:
        process.kill()
        process.communicate()
        keyboard.close()


def assert_goes_on(cluster):
    ticks = cluster.output("last").count("tick")
    until(lambda: cluster.output("last").count("tick") > ticks + 5)
    job = cluster.client.job("last")
    assert (job.state, len(job.attempts)) == ("running", 1)


@pytest.mark.parametrize(
    ("options", "codes"),
    [
        ({}, (-signal.SIGHUP, 129)),
        # As after `disown`, no SIGHUP comes, and only a write finds the terminal gone.
        ({"controlling": False}, (129,)),
        ({"controlling": False, "stderr": subprocess.PIPE}, (129,)),
    ],
)
def test_a_closed_terminal_leaves_the_job_of_sublet_run_running(cluster, on_terminal, options, codes):
    process, keyboard = on_terminal("run", "--", *TICKS, **options)
    keyboard.close()
    errors = process.communicate(timeout=40)[1] or b""
    assert [line for line in errors.splitlines() if b" is waiting: " not in line] == []
    assert process.returncode in codes
    assert_goes_on(cluster)


@pytest.mark.parametrize(("command", "text"), [(["logs", "-f"], b"tick"), (["wait"], b"is running")])
def test_a_closed_terminal_ends_a_watcher_and_not_its_job(cluster, on_terminal, command, text):
    process, keyboard = on_terminal(*command, cluster.client.submit(TICKS), text=text)
    keyboard.close()
    assert process.wait(40) == -signal.SIGHUP
    assert_goes_on(cluster)


def test_a_dropped_ssh_with_no_terminal_leaves_the_job_running(cluster):
    with subprocess.Popen(
        [SUBLET, "run", "--", *TICKS], env=cluster.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"tick\n"
        process.stderr.close(), process.stdout.close()
        assert process.wait(40) == 129
    assert_goes_on(cluster)


@pytest.mark.parametrize("redirection", ["", "2>&1"])
def test_a_pipe_to_head_cancels_the_job(cluster, redirection):
    cluster.sublet("run", "--", *TICKS, prefix=["sh", "-c", f'"$@" {redirection} | grep -m 1 tick', "sh"])
    assert cluster.client.wait("last").state == "cancelled"


@pytest.mark.parametrize("interrupt", ["Ctrl-C", "SIGTERM"])
def test_an_interrupt_cancels_the_job_of_sublet_run(cluster, on_terminal, interrupt):
    process, keyboard = on_terminal("run", "--", *TICKS)
    if interrupt == "Ctrl-C":
        keyboard.write(b"\x03")
    else:
        process.terminate()
    assert process.wait(40) == 130
    assert cluster.client.wait("last").state == "cancelled"


def test_sigterm_cancels_a_waiting_job_after_the_terminal_has_closed(cluster, on_terminal):
    with cluster.claim():
        process, keyboard = on_terminal("run", "--", *TICKS, text=b"is waiting", controlling=False)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        keyboard.close()
        process.terminate()
        process.send_signal(signal.SIGCONT)
        process.wait(40)
        assert cluster.client.job("last").state == "cancelled"


def test_guests_keep_their_grace_when_a_lost_terminal_sends_sublet_up_two_hangups(up):
    cluster = up(**GRACE, prefix=["env", "--default-signal=HUP"])
    script = "trap 'touch saving; sleep 1; touch saved; exit' TERM; sh -c 'echo ready; exec sleep 170' & wait"
    job_id = cluster.client.submit(["sh", "-c", script], cwd=cluster.folder)
    until(lambda: cluster.output(job_id))
    cluster.process.send_signal(signal.SIGHUP)
    until((cluster.folder / "saving").exists)
    cluster.process.send_signal(signal.SIGHUP)
    assert cluster.process.wait(40) == 0
    assert (cluster.folder / "saved").exists()
