"""The sensor and the warden, when their files are lost, their disk fails them or their descriptors run out."""

import asyncio
import errno
import json
import os
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace

from sublet import SubletError
from sublet.bus.limits_feed import Entry
from sublet.config import schema
from sublet.contracts.base import encode
from sublet.contracts.usage import HostLimits, Limit
from sublet_sensor.drivers.interface import Identity, Process
from sublet_sensor.drivers.poller import Poller
from sublet_sensor.health import saved_health
from sublet_warden import saved_limits, user_lookup
from sublet_warden.enforcer import Enforcer
from sublet_warden.gpu_users import GpuUsers
from sublet_warden.slices import Slices
from tests.support.cluster import http, until
from tests.support.health import EMPTY, SOUND, Host
from tests.support.warden import Hub

UID = 54321


@contextmanager
def no_descriptors(pid):
    """The process can open nothing more. 0 is the test's own."""
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)


def damages(file):
    """Removes, empties and cuts the file, yielding after each."""
    for damage in (file.unlink, lambda: os.truncate(file, 0), lambda: os.truncate(file, 10)):
        damage()
        yield


def test_64_simulated_gpus_are_pulsed_and_lent(up):
    cluster = up(gpus=64)
    cluster.until_all_harvestable()
    assert {gpu.health.last_pulse.outcome for gpu in cluster.client.gpus()} == {"passed"}
    assert cluster.sublet("impair", "--gpu", 63, "link").returncode == 0
    pulse = json.loads(cluster.sublet("pulse", "--json").stdout)
    assert [it["index"] for it in pulse["gpus"] if it["outcome"] != "passed"] == [63]


async def test_the_health_file_comes_back_from_memory(tmp_path):
    file, kept = tmp_path / "health/health.json", Host().wait(6).tracker.kept
    settings = schema.Config(health=schema.Health(directory=str(file.parent)))
    saved = saved_health.SavedHealth(settings)
    await saved.save(kept)
    for _ in damages(file):
        await saved.save(kept)
        assert saved_health.SavedHealth(settings).saved == kept
    file.unlink()
    file.parent.rmdir()
    with pytest.raises(SubletError, match=r"cannot write .*health\.json"):
        await saved.save(kept)
    await saved.save(kept)
    assert saved_health.SavedHealth(settings).saved == kept


async def test_the_health_store_opens_on_a_full_disk(disk):
    settings, kept = (
        schema.Config(health=schema.Health(directory=str(disk.path / "new"))),
        Host().wait(6).tracker.kept,
    )
    disk.fill()
    saved = saved_health.SavedHealth(settings)
    disk.make_room()
    with suppress(SubletError):
        await saved.save(kept)
    await saved.save(kept)
    assert saved_health.SavedHealth(settings).saved == kept


async def test_a_gpu_whose_processes_cannot_be_looked_up_is_unknown():
    """The driver answers, since it has its descriptors already, and /proc does not."""
    listed = replace(EMPTY, processes=(Process(pid=os.getpid(), memory_bytes=2**30),))
    answers = SimpleNamespace(
        identify=lambda _: Identity(uuid="GPU-0"), sample=lambda *_: listed, vitals=lambda _: SOUND
    )
    looks, host = asyncio.Queue(), Host(count=1)
    with no_descriptors(0):
        Poller(answers, 1, 1, looks.put_nowait)
        (look,) = await looks.get()
    host.clocks[0].observe(look.sample, host.clock)
    assert (host.gpu().state, "Too many open files" in host.gpu().reason) == ("unknown", True)


def test_xids_are_heard_though_the_first_try_to_listen_failed(driver, up):
    nvml = driver(1)
    nvml.set(0, event_types="error 17")  # NVML_ERROR_OPERATING_SYSTEM
    env = nvml.env | {"SUBLET_HEALTH_POLL": "0.05", "SUBLET_HEALTH_PULSE": "false"}
    cluster = up(gpus=None, env=env, lend_in_pid_namespace=True)
    cluster.until_gpu(0, "harvestable")
    nvml.set(0, event_types=8, xid=79)
    until(lambda: cluster.client.gpus()[0].health.faults, "the Xid")


def test_idle_connections_to_the_metrics_take_few_of_a_services_descriptors(lending):
    service = lending.service("executor")
    usual = len(os.listdir(f"/proc/{service.pid}/fd"))
    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(service.metrics_url).port)))
        assert lending.client.run(["true"]).state == "succeeded"
        assert len(os.listdir(f"/proc/{service.pid}/fd")) < usual + 40
    assert http(service.metrics_url)[0] == 200


