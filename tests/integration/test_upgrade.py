"""What the released Sublet stored opens whole, and its programs, clients and nodes work with today's code."""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from operator import attrgetter
from urllib.parse import urlsplit

import pytest

import sublet
from sublet.config import load, schema
from sublet.jobspec import job_file
from sublet_policy.inputs import policy_file
from tests.support import examples, manual
from tests.support.cluster import SUBLET, http, until
from tests.support.fleet import AS_THIS_USER
from tests.support.needs import need_program
from tests.support.released import Released
from tools import reference

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), pytest.mark.xdist_group("upgrade")]

POLICY = {"name": "budget", "above": {"gpu_hours": 500}, "window": "7d", "watcher": True}
# The fields of a job that change as it runs.
PROGRESS = {
    "state",
    "reason",
    "attempts",
    "ended_at",
    "exit_code",
    "array",
    "checkpoint",
    "waiting_for",
    "quick_evictions",
}
# On one free GPU, this leaves job 1 finished, job 2 running with a checkpoint, and job 3 and array 4 queued.
# Given a node's name, it first drains that node's GPU 1 and quarantines its GPU 2.
MAKE_JOBS = """
import json, sys, time, sublet

SAVES = '''cd "$SUBLET_CHECKPOINT_DIR"
    test -e state && { echo "resumed from $(cat state)"; exit; }
    echo "step 7" > draft; mv draft state; echo saved; exec sleep 170'''

with sublet.Client() as client:
    for node in sys.argv[1:]:
        client.drain(node, [1], reason="bad fan")
        client.quarantine(node, [2], reason="bad memory")
        while [gpu.index for gpu in client.gpus() if gpu.drained or gpu.state == "quarantined"] != [1, 2]:
            time.sleep(0.05)
    client.run(["sh", "-c", "echo out; echo err >&2; exit 3"], cwd="/", name="é", retries=1)
    client.submit(["sh", "-c", SAVES], cwd="/")
    while not (client.job(2).checkpoint and list(client.logs(2))):
        time.sleep(0.05)
    options = dict(time="1h", pin="index", gpu_memory="1GiB", mem="1GiB", priority=-1, key="k", after=[2])
    client.submit(["sh", "-c", "echo $WORD"], cwd="/", env={"WORD": "queued"}, **options)
    client.submit(["echo", "{}"], cwd="/", each_line=["a b", "c"], after=[2])
    print(json.dumps([job.state for job in client.jobs()]))
"""
# Each request that the released client can make. It prints what a caller would see.
USE_THE_CLIENT = """
import json, sys, time, sublet

def until(condition):
    while not (value := condition()):
        time.sleep(0.05)
    return value

with sublet.Client() as client:
    node = client.gpus()[0].node
    job_id = client.submit(["sh", "-c", "echo $SUBLET_ATTEMPT; test $SUBLET_ATTEMPT = 2 || sleep 170"])
    until(lambda: list(client.logs(job_id)))
    with sublet.claim(strict=True) as held:
        seen = {"evicted": held.evicted, "claims": len(client.claims())}
        seen["why"] = until(lambda: "claimed" in client.why(job_id).reason)
    list(client.watch(job_id))
    seen["attempts"] = [it.reason for it in client.wait(job_id).attempts]
    seen["output"] = [it.text for it in client.logs(job_id, follow=True) if it.stream == "stdout"]
    array = client.run(["sh", "-c", "exit $0", "{}"], array="0-1")
    seen["array"] = [it.state for it in client.jobs(array=array.id)]
    seen["retried"] = client.wait(client.retry(array.id, failed=True)).array.failed
    sleeper = client.submit(["sleep", "170"], requeue=False)
    until(lambda: client.job(sleeper).state == "running")
    client.training_resumed(node)
    seen["signal"] = client.wait(sleeper).attempts[0].owner_signal
    seen["cancelled"] = client.wait(*client.cancel(client.submit(["sleep", "170"]))).state
    for name, call in {"unknown": lambda: client.job(999), "too big": lambda: client.submit(["x"], gpus=9)}.items():
        try:
            call()
        except sublet.SubletError as error:
            seen[name] = type(error).__name__
    client.drain(node, [0])
    until(lambda: client.gpus()[0].drained)
    client.undrain(node, [0])
    client.quarantine(node, [1])
    client.clear_quarantine(node, [1])
    seen["health"] = [len(client.health(it).gpus) for it in (None, node)]
    seen["pulse"] = client.pulse(node, [2]).outcome
    seen["history"] = all([client.pulses(), client.transitions(), client.uses(0).uses, client.report().handbacks])
    seen["services"] = all(it.services for it in (client.status(), client.fleet_status()))
    seen["admin"] = client.caller().admin
    client.apply_policies(sys.argv[1])
    seen["policies"] = [it.policy.name for it in client.policies().policies]
    seen["violations"] = client.violations() + list(client.standing().limits)
    print(json.dumps(seen))
"""
RUN_A_TASK = """
import json, sys, sublet
with sublet.Executor(python=sys.argv[1]) as executor:
    future = executor.submit(lambda: sublet.__file__)
    print(json.dumps(repr(future.exception() or future.result())))
"""
LIST_PARAMETERS = """
import inspect, json, sublet
found = {name: getattr(sublet, name) for name in ("AsyncClient", "Client", "Executor", "claim", "lend")}
found |= {f"{owner}.{name}": getattr(it, name) for owner, it in found.items() for name in dir(it) if name[0] != "_"}
print(json.dumps([sublet.__all__, {
    name: list(inspect.signature(it).parameters) for name, it in found.items() if callable(it)
}]))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    need_program("xz", "xz-utils")
    return Released(tmp_path_factory.mktemp("released"))


def policy_json(folder):
    (folder / "policy.json").write_text(json.dumps({"policy": [POLICY]}))
    return folder / "policy.json"


def restricted_to(model, value):
    """A JSON value without the keys, at any depth, that the model lacks. Today's JSON may have gained fields."""
    if isinstance(model, dict) and isinstance(value, dict):
        return {key: restricted_to(model[key], it) for key, it in value.items() if key in model}
    if isinstance(model, list) and isinstance(value, list) and len(model) == len(value):
        return list(map(restricted_to, model, value))
    return value


