"""Promise 1 on the host: with no setting changed, a guest takes none of the owner's CPU, disk or memory."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from sublet.host import cgroups, processes
from sublet_executor.guests import resource_limits
from tests.support.cluster import AS_NOBODY, cgroups_of, remove_cgroups_of, until
from tests.support.disk import Disk
from tests.support.fleet import AS_THIS_USER
from tests.support.needs import need, need_program, need_root

MIB = 2**20
CORE = str(max(os.sched_getaffinity(0)))
SPIN = ["taskset", "-c", CORE, "sh", "-c", "while :; do :; done"]
# As torchrun starts its workers. A new session has a new autogroup, which forgets its parent's niceness.
SPIN_IN_A_SESSION = ["setsid", "--wait", *SPIN]
JOIN = ["sh", "-c", 'echo 0 > "$0/cgroup.procs" && exec "$@"']


@pytest.fixture
def site(fleet):
    """The manual's fleet. Its guests have the tests' usual priority, at which they fill a disk sooner."""
    need_root()
    need_program("bwrap", "bubblewrap")
    return fleet(guest_user="nobody")


@pytest.fixture
def idle_site(site):
    del site.env["SUBLET_GUESTS_CPU_PRIORITY"]
    return site


@pytest.fixture
def v1_cgroup():
    """Makes a v1 cgroup beneath the test's own. Name this before `site`, so that they are empty when removed."""
    made = []

    def make(controller, *names):
        own = cgroups.own_cgroup(controller)
        need(own and os.access(own, os.W_OK), f"needs root, and the {controller} controller on cgroup v1")
        for name in (f"test-{os.getpid()}-{len(made)}", *names):
            (own := own / name).mkdir()
            made.append(own)
        return own

    yield make
    for folder in reversed(made):
        until(lambda it=folder: not (it / "cgroup.procs").read_text(), "the cgroup to empty")
        folder.rmdir()


@pytest.fixture
def owner():
    """Starts a program of the owner's, which is killed when the test ends."""
    with ExitStack() as started:

        def start(*command):
            pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
            process = started.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
            started.callback(process.kill)
            return process

        yield start


@pytest.fixture
def big_disk(scratch):
    made = Disk(scratch / "disk", mib=512)
    yield made
    remove_cgroups_of(made.path)
    made.close()


def submit(site, script, **options):
    command = ["sh", "-c", script] if isinstance(script, str) else script
    return site.client("alice").submit(command, **{"cwd": "/", "requeue": False} | options)


def spinning_guest(node, folder):
    """Wait for a guest to spin, and return its PID. An idle cgroup is lent the CPU until then, since tests leave none."""
    line, lent = "".join(f"{word}\0" for word in SPIN[3:]).encode(), set()

    def find():
        for switch in (it / "cpu.idle" for it in cgroups_of(folder)):
            if processes.read(str(switch)) == b"1\n":
                switch.write_text("0")
                lent.add(switch)
        pids = processes.descendants(node.pid)
        return next((it for it in pids if processes.read(f"/proc/{it}/cmdline") == line), None)

    pid = until(find, "the guest")
    for switch in lent:
        switch.write_text("1")
    return pid


def is_paused(pid):
    return b"\nState:\tT" in processes.read(f"/proc/{pid}/status")


def share_beside(trainer, guest):
    """The guest's CPU time while the owner has a second of it, as a share of that."""
    began, before = processes.cpu_seconds(trainer.pid), processes.cpu_seconds(guest)
    until(lambda: processes.cpu_seconds(trainer.pid) > began + 1, "the owner to run", seconds=100)
    return processes.cpu_seconds(guest) - before


def cpu_cgroup(pid):
    lines = [it.split(":", 2) for it in processes.read(f"/proc/{pid}/cgroup").decode().splitlines()]
    top = next(it.point for it in cgroups.mounts() if it.kind == "cgroup" and "cpu" in it.options)
    return top / next(path for _, names, path in lines if "cpu" in names.split(",")).lstrip("/")


