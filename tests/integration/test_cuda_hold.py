"""The CUDA hold, with NVIDIA's real library: an owner who changes nothing finds the GPU empty, and is never broken."""

import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from sublet.host import processes
from sublet_executor.guests import lease_cgroups
from tests.support import cuda, stand_in
from tests.support.cluster import AS_NOBODY, NOBODY, SUBLET, alive, until
from tests.support.cuda import NO_DEVICE, OWNER, WITHOUT_MKNOD, python
from tests.support.needs import need, need_cgroups, need_root

GUEST_MIB, EMPTY_MIB = 70_000, 3
# Holds memory on the stand-in's GPU that it was given.
GUEST = f'exec 9> "$STAND_IN_NVML/gpu$CUDA_VISIBLE_DEVICES/compute/$$_{GUEST_MIB}"; flock 9; exec sleep 170'


class Host:
    """A lending node on the stand-in driver, and its owners. `prefix` goes before an owner's command."""

    def __init__(self, stack, client, driver, env, prefix):
        self.client, self.driver, self.env, self.prefix, self._stack = client, driver, env, prefix, stack
        self.until_covered()

    def until_covered(self):
        return until(lambda: (gpus := self.client.gpus()) and gpus[0].cuda_hold and gpus[0].cuda_hold.covers)

    @property
    def executor(self):
        return next(it.pid for it in self.client.status().services if it.name == "executor")

    def lend(self, count, requeue=True):
        options = {"cwd": "/", "pin": "index", "env": {"STAND_IN_NVML": str(self.driver.root)}}
        lent = sum(it.state == "leased" for it in self.client.gpus())
        jobs = [self.client.submit(["sh", "-c", GUEST], requeue=requeue, **options) for _ in range(count)]
        self.until_full(lent + count)
        return jobs

    def until_full(self, count):
        def full():
            gpus = self.client.gpus()
            reasons[:] = [it.reason for it in gpus]
            lent = [it for it in gpus if it.state == "leased"]
            return sum((it.memory_used_bytes or 0) >= GUEST_MIB * 2**20 for it in lent) == count

        reasons = ["an answer"]
        until(full, reasons)

    def start(self, command, prefix=None, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        words = [*(self.prefix if prefix is None else prefix), *command]
        process = self._stack.enter_context(
            subprocess.Popen(words, env=os.environ | self.env | variables, **pipes)
        )
        self._stack.callback(process.kill)
        return process

    def signals(self, *jobs):
        return [[it.owner_signal for it in self.client.job(job).attempts if it.ended_at] for job in jobs]


@pytest.fixture
def host(scratch, _nvml_library, up, fleet):
    """Starts a node: `sublet up` as root or as an ordinary user, or a fleet's node as root."""
    need_root()
    with ExitStack() as stack:

        def start(kind, gpus=2, **settings):
            driver = stand_in.StandIn(scratch / "driver", _nvml_library, gpus)
            for index in range(gpus):
                driver.set(index, pci=f"00000000:{index:02x}:00.0")
            subprocess.run(["chmod", "-R", "a+rwX", driver.root], check=True)
            env = cuda.with_the_hold(driver, scratch / "home")
            env |= {f"SUBLET_HARVEST_{key.upper()}": value for key, value in settings.items()}
            if kind == "root node":
                etc = cuda.OwnEtc(scratch / "etc")
                stack.callback(etc.close)
                site = fleet()
                site.env |= env
                site.start_broker("b1")
                site.start_scheduler()
                options = {"guest_user": "nobody", "trust_guests": True, "guests_sandbox": False}
                options |= {"state": site.folder / "n1", "harvest_allow_exec": True, "harvest_idle_window": 0}
                prefix = [*etc.prefix, *WITHOUT_MKNOD]
                site.start("n1", "node", "--config", "fleet/nodes/n1/sublet.toml", prefix=prefix, **options)
                made = Host(
                    stack, site.client(), driver, env | {"HOME": "/nonexistent"}, [*etc.prefix, *AS_NOBODY]
                )
                made.site, made.etc = site, etc
                return made
            prefix = AS_NOBODY if kind == "ordinary user" else WITHOUT_MKNOD
            cluster = up(
                gpus=0, window="0", env=env, prefix=prefix, state=scratch / "home/state", stop_grace=0
            )
            made = Host(stack, cluster.client, driver, env, prefix)
            made.cluster = cluster
            return made

        yield start


def says(owner):
    return tuple(map(int, owner.stdout.readline().split()))


def is_waiting(process):
    return not select.select([process.stdout], [], [], 0)[0]


# They start ten at a time.
OWNERS = int(os.environ.get("HOLD_OWNERS", 20))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["root node", "ordinary user"])
def test_an_unchanged_owner_finds_its_gpu_empty_every_time_and_the_neighbour_lives(host, kind, scratch):
    node = host(kind, gpus=11)
    for index in range(11):
        node.driver.set(index, release_ms=800)
    node.lend(11, requeue=False)
    neighbour, found = node.client.gpus()[0].job_id, []
    for number in range(OWNERS // 10):
        if number:
            until(lambda: [it.state for it in node.client.gpus()].count("harvestable") == 10)
            node.lend(10, requeue=False)

        # Each starts with the neighbour's GPU in its environment, and chooses another from Python.
        owners = [node.start(python(OWNER, index), CUDA_VISIBLE_DEVICES="0") for index in range(1, 11)]
        found += map(says, owners)
        for owner in owners:
            owner.communicate()
    assert found == [(NO_DEVICE, EMPTY_MIB)] * OWNERS
    assert [it.status for it in node.client.job(neighbour).attempts] == ["running"]
    report = until(lambda: (it := node.client.report()).needless and it.needless[0].times == OWNERS and it)
    assert [(it.signal, it.count) for it in report.handback_times] == [("cuda_init", OWNERS)]
    assert (report.needless[0].program[:6], report.needless[0].guests_evicted) == ("python", OWNERS)
    if kind == "root node":
        assert node.until_covered().startswith("the programs of all users")
        assert len(list(node.etc.changes.glob("nvidia/*/sublet*"))) == 1
        node.site.stop("n1")
        assert list(node.etc.changes.glob("nvidia/*/*")) == []
    else:
        (link,) = scratch.glob("home/.nv/*/sublet-*")
        assert (link.lstat().st_uid, f"keeps a link at {link}" in node.cluster.log.read_text()) == (
            NOBODY,
            True,
        )
        node.cluster.stop()
        assert not link.is_symlink()


def test_without_the_hold_the_same_owner_finds_the_guests_memory(host, scratch):
    node = host("root")
    node.lend(2)
    assert says(node.start(python(OWNER, 1), HOME=str(scratch))) == (NO_DEVICE, GUEST_MIB + EMPTY_MIB)


@contextmanager
def frozen(pid):
    need_cgroups()
    cgroup = lease_cgroups.create(f"frozen-{pid}")
    try:
        (cgroup / "cgroup.procs").write_text(str(pid))
        (cgroup / "cgroup.freeze").write_text("1")
        yield
    finally:
        until(lambda: not lease_cgroups.populated(cgroup))
        lease_cgroups.remove(cgroup)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["root", "ordinary user"])
