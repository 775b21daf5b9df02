"""Debian's Slurm, running the scripts of deploy/slurm, beside a real Sublet."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from sublet_slurm import conf
from tests.support.cluster import NOBODY, SUBLET, alive, until
from tests.support.slurm import DEPLOY, NODE, PREEMPTING, Slurm, configure, follow_manual, install_hooks

NO_PULSES = {"SUBLET_HEALTH_PULSE": "false"}
QUICK_CHECKS = NO_PULSES | {"SUBLET_HEALTH_POLL": "0.05"}
STILL_ALIVE = 'for pid; do kill -0 "$pid" 2>/dev/null && echo "$pid"; done; echo; exec cat'


@pytest.fixture
def slurm_for(scratch):
    with ExitStack() as stack:
        yield lambda state, **options: stack.enter_context(Slurm(scratch / "slurm", state, **options))


def fill(cluster, count):
    """A guest on every GPU. Returns their jobs and PIDs, by GPU."""
    guests = [cluster.start_guest("plain") for _ in range(count)]
    return {job.attempts[0].gpus[0]: (job.id, pid) for job, (pid,) in guests}


def claimed(cluster):
    return sorted(claim.gpus for claim in cluster.client.claims())


def finish(job):
    assert (job.communicate(), job.returncode) == (("", None), 0)


def test_a_job_starts_with_exactly_its_gpus_free_of_guests_and_they_are_lent_again(up, slurm_for):
    cluster = up(gpus=4)
    slurm = slurm_for(cluster.state)
    first = slurm.srun("--gres=gpu:1")
    guests = fill(cluster, 3)
    pids = [pid for _, pid in guests.values()]
    finish(slurm.srun())
    assert (claimed(cluster), all(map(alive, pids))) == ([(0,)], True)

    job = slurm.srun("--gres=gpu:2", command=["sh", "-c", STILL_ALIVE, "sh", *pids])
    assert (job.gpus, list(iter(job.stdout.readline, "\n"))) == ("1,2", [f"{guests[3][1]}\n"])
    cluster.until_gpu(2, "claimed", f"claimed by Slurm job {job.job_id}")
    holders = [claim.pid for claim in cluster.client.claims()]

    finish(job)
    again = [
        cluster.until_job(guests[index][0], lambda it: it.attempts[1:] and it.state == "running")
        for index in (1, 2)
    ]
    assert (sorted(it.attempts[1].gpus for it in again), claimed(cluster)) == ([(1,), (2,)], [(0,)])
    finish(first)
    until(lambda: not any(map(alive, holders)))
    assert (alive(guests[3][1]), slurm.said()) == (True, "")


def test_a_site_keeps_its_own_scripts_and_flags(up, slurm_for, scratch):
    cluster = up(env=NO_PULSES)
    own = {name: scratch / name for name in ("Prolog", "Epilog", "HealthCheckProgram")}
    for script in own.values():
        script.write_text(f"#!/bin/sh\ntouch {script}.ran\n")
        script.chmod(0o755)
    slurm = slurm_for(
        cluster.state, gpus=2, settings=own | {"PrologFlags": "Serial", "HealthCheckInterval": 1}
    )
    slurm.run("salloc", "--no-shell", "--gres=gpu:1")
    until(lambda: claimed(cluster) == [(0,)])
    slurm.run("scancel", 1)
    until(lambda: not claimed(cluster))
    cluster.client.quarantine(gpus=[1])
    until(lambda: "drain" in slurm.node()[0])
    until(lambda: all(script.with_suffix(".ran").exists() for script in own.values()))
    assert "Alloc,Serial" in slurm.run("scontrol", "show", "config")

    # A login node has this slurm.conf, and none of Sublet's files.
    slurm.hooks.rename(scratch / "elsewhere")
    assert "is UP" in slurm.run("timeout", 10, "scontrol", "ping")


@pytest.mark.cluster
def test_the_lines_to_paste_are_the_manuals_and_leave_a_sites_prolog_flags_alone(slurm_for):
    """slurmctld reads `Contain` here, but no job runs, since that would take cgroups."""
    lines = [it for it in (DEPLOY / "slurm.conf").read_text().splitlines() if not it.startswith("#")]
    slurm = slurm_for(
        None, settings={"PrologFlags": "Contain"}, lines=[*lines, "PartitionName=main Nodes=ALL"]
    )
    assert "Alloc,Contain" in slurm.run("scontrol", "show", "config")
    assert set(lines) < {f"{name}={value}" for name, value in follow_manual({}, "/etc/slurm/sublet").items()}


def test_slurms_index_the_minor_number_and_nvmls_index_may_all_differ(up, driver, slurm_for, scratch):
    """PrincetonUniversity/jobstats#34"""
    nvml = driver(3)
    for index, minor in enumerate((1, 2, 0)):
        nvml.set(index, minor=minor)
    cluster = up(gpus=None, env=nvml.env | NO_PULSES, lend_in_pid_namespace=True)
    slurm = slurm_for(cluster.state, gpus=3, files={"gres.conf": "Name=gpu File={dev}/nvidia[2,0,1]"})
    cluster.until_all_harvestable()

    # The job's CUDA_VISIBLE_DEVICES=0 is GPU 0, though Slurm thinks that it gave /dev/nvidia2, which is GPU 1.
    job = slurm.srun("--gres=gpu:1")
    assert (job.gpus, claimed(cluster)) == ("0", [(0, 1)])
    assert "set ConstrainDevices=yes" in slurm.said()
    finish(job)
    until(lambda: not claimed(cluster))

    # Only the prolog is told that jobs are confined, since slurmd would make cgroups all over the machine.
    for name, text in {
        "slurm.conf": f"Include {slurm.folder}/slurm.conf\nTaskPlugin=task/cgroup",
        "gres.conf": f"Include {slurm.folder}/gres.conf",
        "cgroup.conf": "ConstrainDevices=yes",
    }.items():
        (scratch / name).write_text(text)
    configure(slurm.hooks, SLURM_CONF=scratch / "slurm.conf")
    guests = fill(cluster, 3)
    for gpus, spared in (("0", [0, 2]), ("1", [0]), ("2", [])):
        assert slurm.srun("--gres=gpu:1").gpus == gpus
        assert sorted(index for index, (_, pid) in guests.items() if alive(pid)) == spared


