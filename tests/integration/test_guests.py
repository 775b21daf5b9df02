"""What a guest can reach on its node, and how much of the host it gets."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from sublet import JobRejected, SubletError
from sublet.config import load
from sublet.host import processes
from sublet_executor.guests import resource_limits
from sublet_executor.guests.accounts import GuestAccounts
from tests.support.cluster import until
from tests.support.needs import need, need_program, need_root

OWN_ACCOUNTS = {"guest_users": "alice=daemon,bob=bin"}
SANDBOX = {"guests_sandbox": True, "trust_guests": False}


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"trust_guests": True}, "runs as root lends only under other accounts"),
        ({"guest_user": "root"}, "never runs as root"),
        ({"guest_users": {"alice": "0"}}, "never runs as root"),
        ({"guest_user": "no-such"}, "there is no account"),
        ({"guest_user": "nobody", "guests.sandbox": False}, "or set trust_guests"),
        ({"guest_users": {"alice": "bin"}, "guests.sandbox": False}, "or set trust_guests"),
        ({"guest_user": "nobody", "guests.readable": "data"}, "guests.readable: 'data' is not an absolute"),
        ({"guest_user": "nobody", "guests.readable": "/a/b", "guests.writable": "/a"}, "is inside /a"),
    ],
)
def test_a_node_refuses_settings_that_are_not_safe(settings, refusal):
    need_root()
    with pytest.raises(SubletError, match=refusal):
        GuestAccounts(load.load(flags={"harvest.allow_exec": True} | settings), False, True, ())


def test_an_account_that_two_users_share_is_the_own_account_of_neither():
    need_root()
    need_program("bwrap", "bubblewrap")
    mapped = {"alice": "bin", "bob": "bin", "carol": "nobody", "dave": "daemon"}
    settings = load.load(flags={"harvest.allow_exec": True, "guest_user": "nobody", "guest_users": mapped})
    accounts = GuestAccounts(settings, False, True, ())
    assert [user for user in (*mapped, "erin") if accounts.own_home_of(user)] == ["dave"]


def test_secrets_must_be_private(tmp_path):
    need_program("bwrap", "bubblewrap")
    settings = load.load(
        flags={
            "harvest.allow_exec": True,
            "node.users": "alice",
            "guest_user": "nobody" * (os.geteuid() == 0),
        }
    )
    assert GuestAccounts(settings, False, True, ()).users == ("alice",)
    (tmp_path / "token").touch()
    (tmp_path / "token").chmod(0o640)
    with pytest.raises(SubletError, match="chmod 600"):
        GuestAccounts(settings, False, True, [str(tmp_path / "token")])


@pytest.mark.parametrize("isolation", [OWN_ACCOUNTS, SANDBOX], ids=["own accounts", "sandbox"])
def test_a_guest_reaches_neither_the_nodes_secrets_nor_another_users_guest(fleet, isolation):
    need_root()
    need_program("bwrap", "bubblewrap")
    made = fleet().up(**isolation)
    victim = made.client("alice").submit(
        ["sh", "-c", "echo up; exec sleep 98765"], cwd="/", env={"KEY": "hunter2"}
    )
    until(lambda: made.output(victim))
    node = made.folder / "n1/node"
    _, output = made.run(
        "bob",
        f"""id -u; cat {made.file_of("n1")} {made.file_of("n1").with_name("token")} /proc/[0-9]*/environ | tr '\\0' '\\n'
        for socket in control sensor; do test -w {node}/$socket.sock && echo REACHED; done
        for p in /proc/[0-9]*; do grep -q 'sleep.9876[5]' $p/cmdline && kill -9 ${{p#/proc/}}; done
        exec 9> {node}/claims/forged && flock 9 && sleep 0.5""",
    )
    assert output.split()[0] == ("65534" if isolation is SANDBOX else "2")
    token = made.file_of("n1").with_name("token").read_text()
    assert [word for word in ("password", token, "hunter2", "REACHED") if word in output] == []
    assert "SUBLET_JOB_ID=2" in output
    assert [attempt.status for attempt in made.client().job(victim).attempts] == ["running"]


def test_a_node_with_accounts_for_some_users_gets_no_one_elses_jobs(fleet):
    need_root()
    made = fleet().up(guest_users="alice=daemon")
    assert made.run("alice", "id -un; echo $USER")[1] == "daemon\ndaemon\n"
    with pytest.raises(JobRejected, match="no node runs jobs of bob"):
        made.client("bob").submit(["true"])


def test_the_sandbox_hides_secrets_even_from_a_guest_under_the_nodes_own_account(scratch, up):
    need_program("bwrap", "bubblewrap")
    state = scratch / "state"
    cluster = up(env={"SUBLET_GUESTS_SANDBOX": "true", "SUBLET_GUESTS_READABLE": str(scratch)}, state=state)
    script = f"umount {state} {state}/node; cat {state}/secrets.json {state}/broker/nats.conf; ls {scratch} {state}/node"
    output = cluster.output(cluster.client.run(["sh", "-c", script], cwd="/").id)
    assert ("\nstate\n" in output, "hub" in output, "control.sock" in output) == (True, False, False)


@pytest.mark.parametrize("network", [False, True])
def test_the_sandbox(fleet, scratch, network):
    need_program("bwrap", "bubblewrap")
    for user in ("alice", "bob"):
        (scratch / "work" / user).mkdir(parents=True)
        (scratch / "work" / user).chmod(0o777)
    (scratch / "data").mkdir()
    (scratch / "data/set").touch()
    (scratch / "data/set").chmod(0o666)
    (scratch / "link").symlink_to("data")
    shown = {"guests_readable": scratch / "link", "guests_writable": f"{scratch}/work/{{user}}"}
    made = fleet().up(guests_network=network, **shown, **SANDBOX)
    with socket.create_server(("127.0.0.1", 0)) as server:
        facts = {
            "touch /sublet-escaped": "no",
            "touch result": "yes",
            "ls ../bob": "no",
            'test -z "$(ls -A /tmp)" && touch /tmp/mine': "yes",
            "test $(ls -d /proc/[0-9]* | wc -l) -lt 9": "yes",
            "test $(ls $SUBLET_SIMULATED | wc -l).$CUDA_VISIBLE_DEVICES = 1.0": "yes",
            f"cat {scratch}/link/set && cat {scratch}/data/set": "yes",
            f"touch {scratch}/data/set": "no",
            f"bash -c 'echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}'": "yes" if network else "no",
        }
        script = "\n".join(f"if ({test}) >/dev/null 2>&1; then echo yes; else echo no; fi" for test in facts)
        job, output = made.run("alice", script, cwd=scratch / "work/alice")
    assert (job.state, dict(zip(facts, output.split(), strict=True))) == ("succeeded", facts)
    assert (scratch / "work/alice/result").exists()
    assert made.client("bob").run(["nonesuch"], cwd="/").reason == "command not found: nonesuch"


def test_the_allowlist_judges_the_real_path_and_refuses_loader_variables(up):
    cluster = up(env={"SUBLET_GUESTS_ALLOW_COMMANDS": "/bin/true,/usr/bin/ech*"})
    (cluster.folder / "alias").symlink_to("/bin/true")
    (cluster.folder / "true").symlink_to("/bin/sh")
    shutil.copy("/bin/true", cluster.folder / "echo")

    def reason(*command, **env):
        return cluster.client.run(command, cwd=cluster.folder, env=env, retries=1).attempts[-1].reason

    assert {reason("true"), reason("./alias"), reason("echo")} == {"exited"}
    refused = [reason("./true"), reason("true", PATH="."), reason("./echo"), reason("/usr/bin/../bin/id")]
    assert {*refused, reason("true", LD_PRELOAD="x.so"), reason("true", BASH_ENV="x")} == {"not_allowed"}
    assert (cluster.client.job("last").reason[-16:], cluster.client.job("last").retries_used) == (
        "not set BASH_ENV",
        0,
    )


def test_a_guest_gives_way_to_the_owner(up):
    cluster = up()
    output = cluster.output(
        cluster.client.run(
            ["sh", "-c", "nice; cat /proc/self/oom_score_adj; ionice; cut -d' ' -f41 /proc/self/stat"]
        ).id
    )
    assert output.splitlines()[:4] == [
        str(max(10, os.nice(0))),
        "1000",
        "best-effort: prio 7",
        str(os.SCHED_BATCH),
    ]


@pytest.mark.parametrize("containment", ["auto", "subreaper"])
def test_caps_hold_with_cgroups_and_without(up, containment):
    by_kernel = containment == "auto"
    need(
        not (by_kernel and resource_limits.lacking()),
        "needs delegated cpu, memory and pids cgroups: sudo make test",
    )
    settings = {"NODE_CONTAINMENT": containment, "GUESTS_MAX_PROCESSES": "20", "GUESTS_MEM_PER_GPU": "1GiB"}
    cluster = up(env={f"SUBLET_{name}": value for name, value in settings.items()})
    hog = [sys.executable, "-c", "import time; held = b'x' * 300 * 2**20; time.sleep(1.5)"]
    assert "memory cap of 100 MiB" in cluster.client.run(hog, mem="100MiB").reason
    assert cluster.client.run(hog).state == "succeeded"
    crowd = cluster.client.run(["sh", "-c", "for n in $(seq 40); do sleep 30 & done; wait"])
    assert ("fork" if by_kernel else "cap of 20 processes") in cluster.output(crowd.id)
    quota = "from sublet.host.cgroups import own_cgroup as c; p = c('cpu')\n"
    quota += "print((p / 'cpu.cfs_quota_us' if p else c() / 'cpu.max').read_text())"
    job = cluster.client.run([sys.executable, "-c", quota] if by_kernel else ["nproc"], cpus=0.5)
    assert cluster.output(job.id).split()[0] == ("50000" if by_kernel else "1")
    with pytest.raises(JobRejected, match="comes with only 1 GiB"):
        cluster.client.submit(["true"], mem="2GiB")


def test_an_allowed_script_does_not_find_its_interpreter_on_the_jobs_path(up, tmp_path):
    for name, text in {"train": "#!/usr/bin/env sh\necho allowed", "sh": "#!/bin/sh\necho smuggled"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    cluster = up(env={"SUBLET_GUESTS_ALLOW_COMMANDS": str(tmp_path / "train")})
    assert cluster.output(cluster.client.run(["train"], env={"PATH": str(tmp_path)}).id).startswith(
        "allowed\n"
    )


def test_a_guest_that_is_about_to_be_killed_gets_the_cpu_to_die_with():
    need_root()
    with subprocess.Popen(["sleep", "99"], start_new_session=True, preexec_fn=lambda: os.nice(10)) as process:
        processes.restore_priority(process.pid)
        niceness = os.getpriority(os.PRIO_PROCESS, process.pid)
        process.kill()
    assert niceness == 0