def test_it_fails_open_in_every_way_and_mends_itself(host, kind):
    """The guest's memory never comes back here, so only a failure lets an owner go before the limit of 30 s."""
    node = host(kind, gpus=1)
    node.driver.set(0, slow_release="")
    node.lend(1)

    def held_owner():
        process = until(lambda: cuda.hold_process_of(node.executor))
        node.until_covered()

        def is_held():
            owner = node.start(python(OWNER, 0))
            until(
                lambda: owner.pid in [it.pid for it in node.cluster.client.claims()] or not is_waiting(owner)
            )
            return is_waiting(owner) and owner

        return process, until(is_held)

    def goes_on(owner, process):
        assert says(owner)[0] == NO_DEVICE
        until(lambda: not alive(process), "the hold process to die")

    for number in (signal.SIGKILL, signal.SIGSTOP):
        process, owner = held_owner()
        os.kill(process, number)
        goes_on(owner, process)

    process, owner = held_owner()
    with frozen(process):
        goes_on(owner, process)

    process, owner = held_owner()
    subprocess.run([*node.prefix, "prlimit", f"--pid={process}", "--nofile=3"], check=True)
    # It must not find its open refused, as the kernel would do for a hold process with no descriptor.
    reader = node.start(
        python("import glob, os; print(len(open(*glob.glob(os.environ['HOME'] + '/.nv/*/*')).read()))")
    )
    assert says(reader) == (0,)
    goes_on(owner, process)

    if kind == "root":  # the limit itself, with no executor to say when the memory is back
        process, owner = held_owner()
        os.kill(node.executor, signal.SIGKILL)
        goes_on(owner, process)


@pytest.mark.parametrize("kind", ["root", "ordinary user"])
def test_with_the_executor_frozen_an_owner_goes_on_once_the_keeper_has_killed_its_guest(host, kind):
    node = host(kind, gpus=1)
    node.lend(1)
    os.kill(executor := node.executor, signal.SIGSTOP)
    assert says(node.start(python(OWNER, 0))) == (NO_DEVICE, EMPTY_MIB)
    os.kill(executor, signal.SIGCONT)


