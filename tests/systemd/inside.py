"""Run by machine.py in its virtual machine, and nowhere else: these use the machine's systemd and its users."""

import shutil
import subprocess
import time
from pathlib import Path

import pytest

from sublet.auth import credentials
from sublet.contracts.credentials import Credentials
from sublet.contracts.usage import Limit
from tests.support.cluster import until
from tests.support.warden import HOG, Hub, SliceFiles

pytestmark = pytest.mark.skipif(
    "systemd.unit=test.service" not in Path("/proc/cmdline").read_text(), reason="run: make test-systemd"
)

MIB = 2**20
SLICE = "user-1000.slice"
DROP_INS = Path(f"/run/systemd/system.control/{SLICE}.d")
SLOW_SECONDS = 300


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def systemd_has():
    """Its own record of the slice's limits."""
    return [
        run("systemctl", "show", "--value", "-p", it, SLICE) for it in ("CPUQuotaPerSecUSec", "MemoryMax")
    ]


def log_in(*command):
    run("systemd-run", "--quiet", "--uid=alice", "--property=PAMName=login", *command)
    mount = Path("/sys/fs/cgroup")
    v2 = (mount / "cgroup.controllers").exists()
    folders = {it: mount / ("" if v2 else it) / "user.slice" / SLICE for it in ("cpu", "cpuacct", "memory")}
    until(folders["memory"].exists, "the login", SLOW_SECONDS)
    return SliceFiles(folders, v2)


def set_up_as_the_manual_says():
    run("sublet", "init", "--broker=127.0.0.1", "--node=login1", "--fleet=/root/fleet")
    for role, folder in {
        "broker": "brokers/127.0.0.1",
        "scheduler": "scheduler",
        "warden": "nodes/login1",
    }.items():
        shutil.copytree(f"/root/fleet/{folder}", f"/etc/sublet/{role}")
        shutil.copy(f"deploy/systemd/sublet-{role}.service", "/etc/systemd/system")
    run("chown", "-R", "sublet:", "/etc/sublet/broker", "/etc/sublet/scheduler")
    with open("/etc/sublet/warden/sublet.toml", "a") as file:
        file.write('\n[warden]\nenabled = true\nenforce = true\ninterval = "1s"\n')
    # The site's own limit, which is what the warden must put back.
    Path("/etc/systemd/system/user-.slice.d").mkdir()
    Path("/etc/systemd/system/user-.slice.d/20-site.conf").write_text("[Slice]\nCPUQuota=150%\n")
    run("systemctl", "daemon-reload")
    run("systemctl", "start", "sublet-broker", "sublet-scheduler")
    run("systemctl", "enable", "--now", "sublet-warden")
    until(lambda: Path("/var/lib/sublet-warden/warden.lock").exists(), "the warden", SLOW_SECONDS)
    return Hub(credentials.read(Path("/etc/sublet/scheduler/credentials.json"), Credentials), "login1")


def limit(**values):
    return Limit(user="alice", policy="test", **values)


def test_first_boot():
    hub = set_up_as_the_manual_says()
    alice = log_in(*HOG)
    log_in("python3", "-c", "import time; held = b'x' * (150 << 20); time.sleep(3600)")
    use = hub.until_report(lambda it: it.users and it.users[0].memory_bytes > 150 * MIB and it.users[0])
    assert (use.user, use.uid, use.groups) == ("alice", 1000, ("alice",))
    hub.until_report(lambda it: it.users[0].cpu_cores > 0 and it.users[0].programs[0].path == "/usr/bin/dash")

    hub.ask(limit(cpu_cores=0.1, memory_bytes=64 * MIB))
    until(lambda: alice.cpu_limit == 0.1 and alice.memory_limit, "the limits")
    assert systemd_has()[0] == "100ms"
    assert alice.cores_while_throttled(30) == pytest.approx(0.1, rel=0.4)
    assert 150 * MIB < alice.memory_limit < 256 * MIB
    assert alice.oom_kills == 0

    # Drift, behind systemd's back and through it.
    alice.cpu_limit = None
    until(lambda: alice.cpu_limit == 0.1, "the file to be repaired")
    run("systemctl", "--runtime", "set-property", SLICE, "CPUQuota=90%")
    until(lambda: systemd_has()[0] == "100ms", "the property to be repaired")
    run("systemctl", "daemon-reload")
    assert (alice.cpu_limit, alice.oom_kills) == (0.1, 0)

    # A limit that ends while its user is away does not greet them when they return.
    run("loginctl", "terminate-user", "alice")
    until(lambda: not alice.folders["memory"].exists(), "the logout", SLOW_SECONDS)
    hub.ask()
    until(lambda: not DROP_INS.exists(), "the drop-ins to go")
    assert systemd_has() == ["1.500000s", "infinity"]
    log_in(*HOG)
    until(lambda: (alice.cpu_limit, alice.memory_limit) == (1.5, None), "the site's own limits")

    hub.ask(limit(cpu_cores=0.3, until=time.time() + 3600), limit(cpu_cores=0.2, until=time.time() + 20))
    until(lambda: alice.cpu_limit == 0.2)
    run("systemctl", "stop", "sublet-scheduler", "sublet-broker")
    until(lambda: alice.cpu_limit == 0.3, "the shorter limit to end")


def test_second_boot():
    """With no broker."""
    alice = log_in(*HOG)
    until(lambda: alice.cpu_limit == 0.3, "the longer limit to return", SLOW_SECONDS)
    run("systemctl", "stop", "sublet-warden")
    assert (alice.cpu_limit, systemd_has()[0], DROP_INS.exists()) == (1.5, "1.500000s", False)
