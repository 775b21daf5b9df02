"""The compose file and the systemd units. Only the last test needs a Docker engine."""

import configparser
import json
import os
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import threading
import urllib.error
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
import yaml

from sublet.config import load, schema
from sublet.host import paths, processes, tcp_listener
from sublet_executor.guests import lease_cgroups
from tests.support.cluster import AS_NOBODY, NOBODY, SUBLET, free_port, until
from tests.support.needs import need, need_program

ROOT = Path(__file__).parents[2]
UNITS = {
    role: ROOT / f"deploy/systemd/sublet-{role}.service"
    for role in ("broker", "scheduler", "policy", "gateway", "node", "warden")
}
SCRAPES = yaml.safe_load((ROOT / "deploy/prometheus.yml").read_text())["scrape_configs"]
PORT_VARIABLES = ("NATS_PORT", "GATEWAY_PORT", "JAEGER_PORT", "PROMETHEUS_PORT", "GRAFANA_PORT")
SUBMISSION = b'{"command":["echo","hello"]}'
_NODE_LISTENERS = ("ports.executor", "ports.sensor", "node.listen")
LISTENERS = {
    "scheduler": ("ports.scheduler", "ports.storage"),
    "gateway": ("gateway.listen",),
    "node": _NODE_LISTENERS,
}


def works(*command):
    return shutil.which(command[0]) and subprocess.run(command, capture_output=True).returncode == 0


