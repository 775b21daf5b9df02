"""Leader election: of several copies of a service, the leader is the one that writes its stream.

Each write is stored only if it follows the last message that its writer knows of. The leader writes at least once
a heartbeat. A standby that sees no write for a whole term, by its own clock, writes the next message, and that
fence lets only one succeed. A leader acts only just after a write, so one that was frozen or cut off learns first
that it has been replaced.

A long stream takes seconds to read, so a standby starts on it as soon as two heartbeats are missed. It is then
ready when it first writes, and is not itself taken for dead.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sublet.bus.connection import Bus
from sublet.host.event_loop import pause

_WRITE_SECONDS = 3
_POLLS_PER_HEARTBEAT = 4


class FencedStream(ABC):
    """A stream with one writer, on one connection. A write raises `Fenced` if another writer has come between."""

    heartbeat_seconds: float
    term_seconds: float

    def __init__(self, bus: Bus, writer: str, sequence: int = 0) -> None:
        self._bus = bus
        self._writer = writer
        self._sequence = sequence
        self._written_at = 0.0

    @abstractmethod
    async def last_write(self) -> tuple[int, str | None]:
        """The last sequence number, and the leader's name: empty if it stepped down, None if none is stored."""

    @abstractmethod
    async def write_heartbeat(self) -> None:
        """Write no change, but the writer's name. The first such write is what makes it the leader."""

    @property
    def heartbeat_due(self) -> bool:
        return time.monotonic() - self._written_at >= self.heartbeat_seconds

    async def step_down(self) -> None:
        """Say that nobody leads, so that a standby takes over at once."""
        self._writer = ""
        await self.write_heartbeat()

    async def _store(self, subject: str, data: bytes) -> None:
        began = time.monotonic()
        self._sequence = await self._bus.store(subject, data, after=self._sequence, timeout=_WRITE_SECONDS)
        self._written_at = began


class CommitBarrier:
    """Holds back replies until the leader's commit loop has stored what was decided. Each term has its own."""

    def __init__(self) -> None:
        self._work = asyncio.Event()
        self._next_commit = asyncio.Event()

    def wake(self) -> None:
        self._work.set()

    async def committed(self) -> None:
        """Wait until all that has been decided so far is stored."""
        self._work.set()
        await self._next_commit.wait()

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Take the decisions and store them in this block. Whoever waited before it is released if it succeeds."""
        commit, self._next_commit = self._next_commit, asyncio.Event()
        yield
        commit.set()

    async def wait_for_work(self, seconds: float) -> None:
        await pause(self._work, seconds)


class Leader:
    """One process's part in the election: `wait_for_doubt`, read the stream, `wait_for_turn`, and then `leading`.

    It outlives connections, so that time spent finding another broker counts as time watched. A supervisor gives
    each restart the same `name`, so that it need not wait out its own term.
    """

    def __init__(self, name: str, stopping: asyncio.Event) -> None:
        self.name = name
        self._stopping = stopping
        # It is kept if the stream vanishes, since that leader has the records in memory and should go first.
        self._last_leader = ""
        self._sequence: int | None = None
        self._doubt_at = self._due_at = 0.0
        self._polled_at: float | None = None
        self._not_leading = asyncio.Event()
        self._not_leading.set()

    @property
    def led_last(self) -> bool:
        """Whether nobody else is known to have led since this one did."""
        return self._last_leader == self.name

    async def wait_for_doubt(self, stream: FencedStream) -> None:
        """Wait until there is no other leader, or it has missed two heartbeats."""
        while await self._poll(stream) < self._doubt_at and not self._vacant:
            await asyncio.sleep(stream.heartbeat_seconds / _POLLS_PER_HEARTBEAT)

    async def wait_for_turn(self, stream: FencedStream) -> bool:
        """Wait out the rest of the other leader's term. False if anybody writes meanwhile, or this process is stopping."""
        doubted = self._sequence
        while True:
            asked_at = await self._poll(stream)
            if self._sequence != doubted or self._stopping.is_set():
                return False
            if self._vacant or asked_at >= self._due_at:
                self._polled_at, self._sequence, self._last_leader = None, None, self.name
                return True
            await asyncio.sleep(stream.heartbeat_seconds / _POLLS_PER_HEARTBEAT)

    @contextmanager
    def leading(self) -> Iterator[CommitBarrier]:
        """One term. If it ends in an error, such as `Fenced`, let that end the connection and its subscriptions."""
        self._not_leading.clear()
        try:
            yield CommitBarrier()
        finally:
            self._not_leading.set()

    async def stopped(self, grace_seconds: float) -> None:
        """Wait until the process is told to stop, and then for its term to end, so that it can step down."""
        await self._stopping.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._not_leading.wait(), grace_seconds)

    @property
    def _vacant(self) -> bool:
        return self._last_leader in ("", self.name)

    async def _poll(self, stream: FencedStream) -> float:
        """Look at the stream's last write, and return the time of asking."""
        asked_at = time.monotonic()
        sequence, leader = await stream.last_write()
        if sequence != self._sequence:
            self._sequence = sequence
            self._doubt_at = time.monotonic() + 2 * stream.heartbeat_seconds
            # After an outage of the brokers, the write may be as old as the poll before it.
            self._due_at = max((self._polled_at or asked_at) + stream.term_seconds, self._doubt_at)
        if leader is not None:
            self._last_leader = leader
        self._polled_at = asked_at
        return asked_at
