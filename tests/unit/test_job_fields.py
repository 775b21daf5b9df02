"""Every field of a job travels from each way of giving it to the job's record, and those of `RunSpec` to the node.

A new field fails these tests until it has a row in `EXAMPLES`, and until every hop carries it.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple
from unittest.mock import MagicMock

import pytest
from msgspec import structs

import sublet_executor
from sublet.contracts.base import encode
from sublet.contracts.job_spec import JobSpec, RunSpec, spec_values
from sublet.contracts.jobs import Submission
from sublet.contracts.leases import Grant, decode_command
from sublet.contracts.snapshots import SentFolder
from sublet.futures import executor, worker_program
from sublet.jobspec import caller, job_file, job_options, layout
from sublet_cli import app
from sublet_cli.commands.job_flags import JobFlags
from tests.support.samples import GIB, TRACE, at, gpu
from tests.support.scheduler import StoringScheduler


class Example(NamedTuple):
    flags: str
    option: str
    given: object
    # The field's value, which must not be its default.
    stored: object


INPUT = Path(__file__).parents[1] / "stored/v1/health.json"
MANIFEST = f"{'a' * 64}-100"
EXAMPLES = {
    "cwd": Example("--cwd /srv", "cwd", "/srv", "/srv"),
    "stdin": Example(f"--stdin {INPUT}", "stdin", str(INPUT), INPUT.read_bytes()),
    "env": Example("--env LR=0.1", "env", {"LR": "0.1"}, {"LR": "0.1"}),
    "pin": Example("--pin index", "pin", "index", "index"),
    "cpus": Example("--cpus 1.5", "cpus", 1.5, 1.5),
    "memory_bytes": Example("--mem 2GiB", "mem", "2GiB", 2 * GIB),
    "name": Example("--name tune", "name", "tune", "tune"),
    "gpus": Example("--gpus 2", "gpus", 2, 2),
    "gpu_memory_bytes": Example("--gpu-memory 3GiB", "gpu_memory", "3GiB", 3 * GIB),
    "gpu_model": Example("--gpu-model h100", "gpu_model", "h100", "h100"),
    "ttl_seconds": Example("--time 2m", "time", "2m", 120),
    "keep": Example("--keep out", "keep", ["out"], ("out",)),
    "sync": Example("--sync /srv", "sync", "/srv", SentFolder(folder="/srv", manifest=MANIFEST)),
    "node": Example("--node n1", "node", ["n1"], ("n1",)),
    "exclude": Example("--exclude n2", "exclude", ["n2"], ("n2",)),
    "setup": Example("--setup make", "setup", "make", "make"),
    "image": Example("--image docker://python:3.12", "image", "docker://python:3.12", "docker://python:3.12"),
    "retries": Example("--retries 3", "retries", 3, 3),
    "requeue": Example("--no-requeue", "requeue", False, False),
    "after": Example("--after 1", "after", ["1"], ("1",)),
    "priority": Example("--priority -4", "priority", -4, -4),
    "key": Example("--key k", "key", "k", "k"),
    "notify": Example("--notify mail", "notify", ["mail"], ("mail",)),
}
COMMAND = ("train", "--fast")
OPTIONS = {it.option: it.given for it in EXAMPLES.values()}
# `owner` is TrainPulse's label, and only `job.submit` takes it.
STORED = {"command": COMMAND, "owner": None} | {name: it.stored for name, it in EXAMPLES.items()}
# These become a job's `array` and `layout`, which test_sweeps.py and test_layouts.py follow.
PARSED = {"array", "each_line", "grid", "max_fails", "layout"}
# This becomes part of `env`, which test_job_variables.py follows.
MERGED = {"env_file"}


@pytest.fixture(autouse=True)
def _plain_shell(monkeypatch):
    monkeypatch.setattr(caller, "variables", lambda _, given, __: dict(given))


def test_every_field_has_an_example_that_is_not_its_default():
    defaults = spec_values(JobSpec(command=COMMAND), JobSpec)
    assert STORED.keys() == defaults.keys()
    assert [name for name in EXAMPLES if STORED[name] == defaults[name]] == []


def test_no_flag_option_or_submitted_field_is_outside_the_spec():
    assert job_options.JobOptions.__annotations__.keys() == OPTIONS.keys() | PARSED | MERGED
    assert set(Submission.__struct_fields__) == STORED.keys() | PARSED | {"packed_lines", "v"}
    flags = {it.flags.split()[0].removeprefix("--").replace("-", "_") for it in EXAMPLES.values()}
    assert JobFlags.__annotations__.keys() - layout.KEYS <= flags | PARSED | MERGED | {"file"}


def from_flags(_):
    words = [word for it in EXAMPLES.values() for word in it.flags.split()]
    _, bound, _ = app.build("submit").parse_args(["submit", *words, "--", *COMMAND], exit_on_error=False)
    return job_options.build(*bound.kwargs["flags"].job(bound.args))


def from_a_job_file(folder):
    (file := folder / "job.json").write_text(json.dumps({"command": COMMAND} | OPTIONS))
    assert job_file.read(file)[1].keys() == OPTIONS.keys()
    return job_options.build(*JobFlags(file=file).job(()))


def from_python(_):
    return job_options.build(COMMAND, OPTIONS | {"stdin": INPUT})


def scheduler_with_job_1_done():
    scheduler = StoringScheduler(n1=[gpu(0), gpu(1)], n2=[])
    scheduler.submit()
    scheduler.take()
    scheduler.end()
    return scheduler


def stored_and_launched(scheduler, body):
    """Submit, start again from the journal's bytes, and decode the grant as a node does."""
    state = scheduler.state
    body = body.replace(
        b'"manifest":null', f'"manifest":"{MANIFEST}"'.encode()
    )  # as the client would send it
    state.submit(state.last_submission + 1, "alice", body, TRACE, 0, at(scheduler.clock))
    scheduler.take()
    scheduler.restart()
    launch = decode_command(encode(scheduler.commands(Grant)[0])).launch
    return scheduler.state.jobs[launch.job_id], launch


