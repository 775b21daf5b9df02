"""`make bench`: Sublet beside Slurm, HyperQueue and Parsl, in one run. Exits with 1 if a target is missed.

HyperQueue listens on every address, so this runs in a network namespace with only loopback. That needs root.
"""

import argparse
import logging
import os
import select
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import parsl
from hyperqueue import Client, Job
from parsl.executors import HighThroughputExecutor
from parsl.logconfigs.noop import NoopLogging
from parsl.providers import LocalProvider

from sublet.host import processes
from sublet_cli.render import charts
from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import (
    GPUS,
    Report,
    bare_kill,
    claim,
    lend,
    running,
    start_delay,
    timed,
)
from tests.benchmarks.usage import cpu_seconds, mebibytes
from tests.support.cluster import SUBLET, until
from tests.support.fleet import Fleet
from tests.support.needs import cgroups_work
from tests.support.slurm import PREEMPTING, Slurm

FLOODING = ["sh", "-c", 'trap "" TERM; (setsid sleep 600 & echo $! >> "$0"); echo $$ >> "$0"; exec yes']
IDLE_SECONDS = 30
# In a small process of its own. Its worker forks for each task, which would cost more from this one.
HYPERQUEUE = """
import sys
from hyperqueue.cluster import LocalCluster, WorkerConfig
cluster = LocalCluster(sys.argv[1], WorkerConfig(cores=8))
print("ready", flush=True)
sys.stdin.read()
"""


def alternate(rounds, *sides):
    return zip(*([side() for side in sides] for _ in range(rounds)), strict=True)


def claims(report, program, rounds):
    targets = {"cgroup": 1.5, "subreaper": 2} if cgroups_work() else {"subreaper": 2}
    for containment, times in targets.items():
        with running(program, env={"SUBLET_NODE_CONTAINMENT": containment}) as cluster:
            claim(cluster)
            bare, calm, loud = alternate(
                rounds,
                lambda: bare_kill(cluster),
                lambda: claim(cluster)[0],
                lambda: claim(cluster, FLOODING)[0],
            )
        report.row(f"Bare kill, to 8 guests gone ({containment})", bare)
        report.row(
            "Connected claim, to the same",
            calm,
            floor=bare,
            times=times,
            chart=f"Claim / bare kill ({containment})",
        )
        for name, samples in (
            ("Its 99th percentile", calm),
            ("The same, while the guests flood their logs", loud),
        ):
            report.row(
                name, [statistics.quantiles(samples, n=100, method="inclusive")[98]], floor=calm, times=3
            )


def commands(report, cluster, rounds):
    with (
        tempfile.TemporaryDirectory(prefix="sb-") as folder,
        redirect_stdout(StringIO()),
        Slurm(Path(folder), gpus=GPUS, **PREEMPTING) as slurm,
    ):

        def preempt():
            for _ in range(GPUS):
                slurm.spawn("srun", "-pguest", "--gres=gpu:1", "sleep", "600", stderr=subprocess.DEVNULL)
            until(lambda: slurm.run("squeue", "-h", "-s", "-pguest").count("sleep") == GPUS)
            time.sleep(0.3)
            return start_delay(
                cluster, lambda it: slurm.spawn("srun", "-Q", "-powner", f"--gres=gpu:{GPUS}", *it)
            )

        def take_back():
            lend(cluster, GPUS)
            time.sleep(0.3)
            return start_delay(
                cluster,
                lambda it: subprocess.Popen([*slurm.prefix, SUBLET, "claim", "--", *it], env=cluster.env),
            )

        theirs, ours = alternate(rounds, preempt, take_back)
    report.row("`srun` preempting 8 jobs, to CMD running", theirs)
    report.row(
        "`sublet claim -- CMD` over 8 guests, to the same",
        ours,
        floor=theirs,
        times=0.5,
        chart="sublet claim / srun preempting",
    )
    bare, listing = alternate(
        rounds,
        lambda: timed(lambda: subprocess.run([sys.executable, "-c", "import nats"], check=True)),
        lambda: timed(lambda: cluster.sublet("jobs")),
    )
    report.row("A Python that only imports nats", bare)
    report.row("`sublet jobs`", listing, floor=bare, times=2, chart="sublet jobs / importing nats")


def on_hyperqueue(client, command, before=0):
    job = Job()
    for _ in range(before):
        job.program(["/bin/true"], priority=1, stdout=None, stderr=None)
    job.program(command, stdout=None, stderr=None)
    client.submit(job)


def running_again(cluster):
    """From the owner's claim of its GPU, with seven others free."""
    pipe = cluster.folder / "again"
    pipe.unlink(missing_ok=True)
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    job_id = cluster.client.submit(
        ["sh", "-c", 'test $SUBLET_ATTEMPT = 1 && exec sleep 600; echo > "$0"', pipe]
    )
    held = cluster.claim(cluster.until_job(job_id, lambda job: job.state == "running").attempts[0].gpus)
    time.sleep(0.1)
    owner, began = threading.Thread(target=held.acquire), time.perf_counter()
    owner.start()
    select.select([reader], [], [], 30)
    seconds = time.perf_counter() - began
    owner.join()
    held.release()
    os.close(reader)
    cluster.until_all_harvestable()
    return seconds


