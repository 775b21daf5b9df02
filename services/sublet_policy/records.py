"""The service's records: a stream with one subject for each, and one writer.

Each write names the sequence number that it must follow, so a writer that has been replaced finds out
before it acts. The leader writes at least every `HEARTBEAT_SECONDS`, and a standby that sees no write
for `_TERM_SECONDS`, by its own clock, takes over.
"""

import asyncio
import time
from contextlib import aclosing

from sublet.bus.connection import Bus
from sublet.bus.streams import POLICY, POLICY_RECORDS, Streams
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.policies import Leader, PolicySet, Record, Tally, Violation
from sublet.contracts.stored import decode_stored
from sublet.contracts.subjects import token
from sublet.errors import SubletError

HEARTBEAT_SECONDS = 2.0
_TERM_SECONDS = 8.0
_POLL_SECONDS = 0.5
_LEADER = f"{POLICY_RECORDS}.leader"


def decode(data: bytes) -> Record | Leader:
    try:
        record: Record | Leader = decode_stored(data, Record | Leader, "a policy record")
    except DECODE_ERRORS as error:
        raise SubletError(
            f"a policy record is damaged ({error}); restore a backup into a new cluster"
        ) from None
    return record


def _subject(record: Record | Leader) -> str:
    match record:
        case Leader():
            return _LEADER
        case PolicySet():
            return f"{POLICY_RECORDS}.policies"
        case Violation():
            return f"{POLICY_RECORDS}.violation.{record.id}"
        case Tally():
            return f"{POLICY_RECORDS}.tally.{token(f'{record.policy}/{record.user}')}"


class RecordStore:
    def __init__(self, bus: Bus, name: str, held: dict[str, Record] | None = None) -> None:
        self.written_at = 0.0
        self._bus = bus
        self._streams = Streams(bus)
        self._name = name
        self._sequence: int | None = None
        # Each record by its subject, as this service last read or wrote it. It outlasts a term.
        self._held = {} if held is None else held

    async def read(self) -> list[Record]:
        await self._streams.ensure(POLICY)
        records: dict[str, Record] = {}
        async with aclosing(self._streams.read(POLICY, f"{POLICY_RECORDS}.>")) as messages:
            async for message in messages:
                if not isinstance(record := decode(message.data), Leader):
                    records[message.subject] = record
        return list(records.values())

    async def take_over(self) -> list[Record]:
        """Become the writer, and read. If nobody else has led meanwhile, what the stream has lost is written again."""
        await self.mark()
        stored = {_subject(record): record for record in await self.read()}
        self._held.update(stored | self._held)
        for subject, record in list(self._held.items()):
            if stored.get(subject) != record:
                await self.write(record)
        return list(self._held.values())

    async def wait_for_turn(self) -> None:
        """Until nobody else writes. The next write succeeds only if that is still so."""
        await self._streams.ensure(POLICY)
        due_at = 0.0
        while True:
            sequence = await self._streams.last_sequence(POLICY)
            if sequence != self._sequence:
                self._sequence, due_at = sequence, time.monotonic() + _TERM_SECONDS
            found = await self._streams.last(POLICY, _LEADER)
            if found and decode(found[1]) != Leader(self._name):
                self._held.clear()
            if (
                not found
                or decode(found[1]) in (Leader(""), Leader(self._name))
                or time.monotonic() >= due_at
            ):
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def mark(self) -> None:
        """Become the writer, or show that this still is. With no `wait_for_turn` first, it deposes any other."""
        await self.write(Leader(self._name))

    async def step_down(self) -> None:
        await self.write(Leader(""))

    async def write(self, record: Record | Leader) -> None:
        began = time.monotonic()
        self._sequence = await self._bus.store(
            _subject(record), encode(record), after=self._sequence, timeout=3
        )
        self.written_at = began
        if not isinstance(record, Leader):
            self._held[_subject(record)] = record

    async def drop(self, record: Record) -> None:
        self._held.pop(_subject(record), None)
        await self._streams.drop_subject(POLICY, _subject(record))
