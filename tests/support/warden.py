"""Cgroups made for a test beneath its own, with users' slices in them, and a warden that sees only those.

def test_something(fleet, user_slices):
    site, user = fleet(), user_slices.add()
    start_warden(site, user_slices)  # or: up(env=user_slices.variables())
    user.start(HOG)
    until(lambda: user.cpu_limit == 0.2)
"""

import asyncio
import os
import pwd
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from sublet.auth import credentials
from sublet.bus.connection import Bus
from sublet.contracts import subjects
from sublet.contracts.base import encode
from sublet.contracts.credentials import Credentials
from sublet.contracts.usage import HostLimits, HostUsage, UserUse
from sublet.host import cgroups, processes
from tests.support.cluster import NOBODY, until
from tests.support.needs import need

HOG = ["sh", "-c", "while :; do :; done"]
CONTROLLERS = ("cpu", "cpuacct", "memory")
_PERIOD_MICROSECONDS = 100_000
_HOLDER = """
import sys
held = []
for line in sys.stdin:
    held = held[: int(line)] + [b"x" * 2**20 for _ in range(int(line) - len(held))]
    print(line, end="", flush=True)
"""


def remove_empty(cgroup):
    for path, _, _ in os.walk(cgroup, topdown=False):
        with suppress(OSError):
            os.rmdir(path)


class SliceFiles:
    """What the kernel says of a slice, on cgroup v1 or v2, with none of the warden's code."""

    def __init__(self, folders, v2):
        self.folders, self.v2 = folders, v2

    def file(self, name):
        return self.folders[name.partition(".")[0]] / name

    def table(self, name):
        return {line.split()[0]: int(line.split()[1]) for line in self.file(name).read_text().splitlines()}

    def _limit(self, old_name, name):
        """A controller that systemd has not yet enabled has no file."""
        with suppress(FileNotFoundError):
            word = self.file(name if self.v2 else old_name).read_text().split()[0]
            return int(word) if word.isdigit() and int(word) < 2**62 else None
        return None

    def _set(self, old_name, name, value):
        self.file(name if self.v2 else old_name).write_text(str(value or ("max" if self.v2 else -1)))

    @property
    def cpu_limit(self):
        quota = self._limit("cpu.cfs_quota_us", "cpu.max")
        return quota and quota / _PERIOD_MICROSECONDS

    @cpu_limit.setter
    def cpu_limit(self, cores):
        self._set("cpu.cfs_quota_us", "cpu.max", cores and round(cores * _PERIOD_MICROSECONDS))

    @property
    def memory_limit(self):
        return self._limit("memory.limit_in_bytes", "memory.max")

    @memory_limit.setter
    def memory_limit(self, size):
        self._set("memory.limit_in_bytes", "memory.max", size)

    @property
    def oom_kills(self):
        name = "memory.events" if self.v2 else "memory.oom_control"
        files = self.folders["memory"].rglob(name)
        return sum(int(it.read_text().partition("oom_kill ")[2].split()[0]) for it in files)

    def cores_while_throttled(self, periods=8):
        """The cores that the slice uses, averaged until it has been throttled in so many periods. No clock is read."""

        def counts():
            stat = self.table("cpu.stat")
            used = stat["usage_usec"] if self.v2 else int(self.file("cpuacct.usage").read_text()) / 1000
            return stat["nr_throttled"], stat["nr_periods"], used

        def after(throttled):
            return until(lambda: (now := counts())[0] >= throttled and now, "the slice to be throttled")

        first = after(counts()[0] + 1)
        last = after(first[0] + periods)
        return (last[2] - first[2]) / ((last[1] - first[1]) * _PERIOD_MICROSECONDS)


class UserSlice(SliceFiles):
    """One user's slice. Its processes are the test's own, and run as the test's user."""

    def __init__(self, roots, v2, uid):
        super().__init__({name: root / f"user-{uid}.slice" for name, root in roots.items()}, v2)
        self.uid, self.name = uid, str(uid)
        with suppress(KeyError):
            self.name = pwd.getpwuid(uid).pw_name
        self.started = []
        self.make()

    def make(self):
        for folder in self.folders.values():
            (folder / "session-1.scope").mkdir(parents=True, exist_ok=True)

    def remove(self):
        """Kill the slice's processes and remove it, as when the user logs out."""
        for process in self.started:
            process.kill()
            process.communicate()
        self.started = []
        for folder in self.folders.values():
            until(lambda folder=folder: remove_empty(folder) or not folder.exists(), f"{folder} to empty")

    def start(self, command=HOG, **options):
        def enter():
            processes.stop_with_parent(9)
            for folder in self.folders.values():
                (folder / "session-1.scope/cgroup.procs").write_text("0")

        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        self.started.append(subprocess.Popen(command, preexec_fn=enter, text=True, **pipes | options))
        return self.started[-1]

    def hold(self, mebibytes, holder=None):
        """Start a process that holds this much memory. Pass it back as `holder` to change the amount."""
        holder = holder or self.start([sys.executable, "-S", "-c", _HOLDER])
        print(mebibytes, file=holder.stdin, flush=True)
        assert holder.stdout.readline() == f"{mebibytes}\n"
        return holder


