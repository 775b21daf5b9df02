"""`make bench`: submitting a tree of 10,000 files with `--sync`, once it has been sent. It must send no file, and
take at most three times as long as `git status` plus a plain submit. Exits with 1 if a target is missed."""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus
from sublet.contracts import subjects
from sublet_supervisor.broker import nats_binary
from tests.benchmarks.handback import Report
from tests.support.cluster import SUBLET, Cluster
from tests.support.projects import write

FILES = 10_000
# About as many patterns as GitHub's file for Python has.
IGNORED = "".join(f"*.kind{number}\nbuild{number}/\n" for number in range(80))


def make_tree(top):
    write(
        top, {f"package{n % 20}/part{n % 500}/module{n}.py": os.urandom(1000).hex() for n in range(FILES - 1)}
    )
    write(top, {".gitignore": IGNORED, "build0/a": "", ".venv/pyvenv.cfg": ""})
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "gc.auto=0"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "a"]):
        subprocess.run([*git, *words], cwd=top, check=True)


async def measure(report, cluster, top, rounds):
    env, pieces = cluster.env | {"XDG_CACHE_HOME": str(cluster.folder / "cache")}, []

    def note(message):
        if b'"write_piece"' in message.data[:100]:
            pieces.append(len(message.data))

    def timed(*command):
        began = time.perf_counter()
        subprocess.run(command, cwd=top, env=env, check=True, capture_output=True)
        return time.perf_counter() - began

    async def submit(*flags):
        """Its seconds, and how many bytes of files and manifests it sent."""
        pieces.clear()
        seconds = await asyncio.to_thread(timed, SUBLET, "submit", *flags, "--", "true")
        await bus.nats.flush()
        await asyncio.sleep(0.05)
        return seconds, sum(pieces)

    bus = await Bus.connect(from_url(cluster.url_of("hub")), "benchmark")
    await bus.subscribe(subjects.storage_requests("*", "*"), note)
    first, first_bytes = await submit("--sync", ".")
    assert first_bytes > FILES * 2000, "the benchmark does not see what is sent"
    each = [(timed("git", "status"), await submit(), await submit("--sync", ".")) for _ in range(rounds)]
    status, plain, again = zip(*each, strict=True)
    edits = []
    for _ in range(rounds):
        write(top, {"package0/part0/module0.py": os.urandom(1000).hex()})
        edits.append(await submit("--sync", "."))
    await bus.close()
    report.row("git status", status)
    report.row("A plain submit", [it[0] for it in plain])
    report.row("With --sync, the first time", [first])
    floor = [a + b[0] for a, b in zip(status, plain, strict=True)]
    report.row(
        "With --sync, unchanged, against the first two together",
        [it[0] for it in again],
        floor=floor,
        times=3,
    )
    extra = [it[0] - other[0] for it, other in zip(again, plain, strict=True)]
    report.row("  what that adds to a plain submit, against git status", extra, floor=status)
    report.figure("Bytes of files sent, unchanged", sum(it[1] for it in again), 1)
    report.row("With --sync, after one file was edited", [it[0] for it in edits], floor=floor)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    arguments, _ = parser.parse_known_args()
    program, report = nats_binary.find(may_fetch=True, say=print), Report()
    report.heading(f"Submitting a tree of {FILES:,} files")
    with tempfile.TemporaryDirectory(prefix="sublet-bench-") as name:
        make_tree(top := Path(name, "project"))
        # With this idle window no job starts, so none takes the CPU from the next submission.
        cluster = Cluster(Path(name), program, window="1h")
        try:
            asyncio.run(measure(report, cluster.start(), top, arguments.rounds))
        finally:
            cluster.close()
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