def test_a_guest_of_a_service_yields_to_a_login_but_not_while_it_stops(v1_cgroup, owner, idle_site):
    unit, login = v1_cgroup("cpu", "sublet-node.service"), v1_cgroup("cpu", "session-1.scope")
    site = idle_site.up(prefix=[*JOIN, str(unit)])
    saves = [
        "sh",
        "-c",
        f"trap 'echo saving; exec sleep 99' TERM; {subprocess.list2cmdline(SPIN_IN_A_SESSION)} & wait",
    ]
    job_id = submit(site, saves)
    guest = spinning_guest(site.roles["n1"], site.folder / "n1/node")
    priority = cpu_cgroup(guest)
    trainer = owner(*JOIN, login, *SPIN)
    assert share_beside(trainer, guest) < 0.05
    assert cpu_cgroup(site.pid("n1", "executor")) == unit

    site.client("alice").cancel(job_id)
    until(lambda: "saving" in site.output(job_id))
    assert (priority / "cpu.shares").read_text() == "1024\n"
    with site.claim("n1"):
        assert [(priority / it).read_text() for it in ("cpu.shares", "cpu.cfs_quota_us")] == [
            "102400\n",
            "-1\n",
        ]
    # The next guest in that cgroup starts on the busy core, and then yields again.
    submit(site, SPIN)
    assert share_beside(trainer, spinning_guest(site.roles["n1"], site.folder / "n1/node")) < 0.05


def test_with_no_cgroup_a_guest_is_paused_while_the_owner_needs_its_core(owner, idle_site):
    need_root()
    site = idle_site.up(guests_sandbox=True, guests_cpus_per_gpu=0, **AS_THIS_USER)
    job_id = submit(site, SPIN_IN_A_SESSION)
    guest = spinning_guest(site.roles["n1"], site.folder / "n1/node")
    owner(*SPIN)
    until(lambda: is_paused(guest), "the guest to be paused")
    until(lambda: not is_paused(guest), "the guest to have a turn")
    until(lambda: is_paused(guest), "the guest to be paused again")
    site.client("alice").cancel(job_id)
    assert site.client("alice").wait(job_id, 40).state == "cancelled"
    assert not processes.exists(guest)


def test_an_ordinary_user_can_give_a_killed_guests_session_its_weight_back(owner):
    need(os.path.exists("/proc/self/autogroup"), "needs a kernel with autogroups")
    as_user = AS_NOBODY if os.geteuid() == 0 else []
    lowers = "until echo 10 > /proc/self/autogroup; do sleep 0.1; done 2> /dev/null; echo; exec sleep 170"
    guest = owner(*as_user, "nice", "sh", "-c", lowers)
    guest.stdout.readline()
    restore = [
        *as_user,
        sys.executable,
        "-c",
        f"import sublet.host.processes as p; p.restore_priority({guest.pid})",
    ]
    until(
        lambda: (
            subprocess.run(restore, check=True)
            and b"nice 0" in processes.read(f"/proc/{guest.pid}/autogroup")
        )
    )


def test_a_guest_of_sublet_up_yields_too(owner, up):
    cluster = up(env={"SUBLET_GUESTS_CPU_PRIORITY": "idle"}, gpus=1)
    cluster.client.submit(SPIN_IN_A_SESSION)
    guest = spinning_guest(cluster.process, cluster.state / "node")
    trainer = owner(*SPIN)
    if os.geteuid() or "cpu" in resource_limits.lacking():
        until(lambda: is_paused(guest), "the guest to be paused")
    assert share_beside(trainer, guest) < 0.25


def free_bytes(disk):
    found = os.statvfs(disk.path)
    return found.f_bavail * found.f_frsize


def save_until_ended(site, disk, job_id):
    """Save as an owner does, again and again, and once more when the job has ended. Returns the job."""

    def save():
        job = site.client().job(job_id)
        (disk.path / "model.pt").write_bytes(bytes(8 * MIB))
        (disk.path / "model.pt").unlink()
        return job.finished and job

    return until(save, "the guest to be stopped")


