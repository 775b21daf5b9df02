"""`make bench`, as root: what a cached set-up or image adds to a job that starts Python.

Each figure runs from the submission until the job's Python has started, which it shows by printing the clock.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import closing

from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import Report
from tests.support.cluster import Cluster
from tests.support.fleet import Fleet, scratch_folder
from tests.support.host_view import with_mounts
from tests.support.registries import Image, Registry, apptainer_folder, lock, uv_program

ROUNDS = 40
PYTHON = os.path.realpath("/usr/bin/python3")
PROGRAM = "import time; print(time.monotonic())"


def measure(report, name, client, project):
    def start(program, **options):
        time.sleep(0.1)  # so that the last job has been cleared away
        began = time.monotonic()
        job = client.run(
            [program, "-c", PROGRAM], cwd=project, env={"PATH": "/usr/src/bin:/usr/bin"}, **options
        )
        log = list(client.logs(job.id))
        assert job.state == "succeeded", (job.reason, log)
        return float("".join(it.text for it in log if it.stream == "stdout")) - began

    def each():
        return (
            start(PYTHON),
            start("python", setup="uv sync"),
            start(PYTHON, image="python.tar"),
        )

    each()
    plain, set_up, in_image = zip(*(each() for _ in range(ROUNDS)), strict=True)
    report.heading(name)
    report.row("From submission until Python runs", plain)
    report.row("The same, with a cached set-up", set_up, floor=plain, times=1.25)
    report.row("The same, in a cached image", in_image, floor=plain, times=1.25)


def main():
    report, program = Report(), nats_binary.find(may_fetch=True, say=print)
    with scratch_folder() as folder, Registry() as registry:
        for name in ("project", "tools/bin", "tools/apptainer", "up"):
            (folder / name).mkdir(parents=True)
        project = folder / "project"
        shutil.copy(uv_program(), folder / "tools/bin")
        lock(project, registry, "1.0")
        asked = [PYTHON, "-c", "import sysconfig; print(sysconfig.get_path('stdlib'), end='')"]
        library = subprocess.run(asked, capture_output=True, text=True, check=True).stdout
        Image("python", ("/bin/sh", "/bin/cat", PYTHON), [library]).save(project / "python.tar")
        prefix = with_mounts((folder / "tools", "/usr/src"), (apptainer_folder(), "/usr/src/apptainer"))
        env = {"PATH": f"/usr/src/apptainer/bin:{os.environ['PATH']}", "HOME": str(folder / "up")}

        with closing(Fleet(folder / "site", program, guest_user="nobody")) as fleet:
            fleet.env |= env
            fleet.up(
                prefix=prefix, harvest_idle_window=0, guests_readable=project, guests_registries=registry.host
            )
            measure(report, "On a fleet, in a read-only folder", fleet.client("alice"), project)
        with closing(Cluster(folder / "up", program, window="0", env=env, prefix=prefix)) as cluster:
            measure(report, "Under sublet up", cluster.start().client, project)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
