"""Which GPUs a job gets: the best ranked of those that fit. `sublet why` asks the same questions."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from sublet import layout as layouts
from sublet.contracts.api import GpuVerdict
from sublet.contracts.gpus import Gpu
from sublet.contracts.jobs import Job
from sublet.contracts.journal import Hardware
from sublet.contracts.layouts import Layout, Share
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
    layout: Layout | None = None

    @classmethod
    def of(cls, job: Job) -> "Needs":
        return cls(
            1 if job.layout else job.gpus,
            job.gpu_memory_bytes or 0,
            job.gpu_model or "",
            job.ttl_seconds or 0,
            job.user,
            job.cpus or 0,
            job.memory_bytes or 0,
            job.layout,
        )

    @property
    def least_gpus(self) -> int:
        """A layout may need more, on the nodes that it gets."""
        if self.layout is None or layouts.depends_on_node(self.layout):
            return self.gpus
        counts = layouts.resolve(self.layout, 1, 1)
        return max(counts.gpu_ranks * counts.gpus_per_rank, -(-counts.ranks // counts.ranks_per_node))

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
    RESERVED = 3
    GUEST = 4
    OWNER = 5
    UNKNOWN = 6
    OBSERVING = 7
    MEMORY = 8
    TIME = 9
    MODEL = 10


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
    status = node.status
    if gpu.model and not needs.suits_model(gpu.model):
        return Obstacle(Kind.MODEL, f"is a {gpu.model}")
    if gpu.memory_total_bytes is not None and needs.memory_bytes > gpu.memory_total_bytes:
        return Obstacle(Kind.MODEL, f"has only {format_size(gpu.memory_total_bytes)}")
    if (silence := node.silence(now)) or status is None:
        return Obstacle(Kind.UNKNOWN, f"is out of reach: {silence}")
    if not status.lending:
        return Obstacle(Kind.OBSERVING, "is not for lending: its node only observes (harvest.allow_exec)")
    if status.trouble:
        return Obstacle(Kind.UNKNOWN, f"cannot be lent just now: {status.trouble}")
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
    if needs.layout and not status.network and needs.layout != Layout(cpu_threads=needs.layout.cpu_threads):
        return Obstacle(Kind.MODEL, "is on a node whose sandbox gives ranks no network (guests.network)")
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


def _over_cap(gpus: int, cap: int | None) -> str | None:
    over = cap is not None and gpus > cap
    return f"it needs {plural(gpus, 'GPU')}, and you may lease {cap} at once" if over else None


def _no_room_for(
    layout: Layout, sizes: Collection[tuple[tuple[int, int], int]], cap: int | None
) -> str | None:
    """Each node is given by its size, and by how many of its GPUs suit the job."""
    problem, over_cap = None, []
    for size in sorted({size for size, _ in sizes}):
        alike = [(it[0], gpus) for it, gpus in sizes if it == size or not layouts.depends_on_node(layout)]
        try:
            needed = layouts.plan(layout, *size).nodes
            kind = f"{plural(size[0], 'core')} and {plural(size[1], 'GPU')}"
            problem = f"it needs {plural(needed, 'node')} with {kind}, and the fleet has fewer"
        except ValueError as error:
            problem = str(error)
        with suppress(ValueError):
            if shares := layouts.pack(
                layouts.resolve(layout, *size), sorted(alike, key=lambda it: it[::-1], reverse=True)
            ):
                if not (excess := _over_cap(sum(max(it.gpus, 1) for it in shares.values()), cap)):
                    return None
                over_cap.append(excess)
    if over_cap:
        return over_cap[0]
    return f"its layout does not fit the fleet: {problem}"


def impossibility(needs: Needs, nodes: Collection[NodeView], cap: int | None = None) -> str | None:
    """Why no node ever seen could run the job, within its user's cap. What is not known gets the benefit of the doubt."""
    if excess := _over_cap(needs.least_gpus, cap):
        return excess
    fleet = {node.hardware for node in nodes if node.hardware}
    if not fleet:
        return None

    def fits(gpu: Hardware) -> bool:
        roomy = gpu.memory_bytes is None or needs.memory_bytes <= gpu.memory_bytes
        return roomy and (gpu.model is None or needs.suits_model(gpu.model))

    most = max(sum(map(fits, hardware)) for hardware in fleet)
    if (
        most
        and needs.layout
        and all(node.cores or (node.status and node.status.cores == 0) for node in nodes if node.hardware)
    ):
        sizes_and_gpus = [(node.size, count) for node in nodes if (count := sum(map(fits, node.hardware)))]
        return _no_room_for(needs.layout, sizes_and_gpus, cap)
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
