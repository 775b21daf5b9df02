"""Why a job waits: what stands in its way on each GPU. It uses the same rules as placement."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from sublet.contracts.gpus import Gpu
from sublet.contracts.scheduler_api import GpuVerdict
from sublet.units import plural
from sublet_scheduler.jobs.requirements import Needs
from sublet_scheduler.nodes.view import NodeView
from sublet_scheduler.placement.choose import GpuOffer, Obstacle, ObstacleKind, choose, obstacle


class GpuStanding(NamedTuple):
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
) -> list[GpuStanding]:
    """Every GPU, the closest to taking the job first."""
    found = [
        GpuStanding(node, gpu, obstacle(needs, node, gpu, now) or reserved(node.name))
        for node in nodes
        for gpu in node.gpus
    ]
    return sorted(found, key=lambda it: (it.distance, it.node.name, it.gpu.index))


def _last_awaited(needs: Needs, ranked: Sequence[GpuStanding]) -> GpuStanding | None:
    """The last GPU that the job would have to wait for, on the node that is closest to having enough."""
    counts: Counter[str] = Counter()
    for standing in ranked:
        counts[standing.node.name] += 1
        if counts[standing.node.name] == needs.gpus:
            return standing
    return None


def summary(needs: Needs, ranked: Sequence[GpuStanding]) -> str:
    """One line on why a job waits: the obstacle on the GPUs that are closest to taking it."""
    if not ranked:
        return "no node has reported any GPUs yet"
    if needs.layout:
        free = [GpuOffer(it.node, it.gpu) for it in ranked if it.obstacle is None]
        if choose(needs, free, NodeView.free_cores):
            return "about to be placed"
        if (nearest := ranked[0].obstacle) and nearest.kind != ObstacleKind.GUEST:
            return f"GPU {ranked[0].gpu.index} of {ranked[0].node.name} {nearest.text}"
        cores = sum(node.free_cores() for node in {it.node for it in free})
        return f"its ranks do not fit on what is free: {plural(len(free), 'GPU')} and {plural(cores, 'core')}"
    if (last := _last_awaited(needs, ranked)) is None:
        return f"no node that is reporting has {plural(needs.gpus, 'GPU')}"
    if last.obstacle is None:
        return "about to be placed"
    if last.obstacle.kind == ObstacleKind.GUEST and needs.gpus == 1:
        return "every GPU that can be lent has a job"
    where = f" of {last.node.name}" if any(it.node is not last.node for it in ranked) else ""
    text = f"GPU {last.gpu.index}{where} {last.obstacle.text}"
    return text if needs.gpus == 1 else f"needs {needs.gpus} GPUs on one node; {text}"