def starts(report, cluster, hyperqueue, rounds):
    cluster.until_all_harvestable()
    theirs, ours, again = alternate(
        rounds,
        lambda: start_delay(cluster, lambda it: on_hyperqueue(hyperqueue, it)),
        lambda: start_delay(cluster, lambda it: cluster.client.submit(it, check=False)),
        lambda: running_again(cluster),
    )
    report.row("HyperQueue: submit, to running", theirs)
    report.row("Sublet: the same", ours, floor=theirs, times=1, chart="Submit to running / HyperQueue")
    report.row(
        "Claim, to the evicted job running on another GPU",
        again,
        floor=ours,
        times=3,
        chart="Running again / submit to running",
    )


def cpu_by_part(cluster):
    pids = {it.name: it.pid for it in cluster.client.status().services}
    keepers = processes.children(pids["executor"])
    parts = {"guests": cpu_seconds(*keepers, of_children=True), "keepers": cpu_seconds(*keepers)}
    return Counter(parts | {name: cpu_seconds(pid) for name, pid in pids.items()})


def rates(report, cluster, hyperqueue, count):
    peer = HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=GPUS,
        cores_per_worker=0.01,
        provider=LocalProvider(max_blocks=1),
    )
    folder = str(cluster.folder / "runinfo")
    with parsl.load(
        parsl.Config(
            [peer], run_dir=folder, strategy="none", usage_tracking=0, initialize_logging=NoopLogging()
        )
    ):
        app = parsl.bash_app(lambda: "/bin/true")

        def on_parsl():
            return timed(lambda: [future.result() for future in [app() for _ in range(count)]])

        def on_sublet():
            spent.subtract(cpu_by_part(cluster))
            seconds = timed(lambda: cluster.client.run(["/bin/true"], array=f"1-{count}"))
            spent.update(cpu_by_part(cluster))
            return seconds

        on_parsl()
        spent = Counter()
        times = alternate(
            3,
            lambda: start_delay(cluster, lambda it: on_hyperqueue(hyperqueue, it, count - 1)),
            on_parsl,
            on_sublet,
        )
        first, second, ours = ([seconds / count for seconds in side] for side in times)
    for name, each in (("HyperQueue", first), ("Parsl", second)):
        report.row(f"{name}: each /bin/true, at {1 / statistics.median(each):.0f} a second", each)
        report.row(
            f"Sublet: the same, at {1 / statistics.median(ours):.0f} a second",
            ours,
            floor=each,
            times=1,
            chart=f"Each /bin/true / {name}",
        )
    parts = (f"{name} {1000 * seconds / 3 / count:.1f}" for name, seconds in spent.most_common(6))
    print(f"  Sublet's CPU for each, in ms: {', '.join(parts)}")


def idle_node(report, program):
    """The broker and the scheduler share libraries with it. So its memory is read again with them stopped."""
    with tempfile.TemporaryDirectory(prefix="sublet-bench-") as folder:
        site = Fleet(Path(folder, "site"), program)
        try:
            site.up(gpus=GPUS)
            pids = [site.roles["n1"].pid, *processes.descendants(site.roles["n1"].pid)]
            before = cpu_seconds(*pids)
            time.sleep(IDLE_SECONDS)
            report.figure("Idle node, % of a core", 100 * (cpu_seconds(*pids) - before) / IDLE_SECONDS, 1)
            site.stop("s1", "b1")
            report.figure(f"Idle node, MiB PSS in {len(pids)} processes", sum(map(mebibytes, pids)), 100)
        finally:
            site.close()


def draw(ratios):
    left, scale = 270, 460 / max(max(it[1:]) for it in ratios)
    parts = [
        charts.text(
            16, 46, "Sublet's time over the other's. Shorter is better, and the black mark is the target."
        )
    ]
    for row, (name, ratio, target) in enumerate(ratios):
        top, met = 64 + 30 * row, ratio <= target
        parts += [
            charts.text(left - 10, top + 15, name, "end"),
            charts.box(left, top, ratio * scale, 20, charts.BLUE if met else charts.ORANGE),
            charts.box(left + target * scale - 1, top - 3, 2, 26, "black"),
            charts.text(
                left + max(ratio, target) * scale + 8, top + 15, f"{ratio:.2f}, {'met' if met else 'missed'}"
            ),
        ]
    return charts.picture(840, 76 + 30 * len(ratios), "Sublet beside its peers, on 8 simulated GPUs", parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--only", nargs="+", default=["claims", "commands", "starts", "rates", "idle"])
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    program = nats_binary.find(may_fetch=True, say=print)
    if not arguments.inside:
        again = [sys.executable, "-m", __spec__.name, "--inside", *sys.argv[1:]]
        inside = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *again]
        os.execvpe("unshare", inside, os.environ | {"SUBLET_NATS_SERVER": str(program)})
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    logging.disable()
    processes.become_subreaper()
    report = Report()
    report.heading("Beside the peers, on 8 simulated GPUs")
    if "claims" in arguments.only:
        claims(report, program, arguments.rounds)
    with running(program) as cluster:
        if "commands" in arguments.only:
            commands(report, cluster, arguments.rounds // 10 + 1)
        peer = cluster.spawn(sys.executable, "-c", HYPERQUEUE, cluster.folder / "hq")
        until(lambda: peer.stdout.readline() == "ready\n")
        hyperqueue = Client(str(cluster.folder / "hq"))
        if "starts" in arguments.only:
            starts(report, cluster, hyperqueue, arguments.rounds // 3 + 1)
        if "rates" in arguments.only:
            rates(report, cluster, hyperqueue, 10 * arguments.rounds)
    if "idle" in arguments.only:
        idle_node(report, program)
    if arguments.chart:
        arguments.chart.write_text(draw(report.ratios))
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
