"""Promise 3: nothing of a guest outlives its lease, whatever else is dead."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from sublet import ClaimError
from sublet.host import processes
from sublet_executor.guests import lease_cgroups
from tests.support.cluster import AS_NOBODY, NOBODY, alive, until
from tests.support.needs import need_cgroups, need_root


@pytest.fixture(params=["cgroup", "subreaper"])
def containment(request):
    if request.param == "cgroup":
        need_cgroups()
    return {"SUBLET_NODE_CONTAINMENT": request.param}


@pytest.fixture(params=["as root", "as an ordinary user"])
def identity(request, containment):
    """What to put before `sublet up`. An ordinary user is given a cgroup, as systemd would."""
    if request.param == "as root":
        need_root()
    if request.param == "as root" or os.geteuid() != 0:
        yield []
    elif containment["SUBLET_NODE_CONTAINMENT"] == "subreaper":
        yield AS_NOBODY
    else:
        delegated = lease_cgroups.create(f"test-{os.getpid()}")
        for path in (delegated, delegated / "cgroup.procs"):
            os.chown(path, NOBODY, NOBODY)
        yield ["sh", "-c", 'echo 0 > "$0" && exec "$@"', str(delegated / "cgroup.procs"), *AS_NOBODY]
        lease_cgroups.remove(delegated)


@pytest.mark.parametrize("dead", [(), ("nats", "scheduler")], ids=["all well", "broker and scheduler dead"])
def test_a_stubborn_guest_is_wholly_gone_when_a_claim_returns(containment, identity, up, shared, dead):
    cluster = up(env=containment, prefix=identity) if identity else shared(env=containment)
    job, pids = cluster.start_guest("stubborn")
    assert os.getsid(pids[0]) != os.getsid(pids[1])
    assert (".guest-" in Path(f"/proc/{pids[1]}/cgroup").read_text()) == ("cgroup" in containment.values())
    assert os.stat(f"/proc/{pids[1]}").st_uid == (NOBODY if identity else os.geteuid())
    cluster.keep_down(*dead)
    with cluster.claim() as held:
        assert (held.confirmed, any(map(processes.exists, pids))) == (True, False)
    cluster.let_recover()
    assert cluster.until_ended(job.id).reason == "owner_resumed"
    cluster.client.cancel(job.id)
    cluster.claim().acquire().release()  # otherwise stopping would wait out the next attempt's grace


def test_a_guest_that_forks_without_end_is_caught(containment, shared):
    cluster = shared(env=containment)
    _, (pid,) = cluster.start_guest("forks_without_end")
    keeper = processes.parent(pid)
    with cluster.claim():
        assert processes.children(keeper) == []


@pytest.mark.parametrize(
    ("service", "number", "reason"),
    [
        ("executor", signal.SIGKILL, "lost"),
        ("executor", signal.SIGSTOP, "executor_stalled"),
        ("sensor", signal.SIGKILL, "gpu_unreadable"),
        ("sensor", signal.SIGSTOP, "gpu_unreadable"),
    ],
)
def test_a_guest_dies_when_its_node_is_killed_or_frozen_and_costs_no_retry(
    containment, shared, service, number, reason
):
    cluster = shared(env=containment)
    job, pids = cluster.start_guest("stubborn")
    cluster.process.send_signal(signal.SIGSTOP)  # so that no restarted service is what does it
    victim = cluster.signal(service, number)
    until(lambda: not any(map(alive, pids)), "the guest to die")
    with suppress(ProcessLookupError):
        os.kill(victim, signal.SIGCONT)
    cluster.let_recover()
    job = cluster.until_job(job.id, lambda job: len(job.attempts) == 2 and job.state == "running")
    assert (job.attempts[0].reason, job.retries_used) == (reason, 0)


def test_a_claim_on_a_frozen_executor_waits_for_the_keeper_to_kill(shared, capsys):
    cluster = shared()
    _, pids = cluster.start_guest("stubborn")
    cluster.signal("executor", signal.SIGSTOP)
    with cluster.claim() as held:
        assert (held.confirmed, any(map(alive, pids))) == (False, False)
    assert "no Sublet node answers" in capsys.readouterr().err


def test_a_guest_that_survives_executor_and_keeper_together_is_killed_at_the_next_start(containment, shared):
    cluster = shared(env=containment)
    job, (command, worker) = cluster.start_guest("with_a_worker", requeue=False)
    until(lambda: cluster.client.gpus()[job.attempts[0].gpus[0]].memory_used_bytes)
    keeper = processes.parent(command)
    cluster.process.send_signal(signal.SIGSTOP)
    executor = cluster.signal("executor", signal.SIGSTOP)
    for pid in (keeper, executor):
        os.kill(pid, signal.SIGKILL)
    until(lambda: not alive(command))
    with pytest.raises(ClaimError, match="a guest or its memory remains"):
        cluster.claim(timeout=0.1).acquire()
    cluster.let_recover()
    with cluster.claim():
        assert not alive(worker)