@pytest.mark.parametrize(
    ("gres", "lines"),
    [
        (
            "gpu:3",
            [
                "File={dev}/nvidia11",
                "NodeName=node[2-3] Name=gpu File={dev}/nvidia0",
                "File={dev}/nvidia[10,2,1]",
            ],
        ),
        (
            "gpu:b:1,gpu:a:2",
            [f"Type={kind} File={{dev}}/nvidia{minor}" for kind, minor in ("a3", "b1", "a0", "b2")],
        ),
    ],
)
@pytest.mark.cluster
def test_the_prolog_lists_the_device_files_in_the_order_that_slurmd_does(slurm_for, monkeypatch, gres, lines):
    text = "\n".join(line if "Name=" in line else f"Name=gpu {line}" for line in lines)
    slurm = slurm_for(
        None,
        gpus=12,
        gres=gres,
        settings={"DebugFlags": "Gres", "SlurmdDebug": "debug"},
        files={"gres.conf": text},
    )
    log = (slurm.folder / "slurmd.out").read_text()
    slurms = [int(it.partition("(")[0]) for it in log.split("gpu device number ")[1:]]
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    assert (conf.numbering(NODE)["files"], len(slurms)) == (slurms, 3)


def test_jobs_run_while_sublet_is_down_and_their_claims_count_when_it_is_back(up, slurm_for):
    cluster = up(env=NO_PULSES)
    slurm = slurm_for(cluster.state, gpus=2)
    cluster.stop()
    slurm.srun("--gres=gpu:1")
    finish(slurm.srun("--gres=gpu:1"))
    slurm.check_health()
    assert "drain" not in slurm.node()[0]
    assert "prolog of job 1: sublet: no Sublet node answers" in slurm.said()
    cluster.start()
    assert (cluster.client.run(["true"]).attempts[0].gpus, claimed(cluster)) == ((1,), [(0,)])

    # Frozen, with a guest on the GPU: the job starts all the same.
    cluster.start_guest("plain")
    configure(slurm.hooks, SUBLET_SLURM_WAIT_SECONDS=2)
    cluster.signal("executor", signal.SIGSTOP)
    job = slurm.srun("--gres=gpu:1")
    cluster.signal("executor", signal.SIGCONT)
    cluster.until_gpu(1, "claimed", f"Slurm job {job.job_id}")
    assert "drain" not in slurm.node()[0]


def test_a_missed_epilog_holds_the_gpu_only_until_slurm_says_that_the_job_is_over(up, slurm_for):
    cluster = up(env=NO_PULSES)
    slurm = slurm_for(cluster.state, gpus=2, settings={"Epilog": None})
    configure(slurm.hooks, SUBLET_SLURM_ASK_EVERY="0.1s")
    broken, asked = slurm.hooks / "bin/squeue", slurm.hooks / "asked"
    asked.touch()
    broken.write_text(f"#!/bin/sh\necho >> {asked}; exit 1\n")
    broken.chmod(0o755)
    # An allocation with no process in it must keep its GPU.
    slurm.run("salloc", "--no-shell", "--gres=gpu:1")
    finish(slurm.srun("--gres=gpu:1"))
    failures = len(asked.read_text())
    until(lambda: len(asked.read_text()) > failures + 4)
    assert claimed(cluster) == [(0,), (1,)]
    broken.unlink()
    assert (cluster.client.run(["true"]).attempts[0].gpus, claimed(cluster)) == ((1,), [(0,)])


