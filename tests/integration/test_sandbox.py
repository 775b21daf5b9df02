"""What a guest cannot do to its host, on fleets made as docs/fleet.md says. Only the idle window is shortened."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import sublet
from sublet.host import processes
from tests.support.cluster import alive, until
from tests.support.fleet import module_fleet, scratch_folder
from tests.support.host_view import ALICE_UID, SharedHost, as_in_a_container, python_in
from tests.support.needs import need, need_program, need_root

pytestmark = pytest.mark.xdist_group("sandbox")

PYTHON, WITH_PACKAGES = python_in("/usr/src")
HYBRID = Path(__file__).parents[2] / "examples/hybrid.c"
TWO_RANKS = {"ranks": 2, "gpus_per_rank": 1}
# Alice's guests run under her own account, and Bob's under the one for everybody else.
BOTH = pytest.mark.parametrize("user", ["alice", "bob"])


@pytest.fixture(scope="module")
def host():
    need_root()
    need_program("bwrap", "bubblewrap")
    with scratch_folder() as folder:
        yield SharedHost(folder)


@pytest.fixture(scope="module")
def running_fleet(nats_server, host):
    with module_fleet(nats_server, guest_user="nobody") as made:
        made.env["LD_LIBRARY_PATH"] = "/usr/local/nvidia/lib64"
        yield made.up(prefix=host.prefix, guest_users="alice=alice")


@pytest.fixture
def site(running_fleet):
    yield running_fleet.until_harvestable(2)
    running_fleet.end_jobs()


def answers(site, user, *tests, **options):
    """Whether each of these shell commands succeeds in a guest."""
    script = "\n".join(f"if ({test}) >/dev/null 2>&1; then echo yes; else echo no; fi" for test in tests)
    job, output = site.run(user, script, **options)
    assert job.state == "succeeded", job.reason
    return [word == "yes" for word in output.split()]


def start(site, user, command, **options):
    """Submit a job, and wait for it to print something."""
    job_id = site.client(user).submit(command, **{"cwd": "/"} | options)
    until(lambda: site.output(job_id) or site.client().job(job_id).ended_at)
    return job_id


@contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        path.chmod(0o777)
        server.listen()
        yield


@BOTH
def test_a_guest_reads_no_file_of_the_owners_and_reaches_no_socket(site, scratch, user):
    connect = f"{PYTHON} -c 'import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])'"
    with listening(scratch / "daemon.sock"), socket.create_server(("127.0.0.1", 0)) as server:
        assert answers(
            site,
            user,
            "cat /etc/passwd",
            "cat /srv/home/olga/.env",
            f"{connect} {scratch}/daemon.sock",
            f"bash -c 'echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}'",
            'test "$(ls -A /run)" != checkpoint',
            "grep -E 'Cap(Prm|Eff|Bnd):.*[1-9a-f]' /proc/self/status /proc/$$/status",
            env=WITH_PACKAGES,
        ) == [True, False, False, False, False, False]


def test_naming_a_folder_or_a_program_grants_nothing_and_the_error_names_the_setting(site, host):
    tool = host.make("tools") / "true"
    tool.write_text("#!/bin/sh\n")
    tool.chmod(0o755)
    bob = site.client("bob")
    for job, hidden in (
        (bob.run(["cat", ".env"], cwd="/srv/home/olga"), "the working folder /srv/home/olga;"),
        # The host's own `true` is not run in its place.
        (bob.run(["true"], cwd="/", env={"PATH": "/srv/tools:/usr/bin"}), "the program /srv/tools/true;"),
    ):
        assert (job.state, hidden in job.reason, "guests.readable" in job.reason) == ("failed", True, True)
    (host.srv / "software/script").write_text("#!/srv/tools/true\n")
    (host.srv / "software/script").chmod(0o755)
    assert "#! line is not in the node's sandbox" in bob.run(["/usr/src/script"], cwd="/").reason
    assert "working folder /srv/absent: No such file" in bob.run(["true"], cwd="/srv/absent").reason


def test_a_guest_under_its_users_own_account_has_that_users_home_and_folders(site, host):
    project = host.make("projects/alice", ALICE_UID)
    tests = ("touch result", "touch ~/note", "test $HOME = /srv/home/alice", "touch /srv/projects/other")
    assert answers(site, "alice", *tests, cwd="/srv/projects/alice") == [True, True, True, False]
    assert [it.stat().st_uid for it in (project / "result", host.srv / "home/alice/note")] == [ALICE_UID] * 2
    assert answers(site, "bob", "ls /srv/projects/alice", "ls /srv/home/alice") == [False, False]


@BOTH
def test_an_evicted_guest_leaves_no_file_and_its_tmp_is_on_disk(site, user):
    name, work = f"sublet-test-{os.urandom(4).hex()}", site.folder / "n1/node/work"
    script = f"for it in /dev/shm /tmp /var/tmp; do echo x > $it/{name} || exit; done; echo full; sleep 99"
    assert site.output(start(site, user, ["sh", "-c", script], requeue=False)) == "full\n"
    assert sorted(it.parent.name for it in work.glob(f"*/*.tmp/*/{name}")) == ["tmp", "var-tmp"]
    with site.claim("n1"):
        assert [it for it in ("/dev/shm", "/tmp", "/var/tmp") if Path(it, name).exists()] == []
    until(lambda: not list(work.glob("*/*")), "the lease's folders to be removed")


@BOTH
def test_a_guest_uses_its_own_gpu_by_index_and_cannot_use_a_claimed_one(site, user):
    program = """import os, time, sublet.simulated as gpu
