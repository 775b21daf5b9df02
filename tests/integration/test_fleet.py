"""An admin's work: setting a fleet up, changing it, moving it and checking it."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import sublet
from sublet.bus.server_info import BrokerInfo
from sublet_admin import backup
from sublet_admin.doctor import check_brokers
from tests.support.cluster import alive, until
from tests.support.needs import need_root


def test_init_keeps_every_secret_private_and_never_overwrites(fleet):
    made = fleet(brokers=3)
    files = [path for path in (made.folder / "fleet").rglob("*") if path.is_file()]
    assert [path.name for path in files if path.stat().st_mode & 0o777 != 0o600] == ["ca.pem"]
    before = made.file_of("alice").read_bytes()
    assert "is not empty" in made.sublet("init", "--broker", "localhost").stderr
    assert made.sublet("init", "--broker", "localhost", "--if-missing").returncode == 0
    assert made.file_of("alice").read_bytes() == before
    for flags, cause in [
        (["--broker=a", "--broker=b"], "three times"),
        (["--broker=a b"], "not a broker's address"),
        (["--broker=a", "--user=../x"], "cannot be a name"),
    ]:
        assert cause in made.sublet("init", "--fleet", "other", *flags).stderr
    assert not (made.folder / "other").exists()


@pytest.mark.parametrize("brokers", [1, 3])
def test_users_and_nodes_come_and_go_without_a_restart(fleet, brokers):
    made = fleet(brokers=brokers).up(gpus=1)
    servers = [made.pid(name, "nats") for name in made.brokers]
    running = made.client("bob").submit(["sleep", "99"], cwd="/")
    for command in (["user", "add", "carol.c"], ["node", "add", "n2"]):
        done = made.sublet(*command)
        assert (done.returncode, done.stderr) == (0, "")
    made.start_node("n2", gpus=1)
    job, output = made.run("carol.c", "echo hello")
    assert (job.user, job.attempts[-1].node, output) == ("carol.c", "n2", "hello\n")
    carol = sublet.Client(credentials=shutil.copy(made.file_of("carol.c"), made.folder))
    assert carol.jobs() == [job]
    assert "in the fleet already" in made.sublet("user", "add", "carol.c").stderr

    assert [
        made.sublet(kind, "remove", name).returncode for kind, name in (("user", "carol.c"), ("node", "n1"))
    ] == [0, 0]
    with carol, pytest.raises(sublet.SubletError, match="refused these credentials"):
        until(carol.jobs)
    until(lambda: made.client().job(running).attempts[-1].node == "n2")
    assert [gpu.node for gpu in until(made.client().gpus)] == ["n2"]
    assert [it["name"] for it in json.loads(made.sublet("user", "list", "--json").stdout)] == [
        "admin",
        "alice",
        "bob",
    ]
    assert [made.pid(name, "nats") for name in made.brokers] == servers


def test_a_drain_requeues_its_job_for_free_and_outlasts_restarts(fleet):
    made = fleet().up()
    job_id = made.client("alice").submit(["sleep", "99"], cwd="/")
    (first,) = until(lambda: (job := made.client().job(job_id)).state == "running" and job).attempts[0].gpus
    assert "only an admin" in made.sublet("drain", "n1", user="alice").stderr
    assert "has no GPU 7" in made.sublet("drain", "n1", "--gpu", "7", user="admin").stderr
    assert made.sublet("drain", "n1", "--gpu", first, "--reason", "bad fan", user="admin").returncode == 0
    job = until(lambda: len((job := made.client().job(job_id)).attempts) == 2 and job)
    assert ([it.gpus for it in job.attempts], job.attempts[0].reason, job.retries_used) == (
        [(first,), (1 - first,)],
        "drained",
        0,
    )

    made.client().drain("n1")
    made.stop("n1", "s1")
    made.start_scheduler()
    made.start_node()
    reasons = {first: "drained by admin: bad fan", 1 - first: "drained by admin"}
    until(lambda: {gpu.index: gpu.reason for gpu in made.client().gpus()} == reasons)
    assert "was drained by admin" in made.client().why(job_id).reason
    assert f"sublet undrain n1 --gpu {first}" in made.sublet("undrain", "n1", user="admin").stdout
    until(
        lambda: (
            (job := made.client().job(job_id)).state == "running" and job.attempts[-1].gpus == (1 - first,)
        )
    )
    assert [gpu.index for gpu in made.client().gpus() if gpu.drained] == [first]


def test_detaching_lets_go_of_that_gpus_driver_and_keeps_the_others_guest(up, driver):
    nvml = driver(2)
    cluster = up(gpus=None, env=nvml.env, lend_in_pid_namespace=True)
    job, (pid,) = cluster.start_guest("plain")
    other = 1 - job.attempts[0].gpus[0]

    def attached():
        opened = Path(f"/proc/{cluster.service('sensor').pid}/fd").iterdir()
        return sorted(path.parent.name for path in map(Path.resolve, opened) if path.name == "device")

    assert attached() == ["gpu0", "gpu1"]
    cluster.client.drain(cluster.node, [other], detach=True)
    cluster.until_gpu(other, "unknown", "can be reset")
    until(lambda: attached() == [f"gpu{1 - other}"])
    cluster.client.undrain(cluster.node, [other])
    cluster.until_gpu(other, "harvestable")
    assert alive(pid)


def test_a_backup_carries_jobs_history_and_output_to_a_new_cluster(fleet):
    old = fleet().up(gpus=1)
    finished, _ = old.run("alice", "echo kept")
    running = old.client("bob").submit(["sh", "-c", 'test "$SUBLET_ATTEMPT" = 2 || sleep 99'], cwd="/")
    until(lambda: old.client().job(running).state == "running")
    old.stop("s1")
    unseen = old.client("bob").submit(["sh", "-c", "echo $KEY"], cwd="/", env={"KEY": "secret"})
    file = old.folder / "saved.gz"
    assert json.loads(old.sublet("backup", file, "--json").stdout)["jobs"] == 3
    assert file.stat().st_mode & 0o077 == 0
    old.close()

    new = fleet(brokers=3).up(gpus=1)
    (new.folder / "cut.gz").write_bytes(file.read_bytes()[:-20])
    assert "nothing was restored" in new.sublet("restore", "cut.gz").stderr
    done = new.sublet("restore", file)
    assert (done.returncode, done.stderr) == (0, "")
    until(lambda: [job.state for job in new.client("bob").jobs()] == ["succeeded"] * 2)
    assert (new.client("alice").jobs(), new.output(finished.id), new.output(unseen)) == (
        [finished],
        "kept\n",
        "secret\n",
    )
    assert new.run("alice", "true")[0].id == "4"
    assert "restore into a new one" in new.sublet("restore", file).stderr


def test_a_backup_of_version_1_opens_whole():
    kinds = [type(line).__name__ for line in backup.lines(Path(__file__).parents[1] / "stored/v1/backup.gz")]
    assert kinds == ["BackupStart", "SavedJob", "SavedSubmission", "SavedOutput", "BackupEnd"]


def test_doctor_passes_a_sound_fleet_and_says_how_to_mend_what_is_not(fleet):
    made = fleet().up()
    made.env["SUBLET_NODE_SIMULATE"] = "2"

    def doctor():
        done = made.sublet("doctor", "--config", "fleet/nodes/n1/sublet.toml", "--json")
        return done.returncode, {check["name"]: check for check in json.loads(done.stdout)}

    code, checks = doctor()
    assert (code, set(checks)) == (
        0,
        {"driver", "cgroups", "pid namespace", "broker", "fsync", "credentials", "clock"},
    )
    made.file_of("n1").chmod(0o644)
    made.env |= {"SUBLET_HARVEST_ALLOW_EXEC": "true"}
    code, checks = doctor()
    assert (code, checks["credentials"]["fix"][:9], checks["guests"]["status"]) == (1, "chmod 600", "fail")
    made.stop("b1")
    assert "sublet broker" in doctor()[1]["broker"]["fix"]


def test_doctor_judges_brokers():
    sound = BrokerInfo("a", "2.10.27", True, True, 0.01)
    found = [sound, sound, BrokerInfo("c", "2.10.21", True, False, -30)]
    assert [(it.name, it.status) for it in check_brokers(found, 3)] == [
        ("broker", "fail"),
        ("fsync", "fail"),
        ("clock", "warn"),
    ]
    assert [next(check_brokers([sound] * count, 3)).status for count in (3, 2, 1)] == ["ok", "warn", "fail"]


def test_a_frozen_leader_is_replaced_and_cannot_act_when_it_thaws(fleet):
    made = fleet().up()
    made.start_scheduler("s2")
    job_id = made.client().submit(["sleep", "99"], cwd="/")
    leases = until(lambda: (job := made.client().job(job_id)).state == "running" and job.open_parts)
    made.signal("s1", signal.SIGSTOP)
    waiting = made.client().submit(["true"], cwd="/")
    assert (until(lambda: made.client().wait(waiting)).state, made.leader()) == ("succeeded", "s2")
    made.signal("s1", signal.SIGCONT)
    until(lambda: "wrong last sequence" in (made.folder / "s1.log").read_text())
    assert (made.client().job(job_id).open_parts, len(made.client().job(waiting).attempts)) == (leases, 1)
    made.stop("s2")
    assert made.leader() == "s1"


def test_a_full_disk_refuses_clearly_and_loses_nothing_that_was_acknowledged(fleet):
    need_root()
    made = fleet()
    disk = made.folder / "disk"
    disk.mkdir()
    # In a mount namespace of its own, so that the mount ends with the broker.
    small_disk = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"',
        str(disk),
    ]
    made.start_broker("b1", "--store", disk, prefix=small_disk)
    made.start_scheduler()
    client, acknowledged = made.client("alice"), []
    until(lambda: client.jobs() == [])

    def resize(size):
        enter = ["nsenter", "--target", str(made.roles["b1"].pid), "--mount"]
        subprocess.run([*enter, "mount", "-o", f"remount,size={size}", disk], check=True)

    def fill():
        for _ in range(100):
            acknowledged.append(client.submit(["echo", "x" * 50_000], check=False))

    with pytest.raises(sublet.SubletError, match=r"no room|disk is full"):
        fill()
    resize("2g")
    until(lambda: set(acknowledged) <= {job.id for job in client.jobs() if job.state == "queued"})
    assert len(acknowledged) > 3
    assert int(until(lambda: client.submit(["true"]))) > int(acknowledged[-1])


async def test_a_full_stream_refuses_clearly(fleet):
    made = fleet().up()
    made.stop("s1")
    hub = await made.bus("scheduler")
    streams = hub.nats.jetstream()
    await streams.update_stream((await streams.stream_info("SUBMISSIONS")).config.evolve(max_bytes=3000))
    await hub.close()
    first = made.client().submit(["true", "x" * 1500], cwd="/", check=False)
    with pytest.raises(sublet.SubletError, match=r"no room.*was not queued"):
        made.client().submit(["true", "x" * 1500], check=False)
    made.start_scheduler()
    assert until(lambda: made.client().wait(first)).state == "succeeded"


def test_a_fleet_guest_starts_from_a_minimal_environment(fleet):
    made = fleet()
    made.env["FROM_NODE"] = "yes"
    _, output = made.up().run("alice", "env; id -u")
    assert ("FROM_NODE" in output, "NATS" in output, output.split()[-1]) == (
        False,
        False,
        str(os.geteuid() or 65534),
    )
