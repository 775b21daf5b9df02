"""`LeaseRunner`, which owns all that one lease has outside `NodeState`: its keeper, output, workspace and trace.

`PREPARATION` and `FINISHING`, at the end of this file, list the steps before a guest executes, and before its
outcome is sent. `core.lease` decides when each list is complete.
"""

import asyncio
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from sublet.contracts.leases import Grant, LeaseEnded, LeaseReturned
from sublet.host.event_loop import in_thread, now
from sublet.telemetry.tracing import Tracer
from sublet_executor.core import lease
from sublet_executor.core.lease import Cause, Effect
from sublet_executor.core.node import NodeState
from sublet_executor.guests import ranks
from sublet_executor.guests.accounts import GuestAccounts
from sublet_executor.guests.keeper_pool import KeeperHandle, KeeperPool
from sublet_executor.guests.launch_plan import Folders, LaunchPlanner
from sublet_executor.guests.output import Output
from sublet_executor.peers.owners import Owners, check_spare_descriptors
from sublet_executor.peers.scheduler import SchedulerLink
from sublet_executor.peers.sensor import SensorLink
from sublet_executor.telemetry import LeaseTrace
from sublet_executor.workspace.workspace import OnReady, Workspace, Workspaces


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
    workspaces: Workspaces | None
    tracer: Tracer
    owners: Owners
    sensor: SensorLink
    scheduler: SchedulerLink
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
        self._id, self._grant, self._kind = begun.id, begun.grant, begun.kind
        self._trace = trace
        self._parts = parts
        self._apply = apply
        self._on_done = on_done
        self._source = parts.sources[begun.kind]
        self._output = self._source.open_output(begun.grant)
        self._workspace: Workspace | None = None
        self._finishing: lease.Finishing | None = None
        self._returned = False
        # The sandbox's mounts. Held here, its /dev/shm is freed after the hand-back, and not by the last process to die.
        self._mounts: int | None = None
        self._soon: Callable[..., Any] = asyncio.get_running_loop().call_soon

    @property
    def holds_outcome(self) -> bool:
        return bool(self._finishing and self._finishing.waiting_for)

    @property
    def folders(self) -> Folders:
        return self._workspace.folders if self._workspace else Folders()

    def act(self, effect: Effect) -> None:
        """Do the part of an effect that cannot wait. `EffectQueue` has done any `Kill` already."""
        match effect:
            case lease.Prepare():
                self._prepare()
            case lease.Execute(first_node=first_node) if self.keeper:
                parts = self._parts
                parts.sensor.tell()  # or the sensor would take the guest for an owner
                running, traceparent = parts.node.leases[self._id], self._trace.traceparent
                self.keeper.execute(
                    parts.planner.plan(running, first_node, self._caps, traceparent, self.folders)
                )
            case lease.Terminate() if self.keeper:
                self.keeper.terminate()
            case LeaseReturned() if self.keeper:
                self._parts.keepers.give_back(self.keeper)
                self.keeper = None
                if self._mounts is not None:
                    in_thread(partial(os.close, self._mounts))

    def report(self, effect: Effect, at: float) -> None:
        """Do the part of an effect that waits until owners have their GPUs. `at` is when it was decided."""
        if isinstance(effect, LeaseEnded):
            if self._finishing:  # the scheduler has named a lease that `NodeState` has forgotten
                return
            effect = self._finish(effect)
        if isinstance(effect, lease.Report):
            if self._kind == "job":
                self._parts.scheduler.report(effect)
            else:  # the scheduler needs to know only which GPUs are held
                self._parts.scheduler.status_soon()
        self._trace.note(effect, at)
        if isinstance(effect, LeaseReturned):
            self._returned = True
            if not self.holds_outcome:
                self._on_done()

    def refuse(self, why: str) -> None:
        """Send the job back to its queue, because of the node's own trouble."""
        self._on_event(lease.Stop(Cause("failed", "refused", why)))

    def _on_event(self, event: lease.Event) -> None:
        if isinstance(event, lease.Executed):
            self._parts.scheduler.guest_started()
            if self.folders.temporary and self.keeper:  # as every sandbox has
                with suppress(OSError):
                    self._mounts = os.open(f"/proc/{self.keeper.guest_pid}/ns/mnt", os.O_RDONLY)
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
        accounts, workspaces, is_job = self._parts.accounts, self._parts.workspaces, self._kind == "job"
        if workspaces and (is_job or (self._kind == "direct" and accounts.gives_homes)):
            account, note = accounts.account_of(self._grant.launch.user), self._output.note
            self._workspace = workspaces.open(
                self._grant, account, note, done, with_home=accounts.gives_homes, with_checkpoints=is_job
            )
        else:
            done(None)

    # Before the outcome is sent.

    def _finish(self, outcome: LeaseEnded) -> LeaseEnded:
        for name, start in FINISHING.items():
            start(self, outcome, partial(self._soon, self._on_finished, name))
        outcome = replace(outcome, output_chunks=self._output.chunk_count)
        self._finishing = lease.Finishing(outcome, frozenset(FINISHING))
        return outcome

    def _on_finished(self, step: str) -> None:
        assert self._finishing
        self._finishing, outcome = lease.finish(self._finishing, step)
        if outcome:
            self._source.deliver(outcome)
            if self._returned:
                self._on_done()

    def save_workspace(self, outcome: LeaseEnded, done: Callable[[], None]) -> None:
        if self._workspace:
            self._workspace.close(outcome, done)
        else:
            done()

    def store_output(self, _: LeaseEnded, done: Callable[[], None]) -> None:
        self._output.finish(done)


# Each list's steps are started in order, and then run side by side. A step calls `done` once, at any time.
# A preparation step passes it None, or why the guest cannot start. It may also raise `OSError` as it starts.
PREPARATION: dict[str, Callable[[LeaseRunner, OnReady], None]] = {
    "keeper": LeaseRunner.contain_guest,
    "workspace": LeaseRunner.open_workspace,
}
# The next attempt must find the last commit, and whoever sees the outcome must be able to read the whole log.
# Output comes last, since the steps before it may add notes to it.
FINISHING: dict[str, Callable[[LeaseRunner, LeaseEnded, Callable[[], None]], None]] = {
    "workspace": LeaseRunner.save_workspace,
    "output": LeaseRunner.store_output,
}
