"""Keeps the leases on each node in step with the jobs' records.

Lost messages need no timers. Each status from an executor is compared with the records, and answered with the
difference.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.jobs import Attempt, Job, Part
from sublet.contracts.leases import ExecutorStatus, LeaseCommand, LeaseEnded, Release, Renew, Start
from sublet_scheduler.jobs import grants, lifecycle, multi_node, snapshots
from sublet_scheduler.jobs.table import JobTable
from sublet_scheduler.nodes.view import NodeView

# Of one user on one node. Otherwise a user whose share is full would take all the node's places for saving.
_MOST_SAVING = 6


class Reconciler:
    def __init__(
        self, epoch: int, table: JobTable, nodes: Mapping[str, NodeView], shared_checkpoints: str | None
    ) -> None:
        self.epoch = epoch
        # The commands to send once the changes that led to them are in the journal, each with its node.
        self.commands: list[tuple[str, LeaseCommand]] = []
        self._table = table
        self._nodes = nodes
        self._shared_checkpoints = shared_checkpoints

    def send(self, node: str, command: LeaseCommand) -> None:
        self.commands.append((node, command))

    def send_grant(self, job: Job, part: Part, status: ExecutorStatus) -> None:
        self.send(part.node, grants.grant(job, part, status, self.epoch, self._shared_checkpoints))

    def answer_status(self, node: NodeView, status: ExecutorStatus, now: Now) -> None:
        """Grant the leases that the node lacks, renew those that it has, and release those that are not wanted."""
        phases = {lease.lease_id: lease.phase for lease in status.leases if not lease.direct}
        renew = []
        for lease_id, job_id in node.open_leases.items():
            job = self._table.jobs[job_id]
            if reason := multi_node.why_stop(job):
                self.send(node.name, Release(self.epoch, lease_id, reason))
            elif lease_id in status.saving:
                job = replace(job, reason=f"saving its files on {node.name}") if not job.layout else job
            elif lease_id not in phases:
                self.send_grant(job, job.open_parts[lease_id], status)
            else:
                renew.append(lease_id)
                if job.layout and phases[lease_id] == "starting":
                    self._start_if_all_reserved(job.attempts[-1])
            if phases.get(lease_id) == "running":
                job = lifecycle.started(job, now.wall)
            # An earlier attempt's problem is shown until this one has saved, or has a problem of its own.
            has_spoken = lease_id in status.unsaved or lease_id in node.unsaved_leases
            if has_spoken or (job.unsaved and job.attempts[-1].saved_at):
                job = snapshots.with_problem(job, node.name, status.unsaved.get(lease_id))
            self._table.put(job, now)
        node.unsaved_leases = frozenset(status.unsaved)
        saving = Counter(
            self._table.jobs[node.open_leases[it]].user for it in status.saving if it in node.open_leases
        )
        node.busy_saving = frozenset(user for user, count in saving.items() if count >= _MOST_SAVING)
        if renew and status.renews:
            ttl = status.max_lease_ttl_seconds
            self.send(node.name, Renew(self.epoch, tuple(renew), status.start_id, status.node_clock, ttl))
        for lease_id, phase in phases.items():
            if lease_id not in node.open_leases and phase not in ("stopping", "returning"):
                self.send(node.name, Release(self.epoch, lease_id, "its job has moved on"))

    def lease_ended(self, node: NodeView, outcome: LeaseEnded, now: Now) -> None:
        lease_id = outcome.lease_id
        if lease_id not in node.open_leases:  # it is a repeat, or too late: the first outcome stands
            return
        job, outcome = self._table.jobs[node.open_leases[lease_id]], lifecycle.understood(outcome)
        if outcome.reason == "refused" or outcome.status == "preempted":
            node.taken_back_at.update(dict.fromkeys(job.open_parts[lease_id].gpu_uuids, outcome.node_clock))
        self._table.put(multi_node.ended(snapshots.after_lease(job, node.name, outcome), outcome), now)
        never_held = outcome.started_at is None and outcome.reason in ("refused", "cancelled", "lost")
        if never_held or lease_id in node.returned_early:
            node.free(lease_id)

    def lease_returned(self, node: NodeView, lease_id: str, handback_seconds: float | None, now: Now) -> None:
        if lease_id in node.open_leases:  # the outcome waits for the guest's output, and this event does not
            node.returned_early.add(lease_id)
        else:
            node.free(lease_id)
        job = self._table.jobs.get(grants.job_id_in(lease_id))
        if job and handback_seconds is not None:
            self._table.put(lifecycle.handed_back(job, node.name, lease_id, handback_seconds), now)

    def lose_leases(self, node: NodeView, detail: str, now: Now) -> None:
        lost = partial(LeaseEnded, status="failed", reason="lost", detail=detail, node_clock=0)
        for lease_id in list(node.open_leases):
            self.lease_ended(node, lost(lease_id=lease_id, ended_at=now.wall), now)

    def _start_if_all_reserved(self, attempt: Attempt) -> None:
        """Send `Start` to a job's nodes. It is decided from their statuses, so a new leader needs no record of it."""
        leases = [
            (it, self._nodes[it.node].lease(it.lease_id)) for it in attempt.parts if it.node in self._nodes
        ]
        reserved = {part.lease_id: lease.rendezvous for part, lease in leases if lease and lease.rendezvous}
        # A part that has ended already counts as reserved.
        if not all(part.outcome or part.lease_id in reserved for part in attempt.parts):
            return
        first = next(iter(reserved.values()))
        on_loopback = [it.address.startswith("127.") for it in reserved.values()]
        if on_loopback[0] and not all(on_loopback):
            first = replace(first, address=attempt.node)
        for part, lease in leases:
            if lease and lease.phase == "starting":
                self.send(part.node, Start(self.epoch, part.lease_id, first))
