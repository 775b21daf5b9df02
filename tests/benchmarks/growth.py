"""`make bench`: what the scheduler spends on N of a thing, and on 10 N. Exits with 1 if that grows faster than the work.

Most cases run the scheduler's own state and journal code in this process, and count CPU time or the journal's
bytes. The first runs a real broker and scheduler.
"""

import argparse
import asyncio
import base64
import gc
import sys
import tempfile
import time
from pathlib import Path

from sublet.contracts import scheduler_api
from sublet.jobspec import arrays
from sublet_scheduler.api import attempts
from sublet_scheduler.journal import Journal
from sublet_supervisor.broker import nats_binary
from tests.benchmarks import scale
from tests.benchmarks.usage import cpu_seconds
from tests.support.cluster import until
from tests.support.fleet import Fleet
from tests.support.samples import GIB, at, gpu
from tests.support.scheduler import VirtualScheduler

# Ten times the work may cost this many times as much.
MOST_TIMES = 20
BUSY = {"state": "busy", "idle_seconds": None, "lendable_in_seconds": None}


def roomy_desk(**nodes):
    return VirtualScheduler(history=10**6, jobs_per_user=10**6, **nodes)


def cpu_of(work, *arguments):
    """As in a service, the collector leaves alone what was there before."""
    gc.freeze()
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def run_jobs(desk, most=10**9, each_round=lambda decisions: None):
    """Place jobs and end them, until none is left or so many have run."""
    while most > 0:
        each_round(decisions := desk.state.take(at(desk.clock)))
        if not (started := {job.id for _, job in decisions.changes if job.open_attempt}):
            return
        desk.wait(1)  # so that users take turns by their use
        for job_id in started:
            desk.end(job_id)
        most -= len(started)


def list_all(desk, states=(), array_id=None):
    page = desk.ask().jobs(scheduler_api.ListJobs(states, array_id=array_id))
    while page.more:
        page = desk.ask().jobs(
            scheduler_api.ListJobs(states, page.jobs[-1].order[bool(array_id)], array_id=array_id)
        )


def finished_array(count):
    desk = roomy_desk()
    desk.submit(array=f"1-{count}")
    run_jobs(desk)
    return desk


def every_job(count):
    """CPU s of a real scheduler, for `sublet jobs --json`"""
    with tempfile.TemporaryDirectory(prefix="sublet-bench-") as folder:
        program = nats_binary.find(may_fetch=True, say=print)
        site = Fleet(Path(folder, "site"), program, nodes=(), users=scale.USERS)
        try:
            site.start_broker("b1")
            site.start_scheduler("s1", log_level="warning")
            until(site.client().status)
            asyncio.run(scale.submit(site, count, ["true"]))
            until(lambda: site.client().job(count), seconds=300)
            before = cpu_seconds(scheduler := site.pid("s1", "scheduler"))
            for _ in range(3):
                assert site.sublet("jobs", "--json", user="admin").returncode == 0
            return (cpu_seconds(scheduler) - before) / 3
        finally:
            site.close()


def by_state(count):
    """CPU s, to list the one finished job, once for each 100 waiting"""
    desk = roomy_desk()
    for _ in range(count):
        desk.submit()
    desk.placed()
    desk.end("1")
    return cpu_of(lambda: [list_all(desk, ("succeeded",)) for _ in range(count // 100)])


def tasks(count):
    """CPU s, to list an array's tasks"""
    return cpu_of(list_all, finished_array(count), (), "1")


def report(count):
    """CPU s, to list an array's attempts for the report"""
    table = finished_array(count).state.table

    def read():
        page = attempts.page(table, scheduler_api.ListUses(0), None)
        while page.cursor:
            page = attempts.page(table, scheduler_api.ListUses(0, page.cursor), None)

    return cpu_of(read)


def two_gpus(count):
    """CPU s, to queue, list and cancel two-GPU jobs that differ in --mem"""
    desk = roomy_desk(n1=[gpu(0), gpu(1, **BUSY)])

    def work():
        for number in range(count):
            desk.submit(gpus=2, memory_bytes=GIB + number)
            if number % 10 == 0:
                assert not desk.placed()
        list_all(desk)
        desk.ask().cancel(scheduler_api.CancelJobs(tuple(desk.state.jobs)))

    return cpu_of(work)


def passing(count):
    """CPU s, to run jobs past as many that need a larger GPU, all distinct"""
    small = gpu(0, memory_total_bytes=24 * GIB, lendable_memory_bytes=24 * GIB)
    desk = roomy_desk(n1=[small, gpu(1, **BUSY)])
    for number in range(2 * count):
        desk.submit(gpu_memory_bytes=(30 if number % 2 else 10) * GIB + number)
    seconds = cpu_of(run_jobs, desk)
    assert sum(job.finished for job in desk.state.jobs.values()) == count
    return seconds


def each_line(count):
    """CPU s, for 50 tasks of each of so many arrays of 200,000 lines"""
    desk = roomy_desk()
    for number in range(count):
        desk.submit(
            f"user{number}", packed_lines=packed([f"--data {number}/{it % 100}" for it in range(200_000)])
        )
    seconds = cpu_of(run_jobs, desk, 50 * count)
    assert all(job.array.succeeded > 40 for job in desk.state.jobs.values() if job.array)
    return seconds


def packed(lines):
    return base64.b64encode(arrays.pack(lines)).decode()


def journal_mebibytes(desk):
    """The journal's own code writes every decision, to a broker that only counts."""
    sizes = []

    class Counting:
        async def store(self, subject, data, **_):
            sizes.append(len(data))
            return len(sizes)

    journal = Journal(Counting(), None, "bench")

    def write(decisions):
        changed = {job.id: job for _, job in decisions.changes}
        runner.run(journal.write([*changed.values()], {}))

    with asyncio.Runner() as runner:
        run_jobs(desk, each_round=write)
    assert all(job.state == "succeeded" for job in desk.state.jobs.values())
    return sum(sizes) / 2**20


def after(count):
    """Journal MiB, for 20 jobs --after so many others"""
    desk = roomy_desk()
    others = [desk.submit() for _ in range(count)]
    for _ in range(20):
        desk.submit(after=others)
    return journal_mebibytes(desk)


def scattered(count):
    """Journal MiB, for an array of scattered indices"""
    desk = roomy_desk()
    desk.submit(array=arrays.as_text(range(0, 2 * count, 2)))
    return journal_mebibytes(desk)


CASES = {
    every_job: 10_000,
    by_state: 10_000,
    tasks: 10_000,
    report: 10_000,
    two_gpus: 3000,
    passing: 3000,
    each_line: 4,
    after: 100,
    scattered: 1000,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of: {', '.join(it.__name__ for it in CASES)}")
    parser.add_argument("--shrink", type=int, default=1, help="divide each N by this")
    asked, missed = parser.parse_args(), False
    print(f"\n{'':<72}{'N':>7}{'at N':>9}{'at 10 N':>9}{'times':>7}")
    for case, count in CASES.items():
        if case.__name__ in asked.cases or not asked.cases:
            count = max(count // asked.shrink, 1)
            small, large = case(count), case(10 * count)
            missed |= (over := large > MOST_TIMES * small)
            verdict = f"(target {MOST_TIMES}: {'MISSED' if over else 'met'})"
            print(
                f"{case.__doc__:<72}{count:>7}{small:9.3f}{large:9.3f}{large / small:7.1f}  {verdict}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
