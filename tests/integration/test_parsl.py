"""`SubletExecutor`: Parsl's own tests, and what its users reported of other executors."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

import sublet
from sublet import simulated
from tests.support import guests, tasks
from tests.support.cluster import alive, until
from tests.support.fleet import AS_THIS_USER
from tests.support.needs import need, need_program

PYTEST_8 = Path(sys.prefix) / "pytest8"
HYBRID = Path(__file__).parents[2] / "examples/hybrid.c"
CONFIG = """
from parsl.config import Config
from sublet.parsl import SubletExecutor

config = Config(executors=[SubletExecutor()], usage_tracking=0)
"""


@pytest.fixture
def parsl():
    """Imported late, since that takes a second and changes how exceptions are pickled."""
    import parsl

    return parsl


@pytest.fixture
def load(parsl, lending, tmp_path):
    """Starts Parsl, with no retries, on an executor with these settings."""
    from sublet.parsl import SubletExecutor

    kernels = []

    def start(monitoring=None, **settings):
        executor = SubletExecutor(**{"state": lending.state, "cwd": tmp_path} | settings)
        config = parsl.Config(
            [executor], run_dir=str(tmp_path / "runinfo"), usage_tracking=0, retries=0, monitoring=monitoring
        )
        kernels.append(parsl.load(config))

    yield start
    for kernel in kernels:
        kernel.cleanup()
    assert lending.client.jobs(states=["queued", "running"]) == []


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_parsl_s_own_tests_pass(up, parsl, tmp_path):
    """Those left out by a marker contact other hosts, or write outside the scratch folder when run as root."""
    need(PYTEST_8.exists(), "needs pytest 8 for Parsl's tests: make .venv/pytest8")
    cluster, suite = up(gpus=4, window="0"), Path(parsl.__file__).with_name("tests")
    (tmp_path / "our_config.py").write_text(CONFIG)
    (tmp_path / "pytest.ini").touch()
    done = subprocess.run(
        [
            *(
                sys.executable,
                "-m",
                "pytest",
                suite,
                f"--ignore={suite}/sites",
                f"--ignore={suite}/site_tests",
            ),
            *("-m", "not cleannet and not unix_filesystem_permissions_required and not issue_3620"),
            # It reads a zip file without the lock, while a thread of Parsl's may be adding to it.
            *("-k", "not test_stdout_stderr_staging_zip"),
            *("--config", "our_config.py", "-c", "pytest.ini", "--basetemp", "tmp", "--quiet"),
        ],
        cwd=tmp_path,
        env=cluster.env
        | {
            "PYTHONPATH": str(PYTEST_8),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
        },
        capture_output=True,
        text=True,
    )
    print(done.stdout[-8000:], done.stderr[-2000:])
    assert done.returncode == 0
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 141


def test_evictions_use_none_of_parsl_s_retries(parsl, load, lending, tmp_path):
    """Parsl/parsl#1905: tasks used up their retries on workers that died."""
    load()
    future = parsl.python_app(tasks.held)(tmp_path)
    for _ in range(2):
        tasks.taken(tmp_path / "started")
        with lending.claim() as held:
            assert held.evicted == 1
    (tmp_path / "go").touch()
    assert (future.result()[1], future.task_record["fail_count"]) == (3, 0)


def test_a_bash_app_that_times_out_is_killed(parsl, load, tmp_path):
    """Parsl/parsl#2824: a bash app went on running after its walltime."""

    @parsl.bash_app
    def linger(walltime):
        return "trap '' TERM; (setsid sleep 170 & echo $! >> pids); sleep 170 & echo $$ $! >> pids; wait"

    load()
    for walltime in (0.5, 3, 20):  # until one is long enough for it to start them all
        (tmp_path / "pids").write_text("")
        with pytest.raises(parsl.app.errors.AppTimeout):
            linger(walltime=walltime).result()
        if len(pids := tasks.taken(tmp_path / "pids")) == 3:
            break
    assert len(pids) == 3
    until(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"python": "/no/such/python"}, "command not found: /no/such/python"),
        ({"env": {"PYTHONHOME": "/no/such/home"}}, "(?s)Its stderr.*No module named 'encodings'"),
    ],
)
def test_workers_that_cannot_start_fail_every_app_with_the_cause(parsl, load, settings, cause):
    """Parsl/parsl#1035: when workers could not start, the program hung and said nothing."""
    load(**settings)
    for future in [parsl.python_app(tasks.place)() for _ in range(20)]:
        with pytest.raises(sublet.WorkerFailed, match=cause):
            future.result()


