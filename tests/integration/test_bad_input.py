"""Input that once stopped the scheduler or filled a client's memory, on a real cluster."""

import asyncio
import signal
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

import sublet
from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus
from sublet.bus.streams import Streams
from sublet.contracts.jobs import Job
from sublet.host.event_loop import now
from sublet.jobspec.job_options import build
from sublet_scheduler.api.routes import Routes
from sublet_scheduler.journal import Journal
from sublet_scheduler.state import SchedulerRules, State
from tests.support.cluster import SUBLET, until
from tests.support.samples import GIB, TRACE, status

# A program that reads without end fails at this limit, and leaves the machine alone.
LIMITED = ["prlimit", f"--as={GIB}"]


async def test_the_shortest_time_limit_is_run_whether_it_is_new_or_already_stored(up):
    cluster = up()
    first = cluster.client.wait(cluster.client.submit(["sleep", "9"], time=1e-322), 30)
    assert first.state == "expired"

    cluster.keep_down("scheduler")
    hub = await Bus.connect(from_url(cluster.url_of("hub")), "test")
    journal = Journal(hub, Streams(hub), "test")
    await journal.prepare(time.time())
    stored = Job(id="1", user=first.user, state="queued", submitted_at=1, traceparent=TRACE)
    await journal.write([replace(stored, command=("sleep", "9"), ttl_seconds=1e-322)], {})
    await journal.step_down()
    await hub.close()
    cluster.let_recover()
    job = cluster.until_job(1, lambda job: job.finished)
    assert (job.state, job.submitted_at, cluster.client.run(["true"]).state) == ("expired", 1, "succeeded")


async def test_3000_waiting_jobs_with_distinct_needs_can_be_listed_passed_and_cancelled_across_a_restart(up):
    cluster = up()
    with cluster.claim([0]):
        async with sublet.AsyncClient(state=cluster.state) as client:
            asked = [build(["true"], {"gpus": 2, "mem": GIB + number}) for number in range(3000)]
            for start in range(0, 3000, 50):
                await asyncio.gather(*(client.enqueue(it, check=False) for it in asked[start : start + 50]))
        assert len(until(cluster.client.jobs)) == 3000
        cluster.signal("scheduler", signal.SIGKILL)
        until(lambda: cluster.client.job(3000))
        assert cluster.client.run(["true"]).state == "succeeded"
        assert len(cluster.json("jobs")) == 3001
        assert len(cluster.json("cancel", "all")["job_ids"]) == 3000


async def test_a_request_that_fails_is_answered_and_a_ping_waits_for_no_commit(up, monkeypatch):
    cluster, stuck = up(), asyncio.Event()
    cluster.keep_down("scheduler")
    hub = await Bus.connect(from_url(cluster.url_of("hub")), "test")
    state = State(1, SchedulerRules(60, 100, 100), now())
    serving = asyncio.create_task(Routes(hub, state, 1000, stuck.wait).serve())
    try:
        async with sublet.AsyncClient(state=cluster.state) as client:
            assert (await client.caller()).admin
            monkeypatch.setattr(state, "nodes", None)
            with pytest.raises(sublet.Unreachable, match=r"failed on this request \(TypeError"):
                await client.gpus()
            monkeypatch.undo()
            for number in range(6000):
                state.lease_event(f"node{number}", status(), now())
            with pytest.raises(sublet.SubletError, match="the answer cannot be sent"):
                await client.fleet_status()
    finally:
        serving.cancel()
        await hub.close()
        cluster.let_recover()


def test_too_many_cores_are_refused_and_the_size_on_the_box_runs(up, driver):
    env = driver(1).env | {"SUBLET_GUESTS_CPUS_PER_GPU": "1"}
    cluster = up(gpus=None, env=env, lend_in_pid_namespace=True)
    refusal = cluster.sublet("submit", "--cpus", "10000", "--", "true")
    assert (refusal.returncode != 0, "comes with only 1; lower --cpus" in refusal.stderr) == (True, True)
    card = cluster.until_gpu(0, "harvestable")
    assert card.lendable_memory_bytes < card.memory_total_bytes
    job_id = cluster.client.submit(["true"], gpu_memory=card.memory_total_bytes)
    assert cluster.client.wait(job_id, 20).state == "succeeded"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("$0 submit --each-line /dev/zero -- true", "the file of lines /dev/zero is over 64 MiB"),
        ("yes | $0 submit --each-line /dev/stdin -- true", "is over 64 MiB"),
        ("yes | head -c 60000000 | $0 submit --each-line /dev/stdin -- true", "over 1,000,000; split them"),
        ("$0 submit --file /dev/zero", "the job file /dev/zero is over 64 MiB"),
        ("$0 replay /dev/zero", "the trace /dev/zero is over 256 MiB"),
        ("$0 cancel $(yes 1-100000 | head -n 5000)", "over 1,000,000 jobs"),
    ],
)
def test_an_endless_file_is_refused(command, message):
    done = subprocess.run([*LIMITED, "sh", "-c", command, SUBLET], capture_output=True, text=True)
    assert (done.returncode != 0, message in done.stderr) == (True, True), done.stderr


def test_an_endless_generator_is_refused():
    program = """
import itertools, pytest, sublet
client, endless = sublet.Client(), itertools.repeat
for lines in (endless(""), endless("x" * 10000)):
    pytest.raises(sublet.JobRejected, client.submit, ["true"], each_line=lines).match("split them")
pytest.raises(sublet.JobRejected, client.submit, ["true"], after=endless(1)).match("after has over")
pytest.raises(sublet.JobRejected, client.submit, endless("x")).match("command has over")
pytest.raises(sublet.SubletError, client.jobs, states=endless("queued")).match("states has over")
for method in (client.drain, client.undrain, client.pulse, client.quarantine, client.clear_quarantine):
    pytest.raises(sublet.SubletError, method, "n1", endless(0)).match("gpus has over")
"""
    done = subprocess.run([*LIMITED, sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