@pytest.mark.parametrize("source", [from_flags, from_a_job_file, from_python])
def test_every_field_reaches_the_journal_and_the_grant(source, tmp_path):
    job, launch = stored_and_launched(scheduler_with_job_1_done(), encode(source(tmp_path)))
    assert {name: getattr(job, name) for name in STORED} == STORED
    assert all(getattr(launch, name) == STORED[name] for name in RunSpec.__struct_fields__)


def test_a_retry_and_a_task_of_an_array_keep_every_field(tmp_path):
    scheduler = scheduler_with_job_1_done()
    stored_and_launched(scheduler, encode(from_python(tmp_path)))
    scheduler.end("2")
    kept = STORED | {"key": None, "after": ()}
    job, _ = stored_and_launched(scheduler, b'{"retry": "2"}')
    assert spec_values(job, JobSpec) == kept
    scheduler.end("3")
    task, _ = stored_and_launched(
        scheduler, encode(structs.replace(from_python(tmp_path), array="7", key=None))
    )
    env = STORED["env"] | {"SUBLET_ARRAY_ID": "4", "SUBLET_TASK_ID": "7"}
    assert spec_values(task, JobSpec) == kept | {"env": env, "notify": ()}


def with_executor(options):
    executor.Executor(**options).submit(print)


def with_parsl(options):
    parsl_executor = pytest.importorskip("sublet.parsl").SubletExecutor(**options)
    parsl_executor.start()
    parsl_executor.submit(print, {})


@pytest.mark.parametrize("submit_a_task", [with_executor, with_parsl])
def test_a_workers_job_takes_every_field_that_reaches_the_node(submit_a_task, monkeypatch):
    dispatcher = MagicMock()
    monkeypatch.setattr(executor, "Dispatcher", lambda *_: dispatcher)
    examples = {
        name: EXAMPLES[name] for name in RunSpec.__struct_fields__ if name not in ("command", "keep", "stdin")
    }
    submit_a_task({it.option: it.given for it in examples.values()})
    kind = dispatcher.submit.call_args.args[0]
    _, launch = stored_and_launched(scheduler_with_job_1_done(), kind.submission)
    del launch.env[worker_program.BOOT_VARIABLE]
    assert all(getattr(launch, name) == it.stored for name, it in examples.items())


@pytest.mark.parametrize("name", RunSpec.__struct_fields__)
def test_the_node_reads_every_field_that_it_advertises(name):
    """Declaring a field makes a node say that it understands it. The node's own tests check what it does with it."""
    sources = Path(sublet_executor.__file__).parent.rglob("*.py")
    assert any(re.search(rf"launch\.{name}\b", path.read_text()) for path in sources)


def test_a_misspelt_option_is_refused_with_advice():
    with pytest.raises(TypeError, match="unknown option 'retrys'; did you mean retries"):
        job_options.build(COMMAND, {"retrys": 1})