FILLERS = {
    "writes": "exec cat /dev/zero > big",
    "keeps a deleted file open": "exec > big; rm big; exec cat /dev/zero",
    "allocates": "fallocate -l 1G all; for n in $(seq 8); do "
    "(for m in $(seq 8); do : > $n.$m; fallocate -n -l 32M $n.$m; done) & done; wait; exec cat /dev/zero > big",
}


@pytest.mark.parametrize("node", [{}, AS_THIS_USER], ids=["as root", "as an ordinary user"])
def test_a_guest_that_fills_its_checkpoint_folder_fails_no_save(big_disk, site, node):
    site.up(state=big_disk.path / "n1", **node)
    bystander, usual = submit(site, "exec sleep 170"), free_bytes(big_disk)
    for name, script in FILLERS.items():
        job = save_until_ended(site, big_disk, submit(site, f"cd $SUBLET_CHECKPOINT_DIR; {script}"))
        assert "(guests.min_free_disk)" in job.reason or "(guests.disk_per_gpu)" in job.reason, name
        until(lambda: free_bytes(big_disk) > usual - 8 * MIB, "the guest's files to be removed")
    assert "fallocate failed: No space left" in site.output(job.id)
    assert [it.status for it in site.client().job(bystander).attempts] == ["running"]
    site.end_jobs()


def test_a_guest_cannot_fill_a_disk_during_its_grace(big_disk, site):
    site.up(guests_writable=big_disk.path)
    script = "trap 'sleep 0.5; exec cat /dev/zero > big' TERM; sh -c 'echo up; exec sleep 170' & wait"
    job_id = submit(site, script, cwd=big_disk.path)
    until(lambda: site.output(job_id))
    site.client("alice").cancel(job_id)
    save_until_ended(site, big_disk, job_id)
    assert ((big_disk.path / "big").exists(), site.output(job_id)) == (True, "up\n")


def test_guests_that_fill_a_working_folder_are_not_followed_by_more_until_there_is_room(big_disk, site):
    site.up(guests_writable=big_disk.path)
    job = site.client().wait(submit(site, FILLERS["writes"], cwd=big_disk.path), 90)
    assert (job.attempts[0].status, job.attempts[0].reason) == ("preempted", "host_short")
    waiting = submit(site, "true")
    until(lambda: f"the disk at {big_disk.path} has" in site.client().why(waiting).reason)
    (big_disk.path / "big").unlink()
    assert site.client().wait(waiting, 40).state == "succeeded"


def test_a_disk_that_the_owner_keeps_nearly_full_stops_no_guest_that_writes_little(disk, site):
    site.up(state=disk.path / "n1")
    chatty = submit(site, "echo up; while :; do head -c 9999999 /dev/zero > /dev/null; sleep 0.1; done")
    until(lambda: site.output(chatty))
    with open(disk.path / "dataset", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, free_bytes(disk) - 2 * MIB)
    job, _ = site.run("alice", "cd $SUBLET_CHECKPOINT_DIR; fallocate -l 64K small && sleep 2")
    assert (job.state, len(job.attempts), site.client().job(chatty).state) == ("succeeded", 1, "running")
    site.end_jobs()


def test_each_lease_has_a_quota_that_counts_deleted_and_empty_files(disk, site):
    site.up(state=disk.path / "n1", gpus=8)
    scripts = ["head -c 6M /dev/zero > a", "exec > a; rm a; head -c 6M /dev/zero", "seq 2000 | xargs touch"]
    jobs = [submit(site, f"cd $SUBLET_CHECKPOINT_DIR; {it}; sleep 170") for it in scripts]
    for job in (site.client().wait(it, 40) for it in jobs):
        assert (job.state, job.attempts[0].reason) == ("failed", "over_limit")
        assert "passed its disk quota of 3." in job.reason
    assert (
        site.run("alice", f"cd $SUBLET_CHECKPOINT_DIR; {scripts[0]}; sleep 2", gpus=2)[0].state == "succeeded"
    )


