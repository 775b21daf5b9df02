"""Backing up and restoring jobs, history, output and violations. The format is `sublet.contracts.backup`."""

import gzip
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path

from sublet.bus.connection import Bus, Fenced
from sublet.bus.streams import LOG_SUBJECTS, LOGS, SUBMISSIONS, Extent, Streams
from sublet.config.schema import Scheduler
from sublet.contracts import subjects
from sublet.contracts.backup import (
    BackupEnd,
    BackupLine,
    BackupStart,
    SavedJob,
    SavedOutput,
    SavedPolicyRecord,
    SavedSubmission,
)
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.policies import Violation
from sublet.contracts.stored import check_version, decode_stored
from sublet.errors import SubletError, Unreachable
from sublet.host import paths
from sublet_policy.records import RecordStore
from sublet_scheduler.journal import JOURNAL_HAS_GAPS, Journal

_TRIES = 10
# The longest line has every node's record. One that is longer is cut, and so fails to decode.
_LINE_BYTES = 2**27


async def _read_jobs(bus: Bus) -> tuple[BackupStart, list[SavedJob], list[SavedSubmission]]:
    """The journal, and the submissions that it has not reached. Those are read first, since a scheduler drops them."""
    streams = Streams(bus)
    for _ in range(_TRIES):
        with suppress(Unreachable):
            waiting = {}
            if SUBMISSIONS in await streams.extents():  # a fleet that has never had a scheduler lacks it
                async for it in streams.read(SUBMISSIONS, f"{subjects.SUBMIT}.*"):
                    waiting[it.sequence] = SavedSubmission(it.subject, it.data)
            replayed = await Journal(bus, streams, "backup").replay()
            if replayed.has_gaps:
                raise SubletError(JOURNAL_HAS_GAPS)
            if replayed.in_doubt:
                raise SubletError("the journal is being mended; let a scheduler run, and then try again")
            first, lost = replayed.last_submission, SavedSubmission(subjects.LOST_SUBMISSION, b"")
            return (
                BackupStart(first, replayed.nodes, replayed.learned),
                list(map(SavedJob, replayed.jobs.values())),
                [waiting.get(n, lost) for n in range(first + 1, max(waiting, default=0) + 1)],
            )
    raise Unreachable("could not read the journal whole; check the brokers with: sublet doctor")


async def save(bus: Bus, path: Path) -> BackupEnd:
    if path.exists():
        raise SubletError(f"{path} exists; name a new file")
    start, jobs, submissions = await _read_jobs(bus)
    records = await RecordStore(bus, "backup").read()
    draft, chunks = path.with_name(f".{path.name}.{os.urandom(4).hex()}"), 0
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as raw:
            with gzip.GzipFile(fileobj=raw, mode="wb", compresslevel=3) as file:
                file.writelines(encode(line) + b"\n" for line in (start, *jobs, *submissions))
                file.writelines(encode(SavedPolicyRecord(record)) + b"\n" for record in records)
                async with aclosing(Streams(bus).read(LOGS, LOG_SUBJECTS)) as messages:
                    async for message in messages:
                        file.write(encode(SavedOutput(message.subject, message.data)) + b"\n")
                        chunks += 1
                end = BackupEnd(
                    len(jobs) + len(submissions), chunks, sum(isinstance(it, Violation) for it in records)
                )
                file.write(encode(end) + b"\n")
            raw.flush()
            os.fsync(raw.fileno())
        draft.replace(path)
        paths.sync_folder(path.parent)
    except OSError as error:
        raise SubletError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
    return end


def lines(path: Path) -> Iterator[BackupLine]:
    try:
        with gzip.open(path) as file:
            while data := file.readline(_LINE_BYTES):
                line: BackupLine = decode_stored(data.rstrip(), BackupLine, str(path))
                if isinstance(line, SavedPolicyRecord):
                    check_version(encode(line.record), type(line.record), str(path))
                yield line
    except (OSError, EOFError, zlib.error, *DECODE_ERRORS) as error:
        raise SubletError(f"{path} is not a whole backup ({error}); nothing was restored") from None


async def restore(bus: Bus, path: Path) -> BackupEnd:
    """Load a backup into a new cluster, once the whole file has been checked. Any scheduler stands by meanwhile."""
    kept = [line for line in lines(path) if not isinstance(line, SavedOutput)]
    if not (kept and isinstance(start := kept[0], BackupStart) and isinstance(end := kept[-1], BackupEnd)):
        raise SubletError(f"{path} is not a whole backup; nothing was restored")
    streams = Streams(bus)
    await streams.create(Scheduler().log_storage, update=False)
    if (await streams.extents()).get(SUBMISSIONS, Extent()).last:
        raise SubletError(
            "this cluster has had jobs of its own, whose ids would clash; restore into a new one"
        )
    store = RecordStore(bus, "restore")
    records = [it.record for it in kept if isinstance(it, SavedPolicyRecord)]
    if records and any(isinstance(it, Violation) for it in await store.read()):
        raise SubletError(
            "this cluster has had violations of its own, whose ids would clash; restore into a new one"
        )
    try:
        await _restore_jobs(bus, start, kept, lines(path))
        if records:  # any policy service stands by meanwhile, and then reads them
            await store.depose_leader()
            for record in records:
                await store.write(record)
            await store.step_down()
    except SubletError as error:
        raise SubletError(
            f"the restore stopped part way ({error}); stop the schedulers and brokers, "
            "remove each broker's store and its stored.json, and start again"
        ) from None
    return end


async def _restore_jobs(
    bus: Bus, start: BackupStart, kept: Sequence[BackupLine], all_lines: Iterator[BackupLine]
) -> None:
    streams = Streams(bus)
    while True:
        with suppress(Fenced):
            journal = Journal(bus, streams, "restore")
            await journal.prepare(time.time())
            await journal.write_heartbeat()
            break

    await streams.open_submissions(start.last_submission)
    journal.learn(start.learned)
    await journal.write_heartbeat(start.last_submission)
    await journal.write([line.job for line in kept if isinstance(line, SavedJob)], start.nodes)
    for line in kept:
        if isinstance(line, SavedSubmission):
            await bus.store(line.subject, line.data)
            await journal.write_heartbeat()
    await journal.step_down()
    for line in all_lines:
        if isinstance(line, SavedOutput):
            await bus.store(line.subject, line.data)
