"""A claim holds, and reports truthfully, when the node lacks descriptors, its files or a working disk."""

import contextlib
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest

from sublet.host import unix_sockets
from sublet.host.line_socket import LineSocket
from tests.support.cluster import AS_NOBODY, SUBLET, alive, until
from tests.support.needs import need_program, need_root
from tests.support.network import Network

IN_PYTHON = "import sublet\nwith sublet.claim([0], strict=True): print('holding', flush=True); input()"
FORKS_A_WORKER = """
import os, time, sublet
with sublet.claim():
    worker = os.fork() or time.sleep(100)
    input("holding\\n")
print("left", worker, sep="\\n")
"""
CLOSES_DESCRIPTORS = "import os; os.closerange(3, 999); print('holding', flush=True); input()"


def hold_gpu_0(cluster, how):
    if how == "by the command":
        return cluster.hold("--gpu=0")
    if how == "closing its descriptors":
        return cluster.hold("--gpu=0", command=[sys.executable, "-c", CLOSES_DESCRIPTORS])
    if elsewhere := how == "from another network":  # as in a container that has the node's folder
        need_root()
    owner = cluster.spawn(*(["unshare", "--net"] if elsewhere else []), sys.executable, "-c", IN_PYTHON)
    assert owner.stdout.readline() == "holding\n"
    return owner


def assert_holds_until_its_owner_ends(cluster, *owners):
    """A job for both GPUs waits, and starts only after the last owner has gone."""
    job_id = until(lambda: cluster.client.submit(["true"], gpus=2))
    for owner in owners:
        cluster.until_gpu(0, "claimed")
        until(lambda: "claimed" in cluster.client.why(job_id).reason)
        assert not [it for it in cluster.client.job(job_id).attempts if it.started_at]
        assert until(cluster.client.claims)
        owner.kill()
        owner.wait()
    assert until(lambda: cluster.client.wait(job_id)).state == "succeeded"


def restart_executor(cluster):
    before = cluster.signal("executor", signal.SIGKILL)
    until(lambda: (it := cluster.service("executor")).running and it.pid != before)