def printed(client, job_id):
    """The lines that a job has printed."""
    return "".join(chunk.text for chunk in client.logs(job_id) if chunk.stream != "sublet").splitlines()


def assert_jobs_are_whole(client, jobs_before, jobs_now, second_job_printed):
    """Check the jobs of MAKE_JOBS, as `sublet jobs --json` showed them before and after, and see the rest of them run."""
    assert restricted_to(jobs_before[0], jobs_now[0]) == jobs_before[0]
    asked = [{key: it for key, it in job.items() if key not in PROGRESS} for job in jobs_before]
    assert restricted_to(asked, jobs_now) == asked
    assert sorted(printed(client, 1)) == ["err", "err", "out", "out"]
    assert [until(lambda it=it: client.wait(it, 60)).state for it in (2, 3, 4)] == ["succeeded"] * 3
    assert [printed(client, it) for it in (2, 3, "4_1", "4_2")] == [
        second_job_printed,
        ["queued"],
        ["a b"],
        ["c"],
    ]
    assert client.submit(["true"], cwd="/") == "5"


def test_a_released_state_folder_and_its_backup_open_whole(released, up):
    settings = {"gpus": 4, "window": "0", "stop_grace": 0, "env": {"SUBLET_POLICY_ENABLED": "true"}}
    cluster = up(program=released.program, **settings)
    owner = cluster.hold("--strict", "--gpu=3")
    node = cluster.json("gpus")[0]["node"]
    assert released.run_python(MAKE_JOBS, node, env=cluster.env) == ["failed", "running", "queued", "queued"]
    released.assert_runs_under(cluster.process.pid)
    assert cluster.sublet("policy", "apply", policy_json(cluster.folder)).returncode == 0
    before, backup = cluster.json("jobs"), cluster.folder / "saved.gz"
    assert cluster.sublet("backup", backup).returncode == 0
    cluster.stop()

    cluster.program = SUBLET
    client = cluster.start().client
    assert_jobs_are_whole(client, before, cluster.json("jobs"), ["saved", "resumed from step 7"])
    cluster.until_gpu(1, "busy", "bad fan")
    cluster.until_gpu(2, "quarantined", "bad memory")
    cluster.until_gpu(3, "claimed", f"PID {owner.pid}")
    assert [it.policy.name for it in until(client.policies).policies] == ["budget"]
    assert client.transitions()[0].at < before[0]["submitted_at"]
    assert "damaged" not in cluster.logs()
    cluster.stop()

    # A backup holds no checkpoint, so job 2 starts again, and resumes only after one more eviction.
    new = up(**settings)
    done = new.sublet("restore", backup)
    assert (done.returncode, done.stderr) == (0, "")
    until(lambda: printed(new.client, 2) == ["saved"] * 2, "job 2 to start again")
    new.claim().acquire().release()
    resumed = ["saved", "saved", "resumed from step 7"]
    assert_jobs_are_whole(new.client, before, new.json("jobs"), resumed)
    new.until_gpu(1, "busy", "bad fan")
    # The policy service learns of the restore at its next heartbeat.
    assert [it.policy.name for it in until(lambda: new.client.policies().policies)] == ["budget"]


