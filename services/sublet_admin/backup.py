"""Backing up and restoring jobs, history, output, files and violations. The format is `sublet.contracts.backup`."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from sublet.bus.connection import Bus, Fenced
from sublet.bus.streams import LOG_SUBJECTS, LOGS, SUBMISSIONS, Extent, Streams
from sublet.config.schema import Scheduler
from sublet.contracts import subjects
from sublet.contracts.backup import (
    BackupEnd,
    BackupLine,
    BackupStart,
    SavedBlob,
    SavedJob,
    SavedOutput,
    SavedPolicyRecord,
    SavedSubmission,
)
from sublet.contracts.jobs import Job
from sublet.contracts.policies import Record, Violation
from sublet.errors import SubletError, Unreachable
from sublet.files import manifests
from sublet.host.event_loop import now, pause
from sublet_admin import backup_archive, backup_files, restored_jobs
from sublet_admin.backup_files import FileCopier, UserBlob
from sublet_policy.records import RecordStore
from sublet_scheduler.jobs import snapshots
from sublet_scheduler.journal import JOURNAL_HAS_GAPS, Journal

_TRIES = 10
# Output is compressed about this much at a time.
_OUTPUT_BYTES = 2**22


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
                BackupStart(first, replayed.nodes, replayed.learned, time.time()),
                list(map(SavedJob, replayed.jobs.values())),
                [waiting.get(n, lost) for n in range(first + 1, max(waiting, default=0) + 1)],
            )
    raise Unreachable("could not read the journal whole; check the brokers with: sublet doctor")


async def save(bus: Bus, path: Path, with_files: bool = True) -> BackupEnd:
    if path.exists():
        raise SubletError(f"{path} exists; name a new file")
    start, saved, submissions = await _read_jobs(bus)
    jobs = {it.job.id: it.job for it in saved}
    records = await RecordStore(bus, "backup").read()
    with backup_archive.creating(path) as file:
        file.add_lines([replace(start, has_files=with_files)])
        copier = FileCopier(bus, file)
        # Unfinished jobs go first, since their snapshots are soon replaced.
        with_snapshots = [it for it in jobs.values() if snapshots.manifests_of(it) and with_files]
        for job in sorted(with_snapshots, key=lambda it: it.finished):
            jobs[job.id] = await copier.copy(job)
        await asyncio.to_thread(
            file.add_lines, [*map(SavedJob, jobs.values()), *submissions, *map(SavedPolicyRecord, records)]
        )
        end = BackupEnd(
            len(jobs) + len(submissions),
            await _save_output(bus, file),
            sum(isinstance(it, Violation) for it in records),
            sum(bool(jobs[it.id].snapshot) for it in with_snapshots),
            copier.size_bytes,
            tuple(copier.damaged),
        )
        file.add_lines([end])
    return end


async def _save_output(bus: Bus, file: backup_archive.Writer) -> int:
    """Returns the number of chunks."""
    waiting: list[SavedOutput] = []
    chunks = size = 0
    async with aclosing(Streams(bus).read(LOGS, LOG_SUBJECTS)) as messages:
        async for message in messages:
            waiting.append(SavedOutput(message.subject, message.data))
            chunks, size = chunks + 1, size + len(message.subject) + len(message.data)
            if size >= _OUTPUT_BYTES:
                file.add_lines(waiting)
                waiting, size = [], 0
    file.add_lines(waiting)
    return chunks


def lines(path: Path) -> Iterator[BackupLine]:
    return (line for line, _ in backup_archive.read(path))


class _Checked(NamedTuple):
    """All that a whole backup holds, except for output and the bytes of files."""

    start: BackupStart
    jobs: list[Job]
    submissions: list[SavedSubmission]
    records: list[Record]
    # The blobs in it that its jobs name. It may also have parts of snapshots that were replaced while it was made.
    blobs: set[UserBlob]
    end: BackupEnd


def _check(path: Path) -> _Checked:
    kept: list[BackupLine] = []
    held: set[UserBlob] = set()
    named: dict[UserBlob, tuple[str, ...]] = {}
    file_bytes = 0
    for line, data in backup_archive.read(path):
        if isinstance(line, SavedBlob):
            file_bytes += len(data)
            held.add((line.user, line.blob))
            if line.is_manifest:
                named[line.user, line.blob] = tuple(manifests.blobs_of(manifests.decode(data)))
        elif not isinstance(line, SavedOutput):
            kept.append(line)
    if not (kept and isinstance(start := kept[0], BackupStart) and isinstance(end := kept[-1], BackupEnd)):
        raise SubletError(f"{path} is not a whole backup; nothing was restored")
    if file_bytes != end.file_bytes:  # gzip checks each member, but not that all are there
        raise SubletError(f"{path} is not a whole backup (some files are missing); nothing was restored")
    jobs = [it.job for it in kept if isinstance(it, SavedJob)]
    wanted = {
        (job.user, blob)
        for job in jobs
        for name in snapshots.manifests_of(job)
        for blob in (name, *named.get((job.user, name), ()))
    }
    submissions = [it for it in kept if isinstance(it, SavedSubmission)]
    records = [it.record for it in kept if isinstance(it, SavedPolicyRecord)]
    return _Checked(start, jobs, submissions, records, wanted & held, end)


async def restore(bus: Bus, path: Path, with_files: bool = True) -> BackupEnd:
    """Load a backup into a new cluster, once the whole file has been checked. Any scheduler stands by meanwhile."""
    backup = await asyncio.to_thread(_check, path)
    await Streams(bus).create(Scheduler().log_storage, update=False)
    await _refuse_if_it_has_jobs(bus)
    store = RecordStore(bus, "restore")
    if backup.records and any(isinstance(it, Violation) for it in await store.read()):
        raise SubletError(
            "this cluster has had violations of its own, whose ids would clash; restore into a new one"
        )
    with_files = with_files and backup.start.has_files
    if with_files and backup.blobs:
        await backup_files.check_room(bus, backup.blobs)
    made_at = backup.start.made_at or time.time()
    jobs = await asyncio.to_thread(restored_jobs.with_attempts_ended, backup.jobs, made_at, now())
    journal = await _take_the_journal(bus)
    if not with_files:
        jobs = restored_jobs.without_files(jobs, time.time())
    elif any(map(snapshots.manifests_of, jobs)):
        store_id = await _restore_files(bus, journal, path, backup.blobs)
        jobs = [restored_jobs.in_store(it, store_id, max(time.time() - made_at, 0)) for it in jobs]
    try:
        await _restore_jobs(bus, journal, backup, jobs)
        for line in lines(path):
            if isinstance(line, SavedOutput):
                await bus.store(line.subject, line.data)
        if backup.records:  # any policy service stands by meanwhile, and then reads them
            await store.depose_leader()
            for record in backup.records:
                await store.write(record)
            await store.step_down()
    except SubletError as error:
        raise SubletError(
            f"the restore stopped part way ({error}); stop the schedulers and brokers, "
            "remove each broker's store and its stored.json, and start again"
        ) from None
    return backup.end if with_files else replace(backup.end, jobs_with_files=0, file_bytes=0, damaged=())


async def _refuse_if_it_has_jobs(bus: Bus) -> None:
    if (await Streams(bus).extents()).get(SUBMISSIONS, Extent()).last:
        raise SubletError(
            "this cluster has had jobs of its own, whose ids would clash; restore into a new one"
        )


async def _take_the_journal(bus: Bus) -> Journal:
    while True:
        with suppress(Fenced):
            journal = Journal(bus, Streams(bus), "restore")
            await journal.prepare(time.time())
            await journal.write_heartbeat()
            return journal


async def _restore_files(bus: Bus, journal: Journal, path: Path, wanted: set[UserBlob]) -> str:
    """Write the blobs, and return the store's id.

    No record names them yet, so a storage service would collect them. None serves while this writes the journal.
    If a scheduler takes over all the same, the next write is fenced, and so no job is restored without its files.
    """
    ended = asyncio.Event()

    async def write() -> str:
        await backup_files.wait_until_nothing_collects(bus)
        stores = await backup_files.open_new_stores(bus)
        await backup_files.write_blobs(stores, wanted, backup_archive.read(path))
        return stores.id

    writing = asyncio.create_task(write())
    writing.add_done_callback(lambda _: ended.set())
    try:
        while not writing.done():
            await pause(ended, journal.heartbeat_seconds)
            await journal.write_heartbeat()
        store_id = writing.result()
    except SubletError as error:
        why = "a scheduler took over" if isinstance(error, Fenced) else error
        raise SubletError(
            f"cannot write the backup's files ({why}); no job was restored; try again"
        ) from None
    finally:
        writing.cancel()
    await _refuse_if_it_has_jobs(bus)
    return store_id


async def _restore_jobs(bus: Bus, journal: Journal, backup: _Checked, jobs: Sequence[Job]) -> None:
    start = backup.start
    await Streams(bus).open_submissions(start.last_submission)
    journal.learn(start.learned)
    await journal.write_heartbeat(start.last_submission)
    await journal.write(jobs, start.nodes)
    for line in backup.submissions:
        await bus.store(line.subject, line.data)
        await journal.write_heartbeat()
    await journal.step_down()
