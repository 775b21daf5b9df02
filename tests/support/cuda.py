"""NVIDIA's real libcuda, which runs without a GPU as far as its first device file, and owners that start it."""

import os
import subprocess
import sys
from pathlib import Path

from sublet.host import processes
from tests.support.needs import need, need_root

# Chooses its GPU from Python and starts CUDA. Prints cuInit's result, and the MiB in use on that GPU of the stand-in.
OWNER = """
import ctypes, os, sys
os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[1]
code = ctypes.CDLL("libcuda.so.1").cuInit(0)
memory = (ctypes.c_uint64 * 5)()
ctypes.CDLL("libnvidia-ml.so.1").nvmlDeviceGetMemoryInfo_v2(ctypes.c_long(int(sys.argv[1]) + 1), memory)
print(code, memory[4] >> 20, flush=True)
sys.stdin.read()
"""
# As root, cuInit would try to make /dev/nvidiactl.
WITHOUT_MKNOD = ["setpriv", "--bounding-set=-mknod"] if os.geteuid() == 0 else []
NO_DEVICE = 100


def real_library():
    folder = Path(sys.prefix, "cuda/cuda-compat")
    advice = f"micromamba create --prefix {folder.parent} --channel conda-forge --no-deps cuda-compat-impl"
    need(folder.exists(), f"needs NVIDIA's library: {advice}")
    return folder


def with_the_hold(stand_in, home):
    """The variables for a node and its owners, with the real libcuda beside the stand-in for NVML."""
    libraries = f"{real_library()}:{stand_in.env['LD_LIBRARY_PATH']}"
    home.mkdir(exist_ok=True)
    home.chmod(0o777)
    return stand_in.env | {
        "LD_LIBRARY_PATH": libraries,
        "HOME": str(home),
        "XDG_RUNTIME_DIR": "",
        "SUBLET_HARVEST_CUDA_HOLD": "all",
        "SUBLET_HEALTH_PULSE": "false",
    }


def python(code, *arguments):
    return [os.path.realpath(sys.executable), "-I", "-S", "-c", code, *map(str, arguments)]


def hold_process_of(executor_pid):
    children = processes.children(executor_pid)
    return next((it for it in children if b".hold.main" in processes.read(f"/proc/{it}/cmdline")), None)


class OwnEtc:
    """A mount namespace in which changes to /etc go to a scratch folder. `prefix` enters it."""

    def __init__(self, folder):
        need_root()
        self.changes = folder / "changes"
        for path in (self.changes, folder / "work"):
            path.mkdir(parents=True)
        options = f"lowerdir=/etc,upperdir={self.changes},workdir={folder}/work"
        script = f"mount -t overlay -o {options} overlay /etc && echo mounted && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(["unshare", "--mount", "sh", "-c", script], **pipes)
        assert self._process.stdout.readline() == b"mounted\n"
        self.prefix = ["nsenter", f"--mount=/proc/{self._process.pid}/ns/mnt", "--wd=."]

    def close(self):
        self._process.communicate()