def test_by_option_an_idle_allocation_is_lent_until_its_job_uses_it(up, slurm_for):
    cluster = up(gpus=1, env=NO_PULSES)
    slurm = slurm_for(cluster.state, gpus=1)
    configure(slurm.hooks, SUBLET_SLURM_LEND_IDLE_AFTER="0.2s")
    _, (before,) = cluster.start_guest("plain", requeue=False)
    job = slurm.srun(
        "--gres=gpu:1",
        f"--export=SUBLET_STATE={cluster.state},PATH",
        command=["sh", "-c", 'read line; exec "$0" occupy -- cat', SUBLET],
    )
    assert not alive(before)
    guest, _ = cluster.start_guest("plain")
    print(file=job.stdin, flush=True)
    assert cluster.until_ended(guest.id).owner_signal == "cuda_init"
    finish(job)


def test_a_job_can_lend_its_own_gpu_for_a_pause(up, slurm_for):
    cluster = up(window="1h", env=NO_PULSES)
    slurm = slurm_for(cluster.state, gpus=2)
    uuids = [cluster.until_gpu(index, "idle").uuid for index in (0, 1)]
    slurm.srun("--gres=gpu:1")
    program = f"import sublet\nwith sublet.lend({uuids}, state={str(cluster.state)!r}): input()\ninput()"
    job = slurm.srun("--gres=gpu:1", command=[sys.executable, "-c", program])
    guest, _ = cluster.start_guest("plain")
    assert (guest.attempts[0].gpus, cluster.client.gpus()[0].state) == ((1,), "claimed")
    print(file=job.stdin, flush=True)
    assert cluster.until_ended(guest.id).reason == "owner_resumed"
    cluster.until_gpu(1, "claimed", f"Slurm job {job.job_id}")


def test_a_job_that_preempts_another_takes_over_its_claim(up, slurm_for):
    cluster = up(gpus=1, env=NO_PULSES)
    slurm = slurm_for(cluster.state, gpus=1, **PREEMPTING)
    victim = slurm.srun("--partition=guest", "--gres=gpu:1", f"--uid={NOBODY}")
    job = slurm.srun("--gres=gpu:1")
    assert victim.wait() != 0
    assert [claim.id.partition("x")[0] for claim in cluster.client.claims()] == [f"slurm{job.job_id}"]


def until_faulty(cluster, index):
    until(lambda: cluster.client.gpus()[index].health.faults, f"a fault on GPU {index}")


def test_the_health_check_drains_with_the_reason_and_resumes_only_what_it_drained(up, slurm_for):
    cluster = up(env=QUICK_CHECKS)
    slurm = slurm_for(
        cluster.state, gpus=2, settings={"HealthCheckInterval": 1, "HealthCheckNodeState": "ANY"}
    )
    assert (
        cluster.sublet(
            "quarantine", "set", "--gpu", 1, "--reason", 'fan | "$(reboot)"; State=DOWN'
        ).returncode
        == 0
    )
    until(lambda: slurm.node()[0] == "idle+drain", "slurmd to run the health check")
    assert slurm.node()[1].startswith("sublet: manual on GPU 1: manual: ")
    assert 'fan | "$(reboot)"; State=DOWN' in slurm.node()[1]

    # With nobody to ask, the drain stands.
    cluster.stop()
    slurm.check_health()
    assert slurm.node()[0] == "idle+drain"
    assert "health-check: sublet: no Sublet node answers" in slurm.said()
    cluster.start()
    until(lambda: cluster.sublet("quarantine", "clear", "--gpu", 1).returncode == 0)
    until(lambda: slurm.node() == ("idle", "none"), "the node to be resumed")
    finish(slurm.srun("--gres=gpu:2"))


