"""What a test needs of the machine. Lacking it, the test skips and says how to get it; in CI it fails."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

from sublet_executor.guests import lease_cgroups


def need(present, advice):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)


def need_program(name, package):
    need(shutil.which(name), f"needs {name}; on Debian or Ubuntu: sudo apt install {package}")


# On a guest's PYTHONPATH, this lets it import a large library in good time.
USUAL_SHARE = str(Path(__file__).with_name("usual_share"))


def torch_variables():
    """The variables with which a guest finds PyTorch. It is kept off the import path of the other tests."""
    folder = Path(sys.prefix, "torch")
    need(
        folder.exists() or importlib.util.find_spec("torch"),
        f"needs PyTorch: pip install --target {folder} torch",
    )
    return {"PYTHONPATH": f"{folder}:{USUAL_SHARE}", "GLOO_SOCKET_IFNAME": "lo"}


def trainer_variables():
    """The variables with which a guest finds PyTorch, Transformers and Lightning."""
    variables, folder = torch_variables(), Path(sys.prefix, "trainers")
    need(folder.exists(), "needs Transformers and Lightning: make .venv/trainers")
    return variables | {"PYTHONPATH": f"{variables['PYTHONPATH']}:{folder}"}


def minio_program():
    folder = Path(sys.prefix, "s3")
    found = shutil.which("minio", path=folder / "bin") or shutil.which("minio")
    need(found, f"needs an S3 server: micromamba create --prefix {folder} --channel conda-forge minio-server")
    return found


def need_root():
    need(os.geteuid() == 0, "needs root, to act as two users: sudo make test")


def cgroups_work():
    folder = lease_cgroups.create(f"probe-{os.getpid()}")
    if folder:
        lease_cgroups.remove(folder)
    return folder is not None


def need_cgroups():
    need(cgroups_work(), "needs a delegated cgroup v2: systemd-run --user --scope -p Delegate=yes make test")