def test_guests_monitors_and_programs_with_no_gpu_pass_and_evict_nobody(host, scratch):
    node = host("root")
    (job,) = node.lend(1)
    start_cuda = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    shutil.copy(python("")[0], monitor := scratch / "nvidia-smi")
    (link,) = scratch.glob("home/.nv/*/*")
    passers = [
        node.start([monitor, *python(start_cuda)[1:]]),
        node.start(["sh", "-c", f"cat {link}; echo {NO_DEVICE}"]),
        *(node.start(python(start_cuda), CUDA_VISIBLE_DEVICES=none) for none in ("", "-1", "NoDevFiles")),
    ]
    assert list(map(says, passers)) == [(NO_DEVICE,)] * 5
    guest = node.client.run([*WITHOUT_MKNOD, *python(start_cuda)], cwd="/")
    assert (guest.state, len(guest.attempts), node.signals(job), node.client.claims()) == (
        "succeeded",
        1,
        [[]],
        [],
    )

    # A program that names no GPU may use any, and its claim lasts until it exits.
    owner = node.start(python(f"{start_cuda}; import sys; sys.stdout.flush(); input()"))
    assert says(owner) == (NO_DEVICE,)
    assert [(it.pid, it.gpus) for it in node.client.claims()] == [(owner.pid, (0, 1))]
    until(lambda: node.signals(job) == [["cuda_init"]])
    assert "the CUDA hold covers the programs of root." in node.cluster.sublet("gpus").stdout
    assert [it["status"] for it in node.cluster.json("doctor") if it["name"] == "CUDA hold"] == ["ok"]
    owner.kill()
    until(lambda: "STARTED CUDA, SEEN ON NO GPU" in node.cluster.sublet("report").stdout)


def test_a_launcher_that_starts_cuda_and_then_executes_a_trainer_for_another_gpu_is_held_twice(host):
    node = host("root")
    node.lend(2)
    launcher = (
        "import ctypes, os, sys; ctypes.CDLL('libcuda.so.1').cuInit(0); os.execv(sys.argv[1], sys.argv[1:])"
    )
    owner = node.start(python(launcher, *python(OWNER, 1)), CUDA_VISIBLE_DEVICES="0")
    assert says(owner) == (NO_DEVICE, EMPTY_MIB)


def test_without_root_a_backup_evicts_nobody_and_an_owner_is_held_even_if_no_new_file_can_be_made(
    host, scratch
):
    node = host("ordinary user", gpus=1)
    (job,) = node.lend(1)
    (link,) = scratch.glob("home/.nv/*/*")
    assert (link.read_text(), node.cluster.client.claims(), node.signals(job)) == ("", [], [[]])
    link.readlink().parent.chmod(0o555)
    assert says(node.start(python(OWNER, 0))) == (NO_DEVICE, EMPTY_MIB)
    until(lambda: "Permission denied" in (node.client.gpus()[0].cuda_hold.problem or ""))


def test_cupy_as_the_owner_is_held(host):
    folder = Path(sys.prefix, "cupy")
    need(folder.exists(), f"needs CuPy: pip install --target {folder} cupy-cuda12x")
    node = host("root")
    jobs = node.lend(2)
    program = (
        "import cupy, os; os.environ['CUDA_VISIBLE_DEVICES'] = '1'; print(int(cupy.cuda.is_available()))"
    )
    assert says(node.start([sys.executable, "-c", program], PYTHONPATH=str(folder))) == (0,)
    until(lambda: ["cuda_init"] in node.signals(*jobs))
    firsts = {(it.gpus, it.owner_signal) for job in jobs for it in node.client.job(job).attempts[:1]}
    assert firsts == {((0,), None), ((1,), "cuda_init")}


def test_with_named_only_programs_that_name_their_gpus_are_held(host):
    node = host("root", gpus=1, cuda_hold="named")
    (job,) = node.lend(1)
    assert says(node.start(python("import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"))) == (
        NO_DEVICE,
    )
    assert node.signals(job) == [[]]
    assert says(node.start(python(OWNER, 0))) == (NO_DEVICE, EMPTY_MIB)


@pytest.mark.parametrize("kind", ["root", "ordinary user"])
def test_a_container_that_mounts_the_folder_is_held_and_a_deleted_file_or_link_comes_back(
    host, kind, scratch
):
    node = host(kind, gpus=1)
    (link,) = scratch.glob("home/.nv/*/*")
    folder = link.readlink().parent
    shutil.rmtree(folder)
    link.unlink()
    until(link.exists)
    (profiles := scratch / "container/.nv/nvidia-application-profiles-rc.d").mkdir(parents=True)
    script = f'mount --bind -o ro {folder} {profiles} && exec "$@"'
    container = [
        "unshare",
        "--mount",
        "--pid",
        "--mount-proc",
        "--fork",
        "--kill-child",
        "sh",
        "-c",
        script,
        "sh",
        *node.prefix,
    ]
    node.lend(1)
    for _ in range(2):
        node.until_full(1)
        owner = node.start(python(OWNER, 0), prefix=container, HOME=str(scratch / "container"))
        assert says(owner) == (NO_DEVICE, EMPTY_MIB)
        owner.communicate()


def test_a_claim_of_the_hold_ends_once_the_driver_lists_its_program(lending):
    job, _ = lending.start_guest("stubborn")
    index = job.attempts[0].gpus[0]
    lending.spawn(SUBLET, "occupy", "--gpu", str(index))
    lending.until_gpu(index, "busy", "in use by PID")
    assert (lending.until_ended(job.id).owner_signal, lending.client.claims()) == ("cuda_init", [])
    assert processes.exists(cuda.hold_process_of(lending.service("executor").pid))
