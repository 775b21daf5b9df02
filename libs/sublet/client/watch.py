"""Following one job. Live messages bring changes quickly, and polling fills in whatever they missed."""

import asyncio
import codecs
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from sublet.bus.connection import Incoming
from sublet.client import log_tail
from sublet.client.connection import ClusterConnection
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS
from sublet.contracts.jobs import Array, Attempt, Job, LogChunk, OutputStream
from sublet.contracts.scheduler_api import GetJob, ReadLog
from sublet.errors import JobNotFound, Unreachable
from sublet.jobspec import arrays

_ASK_AGAIN_SECONDS = 1.0
_OUTAGE_SECONDS = 300.0
_LIVE_BACKLOG = 256
_MISSING = b"[sublet] some output is missing: it was dropped to make room, or its node restarted\n"


def _without_usage_so_far(job: Job) -> Job:
    attempt = job.open_attempt
    return replace(job, attempts=(*job.attempts[:-1], replace(attempt, usage=None))) if attempt else job


class Watch:
    """Yields the job whenever it changes and, if asked, its output, until it has finished.

    A running attempt's usage differs at each of its node's heartbeats, so that alone counts as no change.
    """

    def __init__(
        self,
        connection: ClusterConnection,
        job_id: str,
        output: bool,
        only_attempt: int | None = None,
        tail: int | None = None,
    ) -> None:
        self._connection = connection
        self._job_id = job_id
        self._output = output
        self._only_attempt = only_attempt
        # How many lines to start with. It is None once they have been yielded, except for an array.
        self._tail = tail
        self._job: Job | None = None
        # How much output has been yielded: the attempt, each node's next chunk, and the place in the stream.
        self._attempt = only_attempt or 1
        self._next_chunk: dict[str, int] = {}
        self._tasks_done = 0
        self._cursor = 0
        self._following = False
        self._mid_line = False
        self._half_characters: dict[tuple[str, OutputStream], bytes] = {}
        self._heard_at: float | None = None

    @property
    def _done(self) -> bool:
        past_the_attempt = self._only_attempt is not None and self._attempt > self._only_attempt
        return past_the_attempt or bool(self._job and self._job.finished)

    def _has_changed(self, job: Job) -> bool:
        return self._job is None or _without_usage_so_far(job) != _without_usage_so_far(self._job)

    async def so_far(self) -> AsyncGenerator[Job | LogChunk, None]:
        async for item in self._updates(await self._fetch()):
            yield item

    async def to_the_end(self) -> AsyncGenerator[Job | LogChunk, None]:
        """Follow the job until it finishes. An outage is waited out, except at the first request."""
        loop, self._following = asyncio.get_running_loop(), True
        if not re.fullmatch(r"[0-9]{1,19}(_[0-9]{1,9})?", self._job_id):
            self._job_id = (await self._fetch()).id
        while True:
            live: asyncio.Queue[Incoming] = asyncio.Queue(_LIVE_BACKLOG)

            def hear(message: Incoming, live: asyncio.Queue[Incoming] = live) -> None:
                with suppress(asyncio.QueueFull):
                    live.put_nowait(message)

            logs = f"{subjects.OUT}.log.{self._job_id}.*.*" if self._output else None
            try:
                async with self._connection.listening(
                    hear, f"{subjects.OUT}.job.{self._job_id}", logs
                ) as bus:
                    while not bus.closed.is_set():
                        async for item in self._poll_and_listen(live):
                            yield item
                        if self._done:
                            return
            except Unreachable as error:
                if self._heard_at is None:
                    raise
                if loop.time() - self._heard_at > _OUTAGE_SECONDS:
                    raise Unreachable(
                        f"gave up following job {self._job_id}, which is not lost: {error}"
                    ) from None
                await asyncio.sleep(0.25)

    async def _poll_and_listen(self, live: asyncio.Queue[Incoming]) -> AsyncIterator[Job | LogChunk]:
        """Ask, then listen until it is time to ask again, or something has been missed."""
        job = await self._fetch()
        clock = asyncio.get_running_loop().time
        # The cluster counts as heard only if it gives the output too. Otherwise an unreadable log is awaited for ever.
        self._heard_at = self._heard_at or clock()
        async for item in self._updates(job):
            self._heard_at = clock()
            yield item
        self._heard_at = clock()
        while not self._done:
            try:
                async with asyncio.timeout_at(self._heard_at + _ASK_AGAIN_SECONDS):
                    message = await live.get()
            except TimeoutError:
                return
            if message.subject.startswith(f"{subjects.OUT}.job."):
                try:
                    job = msgspec.json.decode(message.data, type=Job)
                except DECODE_ERRORS:
                    return  # the next request says what is wrong
                if job.array and job.array.running and not (job.finished or job.held or job.array.held_tasks):
                    job = replace(job, reason=job.array.tally)
                elif not job.finished and self._has_changed(job):
                    return  # it may be older than the last answer, and its reason lacks any wait or hold
                if job.finished or (job.array and job.array.running):
                    async for item in self._updates(job):
                        yield item
                continue
            # Only the node that has the attempt may speak for it.
            attempt, node = job.open_attempt, subjects.name_in(message.subject, 4)
            if attempt is None or all(part.node != node for part in attempt.leases):
                continue
            try:
                chunk = msgspec.json.decode(message.data, type=LogChunk)
            except DECODE_ERRORS:
                continue
            expected = self._attempt, self._next_chunk.get(node, 0)
            if (chunk.attempt, chunk.index) == expected:
                if len(attempt.leases) == 1:  # or else another node's chunk before it may have been missed
                    self._cursor = int(message.headers.get("Nats-Sequence", self._cursor))
                yield self._advance(replace(chunk, node=node))
            elif (chunk.attempt, chunk.index) > expected:
                return

    async def _fetch(self) -> Job:
        return (await self._connection.ask(GetJob(self._job_id))).jobs[0]

    async def _updates(self, job: Job) -> AsyncIterator[Job | LogChunk]:
        self._job_id = job.id
        running = job.open_attempt is not None
        if running and self._has_changed(job):
            self._job = job
            yield job
        if self._tail is not None and not job.array:
            chunks, self._tail = await self._read_tail(job, self._tail), None
            for chunk in chunks:
                yield chunk
        for attempt in job.attempts if self._output else ():
            if attempt.number >= self._attempt and self._only_attempt in (None, attempt.number):
                async for chunk in self._read(attempt):
                    yield chunk
        if job.array and self._output:
            async for chunk in self._read_tasks(job, job.array):
                yield chunk
        if self._has_changed(job):
            self._job = job
            yield job

    async def _read_tasks(self, job: Job, array: Array) -> AsyncIterator[LogChunk]:
        """Yield the whole output of each of an array's tasks in turn, once the task has finished."""
        every = arrays.indices(array.indices)
        while True:
            position = self._tasks_done - array.reached
            # Tasks that were released ahead of their turn come last, if that turn has still not come.
            if position >= (len(array.early) if job.finished or not self._following else 0):
                return
            index = every[self._tasks_done] if position < 0 else array.early[position]
            task = Watch(self._connection, f"{job.id}_{index}", True, tail=self._tail)
            with suppress(JobNotFound):  # history has dropped it
                found = await task._fetch()
                if self._following and not found.finished:
                    return
                if position < 0 or found.attempts:
                    values = "".join(f" {name}={value}" for name, value in found.grid_values.items())
                    yield LogChunk(0, 0, "sublet", f"[sublet] task {found.id}{values}\n".encode())
                async for item in task._updates(found):
                    if isinstance(item, LogChunk):
                        yield item
            self._tasks_done += 1

    async def _read_tail(self, job: Job, lines: int) -> list[LogChunk]:
        """The last lines so far. Attempts are read from the newest back, and only until they have enough."""
        # An outage may have cut an earlier call short.
        self._next_chunk, self._cursor, self._half_characters, self._mid_line = {}, 0, {}, False
        chunks: list[LogChunk] = []
        reader = self
        for attempt in reversed([it for it in job.attempts if self._only_attempt in (None, it.number)]):
            chunks, enough = log_tail.last_lines([it async for it in reader._read(attempt)] + chunks, lines)
            if enough:
                break
            reader = Watch(self._connection, job.id, True)
        return chunks

    async def _read(self, attempt: Attempt) -> AsyncIterator[LogChunk]:
        self._attempt = attempt.number
        counts = {it.node: it.outcome.output_chunks if it.outcome else None for it in attempt.parts}
        counts = counts or {attempt.node: attempt.output_chunks}
        more = attempt.started_at is not None or attempt.status != "running"
        while more and any(self._next_chunk.get(node, 0) != count for node, count in counts.items()):
            page = await self._connection.ask(ReadLog(self._job_id, attempt.number, self._cursor))
            for chunk in page.chunks:
                if chunk.index > self._next_chunk.get(chunk.node, 0):
                    yield self._advance(
                        LogChunk(attempt.number, chunk.index - 1, "sublet", _MISSING, chunk.node)
                    )
                if chunk.index >= self._next_chunk.get(chunk.node, 0):
                    yield self._advance(chunk)
            self._cursor, more = page.cursor, page.more
        if attempt.status != "running":
            for (node, stream), rest in self._half_characters.items():
                if rest:
                    self._mid_line = True
                    yield LogChunk(attempt.number, self._next_chunk[node] - 1, stream, rest, node)
            self._half_characters = {}
            for node, count in counts.items():
                if count is not None and self._next_chunk.get(node, 0) < count:
                    yield self._advance(LogChunk(attempt.number, count - 1, "sublet", _MISSING, node))
            index = self._next_chunk.get(attempt.node, 0)
            yield self._advance(
                LogChunk(attempt.number, index, "sublet", attempt.last_line.encode(), attempt.node)
            )
            self._attempt, self._next_chunk, self._cursor = attempt.number + 1, {}, 0

    def _advance(self, chunk: LogChunk) -> LogChunk:
        self._next_chunk[chunk.node], source = chunk.index + 1, (chunk.node, chunk.stream)
        # A character that was cut in two goes with the next chunk, so that each chunk's text is whole.
        data = self._half_characters.get(source, b"") + chunk.data
        if chunk.stream == "sublet" and self._mid_line:
            data = b"\n" + data
        whole = len(data) - len(data[-3:]) + codecs.utf_8_decode(data[-3:], "ignore", False)[1]
        self._half_characters[source] = data[whole:]
        self._mid_line = not data[:whole].endswith(b"\n") if whole else self._mid_line
        return replace(chunk, data=data[:whole])
