"""Longer sweeps by submitit, Hydra, joblib and Optuna while an owner keeps returning, and their failures.

`make tools` runs these under `sublet up` and on a default fleet. They take minutes, so this file's name keeps them
out of `make test`.
"""

import json
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support import tool_sweeps
from tests.support.cluster import until
from tests.support.needs import torch_variables
from tests.support.tool_sweeps import Project

pytestmark = pytest.mark.timeout(900)

SUBMITIT = """
        import json, os, pickle, sys, time
        import submitit
        from owner import interrupted
        executor = submitit.AutoExecutor(folder="logs", cluster="sublet")

        def until(condition):
            while not condition():
                time.sleep(0.1)
"""
MULTIRUN = ("my_app.py", "--multirun", "hydra/launcher=sublet")


@pytest.fixture
def personal(up):
    return Project.under(up(window="0", env={"SUBLET_NODE_CORES": "4"}))


@pytest.fixture
def sandboxed(fleet, scratch):
    return Project.on_a_default_fleet(fleet(guest_user="nobody"), scratch / "project", node_cores=4)


@pytest.fixture(params=["personal", "sandboxed"])
def project(request):
    return request.getfixturevalue(request.param)


def hydra_app(body):
    return f"""
    import os, pathlib, sys, time, hydra
    from hydra.core.hydra_config import HydraConfig
    from owner import interrupted

    @hydra.main(version_base=None, config_path="conf", config_name="config")
    def my_app(cfg):
        out = pathlib.Path(HydraConfig.get().runtime.output_dir)
        {body}

    my_app()
    """


@pytest.mark.parametrize("tool", ["submitit", "hydra", "joblib", "optuna"])
def test_a_sweep_ends_correctly_while_the_owner_keeps_returning(project, tool):
    project.restless = True
    getattr(tool_sweeps, f"{tool}_sweep")(project, 8)


def test_submitit_says_why_a_job_gave_no_result(project):
    found = project.script(
        SUBMITIT
        + """
        def crash():
            print("last words", file=sys.stderr, flush=True)
            os._exit(7)

        jobs = [executor.submit(lambda: sys.exit(0)), executor.submit(crash), executor.submit(time.sleep, 600)]
        until(lambda: "Starting" in (jobs[2].stdout() or ""))
        jobs[2].cancel()
        executor.update_parameters(sublet_time="1s")
        jobs.append(executor.submit(time.sleep, 600))
        found = [[type(it.exception()).__name__, it.state, str(it.exception())] for it in jobs]
        executor.update_parameters(gpus_per_node=64)
        try:
            executor.submit(int)
        except submitit.core.utils.FailedSubmissionError as error:
            print(json.dumps([*found, str(error)]))
        """
    )
    assert [it[:2] for it in found[:4]] == [
        ["FailedJobError", "FAILED"],
        ["UncompletedJobError", "FAILED"],
        ["UncompletedJobError", "CANCELLED"],
        ["UncompletedJobError", "TIMEOUT"],
    ]
    assert "SystemExit: 0" in found[0][2]
    assert 'main.py", line' in found[0][2]
    assert "last words" in found[1][2]
    assert "64 GPUs" in found[4]


@pytest.mark.parametrize("stopped_by", ["eviction", "drain"])
def test_a_checkpointable_goes_on_from_its_checkpoint(personal, stopped_by):
    program = """
        class Count(submitit.helpers.Checkpointable):
            attempts = ()

            def __call__(self):
                self.attempts += (os.environ["SUBLET_ATTEMPT"],)
                while len(self.attempts) < 2:
                    print("counting", flush=True)
                    time.sleep(0.5)
                return self.attempts

            def checkpoint(self):
                print("checkpoint of", self.attempts, flush=True)
                return super().checkpoint()

        executor.update_parameters(timeout_min=10, sublet_checkpoint_every=sys.argv[1] or None)
        print(json.dumps(executor.submit(Count()).result()))
        """
    personal.write("main.py", SUBMITIT + program)
    client, process = personal.client, personal.start("main.py", "1s" * (stopped_by == "eviction"))
    until(lambda: client.jobs() and "counting" in personal.output("1"))
    assert client.job("1").ttl_seconds == 4 * 600
    if stopped_by == "eviction":
        until(lambda: client.job("1").snapshot)
        personal.evict()
    else:
        client.drain(client.gpus()[0].node, client.job("1").attempts[0].gpus)
    assert json.loads(personal.finish(process)[0]) == ["1", "2"]


