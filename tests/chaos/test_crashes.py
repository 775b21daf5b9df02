"""Promise 4: an acknowledged job is never lost, and has exactly one outcome."""

import json
import signal
import threading

import pytest

from sublet import Unreachable
from tests.support.cluster import alive, until

RECORD = ["sh", "-c", 'echo "$SUBLET_JOB_ID $SUBLET_ATTEMPT" >> runs; echo "job $SUBLET_JOB_ID"; sleep 0.05']


@pytest.mark.parametrize("service", ["nats", "scheduler", "executor", "sensor"])
@pytest.mark.slow
def test_sigkill_in_the_middle_of_200_jobs_loses_none(up, service):
    cluster = up(gpus=4)
    runs, acknowledged = cluster.folder / "runs", []
    runs.touch()

    def submit():
        while len(acknowledged) < 200:
            try:
                acknowledged.append(cluster.client.submit(RECORD, cwd=cluster.folder))
            except Unreachable:
                continue

    submitter = threading.Thread(target=submit, daemon=True)
    submitter.start()
    outcomes_seen = set()
    for started in (5, 70, 140):
        until(lambda started=started: len(runs.read_text().splitlines()) >= started)
        outcomes_seen |= {(it.id, it.state, it.ended_at) for it in until(cluster.client.jobs) if it.finished}
        cluster.signal(service, signal.SIGKILL)
    submitter.join()
    until(lambda: not cluster.client.jobs(states=["queued", "running"]))
    jobs = until(cluster.client.jobs)

    assert [job.id for job in jobs] == acknowledged
    assert {(job.state, job.retries_used) for job in jobs} == {("succeeded", 0)}
    assert outcomes_seen <= {(it.id, it.state, it.ended_at) for it in jobs}
    lines = runs.read_text().splitlines()
    assert len(lines) == len(set(lines)), "a lease started twice"
    for job in jobs:
        assert [attempt.status for attempt in job.attempts].count("released") == 1
        assert f"{job.id} {job.attempts[-1].number}" in lines
        assert cluster.output(job.id, attempt=job.attempts[-1].number).startswith(f"job {job.id}\n")
    if service in ("nats", "scheduler"):
        assert len(lines) == 200, "guests are not disturbed by the loss of the control plane"
    assert cluster.service(service).restarts == 3


@pytest.mark.parametrize("executor_too", [False, True])
def test_an_outcome_reached_while_the_broker_is_away_is_delivered_when_it_is_back(up, executor_too):
    cluster = up()
    job, (pid,) = cluster.start_guest("waits_for", cluster.folder / "go")
    cluster.keep_down("nats")
    (cluster.folder / "go").touch()
    until(lambda: not alive(pid))
    if executor_too:
        saved = cluster.state / "node/outcomes.json"
        until(lambda: saved.exists() and json.loads(saved.read_text()))
        cluster.keep_down("executor")
    cluster.let_recover()
    assert [attempt.status for attempt in until(lambda: cluster.client.wait(job.id)).attempts] == ["released"]
    assert ("some output is missing" if executor_too else "done") in cluster.output(job.id).splitlines()[1]


def test_with_no_scheduler_jobs_are_still_accepted_and_a_lease_runs_out(up):
    cluster = up(max_lease_ttl="2s")
    job, (pid,) = cluster.start_guest("first_attempt_stays")
    cluster.keep_down("scheduler")
    accepted = cluster.sublet("submit", "--", "true").stdout.strip()
    until(lambda: not alive(pid))
    cluster.let_recover()
    assert [it.reason for it in until(lambda: cluster.client.wait(job.id)).attempts] == [
        "not_renewed",
        "exited",
    ]
    assert cluster.client.wait(accepted).state == "succeeded"
