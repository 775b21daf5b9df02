"""`make test-systemd`: the warden under Debian's kernel and systemd, in a QEMU machine with no network.

pytest does not collect this by itself. It runs inside.py there, and the tests that write cgroups' files directly.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from sublet.host import processes
from tests.support.needs import need, need_program

pytestmark = pytest.mark.timeout(3600)

ROOT = Path(__file__).parents[2]
SUITE, PYTHON = "bookworm", "3.11"
PACKAGES = "systemd-sysv,udev,dbus,libpam-systemd,login,python3,linux-image-cloud-amd64"
SITE = f"usr/local/lib/python{PYTHON}/dist-packages"

FILES = {
    "usr/bin/sublet": """#!/usr/bin/python3
import sys
from sublet_cli.main import main
sys.exit(main())
""",
    f"{SITE}/sublet.pth": "/opt/sublet/libs\n/opt/sublet/services\n",
    # A cgroup that passes controllers down can hold no process, so the tests run in a leaf.
    "opt/sublet/run": """#!/bin/sh
own=/sys/fs/cgroup/system.slice/test.service
if [ -d $own ]; then
    mkdir $own/sublet-services && echo 0 > $own/sublet-services/cgroup.procs
    echo +cpu +memory > $own/cgroup.subtree_control
fi
cd /opt/sublet
CI=true python3 -m pytest --timeout 900 --color no --tb short -v $TESTS
status=$?
[ $status = 0 ] || journalctl --boot --no-pager --lines 60 --unit 'sublet-*'
echo "pytest exited with $status"
""",
    "etc/systemd/system/test.service": """[Unit]
Wants=multi-user.target
After=multi-user.target
SuccessAction=poweroff
FailureAction=poweroff
[Service]
Type=oneshot
ExecStart=/opt/sublet/run
PassEnvironment=TESTS
Delegate=yes
StandardOutput=tty
TTYPath=/dev/ttyS0
""",
}


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


@pytest.fixture(scope="module")
def debian(request):
    """A root folder with Sublet's dependencies in it. It is kept for next time."""
    need(os.geteuid() == 0 and os.uname().machine == "x86_64", "needs root on x86-64: sudo make test-systemd")
    need_program("qemu-system-x86_64", "qemu-system-x86")
    need_program("mmdebstrap", "mmdebstrap")
    need_program("mke2fs", "e2fsprogs")
    folder = request.config.cache.mkdir("debian") / SUITE
    if not (folder / "built").exists():
        shutil.rmtree(folder, ignore_errors=True)
        # With a mount namespace of its own, an interrupted build leaves nothing mounted.
        run(
            "unshare",
            "--mount",
            "mmdebstrap",
            "--quiet",
            "--variant=apt",
            f"--include={PACKAGES}",
            SUITE,
            folder,
        )
        wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        run(
            *(sys.executable, "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"),
            *("--target", folder / SITE, "--python-version", PYTHON, "--only-binary", ":all:"),
            *(*wanted, "pytest", "pytest-asyncio", "pytest-timeout", "hypothesis"),
        )
        run("chroot", folder, "/usr/sbin/useradd", "--system", "sublet")
        run("chroot", folder, "/usr/sbin/useradd", "--uid", 1000, "--create-home", "alice")
        (folder / "built").touch()
    return folder


@pytest.fixture
def boot(debian, nats_server, tmp_path):
    """Boots one disk, as often as it is called, and runs these tests there."""
    source = debian / "opt/sublet"
    shutil.rmtree(source, ignore_errors=True)
    for name in ("libs", "services", "tests", "deploy"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", source)
    shutil.copy(nats_server, debian / "usr/bin/nats-server")
    for name, text in FILES.items():
        (debian / name).write_text(text)
        (debian / name).chmod(0o755 if text.startswith("#!") else 0o644)
    run("chroot", debian, "/usr/bin/python3", "-m", "compileall", "-q", "/opt/sublet", f"/{SITE}")
    disk = tmp_path / "disk"
    run("mke2fs", "-q", "-t", "ext4", "-d", debian, disk, "2G")

    def once(tests, *options):
        line = ["root=/dev/vda rw console=ttyS0 quiet panic=-1 systemd.unit=test.service", *options]
        line += ["systemd.mask=serial-getty@ttyS0.service systemd.show_status=0", f'TESTS="{tests}"']
        command = [
            *("qemu-system-x86_64", "-accel", "tcg", "-m", "2048", "-nic", "none", "-no-reboot"),
            *("-display", "none", "-serial", f"file:{tmp_path}/console", "-append", " ".join(line)),
            *(
                "-kernel",
                next(debian.glob("boot/vmlinuz-*")),
                "-initrd",
                next(debian.glob("boot/initrd.img-*")),
            ),
            *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
        ]
        try:
            subprocess.run(
                command, check=True, stdin=subprocess.DEVNULL, preexec_fn=processes.stop_with_parent
            )
        finally:
            print(console := (tmp_path / "console").read_text(errors="replace"))
        assert "pytest exited with 0" in console

    yield once
    disk.unlink()


@pytest.mark.parametrize("unified", [1, 0], ids=["v2", "v1"])
def test_through_systemd_and_across_a_reboot(boot, unified):
    hierarchy = f"systemd.unified_cgroup_hierarchy={unified}"
    boot("tests/systemd/inside.py::test_first_boot", hierarchy)
    boot("tests/systemd/inside.py::test_second_boot tests/unit/test_warden.py::TestEnforcer", hierarchy)