def test_an_app_that_overrides_its_devices_affects_no_other_app_and_keeps_no_other_gpu(parsl, load, lending):
    """Parsl/parsl#2740: a task overrode CUDA_VISIBLE_DEVICES."""
    uuids = {gpu.uuid for gpu in lending.client.gpus()}

    @parsl.python_app
    def override():
        before = os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        return before, os.getpid()

    @parsl.python_app
    def trespass():
        simulated.occupy(sorted(uuids))
        guests.stay()

    load(max_workers=1)
    (first, pid), (second, other_pid) = override().result(), override().result()
    assert ({first, second} <= set(guests.device_names(lending)), pid != other_pid) == (True, True)
    with pytest.raises(sublet.WorkerFailed, match="not in its lease"):
        trespass().result()


def test_resources_and_priorities_are_honoured_and_wrong_ones_refused(parsl, load, lending, tmp_path):
    @parsl.python_app
    def app(name="", parsl_resource_specification=None):
        with open("order", "a") as order:
            order.write(name)
        return tasks.place()[0]

    def ask(name="", **specification):
        return app(name, parsl_resource_specification=specification)

    load(max_workers=1)
    futures = [parsl.python_app(tasks.held)(tmp_path)]
    tasks.taken(tmp_path / "started")
    futures += [ask("c"), ask("b", priority=2), ask("a", priority=1, running_time_min=5)]
    until(lambda: all(future.task_status() == "launched" for future in futures))
    (tmp_path / "go").touch()
    assert all(future.result() for future in futures)
    assert (tmp_path / "order").read_text() == "abc"

    job = lending.client.job(ask(gpus="2", cores=1, memory=1024).result())
    assert (job.gpus, job.cpus, job.memory_bytes) == (2, 1, 2**30)
    for wrong, cause in [
        ({"disk": 1}, "Sublet takes: gpus"),
        ({"gpus": "many"}, "a number"),
        ({"gpus": 0}, ">= 1"),
        ({"num_nodes": 3, "num_ranks": 4, "ranks_per_node": 2}, "do not make 3 nodes"),
        ({"num_ranks": 2, "gpus": 3}, "evenly"),
        ({"num_ranks": 0}, "from 1"),
    ]:
        with pytest.raises(parsl.executors.errors.InvalidResourceSpecification, match=cause):
            ask(**wrong).result()


def test_an_app_reports_to_parsl_s_monitoring(parsl, load, tmp_path):
    def reported():
        with (
            closing(sqlite3.connect(tmp_path / "runinfo/monitoring.db")) as database,
            suppress(sqlite3.Error),
        ):
            return database.execute("select 1 from status where task_status_name = 'running'").fetchall()

    load(monitoring=parsl.MonitoringHub())
    assert parsl.python_app(tasks.place)().result()[1] == 1
    until(reported)


def test_an_mpi_app_runs_across_two_nodes(parsl, fleet, load):
    need_program("mpicc", "openmpi-bin libopenmpi-dev")
    site = fleet(nodes=("n1", "n2")).up_with_nodes("n1", "n2", node_cores=4, **AS_THIS_USER)
    subprocess.run(["mpicc", "-fopenmp", "-o", site.folder / "hybrid", HYBRID], check=True)

    @parsl.bash_app
    def hybrid(parsl_resource_specification):
        return "set -u; $PARSL_MPI_PREFIX ./hybrid"

    load(credentials=site.file_of("alice"), cwd=site.folder, gpus=2, cpus=1)
    assert (
        hybrid(parsl_resource_specification={"num_nodes": 2, "ranks_per_node": 2, "cores": 8}).result() == 0
    )
    job = site.client("alice").job("last")
    assert [len(part.gpus) for part in job.attempts[0].parts] == [2, 2]
    assert sorted(re.findall(r"rank (\d): 2 threads of 8", site.output(job.id))) == list("0123")