class TestWarden:
    """On real cgroups, with no broker. The admin has limited the user to 1.5 cores."""

    @pytest.fixture(autouse=True)
    def _set_up(self, user_slices):
        self.user, self.root = user_slices.add(UID), user_slices.root
        self.user.cpu_limit = 1.5

    def start(self, folder):
        known = user_lookup.UserLookup()
        until(lambda: known.of([UID]))
        self.slices = Slices(self.root, 1000)
        kept = saved_limits.SavedLimits(str(folder), self.root)
        self.enforcer = Enforcer(self.slices, known, GpuUsers(str(folder)), kept, schema.Warden(enforce=True))

    def ask(self, sequence, *cores):
        asked = HostLimits(0, tuple(Limit(policy="test", user=str(UID), cpu_cores=it) for it in cores))
        self.enforcer.take(Entry(sequence, encode(asked), 0, 0), saved_limits.now().clock)

    def reconcile(self):
        self.enforcer.reconcile()
        return self.user.cpu_limit

    def test_its_file_comes_back_and_its_lock_cannot_be_deleted(self, tmp_path):
        self.start(tmp_path)
        self.ask(1, 0.5)
        assert self.reconcile() == 0.5
        file = tmp_path / "warden.json"
        before = file.read_bytes()
        for _ in damages(file):
            self.reconcile()
            assert file.read_bytes() == before
        (tmp_path / "warden.lock").unlink()
        second = f"from sublet_warden.saved_limits import SavedLimits as S; S({str(tmp_path)!r}, 'root')"
        said = subprocess.run([sys.executable, "-c", second], capture_output=True, text=True).stderr
        assert "another warden is running" in said

    @pytest.mark.parametrize("code", [errno.EMFILE, errno.EIO])
    def test_a_limit_that_cannot_be_read_is_not_taken_for_none(self, tmp_path, code):
        self.start(tmp_path)
        for sequence, cores, then in ((1, [0.5], 0.5), (2, [], 1.5)):
            self.ask(sequence, *cores)
            with mock.patch("pathlib.Path.read_text", side_effect=OSError(code, "")), suppress(OSError):
                self.enforcer.reconcile()
            assert self.reconcile() == then

    def test_with_no_descriptors_a_slice_is_not_taken_for_empty(self, tmp_path):
        self.start(tmp_path)
        self.user.hold(1)
        for look in (self.slices.uids, lambda: self.slices.pids(UID), lambda: self.slices.memory_bytes(UID)):
            assert look()
            with pytest.raises(OSError, match="Too many open files"), no_descriptors(0):
                look()

    def test_a_users_deep_cgroups_do_not_make_the_host_unreadable(self, tmp_path):
        self.start(tmp_path)
        holder, name = self.user.hold(1), "x" * 200
        with ExitStack() as made:
            for top in set(self.user.folders.values()):
                made.callback(os.close, parent := os.open(top, os.O_RDONLY))
                for _ in range(25):
                    os.mkdir(name, dir_fd=parent)
                    made.callback(os.rmdir, name, dir_fd=parent)
                    made.callback(os.close, parent := os.open(name, os.O_RDONLY, dir_fd=parent))
            assert self.slices.pids(UID) == {holder.pid}

    def test_limits_end_while_its_disk_is_frozen(self, disk, monkeypatch):
        monkeypatch.setattr(saved_limits, "_WRITE_SECONDS", 0.2, raising=False)
        self.start(disk.path)
        self.ask(1, 0.5)
        until(lambda: self.reconcile() == 0.5)
        with disk.frozen():
            self.ask(2, 0.25)
            assert self.reconcile() == 0.25
            self.ask(3)
            assert self.reconcile() == 1.5

    def test_the_service_skips_rounds_while_it_has_no_descriptors(self, up, user_slices):
        cluster = up(gpus=1, env=user_slices.variables())
        hub = Hub.of_cluster(cluster)
        hub.ask(Limit(policy="test", user=str(UID), cpu_cores=0.5))
        until(lambda: self.user.cpu_limit == 0.5)
        with no_descriptors(cluster.service("warden").pid):
            hub.ask()
            until(
                lambda: "cannot read this host" in (cluster.state / "logs/warden.log").read_text(), seconds=10
            )
        until(lambda: self.user.cpu_limit == 1.5)
        assert cluster.service("warden").restarts == 0
