"""The rules of the submitit and Hydra plugins, and that they leave alone whoever does not ask for Sublet."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import submitit

from sublet import JobRejected, pickled_calls
from sublet.hydra import launch
from sublet.jobspec import job_options
from sublet.submitit.parameters import options_of


def test_programs_that_do_not_ask_for_sublet_stay_where_they_were_and_import_little_of_it(tmp_path):
    program = """
import json, sys, hydra, submitit
from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher

submitit.AutoExecutor("logs", cluster="local").update_parameters(timeout_min=1, sublet_gpu_model="A100")
launchers = [it.__name__ for it in Plugins.instance().discover(Launcher)]
with hydra.initialize(version_base=None):
    launcher = hydra.compose(return_hydra_config=True).hydra.launcher._target_
loaded = [it for it in sys.modules if it.startswith(("sublet.", "msgspec", "nats")) and "submitit" not in it]
print(json.dumps([submitit.AutoExecutor.which(), launcher, launchers, loaded]))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr == ""
    cluster, launcher, launchers, loaded = json.loads(done.stdout)
    assert cluster in ("local", "slurm")
    assert launcher.endswith("BasicLauncher")
    assert "SubletLauncher" in launchers
    assert loaded == ["sublet.errors"]


def test_importing_the_joblib_backend_changes_no_default():
    from joblib.parallel import BACKENDS, get_active_backend

    from sublet.joblib import SubletBackend

    assert BACKENDS["sublet"] is SubletBackend
    assert type(get_active_backend()[0]).__name__ == "LokyBackend"


def test_a_variable_makes_sublet_submitits_choice(monkeypatch):
    monkeypatch.setenv("SUBLET_SUBMITIT", "1")
    assert submitit.AutoExecutor.which() == "sublet"


@pytest.mark.parametrize("name", ["time", "mem", "array_parallelism", "exclude"])
def test_a_name_with_no_prefix_still_goes_to_slurm(name, tmp_path):
    with pytest.warns(UserWarning, match=f"Use 'slurm_{name}' instead"):
        submitit.AutoExecutor(tmp_path, cluster="local").update_parameters(**{name: 2})


def test_every_option_of_a_worker_is_a_parameter_of_submitit_and_a_wrong_one_is_refused(tmp_path):
    executor = submitit.AutoExecutor(tmp_path, cluster="sublet")
    given = {name: name for name in job_options.WorkerOptions.__annotations__.keys() - {"env", "layout"}}
    executor.update_parameters(mem_gb=1, **{f"sublet_{name}": value for name, value in given.items()})
    assert options_of(executor.parameters, 1, 0) == given | {"env": {}}
    with pytest.raises(TypeError, match="did you mean gpu_model"):
        executor.update_parameters(sublet_gpumodel="A100")


def test_submitits_own_parameters_keep_their_meaning():
    parameters = {
        "timeout_min": 2,
        "mem_gb": 1.5,
        "gpus_per_node": 2,
        "cpus_per_task": 3,
        "array_parallelism": 4,
    }
    job = job_options.build(["true"], options_of(parameters, calls=10, timeouts=0))
    assert (job.ttl_seconds, job.memory_bytes, job.gpus, job.cpus, job.array) == (
        120,
        3 * 2**29,
        2,
        3,
        "0-9%4",
    )
    layout = options_of({"nodes": 2, "tasks_per_node": 2, "gpus_per_node": 4}, 1, 0)["layout"]
    assert (layout["ranks"], layout["ranks_per_node"], layout["gpus_per_rank"]) == (4, 2, 2)
    with pytest.raises(JobRejected, match="multiple of tasks_per_node"):
        options_of({"tasks_per_node": 2, "gpus_per_node": 3}, 1, 0)


@pytest.mark.parametrize(("size", "in_files"), [(100, False), (100_000, True)])
def test_a_job_receives_its_own_call_from_the_submission_or_from_a_copy_of_the_folder(
    size, in_files, tmp_path, monkeypatch
):
    calls = [random.Random(seed).randbytes(size) for seed in range(3)]
    (tmp_path / "here").mkdir()
    sent = pickled_calls.send(calls, b"shared", tmp_path / "here/calls", str(tmp_path / "here"))
    assert bool(sent.files) == in_files
    monkeypatch.chdir((tmp_path / "here").rename(tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    os.environ.update(sent.env)
    assert pickled_calls.receive(1) == (calls[1], b"shared")


def test_large_calls_above_the_working_folder_are_read_from_the_copy(tmp_path, monkeypatch):
    call, top = random.Random(0).randbytes(100_000), tmp_path / "project"
    sent = pickled_calls.send([call], b"", top / "logs/calls", str(top / "src"))
    copy = {"SUBLET_SYNC_SOURCE": str(top), "SUBLET_SYNC_DIR": str(top.rename(tmp_path / "copy"))}
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", sent.env | copy)
    assert pickled_calls.receive(0) == (call, b"")


@pytest.mark.parametrize(
    ("folders", "kept"),
    [
        (["/p/m/0", "/p/m/1", "/p/m/10"], True),
        (["/p/m", "/p/m"], False),
        (["/p/m/a", "/p/m/a-b", "/p/m/a/b"], False),
        (["/p"], False),
        (["/scratch/0"], False),
        (["/p/a\nb"], False),
    ],
)
def test_hydras_output_folders_are_kept_if_they_are_separate_and_inside_the_working_folder(folders, kept):
    assert launch._can_keep([*map(Path, folders)], "/p") == kept


def test_hydra_logs_a_new_reason_for_waiting_but_not_each_second_of_a_countdown():
    last = "it tries again in 1.5s"
    reasons = ("it tries again in 500ms", "", "every GPU that can be lent has a job")
    assert [launch._is_news(it, last) for it in reasons] == [False, False, True]
