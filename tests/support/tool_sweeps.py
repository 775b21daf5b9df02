"""Sweeps by submitit, Hydra, joblib and Optuna, written as those projects' manuals write them, and an owner who interrupts.

Each piece of work calls `interrupted()`, which in a job's first attempt waits for the owner. So every job is evicted
in the middle of its work.
"""

import json
import random
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import sublet
from tests.support.cluster import until
from tests.support.needs import USUAL_SHARE, need_program, need_root

ROOT = Path(__file__).parents[2]
_WAITING = "waiting for the owner"
_INTERRUPTED = f"""
import os, time

def interrupted():
    if os.environ.get("SUBLET_ATTEMPT") == "1":
        print({_WAITING!r}, flush=True)
        time.sleep(600)
    return os.environ.get("SUBLET_JOB_ID")
"""


class Project:
    """A user's folder, and the cluster that the programs in it use."""

    def __init__(self, folder, client, env, node_state):
        self.folder, self.client, self.env, self.node_state = folder, client, env, node_state
        # Whether the owner also takes GPUs at random moments.
        self.restless = False
        self.write("owner.py", _INTERRUPTED)

    @classmethod
    def under(cls, cluster):
        return cls(cluster.folder, cluster.client, cluster.env | {"PYTHONPATH": USUAL_SHARE}, cluster.state)

    @classmethod
    def on_a_default_fleet(cls, site, folder, **settings):
        """The node shows the folder and Python, read-only."""
        need_root()
        need_program("bwrap", "bubblewrap")
        folder.mkdir()
        shown = [folder, sys.prefix, sys.base_prefix, Path(sublet.__file__).parents[1]]
        site.up(guests_readable=",".join(map(str, shown)), harvest_idle_window=0, **settings)
        env = site.env | {"SUBLET_CREDENTIALS": str(site.file_of("alice"))}
        return cls(folder, site.client("alice"), env, site.folder / "n1")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(dedent(text))

    def start(self, *arguments, **env):
        with open(self.folder / "stdout", "w") as stdout, open(self.folder / "stderr", "w") as stderr:
            command = [sys.executable, *map(str, arguments)]
            return subprocess.Popen(
                command, cwd=self.folder, env=self.env | env, stdout=stdout, stderr=stderr
            )

    def finish(self, process, code=0):
        """Be the owner until the program ends. Returns what it printed on stdout and on stderr."""
        chance, rate = random.Random(0), 0.04

        def ended():
            nonlocal rate
            for job in map(self.client.job, {gpu.job_id for gpu in self.client.gpus()} - {None}):
                if (attempt := job.open_attempt) and attempt.number == 1 and _WAITING in self.output(job.id):
                    self.evict(attempt.gpus)
            if self.restless and chance.random() < rate:
                rate *= 0.9  # or on a busy machine no worker would have the time to import its libraries
                self.evict([chance.randrange(2)])
            return process.poll() is not None

        try:
            until(ended, "the program to end", seconds=600 if self.restless else 200)
        finally:
            process.kill()
            printed = [(self.folder / name).read_text() for name in ("stdout", "stderr")]
            print(*printed)
            for job in self.client.jobs(limit=3):
                print(job.id, job.state, job.reason, self.output(job.id))
        assert process.wait() == code
        return printed

    def run(self, *arguments, code=0, **env):
        return self.finish(self.start(*arguments, **env), code)

    def script(self, text, *arguments, **env):
        """Run a program that must succeed, and return the JSON on its last line."""
        self.write("main.py", text)
        return json.loads(self.run("main.py", *arguments, **env)[0].splitlines()[-1])

    def evict(self, gpus=None):
        sublet.claim(gpus and list(gpus), state=self.node_state, strict=True).acquire().release()

    def output(self, job_id):
        return "".join(chunk.text for chunk in self.client.logs(job_id))

    def assert_evicted(self, job_ids):
        assert min(len(self.client.job(it).attempts) for it in job_ids) > 1


