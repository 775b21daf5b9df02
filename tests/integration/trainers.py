"""Stock Trainer and Lightning scripts are evicted five times, and end as an undisturbed run does.

`make trainers` runs each on a default fleet, on S3, on a shared folder and under `sublet up`. One case takes over
a minute of CPU, so this file's name keeps it out of `make test`.
"""

import hashlib
import json
import os
import pickletools
import random
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import pytest

from sublet.host import paths, processes
from tests.support.cluster import until
from tests.support.fleet import scratch_folder
from tests.support.needs import need_program, need_root, trainer_variables
from tests.support.s3 import assert_nodes_used_signed_urls, bytes_in, bytes_in_the_broker

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[2]
SEED = os.environ.get("TRAINERS_SEED", "1")
# Both scripts take 200 steps, and save after every tenth.
LAST_STEP, SAVE_STEPS = 200, 10
# An attempt spends seconds of CPU on its imports, at a low priority.
ATTEMPT_SECONDS = 300


class HuggingFace:
    script = "hf_trainer.py"
    # Trainer writes the weights first, and then this file, which is twice their size.
    torn_file, torn_sizes = "checkpoint-*/optimizer.pt", range(1_700_000, 3_300_000)

    @staticmethod
    def step_in(out):
        return max((int(it.name.partition("-")[2]) for it in out.glob("checkpoint-*")), default=0)

    @staticmethod
    def results_in(out):
        """Every file by its name, with what it holds if that is the same from run to run."""
        found = {str(it.relative_to(out)): None for it in out.rglob("*")}
        for path in found:
            if path.endswith(".safetensors"):
                found[path] = hashlib.sha256((out / path).read_bytes()).hexdigest()
            elif path.endswith("optimizer.pt"):
                found[path] = tensors_in(out / path)
            elif path.endswith("trainer_state.json"):
                state = json.loads((out / path).read_text())
                found[path] = state["best_model_checkpoint"], state["best_metric"]
        return found


class Lightning:
    script = "lightning_trainer.py"
    torn_file, torn_sizes = "last.ckpt", range(100_000, 3_200_000)

    @staticmethod
    def step_in(out):
        if not (out / "last.ckpt").exists():
            return 0
        with zipfile.ZipFile(out / "last.ckpt") as archive:
            operations = pickletools.genops(archive.read("archive/data.pkl"))
        values = [value for operation, value, _ in operations if "PUT" not in operation.name]
        return values[values.index("global_step") + 1]

    @staticmethod
    def results_in(out):
        return {it.name: tensors_in(it) for it in out.iterdir() if it.name != "lightning_logs"}


EACH_TRAINER = pytest.mark.parametrize("trainer", [HuggingFace, Lightning])


def tensors_in(path):
    """The digests of the tensors in a file from `torch.save`."""
    with zipfile.ZipFile(path) as archive:
        return {hashlib.sha256(archive.read(it)).hexdigest() for it in archive.namelist() if "/data/" in it}


def best_in(output):
    return re.search(r"best checkpoint: out/(\S+)", output)[1]


def variables():
    return trainer_variables() | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


