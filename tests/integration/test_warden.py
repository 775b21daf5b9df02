"""The warden, on real cgroups that the test makes beneath its own, with a real broker."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sublet import Unreachable
from sublet.bus.limits_feed import follow_limits
from sublet.bus.streams import LIMITS, Streams
from sublet.contracts import subjects
from sublet.contracts.usage import Applied, Limit
from sublet_warden import process_stats
from tests.support.cluster import SUBLET, free_port, guest, http, until
from tests.support.warden import HOG, Hub, start_warden

MIB = 2**20
MANUAL = Path(__file__).parents[2] / "docs/warden.md"


def limit(user, **values):
    return Limit(user=user and user.name, policy="test", **values)


def use_of(report, name, kind="login"):
    return next((it for it in report.users if (it.user, it.kind) == (name, kind)), None)


def obstacle(words):
    return lambda report: next((it for it in report.applied if words in (it.obstacle or "")), None)


def with_streams(fleet):
    """A broker with its streams made, and nothing else running."""
    made = fleet(nodes=("n1", "n2"), users=())
    made.start_broker("b1")
    made.start_scheduler()
    Hub.of_fleet(made, "n2").ask()
    return made


@pytest.fixture
def site(user_slices, fleet):
    return with_streams(fleet)


def test_a_hog_is_throttled_drift_is_repaired_and_earlier_values_come_back(site, user_slices):
    user, exempt, system = user_slices.add(), user_slices.add(54321), user_slices.add(999)
    user.cpu_limit, user.memory_limit = 1.5, 512 * MIB
    hub = Hub.of_fleet(site)
    start_warden(site, user_slices)
    user.start(HOG)

    everyone = limit(None, cpu_cores=0.5, memory_bytes=1024 * MIB, but_users=(exempt.name,))
    hub.ask(everyone, limit(user, cpu_cores=0.05))
    # A limit never loosens what was set before.
    hub.until_report(
        lambda it: it.applied == (Applied(user=user.name, cpu_cores=0.05, memory_bytes=512 * MIB),)
    )
    assert user.cores_while_throttled() == pytest.approx(0.05, rel=0.4)
    assert (exempt.cpu_limit, system.cpu_limit) == (None, None)

    user.cpu_limit = None
    until(lambda: user.cpu_limit == 0.05, "the drift to be repaired")

    hub.write(b"not JSON")
    until(lambda: "the last ones stand" in site.logs())
    assert user.cpu_limit == 0.05

    hub.ask(everyone)
    until(lambda: user.cpu_limit == 0.5)
    late = user_slices.add(54322)
    until(lambda: (late.cpu_limit, late.memory_limit) == (0.5, 1024 * MIB), "a new login to be limited")

    site.stop("warden-n1")
    assert (user.cpu_limit, user.memory_limit, late.cpu_limit, late.memory_limit) == (
        1.5,
        512 * MIB,
        None,
        None,
    )


def test_limits_end_with_no_broker_and_outlast_a_crash_and_a_reboot(site, user_slices):
    user, hub, kept = user_slices.add(), Hub.of_fleet(site), site.folder / "n1/node/warden.json"
    user.cpu_limit = 1.5
    start_warden(site, user_slices)
    hub.until_report()

    # The writer's clock is decades behind.
    began = time.monotonic()
    lengths = {0.1: 3, 0.2: 1000, 0.3: 5000}
    hub.ask(*(limit(user, cpu_cores=it, until=1e6 + lengths[it]) for it in lengths), written_at=1e6)
    until(lambda: user.cpu_limit != 1.5)
    for role in ("b1", "s1"):
        site.signal(role, signal.SIGKILL)
    until(lambda: user.cpu_limit == 0.2, "the shortest limit to end")
    assert time.monotonic() - began > 2.9

    os.kill(site.pid("warden-n1", "warden"), signal.SIGKILL)
    user.cpu_limit = None
    until(lambda: user.cpu_limit == 0.2, "the next warden to repair it")
    site.stop("warden-n1")
    assert user.cpu_limit == 1.5

    # The host is down for longer than the second limit, and comes back with other settings.
    saved = json.loads(kept.read_text())
    stale = [
        {"uid": user.uid, "resource": "cpu", "value": 1_500_000, "inode": user.folders["cpu"].stat().st_ino}
    ]
    kept.write_text(
        json.dumps(saved | {"boot_id": "another", "wall": saved["wall"] - 2000, "earlier": stale})
    )
    user.cpu_limit = 1.25
    start_warden(site, user_slices)
    until(lambda: user.cpu_limit == 0.3, "the longest limit to return")

    site.signal("warden-n1", signal.SIGKILL)
    start_warden(site, user_slices, enforce=False)
    until(lambda: user.cpu_limit == 1.25, "a warden that only reports to put back what the last one left")


def test_memory_is_counted_without_page_cache_and_a_low_limit_kills_nothing(site, user_slices):
    user, hub, port = user_slices.add(), Hub.of_fleet(site), free_port()
    start_warden(site, user_slices, ports_warden=port)
    holder = user.hold(120)
    assert (
        user.start(
            ["dd", "if=/dev/zero", f"of={site.folder}/cache", "bs=1M", "count=100", "conv=fsync"]
        ).wait()
        == 0
    )
    # It calls itself gcc, and its file's name is neither text nor harmless.
    odd = shutil.copy(shutil.which("sh"), os.fsdecode(bytes(site.folder) + b'/a) "b\xff'))
    user.start([odd, "-c", "echo gcc > /proc/$$/comm; echo; while :; do :; done"]).stdout.readline()

    hub.until_report()
    use = hub.until_report(lambda it: (use := use_of(it, user.name)) and use.programs[0].cpu_cores and use)
    assert (use.uid, 120 * MIB < use.memory_bytes < 150 * MIB) == (user.uid, True)
    assert [it.path for it in use.programs] == [
        f'{site.folder}/a) "b\ufffd',
        os.path.realpath(sys.executable),
    ]
    assert use.programs[1].memory_bytes > 120 * MIB

    hub.ask(limit(user, memory_bytes=64 * MIB))
    applied = hub.until_report(obstacle("lowered as use falls"))
    assert 120 * MIB < user.memory_limit <= applied.memory_bytes < 200 * MIB
    user.hold(70, holder)
    until(lambda: 70 * MIB < user.memory_limit < 130 * MIB, "the limit to follow")
    user.hold(1, holder)
    hub.until_report(lambda it: it.applied == (Applied(user=user.name, memory_bytes=64 * MIB),))
    assert (holder.poll(), user.oom_kills) == (None, 0)

    labels = f'{{host="n1",kind="login",user="{user.name}"}}'
    lines = [it.rpartition(" ") for it in http(f"http://127.0.0.1:{port}/metrics")[1].splitlines()]
    metrics = {name: float(value) for name, _, value in lines if name.startswith("sublet_")}
    assert metrics[f"sublet_user_cpu_seconds_total{labels}"] > 0
    assert metrics[f"sublet_user_limit_memory_bytes{labels}"] == 64 * MIB
    assert (metrics[f"sublet_user_gpus{labels}"], metrics[f"sublet_user_idle_gpus{labels}"]) == (0, 0)
    documented = {it.split("`")[1] for it in MANUAL.read_text().splitlines() if it.startswith("| `sublet_")}
    assert {name.partition("{")[0] for name in metrics} == documented - {"sublet_user_limit_cpu_cores"}

    # What was set on a slice that has gone is not put on its successor.
    user.remove()
    user.make()
    until(lambda: user.memory_limit == 64 * MIB, "the new slice to be limited")
    hub.write(b"")
    until(lambda: user.memory_limit is None, "a deleted key to lift the limit")


def test_an_owner_at_work_is_limited_only_by_name_and_guests_are_reported(up, user_slices):
    user = user_slices.add()
    cluster = up(env=user_slices.variables())
    hub = Hub.of_cluster(cluster)
    hub.ask(limit(None, cpu_cores=0.9))
    until(lambda: user.cpu_limit == 0.9)

    trainer = user.start(guest("plain", 0), env=cluster.env)
    use = hub.until_report(
        lambda it: obstacle("process on a GPU")(it) and (use := use_of(it, user.name)).gpus and use
    )
    assert (user.cpu_limit, use.gpus, use.idle_gpus, use.gpu_memory_bytes) == (None, 1, 0, 1024 * MIB)

    job = cluster.client.job(cluster.client.submit(HOG))
    use = hub.until_report(lambda it: (use := use_of(it, job.user, "guest")) and use.cpu_cores and use)
    assert (use.gpus, use.idle_gpus, use.gpu_memory_bytes) == (1, 1, 0)
    assert [it.path for it in use.programs] == [os.path.realpath(shutil.which("sh"))]
    cluster.client.cancel(job.id)

    hub.ask(limit(None, cpu_cores=0.9), limit(user, cpu_cores=1.2, named=True))
    until(lambda: user.cpu_limit == 1.2)
    trainer.kill()
    until(lambda: user.cpu_limit == 0.9)

    holding = [SUBLET, "claim", "--gpu", "0", "--", "sh", "-c", "echo; exec cat"]
    user.start(holding, env=cluster.env).stdout.readline()
    hub.ask(limit(None, cpu_cores=0.8))
    until(lambda: user.cpu_limit == 0.8, "a claim alone to lift nothing")
    cluster.keep_down("executor", "sensor")
    hub.ask(limit(None, cpu_cores=0.7))
    until(lambda: user.cpu_limit == 0.7, "the same with the node down")
    cluster.let_recover()


async def test_a_host_reads_only_its_own_limits_and_writes_none(fleet):
    site = await asyncio.to_thread(with_streams, fleet)
    hub, host = await site.bus("scheduler"), await site.bus("n1")
    heard, reports, entries = [], [], asyncio.Queue()
    await hub.subscribe("usage.*", lambda it: reports.append(it.subject))
    await host.subscribe("$KV.>", lambda it: heard.append(it.data))
    await host.flush()
    for name in (None, "n2", "n1"):
        await hub.store(subjects.limits_key(name), f"for {name}".encode())

    reads = [f"{prefix}.{subjects.get_limits('n2')}" for prefix in ("HUB", "$JS.API")]
    for subject in (*reads, "HUB.DIRECT.GET.KV_limits", *map(subjects.limits_key, (None, "n2"))):
        with contextlib.suppress(Unreachable):
            assert b"not enabled" in await host.request(subject, b"", 0.2)
    for subject in (subjects.limits_key("n1"), subjects.usage("n2"), subjects.usage("n1")):
        await host.publish(subject, b"mine")
    while not reports:
        await asyncio.sleep(0.01)

    following = asyncio.create_task(follow_limits(host, "n1", entries.put_nowait))
    assert (await entries.get()).data == b"for n1"
    assert reports == ["usage.n1"]
    assert [it for it in heard if it.startswith(b"for")] == [b"for n1"]
    for name in (None, "n2"):
        assert (await Streams(hub).last(LIMITS, subjects.limits_key(name)))[1] == f"for {name}".encode()
    following.cancel()
    await asyncio.gather(hub.close(), host.close())


def test_the_warden_is_off_until_switched_on():
    done = subprocess.run([SUBLET, "warden"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, "set warden.enabled" in done.stderr) == (1, True)


def test_with_no_sensor_an_open_device_file_shows_a_process_on_a_gpu(tmp_path):
    with open(tmp_path / "nvidiactl", "w"), open(tmp_path / "nvidia3", "w"):
        assert process_stats.open_gpus([os.getpid()], str(tmp_path)) == {f"{tmp_path}/nvidia3"}
    assert process_stats.open_gpus([os.getpid()], str(tmp_path)) == set()