def test_a_released_fleet_is_upgraded_one_role_at_a_time(released, fleet):
    site = fleet(program=released.program)
    node = {"gpus": 1, "harvest_stop_grace": 0, **AS_THIS_USER}
    site.start_broker("b1")
    site.start_scheduler()
    site.start_node(**node)
    assert until(lambda: site.sublet("user", "list").returncode == 0, "the broker")
    assert site.sublet("user", "add", "carol").returncode == 0
    as_carol = site.env | {"SUBLET_CREDENTIALS": str(site.file_of("carol"))}
    assert released.run_python(MAKE_JOBS, env=as_carol) == ["failed", "running", "queued", "queued"]
    released.assert_runs_under(site.roles["n1"].pid)
    before = json.loads(site.sublet("jobs", "--json", user="carol").stdout)

    # The released node keeps its guest, and then gets jobs from today's scheduler.
    site.stop("s1", "b1")
    site.program = SUBLET
    site.start_broker("b1")
    site.start_scheduler()
    until(lambda: [gpu.job_id for gpu in site.client().gpus()] == ["2"], "the released node")
    assert [it.ended_at for it in site.client().job(2).attempts] == [None]
    with site.claim("n1") as held:
        assert (held.confirmed, held.evicted) == (True, 1)
    now = json.loads(site.sublet("jobs", "--json", user="carol").stdout)
    assert_jobs_are_whole(site.client("carol"), before, now, ["saved", "resumed from step 7"])

    # Today's node gets the checkpoint that the released one saved.
    again = site.client("carol").retry(2)
    until(lambda: site.client().job(again).checkpoint and site.output(again), "the checkpoint and the output")
    site.stop("n1")
    site.start_node(**node)
    assert site.client().wait(again, 60).state == "succeeded"
    assert site.output(again) == "saved\nresumed from step 7\n"

    # The released admin's folder still signs for new members, and the released client still runs jobs.
    assert site.sublet("user", "add", "dave").returncode == 0
    site.program = released.program
    done = site.sublet("run", "--cwd=/", "--", "sh", "-c", "echo hello; exit 7", user="dave")
    assert (done.returncode, done.stdout) == (7, "hello\n")
    assert "damaged" not in site.logs()