class UserSlices:
    """A root for a warden. Its name is relative, so the warden looks beneath the cgroup that it shares with the test."""

    def __init__(self):
        own = {name: cgroups.own_cgroup(name) for name in CONTROLLERS}
        self._v2 = not all(own.values())
        own = dict.fromkeys(CONTROLLERS, cgroups.own_cgroup()) if self._v2 else own
        passed_down = processes.read(f"{own['cpu']}/cgroup.subtree_control").split()
        need(
            all(it and os.access(it, os.W_OK) for it in own.values())
            and (not self._v2 or {b"cpu", b"memory"} <= set(passed_down)),
            "needs cgroups with the cpu and memory controllers; make test-systemd tests limits in a virtual machine",
        )
        self.root = f"sublet-test-{os.urandom(6).hex()}"
        self._roots = {name: Path(folder, self.root) for name, folder in own.items()}
        self._users = []
        if self._v2:
            self._roots["cpu"].mkdir()
            (self._roots["cpu"] / "cgroup.subtree_control").write_text("+cpu +memory")

    def add(self, uid=NOBODY):
        self._users.append(UserSlice(self._roots, self._v2, uid))
        return self._users[-1]

    def settings(self, **changes):
        """The warden's settings, for `Fleet.start` and `Fleet.start_node`."""
        usual = {"enabled": True, "enforce": True, "interval": 0.1} | changes | {"root": self.root}
        return {f"warden_{key}": value for key, value in usual.items()}

    def variables(self, **changes):
        """The warden's settings as variables, for `up(env=...)`."""
        return {f"SUBLET_{key.upper()}": str(value) for key, value in self.settings(**changes).items()}

    def close(self):
        for user in self._users:
            user.remove()
        for root in self._roots.values():
            remove_empty(root)


def start_warden(site, slices, host="n1", ports_warden=0, **changes):
    """`sublet warden` with a node's credentials. Its role in the fleet is `warden-HOST`."""
    config = f"fleet/nodes/{host}/sublet.toml"
    settings = slices.settings(**changes) | {"state": site.folder / host, "ports_warden": ports_warden}
    return site.start(f"warden-{host}", "warden", "--config", config, **settings)


class Hub:
    """A stand-in for the policy service. It writes a host's limits and receives its reports."""

    def __init__(self, login, host):
        self._login, self.host = login, host

    @classmethod
    def of_fleet(cls, site, host="n1"):
        return cls(credentials.read(site.file_of("scheduler"), Credentials), host)

    @classmethod
    def of_cluster(cls, cluster):
        return cls(credentials.resolve(cluster.url_of("hub"), None), cluster.node)

    def _run(self, work):
        async def connected():
            bus = await Bus.connect(self._login, "test", seconds=10)
            try:
                return await work(bus)
            finally:
                await bus.close()

        return until(lambda: asyncio.run(connected()), "the broker and its streams")

    def write(self, data):
        self._run(lambda bus: bus.store(subjects.limits_key(self.host), data))

    def ask(self, *limits, written_at=None):
        self.write(encode(HostLimits(time.time() if written_at is None else written_at, limits)))

    def until_report(self, condition=lambda report: report):
        """The condition's first true value, on a report made from now on."""

        async def listen(bus):
            heard, report = asyncio.Queue(), None
            await bus.subscribe(subjects.usage(self.host), heard.put_nowait)
            with suppress(TimeoutError):
                async with asyncio.timeout(40):
                    while True:
                        report = msgspec.json.decode((await heard.get()).data, type=HostUsage)
                        if value := condition(report):
                            return value
            raise AssertionError(f"no such report; the last was {report}")

        return self._run(listen)


@contextmanager
def reporting(site, *users):
    """Send what the warden of n1 would send while these users each keep two cores busy."""
    uses = tuple(UserUse(kind="login", user=it, cpu_cores=2, memory_bytes=2**20) for it in users)
    done = threading.Event()

    async def report():
        bus = await site.bus("n1")
        while not done.is_set():
            await bus.publish(subjects.usage("n1"), encode(HostUsage(interval_seconds=0.1, users=uses)))
            await asyncio.sleep(0.1)
        await bus.close()

    thread = threading.Thread(target=asyncio.run, args=(report(),))
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
