"""An owner's claim: how long it holds, who may make one, and that it never breaks a training job."""

import json
import os
import pwd
import subprocess
import sys
import time

import sublet
from sublet.host import unix_sockets
from tests.support.cluster import AS_NOBODY, NOBODY, SUBLET, alive, until
from tests.support.needs import need_root


def test_a_claim_is_listed_keeps_guests_off_and_ends_with_its_owners_sigkill(shared):
    cluster = shared()
    owner = cluster.hold()
    job_id = cluster.client.submit(["true"])
    (listed,) = cluster.json("claims")
    assert (listed["pid"], listed["gpus"], listed["user"]) == (
        owner.pid,
        [0, 1],
        pwd.getpwuid(os.getuid()).pw_name,
    )
    until(lambda: f"is claimed by {listed['user']} (PID {owner.pid})" in cluster.client.why(job_id).reason)
    killed_at = time.time()
    owner.kill()
    assert cluster.client.wait(job_id).attempts[0].started_at > killed_at
    assert cluster.client.claims() == []
    until(lambda: not os.listdir(cluster.state / "node/claims"))


def test_the_command_takes_the_claims_place_with_its_own_exit_code_and_signals(shared):
    cluster = shared()
    done = cluster.sublet("claim", "--gpu=0", "--", "sh", "-c", "yes | head -1; exit 9")
    assert (done.returncode, done.stdout, done.stderr) == (9, "y\n", "")
    missing = cluster.sublet("claim", "no-such-trainer")
    assert (missing.returncode, missing.stderr) == (127, "sublet: command not found: no-such-trainer\n")


def test_a_claim_holds_for_a_command_that_closes_its_descriptors(shared):
    cluster = shared()
    cluster.hold(
        command=[sys.executable, "-uc", "import os; os.closerange(3, 999); print('holding'); input()"],
    )
    assert len(cluster.client.claims()) == 1


def test_gpus_are_numbered_as_the_caller_sees_them(up):
    cluster = up(gpus=3)
    cluster.hold("--gpu", "0", env={"CUDA_VISIBLE_DEVICES": "2,1"})
    assert [claim.gpus for claim in cluster.client.claims()] == [(2,)]
    in_slurm = cluster.hold("--gpu", "0", env={"SLURM_JOB_ID": "5"})
    assert "claimed every GPU in reach" in in_slurm.stderr.readline()
    assert cluster.client.claims()[1].gpus == (0, 1, 2)


def test_the_block_ends_the_claim_but_a_forked_worker_leaving_it_does_not(shared):
    cluster = shared()
    program = """if True:
        import os, sys, sublet
        with sublet.claim(gpus=[1]):
            if os.fork() == 0:
                sys.exit()
            os.wait()
            print("holding", flush=True)
            input()
        print("left", flush=True)
        input()
    """
    owner = cluster.spawn(sys.executable, "-c", program)
    assert (owner.stdout.readline(), [it.gpus for it in cluster.client.claims()]) == ("holding\n", [(1,)])
    print(file=owner.stdin, flush=True)
    assert (owner.stdout.readline(), cluster.client.claims()) == ("left\n", [])


def test_with_no_sublet_a_claim_warns_and_carries_on_even_if_strict(capsys):
    done = subprocess.run(
        [SUBLET, "claim", "--strict", "--", "echo", "trained"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, "carrying on" in done.stderr) == (0, "trained\n", True)
    with sublet.claim() as held:
        assert (held.confirmed, "carrying on" in capsys.readouterr().err) == (False, True)


def test_a_claim_made_while_the_executor_is_down_still_counts(shared):
    cluster = shared()
    cluster.keep_down("executor")
    owner = cluster.hold("--gpu", "0")
    cluster.let_recover()
    cluster.until_gpu(0, "claimed", f"PID {owner.pid}")
    assert [cluster.client.run(["true"]).attempts[0].gpus for _ in range(3)] == [(1,)] * 3


def test_a_claim_that_has_no_marker_holds_by_its_connection(shared):
    cluster = shared()
    _, (pid,) = cluster.start_guest("plain")
    with unix_sockets.connect(str(cluster.state / "node"), "owner.sock", 10) as sock:
        sock.sendall(b'{"type": "take_claim", "id": "bare", "pid": 1}\n')
        until(lambda: b"claim_ready" in sock.recv(4096))
        assert (alive(pid), [claim.id for claim in cluster.client.claims()]) == (False, ["bare"])
    assert cluster.client.claims() == []


def test_a_guests_own_claim_does_nothing(shared):
    cluster = shared()
    _, (bystander,) = cluster.start_guest("plain")
    job = cluster.client.run([SUBLET, "claim", "--strict", "--gpu", "0,1", "--", "sleep", "0.5"])
    assert ([attempt.status for attempt in job.attempts], alive(bystander)) == (["released"], True)


def test_an_admin_can_break_a_claim(shared):
    cluster = shared()
    owner = cluster.hold()
    assert cluster.json("unclaim", cluster.client.claims()[0].id)["pid"] == owner.pid
    assert (cluster.client.run(["true"]).state, alive(owner.pid)) == ("succeeded", True)
    assert "there is no claim 'nope'" in cluster.sublet("unclaim", "nope").stderr


def test_only_listed_owners_may_claim_and_only_admins_may_break_anothers(up):
    need_root()
    cluster = up(owners="daemon")
    job, (pid,) = cluster.start_guest("plain")
    stranger = cluster.hold(prefix=AS_NOBODY)
    assert f"UID {NOBODY} may not claim GPUs here" in stranger.stderr.readline()
    assert (cluster.client.claims(), alive(pid)) == ([], True)
    cluster.hold(prefix=[word.replace(str(NOBODY), "1") for word in AS_NOBODY])
    (claim,) = cluster.client.claims()
    assert (claim.gpus, cluster.until_ended(job.id).owner_signal) == ((0, 1), "claim")
    assert "only root" in cluster.sublet("unclaim", claim.id, prefix=AS_NOBODY).stderr
    assert cluster.client.claims()[0].user == "daemon"


def test_bad_claim_files_and_bad_lines_on_the_owners_socket_do_no_harm(up):
    cluster = up()
    claims = cluster.state / "node/claims"
    os.mkfifo(claims / "pipe")
    (claims / "folder").mkdir()
    (claims / "text").write_text("not a claim")
    with (
        unix_sockets.connect(str(claims.parent), "owner.sock", 10) as sock,
        sock.makefile("rb") as replies,
    ):
        for line in (b"\xff", b'{"type": "take_claim", "id": "../../secrets.json", "pid": 1}'):
            sock.sendall(line + b"\n")
            assert json.loads(replies.readline())["type"] == "denied"
    assert (cluster.client.claims(), cluster.client.run(["true"]).state) == ([], "succeeded")


def test_the_claim_command_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", SUBLET, "claim", "--", "true"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    heavy = {"asyncio", "nats", "msgspec", "cyclopts", "logging", "dataclasses"}
    assert ("sublet.owner.claim" in imported, imported & heavy) == (True, set())
