"""Who leads: whoever writes the journal.

The leader writes at least every `HEARTBEAT_SECONDS`. A standby that sees no new record for
`TERM_SECONDS`, by its own clock, writes the next one, and the journal's fence lets only one succeed.
A leader acts only just after a write, so one that was frozen or cut off learns first that it is deposed.

A long journal takes seconds to read, so a standby starts on it as soon as two heartbeats are missed. It is then
ready when it first writes, and is not itself taken for dead.
"""

import asyncio
import time

from sublet.bus.streams import JOURNAL, JOURNAL_SUBJECT, Streams
from sublet.contracts.journal import Head
from sublet_scheduler.journal import decode

HEARTBEAT_SECONDS = 1.0
TERM_SECONDS = 6.0
_POLL_SECONDS = 0.25


class Standby:
    """It outlives connections, so that time spent finding another broker counts as time watched."""

    def __init__(self, name: str) -> None:
        self.name = name
        # Who was last known to write. It is kept if the journal vanishes, since that one has the jobs in memory.
        self.leader = ""
        self._sequence = 0
        self._doubt_at = self._due_at = 0.0
        self._looked_at: float | None = None

    @property
    def _vacant(self) -> bool:
        return self.leader in ("", self.name)

    async def wait_for_doubt(self, streams: Streams) -> None:
        while (await self._look(streams)) < self._doubt_at and not self._vacant:
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_for_turn(self, streams: Streams) -> bool:
        """After `wait_for_doubt`. False if somebody has written since."""
        doubted = self._sequence
        while True:
            asked_at = await self._look(streams)
            if self._sequence != doubted:
                return False
            if self._vacant or asked_at >= self._due_at:
                self._looked_at, self._sequence, self.leader = None, -1, self.name
                return True
            await asyncio.sleep(_POLL_SECONDS)

    async def _look(self, streams: Streams) -> float:
        """Returns when it asked."""
        asked_at = time.monotonic()
        sequence, data = await streams.last(JOURNAL, JOURNAL_SUBJECT) or (0, b"")
        if sequence != self._sequence:
            self._doubt_at = time.monotonic() + 2 * HEARTBEAT_SECONDS
            # After an outage of the brokers, the record may be as old as the look before it.
            self._due_at = max((self._looked_at or asked_at) + TERM_SECONDS, self._doubt_at)
            self.leader = decode(data, sequence, Head).leader if sequence else self.leader
            self._sequence = sequence
        self._looked_at = asked_at
        return asked_at
