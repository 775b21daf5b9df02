"""The storage service's process. It serves while the scheduler beside it leads, so one serves at a time."""

import asyncio
import logging
import time
from contextlib import suppress

from prometheus_client import Gauge

from sublet.bus.connection import Bus, Incoming
from sublet.bus.reconnect import stay_connected
from sublet.contracts import storage, subjects
from sublet.daemon.main import Context
from sublet.errors import SubletError
from sublet.host.event_loop import first_of, pause
from sublet_storage.routes import Routes, ask_scheduler
from sublet_storage.stores import fleet_stores
from sublet_storage.stores.fleet_stores import FleetStores

log = logging.getLogger(__name__)

_STORED = Gauge("sublet_stored_bytes", "The bytes that each user's files take in the store.", ["user"])

_LEADER_SECONDS = 5
_SWEEP_SECONDS = 30
_LIST_SECONDS = 3600
# Sweeping rests this many times as long as it took, and at least a second.
_SWEEP_REST = 4


class StorageService:
    def __init__(self, context: Context, bus: Bus) -> None:
        self._context = context
        self._bus = bus
        self._new_leader = asyncio.Event()
        self._sweep_due = asyncio.Event()
        self._routes: Routes | None = None

    async def run(self) -> None:
        await self._bus.subscribe(subjects.STORAGE_LEADER, lambda _: self._new_leader.set())
        await self._bus.subscribe(subjects.STORAGE_UNWANTED, self._on_unwanted)
        while True:
            leader = await self._leader()
            if leader and leader.supervisor_id == self._context.supervisor_id:
                await first_of(self._serve(leader), self._wait_for_other_than(leader.epoch))
            else:
                await pause(self._new_leader, _LEADER_SECONDS)

    async def _leader(self) -> storage.Leader | None:
        with suppress(SubletError):
            return await ask_scheduler(self._bus, storage.GetLeader())
        return None

    async def _wait_for_other_than(self, epoch: int) -> None:
        while True:
            await pause(self._new_leader, _LEADER_SECONDS)
            if not ((leader := await self._leader()) and leader.epoch == epoch):
                return

    async def _serve(self, leader: storage.Leader) -> None:
        config = self._context.config
        record = await fleet_stores.write_record(self._bus, config.storage.url, leader.store_id)
        stores = FleetStores(self._bus, record)
        routes = self._routes = Routes(self._bus, config, stores, leader.epoch, self._context.personal)
        try:
            await first_of(routes.serve(), self._keep_sweeping(routes))
        finally:
            _STORED.clear()

    def _on_unwanted(self, message: Incoming) -> None:
        if self._routes and (held := self._routes.users.get(message.data.decode())):
            held.sweep_due = True
        self._sweep_due.set()

    async def _keep_sweeping(self, routes: Routes) -> None:
        listed_at, last_problem = time.monotonic(), ""
        while True:
            began = time.monotonic()
            try:
                again = began - listed_at > _LIST_SECONDS
                await routes.list_store(again)
                listed_at = began if again else listed_at
                for user, held in list(routes.users.items()):
                    if held.sweep_due or held.has_offers:
                        await held.sweep()
                    _STORED.labels(user).set(held.used_bytes)
                last_problem = ""
            except SubletError as error:
                if str(error) != last_problem:
                    log.warning("cannot remove unwanted files", extra={"error": (last_problem := str(error))})
            await asyncio.sleep(max((time.monotonic() - began) * _SWEEP_REST, 1))
            await pause(self._sweep_due, _SWEEP_SECONDS)


async def serve(context: Context) -> None:
    fleet_stores.check_url(context.config.storage.url)
    context.ready()
    await first_of(
        stay_connected(context.credentials, "storage", lambda bus: StorageService(context, bus).run()),
        context.stopping.wait(),
    )