@contextlib.contextmanager
def idle_connections(cluster, count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(unix_sockets.connect(str(cluster.state / "node"), "owner.sock", 10))
        yield


def test_idle_connections_to_an_executor_with_few_descriptors_end_no_claim_and_keep_out_no_owner(up):
    cluster = up(prefix=["prlimit", "--nofile=256"])
    owner = cluster.hold("--gpu=0")
    _, (pid,) = cluster.start_guest("plain", requeue=False)
    with idle_connections(cluster, 250):
        with cluster.claim([1]) as held:
            assert (held.confirmed, alive(pid)) == (True, False)
        assert_holds_until_its_owner_ends(cluster, owner)


def test_an_executor_with_no_descriptor_at_all_keeps_its_claims_and_evicts_its_guests(shared):
    cluster = shared()
    owner = cluster.hold("--gpu=0")
    job, (pid,) = cluster.start_guest("first_attempt_stays")
    executor = cluster.service("executor").pid
    limits = resource.prlimit(executor, resource.RLIMIT_NOFILE)
    resource.prlimit(executor, resource.RLIMIT_NOFILE, (1, limits[1]))
    assert "cannot look for claims" in cluster.until_ended(job.id).detail
    assert not alive(pid)
    resource.prlimit(executor, resource.RLIMIT_NOFILE, limits)
    assert (cluster.client.wait(job.id).retries_used, cluster.service("executor").pid) == (0, executor)
    assert_holds_until_its_owner_ends(cluster, owner)


@pytest.mark.parametrize(
    "how", ["by the command", "in Python", "closing its descriptors", "from another network"]
)
def test_a_claim_outlasts_the_deletion_of_its_files_and_then_a_restart(shared, how):
    cluster = shared()
    owner = hold_gpu_0(cluster, how)
    node, (claim,) = cluster.state / "node", cluster.client.claims()
    for path in node.glob("claims*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert [cluster.client.run(["sleep", "0.2"]).attempts[0].gpus for _ in range(2)] == [(1,), (1,)]
    assert cluster.client.claims() == [claim]
    until(lambda: (saved := node / "claims.json").exists() and claim.id in saved.read_text())
    restart_executor(cluster)
    until(lambda: cluster.client.claims() == [claim])
    assert_holds_until_its_owner_ends(cluster, owner)


@pytest.mark.parametrize("how", ["by the command", "closing its descriptors", "from another network"])
def test_a_claim_made_on_a_full_disk_outlasts_a_restart(disk, up, how):
    cluster = up(state=disk.path / "state")
    _, (pid,) = cluster.start_guest("plain", gpus=2, requeue=False)
    executor = cluster.service("executor").pid
    disk.fill()
    owner = hold_gpu_0(cluster, how)
    assert not alive(pid)
    os.kill(executor, signal.SIGKILL)
    until(lambda: not alive(executor))
    (claim,) = until(cluster.client.claims)
    disk.make_room()
    # From another network its PID is known only if it was saved, in room that the evicted guest's folder left.
    assert claim.pid in ((0, owner.pid) if how == "from another network" else (owner.pid,))
    assert_holds_until_its_owner_ends(cluster, owner)


@pytest.mark.parametrize("how", ["by the command", "closing its descriptors"])
def test_a_broken_claim_stays_broken_after_a_restart(shared, how):
    cluster = shared()
    hold_gpu_0(cluster, how)
    cluster.client.unclaim(claim_id := cluster.client.claims()[0].id)
    until(
        lambda: re.search(rf'"ended":\[[^]]*"{claim_id}"', (cluster.state / "node/claims.json").read_text())
    )
    restart_executor(cluster)
    assert (cluster.client.run(["true"]).state, cluster.client.claims()) == ("succeeded", [])


@pytest.mark.parametrize("executor", ["running", "killed"])
def test_the_block_ends_a_claim_while_a_forked_worker_lives_on(shared, executor):
    cluster = shared()
    owner = cluster.spawn(sys.executable, "-uc", FORKS_A_WORKER)
    assert owner.stdout.readline() == "holding\n"
    if executor == "killed":
        until(lambda: str(owner.pid) in (cluster.state / "node/claims.json").read_text())
        cluster.keep_down("executor")
    print(file=owner.stdin, flush=True)
    assert owner.stdout.readline() == "left\n"
    cluster.let_recover()
    assert until(lambda: [cluster.client.claims()]) == [[]]
    os.kill(int(owner.stdout.readline()), signal.SIGKILL)


def test_a_claim_runs_none_of_its_owners_fork_handlers():
    program = "import os, sublet; os.register_at_fork(before=lambda: print('forked')); sublet.claim().acquire().release()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, "carrying on" in done.stderr) == (0, "", True)


async def test_catching_up_ends_though_the_peer_never_stops_writing():
    ours, theirs = socket.socketpair()
    lines = []
    link = LineSocket(
        ours, lambda line: len(lines) < 10_000 and (lines.append(line), theirs.send(b"more\n")), lambda: None
    )
    theirs.send(b"first\n")
    link.catch_up()
    assert 0 < len(lines) < 100
    link.close()
    theirs.close()


@pytest.mark.parametrize("executor", ["running", "killed"])
def test_a_claim_on_a_frozen_disk_evicts_and_runs_its_command(disk, up, executor):
    cluster = up(state=disk.path / "state")
    _, (pid,) = cluster.start_guest("plain")
    if executor == "killed":
        cluster.keep_down("executor")
    with disk.frozen():
        owner = cluster.spawn(SUBLET, "claim", "--strict", "--timeout=20", "--", "true")
        until(lambda: owner.poll() is not None, "the claim to return")
        assert (owner.returncode, alive(pid)) == (0, False)


@pytest.mark.parametrize("deleted", ["the sockets and locks", "the whole folder"])
@pytest.mark.parametrize("executor", ["running", "frozen"])
def test_a_strict_claim_waits_for_the_guest_though_the_nodes_files_are_deleted(up, deleted, executor):
    cluster = up()
    _, (pid,) = cluster.start_guest("plain")
    for name in ("sensor", "executor") if executor == "frozen" else ():
        cluster.signal(name, signal.SIGSTOP)
    node = cluster.state / "node"
    if deleted == "the whole folder":
        node.rename(cluster.folder / "gone")
    for path in (*node.glob("*.sock"), *node.glob("*.lock")):
        path.unlink()
    frozen = executor == "frozen"
    # A frozen sensor goes on showing that it saw a guest, so the claim must not say that the GPU is empty.
    done = cluster.sublet("claim", "--strict", f"--timeout={1 if frozen else 60}", "--", "true")
    assert (done.returncode, "a guest or its memory remains" in done.stderr) == (
        (125, True) if frozen else (0, False)
    )
    assert frozen or not alive(pid)


def test_a_users_300_claims_all_hold_and_can_be_listed(shared):
    cluster = shared()
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(cluster.claim([0])) for _ in range(300)]
        assert {it.confirmed for it in held} == {True}
        assert len(cluster.json("claims")) == 300
    assert cluster.client.claims() == []


def test_a_peer_that_never_stops_writing_does_not_hold_up_a_claim(shared):
    cluster = shared()
    _, (pid,) = cluster.start_guest("plain")

    def flood(piece):
        with (
            contextlib.suppress(OSError),
            unix_sockets.connect(str(cluster.state / "node"), "owner.sock", 30) as sock,
        ):
            while True:
                sock.sendall(piece)
        cut_off.append(piece)

    cut_off = []
    for piece in (b"\n" * 4096, b"x" * 4096, b'{"type": "list_claims"}\n' * 200):
        threading.Thread(target=flood, args=(piece,), daemon=True).start()
    with cluster.claim() as held:
        assert (held.confirmed, alive(pid)) == (True, False)
    until(lambda: len(cut_off) == 3, "each to be cut off")


@pytest.fixture
def machine():
    """A network namespace, in which no other test's real GPUs can be found. Its /run is its own too."""
    need_root()
    need_program("ip", "iproute2")
    network = Network(["host"])
    yield network
    network.close()


def as_a_stranger(machine, scratch):
    """Another account, with a home of its own and no variable of Sublet's."""
    (home := scratch / "home").mkdir(mode=0o777, exist_ok=True)
    hide_run = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "-"]
    return [
        *machine.prefix("host"),
        *hide_run,
        *AS_NOBODY,
        "env",
        "-i",
        f"HOME={home}",
        f"PATH={os.environ['PATH']}",
    ]


