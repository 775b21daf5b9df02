"""A nats-server under the supervisor."""

import asyncio
import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sublet import credentials, paths
from sublet.bus import accounts, brokers
from sublet.bus.connection import Bus, Fenced
from sublet.bus.session import stay_connected
from sublet.bus.streams import ROSTER, ROSTER_SUBJECT, Streams
from sublet.contracts.access import BrokerSettings, Credentials, Roster
from sublet.contracts.base import encode
from sublet.errors import SubletError
from sublet.service import pause
from sublet_cli import output
from sublet_cli.cluster.supervisor import Child

ANY_PORT = -1
_ROOM_TO_RESTART_BYTES = 4 * 2**20


class Broker(Child):
    def __init__(
        self,
        program: Path,
        settings: BrokerSettings,
        roster: Roster,
        folder: Path,
        store: Path,
        log: Path | None,
    ) -> None:
        super().__init__("nats", log)
        self.settings = settings
        # A personal cluster's first start takes any free port if it has to. After that, everyone knows the port.
        self.may_move = False
        # Whether its first start goes on without acknowledged jobs that the store has lost.
        self.accept_loss = False
        self._program = program
        self._roster = roster
        self._folder = folder
        self._store = store

    @property
    def hub(self) -> Credentials:
        """For this server alone."""
        host = "127.0.0.1" if self.settings.listen == "0.0.0.0" else self.settings.listen
        return replace(self.settings.hub, urls=(f"nats://{host}:{self.settings.port}",))

    async def start(self) -> None:
        for port in dict.fromkeys([self.settings.port, ANY_PORT] if self.may_move else [self.settings.port]):
            if await self._listen_on(port):
                self.may_move = False
                return
        raise SubletError(await self.last_words())

    async def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines() if self.log else []
        return f"nats-server did not start: {f'{lines[-1]}; see {self.log}' if lines else 'its log says why'}"

    async def mind_storage(self) -> None:
        """When its disk fills, the server turns JetStream off for good. Restart it once there is room."""

        async def watch(bus: Bus) -> None:
            while True:
                await asyncio.sleep(2)
                off = any(
                    it.name == self.settings.name and not it.storing for it in await brokers.survey(bus)
                )
                if off and shutil.disk_usage(self._store).free > _ROOM_TO_RESTART_BYTES:
                    output.note("the broker stopped storing, and its disk has room again")
                    await self.stop()

        await stay_connected(self.hub, "broker's minder", watch, quietly=True)

    async def follow_roster(self, kept: Path) -> None:
        """Keep this server's accounts as the fleet's roster has them. The first broker up supplies it."""

        async def follow(bus: Bus) -> None:
            streams, changed = Streams(bus), asyncio.Event()
            await streams.create_roster()
            await bus.subscribe(ROSTER_SUBJECT, lambda _: changed.set())
            while True:
                last = await streams.last(ROSTER, ROSTER_SUBJECT)
                if last is None:
                    with suppress(Fenced):
                        await bus.store(ROSTER_SUBJECT, encode(self._roster), after=0)
                elif (roster := msgspec.json.decode(last[1], type=Roster)).revision > self._roster.revision:
                    with suppress(OSError):  # a full disk: try again
                        await self._adopt(roster, kept)
                await pause(changed, 2)

        await stay_connected(self.hub, "broker's roster", follow, quietly=True)

    async def _adopt(self, roster: Roster, kept: Path) -> None:
        credentials.write(kept, roster)
        self._write_config(self.settings, roster)
        # A new account's imports work only after a second reload.
        for _ in range(2):
            self.signal(signal.SIGHUP)
            await asyncio.sleep(0.3)
        self._roster = roster

    def _write_config(self, settings: BrokerSettings, roster: Roster) -> None:
        paths.write_atomically(
            self._store / "nats.conf", accounts.render(settings, roster.members, self._folder, self._store)
        )

    async def _listen_on(self, port: int) -> bool:
        try:
            self._write_config(replace(self.settings, port=port), self._roster)
            for old in self._store.glob("*.ports"):
                old.unlink()
        except OSError as error:
            raise SubletError(f"cannot write in {self._store}: {error.strerror}; make room there") from None
        config = self._store / "nats.conf"
        process = await self.spawn(
            [str(self._program), "-c", str(config), "--ports_file_dir", str(self._store)]
        )
        # It writes this file once it listens. Connecting would not tell it from another program.
        while process.returncode is None:
            with suppress(StopIteration, OSError, ValueError, KeyError):
                if port == ANY_PORT:
                    port = int(
                        json.loads(next(self._store.glob("*.ports")).read_bytes())["nats"][0].rpartition(":")[
                            2
                        ]
                    )
                next(self._store.glob("*.ports"))
                self.settings = replace(self.settings, port=port)
                self._write_config(self.settings, self._roster)
                return True
            await asyncio.sleep(0.01)
        return False
