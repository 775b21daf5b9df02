"""Keeps a broker's accounts in step with the fleet's roster of users and nodes."""

import asyncio
from contextlib import suppress
from pathlib import Path

from sublet.auth import credentials
from sublet.bus.connection import Bus, Fenced
from sublet.bus.reconnect import stay_connected
from sublet.bus.streams import ROSTER, ROSTER_SUBJECT, Streams
from sublet.contracts.base import encode
from sublet.contracts.credentials import Roster
from sublet.contracts.stored import decode_stored
from sublet.host.event_loop import pause
from sublet.host.paths import ROSTER_FILE
from sublet.host.state_file import SetAside, StateFile
from sublet_supervisor.broker.server import Broker
from sublet_supervisor.supervisor import say
from sublet_supervisor.write_failures import WriteFailures

_CHECK_SECONDS = 2
_LOST_ROSTER = Roster((), revision=-1)


class RosterFollower:
    """The roster is in a stream and in each broker's own file, and either is made again from the other."""

    def __init__(self, folder: Path, store: Path) -> None:
        self._first_file = folder / ROSTER_FILE
        # The broker's folder may be read-only, so the roster as it changes is kept with the data.
        self._kept = StateFile(
            store / ROSTER_FILE, Roster, SetAside("the roster is taken from the fleet"), indented=True
        )
        self._write_failures = WriteFailures()
        # In a store that has been used, the first roster could let in somebody who has since been removed.
        is_new = not (store / "jetstream").exists()
        self.roster = self._kept.read() or (self._first() if is_new else _LOST_ROSTER)

    async def follow(self, broker: Broker) -> None:
        async def session(bus: Bus) -> None:
            changed = asyncio.Event()
            await Streams(bus).ensure(ROSTER)
            await bus.subscribe(ROSTER_SUBJECT, lambda _: changed.set())
            while True:
                newest = await self._newest(bus)
                with self._write_failures.reported():
                    await self._kept.save(newest)
                    if newest != self.roster:
                        await broker.admit(newest.members)
                        self.roster = newest
                await pause(changed, _CHECK_SECONDS)

        await stay_connected(broker.hub, "broker's roster", session, quietly=True)

    def _first(self) -> Roster:
        return credentials.read(self._first_file, Roster)

    async def _newest(self, bus: Bus) -> Roster:
        """The roster in the stream. If this broker's own copy is newer, that is stored there and returned."""
        streams = Streams(bus)
        sequence = await streams.last_sequence(ROSTER)
        last = await streams.last(ROSTER, ROSTER_SUBJECT)
        stored = decode_stored(last[1], Roster, "the fleet's roster") if last else None
        if stored and stored.revision >= self.roster.revision:
            return stored
        own = self.roster
        if own is _LOST_ROSTER:
            own = self._first()
            say(
                f"{self._kept.path} and the fleet's roster are both lost; users and nodes are again as in {self._first_file}"
            )
        with suppress(Fenced):
            await bus.store(ROSTER_SUBJECT, encode(own), after=sequence)
        return own
