"""The policy service's stored records: a stream with one subject for each, written by the leader."""

from contextlib import aclosing

from sublet.bus.connection import Bus
from sublet.bus.leader import FencedStream
from sublet.bus.streams import POLICY, POLICY_RECORDS, Streams
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.policies import Leader, PolicySet, Record, Tally, Violation
from sublet.contracts.stored import decode_stored
from sublet.contracts.subjects import token
from sublet.errors import SubletError

_LEADER_SUBJECT = f"{POLICY_RECORDS}.leader"


def decode(data: bytes) -> Record | Leader:
    try:
        record: Record | Leader = decode_stored(data, Record | Leader, "a policy record")
    except DECODE_ERRORS as error:
        raise SubletError(
            f"a policy record is damaged ({error}); restore a backup into a new cluster"
        ) from None
    return record


def _subject(record: Record) -> str:
    match record:
        case PolicySet():
            return f"{POLICY_RECORDS}.policies"
        case Violation():
            return f"{POLICY_RECORDS}.violation.{record.id}"
        case Tally():
            return f"{POLICY_RECORDS}.tally.{token(f'{record.policy}/{record.user}')}"


class RecordStore(FencedStream):
    heartbeat_seconds = 2.0
    term_seconds = 8.0

    def __init__(self, bus: Bus, writer: str, remembered: dict[str, Record] | None = None) -> None:
        super().__init__(bus, writer)
        self._streams = Streams(bus)
        # Each record by its subject, as this service last read or wrote it. It outlasts a term.
        self._remembered = {} if remembered is None else remembered

    async def last_write(self) -> tuple[int, str | None]:
        sequence = await self._streams.last_sequence(POLICY)
        found = await self._streams.last(POLICY, _LEADER_SUBJECT)
        record = found and decode(found[1])
        return sequence, record.name if isinstance(record, Leader) else None

    async def read(self) -> list[Record]:
        """Every record. The next write succeeds only if nobody has written since this began."""
        await self._streams.ensure(POLICY)
        self._sequence = await self._streams.last_sequence(POLICY)
        records: dict[str, Record] = {}
        async with aclosing(self._streams.read(POLICY, f"{POLICY_RECORDS}.>")) as messages:
            async for message in messages:
                if not isinstance(record := decode(message.data), Leader):
                    records[message.subject] = record
        return list(records.values())

    async def take_over(self, records: list[Record]) -> list[Record]:
        """Become the writer of the records just read, and write again any remembered one that the stream has lost."""
        await self.write_heartbeat()
        stored = {_subject(record): record for record in records}
        self._remembered.update(stored | self._remembered)
        for subject, record in list(self._remembered.items()):
            if stored.get(subject) != record:
                await self.write(record)
        return list(self._remembered.values())

    async def depose_leader(self) -> None:
        """Become the writer at once, whoever leads."""
        self._sequence = await self._bus.store(_LEADER_SUBJECT, encode(Leader(self._writer)))

    async def write_heartbeat(self) -> None:
        await self._store(_LEADER_SUBJECT, encode(Leader(self._writer)))

    async def write(self, record: Record) -> None:
        await self._store(_subject(record), encode(record))
        self._remembered[_subject(record)] = record

    async def drop(self, record: Record) -> None:
        self._remembered.pop(_subject(record), None)
        await self._streams.drop_subject(POLICY, _subject(record))
