"""`LeaseRunner`, which owns all that one lease has outside `NodeState`: its keeper, output, workspace and trace.

`PREPARATION` and `FINISHING`, at the end of this file, list the steps before a guest executes, and before its
outcome is sent. `core.lease` decides when the first is complete. The GPUs never wait for the second.
"""

import asyncio
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from sublet.contracts.leases import Grant, LeaseEnded, LeaseReturned, LeaseStarted
from sublet.host.event_loop import in_thread, now
from sublet.telemetry.tracing import Tracer
from sublet_executor.core import lease, stderr_tail
from sublet_executor.core.lease import Cause, Effect
from sublet_executor.core.node import NodeState
from sublet_executor.guests import ranks
from sublet_executor.guests.accounts import GuestAccounts
from sublet_executor.guests.keeper_handle import KeeperHandle
from sublet_executor.guests.keeper_pool import KeeperPool
from sublet_executor.guests.launch_plan import Folders, LaunchPlanner
from sublet_executor.guests.output import Output
from sublet_executor.guests.usage_meter import UsageMeter
from sublet_executor.peers.owners import Owners, check_spare_descriptors
from sublet_executor.peers.scheduler import SchedulerLink
from sublet_executor.peers.sensor import SensorLink
from sublet_executor.relay.relays import Relays
from sublet_executor.telemetry import LeaseTrace
from sublet_executor.workspace.caches import Caches
from sublet_executor.workspace.scratch import Scratch
from sublet_executor.workspace.workspace import Hooks, OnReady, Workspace

# A lease that is saving its last files has no GPU, but it has a process, and takes room on the disk.
# The scheduler lets one user have only some of these.
_MOST_SAVING = 32

OnFinished = Callable[[LeaseEnded], None]


class LeaseSource(Protocol):
    """Whoever asks for leases of one kind, and is told how they went."""

    def open_output(self, grant: Grant) -> Output: ...

    def deliver(self, outcome: LeaseEnded) -> None:
        """Take a lease's outcome, once its finishing steps are done."""


class ExecutorParts(Protocol):
    """The parts of the executor that all runners share."""

    name: str
    node: NodeState
    accounts: GuestAccounts
    keepers: KeeperPool
    planner: LaunchPlanner
    scratch: Scratch | None
    caches: Caches | None
    tracer: Tracer
    owners: Owners
    sensor: SensorLink
    scheduler: SchedulerLink
    relays: Relays
    sources: Mapping[lease.Kind, LeaseSource]


