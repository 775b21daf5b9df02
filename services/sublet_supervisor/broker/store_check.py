"""Finding what a single broker's store has lost, and making it fit to use again.

nats-server drops what it cannot read and starts anyway, and may then give out the same sequence numbers again.
So its supervisor keeps `Marks` outside the streams, and compares the store with them before any client is let in.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from sublet.bus import streams as names
from sublet.bus.connection import Bus
from sublet.bus.streams import JOURNAL, JOURNAL_SUBJECT, SUBMISSIONS, Extent, Streams
from sublet.contracts import subjects
from sublet.contracts.base import Versioned
from sublet.contracts.jobs import Job
from sublet.contracts.journal import Head
from sublet_scheduler.journal import Journal, Replayed, decode
from sublet_supervisor.broker.store_files import StoreFiles

# Streams that are too large to read at each start. The server's index is trusted unless a file has changed.
_LARGE = (names.LOGS, names.FILES, names.CHECKPOINTS, names.GPU_EVENTS)
_RANGES_SHOWN = 10
_CONSEQUENCES = {
    names.LOGS: "sublet logs says where a job's output is missing",
    names.FILES: "a job whose snapshot is damaged says so and starts from the older one, and sublet get names what is lost",
    names.CHECKPOINTS: "a job whose checkpoint is gone says so in its log, and starts without it",
    names.GPU_EVENTS: "sublet report and sublet pulses lack those events",
    subjects.TRAINING_STREAM: "an owner whose training.resumed had not reached its node must send it again",
    names.LIMITS: "the policy service writes the limits again",
    names.POLICY: "unless the policy service is still running, see what is left with sublet policy list "
    "and sublet violations, and apply the policies again",
    names.ROSTER: "the broker stores its own copy of the roster again",
}


class Marks(Versioned, frozen=True):
    """The last known position of each stream. While the broker runs, this is at most a second old."""

    streams: dict[str, Extent] = {}
    journal: Head | None = None
    # A job that is missing up to this id has been reported already.
    checked_until: int = 0
    # The rest is set as the server stops: each block's size, the blocks that were seen to be damaged, and an upper
    # bound on the number of submissions that came after the last check.
    sizes: dict[str, int] = {}
    damaged: frozenset[str] = frozenset()
    late_submissions: int = 0


async def journal_head(streams: Streams) -> Head | None:
    last = await streams.last(JOURNAL, JOURNAL_SUBJECT)
    return last and decode(last[1], last[0], Head)


def _as_text(ranges: Sequence[tuple[int, int]]) -> str:
    """Ranges of ids as text, like `3, 7-9`."""
    shown = [f"{first}" if first == last else f"{first}-{last}" for first, last in ranges[-_RANGES_SHOWN:]]
    return ", ".join(shown) + (" and earlier ones" if len(ranges) > _RANGES_SHOWN else "")


def _missing(present: Iterable[int], first: int, last: int) -> str:
    edges = [first - 1, *sorted(it for it in present if first <= it <= last), last + 1]
    return _as_text([(a + 1, b - 1) for a, b in pairwise(edges) if b > a + 1])


def _listed(ids: Iterable[int]) -> str:
    ranges: list[tuple[int, int]] = []
    for it in sorted(ids):
        ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == it - 1 else it, it))
    return _as_text(ranges)


def _recounted(jobs: dict[str, Job]) -> dict[str, Job]:
    """Count each unfinished array's tasks again from the records that are left, or it would never finish."""
    tasks = Counter((job.array_id, job.state) for job in jobs.values())
    for job in [*jobs.values()]:
        if job.array and not job.finished:
            queued, running = tasks[job.id, "queued"], tasks[job.id, "running"]
            to_come = 0 if job.array.stopped else job.array.unrecorded
            array = replace(job.array, queued=queued + to_come, running=running, active=queued + running)
            jobs[job.id] = replace(job, array=array)
    return jobs


