"""Which GPUs a job gets: the best ranked of those that fit. `sublet why` asks the same questions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from sublet import layout as layouts
from sublet.contracts.api import GpuVerdict
from sublet.contracts.gpus import Gpu
from sublet.contracts.layouts import Layout, Share
from sublet.units import format_duration, format_size, plural
from sublet_scheduler import fit
from sublet_scheduler.fit import Needs
from sublet_scheduler.fleet import NodeView

# A card is empty if no more than this is taken, or a 64th of it. That is the driver's share, and a display's.
_EMPTY_BYTES = 1280 * 2**20


class Kind(IntEnum):
    """Obstacles, from the soonest to clear to the least likely to."""

    WINDOW = 1
    SETTLING = 2
    RESERVED = 3
    GUEST = 4
    OWNER = 5
    UNKNOWN = 6
    OBSERVING = 7
    MEMORY = 8
    # One of the rules in `fit`.
    NEVER = 9


class Obstacle(NamedTuple):
    kind: Kind
    # Follows the GPU's name.
    text: str
    seconds: float = 0


class Offer(NamedTuple):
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
    status, hardware, limits = node.status, node.hardware_of[gpu.index], node.limits or fit.NO_LIMITS
    if rule := fit.broken_rule(needs, hardware, limits):
        return Obstacle(Kind.NEVER, rule.obstacle(needs, hardware, limits))
    if (silence := node.silence(now)) or status is None:
        return Obstacle(Kind.UNKNOWN, f"is out of reach: {silence}")
    if not status.lending:
        return Obstacle(Kind.OBSERVING, "is not for lending: its node only observes (harvest.allow_exec)")
    if status.trouble:
        return Obstacle(Kind.UNKNOWN, f"cannot be lent just now: {status.trouble}")
    if drain := node.drain_on(gpu.index):
        return Obstacle(Kind.UNKNOWN, f"was {drain.reason}")
    if gpu.lendable_in_seconds is None and gpu.idle_seconds is None:
        if gpu.state == "claimed":
            return Obstacle(Kind.OWNER, f"is {gpu.reason}")
        return Obstacle(Kind.OWNER if gpu.state == "busy" else Kind.UNKNOWN, f"is {gpu.state}: {gpu.reason}")
    lease_id = node.held.get(gpu.uuid)
    if lease_id and (job_id := node.open.get(lease_id)):
        return Obstacle(Kind.GUEST, f"is lent to job {job_id}")
    if gpu.lendable_in_seconds is None or (lease_id and gpu.lease_id == lease_id and not gpu.job_id):
        return Obstacle(Kind.SETTLING, f"is {gpu.state}: {gpu.reason}")
    if lease_id:
        return Obstacle(Kind.GUEST, "is being emptied")
    if needs.memory_bytes > (gpu.lendable_memory_bytes or 0) and not _is_empty(gpu):
        return Obstacle(Kind.MEMORY, f"has only {format_size(gpu.lendable_memory_bytes or 0)} free")
    if gpu.lendable_in_seconds:
        wait = node.wait_seconds(gpu, now)
        return Obstacle(Kind.WINDOW, f"can be lent in {format_duration(wait)}", wait)
    if gpu.uuid in node.doubted:
        return Obstacle(Kind.SETTLING, "is waiting for a fresh reading")
    return None


def _is_empty(gpu: Gpu) -> bool:
    """People ask for the size that a card is sold as, which is never all free. An empty card gives them that."""
    total, free = gpu.memory_total_bytes, gpu.lendable_memory_bytes
    return total is not None and free is not None and total - free <= max(_EMPTY_BYTES, total // 64)


def choose(needs: Needs, ranked: Iterable[Offer], cores_of: Callable[[NodeView], int]) -> Choice | None:
    """Of GPUs that suit the job, best first. If one node can take it, the one whose worst GPU of the set is best."""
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
    for node in sorted(by_node, key=lambda it: (-len(by_node[it]), -cores_of(it))):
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


class Verdict(NamedTuple):
    node: NodeView
    gpu: Gpu
    obstacle: Obstacle | None

    @property
    def distance(self) -> tuple[int, float]:
        return (self.obstacle.kind, self.obstacle.seconds) if self.obstacle else (0, 0)

    def public(self) -> GpuVerdict:
        return GpuVerdict(self.node.name, self.gpu.index, self.obstacle.text if self.obstacle else None)


def verdicts(
    needs: Needs, nodes: Iterable[NodeView], now: float, reserved: Callable[[str], Obstacle | None]
) -> list[Verdict]:
    """Every GPU, the closest to taking the job first."""
    found = [
        Verdict(node, gpu, obstacle(needs, node, gpu, now) or reserved(node.name))
        for node in nodes
        for gpu in node.gpus
    ]
    return sorted(found, key=lambda it: (it.distance, it.node.name, it.gpu.index))


def _completing(needs: Needs, ranked: Sequence[Verdict]) -> Iterator[Verdict]:
    """On each node, the last GPU that the job would have to wait for."""
    counts: dict[str, int] = {}
    for verdict in ranked:
        counts[verdict.node.name] = counts.get(verdict.node.name, 0) + 1
        if counts[verdict.node.name] == needs.gpus:
            yield verdict


def summary(needs: Needs, ranked: Sequence[Verdict]) -> str:
    """One line on why a job waits: the obstacle that stands between it and its nearest chance."""
    if not ranked:
        return "no node has reported any GPUs yet"
    if needs.layout:
        free = [Offer(it.node, it.gpu) for it in ranked if it.obstacle is None]
        if choose(needs, free, NodeView.free_cores):
            return "about to be placed"
        if (nearest := ranked[0].obstacle) and nearest.kind != Kind.GUEST:
            return f"GPU {ranked[0].gpu.index} of {ranked[0].node.name} {nearest.text}"
        cores = sum(node.free_cores() for node in {it.node for it in free})
        return f"its ranks do not fit on what is free: {plural(len(free), 'GPU')} and {plural(cores, 'core')}"
    last = next(_completing(needs, ranked), None)
    if last is None:
        return f"no node that is reporting has {plural(needs.gpus, 'GPU')}"
    if last.obstacle is None:
        return "about to be placed"
    if last.obstacle.kind == Kind.GUEST and needs.gpus == 1:
        return "every GPU that can be lent has a job"
    where = f" of {last.node.name}" if any(it.node is not last.node for it in ranked) else ""
    text = f"GPU {last.gpu.index}{where} {last.obstacle.text}"
    return text if needs.gpus == 1 else f"needs {needs.gpus} GPUs on one node; {text}"
