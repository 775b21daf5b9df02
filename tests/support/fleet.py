"""A fleet made as docs/fleet.md says: `sublet init`, then one command for each role."""

import os
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import sublet
from sublet.auth import credentials
from sublet.bus.connection import Bus
from sublet.contracts.credentials import Credentials
from sublet.host import processes
from tests.support.cluster import (
    AS_NOBODY,
    NO_HTTP,
    SUBLET,
    assert_no_traceback,
    clean_environment,
    free_port,
    remove_cgroups_of,
    until,
)

# For a node whose guests must run this Python, which another account may not be able to read.
AS_THIS_USER = {"guest_user": "", "prefix": AS_NOBODY if os.geteuid() == 0 else ()}


@contextmanager
def scratch_folder():
    """A folder that other accounts can enter, on a disk."""
    with tempfile.TemporaryDirectory(prefix="sublet-test-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
        remove_cgroups_of(Path(folder))


@contextmanager
def module_fleet(nats_server, **options):
    """A fleet with no HTTP services, for a fixture that all the tests of a module share."""
    with scratch_folder() as folder:
        made = Fleet(folder / "site", nats_server, **options)
        made.env |= NO_HTTP
        try:
            yield made
        finally:
            made.close()
            print(made.logs())
        made.assert_no_traceback()


class Fleet:
    """A fleet's folder, and the roles that a test starts from it. `program` is the `sublet` to run.

    With a network, each role runs on the host of its own name, and commands run on the host `desk`.
    With `guest_user`, nodes lend as `sublet init` set them to. Without it, their guests have no sandbox, so that
    they see the test's files, unless a test gives `guest_users` or `guests_sandbox`.
    """

    def __init__(
        self,
        folder,
        nats_server,
        brokers=1,
        nodes=("n1",),
        users=("alice", "bob"),
        network=None,
        program=SUBLET,
        guest_user=None,
    ):
        folder.mkdir()
        folder.chmod(0o755)
        self.folder, self.network, self.roles, self._clients = folder, network, {}, {}
        self.program, self._guest_user = program, guest_user
        self.env = clean_environment() | {
            "SUBLET_NATS_SERVER": str(nats_server),
            "SUBLET_STATE": str(folder / "none"),
        }
        self.brokers = [f"b{number}" for number in range(1, brokers + 1)]
        addresses = [
            network.address[name] if network else f"127.0.0.1:{free_port()}" for name in self.brokers
        ]
        self._broker_folders = {
            name: it.replace(":", "-") for name, it in zip(self.brokers, addresses, strict=True)
        }
        flags = [
            f"--{flag}={value}"
            for flag, values in {"broker": addresses, "node": nodes, "user": users}.items()
            for value in values
        ]
        done = self.sublet("init", *flags, *([f"--guest-user={guest_user}"] if guest_user else ()))
        assert done.returncode == 0, done.stderr

    def file_of(self, name):
        places = (f"users/{name}", f"nodes/{name}", name)
        return next(
            path for place in places if (path := self.folder / "fleet" / place / "credentials.json").exists()
        )

    def _on(self, host):
        return self.network.prefix(host) if self.network else []

    def sublet(self, *arguments, user=None):
        env = self.env | ({"SUBLET_CREDENTIALS": str(self.file_of(user))} if user else {})
        command = [*self._on("desk"), self.program, *map(str, arguments)]
        return subprocess.run(command, env=env, cwd=self.folder, capture_output=True, text=True, timeout=90)

    def client(self, user="admin"):
        def make():
            return sublet.Client(credentials=self.file_of(user))

        if user not in self._clients:
            self._clients[user] = self.network.on("desk", make) if self.network else make()
        return self._clients[user]

    async def bus(self, name):
        return await Bus.connect(credentials.read(self.file_of(name), Credentials), "test", seconds=10)

    def start(self, name, *arguments, prefix=(), **settings):
        env = self.env | {f"SUBLET_{key.upper()}": str(value) for key, value in settings.items()}
        command = [*self._on(name), *prefix, self.program, *map(str, arguments)]
        with open(self.folder / f"{name}.log", "ab") as log:
            self.roles[name] = subprocess.Popen(command, env=env, cwd=self.folder, stdout=log, stderr=log)
        return self.roles[name]

    def start_broker(self, name, *flags, **options):
        self.start(name, "broker", f"fleet/brokers/{self._broker_folders[name]}", *flags, **options)

    def start_scheduler(self, name="s1", **settings):
        self.start(name, "scheduler", "--config", "fleet/scheduler/sublet.toml", **settings)

    def start_node(self, name="n1", gpus=2, **settings):
        usual = {"state": self.folder / name, "harvest_idle_window": 0.2}
        if not self._guest_user:
            usual["harvest_allow_exec"] = True
        if not (self._guest_user or "guest_users" in settings):
            usual["guest_user"] = "nobody" if os.geteuid() == 0 else ""
            usual |= {"guests_sandbox": False, "trust_guests": True}
        if settings.get("prefix") is AS_NOBODY:
            self.folder.chmod(0o777)
        self.start(
            name,
            "node",
            "--config",
            f"fleet/nodes/{name}/sublet.toml",
            "--simulate",
            gpus,
            **usual | settings,
        )

    def up(self, scheduler=None, **node):
        for name in self.brokers:
            self.start_broker(name)
        self.start_scheduler(**scheduler or {})
        self.start_node(**node)
        return self.until_harvestable(node.get("gpus", 2))

    def up_with_nodes(self, *names, gpus=2, **settings):
        self.start_broker("b1")
        self.start_scheduler()
        for name in names:
            self.start_node(name, gpus, **settings)
        return self.until_harvestable(gpus * len(names))

    def claim(self, node, **options):
        return sublet.claim(state=self.folder / node, **{"strict": True} | options)

    def until_harvestable(self, count):
        def ready():
            seen[:] = [(gpu.node, gpu.state, gpu.reason) for gpu in self.client().gpus()]
            return [state for _, state, _ in seen].count("harvestable") == count

        seen = ["an answer"]
        until(ready, seen)
        return self

    def run(self, user, script, **options):
        """Returns the finished job and what it printed."""
        job = self.client(user).run(["sh", "-c", script], **{"cwd": "/"} | options)
        return job, self.output(job.id)

    def end_jobs(self):
        """Cancel every user's unfinished jobs, and wait for them."""
        for job in self.client().jobs(states=["queued", "running"]):
            self.client().cancel(job.id)
            self.client().wait(job.id, 40)

    def output(self, job_id):
        return "".join(chunk.text for chunk in self.client().logs(job_id) if chunk.stream != "sublet")

    def pid(self, role, service):
        """The PID of a service under a role's supervisor, or None while it is down."""
        mark = b"nats.conf" if service == "nats" else f"_{service}\0".encode()
        return next(
            (
                pid
                for pid in processes.children(self.roles[role].pid)
                if mark in processes.read(f"/proc/{pid}/cmdline")
            ),
            None,
        )

    def signal(self, role, number):
        """Signal a role's supervisor and its services at once, as when a host loses power or freezes."""
        for pid in [self.roles[role].pid, *processes.children(self.roles[role].pid)]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        if number == signal.SIGKILL:
            self.roles[role].wait()

    def leader(self):
        pid = next(it.pid for it in until(self.client().status).services if it.name == "scheduler")
        return next(name for name, role in self.roles.items() if role.pid == processes.parent(pid))

    def stop(self, *names):
        for name in names:
            if self.roles[name].poll() is None:
                self.signal(name, signal.SIGCONT)
                self.roles[name].terminate()
        for name in names:
            self.roles[name].wait(40)

    def close(self):
        for client in self._clients.values():
            client.close()
        self.stop(*(name for name in self.roles if name not in self.brokers))
        self.stop(*self.roles)

    def assert_no_traceback(self):
        assert_no_traceback(self.folder.glob("*.log"))

    def logs(self):
        return "".join(
            f"--- {log.name}\n{log.read_text()[-3000:]}" for log in sorted(self.folder.glob("*.log"))
        )