gpu.occupy()
try: gpu.occupy([0])
except Exception as error: print(os.environ["CUDA_VISIBLE_DEVICES"], error)
else: print("allocated")
time.sleep(99)"""
    with site.claim("n1", gpus=[site.client().gpus()[0].uuid]):
        job_id = start(site, user, [PYTHON, "-c", program], env=WITH_PACKAGES)
        assert site.output(job_id).startswith("0 there is no simulated GPU 0")
        # The sensor has seen its memory, and has not taken it for an owner.
        until(
            lambda: [(it.state, it.memory_used_bytes) for it in site.client().gpus()][1] == ("leased", 2**30)
        )
        assert [it.status for it in site.client().job(job_id).attempts] == ["running"]


def test_a_guest_has_a_home_in_which_cupy_can_keep_its_cache(site):
    need(
        Path(sys.prefix, "cupy").exists(), f"needs CuPy: pip install --target {sys.prefix}/cupy cupy-cuda12x"
    )
    job, output = site.run("bob", f"{PYTHON} -c 'import cupy' && ls ~/.cupy", env=WITH_PACKAGES)
    assert (job.state, output.split()[-1:]) == ("succeeded", ["kernel_cache"]), output


def test_a_guest_finds_the_nodes_libraries_after_its_own(site):
    printed = [
        site.run("bob", "echo $LD_LIBRARY_PATH", env=it)[1] for it in ({}, {"LD_LIBRARY_PATH": "/mine"})
    ]
    assert printed == ["/usr/local/nvidia/lib64\n", "/mine:/usr/local/nvidia/lib64\n"]


@pytest.mark.parametrize("layout", [None, TWO_RANKS])
def test_a_memory_cap_is_named(site, layout):
    hog = [PYTHON, "-c", "import time; held = b'x' * 300 * 2**20; time.sleep(30)"]
    job = site.client("bob").run(hog, cwd="/", env=WITH_PACKAGES, mem="100MiB", layout=layout)
    assert "memory cap of 100 MiB" in job.reason


def test_dev_shm_holds_no_more_than_the_memory_cap(site):
    need(b"--size" in subprocess.check_output(["bwrap", "--help"]), "needs bubblewrap 0.7 or later")
    assert site.run("bob", "df --output=size -m /dev/shm", mem="100MiB")[1].split()[-1] == "100"


def test_a_trainer_under_a_script_gets_its_whole_grace(site):
    trainer = "trap 'sleep 0.5; echo saved; exit' TERM; sh -c 'echo ready; exec sleep 99' & wait"
    job_id = start(site, "bob", ["sh", "-c", 'sh -c "$0"; true', trainer])
    site.client().cancel(job_id), site.client().wait(job_id)
    assert site.output(job_id) == "ready\nsaved\n"


@pytest.mark.parametrize("mpi", [False, True])
def test_ranks_share_one_dev_shm_and_reach_each_other_with_no_network(site, mpi):
    if mpi:
        need_program("mpirun", "openmpi-bin")
    program = """import os, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    with socket.create_server(address) as server:
        os.mkdir("/dev/shm/listening")
        print(server.accept()[0].recv(9).decode(), os.environ["CUDA_VISIBLE_DEVICES"])
