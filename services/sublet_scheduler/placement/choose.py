"""Which GPUs a job gets: the best ranked of those that fit. `sublet why` asks the same questions."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple

from sublet.contracts.gpus import Gpu
from sublet.contracts.layouts import Layout, Share
from sublet.jobspec import layout as layouts
from sublet.units import format_duration, format_size
from sublet_scheduler.jobs import requirements
from sublet_scheduler.jobs.requirements import Needs
from sublet_scheduler.nodes.view import NodeView

# A card is empty if no more than this is taken, or a 64th of it. That is the driver's share, and a display's.
_EMPTY_BYTES = 1280 * 2**20


class ObstacleKind(IntEnum):
    """Obstacles, from the soonest to clear to the least likely to."""

    WINDOW = 1
    SETTLING = 2
    RESERVED = 3
    GUEST = 4
    OWNER = 5
    UNKNOWN = 6
    OBSERVING = 7
    MEMORY = 8
    # The GPU fails one of `requirements.RULES`, or the job rules out its node.
    NEVER = 9


class Obstacle(NamedTuple):
    kind: ObstacleKind
    # These words follow the GPU's name.
    text: str
    seconds: float = 0


class GpuOffer(NamedTuple):
    node: NodeView
    gpu: Gpu


class Pick(NamedTuple):
    node: NodeView
    gpus: list[Gpu]
    share: Share | None = None


class Choice(NamedTuple):
    picks: list[Pick]
    counts: layouts.Counts | None = None


ANY_JOB = Needs(1, 0, "", 0)


def obstacle(needs: Needs, node: NodeView, gpu: Gpu, now: float) -> Obstacle | None:
    status, hardware, limits = node.status, node.hardware_of[gpu.index], node.limits or requirements.NO_LIMITS
    if text := needs.rules_out(node.name):
        return Obstacle(ObstacleKind.NEVER, text)
    if rule := requirements.broken_rule(needs, hardware, limits):
        return Obstacle(ObstacleKind.NEVER, rule.obstacle(needs, hardware, limits))
    if (silence := node.silence(now)) or status is None:
        return Obstacle(ObstacleKind.UNKNOWN, f"is out of reach: {silence}")
    if not status.lending:
        text = "is not for lending: its node only observes (harvest.allow_exec)"
        return Obstacle(ObstacleKind.OBSERVING, text)
    if status.trouble:
        return Obstacle(ObstacleKind.UNKNOWN, f"cannot be lent just now: {status.trouble}")
    if needs.user in node.busy_saving:
        return Obstacle(
            ObstacleKind.UNKNOWN, f"is on a node that is still saving the files of {needs.user}'s jobs"
        )
    if drain := node.drain_on(gpu.index):
        return Obstacle(ObstacleKind.UNKNOWN, f"was {drain.reason}")
    if gpu.lendable_in_seconds is None and gpu.idle_seconds is None:
        if gpu.state == "claimed":
            return Obstacle(ObstacleKind.OWNER, f"is {gpu.reason}")
        kind = ObstacleKind.OWNER if gpu.state == "busy" else ObstacleKind.UNKNOWN
        return Obstacle(kind, f"is {gpu.state}: {gpu.reason}")
    lease_id = node.held.get(gpu.uuid)
    if lease_id and (job_id := node.open_leases.get(lease_id)):
        return Obstacle(ObstacleKind.GUEST, f"is lent to job {job_id}")
    if gpu.lendable_in_seconds is None or (lease_id and gpu.lease_id == lease_id and not gpu.job_id):
        return Obstacle(ObstacleKind.SETTLING, f"is {gpu.state}: {gpu.reason}")
    if lease_id:
        return Obstacle(ObstacleKind.GUEST, "is being emptied")
    if needs.memory_bytes > (gpu.lendable_memory_bytes or 0) and not _is_empty(gpu):
        return Obstacle(ObstacleKind.MEMORY, f"has only {format_size(gpu.lendable_memory_bytes or 0)} free")
    if gpu.lendable_in_seconds:
        wait = node.wait_seconds(gpu, now)
        return Obstacle(ObstacleKind.WINDOW, f"can be lent in {format_duration(wait)}", wait)
    if gpu.uuid in node.taken_back_at:
        return Obstacle(ObstacleKind.SETTLING, "is waiting for a fresh reading")
    return None


def _is_empty(gpu: Gpu) -> bool:
    """Whether a card is empty. It then counts as having the size that it is sold as, which is never all free."""
    total, free = gpu.memory_total_bytes, gpu.lendable_memory_bytes
    return total is not None and free is not None and total - free <= max(_EMPTY_BYTES, total // 64)


def choose(needs: Needs, ranked: Iterable[GpuOffer], cores_of: Callable[[NodeView], int]) -> Choice | None:
    """Choose among GPUs that suit the job, given best first. The first node to offer enough of them gets it."""
    by_node: dict[NodeView, list[Gpu]] = {}
    for node, gpu in ranked:
        gpus = by_node.setdefault(node, [])
        gpus.append(gpu)
        if needs.layout:
            if choice := _lay_out(needs.layout, {node: gpus}, cores_of):
                return choice
        elif len(gpus) == needs.gpus:
            return Choice([Pick(node, sorted(gpus, key=lambda it: it.index))])
    if needs.layout is None:
        return None
    # $CPN and $GPN must mean the same on every node of a job.
    kinds: dict[object, dict[NodeView, list[Gpu]]] = {}
    joined = (it for it in by_node if (it.limits or requirements.NO_LIMITS).network)
    for node in sorted(joined, key=lambda it: (-len(by_node[it]), -cores_of(it))):
        kinds.setdefault(layouts.depends_on_node(needs.layout) and node.size, {})[node] = by_node[node]
    return next(filter(None, (_lay_out(needs.layout, nodes, cores_of) for nodes in kinds.values())), None)


def _lay_out(
    layout: Layout, free: dict[NodeView, list[Gpu]], cores_of: Callable[[NodeView], int]
) -> Choice | None:
    nodes = list(free)
    try:
        counts = layouts.resolve(layout, *nodes[0].size)
    except ValueError:
        return None
    if (shares := layouts.pack(counts, ((cores_of(it), len(free[it])) for it in nodes))) is None:
        return None
    # Cores are lent only along with a GPU, whose owner can then take them back.
    picks = [
        Pick(nodes[at], sorted(free[nodes[at]][: max(share.gpus, 1)], key=lambda it: it.index), share)
        for at, share in shares.items()
    ]
    return Choice(picks, counts)
