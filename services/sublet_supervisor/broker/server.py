"""Starting, configuring, watching and stopping a nats-server."""

import asyncio
import json
import shutil
import signal
import threading
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from sublet.bus import server_config, server_info, submission_relay
from sublet.bus.connection import Bus
from sublet.bus.reconnect import connected, stay_connected
from sublet.contracts.credentials import BrokerSettings, Credentials, Member, Roster
from sublet.errors import SubletError
from sublet.host import paths
from sublet.host.event_loop import first_of, in_thread, pause
from sublet_supervisor.broker import disk_space
from sublet_supervisor.broker.replica_store import ReplicaStore
from sublet_supervisor.broker.single_store import SingleStore
from sublet_supervisor.supervisor import Child, say
from sublet_supervisor.write_failures import WriteFailures

ANY_PORT = -1
_ROOM_TO_RESTART_BYTES = 4 * 2**20
_CHECK_SECONDS = 1.0
_ANSWER_SECONDS = 3.0
# Now and then a nats-server 2.10 starts in a state where it hears the others, but they never hear it. It then holds no
# vote, and a new fleet cannot make its streams. This is longer than two elections.
_UNHEARD_SECONDS = 20.0


def _hub_of(settings: BrokerSettings) -> Credentials:
    host = "127.0.0.1" if settings.listen == "0.0.0.0" else settings.listen
    return replace(settings.hub, urls=(f"nats://{host}:{settings.port}",))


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
        # Whether it may take another port if its own is in use. Only the first start of `sublet up` may.
        self.may_move = False
        # Whether it starts although the store has lost acknowledged jobs. A single broker does so when it is
        # restarted, since the running scheduler has those jobs in memory.
        self.accept_loss = False
        self._program = program
        self._members = roster.members
        self._folder = folder
        self._store = (
            ReplicaStore(store, folder, settings.hub) if settings.routes else SingleStore(store, folder)
        )
        self._relay: asyncio.Task[None] | None = None
        self._heard_at = 0.0
        self._stopping = asyncio.Lock()
        self._writing = threading.Lock()
        self._write_failures = WriteFailures()
        if isinstance(self._store, ReplicaStore):
            self.read_log = partial(self._kill_if_failed, self._store)

    @property
    def hub(self) -> Credentials:
        """The hub account's credentials, with this server as the only address."""
        return _hub_of(self.settings)

    async def start(self) -> None:
        async with self._stopping:  # the server has exited, but its marks may not be final yet
            pass
        if self._relay:
            self._relay.cancel()
        if isinstance(self._store, SingleStore):
            await self._check(self._store)
        else:
            await self.log_written()
            await self._store.check(self.accept_loss)
        await self._store.before_start()
        port = await self._listen(await in_thread(self._write_config), self.settings.port)
        if port is None and self.may_move:
            self.settings = replace(self.settings, port=ANY_PORT)
            port = await self._listen(await in_thread(self._write_config), ANY_PORT)
        if port is None:
            raise SubletError(await self.exit_message())
        self.settings = replace(self.settings, port=port)
        self.may_move, self.accept_loss = False, isinstance(self._store, SingleStore)
        await self._start_relay()
        await self._keep_config()

    async def stop(self) -> None:
        async with self._stopping, AsyncExitStack() as until_stopped:
            was_serving = self.ready and self.process and self.process.returncode is None
            if was_serving:
                self.signal(signal.SIGCONT)
                with suppress(TimeoutError, SubletError, OSError):
                    async with asyncio.timeout(_ANSWER_SECONDS):
                        bus = await until_stopped.enter_async_context(
                            connected(self.hub, "broker's last check")
                        )
                        if self._is_storing(await server_info.survey(bus)):
                            await self._store.before_stop(bus)
            await super().stop()
            if was_serving:
                with suppress(TimeoutError, OSError):
                    await asyncio.wait_for(self._store.after_stop(), _ANSWER_SECONDS)

    async def exit_message(self) -> str:
        await self.log_written()
        lines = []
        with suppress(OSError):
            lines = self.log.read_text(errors="replace").splitlines() if self.log else []
        return f"nats-server did not start: {f'{lines[-1]}; see {self.log}' if lines else 'its log says why'}"

    async def watch_storage(self) -> None:
        """Keep the broker's own files written, and restart the server when it has failed, or its store is damaged."""
        restart = asyncio.Event()

        async def watch(bus: Bus) -> None:
            self._heard_at = time.monotonic()
            while True:
                await self._keep_config()
                if isinstance(self._store, ReplicaStore):
                    await self._store.keep_links()
                if (cause := await self._why_restart(bus)) and self._has_room():
                    say(f"{cause}; restarting the broker")
                    restart.set()
                await asyncio.sleep(_CHECK_SECONDS)

        while True:
            await first_of(stay_connected(self.hub, "broker's watcher", watch, quietly=True), restart.wait())
            restart.clear()
            await self.stop()

    async def admit(self, members: tuple[Member, ...]) -> None:
        """Change who may connect."""
        self._members = members
        await in_thread(self._write_config)
        # A new account's imports work only after a second reload.
        for _ in range(2):
            self.signal(signal.SIGHUP)
            await asyncio.sleep(0.3)

    def _kill_if_failed(self, store: ReplicaStore, log: bytes) -> None:
        """If a replica that has lost something were elected, the others would drop their copies for its own."""
        if store.has_failed(log):
            self.signal(signal.SIGKILL)

    async def _why_restart(self, bus: Bus) -> str | None:
        brokers = await server_info.survey(bus)
        if not self._is_storing(brokers):
            return "the broker stopped storing after a failed write, and its disk has room"
        # Cut off from both others, it has nobody to be heard by.
        if len(brokers) < 2 or all(it.heard for it in brokers if it.name == self.settings.name):
            self._heard_at = time.monotonic()
        elif time.monotonic() - self._heard_at > _UNHEARD_SECONDS:
            return "the broker reaches the others, but takes no part in their cluster"
        with suppress(SubletError, OSError):
            if damaged := await self._store.find_damage(bus):
                return f"{damaged} is damaged"
        return None

    def _is_storing(self, brokers: list[server_info.BrokerInfo]) -> bool:
        """False after a failed write. What the server then reports of its streams cannot be trusted."""
        return all(it.storing for it in brokers if it.name == self.settings.name)

    def _has_room(self) -> bool:
        """Whether the disk has the room that the server needs to start again."""
        try:
            return shutil.disk_usage(self._store.path).free > _ROOM_TO_RESTART_BYTES
        except OSError:
            return False

    async def _check(self, store: SingleStore) -> None:
        """Check the store on a private server, so that nothing is acknowledged until it is known to be sound."""
        if (check := await store.prepare_check()) is None:
            return
        private = replace(self.settings, listen="127.0.0.1", port=ANY_PORT, hub=replace(self.hub, ca=None))
        config = await in_thread(partial(self._write, "check.conf", private, ()))
        try:
            if (port := await self._listen(config, ANY_PORT)) is None:
                raise SubletError(await self.exit_message())
            async with connected(_hub_of(replace(private, port=port)), "store check") as bus:
                await store.settle(check, bus, self.accept_loss)
        finally:
            await super().stop()
            await in_thread(partial(config.unlink, missing_ok=True))

    async def _start_relay(self) -> None:
        started = asyncio.Event()

        async def session(bus: Bus) -> None:
            version = bus.nats.connected_server_version
            self.version = f"{version.major}.{version.minor}.{version.patch}"
            await submission_relay.start(bus, self.settings.name, self.settings.hub.password or "")
            await disk_space.answer_for(bus, self._store.path)
            started.set()
            await asyncio.Future()

        self._relay = asyncio.create_task(stay_connected(self.hub, "relay", session, quietly=True))
        await pause(started, _ANSWER_SECONDS)

    async def _keep_config(self) -> None:
        with self._write_failures.reported():
            await in_thread(self._write_config)

    def _write_config(self) -> Path:
        with self._writing:
            return self._write("nats.conf", self.settings, self._members)

    def _write(self, name: str, settings: BrokerSettings, members: tuple[Member, ...]) -> Path:
        file = self._store.path / name
        text = server_config.render(settings, members, self._folder, self._store.path)
        with suppress(OSError):
            if file.read_bytes() == text:
                return file
        try:
            self._store.path.mkdir(0o700, parents=True, exist_ok=True)
            paths.write_atomically(file, text)
        except OSError as error:
            raise SubletError(f"cannot write {file}: {error.strerror}") from None
        return file

    async def _listen(self, config: Path, port: int) -> int | None:
        """Start the server, and return the port that it took. None if it exited."""
        folder = config.parent
        for old in folder.glob("*.ports"):
            await in_thread(partial(old.unlink, missing_ok=True))
        process = await self.spawn([str(self._program), "-c", str(config), "--ports_file_dir", str(folder)])
        # The server writes this file once it listens. A test connection might reach another program instead.
        while process.returncode is None:
            with suppress(StopIteration, OSError, ValueError, KeyError):
                text = next(folder.glob("*.ports")).read_bytes()
                return int(json.loads(text)["nats"][0].rpartition(":")[2]) if port == ANY_PORT else port
            await asyncio.sleep(0.01)
        return None
