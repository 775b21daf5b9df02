"""The warden process. Reporting and enforcing each have a loop, and neither waits for the other or the broker."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from prometheus_client import REGISTRY

from sublet.bus.connection import Bus
from sublet.bus.limits_feed import Entry, follow_limits
from sublet.bus.reconnect import stay_connected
from sublet.config.schema import Config
from sublet.contracts import subjects
from sublet.contracts.usage import HostUsage
from sublet.daemon.main import Context
from sublet.errors import SubletError
from sublet.host.event_loop import first_of, pause
from sublet_warden import host_scan, saved_limits, usage
from sublet_warden.enforcer import Enforcer
from sublet_warden.gpu_users import GpuUsers
from sublet_warden.slices import Slices
from sublet_warden.telemetry import Metrics
from sublet_warden.user_lookup import UserLookup

log = logging.getLogger(__name__)

_T = TypeVar("_T")

# The longest that a changed value goes uncorrected, or a limit stays on a user who has just become an owner.
_RECONCILE_SECONDS = 2.0
_LONGEST_INTERVAL_SECONDS = 86400
_RETRY_SECONDS = 0.5


async def _retry_until_readable(work: Callable[[], _T]) -> _T:
    """Run one round in a thread. A round that cannot read the host is skipped, and soon run again."""
    logged_errno = None
    while True:
        try:
            return await asyncio.to_thread(work)
        except OSError as error:
            if error.errno != logged_errno:
                log.warning("cannot read this host; trying again", extra={"error": str(error)})
            logged_errno = error.errno
        await asyncio.sleep(_RETRY_SECONDS)


class Warden:
    def __init__(self, config: Config) -> None:
        settings, folder = config.warden, config.node.directory
        self.metrics = Metrics(config.node.name)
        self._config = config
        self._slices = Slices(settings.root, settings.min_uid)
        self._accounts = UserLookup()
        store_folder = settings.directory or saved_limits.usual_folder(folder)
        store = saved_limits.SavedLimits(store_folder, settings.root)
        self._enforcer = Enforcer(self._slices, self._accounts, GpuUsers(folder), store, settings)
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
        scan = partial(host_scan.scan, self._slices, self._accounts, GpuUsers(config.node.directory))
        last = await _retry_until_readable(scan)
        while True:
            # Sleep for at least half an interval, even on a host so crowded that a scan takes a whole one.
            interval = config.warden.interval
            await asyncio.sleep(max(last.clock + interval - saved_limits.now().clock, interval / 2))
            latest = await _retry_until_readable(scan)
            report = HostUsage(
                interval_seconds=min(latest.clock - last.clock, _LONGEST_INTERVAL_SECONDS),
                users=usage.between(last, latest, config.harvest.idle_utilization_pct),
                enforcing=config.warden.enforce,
                applied=self._enforcer.applied,
            )
            last = latest
            self.metrics.update(report)
            if self._bus:
                with suppress(SubletError):  # the session ends by itself, and says why
                    await self._bus.publish(subjects.usage(config.node.name), usage.encoded(report))

    async def keep_enforcing(self, stopping: asyncio.Event) -> None:
        """Enforce until stopped, and then lift every limit, since nothing would end one before the next start."""
        while not stopping.is_set():
            await _retry_until_readable(self._reconcile)
            left = (self._enforcer.next_end or math.inf) - saved_limits.now().clock
            seconds = max(min(self._config.warden.interval, _RECONCILE_SECONDS, left), 0)
            await first_of(pause(self._wake, seconds), stopping.wait())
        await _retry_until_readable(self._enforcer.lift_all)

    def _reconcile(self) -> None:
        while self._heard:
            self._enforcer.take(*self._heard.pop(0))
        self._enforcer.reconcile()

    def _on_limits(self, entry: Entry | None) -> None:
        self._heard.append((entry, saved_limits.now().clock))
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