def submitit_sweep(project, size):
    found = project.script(
        """
        import json, pickle, sys
        import submitit
        from owner import interrupted

        def add(a, b):
            print("adding", a, b)
            return a + b, interrupted(), submitit.JobEnvironment().array_task_id

        executor = submitit.AutoExecutor(folder="log_test/%j", cluster="sublet")
        executor.update_parameters(timeout_min=10, slurm_partition="dev", gpus_per_node=1)
        size = int(sys.argv[1])
        jobs = pickle.loads(pickle.dumps(executor.map_array(add, range(size), [10] * size)))
        print(json.dumps([[it.job_id, it.result(), it.state, it.paths.stdout.read_text()] for it in jobs]))
        """,
        size,
    )
    ids = [it[0] for it in found]
    assert [it[1:3] for it in found] == [[[n + 10, ids[n], str(n)], "COMPLETED"] for n in range(size)]
    assert all(f"adding {n} 10\n" in it[3] for n, it in enumerate(found))
    project.assert_evicted(ids)


HYDRA_APP = """
    import logging, os
    import hydra
    from omegaconf import DictConfig, OmegaConf
    from owner import interrupted

    log = logging.getLogger(__name__)

    @hydra.main(version_base=None, config_path="conf", config_name="config")
    def my_app(cfg: DictConfig) -> None:
        job = interrupted()
        log.info(f"timeout is {cfg.db.timeout}")
        with open(os.path.join(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir, "out.txt"), "w") as file:
            file.write(f"{cfg.db.timeout} {cfg.db.user} {job}")

    if __name__ == "__main__":
        my_app()
    """


def write_hydra_app(project, app=HYDRA_APP):
    project.write("my_app.py", app)
    project.write("conf/config.yaml", "defaults:\n  - db: mysql\n")
    project.write("conf/db/mysql.yaml", "user: ${oc.env:DB_USER,nobody}\ntimeout: 0\n")


def hydra_sweep(project, size):
    write_hydra_app(project)
    sweep = ["--multirun", "hydra/launcher=sublet", "hydra.launcher.mem=200MiB", f"db.timeout=range({size})"]
    stdout, _ = project.run("my_app.py", *sweep, DB_USER="alice")
    (top,) = project.folder.glob("multirun/*/*")
    written = [(top / f"{n}/out.txt").read_text().split() for n in range(size)]
    assert [it[:2] for it in written] == [[str(n), "alice"] for n in range(size)]
    for n in range(size):
        assert f"timeout is {n}\n" in stdout
        assert f"timeout is {n}\n" in (top / f"{n}/my_app.log").read_text()
        assert (top / f"{n}/.hydra/overrides.yaml").read_text() == f"- db.timeout={n}\n"
    assert project.client.job(written[0][2]).memory_bytes == 200 * 2**20
    project.assert_evicted(it[2] for it in written)


def joblib_sweep(project, size):
    remote, local = project.script(
        """
        import json, os, sys
        import joblib
        import sublet.joblib
        from sklearn.datasets import load_iris
        from sklearn.model_selection import GridSearchCV
        from sklearn.svm import SVC
        from owner import interrupted

        def score(model, X, y):
            return {"score": model.score(X, y), "job": int(interrupted() or 0)}

        def search():
            grid = {"C": [0.02 * 5**n for n in range(int(sys.argv[1]))]}
            results = GridSearchCV(SVC(), grid, scoring=score, refit="score").fit(*load_iris(return_X_y=True)).cv_results_
            return list(results["mean_test_score"]), [int(it) for it in results["split0_test_job"]]

        with joblib.parallel_config(backend="sublet", max_workers=int(sys.argv[1]) - 1):
            remote = search()
        print(json.dumps([remote, search()]))
        """,
        size,
    )
    assert remote[0] == local[0]
    assert len(set(remote[0])) > 1
    assert set(local[1]) == {0}
    project.assert_evicted(remote[1])


OPTUNA_SEARCH = """
    import json, runpy
    from owner import interrupted

    example = runpy.run_path("optuna_search.py")
    train = example["train"]
    study = example["main"](lambda **parameters: interrupted() and train(**parameters))
    print(json.dumps([[it.state.name, it.value == train(**it.params)] for it in study.trials]))
    """


def write_optuna_example(project):
    project.write("optuna_search.py", (ROOT / "examples/optuna_search.py").read_text())


def optuna_sweep(project, size):
    write_optuna_example(project)
    before = {it.id for it in project.client.jobs()}
    trials = project.script(OPTUNA_SEARCH, "--trials", 3 * size, "--parallel", size - 1)
    assert trials == [["COMPLETE", True]] * 3 * size
    assert any(len(it.attempts) > 1 for it in project.client.jobs() if it.id not in before)
