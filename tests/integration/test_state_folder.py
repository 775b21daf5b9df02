"""`sublet up` under ordinary trouble: lost files, taken ports, a full or frozen disk, and too few descriptors."""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest

import sublet
from sublet.host import processes
from sublet_supervisor import log_files
from tests.support.cluster import SUBLET, alive, free_port, http, until
from tests.support.needs import need_program

DAMAGES = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 10),
}


def content(path):
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def port_of(url):
    return urlsplit(url).port


def restart(cluster, name):
    """Kill a service, and return the one that replaces it."""
    pid = cluster.signal(name, signal.SIGKILL)
    return until(lambda: (it := cluster.service(name)).running and it.pid != pid and it, f"a new {name}")


def child_of(cluster, name, besides):
    """A living service's PID, found without services.json."""
    children = set(processes.children(cluster.process.pid)) - {besides}
    return next(
        (it for it in children if f"_{name}\0".encode() in processes.read(f"/proc/{it}/cmdline")), None
    )


def test_lost_and_damaged_files_come_back_and_commands_wait_for_them(lending):
    files = [lending.state / f"{name}.json" for name in ("connect", "services", "secrets", "ports")]
    before = list(map(content, files))
    for damage in DAMAGES.values():
        for file in files:
            damage(file)
        with sublet.Client(state=lending.state) as client, ThreadPoolExecutor() as together:
            gpus, status = together.submit(client.gpus), together.submit(lending.client.status)
            assert (len(gpus.result()), {it.running for it in status.result().services}) == (2, {True})
        until(lambda: list(map(content, files)) == before, "the files to come back")
    assert all(file.stat().st_mode & 0o077 == 0 for file in files)
    files[0].unlink()
    assert lending.sublet("jobs").returncode == 0


def test_deleted_logs_come_back_and_go_on(lending):
    logs = lending.state / "logs"
    names = sorted(os.listdir(logs))
    logs.rename(lending.folder / "old logs")
    job = lending.client.run(["true"])
    until(lambda: logs.exists() and sorted(os.listdir(logs)) == names, "the logs to come back")
    until(lambda: f'"job_id": "{job.id}"' in (logs / "executor.log").read_text())
    assert logs.stat().st_mode & 0o077 == 0


def test_a_full_log_replaces_the_one_older_file(tmp_path):
    log = tmp_path / "logs/a.log"
    for data in (b"1" * 2**24, b"1", b"2" * 2**24, b"2", b"3"):
        log_files.append(log, data)
    assert (log.read_bytes(), set((tmp_path / "logs/a.log.1").read_bytes())) == (b"3", set(b"2"))


def test_with_the_whole_folder_removed_a_second_up_is_refused_and_the_files_come_back(up):
    cluster = up()
    secrets = content(cluster.state / "secrets.json")
    cluster.process.send_signal(signal.SIGSTOP)  # so that nothing has been put back when the second one looks
    cluster.state.rename(cluster.folder / "removed")
    shutil.rmtree(cluster.folder / "removed")
    second = cluster.spawn(SUBLET, "up", "--simulate", "1")
    assert (second.wait(30), "already running" in second.stderr.read()) == (1, True)
    cluster.let_recover()
    assert cluster.client.status().services
    until(lambda: content(cluster.state / "connect.json"))
    assert json.loads(content(cluster.state / "connect.json")) == cluster.connect
    assert content(cluster.state / "secrets.json") == secrets
    # The file lock is back too, for a second one in another container.
    assert subprocess.run(["flock", "--nonblock", cluster.state / "supervisor.lock", "true"]).returncode == 1


def test_files_that_were_damaged_while_stopped_are_named_and_replaced(up):
    cluster = up(gpus=1)
    job = cluster.client.run(["true"])
    cluster.stop()
    for name in ("secrets.json", "ports.json"):
        DAMAGES["cut short"](cluster.state / name)
    (cluster.state / "services.json").write_text("{")
    token = cluster.connect["token"]
    cluster.start()
    said = (cluster.folder / "up.log").read_text()
    assert ("secrets.json is damaged" in said, "ports.json is damaged" in said) == (True, True)
    assert (cluster.client.job(job.id), cluster.connect["token"] != token) == (job, True)


def test_a_sandboxed_guest_cannot_read_a_file_that_was_written_again(scratch, up):
    need_program("bwrap", "bubblewrap")
    env = {"SUBLET_GUESTS_SANDBOX": "true", "SUBLET_GUESTS_READABLE": str(scratch)}
    cluster = up(env=env, state=scratch / "state")
    connect = cluster.state / "connect.json"
    script = f"echo waiting; until [ -e {scratch}/go ]; do sleep 0.05; done; cat {connect}; echo looked"
    job_id = cluster.client.submit(["sh", "-c", script], cwd="/")
    until(lambda: "waiting" in cluster.output(job_id))
    connect.unlink()
    until(connect.exists)
    (scratch / "go").touch()
    output = cluster.output(job_id, follow=True)
    assert ("looked" in output, "nats_url" in output) == (True, False)


