"""Reservations: nodes that are kept for a large job that has waited a while, so that small jobs cannot starve it.

They are nodes on which only guests are in its way. A job later in the order may still run there, if its
time limit says that it will have gone before they have. A guest with no limit is expected to run for as
long again as it has.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from sublet.contracts.base import Now
from sublet.contracts.jobs import Job
from sublet_scheduler.jobs.job_queue import QueueClass, QueueEntry
from sublet_scheduler.jobs.requirements import Needs
from sublet_scheduler.nodes.view import NodeView
from sublet_scheduler.placement import choose
from sublet_scheduler.placement.choose import GpuOffer, ObstacleKind

_MOST_RESERVATIONS = 4
_REPLAN_SECONDS = 1.0


class Reservation(NamedTuple):
    job_id: str
    nodes: frozenset[str]
    # When it is expected to start, and when that was worked out.
    due_at: float
    made_at: float


class Reservations:
    def __init__(self, after_seconds: float, jobs: Mapping[str, Job]) -> None:
        # Each node's reservation. They are made by the jobs that the last round could not place.
        self.in_force: dict[str, Reservation] = {}
        self._after_seconds = after_seconds
        self._jobs = jobs
        self._blocked_since: dict[QueueClass, float] = {}
        self._last: dict[QueueClass, Reservation] = {}
        self._blocked: set[QueueClass] = set()
        self._made = 0

    def begin_round(self, is_waiting: Callable[[QueueClass], bool]) -> None:
        self.in_force, self._blocked, self._made = {}, set(), 0
        for queue_class in [it for it in self._blocked_since if not is_waiting(it)]:
            del self._blocked_since[queue_class]
            self._last.pop(queue_class, None)

    def blocks(self, needs: Needs, node: str, now: float) -> Reservation | None:
        kept = self.in_force.get(node)
        return kept if kept and not 0 < needs.seconds <= kept.due_at - now else None

    def blocked(self, entry: QueueEntry, nodes: Collection[NodeView], now: Now) -> None:
        """Note that a job could not be placed. Nodes are kept only for the first such job of its class in a round."""
        job_id, queue_class, needs = entry.job_id, entry.queue_class, entry.needs
        if (needs.gpus == 1 and not needs.layout) or queue_class in self._blocked:
            return
        self._blocked.add(queue_class)
        waited = now.clock - self._blocked_since.setdefault(queue_class, now.clock)
        if waited < self._after_seconds or self._made >= _MOST_RESERVATIONS:
            return
        kept = self._last.get(queue_class)
        if kept is None or kept.job_id != job_id or now.clock - kept.made_at >= _REPLAN_SECONDS:
            open_nodes = [it for it in nodes if it.name not in self.in_force]
            # The same nodes for as long as they will do, or each would be given up just before it was empty.
            same = [it for it in open_nodes if kept and it.name in kept.nodes]
            kept = self._last[queue_class] = (
                self._plan(job_id, needs, same, now)
                or self._plan(job_id, needs, open_nodes, now)
                or Reservation(job_id, frozenset(), 0, now.clock)
            )
        self._made += bool(kept.nodes)
        self.in_force = dict.fromkeys(kept.nodes, kept) | self.in_force

    def _plan(self, job_id: str, needs: Needs, nodes: Collection[NodeView], now: Now) -> Reservation | None:
        waits: dict[str, float] = {}
        offers = []
        for node in nodes:
            for gpu in node.gpus:
                found = choose.obstacle(needs, node, gpu, now.clock)
                if found is None or found.kind <= ObstacleKind.GUEST:
                    wait = found.seconds if found else 0
                    job_there = node.open_leases.get(node.held.get(gpu.uuid, ""))
                    waits[gpu.uuid] = _seconds_left(self._jobs[job_there], now) if job_there else wait
                    offers.append(GpuOffer(node, gpu))
        offers.sort(key=lambda it: waits[it.gpu.uuid])
        if (chosen := choose.choose(needs, offers, lambda node: node.cores)) is None:
            return None
        wait = max(waits[gpu.uuid] for pick in chosen.picks for gpu in pick.gpus)
        names = frozenset(pick.node.name for pick in chosen.picks)
        return Reservation(job_id, names, now.clock + wait, now.clock)


def _seconds_left(job: Job, now: Now) -> float:
    ran = max(now.wall - job.attempts[-1].granted_at, 0)
    return max(job.ttl_seconds - ran, 0) if job.ttl_seconds else ran
