"""So that small jobs cannot starve a large one: after it has waited a while, nodes are kept for it.

They are nodes on which only guests are in its way. A job later in the order may still run there, if its
time limit says that it will have gone before they have. A guest with no limit is expected to run for as
long again as it has.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from sublet.contracts.base import Now
from sublet.contracts.jobs import Job
from sublet_scheduler.jobs.job_queue import QueueClass, QueueEntry
from sublet_scheduler.jobs.requirements import Needs
from sublet_scheduler.nodes.view import NodeView
from sublet_scheduler.placement import choose
from sublet_scheduler.placement.choose import GpuOffer, ObstacleKind

_MOST = 4
_RETHINK_SECONDS = 1.0


class Reservation(NamedTuple):
    job_id: str
    nodes: frozenset[str]
    # When it is expected to start, and when that was worked out.
    due_at: float
    made_at: float


class Reservations:
    def __init__(self, after_seconds: float, job_of: Callable[[str], Job]) -> None:
        # By node: those made by the jobs that the last round could not place.
        self.in_force: dict[str, Reservation] = {}
        self._after_seconds = after_seconds
        self._job_of = job_of
        self._blocked_since: dict[QueueClass, float] = {}
        self._last: dict[QueueClass, Reservation] = {}
        self._blocked: set[QueueClass] = set()
        self._made = 0

    def begin_round(self, is_waiting: Callable[[QueueClass], bool]) -> None:
        self.in_force, self._blocked, self._made = {}, set(), 0
        for line in [it for it in self._blocked_since if not is_waiting(it)]:
            del self._blocked_since[line]
            self._last.pop(line, None)

    def bars(self, needs: Needs, node: str, now: float) -> Reservation | None:
        kept = self.in_force.get(node)
        return kept if kept and not 0 < needs.seconds <= kept.due_at - now else None

    def blocked(self, ticket: QueueEntry, nodes: Collection[NodeView], now: Now) -> None:
        """Nodes are kept only for the first job of a line that a round could not place."""
        job_id, line, needs = ticket.job_id, ticket.line, ticket.needs
        if (needs.gpus == 1 and not needs.layout) or line in self._blocked:
            return
        self._blocked.add(line)
        if (
            now.clock - self._blocked_since.setdefault(line, now.clock) < self._after_seconds
            or self._made >= _MOST
        ):
            return
        kept = self._last.get(line)
        if kept is None or kept.job_id != job_id or now.clock - kept.made_at >= _RETHINK_SECONDS:
            open_nodes = [it for it in nodes if it.name not in self.in_force]
            # The same nodes for as long as they will do, or each would be given up just before it was empty.
            same = [it for it in open_nodes if kept and it.name in kept.nodes]
            kept = self._last[line] = (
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
                    guest = node.open.get(node.held.get(gpu.uuid, ""))
                    waits[gpu.uuid] = (
                        _left(self._job_of(guest), now) if guest else found.seconds if found else 0
                    )
                    offers.append(GpuOffer(node, gpu))
        offers.sort(key=lambda it: waits[it.gpu.uuid])
        if (chosen := choose.choose(needs, offers, lambda node: node.cores)) is None:
            return None
        wait = max(waits[gpu.uuid] for pick in chosen.picks for gpu in pick.gpus)
        return Reservation(
            job_id, frozenset(pick.node.name for pick in chosen.picks), now.clock + wait, now.clock
        )


def _left(job: Job, now: Now) -> float:
    ran = max(now.wall - job.attempts[-1].granted_at, 0)
    return max(job.ttl_seconds - ran, 0) if job.ttl_seconds else ran