@cache
def undisturbed(trainer):
    """The results and the best checkpoint of a run without Sublet."""
    with scratch_folder() as folder:
        done = subprocess.run(
            [sys.executable, ROOT / "examples" / trainer.script],
            env=variables() | {"HOME": str(folder), "TMPDIR": str(folder)},
            cwd=folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert trainer.step_in(folder / "out") == LAST_STEP
        best = best_in(done.stdout)
        # Otherwise a run that forgot its best checkpoint could find the same one again.
        assert int(re.findall(r"\d+", best)[-1]) < LAST_STEP / 2
        return trainer.results_in(folder / "out"), best


def seeded_moments(trainer):
    """Five times a step, and the size at which the save after it stalls. With 0, the eviction comes at that step."""
    chance = random.Random(f"{trainer.script} {SEED}")
    torn = chance.sample(range(5), 2)
    for number, first in enumerate(range(30, 180, 30)):
        step = first + chance.choice([0, 10, 20]) + chance.randrange(1, SAVE_STEPS)
        yield step, chance.choice(trainer.torn_sizes) if number in torn else 0


class Run:
    """One trainer's job. tests/support/paced holds it at each moment, however slow the machine is."""

    def __init__(self, trainer, scratch):
        self.trainer, self.scratch, self.work = trainer, scratch, scratch / "work"
        # This comes first because it also compiles the libraries, which a sandboxed guest cannot do.
        self._expected = undisturbed(trainer)
        shutil.copytree(ROOT / "tests/support/paced", self.work / "paced")
        shutil.copy(ROOT / "examples" / trainer.script, self.work)
        self._moments = list(seeded_moments(trainer))
        self._pace(*self._moments[0])

    def submit(self, client, **env):
        env |= variables() | {"PACE_FILE": str(self.work / "paced/pace")}
        env["PYTHONPATH"] = f"{self.work}/paced:{env['PYTHONPATH']}"
        self._client = client
        self.id = client.submit([sys.executable, self.trainer.script], cwd=self.work, env=env, keep=["out"])

    def evict_five_times(self, claim, nodes):
        """Only one node is ever unclaimed, and they take turns. Returns the finished job."""
        starts = [0]
        with ExitStack() as stack:
            owners = {node: stack.enter_context(ExitStack()) for node in nodes}
            for number, (step, size) in enumerate(self._moments, 1):
                self._until_printed(f"waiting after step {step}.", number)
                saved = step - step % SAVE_STEPS
                # The second and fourth may come while the last save is still settling, or on its way to the store.
                if is_awaited := size or number % 2:
                    until(lambda it=saved: self._snapshot_step() == it, f"step {saved} to be saved", 120)
                following = self._moments[number] if number < len(self._moments) else (0, 0)
                if size:
                    self._pace(*following)
                    until(lambda it=size: it in self._sizes_being_written(), "a save to stall", 120)
                here = self._job().attempts[-1].node
                for node in sorted(nodes, key=lambda it, here=here: it == here):
                    if number == 1 or node == here:
                        owners[node].enter_context(claim(node))
                until(lambda it=number: self._job().attempts[it - 1].ended_at, "the attempt to end", 120)
                starts.append(self._snapshot_step())
                assert (saved if is_awaited else starts[-2]) <= starts[-1] <= saved
                self._pace(*following)
                owners[nodes[nodes.index(here) - 1]].close()
            job = self._client.wait(self.id, ATTEMPT_SECONDS)
        output = self.output()
        print(f"moments {self._moments}, starts {starts}")
        assert (job.state, job.unsaved) == ("succeeded", None), job.reason + output[-2000:]
        assert [it.status for it in job.attempts] == ["preempted"] * 5 + ["released"]
        assert [int(it) for it in re.findall(r"began after step (\d+)", output)] == starts
        return job

    def assert_same_results(self, sublet):
        done = sublet("get", self.id, "--to", self.scratch / "results")
        assert done.returncode == 0, done.stderr
        assert (
            self.trainer.results_in(self.scratch / "results/out"),
            best_in(self.output()),
        ) == self._expected

    def output(self, **options):
        return "".join(chunk.text for chunk in self._client.logs(self.id, **options))

    def _job(self):
        return self._client.job(self.id)

    def _pace(self, step, size):
        paths.write_atomically(str(self.work / "paced/pace"), f"{step} {size}".encode(), 0o644)

    def _until_printed(self, text, attempt):
        def is_printed():
            job = self._job()
            assert (job.finished, len(job.attempts) > attempt) == (False, False), job.reason + self.output()
            return len(job.attempts) == attempt and text in self.output(attempt=attempt)

        until(is_printed, repr(text), ATTEMPT_SECONDS)

    def _snapshot_step(self):
        if not (snapshot := self._job().snapshot):
            return 0
        folder = self.scratch / "snapshots" / str(snapshot.saved_at)
        if not folder.exists():
            self._client.get(self.id, to=folder)
        return self.trainer.step_in(folder / "out")

    def _sizes_being_written(self):
        """The sizes of the file that is to be torn, as the script sees it. A sandbox has an `out` of its own."""
        sizes = []
        for pid in processes.descendants(os.getpid()):
            if processes.read(f"/proc/{pid}/cmdline").endswith(f"\0{self.trainer.script}\0".encode()):
                with suppress(FileNotFoundError):
                    files = Path(f"/proc/{pid}/cwd/out").glob(self.trainer.torn_file)
                    sizes += [it.stat().st_size for it in files]
        return sizes


def run_on_a_fleet(trainer, fleet, scratch, **scheduler):
    """Returns the fleet, and the size of the job's results."""
    need_root()
    need_program("bwrap", "bubblewrap")
    run, site = Run(trainer, scratch), fleet(guest_user="nobody", nodes=("n1", "n2"))
    site.start_broker("b1")
    site.start_scheduler(**scheduler)
    for node in ("n1", "n2"):
        site.start_node(node, 1, guests_readable=f"{run.work},{sys.prefix},{sys.base_prefix}")
    run.submit(site.until_harvestable(2).client("alice"))
    job = run.evict_five_times(site.claim, ["n1", "n2"])
    assert [it.node for it in job.attempts] in (["n1", "n2"] * 3, ["n2", "n1"] * 3)
    assert not (run.work / "out").exists()
    run.assert_same_results(lambda *arguments: site.sublet(*arguments, user="alice"))
    return site, job.snapshot.size_bytes


@EACH_TRAINER
def test_a_trainer_survives_evictions_on_a_default_fleet(trainer, fleet, scratch):
    site, size = run_on_a_fleet(trainer, fleet, scratch)
    # Files that are the same are stored once.
    assert bytes_in_the_broker(site) > size / 2


@EACH_TRAINER
def test_a_trainer_survives_evictions_on_s3(trainer, bucket, fleet, scratch):
    site, size = run_on_a_fleet(trainer, fleet, scratch, **bucket.settings())
    assert sum(bucket.sizes().values()) > size / 2
    assert_nodes_used_signed_urls(site, bucket)


@EACH_TRAINER
def test_a_trainer_survives_evictions_on_a_shared_folder(trainer, fleet, scratch):
    (scratch / "store").mkdir()
    site, size = run_on_a_fleet(trainer, fleet, scratch, storage_url=scratch / "store")
    assert bytes_in(scratch / "store") > size / 2
    assert bytes_in_the_broker(site) < 4096


@EACH_TRAINER
def test_a_trainer_survives_evictions_in_the_users_own_folder(trainer, disk, up, scratch):
    run, cluster = Run(trainer, scratch), up(gpus=1)
    # Lightning's save can be torn only if TMPDIR is on another filesystem, as it is in a sandbox.
    run.submit(cluster.client, HOME=str(scratch), TMPDIR=str(disk.path))
    run.evict_five_times(
        lambda _: cluster.claim(), [cluster.until_job(run.id, lambda it: it.attempts).attempts[0].node]
    )
    run.assert_same_results(cluster.sublet)
    assert trainer.results_in(run.work / "out") == undisturbed(trainer)[0]
    set_aside = {it.stat().st_size for it in run.work.glob(f"out.set-aside/*/{trainer.torn_file}")}
    assert set_aside >= {size for _, size in seeded_moments(trainer) if size}
