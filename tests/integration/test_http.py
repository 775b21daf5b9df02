"""TrainPulse's routes, as its clients call them."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus
from tests.support.cluster import SUBLET, alive, free_port, http, until
from tests.support.needs import need_root

pytestmark = pytest.mark.http

POST = "import sys, urllib.request as u; print(u.build_opener(u.ProxyHandler({})).open(sys.argv[1], b'{}').status)"


@pytest.fixture
def lone_node(scratch):
    """A node with no broker at all, from TrainPulse's own file. Yields a function that calls it."""
    port = free_port()
    harvest = {
        "enabled": True,
        "allow_exec": True,
        "idle_utilization_pct": 5,
        "idle_window": "200ms",
        "max_lease_ttl": "1m30s",
    }
    ignored = {"interval": "1s", "mode": "auto", "history_size": 300, "rules": [], "diagnoses": {"x": 1}}
    usual = {
        "addr": f"127.0.0.1:{port}",
        "log_level": "info",
        "log_format": "text",
        "metrics_namespace": "trainpulse",
    }
    (scratch / "trainpulse.json").write_text(
        json.dumps({"auth_token": "s3cret", "harvest": harvest} | usual | ignored)
    )
    (scratch / "trainpulse.json").chmod(0o600)
    env = os.environ | {"SUBLET_NODE_LISTEN": "", "SUBLET_GUEST_USER": "nobody" * (os.geteuid() == 0)}
    env["SUBLET_STATE"] = str(scratch / "state")
    with open(scratch / "node.log", "w") as log:
        node = subprocess.Popen(
            [SUBLET, "node", "--simulate", "2", "--config", scratch / "trainpulse.json"], env=env, stderr=log
        )

    def call(path, body=None, token="s3cret", **headers):
        return http(f"http://127.0.0.1:{port}{path}", body, token, **headers)

    def ready():
        assert node.poll() is None, (scratch / "node.log").read_text()
        try:
            return "trainpulse_harvest_harvestable_gpus 2\n" in call("/metrics")[1]
        except OSError:
            return False

    try:
        until(ready)
        yield call
    finally:
        node.terminate()
        node.wait()
    assert "Traceback" not in (scratch / "node.log").read_text()


def ended(call, lease):
    return until(
        lambda: [
            it
            for it in call("/v1/harvest/leases")[1]["leases"]
            if it["id"] == lease["id"] and it["status"] != "running"
        ]
    )[0]


@pytest.mark.cluster
def test_trainpulses_file_loads_and_direct_leases_work_with_no_broker(lone_node, scratch):
    call, notices = lone_node, (scratch / "node.log").read_text()
    for notice in (
        "ignored: interval, mode, history_size, rules, diagnoses",
        "not renewed",
        'idle_rule = "quiet"',
    ):
        assert notice in notices
    assert (call("/healthz", token=None), call("/v1/harvest/candidates", token="wrong")[0]) == (
        (200, "ok"),
        401,
    )
    found = call("/v1/harvest/candidates")[1]
    assert (
        found["enabled"],
        [(it["gpu_index"], it["utilization"], it["harvestable"]) for it in found["candidates"]],
    ) == (True, [(0, 0, True), (1, 0, True)])

    status, long = call(
        "/v1/harvest/lease",
        {"gpu_index": 1, "command": ["sleep", "99"], "owner": "alice", "ttl_seconds": 9999},
    )
    assert (status, long["id"][:6], long["gpu_index"], long["owner"], long["status"]) == (
        200,
        "lease_",
        1,
        "alice",
        "running",
    )
    assert (
        round(
            (
                datetime.fromisoformat(long["expires_at"]) - datetime.fromisoformat(long["claimed_at"])
            ).total_seconds()
        )
        == 90
    )
    assert call("/v1/harvest/lease", {"gpu_index": 1, "command": ["true"]}) == (
        409,
        {"error": "GPU 1 has a guest"},
    )
    assert {
        "metric": "trainpulse_harvest_leased_gpus",
        "value": 1,
        "type": "gauge",
        "tags": {"simulated": "true"},
    } in call("/v1/metrics")[1]["series"]
    for asked, status in [
        ({"command": ["echo", "hi"]}, "released"),
        ({"command": ["sh", "-c", f"touch ~/cache && test ! -e {scratch}/node.log"]}, "released"),
        ({"command": ["false"]}, "failed"),
        ({"command": ["nonesuch"]}, "failed"),
        ({"command": ["sleep", "99"], "ttl_seconds": 1}, "expired"),
    ]:
        lease = until(
            lambda asked=asked: (
                (reply := call("/v1/harvest/lease", asked | {"gpu_index": None}))[0] == 200 and reply[1]
            )
        )
        assert (ended(call, lease)["status"], lease["gpu_index"]) == (status, 0)
    assert call("/v1/harvest/leases")[1]["leases"][1]["output"] == "hi\n"
    assert [call("/v1/harvest/release", {"id": it})[0] for it in (long["id"], "lease_x")] == [200, 404]
    assert ended(call, long)["status"] == "released"
    lease = call("/v1/harvest/lease", {"command": ["sleep", "99"]})[1]
    assert call("/v1/framework?name=torch", {}, token=None) == (202, {"status": "accepted"})
    assert (ended(call, lease)["status"], ended(call, lease)["reason"]) == ("preempted", "owner_resumed")