def compose_file(*flags):
    """The services, as Compose itself reads them."""
    programs = [[str(ROOT / ".venv/tools/bin/docker-compose")], ["docker", "compose"]]
    program = next((it for it in programs if works(*it, "version")), None)
    need(program, "needs Docker Compose: micromamba create -p .venv/tools -c conda-forge docker-compose")
    command = [*program, "--file", ROOT / "docker-compose.yml", *flags, "config", "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def get(port, path, token=None):
    """The status and the body. The status is None while nothing listens."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()
    except OSError:
        return None, b""


def fetch(port, path, token=None):
    """The JSON at this path, once it is served."""
    return json.loads(until(lambda: (it := get(port, path, token))[0] == 200 and it[1], path))


def nats_pub(port, ca, password, subject, body):
    """What `nats pub --tlsca` does, with nothing of Sublet's in between."""
    with socket.create_connection(("127.0.0.1", port), timeout=20) as plain:
        with plain.makefile("rb") as greeting:
            assert json.loads(greeting.readline().removeprefix(b"INFO"))["tls_required"]
        tls = ssl.create_default_context(cadata=ca)
        with tls.wrap_socket(plain, server_hostname="127.0.0.1") as sock, sock.makefile("rb") as replies:
            login = json.dumps({"user": "user-demo", "pass": password, "verbose": False})
            sock.sendall(
                f"CONNECT {login}\r\nPUB {subject} {len(body)}\r\n".encode() + body + b"\r\nPING\r\n"
            )
            assert replies.readline() == b"PONG\r\n"


def follow_the_manual(read, nats_port, gateway_port):
    """Submit a job as docs/deploy.md shows. `read` gives a file in a container."""
    password = json.loads(read("gateway", "/etc/sublet/credentials.json"))["password"]
    nats_pub(nats_port, read("broker", "/etc/sublet/ca.pem"), password, "job.submit", SUBMISSION)
    token = read("gateway", "/etc/sublet/token")
    (job,) = until(
        lambda: [
            it
            for it in fetch(gateway_port, "/v1/jobs", token)["jobs"]
            if it["state"] not in ("queued", "running")
        ],
        "the job to end",
    )
    assert (job["state"], job["user"]) == ("succeeded", "demo"), job
    assert get(gateway_port, "/v1/jobs")[0] == 401
    until(lambda: len(fetch(gateway_port, "/v1/pool", token)["nodes"]) == 2, "both nodes")


class Jaeger(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.paths.add(self.path)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class LocalCompose:
    """The file's Sublet services as processes. Volumes become folders, and addresses become ports on loopback."""

    def __init__(self, folder, nats_server, jaeger_port):
        self.services = compose_file()
        self.folder = folder
        self.processes = {}
        self._spare = [free_port() for _ in range(16)]
        # By the address that another container would use.
        self.ports = {"jaeger:4318": jaeger_port, "broker:4222": self._spare.pop()}
        self._env = {"PATH": f"{Path(SUBLET).parent}:{os.defpath}", "SUBLET_NATS_SERVER": str(nats_server)}
        self._prefix = AS_NOBODY if os.geteuid() == 0 else []
        for service in self.services.values():
            for volume in (it for it in service.get("volumes", ()) if it["type"] == "volume"):
                (folder / volume["source"]).mkdir(exist_ok=True)
                if self._prefix:
                    os.chown(folder / volume["source"], NOBODY, NOBODY)

    def path(self, name, inside):
        """Fails for a path that the container would not have."""
        (volume,) = [it for it in self.services[name]["volumes"] if Path(inside).is_relative_to(it["target"])]
        part = volume.get("volume", {}).get("subpath", "")
        # A broker's folder is named after its address.
        part = part.replace("brokers/broker", f"brokers/127.0.0.1-{self.ports['broker:4222']}")
        return self.folder / volume["source"] / part / Path(inside).relative_to(volume["target"])

    def read(self, name, inside):
        return self.path(name, inside).read_text()

    def _local(self, name, text):
        if text.startswith("/"):
            return str(self.path(name, text))
        return re.sub(r"(?<=//)(?!localhost)[\w-]+:\d+", lambda it: f"127.0.0.1:{self.ports[it[0]]}", text)

    def _environment(self, name):
        given = self.services[name].get("environment", {})
        return self._env | {key: self._local(name, value) for key, value in given.items()}

    def _command(self, name, words):
        line = shlex.join(self._local(name, word) for word in words)
        line = line.replace("--broker broker", f"--broker 127.0.0.1:{self.ports['broker:4222']}")
        return [*self._prefix, *shlex.split(line)]

    def _listen_on_loopback(self, name):
        """Check that the container's own listeners could be reached and would be allowed, then move them."""
        _, role, *arguments = self.services[name]["command"]
        if role not in LISTENERS:
            return {}
        with mock.patch.dict(os.environ, self._environment(name), clear=True):
            settings = load.load(self.path(name, arguments[arguments.index("--config") + 1]))
        moved = {"SUBLET_METRICS_HOST": "127.0.0.1"}
        for key in LISTENERS[role]:
            section, field = key.split(".")
            value, free = getattr(getattr(settings, section), field), self._spare.pop()
            host, port = (
                tcp_listener.split_address(value) if field == "listen" else (settings.metrics_host, value)
            )
            assert tcp_listener.required_token(key, host, settings.token()), (
                f"{name}: {key} is on the container's loopback"
            )
            self.ports[f"{name}:{port}"] = free
            moved[schema.variable(key)] = f"127.0.0.1:{free}" if field == "listen" else str(free)
        return moved

    def run(self, name, *words):
        command, env = self._command(name, words), self._environment(name)
        return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, timeout=60)

    def start(self, name):
        with open(self.folder / f"{name}.log", "ab") as log:
            self.processes[name] = subprocess.Popen(
                self._command(name, self.services[name]["command"]),
                env=self._environment(name) | self._listen_on_loopback(name),
                cwd="/",
                stdout=log,
                stderr=log,
                preexec_fn=processes.stop_with_parent,
            )

    def healthy(self, name):
        assert not [name for name, it in self.processes.items() if it.poll() is not None], "these exited"
        return self.run(name, *self.services[name]["healthcheck"]["test"][1:]).returncode == 0

    def published(self, name):
        return self.ports[f"{name}:{self.services[name]['ports'][0]['target']}"]

    def down(self):
        for process in reversed(self.processes.values()):
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
        return {name: process.wait() for name, process in self.processes.items()}


@pytest.fixture
def jaeger():
    with ThreadingHTTPServer(("127.0.0.1", 0), Jaeger) as server:
        server.paths = set()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def local(scratch, nats_server, jaeger):
    if os.geteuid() == 0:
        need_program("setpriv", "util-linux")
    compose = LocalCompose(scratch, nats_server, jaeger.server_port)
    yield compose
    compose.down()
    logs = "".join(f"--- {log.name}\n{log.read_text()}" for log in sorted(scratch.glob("*.log")))
    print(logs)
    assert "Traceback" not in logs


def test_containers_are_unprivileged_and_publish_on_loopback_only():
    services = compose_file("--profile", "gpu")
    for name, service in services.items():
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}, name
        assert all(int(number) for number in service["user"].split(":")), name
        is_node = (service.get("command") or [])[1:2] == ["node"]
        for_sandboxes = [f"{it}=unconfined" for it in ("seccomp", "apparmor", "systempaths") if is_node]
        assert service["security_opt"] == ["no-new-privileges:true", *for_sandboxes], name
        assert service["cap_drop"] == ["ALL"], name
        assert not service.keys() & {"privileged", "cap_add", "network_mode", "ipc", "devices"}, name
        assert service.get("pid") == ("host" if name == "gpu" else None), name
        assert "/" not in service["image"] or "." not in service["image"].partition("/")[0], name
    assert services.keys() - compose_file().keys() == {"gpu"}
    (devices,) = services["gpu"]["deploy"]["resources"]["reservations"]["devices"]
    assert devices["driver"] == "nvidia"
    assert len({services[name]["environment"]["SUBLET_STATE"] for name in ("sim-1", "sim-2", "gpu")}) == 3
    assert "SUBLET_NODE_SIMULATE" not in services["gpu"]["environment"]


