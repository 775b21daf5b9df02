"""Which GPUs a job gets: those idle longest, among those that fit. `sublet why` asks the same questions."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from sublet.contracts.api import GpuVerdict
from sublet.contracts.gpus import Gpu
from sublet.contracts.jobs import Job
from sublet.contracts.journal import Hardware
from sublet.units import format_duration, format_size, plural
from sublet_scheduler.fleet import NodeView


class Needs(NamedTuple):
    """All that placement knows of a job. Jobs with equal needs wait in one line."""

    gpus: int
    memory_bytes: int
    model: str
    seconds: float
    user: str | None = None
    cpus: float = 0
    host_memory_bytes: int = 0

    @classmethod
    def of(cls, job: Job) -> "Needs":
        return cls(
            job.gpus,
            job.gpu_memory_bytes or 0,
            job.gpu_model or "",
            job.ttl_seconds or 0,
            job.user,
            job.cpus or 0,
            job.memory_bytes or 0,
        )

    def suits_model(self, model: str | None) -> bool:
        """Any part of the name, in any case. A number must be whole: an A10 is no A100."""
        wanted, name = self.model.lower(), (model or "").lower()
        return not wanted or any(
            name.startswith(wanted, at)
            and not (wanted[-1].isdigit() and name[at + len(wanted) :][:1].isdigit())
            for at in range(len(name))
        )


class Kind(IntEnum):
    """Obstacles, from the soonest to clear to the least likely to."""

    WINDOW = 1
    SETTLING = 2
    GUEST = 3
    OWNER = 4
    UNKNOWN = 5
    OBSERVING = 6
    MEMORY = 7
    TIME = 8
    MODEL = 9


class Obstacle(NamedTuple):
    kind: Kind
    # Follows the GPU's name.
    text: str
    seconds: float = 0


class Offer(NamedTuple):
    node: NodeView
    gpu: Gpu


_ANY_JOB = Needs(1, 0, "", 0)


def obstacle(needs: Needs, node: NodeView, gpu: Gpu, now: float) -> Obstacle | None:
    status = node.status
    if gpu.model and not needs.suits_model(gpu.model):
        return Obstacle(Kind.MODEL, f"is a {gpu.model}")
    if gpu.memory_total_bytes is not None and needs.memory_bytes > gpu.memory_total_bytes:
        return Obstacle(Kind.MODEL, f"has only {format_size(gpu.memory_total_bytes)}")
    if (silence := node.silence(now)) or status is None:
        return Obstacle(Kind.UNKNOWN, f"is out of reach: {silence}")
    if not status.lending:
        return Obstacle(Kind.OBSERVING, "is not for lending: its node only observes (harvest.allow_exec)")
    if not status.renews and needs.seconds > status.max_lease_ttl_seconds:
        return Obstacle(Kind.TIME, f"is lent for {format_duration(status.max_lease_ttl_seconds)} at most")
    if needs.user is not None and status.users is not None and needs.user not in status.users:
        return Obstacle(Kind.MODEL, f"is on a node that does not run jobs of {needs.user}")
    if status.cpus_per_gpu and needs.cpus > status.cpus_per_gpu * needs.gpus:
        return Obstacle(Kind.MODEL, f"comes with only {status.cpus_per_gpu:g} cores")
    if status.memory_per_gpu_bytes and needs.host_memory_bytes > status.memory_per_gpu_bytes * needs.gpus:
        return Obstacle(
            Kind.MODEL, f"comes with only {format_size(status.memory_per_gpu_bytes)} of host memory"
        )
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
    if needs.memory_bytes > (gpu.lendable_memory_bytes or 0):
        return Obstacle(Kind.MEMORY, f"has only {format_size(gpu.lendable_memory_bytes or 0)} free")
    if gpu.lendable_in_seconds:
        wait = node.wait_seconds(gpu, now)
        return Obstacle(Kind.WINDOW, f"can be lent in {format_duration(wait)}", wait)
    if gpu.uuid in node.doubted:
        return Obstacle(Kind.SETTLING, "is waiting for a fresh reading")
    return None


def offers(nodes: Iterable[NodeView], now: float) -> list[Offer]:
    """Every GPU that could be lent now, longest idle first."""
    free = [Offer(node, gpu) for node in nodes for gpu in node.gpus if not obstacle(_ANY_JOB, node, gpu, now)]
    return sorted(free, key=lambda it: (-it.node.idle_seconds(it.gpu, now), it.node.name, it.gpu.index))


def choose(needs: Needs, ranked: Iterable[Offer], now: float) -> list[Offer] | None:
    """All on one node: the one whose least idle GPU of the set has been idle longest."""
    by_node: dict[str, list[Offer]] = {}
    for offer in ranked:
        if not obstacle(needs, offer.node, offer.gpu, now):
            chosen = by_node.setdefault(offer.node.name, [])
            chosen.append(offer)
            if len(chosen) == needs.gpus:
                return sorted(chosen, key=lambda it: it.gpu.index)
    return None


def impossibility(needs: Needs, nodes: Iterable[NodeView]) -> str | None:
    """Why no node ever seen could run the job. What is not known gets the benefit of the doubt."""
    fleet = {node.hardware for node in nodes if node.hardware}
    if not fleet:
        return None

    def fits(gpu: Hardware) -> bool:
        roomy = gpu.memory_bytes is None or needs.memory_bytes <= gpu.memory_bytes
        return roomy and (gpu.model is None or needs.suits_model(gpu.model))

    most = max(sum(map(fits, hardware)) for hardware in fleet)
    if most >= needs.gpus:
        return None
    if most:
        kind = "such GPUs" if needs.model or needs.memory_bytes else "GPUs"
        return f"it asks for {needs.gpus} GPUs on one node, and no node has more {kind} than {most}"
    every = {gpu for hardware in fleet for gpu in hardware}
    if sizes := [gpu.memory_bytes or 0 for gpu in every if needs.suits_model(gpu.model)]:
        asked, largest = format_size(needs.memory_bytes), format_size(max(sizes))
        return f"it asks for {asked} on a GPU, and the largest has {largest}"
    models = sorted({gpu.model or "unknown" for gpu in every})
    return f"no GPU's model matches {needs.model!r}; the fleet has: {', '.join(models[:20])}"


class Verdict(NamedTuple):
    node: NodeView
    gpu: Gpu
    obstacle: Obstacle | None

    @property
    def distance(self) -> tuple[int, float]:
        return (self.obstacle.kind, self.obstacle.seconds) if self.obstacle else (0, 0)

    def public(self) -> GpuVerdict:
        return GpuVerdict(self.node.name, self.gpu.index, self.obstacle.text if self.obstacle else None)


def verdicts(needs: Needs, nodes: Iterable[NodeView], now: float) -> list[Verdict]:
    """Every GPU, the closest to taking the job first."""
    found = [Verdict(node, gpu, obstacle(needs, node, gpu, now)) for node in nodes for gpu in node.gpus]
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