@pytest.mark.http
def test_the_released_client_and_the_released_manuals_programs_work_with_todays_cluster(released, up):
    need_program("curl", "curl")
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
    cluster = up(gpus=4, window="0", stop_grace=0, env={"SUBLET_POLICY_ENABLED": "true"} | path)
    in_its_folder = {"env": cluster.env, "cwd": cluster.folder}
    assert released.run_python(USE_THE_CLIENT, policy_json(cluster.folder), **in_its_folder) == {
        "evicted": 1,
        "claims": 1,
        "why": True,
        "attempts": ["owner_resumed", "exited"],
        "output": ["1\n", "2\n"],
        "array": ["succeeded", "failed"],
        "retried": 1,
        "signal": "training",
        "cancelled": "cancelled",
        "unknown": "JobNotFound",
        "too big": "JobRejected",
        "health": [4, 4],
        "pulse": "passed",
        "history": True,
        "services": True,
        "admin": True,
        "policies": ["budget"],
        "violations": [],
    }

    # Pickles name Sublet's own modules, so an executor needs workers of its own version.
    assert str(released.source) in released.run_python(RUN_A_TASK, released.python, **in_its_folder)
    refusal = released.run_python(RUN_A_TASK, sys.executable, **in_its_folder)
    assert re.match("WorkerFailed.*another version of Sublet", refusal), refusal

    (cluster.folder / "x.py").write_text("print('hello')")
    lines = {page: code.splitlines()[-1] for page, code in manual.blocks("sh", released.pages)}
    _, _, subject, body = shlex.split(lines["jobs.md"])
    cluster.publish(subject, body.encode())
    job = until(lambda: (it := cluster.client.job("last")).owner == "alice" and cluster.client.wait(it.id))
    assert (job.ttl_seconds, printed(cluster.client, job.id)) == (1800, ["hello"])

    node_url, gateway_url, token = (cluster.connect[it] for it in ("node_url", "gateway_url", "token"))
    curl = lines["http.md"].replace("localhost:9876", urlsplit(node_url).netloc)
    cluster.until_all_harvestable()
    lease = json.loads(subprocess.check_output(["sh", "-c", curl], env=cluster.env | {"TOKEN": token}))

    def leases():
        return http(f"{node_url}/v1/harvest/leases", None, token)[1]["leases"]

    expected = [(lease["id"], "released", "hello\n")]
    until(lambda: [(it["id"], it["status"], it["output"]) for it in leases()] == expected, "the lease to end")
    for url, text in zip(
        (node_url, gateway_url), released.pages["http.md"].split("## On the gateway"), strict=True
    ):
        routes = re.findall(r"`(GET|POST) (/v1/[\w/]+)", text)
        served = http(f"{url}/openapi.json", None, token)[1]["paths"]
        assert len(routes) >= 5
        assert [it for it in routes if it[0].lower() not in served.get(it[1], ())] == []

    pages = examples.run_all(cluster, released.source, SUBLET)
    assert pages >= {"README.md", "jobs.md", "owners.md", "python.md", "sweeps.md", "health.md", "layouts.md"}


def arguments_by_command(page):
    """The flags and arguments in each section of commands.md."""
    sections = [text.partition("\n") for text in page.split("\n### ")[1:]]
    return {
        (command, argument)
        for command, _, text in sections
        for argument in ["", *re.findall(r"^(?:\| |Takes )`(--[\w-]+)", text, re.M)]
    }


def test_every_released_command_flag_and_setting_is_still_there(released):
    flags = arguments_by_command(released.pages["commands.md"])
    settings = set(re.findall(r"^\| `([\w.]+)` \|", released.pages["configuration.md"], re.M))
    assert (len(flags) > 200, len(settings) > 100) == (True, True)
    assert flags - arguments_by_command(reference.generate()["commands.md"]) == set()
    assert settings - set(schema.keys()) == set()


def test_every_released_toml_block_still_loads(released, tmp_path):
    assert manual.load_toml_blocks(released.pages, tmp_path) == {job_file.read, policy_file.read, load.load}


def test_every_released_python_name_still_takes_its_arguments(released):
    names, parameters = released.run_python(LIST_PARAMETERS)
    assert set(names) <= set(sublet.__all__)
    assert len(parameters) > 60
    for name, before in parameters.items():
        now = inspect.signature(attrgetter(name)(sublet)).parameters
        by_position = [key for key, it in now.items() if it.kind < it.KEYWORD_ONLY and key in before]
        assert list(now)[: len(by_position)] == by_position == before[: len(by_position)], name
        assert set(before) <= set(now), name
