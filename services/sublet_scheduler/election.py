"""Who leads: whoever writes the journal.

The leader writes at least every `HEARTBEAT_SECONDS`. A standby that sees no new record for
`TERM_SECONDS`, by its own clock, writes the next one, and the journal's fence lets only one succeed.
A leader acts only just after a write, so one that was frozen or cut off learns first that it is deposed.
"""

import asyncio
import time

from sublet.bus.streams import JOURNAL, JOURNAL_SUBJECT, Streams
from sublet.journal import decode_batch

HEARTBEAT_SECONDS = 1.0
TERM_SECONDS = 6.0
_POLL_SECONDS = 0.25


class Standby:
    """It outlives connections, so that time spent finding another broker counts as time watched."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._sequence = 0
        self._leader = ""
        self._due_at = 0.0
        self._looked_at: float | None = None

    async def wait_for_turn(self, streams: Streams) -> int:
        """Returns the last sequence number of the journal, which the new term must follow."""
        while True:
            asked_at = time.monotonic()
            last = await streams.last(JOURNAL, JOURNAL_SUBJECT)
            if last is None:
                return 0
            sequence, data = last
            if sequence != self._sequence:
                # After an outage of the brokers, the record may be as old as the look before it.
                written_after = self._looked_at or asked_at
                self._due_at = max(written_after + TERM_SECONDS, time.monotonic() + 2 * HEARTBEAT_SECONDS)
                self._sequence, self._leader = sequence, decode_batch(data, sequence).leader
            self._looked_at = asked_at
            if self._leader in ("", self.name) or asked_at >= self._due_at:
                self._looked_at = None
                return sequence
            await asyncio.sleep(_POLL_SECONDS)