@pytest.mark.http
def test_every_listener_keeps_the_port_that_it_chose(up):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        env = {f"SUBLET_{name}_LISTEN": f"127.0.0.1:{port}" for name in ("NODE", "GATEWAY")}
        cluster = up(gpus=1, env=env | {f"SUBLET_PORTS_{name}": str(port) for name in ("NATS", "SENSOR")})
        urls = {it.name: it.metrics_url for it in cluster.client.status().services}
        for name in ("gateway", "api", "sensor"):
            assert restart(cluster, name).metrics_url == urls[name]
        assert http(f"{cluster.connect['gateway_url']}/healthz") == (200, "ok")
        before = cluster.connect
        cluster.stop()
        cluster.start()
        assert cluster.connect == before
        assert {it.name: it.metrics_url for it in cluster.client.status().services} == urls


@pytest.mark.http
def test_sublet_web_prints_no_dead_link(up):
    cluster = up(gpus=1, env={"SUBLET_GATEWAY_LISTEN": f"127.0.0.1:{free_port()}"})
    cluster.keep_down("gateway")
    with socket.create_server(("127.0.0.1", old := port_of(cluster.connect["gateway_url"]))):
        cluster.let_recover()
        until(lambda: cluster.service("gateway").restarts)
        port = port_of(until(lambda: cluster.json("web").get("url")))
        assert port != old
        assert http(f"http://127.0.0.1:{port}/healthz") == (200, "ok")
    cluster.process.kill()
    cluster.process.wait()
    assert "no cluster is running" in cluster.sublet("web").stderr


def test_a_live_client_does_not_turn_to_a_fleet_while_its_cluster_is_stopped(up, monkeypatch):
    cluster = up(gpus=1)
    monkeypatch.setenv("SUBLET_STATE", str(cluster.state))
    monkeypatch.setenv("NATS_URL", f"nats://127.0.0.1:{free_port()}")
    with sublet.Client() as client:
        assert client.jobs() == []
        cluster.stop()
        with pytest.raises(sublet.Unreachable, match="no cluster is running"):
            client.jobs()


def test_services_are_started_again_on_a_frozen_and_on_a_full_disk(disk, up):
    cluster = up(gpus=1, state=disk.path / "state", env={"SUBLET_HEALTH_PULSE": "false"})
    cluster.until_all_harvestable()
    pids = {name: cluster.service(name).pid for name in ("scheduler", "executor")}
    with disk.frozen():
        for name, pid in pids.items():
            os.kill(pid, signal.SIGKILL)
            until(
                lambda name=name, pid=pid: child_of(cluster, name, besides=pid), f"a new {name}", seconds=15
            )
    until(lambda: all(it.running for it in cluster.client.status().services))
    assert cluster.client.run(["true"]).state == "succeeded"

    pids = {name: cluster.service(name).pid for name in ("nats", "sensor", "executor")}
    disk.fill()
    for pid in pids.values():
        os.kill(pid, signal.SIGKILL)
    until(lambda: child_of(cluster, "executor", besides=pids["executor"]), "a new executor")
    until(
        lambda: cluster.client.status() and cluster.sublet("health").returncode == 0, "the sensor to answer"
    )
    until(lambda: "services.json: No space left" in (cluster.folder / "up.log").read_text())
    disk.make_room()
    until(lambda: all(it.running for it in cluster.client.status().services))
    assert until(lambda: cluster.client.run(["true"])).state == "succeeded"


def test_a_supervisor_with_no_descriptors_starts_services_once_it_has_some(up):
    cluster = up(gpus=1)
    pid, supervisor = cluster.service("executor").pid, cluster.process.pid
    with ExitStack() as restore:
        usual = resource.prlimit(supervisor, resource.RLIMIT_NOFILE)
        resource.prlimit(supervisor, resource.RLIMIT_NOFILE, (3, usual[1]))
        restore.callback(
            lambda: alive(supervisor) and resource.prlimit(supervisor, resource.RLIMIT_NOFILE, usual)
        )
        os.kill(pid, signal.SIGKILL)
        until(lambda: "Too many open files" in (cluster.folder / "up.log").read_text())
        until(lambda: "cannot start executor" in (cluster.folder / "up.log").read_text())
    assert cluster.client.run(["true"]).state == "succeeded"
