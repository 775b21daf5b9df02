"""The journal: a stream of whole job records, written by the leading scheduler.

To compact it, every record is written again, a few at a time between ordinary batches, and then all that came
before the first of them is dropped. A batch that is too large for one message counts only if all of its messages
were stored.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from sublet.bus.connection import Bus
from sublet.bus.leader import FencedStream
from sublet.bus.streams import JOURNAL, JOURNAL_SUBJECT, SUBMISSIONS, Streams
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.jobs import Job
from sublet.contracts.journal import Batch, Head, NodeRecord
from sublet.contracts.placement import Learned
from sublet.contracts.rpc import fill_page
from sublet.contracts.stored import check_version, decode_stored
from sublet.errors import SubletError, Unreachable

JOURNAL_HAS_GAPS = (
    "messages are missing from the journal, so a broker's store is damaged; restart a lone broker, "
    "or stop a damaged one of three and empty its store"
)

_SUBMISSIONS_KEPT = 256
_COMPACTION_STEP_JOBS = 500
# A compaction is due when the journal holds this many records, and three for each live one.
_MIN_RECORDS_BEFORE_COMPACTION = 10_000

_H = TypeVar("_H", bound=Head)
_T = TypeVar("_T")


class Replayed(NamedTuple):
    epoch: int
    last_submission: int
    jobs: dict[str, Job]
    nodes: dict[str, NodeRecord | None]
    learned: Learned | None
    # As in `Head`.
    changes: int = 0
    in_doubt: int = 0
    # Whether messages that are needed are missing, other than at the end.
    has_gaps: bool = False


def decode(data: bytes, sequence: int, kind: type[_H]) -> _H:
    """Decode a journal message as a whole `Batch`, or only as far as its `Head`."""
    what = f"journal record {sequence}"
    try:
        if kind is not Head:
            return decode_stored(data, kind, what)
        check_version(data, kind, what)
        return msgspec.json.decode(data, type=kind)
    except DECODE_ERRORS as error:
        raise SubletError(f"{what} is damaged ({error}); restore the broker's folder from a copy") from None


def _shortened(job: Job) -> Job:
    """An array's record without its long, unchanging parts, since it is written again for each task."""
    if job.array is None:
        return job
    return replace(job, lines=None, after=(), array=replace(job.array, indices="", grid={}))


def _completed(job: Job, earlier: Job | None) -> Job:
    """A shortened record with those parts put back from the earlier one."""
    if not (earlier and earlier.array and job.array):
        return job
    indices, grid = job.array.indices or earlier.array.indices, job.array.grid or earlier.array.grid
    array = replace(job.array, indices=indices, grid=grid)
    return replace(job, lines=job.lines or earlier.lines, after=job.after or earlier.after, array=array)


def _in_messages(records: Sequence[_T]) -> Iterator[tuple[_T, ...]]:
    while records:
        part, _ = fill_page(records)
        yield part
        records = records[len(part) :]