def test_each_task_of_a_submitit_job_has_its_own_result_and_one_of_the_leased_gpus(project):
    results = project.script(
        SUBMITIT
        + """
        def task():
            leased = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            env = submitit.helpers.TorchDistributedEnvironment().export()
            interrupted()
            return env.rank, env.world_size, env.local_world_size, leased.index(os.environ["CUDA_VISIBLE_DEVICES"])

        executor.update_parameters(tasks_per_node=2, gpus_per_node=2)
        print(json.dumps(executor.submit(task).results()))
        """
    )
    assert results == [[0, 2, 2, 0], [1, 2, 2, 1]]


def test_submitits_torch_helper_joins_ranks_and_never_names_the_owners_gpu(up):
    cluster = up(window="0", gpus=3, env={"SUBLET_NODE_CORES": "4"})
    program = """
        def task():
            import torch
            env = submitit.helpers.TorchDistributedEnvironment().export()
            torch.distributed.init_process_group(backend="gloo")
            torch.distributed.all_reduce(total := torch.tensor(env.rank + 1))
            return int(total), os.environ["CUDA_VISIBLE_DEVICES"]

        executor.update_parameters(tasks_per_node=2, gpus_per_node=2, sublet_env=json.loads(sys.argv[1]))
        print(json.dumps(executor.submit(task).results()))
        """
    with cluster.claim([0]):
        results = Project.under(cluster).script(SUBMITIT + program, json.dumps(torch_variables()))
    assert sorted(results) == [[3, "1"], [3, "2"]]


def test_a_job_outlives_its_submitter_unless_it_asked_to_be_cancelled(project):
    first, second = project.script(
        SUBMITIT
        + """
        jobs = [executor.submit(lambda: time.sleep(2) or 42), executor.submit(time.sleep, 600).cancel_at_deletion()]
        print(json.dumps([it.job_id for it in jobs]))
        """
    )
    assert [project.client.wait(it, 90).state for it in (first, second)] == ["succeeded", "cancelled"]
    # Only a job that can write to the folder puts its result there itself.
    assert (project.folder / f"logs/{first}_0_result.pkl").exists() == (
        "SUBLET_CREDENTIALS" not in project.env
    )
    again = f"from sublet.submitit import SubletJob; print(SubletJob('logs', '{first}').result())"
    assert project.script(again) == 42


def test_a_new_cluster_that_uses_an_id_again_gives_no_earlier_result_and_loses_none(up):
    first, second = up(window="0"), up(window="0")
    project = Project.under(first)
    program = SUBMITIT + "        print(json.dumps(str(executor.submit(eval, sys.argv[1]).exception())))"
    assert project.script(program, "42") == "None"
    assert "ZeroDivisionError" in project.script(program, "1 / 0", SUBLET_STATE=str(second.state))
    assert len(list(project.folder.glob("logs/1_0_result.pkl.before-*"))) == 1
    state = "from sublet.submitit import SubletJob; print('\"' + SubletJob('logs', '1').state + '\"')"
    assert project.script(state) == "NOT_FOUND"


def test_large_calls_are_read_from_the_folder_and_a_job_that_cannot_says_what_to_do(sandboxed):
    found = sandboxed.script(
        SUBMITIT
        + """
        data = [os.urandom(5_000_000) for _ in range(2)]
        jobs = executor.map_array(bytes.upper, data)
        same = [it.result() for it in jobs] == [it.upper() for it in data] and jobs[1].submission().args == (data[1],)
        hidden = submitit.AutoExecutor(folder="../hidden", cluster="sublet")
        small, large = hidden.submit(len, b"abc"), hidden.submit(len, data[0])
        writing = executor.submit(open, "model.pt", "w")
        print(json.dumps([same, small.result(), str(large.exception()), str(writing.exception())]))
        """
    )
    assert found[:2] == [True, 3]
    assert "guests.readable" in found[2]
    assert "sublet_keep" in found[3]