def test_the_gpu_node_never_lends_without_a_sandbox_and_has_what_pulses_and_nccl_need(monkeypatch):
    monkeypatch.setenv("TRUST_GUESTS", "true")
    services = compose_file("--profile", "gpu")
    gpu = services["gpu"]
    assert services["sim-1"]["environment"]["SUBLET_TRUST_GUESTS"] == "true"
    assert not gpu["environment"].keys() & {"SUBLET_TRUST_GUESTS", "SUBLET_GUESTS_SANDBOX"}
    assert ("/proc", "/run/host-proc") in [(it["source"], it["target"]) for it in gpu["volumes"]]
    assert (gpu["build"]["args"], gpu["image"] != services["init"]["image"]) == ({"EXTRAS": "cuda12"}, True)
    assert (int(gpu["shm_size"]), gpu["ulimits"]) == (2**30, {"memlock": -1})


def test_only_init_has_the_whole_fleet_and_every_writable_volume_belongs_to_the_images_user():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    owned = " ".join(re.findall(r"install -d -o sublet .*", dockerfile)).split()
    for name, service in compose_file("--profile", "gpu").items():
        assert f"USER {service['user']}\n" in dockerfile
        for volume in service.get("volumes", ()):
            assert volume.get("read_only") or volume["target"] in (*owned, "/run/host-proc"), name
            if volume["source"] == "fleet" and name != "init":
                assert volume["read_only"], name
                assert volume["volume"]["subpath"], name
                assert service["depends_on"]["init"]["condition"] == "service_completed_successfully"


def test_the_compose_files_own_commands_make_a_working_fleet(local, jaeger):
    init = local.services["init"]["command"]
    assert (done := local.run("init", *init)).returncode == 0, done.stderr
    first = local.read("gateway", "/etc/sublet/credentials.json")
    assert local.run("init", *init).returncode == 0
    assert local.read("gateway", "/etc/sublet/credentials.json") == first
    for name, service in local.services.items():
        assert all(local.path(name, it["target"]).exists() for it in service.get("volumes", ())), name

    # All at once, as Compose does: none may count on the broker being ready.
    for name in ("broker", "scheduler", "gateway", "sim-1", "sim-2"):
        local.start(name)
    until(lambda: local.healthy("gateway"), "the health check to pass")
    follow_the_manual(local.read, local.published("broker"), local.published("gateway"))
    assert local.run("gateway", "sublet", "logs", "last").stdout.startswith("hello\n")
    # A guest has its node's account, which owns every secret. Under `pid: host`, /proc would lead to the others'.
    secrets = [local.path(name, "/etc/sublet/credentials.json") for name in ("sim-1", "sim-2", "scheduler")]
    secrets.append(f"/proc/{local.processes['scheduler'].pid}/root{secrets[-1]}")
    script = f"id -u; cat {' '.join(map(str, secrets))}"
    printed = local.run("gateway", "sublet", "run", "--", "sh", "-c", script).stdout
    assert printed.split() == [str(secrets[0].stat().st_uid)]
    claimed = local.run("sim-1", "sublet", "claim", "--", "echo", "mine")
    assert (claimed.stdout, claimed.stderr) == ("mine\n", "")
    assert (done := local.run("init", "sublet", "user", "add", "alice")).returncode == 0, done.stderr

    scraped = {
        target: local.read("prometheus", job["authorization"]["credentials_file"])
        for job in SCRAPES
        for target in job["static_configs"][0]["targets"]
        if job["job_name"] != "gpu"
    }
    assert scraped.keys() == local.ports.keys() - {"broker:4222", "jaeger:4318"}
    for target, token in scraped.items():
        until(lambda: get(local.ports[target], "/metrics", token)[0] == 200, target)  # noqa: B023

    assert set(local.down().values()) == {0}
    assert jaeger.paths == {"/v1/traces"}


