"""Serves requests about health: on a socket for the node's own user, and on the bus for admins."""

import asyncio
from collections.abc import Callable

from sublet.bus.connection import Bus
from sublet.config.schema import Config
from sublet.contracts import subjects
from sublet.contracts.gpus import Gpu
from sublet.contracts.health_api import (
    ClearQuarantine,
    GetGpuUse,
    GetHealth,
    GpuUse,
    NodeHealth,
    PulseProgress,
    RequestPulse,
    SetQuarantine,
)
from sublet.contracts.owner_api import Denied
from sublet.daemon.rpc import Limits, Router, as_denied
from sublet.errors import SubletError
from sublet.host import paths
from sublet.host.event_loop import now
from sublet.host.unix_listener import FolderListener
from sublet_sensor.health.node_health import HealthTracker
from sublet_sensor.health.saved_health import SavedHealth
from sublet_sensor.publisher import fit_in_message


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
        self._config = config
        self._tracker = tracker
        self._store = store
        self._gpus = gpus
        self._advance = advance
        self._shared_routes = [
            GetHealth.route(self._health),
            SetQuarantine.route(self._quarantine),
            ClearQuarantine.route(self._quarantine),
        ]
        routes = [*self._shared_routes, RequestPulse.route(self._pulse), GetGpuUse.route(lambda *_: use())]
        self.router = Router("the node", routes, refusal=as_denied)
        self.listener = FolderListener(
            config.node.directory, paths.HEALTH_SOCKET, 0o600, self.router.serve_connection
        )

    async def session(self, bus: Bus) -> None:
        routes = [*self._shared_routes, RequestPulse.route(self._pulse_for_admin)]
        router = Router("the node", routes, Limits(at_once=1), refusal=as_denied)
        await router.serve_bus(bus, admins=subjects.sensor(self._config.node.name))

    def _health(self, *_: object) -> NodeHealth:
        checked, config = self._checked(), self._config
        return NodeHealth(self._gpus(), config.pulses, config.health.mode == "enforce", checked)

    async def _quarantine(self, _: object, request: SetQuarantine | ClearQuarantine) -> NodeHealth | Denied:
        if isinstance(denied := await self._tell_tracker(request), Denied):
            return denied
        try:
            await self._store.save(self._tracker.kept)
        except SubletError as error:
            return Denied(f"it is in force, but would not survive a restart: {error}")
        return self._health()

    async def _pulse(self, _: object, request: RequestPulse) -> PulseProgress | Denied:
        return await self._tell_tracker(request) or PulseProgress()

    async def _pulse_for_admin(self, _: object, request: RequestPulse) -> PulseProgress | Denied:
        if not self._config.pulses:
            name = self._config.node.name
            return Denied(f"{name} runs no pulses; set health.pulse there, or run sublet pulse on it")
        reply = await self._pulse(_, request)
        if isinstance(reply, PulseProgress) and reply.pulse:
            return PulseProgress(fit_in_message(reply.pulse))
        return reply

    def _checked(self) -> bool:
        if not self._tracker.checked:
            self._advance()
        return self._tracker.checked

    async def _tell_tracker(
        self, request: RequestPulse | SetQuarantine | ClearQuarantine
    ) -> PulseProgress | Denied | None:
        while not self._checked():
            await asyncio.sleep(0.02)
        reply = self._tracker.handle(request, now())
        self._advance()
        return reply
