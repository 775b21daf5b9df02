"""The executor's shell: it builds the parts, connects them, and keeps time.

Events from the peers go into `NodeState`. Its effects go through `EffectQueue` to each lease's `LeaseRunner`.
"""

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from sublet.bus.reconnect import stay_connected
from sublet.contracts import features
from sublet.contracts.control_api import RunningGuest, Tenancy
from sublet.contracts.leases import ExecutorStatus, LeaseCommand, Release, SetDrains, Start, UnreadableGrant
from sublet.daemon.main import Context, ask_for_time
from sublet.errors import SubletError
from sublet.host.event_loop import first_of, now, pause
from sublet.owner import markers
from sublet_executor import telemetry
from sublet_executor.core.lease import Kind, LeaseRules
from sublet_executor.core.node import NodeState
from sublet_executor.effect_queue import EffectQueue
from sublet_executor.gpu_locks import GpuLocks
from sublet_executor.guests.accounts import GuestAccounts
from sublet_executor.guests.keeper_pool import KeeperPool
from sublet_executor.guests.launch_plan import LaunchPlanner
from sublet_executor.guests.resource_limits import ResourceLimits
from sublet_executor.host_guard.guard import HostGuard
from sublet_executor.lease_runner import PREPARATION, LeaseSource
from sublet_executor.node_folder import NodeFolder, SavedDrains
from sublet_executor.peers.claim_table import ClaimTable
from sublet_executor.peers.control_socket import ControlSocket
from sublet_executor.peers.cuda_hold import CudaHold
from sublet_executor.peers.hold_claims import HoldClaims
from sublet_executor.peers.owners import Owners
from sublet_executor.peers.scheduler import Handlers, SchedulerLink
from sublet_executor.peers.sensor import SensorLink
from sublet_executor.peers.unrecorded_outcomes import UnrecordedOutcomes
from sublet_executor.relay.relays import Relays
from sublet_executor.workspace.caches import Caches
from sublet_executor.workspace.scratch import Scratch

_BUSY_TICK_SECONDS = 0.1
_IDLE_TICK_SECONDS = 1.0
_WIND_DOWN_SECONDS = 2.0