def unit(role):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(UNITS[role])
    return parser["Service"]


def test_systemd_accepts_the_units():
    need_program("systemd-analyze", "systemd")
    done = subprocess.run(["systemd-analyze", "verify", *UNITS.values()], capture_output=True, text=True)
    # A misspelt key is only a warning, and the machine's own units may have warnings too.
    assert (done.returncode, [line for line in done.stderr.splitlines() if "sublet-" in line]) == (0, [])


@pytest.mark.parametrize("role", UNITS)
def test_a_units_command_is_one_that_sublet_has(role, tmp_path):
    _, program, *arguments = shlex.split(unit(role)["ExecStart"])
    assert (program, arguments[0]) == ("sublet", role)
    # With a folder that is missing, it gets as far as reading it.
    arguments = [str(tmp_path) + it if it.startswith("/") else it for it in arguments]
    done = subprocess.run([SUBLET, *arguments], capture_output=True, text=True, timeout=60)
    assert re.search(f"cannot read .*{re.escape(str(tmp_path))}/etc/sublet/{role}/", done.stderr), done.stderr


def test_the_nodes_unit_keeps_claims_and_outlasts_its_guests():
    wanted = {
        "Delegate": "yes",
        "RuntimeDirectory": "sublet",
        "RuntimeDirectoryPreserve": "yes",
        "KillMode": "mixed",
        "OOMPolicy": "continue",
        "LimitMEMLOCK": "infinity",
        "User": None,
    }
    assert {key: unit("node").get(key) for key in wanted} == wanted
    assert f"/{lease_cgroups.guest_name(paths.FLEET_NODE_DIR, '*')};" in unit("node")["ExecStopPost"]


@pytest.mark.cluster
@pytest.mark.timeout(900)
def test_docker_compose_up(monkeypatch):
    if not (works("docker", "compose", "version") and works("docker", "info")):
        pytest.skip("needs a Docker engine")
    from testcontainers.compose import DockerCompose

    ports = {name: free_port() for name in PORT_VARIABLES}
    for name, port in ports.items():
        monkeypatch.setenv(name, str(port))
    # A project of its own, since its volumes are removed afterwards.
    monkeypatch.setenv("COMPOSE_PROJECT_NAME", f"sublet-test-{os.urandom(4).hex()}")

    def scraped():
        targets = fetch(ports["PROMETHEUS_PORT"], "/api/v1/targets")["data"]["activeTargets"]
        return {it["health"] for it in targets if it["labels"]["job"] != "gpu"} == {"up"}

    def traced():
        return any("sublet" in it for it in fetch(ports["JAEGER_PORT"], "/api/services")["data"] or ())

    with DockerCompose(ROOT, compose_file_name="docker-compose.yml", build=True) as compose:
        follow_the_manual(
            lambda name, path: compose.exec_in_container(["cat", path], name)[0],
            ports["NATS_PORT"],
            ports["GATEWAY_PORT"],
        )
        until(scraped, "Prometheus to scrape every service")
        until(traced, "Jaeger to have a trace")
        assert fetch(ports["GRAFANA_PORT"], "/api/dashboards/uid/sublet")["dashboard"]["panels"]