@pytest.mark.parametrize("node", [{}, AS_THIS_USER], ids=["as root", "as an ordinary user"])
def test_a_sandboxed_guest_is_charged_for_its_home_and_tmp_but_not_for_what_the_owner_writes(
    disk, site, node
):
    need_program("bwrap", "bubblewrap")
    site.up(state=disk.path / "n1", gpus=8, guests_sandbox=True, **node)
    quiet = submit(site, "echo up; exec sleep 170")
    until(lambda: site.output(quiet))
    with open(disk.path / "dataset", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, free_bytes(disk) - 4 * MIB)
    assert site.client().wait(submit(site, "sleep 2"), 40).state == "succeeded"
    assert site.client().job(quiet).state == "running"
    (disk.path / "dataset").unlink()
    for job_id in [submit(site, f"head -c 6M /dev/zero > {it}/a; sleep 170") for it in ("$HOME", "/tmp")]:
        assert "passed its disk quota" in site.client().wait(job_id, 40).reason
    site.end_jobs()


def holding(mib):
    """A script that holds this much memory, with no program that another account might be unable to run."""
    return (
        f"dd if=/dev/zero bs={mib}M count=1 2> /dev/null | (head -c 1 > /dev/null; echo held; exec sleep 170)"
    )


def test_the_largest_guest_goes_when_the_owner_needs_the_memory(v1_cgroup, owner, site):
    """A cgroup stands for the host, so that the machine's own memory does not run out."""
    host = v1_cgroup("memory")
    (host / "memory.limit_in_bytes").write_text(str(1024 * MIB))
    site.up(prefix=[*JOIN, str(host)])
    small, large = submit(site, holding(10)), submit(site, holding(200))
    until(lambda: site.output(small) and site.output(large))
    grows = "import sys\nheld = []\nfor line in sys.stdin:\n held.append(b'x' * int(line)); print(flush=True)"
    trainer = owner(*JOIN, host, sys.executable, "-c", grows)

    def grow_until(condition):
        def grow():
            cache = processes.counters(f"{host}/memory.stat")["total_cache"]
            if 1024 * MIB + cache - int((host / "memory.usage_in_bytes").read_text()) > 80 * MIB:
                os.write(trainer.stdin.fileno(), b"%d\n" % (16 * MIB))
                assert trainer.stdout.readline()
            return condition()

        until(grow)

    grow_until(lambda: site.client().job(large).finished)
    attempt = site.client().job(large).attempts[0]
    assert (attempt.status, attempt.reason, site.client().job(small).state) == (
        "preempted",
        "host_short",
        "running",
    )
    assert "the largest guest, with 20" in attempt.detail
    grow_until(lambda: site.client().job(small).finished)
    waiting = submit(site, "true")
    until(lambda: "(guests.min_free_memory)" in site.client().why(waiting).reason)
    assert processes.counters(f"{host}/memory.oom_control")["oom_kill"] == 0
    trainer.kill()
    assert site.client().wait(waiting, 40).state == "succeeded"


def test_no_guest_starts_while_the_hosts_memory_is_under_a_floor_that_was_set(up):
    cluster = up(env={"SUBLET_GUESTS_MIN_FREE_MEMORY": "1000TiB"}, gpus=1)
    job_id = cluster.client.submit(["true"])
    until(lambda: "under its floor of 1000 TiB" in cluster.client.why(job_id).reason)
    assert cluster.client.job(job_id).attempts == ()


@pytest.mark.parametrize("prefix", [(), AS_NOBODY], ids=["by the kernel, in the sandbox", "by the keeper"])
def test_a_memory_cap_is_named_under_a_shell(site, prefix):
    need_root()
    need_program("bwrap", "bubblewrap")
    site.up(**AS_THIS_USER if prefix else {"guests_sandbox": True})
    job, _ = site.run("alice", "dd if=/dev/zero of=/dev/null bs=200M; exit $?", mem="50MiB")
    assert (job.reason, job.exit_code) == ("it passed its memory cap of 50 MiB (--mem)", 137)
    assert site.run("alice", "exit 137", mem="50MiB")[0].reason == "exited with code 137"