def test_a_hydra_run_resumes_from_its_output_folder_and_keeps_the_config_that_was_submitted(project):
    body = """if os.environ["SUBLET_ATTEMPT"] == "1":
            pathlib.Path("draft.tmp").write_text("half")
            os.rename("draft.tmp", "state")
            time.sleep(600)
        pathlib.Path("done").write_text(f"{pathlib.Path('state').read_text()} {cfg.db.timeout}")"""
    tool_sweeps.write_hydra_app(project, hydra_app(body))
    names = ("hydra.sweep.dir=sweep", "hydra.sweep.subdir=${hydra.job.override_dirname}")
    process = project.start(*MULTIRUN, "hydra.job.chdir=true", *names, "db.user='a b'")
    until(lambda: project.client.jobs() and (it := project.client.job("1_1").snapshot) and it.file_count > 1)
    job = project.client.job("1_1")
    until(lambda: "state" in saved_names(project, job))
    project.write("conf/db/mysql.yaml", "user: edited\ntimeout: 9\n")
    project.evict()
    project.finish(process)
    assert [it.read_text() for it in project.folder.glob("sweep/*/done")] == ["half 0"]


def saved_names(project, job):
    project.client.get(job.id, to=project.folder / "peek", overwrite=True)
    return {it.name for it in project.folder.glob("peek/**/*")}


def test_a_hydra_run_that_fails_brings_back_its_error_and_its_files_and_the_others_finish(project):
    tool_sweeps.write_hydra_app(project, hydra_app('(out / "seen").write_text("yes"); 1 / cfg.db.timeout'))
    _, stderr = project.run(*MULTIRUN, "hydra.sweep.dir=sweep", "db.timeout=0,1", code=1)
    assert "Error executing job with overrides: ['db.timeout=0']" in stderr
    assert "ZeroDivisionError" in stderr.partition("Error executing")[2]
    assert [(project.folder / f"sweep/{n}/seen").read_text() for n in (0, 1)] == ["yes", "yes"]
    tool_sweeps.write_hydra_app(project, hydra_app("os._exit(7)"))
    assert "see: sublet logs" in project.run(*MULTIRUN, code=1)[1]
    assert "did you mean" in project.run(*MULTIRUN, "+hydra.launcher.gpu=2", code=1)[1]
    _, stderr = project.run(*MULTIRUN, "hydra.launcher.gpus=64", code=1)
    assert "64 GPUs" in stderr
    assert "Traceback" not in stderr


def test_hydra_says_what_to_do_where_a_run_cannot_write(sandboxed, tmp_path):
    tool_sweeps.write_hydra_app(sandboxed, hydra_app('open("model.pt", "w")'))
    assert "hydra.job.chdir=true" in sandboxed.run(*MULTIRUN, code=1)[1]
    # The sandbox has a /tmp of its own, where the run could write, and its files would be lost.
    assert "guests.writable" in sandboxed.run(*MULTIRUN, f"hydra.sweep.dir={tmp_path}/sweep", code=1)[1]


def test_a_second_hydra_sweep_into_the_same_folder_loses_no_file_of_the_first(sandboxed):
    tool_sweeps.write_hydra_app(sandboxed, hydra_app('(out / "score").write_text(str(cfg.db.timeout))'))
    for timeout in (1, 2):
        sandboxed.run(*MULTIRUN, "hydra.sweep.dir=sweep", f"db.timeout={timeout}")
    scores = {it.parent.name: it.read_text() for it in sandboxed.folder.glob("sweep/*/score")}
    assert scores == {"0": "2", "0.before-job-2_1": "1"}


def test_hydra_writes_outside_the_working_folder_where_it_can(personal, tmp_path):
    tool_sweeps.write_hydra_app(personal, hydra_app('(out / f"{cfg.db.timeout}.txt").touch()'))
    personal.run(*MULTIRUN, f"hydra.sweep.dir={tmp_path}/sweep", "hydra.sweep.subdir=.", "db.timeout=1,2")
    assert {it.name for it in tmp_path.glob("sweep/*.txt")} == {"1.txt", "2.txt"}


def test_ctrl_c_cancels_a_hydra_sweep(personal):
    tool_sweeps.write_hydra_app(personal, hydra_app('print("training"); time.sleep(600)'))
    process = personal.start(*MULTIRUN, "db.timeout=range(5)")
    until(lambda: "training" in (personal.folder / "stdout").read_text())
    process.send_signal(signal.SIGINT)
    personal.finish(process, code=-signal.SIGINT)
    assert personal.client.wait("1", 90).state == "cancelled"