class Journal(FencedStream):
    heartbeat_seconds = 1.0
    term_seconds = 6.0

    def __init__(self, bus: Bus, streams: Streams, writer: str, after: int = 0) -> None:
        super().__init__(bus, writer, after)
        self.changes = 0
        self.in_doubt = 0
        self._whole_from = 1
        self._submissions_dropped = 0
        self._streams = streams
        self._epoch = 0
        self._last_submission = 0
        self._records = 0
        self._learned: Learned | None = None
        self._learned_is_written = True
        self._compaction_from: int | None = None
        self._compaction_jobs: list[str] = []
        # Arrays that have a whole record which no compaction under way will drop.
        self._arrays_written: set[str] = set()

    @property
    def compacting(self) -> bool:
        return self._compaction_from is not None

    async def last_write(self) -> tuple[int, str | None]:
        sequence, data = await self._streams.last(JOURNAL, JOURNAL_SUBJECT) or (0, b"")
        return sequence, decode(data, sequence, Head).leader if sequence else None

    async def replay(self) -> Replayed:
        jobs: dict[str, Job] = {}
        nodes: dict[str, NodeRecord | None] = {}
        parts: list[Batch] = []
        unbroken_from = 1
        async with aclosing(self._streams.read(JOURNAL, JOURNAL_SUBJECT)) as messages:
            async for message in messages:
                if message.sequence != self._sequence + 1:
                    if self._sequence and (await self._streams.extent(JOURNAL)).first > self._sequence:
                        raise Unreachable("the journal was compacted while it was being read")
                    unbroken_from = message.sequence
                batch = decode(message.data, message.sequence, Batch)
                parts = [*parts, batch] if batch.epoch == self._epoch else [batch]
                self._epoch, self._learned = batch.epoch, batch.learned or self._learned
                if not batch.more:
                    for part in parts:
                        jobs.update((job.id, _completed(job, jobs.get(job.id))) for job in part.jobs)
                        nodes.update(part.nodes)
                    parts, self._last_submission = [], max(self._last_submission, batch.last_submission)
                self.changes, self.in_doubt = batch.changes, batch.in_doubt
                self._whole_from = batch.whole_from or (self._whole_from if self._sequence else unbroken_from)
                self._sequence = message.sequence
                self._records += 1 + len(batch.jobs)
        return self.contents(jobs, nodes, self._last_submission)._replace(
            has_gaps=unbroken_from > self._whole_from
        )

    def contents(
        self, jobs: dict[str, Job], nodes: dict[str, NodeRecord | None], last_submission: int
    ) -> Replayed:
        """What a replay would give, once these are all of the journal's records."""
        return Replayed(self._epoch, last_submission, jobs, nodes, self._learned, self.changes, self.in_doubt)

    async def prepare(self, unix_time: float, after_epoch: int = 0) -> Replayed:
        """Read all that is stored. The next write makes this the writer, under a new epoch, unless another came first."""
        replayed = await self.replay()
        # With the time in it, an epoch also outranks those of a journal that was wiped.
        self._epoch = max(self._epoch + 1, after_epoch + 1, int(unix_time))
        return replayed._replace(epoch=self._epoch)

    async def replace_all(self, contents: Replayed) -> None:
        """Replace a journal that has lost messages. Until that is done, all its jobs are in doubt."""
        start = self._sequence + 1
        self._epoch, self.changes = contents.epoch, contents.changes
        self.in_doubt = max(self.in_doubt, contents.in_doubt, contents.last_submission)
        self._learned, self._learned_is_written = contents.learned, False
        await self.write(list(contents.jobs.values()), contents.nodes, contents.last_submission)
        self.in_doubt = contents.in_doubt
        await self._drop_before(start)

    async def write_heartbeat(self, last_submission: int = 0) -> None:
        self._last_submission = max(self._last_submission, last_submission)
        await self._append((), {})

    def learn(self, learned: Learned | None) -> None:
        """Have what placement has learned written with the next message."""
        if learned != self._learned:
            self._learned, self._learned_is_written = learned, False

    async def drop_old_submissions(self) -> None:
        """Drop submissions that have become jobs, so that their stream fills only while no scheduler reads it."""
        if self._last_submission - self._submissions_dropped >= _SUBMISSIONS_KEPT:
            await self._streams.drop_before(SUBMISSIONS, self._last_submission + 1)
            self._submissions_dropped = self._last_submission

    async def write(
        self, jobs: Sequence[Job], nodes: Mapping[str, NodeRecord | None], last_submission: int = 0
    ) -> None:
        for some_nodes in _in_messages(list(nodes.items())):
            await self._append((), dict(some_nodes))
        self._last_submission = max(self._last_submission, last_submission)
        parts = [*_in_messages([_shortened(it) if it.id in self._arrays_written else it for it in jobs])]
        self._arrays_written.update(job.id for job in jobs if job.array)
        for part in parts:
            await self._append(part, {}, more=part is not parts[-1])

    def compaction_step(self, jobs: Mapping[str, Job]) -> list[Job]:
        """The records to write again after this batch, if a compaction is due or under way."""
        if not self.compacting and self._records > max(_MIN_RECORDS_BEFORE_COMPACTION, 3 * len(jobs)):
            self._compaction_from, self._compaction_jobs, self._records = self._sequence + 1, list(jobs), 0
            self._arrays_written.clear()
        step = self._compaction_jobs[-_COMPACTION_STEP_JOBS:]
        del self._compaction_jobs[-_COMPACTION_STEP_JOBS:]
        return [jobs[job_id] for job_id in step if job_id in jobs]

    async def finish_compaction(self, nodes: Mapping[str, NodeRecord | None]) -> None:
        """Once every record has been written again, drop what they replace."""
        if self._compaction_from is not None and not self._compaction_jobs:
            self._learned_is_written = False
            await self.write((), nodes)
            await self._drop_before(self._compaction_from)
            self._compaction_from = None

    async def _drop_before(self, sequence: int) -> None:
        self._whole_from = sequence
        await self._append((), {})
        await self._streams.drop_before(JOURNAL, sequence)

    async def _append(
        self, jobs: tuple[Job, ...], nodes: dict[str, NodeRecord | None], more: bool = False
    ) -> None:
        learned = None if self._learned_is_written else self._learned
        self._learned_is_written = True
        changes = self.changes + 1 if jobs or nodes else self.changes
        head = self._epoch, self._last_submission, self._writer, changes, self._whole_from, self.in_doubt
        await self._store(JOURNAL_SUBJECT, encode(Batch(*head, jobs, nodes, more, learned)))
        self.changes = changes
        self._records += 1 + len(jobs)