class LeaseRunner:
    """Carries out one lease's effects, and turns what happens to its guest into events.

    No event is raised from inside `act` or `report`, so effects never nest. `on_done` is called once the GPUs
    are returned and the outcome is delivered.
    """

    def __init__(
        self,
        begun: lease.Lease,
        trace: LeaseTrace,
        parts: ExecutorParts,
        apply: Callable[[list[Effect]], None],
        on_done: Callable[[], object],
    ) -> None:
        self.keeper: KeeperHandle | None = None
        self.meter: UsageMeter | None = None
        self._id, self._grant, self._kind = begun.id, begun.grant, begun.kind
        self._trace = trace
        self._parts = parts
        self._apply = apply
        self._on_done = on_done
        self._source = parts.sources[begun.kind]
        self._output = self._source.open_output(begun.grant)
        self._workspace: Workspace | None = None
        # The user's cache, and the thread that opens it.
        self._cache: str | None = None
        self._opening_cache: asyncio.Future[str] | None = None
        self._has_outcome = self._delivered = self._returned = False
        # The command exited with code 0, and nothing of the guest has had to be killed.
        self._ended_cleanly = False
        # The sandbox's mounts. Held here, its /dev/shm is freed after the hand-back, and not by the last process to die.
        self._mounts: int | None = None
        self._soon: Callable[..., Any] = asyncio.get_running_loop().call_soon

    @property
    def holds_outcome(self) -> bool:
        return self._has_outcome and not self._delivered

    @property
    def is_saving(self) -> bool:
        """Whether the guest has gone, and its last files are still to be saved."""
        has_gone = not (self.keeper and self.keeper.occupied)
        return has_gone and self._workspace is not None and not self._output.finished

    @property
    def folders(self) -> Folders:
        return self._with_cache(self._workspace.folders if self._workspace else Folders())

    def _with_cache(self, folders: Folders) -> Folders:
        if not (caches := self._parts.caches):
            return folders
        return folders._replace(cache=self._cache, others=(*folders.others, caches.path))

    def act(self, effect: Effect) -> None:
        """Do the part of an effect that cannot wait. `EffectQueue` has done any `Kill` already."""
        if isinstance(effect, lease.Terminate | lease.Kill):
            self._note_stopping(cleanly=False)
        match effect:
            case lease.Prepare():
                self._prepare()
            case lease.Execute(first_node=first_node) if self.keeper:
                parts = self._parts
                parts.sensor.tell()  # or the sensor would take the guest for an owner
                running, traceparent = parts.node.leases[self._id], self._trace.traceparent
                plan = parts.planner.plan(running, first_node, self._caps, traceparent, self.folders)
                if self._grant.launch.relay:
                    parts.relays.serve(self._id, self.folders.temporary, plan)
                self.keeper.execute(plan)
                if self._workspace:
                    self._workspace.guest_runs(self.keeper.pid)
                if self._kind == "job":
                    self.meter = UsageMeter(parts.node, running, self.keeper, self._caps)
            case lease.Terminate() if self.keeper:
                self.keeper.terminate()
            case LeaseReturned() if self.keeper:
                self._parts.keepers.give_back(self.keeper)
                self.keeper = None
                if self._mounts is not None:
                    in_thread(partial(os.close, self._mounts))
        if isinstance(effect, LeaseReturned) and self._opening_cache and (caches := self._parts.caches):
            self._opening_cache.add_done_callback(lambda _: caches.close(self._id))

    def report(self, effect: Effect, at: float) -> None:
        """Do the part of an effect that waits until owners have their GPUs. `at` is when it was decided."""
        if isinstance(effect, LeaseEnded):
            if self._has_outcome:  # the scheduler has named a lease that `NodeState` has forgotten
                return
            self._has_outcome = True
            self._finish(effect, FINISHING)
        if isinstance(effect, lease.Report) and self._kind != "job":
            self._parts.scheduler.status_soon()  # the scheduler needs to know only which GPUs are held
        elif isinstance(effect, LeaseStarted | LeaseReturned):
            self._parts.scheduler.report(effect)
        self._trace.note(effect, at)
        if isinstance(effect, LeaseReturned):
            self._returned = True
            if not self.holds_outcome:
                self._on_done()

    def refuse(self, why: str) -> None:
        """Send the job back to its queue, because of the node's own trouble."""
        self._on_event(lease.Stop(Cause("failed", "refused", why)))

    def _note_stopping(self, cleanly: bool) -> None:
        self._ended_cleanly = cleanly
        if self._workspace:
            self._workspace.guest_stops()

    def _on_event(self, event: lease.Event) -> None:
        if isinstance(event, lease.Exited):
            phase = it.phase if (it := self._parts.node.leases.get(self._id)) else None
            self._note_stopping(
                cleanly=event.code == 0 and not (isinstance(phase, lease.Stopping) and phase.killed)
            )
        elif isinstance(event, lease.Executed):
            self._parts.scheduler.guest_started()
            if self.folders.temporary and self.keeper:  # as every sandbox has
                with suppress(OSError):
                    path = f"/proc/{self.keeper.guest_pid}/ns/mnt"
                    self._mounts = self._mounts or os.open(path, os.O_RDONLY)
        elif isinstance(event, lease.Gone) and self.meter:
            self.meter.guest_gone()
        elif isinstance(event, lease.Stop) and event.cause.reason == "refused":
            self._parts.scheduler.start_failed(event.cause.detail)
        self._apply(self._parts.node.step(self._id, event, now()))

    # Before the guest executes.

    def _prepare(self) -> None:
        try:
            for name, start in PREPARATION.items():
                start(self, partial(self._soon, self._on_prepared, name))
        except OSError as error:  # out of processes or descriptors
            self._soon(self.refuse, f"the node cannot start a guest: {error}")
            if not (self.keeper and self.keeper.occupied):
                self._soon(self._on_event, lease.Gone())

    def _on_prepared(self, step: str, failure: Cause | None) -> None:
        parts, rendezvous = self._parts, None
        starting = parts.node.leases.get(self._id)
        if failure:
            self._on_event(lease.Stop(failure))
        elif starting and starting.waits_only_for(step):
            # No guest executes under a claim, even one whose owner could not reach this executor.
            if doubt := parts.owners.look_for_claims():
                self.refuse(doubt)
            elif self._grant.launch.ranks:
                try:
                    rendezvous = ranks.rendezvous(parts.scheduler.address)
                except OSError as error:
                    self.refuse(f"the node cannot find a free port: {error}")
                parts.scheduler.status_soon()
        self._on_event(lease.Prepared(step, rendezvous))

    def start_relay(self, done: OnReady) -> None:
        done(self._parts.relays.start(self._grant) if self._grant.launch.relay else None)

    def contain_guest(self, done: OnReady) -> None:
        check_spare_descriptors()
        with ExitStack() as guests_ends:
            pipes = []
            for stream in ("stdout", "stderr"):
                pipes.append(self._output.open_pipe(stream))
                guests_ends.callback(os.close, pipes[-1])
            self.keeper, starting = self._parts.keepers.take(), self._parts.node.leases[self._id]
            self._caps = self._parts.planner.enforcement(starting, self.keeper.cgroup)
            self.keeper.contain(pipes, self._caps, partial(done, None), self._on_event)

    def open_workspace(self, done: OnReady) -> None:
        accounts, scratch, is_job = self._parts.accounts, self._parts.scratch, self._kind == "job"
        if scratch and is_job and scratch.saving_last_files >= _MOST_SAVING:
            done(Cause("failed", "refused", "the node is still saving the files of earlier jobs"))
        elif scratch and (is_job or (self._kind == "direct" and accounts.gives_homes)):
            account = accounts.account_of(self._grant.launch.user)
            hooks = Hooks(self._output.note, done, self._view, self._parts.scheduler.status_soon)
            self._workspace = Workspace(
                scratch, self._grant, account, hooks, with_home=accounts.gives_homes, is_job=is_job
            )
        else:
            done(None)

    def _view(self, folders: Folders) -> list[tuple[str, str]] | None:
        return self._parts.planner.view(self._grant, self._with_cache(folders))

    def open_cache(self, done: OnReady) -> None:
        caches, accounts, launch = self._parts.caches, self._parts.accounts, self._grant.launch
        is_needed = bool(launch.setup or launch.image)
        if not caches or self._kind == "pulse" or not (is_needed or accounts.gives_homes):
            return done(None)

        def on_opened(opened: asyncio.Future[str]) -> None:
            try:
                self._cache = opened.result()
            except OSError as error:
                if is_needed:
                    problem = f"the node cannot make a cache in {caches.path}: {error.strerror}"
                    return done(Cause("failed", "refused", problem))
            return done(None)

        account = accounts.account_of(launch.user)
        self._opening_cache = in_thread(partial(caches.open, self._id, launch.user, account))
        return self._opening_cache.add_done_callback(on_opened)

    # Before the outcome is sent.

    def _finish(self, outcome: LeaseEnded, steps: "list[FinishingStep]") -> None:
        if steps:
            steps[0](self, outcome, lambda after: self._finish(after, steps[1:]))
        else:
            self._delivered = True
            self._source.deliver(outcome)
            if self._returned:
                self._on_done()

    def add_usage(self, outcome: LeaseEnded, done: OnFinished) -> None:
        if self.meter:
            self.meter.guest_gone()  # a guest that is stuck in the kernel has an outcome too
        done(
            replace(outcome, usage=self.meter.usage(outcome))
            if self.meter and outcome.started_at
            else outcome
        )

    def end_relay(self, outcome: LeaseEnded, done: OnFinished) -> None:
        if self._grant.launch.relay:
            self._parts.relays.end(self._id)
        done(outcome)

    def save_workspace(self, outcome: LeaseEnded, done: OnFinished) -> None:
        if self._workspace:
            meanwhile = self._workspace.close(outcome, self._ended_cleanly, done)
            if not self._output.finished:
                self._keep(meanwhile)
        else:
            done(outcome)

    def store_output(self, outcome: LeaseEnded, done: OnFinished) -> None:
        self._output.finish(lambda: self._soon(lambda: done(counted)))
        lines = stderr_tail.of(outcome, self._output.last_errors)
        counted = replace(outcome, output_chunks=self._output.chunk_count, stderr_tail=lines)
        self._keep(counted)

    def _keep(self, outcome: LeaseEnded) -> None:
        """Have this outcome stand if the executor is restarted before it is sent."""
        if self._kind == "job":
            self._parts.scheduler.report(outcome)


# The steps are started in order, and then run side by side. Each calls `done` once, at any time, with None or with
# why the guest cannot start. It may also raise `OSError` as it starts.
PREPARATION: dict[str, Callable[[LeaseRunner, OnReady], None]] = {
    "keeper": LeaseRunner.contain_guest,
    "relay": LeaseRunner.start_relay,
    "workspace": LeaseRunner.open_workspace,
    "cache": LeaseRunner.open_cache,
}
# The steps run one after another. Each calls `done` once, at any time, with the outcome, which it may have changed.
# The next attempt must find the last save, and whoever sees the outcome must be able to read the whole log.
# Output comes last, since the steps before it may add notes to it.
FinishingStep = Callable[[LeaseRunner, LeaseEnded, OnFinished], None]
FINISHING: list[FinishingStep] = [
    LeaseRunner.add_usage,
    LeaseRunner.end_relay,
    LeaseRunner.save_workspace,
    LeaseRunner.store_output,
]