def test_another_accounts_claim_finds_a_personal_cluster_with_real_gpus(machine, scratch, driver, up):
    cluster = up(gpus=None, env=driver(2).env | {"SUBLET_HEALTH_PULSE": "false"}, host=machine)
    _, (pid,) = cluster.start_guest("plain", gpus=2, requeue=False)
    stranger = as_a_stranger(machine, scratch)
    owner = cluster.hold("--strict", "--gpu=0", prefix=stranger)
    assert not alive(pid)
    assert str(owner.pid) in cluster.sublet("claims", prefix=stranger).stdout
    for _ in range(2):  # the first leaves a folder there, which is still no node
        done = cluster.sublet(
            "claim", "--strict", "--", "true", prefix=[*stranger, f"SUBLET_STATE={scratch}/home/typo"]
        )
        assert (done.returncode, done.stderr) == (0, "")
        (scratch / "home/typo/node/claims").mkdir(parents=True, exist_ok=True)
    cluster.keep_down("executor")
    second = cluster.hold(prefix=stranger)
    cluster.let_recover()
    until(lambda: {claim.pid for claim in cluster.client.claims()} == {owner.pid, second.pid})
    assert_holds_until_its_owner_ends(cluster, owner, second)


def test_a_claim_with_no_variable_leaves_another_accounts_simulated_gpus_alone(machine, scratch, up):
    cluster = up(host=machine)
    _, (pid,) = cluster.start_guest("plain")
    cluster.hold(prefix=as_a_stranger(machine, scratch))
    assert (alive(pid), cluster.client.claims()) == (True, [])


def test_two_sublets_never_lend_the_same_gpu(driver, up):
    env = driver(1).env | {"SUBLET_HEALTH_PULSE": "false"}
    first, second = up(gpus=None, env=env), up(gpus=None, env=env)
    job_id = second.client.submit(["true"])
    second.until_gpu(
        0, "claimed", f"another Sublet on this machine lends it (PID {first.service('executor').pid}"
    )
    assert (first.client.run(["true"]).state, second.client.job(job_id).state) == ("succeeded", "queued")
    first.stop()
    assert second.client.wait(job_id).state == "succeeded"


@pytest.mark.parametrize(
    "said", [b"[]", b'{"type": "claim_ready"}', b"[" * 5000, b'{"type": "denied", "error": "\\u001b[2J"}']
)
def test_whatever_a_node_says_the_owners_command_runs(tmp_path, said):
    with socket.create_server(str(tmp_path / "nowhere/node/owner.sock"), family=socket.AF_UNIX) as server:
        owner = subprocess.Popen([SUBLET, "claim", "--", "echo", "trained"], stdout=-1, stderr=-1, text=True)
        with server.accept()[0] as connection:
            connection.sendall(said + b"\n")
            output, errors = owner.communicate()
    assert (output, "carrying on" in errors, "\x1b" in errors) == ("trained\n", True, False)
