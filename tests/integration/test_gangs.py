"""Jobs with ranks, on two real nodes."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sublet.host import processes
from tests.support.cluster import alive, until
from tests.support.fleet import AS_THIS_USER, module_fleet
from tests.support.guests import device_names
from tests.support.needs import need_program, torch_variables

pytestmark = pytest.mark.xdist_group("gangs")

EXAMPLES = Path(__file__).parents[2] / "examples"
RANK = """
import json, os
names = "RANK LOCAL_RANK WORLD_SIZE OMP_NUM_THREADS CUDA_VISIBLE_DEVICES".split()
cpus = os.sched_getaffinity(0)
os.write(1, json.dumps([*map(os.environ.get, names), len(cpus), min(cpus)]).encode() + b"\\n")
"""


@pytest.fixture(scope="module")
def two_nodes(nats_server):
    with module_fleet(nats_server, nodes=("n1", "n2")) as made:
        yield made.up_with_nodes("n1", "n2", node_cores=9, **AS_THIS_USER)


@pytest.fixture
def site(two_nodes):
    yield two_nodes.until_harvestable(4)
    two_nodes.end_jobs()


def leases(site):
    return [gpu.node for gpu in site.client().gpus() if gpu.lease_id]


def test_each_rank_has_its_own_gpu_and_core_and_the_first_failure_ends_the_job(up):
    cluster = up(env={"SUBLET_NODE_CORES": "4"})
    gpus, cpus = device_names(cluster), sorted(os.sched_getaffinity(0), reverse=True) * 3
    done = cluster.sublet("run", "--ranks", 3, "--gpus", 2, "--", sys.executable, "-c", RANK)
    assert sorted(map(json.loads, done.stdout.splitlines())) == [
        [str(rank), str(rank), "3", "1", gpu, 1, cpus[rank]] for rank, gpu in enumerate([*gpus, ""])
    ]
    done = cluster.sublet(
        "run", "--ranks", 2, "--gpus-per-rank", 1, "--see-all-gpus", "--", "printenv", "CUDA_VISIBLE_DEVICES"
    )
    assert done.stdout.split() == [",".join(gpus)] * 2
    done = cluster.sublet("run", "--ranks", 2, "--", "sh", "-c", "test $RANK = 1 && exit 7; sleep 100")
    assert (done.returncode, "rank 1 ended with code 7" in done.stderr) == (7, True)
    # Rank 0 saves only once rank 1 has died of the same SIGTERM.
    script = """test $RANK = 1 && { echo $$ > pid; echo ready; exec sleep 100; }
    trap 'while kill -0 $(cat pid); do :; done; ls -R /etc > /dev/null; echo saved; exit' TERM
    sh -c 'echo ready; exec sleep 100' & wait"""
    job_id = cluster.client.submit(["sh", "-c", script], layout={"ranks": 2}, cwd=cluster.folder)
    until(lambda: cluster.output(job_id).count("ready") == 2)
    cluster.client.cancel(job_id), cluster.client.wait(job_id)
    assert "saved" in cluster.output(job_id)
    assert cluster.sublet("run", "--ranks", 2, "--", "nonesuch").returncode == 127
    assert (
        "each rank needs 5 cores, and a node lends 4"
        in cluster.sublet("submit", "--cores-per-rank", 5, "--", "true").stderr
    )
    plan = cluster.json("layout", EXAMPLES / "hybrid.toml", "--cores-per-node", 9, "--gpus-per-node", 2)
    assert [plan[key] for key in ("nodes", "cores", "gpus", "threads_per_process")] == [2, 18, 2, 3]


def test_torch_distributed_runs_unchanged_across_two_nodes(site):
    layout = {"ranks": 2, "gpus_per_rank": 1, "ranks_per_node": 1}
    job = site.client("alice").run(
        [sys.executable, EXAMPLES / "allreduce.py"], layout=layout, env=torch_variables()
    )
    assert (job.state, {it.node for it in job.attempts[0].parts}) == ("succeeded", {"n1", "n2"}), site.output(
        job.id
    )
    assert sorted(re.findall(r"rank \d of 2: the sum is 3", site.output(job.id))) == [
        f"rank {n} of 2: the sum is 3" for n in "01"
    ]


def test_mpi_and_openmp_run_across_two_nodes_and_an_owner_on_one_clears_both(site):
    need_program("mpicc", "openmpi-bin libopenmpi-dev")
    subprocess.run(["mpicc", "-fopenmp", "-o", site.folder / "hybrid", EXAMPLES / "hybrid.c"], check=True)
    done = site.sublet("run", EXAMPLES / "hybrid.toml", user="alice")
    found = sorted(re.findall(r"rank (\d): 3 threads of 18, PID \d+, GPUs \[(\w|)", done.stdout))
    found = [(rank, bool(gpu)) for rank, gpu in found]
    assert (done.returncode, found) == (0, [(str(rank), rank < 2) for rank in range(6)]), done.stderr

    words = ["sh", "-c", 'echo "$PATH [$1] [$2]"', "sh", ":", ""]
    job = site.client("alice").run(words, layout={"ranks": 2, "ranks_per_node": 1, "mpi": True})
    assert site.output(job.id).count(f"{os.environ['PATH']} [:] []") == 2
    assert ".tmp/tmp:" not in site.output(job.id)

    job_id = site.sublet(
        "submit", "--file", EXAMPLES / "hybrid.toml", "--", "./hybrid", 100, user="alice"
    ).stdout.strip()
    pids = until(
        lambda: len(found := dict(re.findall(r"rank (\d).*PID (\d+)", site.output(job_id)))) == 6 and found
    )
    parts = site.client().job(job_id).attempts[0].parts
    for part in parts:
        assert all(
            site.pid(part.node, "executor") in processes.ancestors(int(pids[str(rank)]))
            for rank in part.ranks
        )
    with site.claim(parts[1].node):
        job = until(lambda: (it := site.client().job(job_id)).state == "queued" and it)
        assert not any(alive(int(pid)) for pid in pids.values())
        assert (job.attempts[0].reason, job.retries_used) == ("owner_resumed", 0)
        until(lambda: leases(site) == [])


def test_a_refusal_on_one_node_leaves_no_lease_on_the_other_and_nothing_ran(site):
    """The node hears of its grant and of a claim together, so the scheduler cannot have known."""
    executor = site.pid("n2", "executor")
    os.kill(executor, signal.SIGSTOP)
    job_id = site.client("alice").submit(
        ["touch", site.folder / "ran"], layout={"ranks": 4, "gpus_per_rank": 1}
    )
    until(
        lambda: (
            site.client("alice").job(job_id).open_attempt and processes.children(site.pid("n1", "executor"))
        )
    )
    with site.claim("n2", strict=False, timeout=0.1):
        os.kill(executor, signal.SIGCONT)
        until(lambda: not site.client().job(job_id).attempts and leases(site) == [])
        assert not (site.folder / "ran").exists()
    assert len(site.client().wait(job_id).attempts) == 1