@pytest.mark.parametrize(
    ("body", "headers", "status", "evicted"),
    [
        (
            {"ranks": [{"rank": 0, "gpu_index": 1}, {"rank": 1, "gpu_index": 0, "node": "elsewhere"}]},
            {},
            202,
            [1],
        ),
        (b'{"loss": NaN, "ranks": [{"rank": 0}]}', {}, 202, [0, 1]),
        (b"not json", {}, 400, [0, 1]),
        ({}, {"Origin": "https://example.org"}, 401, []),
        ({}, {"X_Forwarded_For": "192.0.2.1"}, 401, []),
    ],
)
def test_a_sample_from_loopback_counts_with_no_token_or_a_bad_body(shared, body, headers, status, evicted):
    cluster = shared()
    jobs = [cluster.start_guest("plain", requeue=False)[0] for _ in range(2)]
    assert http(f"{cluster.connect['node_url']}/v1/training", body, **headers)[0] == status
    cluster.client.cancel("all")  # the first cause stands, so this shows which were evicted before it
    attempts = [cluster.client.wait(job.id).attempts[0] for job in jobs]
    assert sorted(it.gpus[0] for it in attempts if it.owner_signal == "training") == evicted


def test_a_sample_counts_though_its_sender_does_not_wait(shared):
    cluster = shared()
    job, _ = cluster.start_guest("plain")
    with socket.create_connection(("127.0.0.1", int(cluster.connect["node_url"].rpartition(":")[2]))) as sock:
        sock.sendall(b"POST /v1/training HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}")
    assert cluster.until_ended(job.id).owner_signal == "training"


def test_a_sample_from_loopback_obeys_harvest_owners_and_the_log_names_its_sender(fleet):
    need_root()
    port = free_port()
    site = fleet().up(harvest_owners="daemon", node_listen=f"127.0.0.1:{port}", gpus=1)
    job_id = site.client("alice").submit(["sleep", "170"], cwd="/")

    def running(attempt):
        until(lambda: (it := site.client().job(job_id)).state == "running" and len(it.attempts) == attempt)

    def post(user, then="head -n 1 <&3", header=""):
        request = rf"POST /v1/training HTTP/1.1\r\nHost: localhost\r\n{header}Content-Length: 2\r\n\r\n{{}}"
        script = f"exec 3<> /dev/tcp/127.0.0.1/{port}; printf '{request}' >&3; {then}"
        return subprocess.run(
            ["bash", "-c", script], user=user, cwd="/", capture_output=True, text=True
        ).stdout

    def logged(text):
        lines = (site.folder / "n1.log").read_text().splitlines()
        return [(it.get("uid"), it["evicted"]) for it in (json.loads(it) for it in lines if text in it)]

    running(1)
    assert "403" in post("bin")
    # The kernel lists a socket that has been closed as root's.
    api = site.pid("n1", "node_api")
    os.kill(api, signal.SIGSTOP)
    post("bin", then="true")
    os.kill(api, signal.SIGCONT)
    until(lambda: logged("refused a training sample") == [(2, 0), (None, 0)])
    assert "202" in post("daemon")
    running(2)
    token = site.file_of("n1").with_name("token").read_text().strip()
    assert "202" in post("bin", header=rf"Authorization: Bearer {token}\r\n")
    until(lambda: logged("took a training sample") == [(1, 1), (2, 1)])


