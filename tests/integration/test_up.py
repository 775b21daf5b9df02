"""`sublet up`, the fleet roles, and what each credential reaches."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from xml.etree import ElementTree

import msgspec
import pytest

import sublet
from sublet.accounting import owner_activity
from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus
from sublet.bus.streams import GPU_EVENTS, Streams
from sublet.contracts.gpus import GpuEvent, NodeReport
from sublet.host import processes
from tests.support.cluster import SUBLET, alive, cgroups_of, until
from tests.support.needs import cgroups_work


@pytest.mark.http
def test_up_writes_private_credentials_and_stops_leaving_nothing(up):
    cluster = up()
    assert {"nats_url", "node_url", "gateway_url", "token"} <= set(cluster.connect)
    for private in ("connect.json", "secrets.json", "broker", "logs"):
        assert (cluster.state / private).stat().st_mode & 0o077 == 0
    services = cluster.json("status")["services"]
    assert [it["name"] for it in services] == [
        "nats",
        "scheduler",
        "storage",
        "sensor",
        "executor",
        "api",
        "gateway",
    ]
    assert services[0]["version"].startswith("2.")
    assert {it["version"] for it in services[1:]} == {sublet.__version__}
    assert {(gpu["simulated"], gpu["model"]) for gpu in cluster.json("gpus")} == {(True, "Simulated GPU")}
    _, pids = cluster.start_guest("plain")
    pids += [processes.parent(pids[0]), *(it["pid"] for it in services)]
    assert cgroups_of(cluster.state / "node") or not cgroups_work()
    cluster.stop()
    assert (any(map(alive, pids)), cgroups_of(cluster.state / "node")) == (False, [])
    assert "no cluster is running" in cluster.sublet("jobs").stderr


def test_stopping_and_starting_keeps_the_queue_the_history_and_the_logs(up):
    cluster = up(gpus=1)
    finished = cluster.client.run(["echo", "kept"])
    running, _ = cluster.start_guest("first_attempt_stays")
    queued = cluster.client.submit(["true"])
    follower = cluster.spawn(SUBLET, "logs", "--follow", running.id)
    assert follower.stdout.readline() == "attempt 1\n"
    cluster.stop()
    cluster.start()
    assert (cluster.client.job(finished.id), cluster.output(finished.id)[:5]) == (finished, "kept\n")
    assert [it.reason for it in cluster.client.wait(running.id).attempts] == ["node_stopping", "exited"]
    assert (cluster.client.wait(queued).state, cluster.client.submit(["true"])) == ("succeeded", "4")
    assert (follower.stdout.read().count("attempt 2\n"), follower.wait()) == (1, 0)


@pytest.mark.http
def test_nothing_outlives_a_supervisor_that_is_killed(up):
    cluster = up(stop_grace="0.2s")
    _, pids = cluster.start_guest("stubborn")
    pids += [it.pid for it in cluster.client.status().services]
    cluster.process.kill()
    until(lambda: not any(map(alive, pids)))


def test_a_service_that_is_killed_on_its_way_up_is_started_again(fleet):
    made = fleet()
    made.start_broker("b1")
    made.start_scheduler()
    os.kill(until(lambda: made.pid("s1", "scheduler")), signal.SIGKILL)
    assert until(lambda: made.client().status())


@pytest.mark.http
def test_busy_ports_are_passed_over_and_a_second_up_is_refused(up):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        cluster = up(
            env={"SUBLET_PORTS_NATS": port, "SUBLET_PORTS_EXECUTOR": port, "SUBLET_NODE_NAME": "gpu.1 $é"}
        )
        assert not any(cluster.connect[url].endswith(f":{port}") for url in ("nats_url", "node_url"))
    second = cluster.sublet("up", "--simulate", "1")
    assert (second.returncode, "already running" in second.stderr) == (1, True)
    assert cluster.client.run(["true"]).attempts[0].node == "gpu.1 $é"


@pytest.mark.parametrize(
    ("service", "frozen", "expected"),
    [
        ("nats", False, "no broker answers at 127.0.0.1"),
        ("nats", True, "no broker answers at 127.0.0.1"),
        ("scheduler", False, "but the scheduler is not; see: sublet status"),
        ("scheduler", True, "did not answer; see: sublet status"),
    ],
)
def test_an_unreachable_cluster_is_an_error(shared, service, frozen, expected):
    cluster = shared()
    if frozen:
        cluster.signal(service, signal.SIGSTOP)
    else:
        cluster.keep_down(service)
    done = cluster.sublet("jobs")
    assert (done.returncode, expected in done.stderr, cluster.connect["token"] in done.stderr) == (
        1,
        True,
        False,
    )


async def test_the_sensor_keeps_the_bucket_current_and_stores_idle_and_busy_events(up):
    cluster = up(gpus=1, cuda_hold="off")
    cluster.until_all_harvestable()
    cluster.spawn(SUBLET, "occupy", "--memory", "2GiB")
    cluster.until_gpu(0, "busy")
    hub = await Bus.connect(from_url(cluster.url_of("hub")), "test")
    entry = await (await hub.nats.jetstream().key_value("fleet")).get(f"{cluster.node}.gpus")
    assert [gpu.state for gpu in msgspec.json.decode(entry.value, type=NodeReport).gpus] == ["busy"]
    events = []
    while not events or events[-1][0] != "busy":
        await asyncio.sleep(0.01)
        stored = [it async for it in Streams(hub).read(GPU_EVENTS, "gpu.>") if ".pulse." not in it.subject]
        events = [
            (it.subject.split(".")[1], msgspec.json.decode(it.data, type=GpuEvent).gpu.state) for it in stored
        ]
    assert events[-2:] == [("idle", "harvestable"), ("busy", "busy")]
    await hub.close()


async def test_each_credential_reaches_only_its_own_subjects(shared):
    cluster = shared()
    with pytest.raises(sublet.SubletError, match="refused these credentials"):
        await Bus.connect(from_url(cluster.connect["nats_url"].rpartition("@")[2]), "stranger")
    reach = [
        (cluster.connect["nats_url"], ["job.submit.bob", "journal", f"$KV.fleet.{cluster.node}.gpus"]),
        (cluster.url_of("node"), ["job.submit", "journal", "$KV.fleet.other.gpus", "log.other.bob.1.1"]),
    ]
    for url, subjects in reach:
        bus = await Bus.connect(from_url(url), "test")
        for subject in subjects:
            with pytest.raises(sublet.Unreachable):
                await bus.store(subject, b"{}", timeout=1)
        assert "error" in json.loads(await bus.request("$JS.API.STREAM.INFO.JOURNAL", b"", 5))
        await bus.close()


def test_lending_is_off_until_switched_on_and_refused_without_authentication(tmp_path, nats_server):
    def node(url, **harvest):
        env = {f"SUBLET_HARVEST_{key.upper()}": value for key, value in harvest.items()} | {
            "NATS_URL": url,
            "SUBLET_TRUST_GUESTS": "true",
            "SUBLET_GUEST_USER": "nobody" * (os.geteuid() == 0),
        }
        done = subprocess.run(
            [SUBLET, "node", "--simulate", "1"], env=os.environ | env, capture_output=True, text=True
        )
        assert done.returncode == 1
        return done.stderr

    with subprocess.Popen(
        [nats_server, "-a", "127.0.0.1", "-p", "-1", "--ports_file_dir", tmp_path]
    ) as broker:
        try:
            url = json.loads(until(lambda: "".join(it.read_text() for it in tmp_path.glob("*.ports"))))[
                "nats"
            ][0]
            assert "Sublet is off" in node(url)
            assert "refused without authentication" in node(url, enabled="true", allow_exec="true")
            assert "asks for no credentials" in node(
                url.replace("//", "//a:b@"), enabled="true", allow_exec="true"
            )
        finally:
            broker.kill()


@pytest.mark.slow
def test_the_demo_tells_its_story_and_leaves_nothing(tmp_path, nats_server):
    (tmp_path / "tmp").mkdir()
    env = os.environ | {"SUBLET_NATS_SERVER": str(nats_server), "TMPDIR": str(tmp_path / "tmp")}
    done = subprocess.run([SUBLET, "demo"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for part in (
        "GPUs are simulated",
        "Found 4 idle GPUs",
        "Handed back in",
        "6 succeeded; the best was lr=0.3",
    ):
        assert part in done.stdout
    assert "from GPU 1; it finished on GPU " in done.stdout
    mark = f"TMPDIR={tmp_path}/tmp".encode()
    assert [pid for pid in processes.all_pids() if mark in processes.read(f"/proc/{pid}/environ")] == []
    assert os.listdir(tmp_path / "tmp") == []


def test_a_cluster_that_only_observes_gives_a_trace_that_can_be_replayed_and_drawn(up):
    cluster = up("--observe")
    cluster.until_all_harvestable()
    with cluster.claim([1]):
        cluster.until_gpu(1, "claimed")
    cluster.until_all_harvestable()

    def last_starts():
        cluster.sublet("export-trace", "trace.csv")
        return [
            spans[-1][0] if spans else 0
            for spans in owner_activity.read(cluster.folder / "trace.csv").busy.values()
        ]

    until(lambda: (starts := last_starts())[0] < starts[1])
    result = cluster.json("replay", "trace.csv", "--idle-window", "0", "--chart", "chart.svg")
    assert (result["gpus"], result["policy"], result["wasted_gpu_hours"]) == (2, "survival", 0)
    assert "trace.csv: survival" in "".join(
        ElementTree.parse(cluster.folder / "chart.svg").getroot().itertext()
    )


def test_with_its_listeners_off_a_cluster_runs_jobs_and_no_http_service(up):
    cluster = up(env={"SUBLET_NODE_LISTEN": "off", "SUBLET_GATEWAY_LISTEN": "Off"})
    assert [it.name for it in cluster.client.status().services] == [
        "nats",
        "scheduler",
        "storage",
        "sensor",
        "executor",
    ]
    assert (cluster.connect["node_url"], cluster.connect["gateway_url"]) == (None, None)
    assert cluster.client.run(["true"]).state == "succeeded"
    assert "gateway.listen is off" in cluster.sublet("web").stderr
