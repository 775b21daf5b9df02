"""The executor's shell: events go into `NodeState`, and its effects are carried out, kills first."""

import asyncio
import logging
import os
import resource
import socket
import time
from collections import deque
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from sublet.bus.reconnect import stay_connected
from sublet.contracts.base import MAX_TEXT_CHARACTERS, encode
from sublet.contracts.control_api import Tenancy, Tenant
from sublet.contracts.gpus import HEARTBEAT_SECONDS
from sublet.contracts.leases import (
    ExecutorStatus,
    Grant,
    LeaseCommand,
    LeaseEnded,
    LeaseReturned,
    LeaseStarted,
    Start,
)
from sublet.contracts.sensor_link import FromSensor, Guest, Holds, PulseEnded, StartPulse
from sublet.daemon.main import Context
from sublet.errors import SubletError
from sublet.host import paths
from sublet.host.event_loop import first_of, now, pause
from sublet.host.line_socket import LineSocket
from sublet.host.unix_listener import FolderListener
from sublet.owner import markers
from sublet.telemetry import tracing
from sublet_executor import node_folder
from sublet_executor.core import lease
from sublet_executor.core.lease import Cause, Effect, LeaseRules
from sublet_executor.core.node import NodeState
from sublet_executor.gpu_locks import GpuLocks
from sublet_executor.guests import ranks
from sublet_executor.guests.accounts import GuestAccounts
from sublet_executor.guests.keeper_pool import KeeperHandle, KeeperPool
from sublet_executor.guests.launch_plan import Folders, LaunchPlanner
from sublet_executor.guests.output import Output
from sublet_executor.guests.resource_limits import ResourceLimits
from sublet_executor.peers.control_socket import ControlSocket
from sublet_executor.peers.owners import Owners, most_connections
from sublet_executor.peers.scheduler import Handlers, SchedulerLink
from sublet_executor.peers.sensor import Pulses
from sublet_executor.peers.unrecorded_outcomes import UnrecordedOutcomes
from sublet_executor.telemetry import Telemetry
from sublet_executor.workspace.checkpoint_transfer import CheckpointTransfer
from sublet_executor.workspace.workspace import Checkpoints, Workspace

log = logging.getLogger(__name__)

_BUSY_TICK_SECONDS = 0.1
_IDLE_TICK_SECONDS = 1.0
# Reporting waits this long for a hand-back to finish, so that it does not compete with one for a core.
_REPORT_DELAY_SECONDS = 0.01
_LAST_WORDS_SECONDS = 2.0
# How long the node takes no work after it failed to start some. This doubles with each failure in a row.
_FIRST_TROUBLE_SECONDS, _MOST_TROUBLE_SECONDS = 0.5, 10.0
# A guest is started only if these are free, and all that owners' connections may take.
_SPARE_DESCRIPTORS = 24

_decode_sensor = msgspec.json.Decoder(FromSensor).decode


