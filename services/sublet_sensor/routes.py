"""The sensor's desk for requests about health: on a socket for the node's own user, and on the bus for admins."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from sublet.bus.connection import Bus, Incoming
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.gpus import Gpu
from sublet.contracts.health_api import (
    GetGpuUse,
    GetHealth,
    GpuUse,
    NodeHealth,
    PulseProgress,
    RequestPulse,
    SensorReply,
    SensorRequest,
)
from sublet.contracts.owner_api import Denied
from sublet.errors import SubletError
from sublet.host import paths
from sublet.host.event_loop import now
from sublet.host.unix_listener import FolderListener
from sublet_sensor.health.node_health import HealthTracker
from sublet_sensor.health.saved_health import SavedHealth
from sublet_sensor.publisher import within_a_message

if TYPE_CHECKING:
    from sublet.config.schema import Config

_decode = msgspec.json.Decoder(SensorRequest).decode
_decode_here = msgspec.json.Decoder(SensorRequest | GetGpuUse).decode


class Routes:
    def __init__(
        self,
        config: Config,
        tracker: HealthTracker,
        store: SavedHealth,
        gpus: Callable[[], tuple[Gpu, ...]],
        advance: Callable[[], None],
        use: Callable[[], GpuUse],
    ) -> None:
        self._use = use
        self._config = config
        self._tracker = tracker
        self._store = store
        self._gpus = gpus
        self._advance = advance
        self._talks: set[asyncio.Task[None]] = set()
        self._listener = FolderListener(
            config.node.directory, paths.HEALTH_SOCKET, 0o600, self._on_connection
        )

    async def serve_here(self) -> None:
        await self._listener.keep_in_place()

    def _on_connection(self, sock: socket.socket) -> None:
        self._talks.add(talk := asyncio.create_task(self._talk(sock)))
        talk.add_done_callback(self._talks.discard)

    async def _talk(self, sock: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=sock)
        # It hung up, or its line has no end, or the sensor is stopping.
        with suppress(OSError, ValueError, RuntimeError, asyncio.CancelledError):
            while line := await reader.readline():
                writer.write(encode(await self._answer(line, local=True)) + b"\n")
                await writer.drain()
        writer.close()

    async def session(self, bus: Bus) -> None:
        requests: asyncio.Queue[Incoming] = asyncio.Queue()
        await bus.subscribe(subjects.sensor(self._config.node.name), requests.put_nowait)
        while message := await requests.get():
            reply = await self._answer(message.data, local=False)
            if isinstance(reply, PulseProgress) and reply.pulse:
                reply = PulseProgress(within_a_message(reply.pulse))
            if message.reply:
                await bus.publish(message.reply, encode(reply))

    async def _answer(self, line: bytes, local: bool) -> SensorReply | GpuUse:
        config = self._config
        try:
            request = (_decode_here if local else _decode)(line)
        except DECODE_ERRORS as error:
            return Denied(f"the node did not understand the request: {error}")
        if isinstance(request, GetGpuUse):
            return self._use()
        if isinstance(request, RequestPulse) and not (local or config.pulses):
            return Denied(
                f"{config.node.name} runs no pulses; set health.pulse there, or run sublet pulse on it"
            )
        if not self._tracker.checked:
            self._advance()
        checked = self._tracker.checked
        if not isinstance(request, GetHealth):
            if not checked:
                await asyncio.sleep(0.02)
                return await self._answer(line, local)
            reply = self._tracker.ask(request, now())
            self._advance()
            if reply:
                return reply
            try:
                await self._store.save(self._tracker.kept)
            except SubletError as error:
                return Denied(f"it is in force, but would not survive a restart: {error}")
        return NodeHealth(self._gpus(), config.pulses, config.health.mode == "enforce", checked)
