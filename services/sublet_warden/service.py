"""The warden's shell. Reporting and enforcing each have a loop, and neither waits for the other or the broker."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from prometheus_client import REGISTRY

from sublet.bus.connection import Bus
from sublet.bus.limits import Entry, follow_limits
from sublet.bus.session import stay_connected
from sublet.config import Config
from sublet.contracts import subjects
from sublet.contracts.usage import HostUsage
from sublet.errors import SubletError
from sublet.service import Context, first_of, pause
from sublet_warden import store, survey, usage
from sublet_warden.accounts import Accounts
from sublet_warden.enforcer import Enforcer
from sublet_warden.metrics import Metrics
from sublet_warden.node import Node
from sublet_warden.slices import Slices

log = logging.getLogger(__name__)

_T = TypeVar("_T")

# The longest that drift lasts, or a limit on a user who has just become an owner.
_RECONCILE_SECONDS = 2.0
_LONGEST_INTERVAL_SECONDS = 86400
_RETRY_SECONDS = 0.5


async def _once_readable(work: Callable[[], _T]) -> _T:
    """Run one round in a thread. A round that cannot read the host is skipped, and soon run again."""
    said = None
    while True:
        try:
            return await asyncio.to_thread(work)
        except OSError as error:
            if error.errno != said:
                log.warning("cannot read this host; trying again", extra={"error": str(error)})
            said = error.errno
        await asyncio.sleep(_RETRY_SECONDS)


class Warden:
    def __init__(self, config: Config) -> None:
        own, folder = config.warden, config.node.directory
        self.metrics = Metrics(config.node.name)
        self._config = config
        self._slices = Slices(own.root, own.min_uid)
        self._accounts = Accounts()
        kept = store.Store(own.directory or store.usual_folder(folder), own.root)
        self._enforcer = Enforcer(self._slices, self._accounts, Node(folder), kept, own)
        self._bus: Bus | None = None
        self._heard: list[tuple[Entry | None, float]] = []
        self._wake = asyncio.Event()

    async def session(self, bus: Bus) -> None:
        self._bus = bus
        try:
            await follow_limits(bus, self._config.node.name, self._on_limits)
        finally:
            self._bus = None

    async def keep_reporting(self) -> None:
        config = self._config
        look_around = partial(survey.look, self._slices, self._accounts, Node(config.node.directory))
        last = await _once_readable(look_around)
        while True:
            # On a host so crowded that a look takes the whole interval, the warden still rests.
            interval = config.warden.interval
            await asyncio.sleep(max(last.clock + interval - store.now().clock, interval / 2))
            look = await _once_readable(look_around)
            report = HostUsage(
                interval_seconds=min(look.clock - last.clock, _LONGEST_INTERVAL_SECONDS),
                users=usage.between(last, look, config.harvest.idle_utilization_pct),
                enforcing=config.warden.enforce,
                applied=self._enforcer.applied,
            )
            last = look
            self.metrics.show(report)
            if self._bus:
                with suppress(SubletError):  # the session ends by itself, and says why
                    await self._bus.publish(subjects.usage(config.node.name), usage.encoded(report))

    async def keep_enforcing(self, stopping: asyncio.Event) -> None:
        """Until it is stopped. Nothing would then end a limit, so each is lifted until the next start."""
        while not stopping.is_set():
            await _once_readable(self._reconcile)
            left = (self._enforcer.next_end or math.inf) - store.now().clock
            seconds = max(min(self._config.warden.interval, _RECONCILE_SECONDS, left), 0)
            await first_of(pause(self._wake, seconds), stopping.wait())
        await _once_readable(self._enforcer.lift_all)

    def _reconcile(self) -> None:
        while self._heard:
            self._enforcer.take(*self._heard.pop(0))
        self._enforcer.reconcile()

    def _on_limits(self, entry: Entry | None) -> None:
        self._heard.append((entry, store.now().clock))
        self._wake.set()


async def serve(context: Context) -> None:
    warden = Warden(context.config)
    REGISTRY.register(warden.metrics)
    context.ready()
    await first_of(
        warden.keep_enforcing(context.stopping),
        warden.keep_reporting(),
        stay_connected(context.credentials, f"warden {context.config.node.name}", warden.session),
    )
