"""`make bench`, as root: what the CUDA hold adds to a Python process that starts CUDA on a node with no guest."""

import os
import subprocess
import sys
import time
from functools import partial

from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import Report, timed
from tests.support import cuda, stand_in
from tests.support.cluster import AS_NOBODY, Cluster
from tests.support.fleet import scratch_folder

ROUNDS = 100
PROGRAM = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"


def measure(report, program, name, prefix):
    with scratch_folder() as folder:
        driver = stand_in.StandIn(folder / "driver", stand_in.build(folder), 2)
        subprocess.run(["chmod", "-R", "a+rwX", folder], check=True)
        env = cuda.with_the_hold(driver, folder / "home")
        cluster = Cluster(folder, program, gpus=0, env=env, prefix=prefix).start()
        try:
            assert cluster.client.gpus()[0].cuda_hold.covers

            def start_cuda(home):
                time.sleep(0.05)  # so that the kernel has forgotten the last reading of /proc/locks
                variables = os.environ | env | {"HOME": str(home)}
                return timed(
                    partial(
                        subprocess.run, [*prefix, sys.executable, "-c", PROGRAM], env=variables, check=True
                    )
                )

            bare, held = zip(
                *((start_cuda(folder), start_cuda(env["HOME"])) for _ in range(ROUNDS)), strict=True
            )
        finally:
            cluster.close()
    report.heading(name)
    report.row("A Python that calls cuInit, with no hold", bare)
    report.row("The same, through the hold", held, floor=bare, times=1.05)


def main():
    report, program = Report(), nats_binary.find(may_fetch=True, say=print)
    measure(report, program, "As root, with fanotify", cuda.WITHOUT_MKNOD)
    measure(report, program, "As an ordinary user, with a lease", AS_NOBODY)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
