"""Which devices and folders a sandbox is given. tests/integration/test_sandbox.py runs real ones."""

import os
import subprocess
import sys

import pytest

from sublet.config import load
from sublet_executor.keeper.runtimes.sandbox_contents import SandboxContents
from tests.support.cluster import AS_NOBODY, NOBODY
from tests.support.samples import gpu, grant


def rules(own_home=None, **settings):
    config = load.load(flags={f"guests.{name}": value for name, value in settings.items()})
    lease = {"checkpoint": None, "temporary": "/work/a.tmp", "others": (), "memory_bytes": 0}
    gpus = [gpu(0, minor_number=5, simulated=False)]
    return SandboxContents(config, ()).rules(
        {"launch": grant().launch, "gpus": gpus, "own_home": own_home} | lease
    )


@pytest.mark.parametrize("own_home", [None, "/home/alice"])
@pytest.mark.parametrize("network", [False, True])
def test_only_the_leased_gpu_is_a_device_and_infiniband_comes_with_the_network(own_home, network):
    devices = [path for path, action in rules(own_home, network=network) if action == "device"]
    assert [it for it in devices if it[-1].isdigit()] == ["/dev/nvidia5"]
    assert ("/dev/nvidia-uvm" in devices, "/dev/infiniband" in devices) == (True, network)


def test_a_folder_that_a_guest_could_replace_with_a_link_is_not_mounted_by_itself():
    shown = [path for path, action in rules(writable="/data/{user},/data/{user}/a/b") if action == "write"]
    assert shown == [f"/data/{grant().launch.user}", "/work/a.tmp"]


def test_listing_a_users_own_home_as_readable_does_not_stop_them_writing_there():
    found = rules("/home/alice", readable="/home/alice/data,/data,/home/shared")
    assert [path for path, action in found if action == "read"] == ["/sys", "/home/shared"]


def test_a_lease_folder_is_removed_even_if_its_guest_made_parts_read_only(scratch):
    (scratch / "lease/cache/module").mkdir(parents=True)
    (scratch / "kept").mkdir(0o500)
    (scratch / "lease/cache/link").symlink_to(scratch / "kept")
    prefix = AS_NOBODY if os.geteuid() == 0 else []
    for path in (scratch, *scratch.rglob("*")) if prefix else ():
        os.lchown(path, NOBODY, NOBODY)
    (scratch / "lease/cache").chmod(0o500)
    program = "import sys; from sublet_executor.workspace.lease_folders import remove; remove(sys.argv[1])"
    subprocess.run([*prefix, sys.executable, "-c", program, scratch / "lease"], check=True)
    assert [(it.name, it.stat().st_mode & 0o777) for it in scratch.iterdir()] == [("kept", 0o500)]
