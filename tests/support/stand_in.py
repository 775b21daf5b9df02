"""The controls of the stand-in NVML library in nvml.c, and of the stand-in libcuda in cuda.c."""

import fcntl
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

GPU_IS_LOST, NOT_SUPPORTED = "error 15", "error 3"


def build(folder):
    """libcuda has a folder of its own, so that a test can put NVIDIA's in its place."""
    (folder / "cuda").mkdir()
    for name, library in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "cuda/libcuda.so.1")):
        source, soname = Path(__file__).with_name(name), f"-Wl,-soname,{Path(library).name}"
        subprocess.run(["cc", "-shared", "-fPIC", soname, "-o", folder / library, source], check=True)
    return folder


class StandIn:
    def __init__(self, root, library_folder, count):
        self.root, self._count = root, count
        self.env = {"STAND_IN_NVML": str(root), "LD_LIBRARY_PATH": f"{library_folder}:{library_folder}/cuda"}
        # On a machine with a real driver, the hold would put its link in the tester's home or in /etc.
        self.env["SUBLET_HARVEST_CUDA_HOLD"] = "off"
        # With these variables, a pulse runs its real workload, on NumPy.
        self.with_cupy = self.env | {
            "PYTHONPATH": str(Path(__file__).with_name("numpy_cupy")),
            "P2P_MIN_GBS": "0.01",
            "OPENBLAS_NUM_THREADS": "1",
            "STAND_IN_PRODUCTS": str(library_folder),
        }
        self._held = []
        for index in range(count):
            for kind in ("compute", "graphics", "mps"):
                (root / f"gpu{index}" / kind).mkdir(parents=True)
            self.set(
                index, uuid=self.uuid(index), name="NVIDIA H100 80GB HBM3", pci=f"00000000:1{index}:00.0"
            )
            self.set(index, minor=index, compute_mode=0, utilization=0, unlisted_mib=3, lists="yes")
            self.set(
                index, ecc_volatile=0, ecc_lifetime=0, remap_pending=0, remap_failed=0, recovery_action=0
            )
            self.set(index, temperature=33, clock_reasons=1, event_types=8, clock=1980, max_clock=1980)
            self.set(index, cores=16896, pcie_generation=5, pcie_lanes=16)
        self.set(None, init=0, count=count)

    @staticmethod
    def uuid(index):
        """Tests that run at the same time have different GPUs, since only one Sublet may lend each."""
        return f"GPU-{index:x}0000000-aaaa-bbbb-cccc-{os.getpid():012x}"

    def set(self, index, **values):
        """Set values of a GPU, or of the driver if the index is None. A value of None is removed."""
        folder = self.root if index is None else self.root / f"gpu{index}"
        for name, value in values.items():
            if value is None:
                (folder / name).unlink()
            else:
                (folder / "draft").write_text(str(value))
                (folder / "draft").replace(folder / name)

    @contextmanager
    def stalled(self):
        """Hold the driver's global lock, as a large process does while it exits: no GPU's processes can be listed."""
        for index in range(self._count):
            self.set(index, lists="hang")
        try:
            yield
        finally:
            for index in range(self._count):
                self.set(index, lists="yes")

    def count_listings(self, index):
        """Start to count. Returns a function that tells how often the GPU's processes have been listed since."""
        self.set(index, listings="")
        return lambda: (self.root / f"gpu{index}/listings").read_text().count("c")

    def list_process(self, index, pid, mib, kind="compute"):
        """Have the driver list this PID, until the returned file is closed."""
        self._held.append((self.root / f"gpu{index}/{kind}/{pid}_{mib}").open("w"))
        fcntl.flock(self._held[-1], fcntl.LOCK_EX)
        return self._held[-1]
