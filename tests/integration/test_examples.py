"""Runs the manual's examples on one simulated cluster."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import manual
from tests.support.cluster import SUBLET, until

# What a user or an owner can do on one machine. Lines with ranks need more GPUs and cores than it has.
RUNNABLE = re.compile(
    r"(CUDA_\S+ )?sublet (run|submit|jobs?|logs|wait|why|retry|layout|claim|gpus|top|trace|impair|pulse|export-trace|replay)"
    r"\b(?!.*--ranks)"
)
EXIT_CODES = {"sublet wait last": 1, "sublet pulse": 3}  # as their pages intend
FEWER = {"1-500": "1-3", "range(100)": "range(2)", "--runs 10": "--runs 3", "--warmup 2d": "--warmup 0"}
STAND_INS = {
    "train.py": "import sys; sys.exit(sys.argv[1:] == ['--seed', '2'])",
    "simulate": "#!/bin/sh",
    "torch.py": "class cuda: get_device_name = str\ndef save(state, path): path.write_text(state)",
}
# What the fragments take for granted.
PRELUDE = "import os, sublet, torch; from pathlib import Path; train = wait_for_rollouts = str; state = ''\n"


def test_the_examples_run(up):
    cluster = up(gpus=4, window="0", stop_grace=0)
    for name, text in STAND_INS.items():
        (cluster.folder / name).write_text(text + "\n")
        (cluster.folder / name).chmod(0o755)
    (cluster.folder / "examples").symlink_to(manual.ROOT / "examples")
    env = cluster.env | {"PATH": f"{Path(SUBLET).parent}:{os.defpath}"}
    pages = set()

    def run(page, *command):
        *program, code = command
        for many, few in FEWER.items():
            code = code.replace(many, few)
        done = subprocess.run(
            [*program, code], env=env, cwd=cluster.folder, capture_output=True, text=True, timeout=90
        )
        expected = next((it for start, it in EXIT_CODES.items() if code.startswith(start)), 0)
        assert done.returncode == expected, f"{page}: {code}\n{done.stdout}{done.stderr}"
        pages.add(page)

    for page, code in manual.blocks("python"):
        as_a_job = [SUBLET, "run", "--"] * ("SUBLET_CHECKPOINT_DIR" in code)
        run(page, *as_a_job, sys.executable, "-c", PRELUDE * ("import " not in code) + code)
    # Last comes the page that leaves a GPU quarantined.
    for page, code in sorted(manual.blocks("sh"), key=lambda it: it[0] == "health.md"):
        for line in filter(RUNNABLE.match, code.splitlines()):
            run(page, "sh", "-c", line)
        cluster.client.cancel("all")
        until(lambda: not {it.state for it in cluster.client.gpus()} & {"leased", "claimed", "idle"})
    assert pages >= {"README.md", "jobs.md", "owners.md", "python.md", "sweeps.md", "health.md", "layouts.md"}