class Executor:
    def __init__(self, context: Context) -> None:
        config, harvest = context.config, context.config.harvest
        folder = config.node.directory
        rules = LeaseRules(
            lending=harvest.allow_exec,
            idle_window_seconds=harvest.idle_window,
            max_lease_ttl_seconds=harvest.max_lease_ttl,
            renew=harvest.renew,
            evict_grace_seconds=harvest.evict_grace,
            stop_grace_seconds=harvest.stop_grace,
            stuck_after_seconds=harvest.stuck_after,
            start_timeout_seconds=harvest.start_timeout,
        )
        self._config = config
        self._harvest = harvest
        self._loop = asyncio.get_running_loop()
        self._policy = GuestAccounts(
            config, context.personal, context.credentials is not None, context.secret_files
        )
        self._folder = node_folder.NodeFolder(config)
        cgroup = self._folder.cgroup
        self._caps = ResourceLimits(config.guests, context.personal, cgroup)
        if (config.node.cores or 0) > self._caps.host_cores and not config.node.simulate:
            raise SubletError(
                f"node.cores is over the {self._caps.host_cores} that this process may use; lower it"
            )
        self._environment = LaunchPlanner(config, context.personal, self._policy, self._caps)
        gpus = markers.SIMULATED if config.node.simulate else markers.REAL
        self._gpu_locks = GpuLocks()
        self._cells = KeeperPool(folder, gpus, cgroup, list(self._caps.version_1.values()))
        self._drains = node_folder.SavedDrains(folder)
        self._node = NodeState(rules, os.urandom(8).hex(), os.stat("/dev").st_dev, now())
        self._telemetry = Telemetry(config.node.name, self._node, context.tracer)
        self.unrecorded = UnrecordedOutcomes(folder)
        self._node.remember(self.unrecorded.outcomes)
        self._node.drains = self._drains.load()
        self._gpus_known = asyncio.Event()
        handlers = Handlers(
            self._status,
            self._on_command,
            self._on_training,
            self._gpus_known,
        )
        heartbeat = min(HEARTBEAT_SECONDS, harvest.max_lease_ttl / 4)
        self.scheduler = SchedulerLink(config.node.name, self.unrecorded, handlers, heartbeat, rules.lending)

        transfer = CheckpointTransfer(config.node.name, lambda: self.scheduler.bus)
        self._checkpoints = Checkpoints(config, transfer) if rules.lending else None
        self._workspace_of: dict[str, Workspace] = {}
        # Leases that have one of their process and their folders, and wait for the other.
        self._half_ready: set[str] = set()
        self._trouble = "", 0.0
        self._trouble_seconds = _FIRST_TROUBLE_SECONDS
        self._cell_of: dict[str, KeeperHandle] = {}
        self._output_of: dict[str, Output] = {}
        self._paperwork: deque[tuple[Effect, float]] = deque()
        self._paperwork_timer: asyncio.TimerHandle | None = None
        self._settling = False
        self._got_busy = asyncio.Event()
        self._sensor: LineSocket | None = None
        self._told_sensor: Holds | None = None
        self._sensor_listener = FolderListener(folder, paths.SENSOR_SOCKET, 0o600, self._on_sensor)
        # Listen first, then look: a claim that could not connect has its markers already.
        self._owners = Owners(
            folder,
            gpus,
            self._node,
            harvest.owners,
            self._policy.guest_uids,
            self._cells.is_guest,
            self._apply,
        )
        self._owners.tick()
        self._control = ControlSocket(
            folder, self._node, self._policy, self._apply, self.scheduler.pass_on, self._tenancy
        )
        self._pulses = Pulses(self._node, self._apply, self._answer_sensor)
        self._direct: set[str] = set()

    async def keep_time(self) -> None:
        while True:
            busy = self._node.leases or self._node.claims
            self._got_busy.clear()
            if busy:
                await asyncio.sleep(_BUSY_TICK_SECONDS)
            else:
                await pause(self._got_busy, _IDLE_TICK_SECONDS)
            if self._sensor:  # if this process was stalled, the readings that it missed are waiting
                self._sensor.catch_up()
            self._apply(self._node.tick(now()))
            self._cells.tick(time.monotonic())
            self._owners.tick()
            self._lock_gpus()

    async def keep_files(self) -> None:
        await first_of(
            self._folder.keep_whole(),
            self.unrecorded.keep_saved(),
            self._drains.keep(lambda: self._node.drains),
            self._owners.claims.keep_saved(),
            *(
                it.keep_in_place()
                for it in (self._owners.in_folder, self._sensor_listener, self._control.listener)
            ),
        )

    async def wind_down(self, stopping: asyncio.Event) -> None:
        """On SIGTERM, stop the guests and hand in their outcomes."""
        await stopping.wait()
        self._apply(self._node.close(now()))
        self.scheduler.status_soon()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._harvest.stop_grace + _LAST_WORDS_SECONDS):
                while any(cell.occupied for cell in self._cell_of.values()):
                    await asyncio.sleep(0.01)
            async with asyncio.timeout(_LAST_WORDS_SECONDS):
                while (
                    self._node.leases
                    or self._paperwork
                    or (self.unrecorded.outcomes and self.scheduler.connected)
                ):
                    await asyncio.sleep(0.01)

    async def close(self) -> None:
        self._owners.close()
        self._report_changes()
        await self._cells.close()
        await self.unrecorded.save_all()

    def _status(self) -> ExecutorStatus:
        each = self._caps.per_gpu(self._node.gpu_count)
        return replace(
            self._node.status(os.getpid(), now()),
            users=self._policy.users,
            trouble=self._trouble[0] if time.monotonic() < self._trouble[1] else None,
            network=self._policy.sandbox is None or self._config.guests.network,
            cpus_per_gpu=each.cpus or None,
            memory_per_gpu_bytes=each.memory_bytes or None,
        )

    def _tenancy(self) -> Tenancy:
        tenants = tuple(
            Tenant(lease_id=it.id, user=it.grant.launch.user, gpus=tuple(it.held), keeper_pid=cell.pid)
            for it in self._node.leases.values()
            if it.phase_name == "running" and not it.pulse and (cell := self._cell_of.get(it.id))
        )
        return Tenancy(tenants=tenants, claimants=self._owners.claims.claimants(), executor_pid=os.getpid())

    # Events in.

    def _on_command(self, command: LeaseCommand, traceparent: str | None) -> None:
        drains = self._node.drains
        if isinstance(command, Start) and (doubt := self._owners.look_for_claims()):
            self._refuse_for_a_while(command.lease_id, doubt)
        effects = self._node.command(command, now())
        if isinstance(command, Grant) and command.lease_id in self._node.leases:
            self._telemetry.traceparents.setdefault(command.lease_id, traceparent or tracing.new_trace())
        if self._node.drains != drains:
            self._drains.changed.set()
        self._apply(effects)

    def _on_training(self, gpus: tuple[int | str, ...], age_seconds: float) -> None:
        self._apply(self._node.training(gpus, age_seconds, now()))

    def _on_guest(self, lease_id: str, event: lease.Event) -> None:
        if isinstance(event, lease.Contained):
            if lease_id in self._workspace_of:
                self._half_ready ^= {lease_id}
            if lease_id in self._half_ready or lease_id not in self._node.leases:
                return
            problem = self._owners.look_for_claims()
            try:
                if self._node.leases[lease_id].cores:
                    event = lease.Contained(
                        ranks.rendezvous(self._config.node.address or self.scheduler.address)
                    )
                    self.scheduler.status_soon()
            except OSError as error:
                problem = f"the node cannot find a free port: {error}"
            if problem:
                self._refuse_for_a_while(lease_id, problem)
        elif isinstance(event, lease.Executed):
            self._trouble_seconds = _FIRST_TROUBLE_SECONDS
        elif isinstance(event, lease.Stop) and event.cause.reason == "refused":
            self._note_trouble(event.cause.detail)
        self._apply(self._node.step(lease_id, event, now()))

    def _on_workspace(self, lease_id: str, problem: str | None) -> None:
        workspace = self._workspace_of.get(lease_id)
        if problem is None:
            self._on_guest(lease_id, lease.Contained())
        elif workspace and workspace.on_shared_folder:
            self._on_guest(lease_id, lease.Stop(Cause("failed", "could_not_start", problem, 126)))
        else:
            self._refuse_for_a_while(lease_id, problem)

    def _refuse_for_a_while(self, lease_id: str, why: str) -> None:
        self._on_guest(lease_id, lease.Stop(Cause("failed", "refused", why)))

    def _note_trouble(self, why: str) -> None:
        """The node's own trouble, such as a full disk, must neither fail jobs nor draw them back at once."""
        if time.monotonic() >= self._trouble[1]:
            log.warning("cannot start a guest", extra={"error": why})
            self._trouble = why[:MAX_TEXT_CHARACTERS], time.monotonic() + self._trouble_seconds
            self._loop.call_later(self._trouble_seconds + _BUSY_TICK_SECONDS, self.scheduler.status_soon)
            self._trouble_seconds = min(2 * self._trouble_seconds, _MOST_TROUBLE_SECONDS)
            self.scheduler.status_soon()

    def _lock_gpus(self) -> None:
        if (
            self._harvest.allow_exec
            and (withheld := self._gpu_locks.take(self._node.gpus)) != self._node.withheld
        ):
            self._node.withheld = withheld
            self._tell_sensor()

    def _on_sensor(self, sock: socket.socket) -> None:
        if self._sensor:
            self._sensor.close()
        self._sensor, self._told_sensor = LineSocket(sock, self._on_sensor_line, self._on_sensor_lost), None
        self._tell_sensor()

    def _on_sensor_line(self, line: bytes) -> None:
        if isinstance(message := _decode_sensor(line), StartPulse):
            self._pulses.start(message)
            return
        is_new = not self._node.indices([message.gpu.uuid])
        effects = self._node.reading(message, now())
        if is_new:
            self._lock_gpus()
        if not self._gpus_known.is_set() and len(self._node.gpus) == self._node.gpu_count:
            cores = self._config.node.cores
            self._node.cores = self._caps.lent_cores(self._node.gpu_count) if cores is None else cores
            self._gpus_known.set()
            self.scheduler.status_soon()
        self._apply(effects)

    def _on_sensor_lost(self) -> None:
        self._sensor = None
        self._apply(self._node.sensor_lost(now()))

    # Effects out.

    def _apply(self, effects: list[Effect]) -> None:
        """Act on processes now. Answers follow in this turn of the loop, and reports after them."""
        at = time.time()
        doomed = [
            cell for it in effects if isinstance(it, lease.Kill) and (cell := self._cell_of.get(it.lease_id))
        ]
        for cell in doomed:
            cell.send_kill()
        for cell in doomed:
            cell.follow_up()
        self._paperwork.extend((effect, at) for effect in effects)
        for effect in effects:
            match effect:
                case lease.Terminate(lease_id):
                    self._cell_of[lease_id].terminate()
                case lease.Contain(grant):
                    self._contain(grant)
                case lease.Execute():
                    self._execute(effect)
                case LeaseReturned(lease_id=lease_id) if lease_id in self._cell_of:
                    self._cells.give_back(self._cell_of.pop(lease_id))
        if not self._settling:
            self._settling = True
            self._loop.call_soon(self._settle)

    def _contain(self, grant: Grant) -> None:
        lease_id, pulse = grant.lease_id, grant.lease_id in self._pulses
        if self._node.leases[lease_id].direct:
            self._direct.add(lease_id)
            self._telemetry.traceparents[lease_id] = tracing.new_trace()
            output = (self._pulses if pulse else self._control).open_output(lease_id)
        else:
            output = self.scheduler.open_output(grant, self._harvest.max_log_size)
        self._output_of[lease_id] = output
        if not (pulse or self._policy.serves(grant.launch.user)):
            cause = Cause("failed", "refused", f"the node does not run jobs of {grant.launch.user}")
            self._apply(self._node.step(lease_id, lease.Stop(cause), now()))
            self._on_guest(lease_id, lease.Gone())
            return
        pipes = []
        try:
            _check_descriptors()
            pipes.append(output.open_pipe("stdout"))
            pipes.append(output.open_pipe("stderr"))
            cell = self._cell_of[lease_id] = self._cells.take()
            watched = self._environment.enforcement(grant, self._node.gpus, cell.cgroup).watched
            cell.contain(pipes[0], pipes[1], watched, partial(self._on_guest, lease_id))
        except OSError as error:  # out of processes or descriptors: the node's trouble, not the job's
            self._refuse_for_a_while(lease_id, f"the node cannot start a guest: {error}")
            self._on_guest(lease_id, lease.Gone())
        else:
            if self._checkpoints and lease_id not in self._direct:
                account, on_ready = (
                    self._policy.account_of(grant.launch.user),
                    partial(self._on_workspace, lease_id),
                )
                self._workspace_of[lease_id] = Workspace(
                    self._checkpoints, grant, account, output.note, on_ready
                )
        finally:
            for pipe in pipes:
                os.close(pipe)

    def _execute(self, start: lease.Execute) -> None:
        self._tell_sensor()
        grant, workspace = start.grant, self._workspace_of.get(start.grant.lease_id)
        cell, gpus = self._cell_of[grant.lease_id], self._node.gpus
        traceparent = self._telemetry.traceparents[grant.lease_id]
        folders = (
            workspace.folders
            if workspace
            else Folders(others=(self._checkpoints.scratch,) if self._checkpoints else ())
        )
        orders = self._environment.orders(
            start, gpus, self._node.gpu_count, cell.cgroup, traceparent, folders
        )
        cell.execute(orders, self._environment.limits(grant, gpus))

    def _settle(self) -> None:
        self._settling = False
        self._owners.answer()
        leases = self._node.leases.values()
        if leases or self._node.claims:
            self._got_busy.set()
        wanted = [it.phase_name for it in leases if it.wanted]
        if not wanted and self._paperwork_timer is None:
            self._report_changes()
            return
        if wanted and "stopping" not in wanted:  # one pass over the GPUs can now confirm them all
            self._tell_sensor()
        if self._paperwork_timer is None:
            self._paperwork_timer = self._loop.call_later(_REPORT_DELAY_SECONDS, self._report_changes)

    def _report_changes(self) -> None:
        self._paperwork_timer = None
        self._tell_sensor()
        while self._paperwork:
            effect, at = self._paperwork.popleft()
            if isinstance(effect, LeaseEnded) and (
                workspace := self._workspace_of.pop(effect.lease_id, None)
            ):
                self._half_ready.discard(effect.lease_id)
                if workspace.close(effect, partial(self.scheduler.saved, effect.lease_id)):
                    self.scheduler.saving.add(effect.lease_id)
            if isinstance(effect, LeaseEnded) and (output := self._output_of.pop(effect.lease_id, None)):
                effect = replace(effect, output_chunks=output.finish())
            if isinstance(effect, LeaseStarted | LeaseEnded | LeaseReturned):
                self._report(effect)
            self._telemetry.note(effect, at)

    def _report(self, event: LeaseStarted | LeaseEnded | LeaseReturned) -> None:
        if event.lease_id not in self._direct:
            self.scheduler.send(event)
            return
        self.scheduler.status_soon()  # all that the scheduler needs to know is which GPUs are held
        if isinstance(event, LeaseEnded):
            (self._pulses if event.lease_id in self._pulses else self._control).ended(event)
        elif isinstance(event, LeaseReturned):
            self._direct.remove(event.lease_id)

    def _answer_sensor(self, ended: PulseEnded) -> None:
        self._tell_sensor()
        if self._sensor:
            self._sensor.send(encode(ended))

    def _tell_sensor(self) -> None:
        node = self._node
        holds = Holds(
            guests=tuple(map(self._describe, node.leases.values())),
            claimed=node.withheld
            | {uuid: f"claimed by {it.who}" for it in node.claims.values() for uuid in it.uuids},
            owner_seen_at=dict(node.owner_seen_at),
            offered=dict(node.offered),
            drains=node.drains,
            overruled=node.overruled,
        )
        if self._sensor and holds != self._told_sensor:
            self._sensor.send(encode(holds))
            self._told_sensor = holds

    def _describe(self, it: lease.Lease) -> Guest:
        cell = self._cell_of.get(it.id)
        return Guest(
            lease_id=it.id,
            job_id=it.grant.launch.job_id,
            gpus=tuple(it.held),
            phase=it.phase_name,
            stuck=it.stuck,
            pulse=it.pulse,
            failed=it.awaits_blame,
            keeper_pid=cell.pid if cell else None,
            pid=cell.guest_pid if cell else None,
        )


def _check_descriptors() -> None:
    """Guests must leave the executor enough descriptors to hear their owners."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit - len(os.listdir("/proc/self/fd")) < most_connections() + _SPARE_DESCRIPTORS:
        raise OSError(
            f"too few of its {limit} file descriptors are free; raise the limit (ulimit -n, LimitNOFILE)"
        )


async def serve(context: Context) -> None:
    config = context.config
    executor = Executor(context)
    context.ready()
    try:
        await first_of(
            executor.keep_time(),
            executor.keep_files(),
            stay_connected(context.credentials, f"executor {config.node.name}", executor.scheduler.session),
            executor.wind_down(context.stopping),
        )
    finally:
        await executor.close()