class StoreCheck:
    """One check of the store. Make it while the server is stopped, then call `examine` and `mend` on a private one."""

    def __init__(self, files: StoreFiles, marks: Marks) -> None:
        # Sentences for the admin: `losses` are acknowledged jobs or outcomes that are gone, and `notes` lesser damage.
        self.losses: list[str] = []
        self.notes: list[str] = []
        self._files = files
        self._marks = marks
        self._torn = files.torn(SUBMISSIONS)
        self._damaged = files.shorter_than(marks.sizes) | marks.damaged | self._torn | files.torn(JOURNAL)
        self._names = (files.streams() | marks.streams.keys()) & {JOURNAL, SUBMISSIONS, *_CONSEQUENCES}
        self._found: dict[str, Extent] = {}
        # The last job id that was given out, and the last that the surviving journal has.
        self._last_id = self._last_read = 0
        self._salvaged: Replayed | None = None
        for stream in self._names:
            if stream not in _LARGE or self._damaged_in(stream):
                files.remove(stream, ["msgs/index.db"])  # without it, the server checks every record

    async def examine(self, bus: Bus) -> None:
        streams = Streams(bus)
        for stream in sorted(self._names - (await streams.extents()).keys()):
            # The server passes over a stream whose description is damaged. Making it again finds its messages.
            self._files.remove(stream, ["meta.inf", "meta.sum"])
            await streams.ensure(stream)
        self._found = await streams.extents()
        head = (await journal_head(streams) if JOURNAL in self._found else None) or Head(0, 0)
        await self._examine_jobs(bus, head, self._marks.journal or head)
        self.notes += self._other_damage()

    async def mend(self, bus: Bus) -> Marks:
        streams = Streams(bus)
        await self._use_up_lost_ids(bus)
        for stream, marked in self._marks.streams.items():
            # Readers remember their place by sequence number, and a node must not miss an owner's event.
            found = self._found.get(stream, Extent())
            may_skip = stream == subjects.TRAINING_STREAM or not found.messages
            if stream in _CONSEQUENCES and found.last < marked.last and may_skip:
                await streams.drop_before(stream, marked.last + 1)
        if self._salvaged:
            await streams.ensure(JOURNAL)
            # Write under the last leader's name, so that it leads again and puts back what it has in memory.
            leader = self._marks.journal.leader if self._marks.journal else ""
            await Journal(bus, streams, leader, await streams.last_sequence(JOURNAL)).replace_all(
                self._salvaged
            )
        extents = await streams.extents()
        return Marks(
            extents,
            await journal_head(streams) if JOURNAL in extents else None,
            self._last_id if self.losses else self._marks.checked_until,
        )

    async def _use_up_lost_ids(self, bus: Bus) -> None:
        """Keep lost ids from being given out again. The last one gets a message, so the scheduler learns of it."""
        streams, stored = Streams(bus), self._found.get(SUBMISSIONS, Extent())
        if stored.last < self._last_id:
            unread = stored.messages and stored.last > self._last_read
            await streams.open_submissions(stored.last if unread else self._last_id - 1)
            while await bus.store(subjects.LOST_SUBMISSION, b"") < self._last_id:
                pass

    def _damaged_in(self, stream: str) -> list[Path]:
        return sorted(self._files.root / it for it in self._damaged if it.partition("/")[0] == stream)

    def _about(self, stream: str) -> str:
        first, *more = self._damaged_in(stream) or [self._files.root / stream]
        return f"{first} is damaged" + (f", with {len(more)} more beside it" if more else "")

    async def _examine_jobs(self, bus: Bus, head: Head, marked: Head) -> None:
        streams, stored = Streams(bus), self._found.get(SUBMISSIONS, Extent())
        self._last_read = head.last_submission
        read = max(head.last_submission, marked.last_submission)
        self._last_id = max(stored.last, self._marks.streams.get(SUBMISSIONS, Extent()).last, read)
        waiting: Iterable[int] = range(max(stored.first, 1), stored.last + 1)
        if stored.has_gaps:
            async with aclosing(
                streams.read(SUBMISSIONS, f"{subjects.SUBMIT}.*", head.last_submission)
            ) as it:
                waiting = [message.sequence async for message in it]
        if unread := _missing(waiting, max(read, self._marks.checked_until) + 1, self._last_id):
            self.losses.append(
                f"{self._about(SUBMISSIONS)}: acknowledged jobs are lost (ids {unread}); submit them again"
            )
        elif self._damaged_in(SUBMISSIONS) or stored.last < self._last_id:
            self.notes.append(f"{self._about(SUBMISSIONS)}; no job is known to be lost")
        # The marks can lag, and a submission that is cut short may or may not have been acknowledged.
        unsure = self._marks.late_submissions if self._marks.sizes else len(self._torn)
        if unsure and self._damaged_in(SUBMISSIONS):
            ids = _missing((), self._last_id + 1, self._last_id + unsure)
            self.notes.append(
                f"if you were given job id {ids} and sublet jobs lacks it, submit that job again"
            )
            self._last_id += unsure
        await self._examine_journal(bus, head, marked, waiting)

    async def _examine_journal(self, bus: Bus, head: Head, marked: Head, waiting: Iterable[int]) -> None:
        stored = self._found.get(JOURNAL, Extent())
        # A scheduler writes to the journal as soon as it lets submissions in.
        behind = (head.changes < marked.changes and head.epoch <= marked.epoch) or (
            self._last_id > 0 and not stored.messages
        )
        replayed = Replayed(0, 0, {}, {}, None)
        if stored.messages and (behind or stored.has_gaps or stored.first > head.whole_from > 0):
            replayed = await Journal(bus, Streams(bus), "").replay()
        if not (behind or replayed.has_gaps):
            if self._damaged_in(JOURNAL):
                self.notes.append(f"{self._about(JOURNAL)}; no change to a job is known to be lost")
            return
        jobs = [
            job for job in replayed.jobs.values() if not job.array_id and (not job.array or job.array.indices)
        ]
        unread = [it for it in waiting if it > replayed.last_submission]
        known = [*(int(it) for job in jobs for it in (job.id, *job.repeats)), *unread]
        gone = _missing(known, 1, self._last_id)
        doubtful = _listed([*(int(job.id) for job in jobs if not job.finished), *unread])
        self.losses.append(
            f"{self._about(JOURNAL)}: the journal has lost changes to jobs, and perhaps to drains"
        )
        if gone:
            self.losses.append(f"  jobs of which no record is left: {gone}")
        if doubtful:
            self.losses.append(
                f"  jobs that may have run, which going on cancels (see sublet retry): {doubtful}"
            )
        self._salvaged = replayed._replace(
            jobs=_recounted(replayed.jobs),
            last_submission=min(unread, default=self._last_id + 1) - 1,
            epoch=max(replayed.epoch, marked.epoch),
            in_doubt=self._last_id,
        )

    def _other_damage(self) -> Iterator[str]:
        for stream, consequence in _CONSEQUENCES.items():
            found, marked = self._found.get(stream, Extent()), self._marks.streams.get(stream, Extent())
            if marked.messages and (found.last < marked.last or self._damaged_in(stream)):
                count = f"{stream} has {found.messages} of its {marked.messages} messages"
                yield f"{self._about(stream)}: {count}; {consequence}"