def test_joblib_keeps_its_workers_through_errors_and_loses_no_write(personal):
    found = personal.script(
        """
        import json, math, os, time
        import numpy as np
        import sublet.joblib
        from joblib import Parallel, delayed, parallel_config

        def error_of(*calls):
            try:
                Parallel()(calls)
            except Exception as error:
                return f"{type(error).__name__}: {error}"

        with parallel_config(backend="sublet", inner_max_num_threads=3, max_workers=1, env={"A": "b"}):
            place = lambda: [os.environ[it] for it in ("SUBLET_JOB_ID", "OMP_NUM_THREADS", "A")]
            found = [Parallel()([delayed(place)()])[0] for _ in range(2)]
            found.append(sum(Parallel(return_as="generator_unordered")(delayed(abs)(-n) for n in range(5000))))
            found.append(error_of(delayed(math.sqrt)(-1), delayed(time.sleep)(600)))
            found.append(error_of(delayed(np.ndarray.fill)(np.memmap("out", mode="w+", shape=4), 1)))
            found.append(Parallel()(delayed(math.sqrt)(n**2) for n in range(3)))
        found.append(Parallel(backend="sublet", name="direct")([delayed(os.getenv)("SUBLET_ATTEMPT")]))
        print(json.dumps(found))
        """
    )
    assert found[:3] == [["1", "3", "b"], ["1", "3", "b"], sum(range(5000))]
    assert found[3].startswith("ValueError")
    assert "would be lost" in found[4]
    assert found[5:] == [[0, 1, 2], ["1"]]
    assert personal.client.job("last").name == "direct"
    assert personal.client.jobs(states=["queued", "running"]) == []


def test_the_optuna_example_finishes_the_trials_of_a_search_that_was_killed(personal):
    tool_sweeps.write_optuna_example(personal)
    personal.write("main.py", tool_sweeps.OPTUNA_SEARCH)
    flags = ("--trials", 6, "--storage", "sqlite:///study.db")
    process = personal.start("main.py", *flags)
    until(lambda: personal.client.jobs() and "waiting for the owner" in personal.output("1"))
    # A trial whose two parameters are still being chosen would be marked as failed.
    with closing(sqlite3.connect(personal.folder / "study.db", timeout=90)) as study:
        until(lambda: study.execute("select count(*) from trial_params").fetchall() == [(4 * 2,)])
    process.kill()
    process.wait()
    personal.client.cancel("all")
    assert "best: " in personal.run("optuna_search.py", *flags)[0]
    assert personal.script(tool_sweeps.OPTUNA_SEARCH, *flags) == [["COMPLETE", True]] * 6


def test_with_sync_each_tool_runs_from_a_folder_that_the_nodes_lack(sandboxed, scratch):
    (scratch / "laptop").mkdir()
    laptop = Project(scratch / "laptop", sandboxed.client, sandboxed.env, sandboxed.node_state)
    laptop.write(".gitignore", "logs/\nmultirun/\nstdout\nstderr\n")
    laptop.write("src/model.py", "answer = 42")
    program = """
        import joblib, model, pathlib, sublet.joblib
        executor.update_parameters(sublet_sync=".")
        job = executor.submit(lambda: pathlib.Path("model.pt").write_text("weights") and model.answer)
        found = [job.result(), pathlib.Path("model.pt").read_text()]
        with joblib.parallel_config(backend="sublet", sync="."):
            print(json.dumps(found + joblib.Parallel()([joblib.delayed(lambda: model.answer)()])))
        """
    laptop.write("src/owner.py", (laptop.folder / "owner.py").read_text())
    laptop.write("src/main.py", SUBMITIT + program)
    assert json.loads(laptop.run("src/main.py")[0]) == [42, "weights", 42]
    body = 'interrupted(); (out / "seen").touch(); pathlib.Path(f"{cfg.db.timeout}.pt").touch()'
    tool_sweeps.write_hydra_app(laptop, hydra_app(body))
    laptop.run(*MULTIRUN, "hydra.launcher.sync=.", "db.timeout=1,2")
    assert {it.parent.name for it in laptop.folder.glob("multirun/*/*/*/seen")} == {"0", "1"}
    assert {it.name for it in laptop.folder.glob("?.pt")} == {"1.pt", "2.pt"}
    assert "sync" in laptop.run(*MULTIRUN, code=1)[1]