else:
    while not os.path.exists("/dev/shm/listening"): time.sleep(0.01)
    socket.create_connection(address).send(os.environ["CUDA_VISIBLE_DEVICES"].encode())"""
    options = {"cwd": "/", "env": WITH_PACKAGES, "layout": TWO_RANKS | {"mpi": mpi}, "time": "30s"}
    job = site.client("bob").run([PYTHON, "-c", program], **options)
    assert (job.state, site.output(job.id)) == ("succeeded", "1 0\n")


def test_after_the_upgrade_step_python_tasks_and_jobs_across_nodes_work(fleet, host):
    need_program("mpicc", "openmpi-bin libopenmpi-dev")
    subprocess.run(["mpicc", "-fopenmp", "-o", host.srv / "software/hybrid", HYBRID], check=True)
    step = {"guests_network": True, "guests_readable": "/srv/software,/srv/home/{user}"}
    made = fleet(nodes=("n1", "n2"), guest_user="nobody")
    made.up_with_nodes("n1", "n2", gpus=1, prefix=host.prefix, **step)
    layout = TWO_RANKS | {"mpi": True}
    job = made.client("alice").run(["./hybrid"], cwd="/srv/software", layout=layout, time="60s")
    assert (job.state, len(job.attempts[0].parts)) == ("succeeded", 2), made.output(job.id)
    python, env = python_in("/srv/software")
    with sublet.Executor(1, credentials=made.file_of("alice"), python=python, env=env, cwd="/") as executor:
        assert executor.submit(os.listdir, "/srv/home").result() == ["alice"]


@pytest.mark.parametrize("cause", ["no bubblewrap", "covered /proc", "AppArmor"])
def test_a_node_that_cannot_sandbox_says_how_to_mend_that_and_lends_only_with_trust(fleet, host, cause):
    switch = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
    # As on Ubuntu, the switch is on and bubblewrap fails.
    ubuntu = (
        f"mount -t tmpfs none /proc/sys/kernel && echo 1 > {switch} && mount --bind /bin/false $(which bwrap)"
    )
    prefix, fix = {
        "no bubblewrap": (["env", "PATH=/nowhere"], "apt install bubblewrap"),
        "covered /proc": (as_in_a_container(with_hosts_proc=False), "/proc at /run/host-proc"),
        "AppArmor": (
            ["unshare", "--mount", "sh", "-c", f'{ubuntu} && exec "$@"', "sh"],
            "ln -s /usr/share/apparmor",
        ),
    }[cause]
    made = fleet(guest_user="nobody")
    made.start_node(prefix=prefix)
    assert made.roles["n1"].wait(60) == 1
    assert [it in made.logs() for it in (fix, "set trust_guests = true")] == [True, True]
    if cause == "no bubblewrap":
        made.up(prefix=prefix, trust_guests=True)
        assert answers(made, "bob", f"test -e {host.srv}/home/olga/.env", "touch ~/cache") == [True, True]
        assert "lending with no sandbox" in (made.folder / "n1.log").read_text()


def test_a_job_waits_while_its_node_is_out_of_namespaces(fleet, host, scratch):
    (scratch / "bwrap").write_text(f"""#!/bin/sh
test -e {scratch}/full && echo 'bwrap: Creating new namespace failed (ENOSPC)' && exit 1
exec {shutil.which("bwrap")} "$@"
""")
    (scratch / "bwrap").chmod(0o755)
    made = fleet(guest_user="nobody").up(gpus=1, prefix=["env", f"PATH={scratch}:{os.defpath}"])
    (scratch / "full").touch()
    job_id = made.client("bob").submit(["true"], cwd="/")
    until(lambda: "ENOSPC" in str(made.client().why(job_id)))
    (scratch / "full").unlink()
    assert made.client().wait(job_id).state == "succeeded"


def test_the_command_dies_at_once_with_its_executor_and_keeper(site):
    start(site, "bob", ["sh", "-c", "echo up; exec sleep 98761"], requeue=False)
    below = processes.descendants(executor := site.pid("n1", "executor"))
    (pid,) = (it for it in below if processes.read(f"/proc/{it}/cmdline") == b"sleep\x0098761\0")
    keeper = processes.ancestors(pid)[1]
    assert processes.parent(keeper) == executor
    os.kill(supervisor := site.roles["n1"].pid, signal.SIGSTOP)
    try:
        for number in (signal.SIGSTOP, signal.SIGKILL):
            os.kill(keeper, number), os.kill(executor, number)
        until(lambda: not alive(pid), "the command to die")
    finally:
        os.kill(supervisor, signal.SIGCONT)