def test_a_guests_own_sample_does_nothing(shared):
    cluster = shared()
    _, (bystander,) = cluster.start_guest("plain")
    job = cluster.client.run(
        [sys.executable, "-c", POST, f"{cluster.connect['node_url']}/v1/training"], requeue=False
    )
    assert (job.state, cluster.output(job.id)[:4], alive(bystander)) == ("succeeded", "202\n", True)


async def test_a_stream_of_samples_keeps_gpus_from_being_lent_and_makes_few_events(up):
    cluster = up(window="3s")
    hub, events, loop = (
        await Bus.connect(from_url(cluster.url_of("hub")), "test"),
        [],
        asyncio.get_running_loop(),
    )
    await hub.subscribe("training.resumed.*", lambda it: events.append(json.loads(it.data)["gpus"]))
    began, ran_on = loop.time(), set()
    while loop.time() - began < 4 or not ran_on:
        assert http(f"{cluster.connect['node_url']}/v1/training", {"ranks": [{"gpu_index": 0}]}) == (
            202,
            "accepted",
        )
        await asyncio.sleep(0.02)
        if cluster.client.gpus()[1].state == "harvestable":
            ran_on.update(cluster.client.run(["true"]).attempts[0].gpus)
    assert (ran_on, cluster.client.gpus()[0].state) == ({1}, "idle")
    assert 1 <= len(events) <= loop.time() - began + 1
    assert {tuple(gpus) for gpus in events} == {(0,)}
    await hub.close()


def test_the_scheduler_leaves_a_direct_lease_alone_and_never_renews_it(up):
    cluster = up(gpus=1, max_lease_ttl="2s")
    cluster.until_all_harvestable()

    def call(path, body=None):
        return http(cluster.connect["node_url"] + path, body, cluster.connect["token"])

    lease = call("/v1/harvest/lease", {"command": ["sleep", "99"]})[1]
    job = cluster.client.run(["true"])
    assert ended(call, lease)["status"] == "expired"
    assert job.attempts[0].started_at > datetime.fromisoformat(lease["expires_at"]).timestamp()


def test_the_coordinators_routes_are_on_the_gateway(shared):
    cluster = shared()

    def call(path, body=None, token=cluster.connect["token"]):
        return http(cluster.connect["gateway_url"] + path, body, token)

    assert [
        call(path, body, None)[0] for path, body in (("/v1/pool", None), ("/v1/jobs", {"command": ["true"]}))
    ] == [401] * 2
    (node,) = call("/v1/pool")[1]["nodes"]
    assert (node["name"], node["reachable"], len(node["candidates"])) == (cluster.node, True, 2)
    status, job = call("/v1/jobs", {"command": ["sleep", "99"], "owner": "alice", "ttl_seconds": 1800})
    assert (status, job["owner"]) == (200, "alice")
    until(lambda: call(f"/v1/jobs/status?id={job['id']}")[1]["state"] == "running")
    assert call("/v1/jobs/cancel", {"id": job["id"], "reason": "enough"})[0] == 200
    until(
        lambda: [it["state"] for it in call("/v1/jobs")[1]["jobs"] if it["id"] == job["id"]] == ["cancelled"]
    )
    assert [
        call("/v1/jobs/status?id=999999")[0],
        call("/v1/jobs", {"command": "x"})[0],
        call("/v1/jobs", {"command": ["x"], "gpus": 9})[0],
    ] == [404, 400, 422]


@pytest.mark.parametrize("setting", ["NODE_LISTEN=0.0.0.0:0", "METRICS_HOST=0.0.0.0"])
def test_no_listener_opens_beyond_loopback_without_a_token(setting):
    env = os.environ | dict([f"SUBLET_{setting}".split("="), ("SUBLET_HARVEST_ENABLED", "true")])
    done = subprocess.run(
        [SUBLET, "node", "--simulate", "1"], env=env, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, "beyond loopback, which needs authentication" in done.stderr) == (1, True)


@pytest.mark.parametrize("url", ["node_url", "gateway_url"])
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(up, url):
    # With an empty allowlist, the commands that it makes up are never run.
    cluster = up(env={"SUBLET_GUESTS_ALLOW_COMMANDS": ","}, window="0")
    command = [Path(SUBLET).with_name("schemathesis"), "run", f"{cluster.connect[url]}/openapi.json"]
    command += [
        "--header",
        f"Authorization: Bearer {cluster.connect['token']}",
        "--seed=1",
        "--max-examples=40",
    ]
    command += ["--checks=not_a_server_error,response_schema_conformance", "--phases=coverage,fuzzing"]
    done = subprocess.run(command, cwd=cluster.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
