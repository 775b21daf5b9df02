"""`make bench`: saving and restoring 5 GiB on the manual's fleet, beside `cp` and `sync` of the same files.

It runs as root, and needs six times that much room in /var/tmp. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

from sublet.bus.blob_stream import BlobStream
from sublet.bus.streams import BLOB_PREFIX, FILES, Streams
from sublet.contracts.snapshots import PIECE_BYTES
from sublet.host import processes
from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import SETTLE_SECONDS, Report, timed
from tests.support.cluster import until
from tests.support.fleet import Fleet, scratch_folder

MIB = 2**20
SHARDS = 5
# The first attempt keeps a file open until it exits, so that all of its save comes after that.
SCRIPT = """test -e out/done && exec sync
exec 3> out/done; echo >&3; cp source/* out; sync"""
MOST_GROWTH_MIB = 200


def make_source(folder, mib):
    folder.mkdir()
    for number in range(SHARDS):
        with open(folder / f"model-{number}-of-{SHARDS}", "wb") as file:
            for _ in range(mib // SHARDS):
                file.write(os.urandom(MIB))
    os.sync()


def copy_and_sync(source):
    subprocess.run(["cat", *source.iterdir()], stdout=subprocess.DEVNULL, check=True)
    os.sync()
    seconds = timed(lambda: subprocess.run(["sh", "-c", 'cp -r "$0" "$0.copy" && sync', source], check=True))
    shutil.rmtree(f"{source}.copy")
    os.sync()
    return seconds


async def broker_alone(site):
    """The MiB a second that the broker takes from a process that does nothing else. A save passes it twice."""
    bus, piece, count = await site.bus("scheduler"), os.urandom(PIECE_BYTES), 64
    stream, began = BlobStream(bus), time.perf_counter()
    for blob in range(count):
        await asyncio.gather(*(stream.write("nobody", f"{blob:064}-1", it, piece) for it in range(8)))
    seconds = time.perf_counter() - began
    await Streams(bus).drop_subject(FILES, f"{BLOB_PREFIX}.nobody.>")
    await bus.close()
    return count * 8 * PIECE_BYTES / MIB / seconds


def parts(site):
    """Each process of the fleet's own, by name."""
    for role in site.roles.values():
        for pid in processes.descendants(role.pid):
            words = processes.read(f"/proc/{pid}/cmdline").decode().split("\0")
            if "nats-server" in words[0]:
                yield "broker", pid
            elif words[1:3] == ["-P", "-m"]:
                yield words[3].removeprefix("sublet_").rpartition(".")[2], pid


@contextmanager
def watching_memory(site, growth):
    """Raises each part's figure in `growth` to how many MiB it grew. A saver grows from nothing."""

    def sizes():
        return {
            name: processes.counters(f"/proc/{pid}/status").get("VmRSS", 0) / 1024
            for name, pid in parts(site)
        }

    def watch():
        while not done.wait(0.5):
            for name, size in sizes().items():
                growth[name] = max(growth.get(name, 0), size - before.get(name, 0))

    before, done = sizes(), threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def save(site, user, meanwhile=lambda: time.sleep(0.05)):
    """Returns the job, and the seconds from its command's end until it had succeeded."""
    client = site.client(user)
    job_id = client.submit(["sh", "-c", SCRIPT], cwd=site.project, keep="out")
    until(lambda: "saving" in (it := client.job(job_id)).reason or it.finished, seconds=600)
    while not (job := client.job(job_id)).finished:
        meanwhile()
    assert job.state == "succeeded", job.reason
    return job, job.snapshot.saved_at - job.attempts[0].ended_at


def restore(site, job, meanwhile=lambda: time.sleep(0.05)):
    """The seconds from the grant until the restored files were on the disk."""
    until(lambda: not [*site.folder.glob("n1/node/work/*/*")], seconds=120)
    os.sync()
    client = site.client(job.user)
    job_id = client.retry(job.id)
    while not (again := client.job(job_id)).finished:
        meanwhile()
    assert (again.state, again.snapshot.size_bytes) == ("succeeded", job.snapshot.size_bytes), again.reason
    return again.attempts[0].ended_at - again.attempts[0].granted_at


def probe(site, handbacks, listings):
    """Time one hand-back of another job's GPU, and one `sublet jobs`."""
    client = site.client()
    job_id = client.submit(["sleep", "600"], cwd="/", requeue=False)
    job = until(lambda: (it := client.job(job_id)).state == "running" and it)
    time.sleep(SETTLE_SECONDS)
    began = time.perf_counter()
    with site.claim("n1", gpus=job.attempts[0].gpus):
        handbacks.append(time.perf_counter() - began)
    listings.append(timed(lambda: site.sublet("jobs", "--limit", "5", user="admin")))


def measure(report, site, mib, least_share, probes):
    source, growth = site.project / "source", {}
    plain = [copy_and_sync(source)]
    cpu_before = {name: processes.cpu_seconds(pid) for name, pid in parts(site)}
    with watching_memory(site, growth):
        job, saving = save(site, "alice")
        restoring = restore(site, job)
    cpu = {name: processes.cpu_seconds(pid) - cpu_before.get(name, 0) for name, pid in parts(site)}
    plain.append(copy_and_sync(source))
    usual = statistics.mean(plain)
    print(f"cp and sync: {mib / plain[0]:.0f} MiB/s before, and {mib / plain[1]:.0f} after")
    print("CPU seconds: " + ", ".join(f"{name} {it:.1f}" for name, it in cpu.items() if it >= 0.5))
    for what, seconds in (("Save", saving), ("Restore", restoring)):
        report.figure(
            f"{what} at {mib / seconds:.0f} MiB/s: its time over that of cp", seconds / usual, 1 / least_share
        )
    for name, size in sorted(growth.items()):
        report.figure(f"MiB by which the {name} grew", size, MOST_GROWTH_MIB)
    if probes:
        quiet, busy = ([], []), ([], [])
        for _ in range(probes):
            probe(site, *quiet)
        job, _ = save(site, "bob", lambda: probe(site, *busy))
        restore(site, job, lambda: probe(site, *busy))
        for what, before, during in zip(("Hand-back", "sublet jobs"), quiet, busy, strict=True):
            report.row(f"{what}, with no transfer", before)
            report.row(f"{what}, during transfers", during, floor=before, times=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=5120)
    parser.add_argument(
        "--probes", type=int, default=15, help="hand-backs to time with no transfer; 0 times none"
    )
    parser.add_argument("--store", choices=["broker", "folder"], action="append")
    arguments, _ = parser.parse_known_args()
    program, report = nats_binary.find(may_fetch=True, say=print), Report()
    with scratch_folder() as project:
        make_source(project / "source", arguments.mib)
        for store in arguments.store or ("broker", "folder"):
            report.heading(f"{arguments.mib} MiB through {'the broker' if store == 'broker' else 'a folder'}")
            with scratch_folder() as folder:
                site = Fleet(folder / "site", program, guest_user="nobody")
                site.project = project
                try:
                    site.up(
                        scheduler={"storage_url": folder} if store == "folder" else {},
                        guests_readable=project,
                    )
                    if store == "broker":
                        print(f"The broker alone: {asyncio.run(broker_alone(site)):.0f} MiB/s")
                    measure(
                        report, site, arguments.mib, 1 / 3 if store == "broker" else 2 / 3, arguments.probes
                    )
                except Exception:
                    print(site.logs())
                    raise
                finally:
                    site.close()
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
