"""Runs a manual's Python blocks and command lines on a cluster of four simulated GPUs."""

import os
import re
import subprocess
from pathlib import Path

from tests.support import manual
from tests.support.cluster import until

# What a user or an owner can do on one machine. Lines with ranks need more GPUs and cores than it has.
RUNNABLE = re.compile(
    r"(CUDA_\S+ )?sublet (run|submit|jobs?|logs|wait|why|cancel|retry|get|layout"
    r"|claim|gpus|top|trace|impair|pulse|export-trace|replay)"
    r"\b(?!.*--ranks)"
)
EXIT_CODES = {("sweeps.md", "sublet wait last"): 1, ("health.md", "sublet pulse"): 3}  # as their pages intend
FEWER = {
    "1-500": "1-3",
    "range(100)": "range(2)",
    "--runs 10": "--runs 3",
    "--warmup 2d": "--warmup 0",
    "examples/hf_trainer.py": "train.py --out out",
}
STAND_INS = {
    "train.py": (
        "import sys\n"
        "if sys.argv[1:2] == ['--out']: open(sys.argv[2] + '/model.bin', 'w').write('weights')\n"
        "sys.exit(sys.argv[1:] == ['--seed', '2'])"
    ),
    "simulate": "#!/bin/sh",
    "torch.py": "class cuda: get_device_name = str\ndef save(state, path): path.write_text(state)",
}
# The names that the fragments use without defining them.
PRELUDE = "import os, sublet, torch; from pathlib import Path; train = wait_for_rollouts = str; state = ''\n"


def run_all(cluster, root, program):
    """Run the examples of the manual under `root`, with this `sublet` and the Python beside it.

    This leaves a GPU quarantined. Returns the names of the pages that had something to run.
    """
    for name, text in STAND_INS.items():
        (cluster.folder / name).write_text(text + "\n")
        (cluster.folder / name).chmod(0o755)
    (cluster.folder / "examples").symlink_to(root / "examples")
    env = cluster.env | {
        "PATH": f"{Path(program).parent}:{os.defpath}",
        "XDG_CACHE_HOME": str(cluster.state / "cache"),
    }
    pages, ran = manual.read_pages(root), set()

    def run(page, *command):
        *interpreter, code = command
        for many, few in FEWER.items():
            code = code.replace(many, few)
        done = subprocess.run(
            [*interpreter, code], env=env, cwd=cluster.folder, capture_output=True, text=True, timeout=90
        )
        expected = next(
            (it for (on, start), it in EXIT_CODES.items() if on == page and code.startswith(start)), 0
        )
        assert done.returncode == expected, f"{page}: {code}\n{done.stdout}{done.stderr}"
        ran.add(page)

    for page, code in manual.blocks("python", pages):
        as_a_job = ["sublet", "run", "--"] if "SUBLET_CHECKPOINT_DIR" in code else []
        run(page, *as_a_job, "python", "-c", code if "import " in code else PRELUDE + code)
    # Last comes the page that leaves a GPU quarantined.
    for page, code in sorted(manual.blocks("sh", pages), key=lambda it: it[0] == "health.md"):
        if lines := list(filter(RUNNABLE.match, code.splitlines())):
            for line in lines:
                run(page, "sh", "-c", line)
            cluster.client.cancel("all")
            until(lambda: not {it.state for it in cluster.client.gpus()} & {"leased", "claimed", "idle"})
    return ran