def test_an_admins_drain_is_left_alone_and_one_threshold_cannot_drain_the_cluster(up, slurm_for):
    cluster = up(env=QUICK_CHECKS | {"SUBLET_HEALTH_COOL_DOWN": "0"})
    # The other nodes are only names, and their checks ask the same sensor.
    lines = ["NodeName=node[2-4] NodeAddr=127.0.0.1 Port=7002-7004 Gres=gpu:2", "PartitionName=all Nodes=ALL"]
    slurm = slurm_for(cluster.state, gpus=2, lines=lines, settings={"HealthCheckInterval": 0})

    def check(name):
        env = [f"SUBLET_STATE={cluster.state}", f"SLURMD_NODENAME={name}"]
        return json.loads(slurm.run("env", *env, SUBLET, "slurm", "health-check", "--json"))["action"]

    slurm.run("scontrol", "update", f"NodeName={NODE}", "State=DRAIN", "Reason=new fans")
    cluster.until_all_harvestable()
    assert check(NODE) == "none"
    cluster.sublet("impair", "--gpu", 0, "hot")
    until_faulty(cluster, 0)
    assert [check(name) for name in (NODE, "node3", "node2")] == ["none", "drain", "held_back"]
    assert (slurm.node(), slurm.node("node2")[1]) == (("idle+drain", "new fans"), "none")
    assert slurm.node("node3")[1].startswith("sublet: temperature on GPU 0: pre_flight_failure: ")
    configure(slurm.hooks, SUBLET_HEALTH_BREAKER_PCT=50)
    slurm.check_health("node2")
    assert "node2: drained: sublet: temperature" in slurm.said()


def test_a_node_that_only_observes_is_not_drained(up, slurm_for):
    cluster = up(env=QUICK_CHECKS | {"SUBLET_HEALTH_MODE": "observe"})
    slurm = slurm_for(cluster.state, gpus=2)
    cluster.until_all_harvestable()
    cluster.sublet("impair", "--gpu", 0, "ecc")
    until_faulty(cluster, 0)
    slurm.check_health()
    assert (slurm.node(), slurm.said()) == (("idle", "none"), "")


def run_hook(hooks, name, **env):
    done = subprocess.run([hooks / name], env={"SLURM_JOB_ID": "7"} | env, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"")
    return (hooks / "said").read_text()


def test_no_mistake_in_the_setup_fails_a_hook_or_costs_a_job_its_claim(up, tmp_path):
    cluster = up(env=NO_PULSES)
    hooks = install_hooks(tmp_path / "hooks", SUBLET_STATE=cluster.state, SLURM_CONF=tmp_path / "missing")
    configure(hooks, SUBLET_SLURM_LEND_IDLE_AFTER="soon", SUBLET_SLURM_WAIT_SECONDS="20s")
    sound = (hooks / "settings").read_text()
    (hooks / "settings").write_text(f'{sound}SUBLET_SLURM_ASK_EVERY="5m\n')
    uuid = cluster.until_gpu(1, "harvestable").uuid
    try:
        said = run_hook(hooks, "prolog", SLURM_JOB_GPUS="0")
        (hooks / "settings").write_text(sound)
        assert "hooks/settings" in said
        assert "ignoring SUBLET_SLURM_WAIT_SECONDS" in said
        assert "ignoring SUBLET_SLURM_LEND_IDLE_AFTER" in said
        assert "claiming every GPU, since Slurm's numbering is not known" in said
        run_hook(hooks, "prolog", SLURM_JOB_ID="70", SLURM_JOB_GPUS="0", CUDA_VISIBLE_DEVICES=uuid)
        assert claimed(cluster) == [(0, 1), (1,)]
        run_hook(hooks, "epilog")
        assert claimed(cluster) == [(1,)]
    finally:
        run_hook(hooks, "epilog")
        run_hook(hooks, "epilog", SLURM_JOB_ID="70")
    assert "there is no SLURM_JOB_ID" in run_hook(hooks, "prolog", SLURM_JOB_ID="")
    configure(hooks, SUBLET_STATE=tmp_path / "typo")
    assert "correct SUBLET_STATE" in run_hook(hooks, "prolog", SLURM_JOB_GPUS="0")
    (hooks / "bin/sublet").unlink()
    (hooks / "bin/sublet").write_text("#!/no/such/python\n")
    (hooks / "bin/sublet").chmod(0o755)
    assert "epilog of job 7" in run_hook(hooks, "epilog")


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this host has a GPU")
def test_a_host_with_no_sublet_logs_that_only_for_a_job_with_gpus(tmp_path):
    hooks = install_hooks(tmp_path / "hooks", PATH=f"{tmp_path}/hooks/bin:/usr/bin:/bin")
    (hooks / "bin/sublet").unlink()
    assert [run_hook(hooks, name) for name in ("prolog", "epilog", "health-check")] == [""] * 3
    assert "prolog of job 7" in run_hook(hooks, "prolog", SLURM_JOB_GPUS="0")


def test_the_prolog_imports_nothing_heavy(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    monkeypatch.setenv("SLURM_CONF", "/dev/null/none")
    monkeypatch.setenv("SUBLET_SLURM_LEND_IDLE_AFTER", "0")
    command = [sys.executable, "-X", "importtime", SUBLET, "slurm", "prolog"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    heavy = {"asyncio", "msgspec", "cyclopts", "logging", "dataclasses", "subprocess"}
    assert ("sublet_slurm.hooks" in imported, imported & heavy) == (True, set())
