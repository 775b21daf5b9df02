"""Programs that save checkpoints as trainers do, one small step at a time, and a check that a folder holds whole ones.

Run as `writers.py STYLE FOLDER [SEED]`. With no seed it prints each step's name, and waits for a line before the next.
With one it checks the folder, says what it resumes from, and goes on saving by itself.
"""

import json
import os
import random
import re
import shutil
import sys
import time

PARTS = 3
KEPT = 2


def _write(path, step):
    """Yields `open` while the file is open, which it may be for any time."""
    with open(path, "w") as file:
        for _ in range(PARTS):
            yield "open"
            file.write(f"{step:07}\n" * 100)
            file.flush()
        yield "open"
    yield "between"


def _rotate(prefix, step):
    if os.path.isdir(old := f"{prefix}{step - KEPT}"):
        for name in os.listdir(old):
            os.unlink(f"{old}/{name}")
            yield "between"
        os.rmdir(old)


def trainer(step):
    os.makedirs(folder := f"checkpoint-{step}", exist_ok=True)
    yield "marked"
    for name in ("training_args.bin", "model.bin", "optimizer.pt", "rng_state.pth"):
        yield from ("marked" for _ in _write(f"{folder}/{name}", step))
    with open(f"{folder}/trainer_state.json", "w") as file:
        yield "open"
        json.dump({"step": step}, file)
    yield "between"
    yield from _rotate("checkpoint-", step)


def distributed(step):
    os.makedirs(folder := f"step_{step}", exist_ok=True)
    for name in ("__0_0.distcp", "__1_0.distcp", ".metadata.tmp"):
        yield from ("marked" for _ in _write(f"{folder}/{name}", step))
    os.rename(f"{folder}/.metadata.tmp", f"{folder}/.metadata")
    yield from _rotate("step_", step)


def one_file(step):
    yield from _write("model.pt", step)


def two_files(step):
    for name in ("model.pt", "optimizer.pt"):
        yield from _write(name, step)


def renamed(step):
    os.makedirs("new.tmp", exist_ok=True)
    for name in ("model.pt", "optimizer.pt"):
        yield from ("marked" for _ in _write(f"new.tmp/{name}", step))
    os.rename("new.tmp", f"step-{step}")
    yield from _rotate("step-", step)


def latest_link(step):
    os.makedirs(folder := f"step-{step}", exist_ok=True)
    for name in ("model.pt", "optimizer.pt"):
        yield from _write(f"{folder}/{name}", step)
    os.symlink(folder, "link.tmp")
    os.rename("link.tmp", "LATEST")
    yield from _rotate("step-", step)


def deletes_first(step):
    shutil.rmtree(f"epoch_{step - 1}", ignore_errors=True)
    yield "marked"
    os.makedirs(f"epoch_{step}", exist_ok=True)
    for name in ("model.pt", "optimizer.pt"):
        yield from _write(f"epoch_{step}/{name}", step)


STYLES = {
    it.__name__: it for it in (trainer, distributed, one_file, two_files, renamed, latest_link, deletes_first)
}
_FILES = {"trainer": 5, "distributed": 3, "one_file": 1}


def newest_step(style, folder):
    """The step that a folder resumes from, or 0. It fails if any checkpoint there is torn."""
    names = [it for it in os.listdir(folder) if it != "train.log"]
    if "LATEST" in names:
        names.remove("LATEST")
        assert os.readlink(f"{folder}/LATEST") in names, "LATEST dangles"
    steps = [0]
    for each in names if style not in ("one_file", "two_files") else ["."] * bool(names):
        files = [it for it in os.listdir(f"{folder}/{each}") if it != "train.log"]
        assert len(files) == _FILES.get(style, 2), f"{each} has {files}"
        found = set()
        for name in files:
            with open(f"{folder}/{each}/{name}") as file:
                text = file.read()
            assert name.endswith(".json") or len(text) == 800 * PARTS, f"{each}/{name} is cut short"
            found.update(map(int, re.findall(r"\d+", text)) if text else [None])
        assert len(found) == 1, f"{each} mixes steps {found}"
        steps += found
    return max(steps)


def main(style, folder, seed=None):
    os.chdir(folder)
    step, chance = newest_step(style, "."), random.Random(seed)
    if seed:
        print(f"resumed from {step}", flush=True)
    with open("train.log", "a", buffering=1) as log:
        while step := step + 1:
            log.write(f"saving {step}\n")
            for name in _then_rest(STYLES[style](step)):
                if seed:
                    time.sleep(chance.uniform(0.5, 0.7) if name == "rest" else chance.uniform(0, 0.01))
                else:
                    print(name, step, flush=True)
                    sys.stdin.readline()


def _then_rest(steps):
    yield from steps
    yield "rest"


if __name__ == "__main__":
    main(*sys.argv[1:])