class Executor:
    """The executor's parts. The public ones are the `ExecutorParts` that runners share."""

    def __init__(self, context: Context) -> None:
        config = self._config = context.config
        harvest, folder = config.harvest, config.node.directory
        gpus = markers.SIMULATED if config.node.simulate else markers.REAL
        self.name, self.tracer = config.node.name, context.tracer
        on_a_bus = context.credentials is not None
        self.accounts = GuestAccounts(config, context.personal, on_a_bus, context.secret_files)
        self._folder = NodeFolder(config)
        self._caps = ResourceLimits(config.guests, context.personal)
        if (config.node.cores or 0) > (usable := self._caps.host_cores) and not config.node.simulate:
            raise SubletError(f"node.cores is over the {usable} that this process may use; lower it")

        rules = LeaseRules(
            lending=harvest.allow_exec,
            idle_window_seconds=harvest.idle_window,
            max_lease_ttl_seconds=harvest.max_lease_ttl,
            renew=harvest.renew,
            evict_grace_seconds=harvest.evict_grace,
            stop_grace_seconds=harvest.stop_grace,
            stuck_after_seconds=harvest.stuck_after,
            start_timeout_seconds=harvest.start_timeout,
            users=self.accounts.users,
            preparation=tuple(PREPARATION),
        )
        node = self.node = NodeState(rules, os.urandom(8).hex(), os.stat("/dev").st_dev, now())
        self._drains, self._unrecorded = SavedDrains(folder), UnrecordedOutcomes(folder)
        node.restore(self._unrecorded.outcomes, self._drains.load())
        telemetry.export_metrics(node)
        self._effects = EffectQueue(self)
        apply, notify = self._effects.apply, self._effects.notify

        self._gpu_locks, self._gpus_known = GpuLocks(), asyncio.Event()
        self.planner = LaunchPlanner(config, context.personal, node, self.accounts, self._caps)
        self._features = features.of_node(self.planner.has_apptainer)
        helpers: set[int] = set()
        self.scratch = Scratch(config, context.credentials, helpers) if rules.lending else None
        self.relays = Relays(context.credentials, helpers)
        self.caches = Caches(config, self.scratch.path) if self.scratch else None
        self._guard = guard = self.scratch and HostGuard(config, self.scratch.path, self, self._effects)
        if guard:
            self._effects.before_execute = guard.admit
        serve = guard.allocations.serve if guard and config.guests.min_free_disk != 0 else None
        idle = config.guests.cpu_priority == "idle"
        self.keepers = KeeperPool(folder, gpus, self._folder.cgroups, idle, serve, helpers)

        handlers = Handlers(
            status=self._status,
            command=self._on_command,
            training=lambda names, age_seconds: apply(node.training(names, age_seconds, now())),
            holds_outcome=self._effects.holds_outcome,
            gpus_known=self._gpus_known,
        )
        self.scheduler: SchedulerLink = SchedulerLink(config, self._unrecorded, handlers)
        self.sensor = SensorLink(folder, node, apply, self._effects.keeper_of, self._on_gpus_changed)
        real, guest_uids = not config.node.simulate, self.accounts.guest_uids
        claims = ClaimTable(
            folder, real, node, harvest.owners, guest_uids, self.keepers.is_guest, apply, notify
        )
        # Listen first, then look: a claim that could not connect has its markers already.
        self.owners = Owners(folder, gpus, node, claims, apply, notify)
        self.owners.tick()
        only_named, on_needless = harvest.cuda_hold == "named", self.scheduler.announce_needless
        self._hold_claims = HoldClaims(only_named, node, self.owners, on_needless)
        self.cuda_hold = CudaHold(
            config,
            context.holds_all_users or not context.personal,
            self._hold_claims,
            helpers,
            self.sensor.show_coverage,
        )
        announce = self.scheduler.announce_sample
        self._control = ControlSocket(
            folder, node, self.accounts, claims.accounts, apply, announce, self._tenancy
        )
        self.sources: Mapping[Kind, LeaseSource]
        self.sources = {"job": self.scheduler, "direct": self._control, "pulse": self.sensor}
        self._effects.start()

    async def keep_time(self) -> None:
        while True:
            self._effects.got_busy.clear()
            if self.node.is_busy:
                await asyncio.sleep(_BUSY_TICK_SECONDS)
            else:
                await pause(self._effects.got_busy, _IDLE_TICK_SECONDS)
            self.sensor.catch_up()  # if this process was stalled, the readings that it missed are waiting
            self._effects.apply(self.node.tick(now()))
            self.keepers.tick(time.monotonic())
            if self._guard:
                self._guard.tick()
            self.owners.tick()
            self._hold_claims.tick()
            for runner in self._effects.runners.values():
                if runner.meter:
                    runner.meter.tick()
            self._lock_gpus()

    async def keep_files(self) -> None:
        await first_of(
            self._folder.keep_whole(),
            self._unrecorded.keep_saved(),
            self._drains.keep(lambda: self.node.drains),
            self.owners.claims.keep_saved(),
            *(it.listener.keep_in_place() for it in (self.owners, self.sensor, self._control)),
        )

    async def guard_host(self) -> None:
        await (self._guard.keep_watch(self._folder.cgroups.at_the_top) if self._guard else asyncio.Future())

    async def wind_down(self, stopping: asyncio.Event) -> None:
        """On SIGTERM, stop the guests and hand in their outcomes."""
        await stopping.wait()
        self._effects.apply(self.node.close(now()))
        self.scheduler.status_soon()
        if self.scratch:
            self.scratch.hurry()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.harvest.stop_grace + _WIND_DOWN_SECONDS):
                while any(it.keeper and it.keeper.occupied for it in self._effects.runners.values()):
                    await asyncio.sleep(0.01)
        await self._finish_uploads()
        with suppress(TimeoutError):
            async with asyncio.timeout(_WIND_DOWN_SECONDS):
                while (
                    self.node.leases
                    or self._effects.unreported
                    or (self._unrecorded.outcomes and self.scheduler.bus)
                ):
                    await asyncio.sleep(0.01)

    async def _finish_uploads(self) -> None:
        """Wait for the guests' last saves. Each gives up by itself once it stops making progress."""
        asked_at = time.monotonic()
        while any(it.is_saving for it in self._effects.runners.values()):
            await asyncio.sleep(0.01)
            if time.monotonic() - asked_at > 1:
                asked_at = time.monotonic()
                ask_for_time("finishing the upload of jobs' files")

    async def close(self) -> None:
        self.owners.close()
        self._effects.report_all()
        await self.keepers.close()
        await self.cuda_hold.close()
        await self._unrecorded.save_all()

    def _status(self) -> ExecutorStatus:
        each = self._caps.per_gpu(self.node.gpu_count)
        return replace(
            self.node.status(os.getpid(), now()),
            features=self._features,
            network=all(it.has_network for it in self.accounts.runtimes),
            saving=tuple(it for it in self.scratch.savings if it not in self.node.leases)
            if self.scratch
            else (),
            unsaved=self.scratch.problems if self.scratch else {},
            usage={it: runner.meter.usage() for it, runner in self._effects.runners.items() if runner.meter},
            cpus_per_gpu=each.cpus or None,
            memory_per_gpu_bytes=each.memory_bytes or None,
        )

    def _tenancy(self) -> Tenancy:
        guests = tuple(
            RunningGuest(
                lease_id=it.id, user=it.grant.launch.user, gpus=tuple(it.held), keeper_pid=keeper.pid
            )
            for it in self.node.leases.values()
            if it.phase_name == "running"
            and it.kind != "pulse"
            and (keeper := self._effects.keeper_of(it.id))
        )
        return Tenancy(tenants=guests, executor_pid=os.getpid())

    def _on_command(self, command: LeaseCommand | UnreadableGrant, traceparent: str | None) -> None:
        to_start = self._effects.runners.get(command.lease_id) if isinstance(command, Start) else None
        if to_start and (doubt := self.owners.look_for_claims()):
            to_start.refuse(doubt)
        self._effects.apply(self.node.command(command, now()), traceparent)
        if isinstance(command, Release) and self.scratch:
            self.scratch.hurry(command.lease_id)
        if isinstance(command, SetDrains):
            self._drains.changed.set()

    def _on_gpus_changed(self) -> None:
        self._lock_gpus()
        if not self._gpus_known.is_set() and len(self.node.gpus) == self.node.gpu_count:
            cores = self._config.node.cores
            self.node.lend_cores(self._caps.lent_cores(self.node.gpu_count) if cores is None else cores)
            self._gpus_known.set()
            self.scheduler.status_soon()

    def _lock_gpus(self) -> None:
        if self._config.harvest.allow_exec:
            self.node.withhold(self._gpu_locks.take(self.node.own_gpus))


async def serve(context: Context) -> None:
    executor = Executor(context)
    context.ready()
    try:
        await first_of(
            executor.keep_time(),
            executor.keep_files(),
            executor.cuda_hold.keep_running(),
            executor.guard_host(),
            stay_connected(context.credentials, f"executor {executor.name}", executor.scheduler.session),
            executor.wind_down(context.stopping),
        )
    finally:
        await executor.close()
