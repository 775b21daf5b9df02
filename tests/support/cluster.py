"""A real `sublet up` in a scratch folder, with ways to inspect it and to kill or freeze its services."""

import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import sublet
from sublet.host import cgroups, processes
from sublet_executor.guests import guest_cgroups, lease_cgroups

SUBLET = str(Path(sys.executable).with_name("sublet"))
GUESTS = Path(__file__).with_name("guests.py")
NO_HTTP = {"SUBLET_NODE_LISTEN": "off", "SUBLET_GATEWAY_LISTEN": "off"}
NOBODY = 65534
# Python may be installed under root's home, so an ordinary user keeps the one right to read any file.
AS_NOBODY = [
    "setpriv",
    *(f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


def until(condition, what=None, seconds=90):
    """Wait for the condition, and return its first true value. The time limit only turns a hang into a failure."""
    began = time.monotonic()
    deadline = began + seconds
    while True:
        try:
            if value := condition():
                return value
        except sublet.Unreachable:
            pass
        assert time.monotonic() < deadline, f"still waiting for {what or 'the condition'}"
        # Polling slows down, since it takes CPU from guests, which run at a lower priority.
        time.sleep(min(0.01 + (time.monotonic() - began) / 10, 0.1))


def http(url, body=None, token=None, **headers):
    """Return a request's status and its reply, decoded if it is JSON. A body that is not bytes is sent as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    request = urllib.request.Request(
        url, data, headers | ({"Authorization": f"Bearer {token}"} if token else {})
    )
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
        is_json = "json" in response.headers.get("Content-Type", "")
        return response.status, json.loads(text) if is_json else text


def _own_ports():
    """This worker's ports, in turn. None is another worker's, or 2000 above one, since a test may bind it only later."""
    ports = [it for start in (20000, 24000, 28000) for it in range(start, start + 2000)]
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    own = ports[worker :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]
    return itertools.cycle(random.SystemRandom().sample(own, len(own)))


_PORTS = _own_ports()


def free_port():
    """A free port outside the kernel's ephemeral range. The port 2000 above, a broker's route port, is free too."""
    for port in itertools.islice(_PORTS, 100):
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 2000)),
        ):
            return port
    raise AssertionError("no free port")


def assert_no_traceback(logs):
    """The message is one line that starts with the exception, so that pytest's closing summary names the cause."""
    for log in logs:
        if found := re.search(r"Traceback.*\n(?:[ |+].*\n)*.*", log.read_text().replace("\\n", "\n") + "\n"):
            lines = [it.strip() for it in found[0].splitlines() if it.strip(" ^~")]
            raise AssertionError(f"{log.name} has a traceback: {' < '.join(reversed(lines))}")


def all_beneath(folder):
    """Every path beneath a folder. Unlike `rglob`, this passes over a subfolder that is removed meanwhile."""
    return [Path(top, name) for top, folders, files in os.walk(folder) for name in (*folders, *files)]


def alive(pid):
    return processes.start_ticks(pid) is not None


def guest(name, *arguments):
    """The command for one of the programs in guests.py."""
    return [sys.executable, str(GUESTS), name, *map(str, arguments)]


TEST_SETTINGS = {
    # Tests keep every core busy, so at the default priority their guests would hardly run.
    "SUBLET_GUESTS_CPU_PRIORITY": "low",
    # A virtual machine can show almost no free memory for a moment. The floor under a cgroup's cap still holds.
    "SUBLET_GUESTS_MIN_FREE_MEMORY": "1",
}


def clean_environment():
    """This process's variables without Sublet's settings, and with every listener on any free port."""
    prefixes = ("SUBLET_", "NATS_", "OTEL_", "CUDA_", "SLURM_", "AWS_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    env |= dict.fromkeys(["SUBLET_NODE_LISTEN", "SUBLET_GATEWAY_LISTEN"], "127.0.0.1:0")
    if "PYTEST_VERSION" in env:  # benchmarks keep the defaults
        env |= TEST_SETTINGS
    return env | {
        f"SUBLET_PORTS_{name}": "0"
        for name in ("NATS", "EXECUTOR", "SENSOR", "SCHEDULER", "STORAGE", "WARDEN", "POLICY")
    }


def cgroups_of(node_folder):
    """The cgroups that exist for this node, in every hierarchy."""
    own = filter(None, map(cgroups.own_cgroup, ("", *guest_cgroups.CONTROLLERS)))
    parents = {parent for it in own for parent in (it, guest_cgroups.highest_uncapped(it))}
    return [it for parent in parents for it in lease_cgroups.of_node(parent, str(node_folder))]


def remove_cgroups_of(folder):
    """Remove the cgroups of every node under this folder. A killed executor leaves that to its successor."""
    for node in (it for it in all_beneath(folder) if it.name == "node"):
        for cgroup in cgroups_of(node):
            lease_cgroups.remove(cgroup)


class Cluster:
    """One `sublet up`, and a client of it. Further keywords are settings of the `harvest` section.

    `prefix` goes before the command, and `program` is the `sublet` to run. `host` is a `Network` with one host,
    named "host", on which the cluster and its client run.
    """

    def __init__(
        self,
        folder,
        nats_server,
        *flags,
        gpus=2,
        window="0.2s",
        env=None,
        prefix=(),
        state=None,
        host=None,
        program=SUBLET,
        **harvest,
    ):
        self.folder, self.program = folder, program
        self.log = folder / "up.log"
        self.state = state or folder / "state"
        self.env = clean_environment() | {
            "SUBLET_STATE": str(self.state),
            "SUBLET_NATS_SERVER": str(nats_server),
        }
        self.env |= {f"SUBLET_HARVEST_{key.upper()}": str(value) for key, value in harvest.items()}
        self.env |= env or {}
        self._prefix = [*(host.prefix("host") if host else ()), *prefix]
        self._flags = list(flags)
        self._flags += ["--simulate", str(gpus)] if gpus else []
        self._flags += ["--idle-window", window] if window else []
        self._started = []
        make_client = partial(sublet.Client, state=self.state)
        self.client = host.on("host", make_client) if host else make_client()
        self.process = None

    def start(self, *flags):
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                [*self._prefix, self.program, "up", *self._flags, *flags],
                env=self.env,
                cwd=self.folder,
                stdout=log,
                stderr=log,
                preexec_fn=processes.stop_with_parent,
            )
        until(lambda: (self.state / "connect.json").exists() or self.process.poll() is not None, "sublet up")
        assert self.process.poll() is None, self.log.read_text()
        self.connect = json.loads((self.state / "connect.json").read_text())
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
            code = self.process.wait(40)
            assert code == 0, f"sublet up exited with {code}: {self.log.read_text()[-300:]!r}"

    def kill_spawned(self):
        for process in self._started:
            process.kill()
            process.communicate()
        self._started.clear()

    def close(self):
        self.kill_spawned()
        self.client.close()
        self.stop()

    def logs(self):
        files = [self.log, *sorted(self.state.glob("logs/*.log"))]
        return "".join(
            f"--- {file.name}\n{file.read_text()[-6000:]}" for file in files if file.name != "nats.log"
        )

    def log_files(self):
        return [it for it in all_beneath(self.folder) if it.suffix == ".log"]

    def assert_no_traceback(self):
        assert_no_traceback(self.log_files())

    # Running commands.

    def sublet(self, *arguments, env=None, prefix=()):
        command = [*prefix, self.program, *map(str, arguments)]
        return subprocess.run(
            command, env=self.env | (env or {}), cwd=self.folder, capture_output=True, text=True, timeout=90
        )

    def json(self, *arguments):
        return json.loads(self.sublet(*arguments, "--json").stdout)

    def spawn(self, *command, env=None):
        """Start a process with pipes. It is killed when the test ends."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        # A shell that runs the tests in the background has SIGINT ignored, and children inherit that.
        pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        self._started.append(
            subprocess.Popen(command, env=self.env | (env or {}), cwd=self.folder, text=True, **pipes)
        )
        return self._started[-1]

    def claim(self, gpus=None, **options):
        return sublet.claim(gpus, state=self.state, **{"strict": True} | options)

    def hold(self, *flags, prefix=(), command=("sh", "-c", "echo holding; exec cat"), env=None):
        """Start an owner's `sublet claim`, and return its process once its command is running."""
        owner = self.spawn(*prefix, self.program, "claim", *flags, "--", *command, env=env)
        assert owner.stdout.readline() == "holding\n", owner.stderr.read()
        return owner

    def publish(self, subject, body):
        """Publish as `nats pub` does, with none of Sublet's code."""
        url = urlsplit(self.connect["nats_url"])
        login = json.dumps({"user": unquote(url.username), "pass": url.password, "verbose": False})
        with socket.create_connection((url.hostname, url.port)) as sock, sock.makefile("rb") as replies:
            replies.readline()
            sock.sendall(
                f"CONNECT {login}\r\nPUB {subject} {len(body)}\r\n".encode() + body + b"\r\nPING\r\n"
            )
            assert replies.readline() == b"PONG\r\n"

    def url_of(self, account):
        """The URL with which the hub or the node logs in."""
        config = json.loads((self.state / "broker/nats.conf").read_text())
        login = next(it["users"][0] for name, it in config["accounts"].items() if name.startswith(account))
        return (
            f"nats://{login['user']}:{login['password']}@127.0.0.1:{urlsplit(self.connect['nats_url']).port}"
        )

    # Inspecting and waiting.

    @property
    def node(self):
        return self.client.gpus()[0].node

    def service(self, name):
        return next(it for it in self.client.status().services if it.name == name)

    def metrics(self, name):
        lines = http(self.service(name).metrics_url)[1].splitlines()
        return {
            line.rpartition(" ")[0]: float(line.split()[-1]) for line in lines if not line.startswith("#")
        }

    def until_gpu(self, index, state, reason=""):
        def find():
            return next(
                (
                    g
                    for g in self.client.gpus()
                    if (g.index, g.state) == (index, state) and reason in g.reason
                ),
                None,
            )

        return until(find, f"GPU {index} to be {state} ({reason})")

    def until_all_harvestable(self):
        until(
            lambda: {gpu.state for gpu in self.client.gpus()} == {"harvestable"},
            "every GPU to be harvestable",
        )

    def until_job(self, job_id, condition):
        return until(lambda: condition(job := self.client.job(job_id)) and job, f"job {job_id}")

    def until_ended(self, job_id, attempt=1):
        job = self.until_job(
            job_id, lambda job: len(job.attempts) >= attempt and job.attempts[attempt - 1].ended_at
        )
        return job.attempts[attempt - 1]

    def output(self, job_id, **options):
        return b"".join(chunk.data for chunk in self.client.logs(job_id, **options)).decode()

    def start_guest(self, name, *arguments, **options):
        """Submit one of guests.py. Returns the job, and the PIDs that it printed once it was ready."""
        job_id = self.client.submit(guest(name, *arguments), **options)
        line = until(lambda: [it for it in self.output(job_id).splitlines() if it.startswith("pids ")], name)[
            0
        ]
        return self.client.job(job_id), [int(pid) for pid in line.split()[1:]]

    # Killing and freezing services.

    def signal(self, name, number):
        pid = until(lambda: (it := self.service(name)).running and it.pid, f"{name} to run")
        os.kill(pid, number)
        if number == signal.SIGKILL:
            until(lambda: not processes.status(pid))
        return pid

    def keep_down(self, *names):
        """Kill services, and freeze the supervisor so that it cannot restart them until `let_recover`."""
        pids = [self.service(name).pid for name in names]
        self.process.send_signal(signal.SIGSTOP)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        until(lambda: not any(map(processes.status, pids)))  # its last thread closes its ports

    def let_recover(self):
        self.process.send_signal(signal.SIGCONT)
