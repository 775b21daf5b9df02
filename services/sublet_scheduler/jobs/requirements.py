"""Whether a GPU could ever run a job, whatever it is doing now.

`RULES` is the one list of such rules. Admission refuses a job that no GPU passes them for, placement skips
the GPUs that fail one, and `sublet why` names the rule. `Needs.rules_out` does the same for nodes' names.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, cast

from msgspec.structs import replace

from sublet.contracts.features import lacks_apptainer
from sublet.contracts.jobs import Job
from sublet.contracts.journal import Hardware
from sublet.contracts.layouts import Count, Layout
from sublet.contracts.leases import NodeLimits
from sublet.formats.suggest import did_you_mean
from sublet.jobspec import layout as layouts
from sublet.units import format_duration, format_size, plural
from sublet_scheduler.jobs import missing_folder
from sublet_scheduler.jobs.grants import features_of

_GIB = 2**30
# What is not known of a node rules nothing out.
NO_LIMITS = NodeLimits()


class Needs(NamedTuple):
    """All that placement knows of a job. The amounts are for each GPU, and 0 asks for nothing."""

    gpus: int
    memory_bytes: int
    model: str
    seconds: float
    # An empty name stands for any user.
    user: str = ""
    cpus: float = 0
    host_memory_bytes: int = 0
    layout: Layout | None = None
    # Whether its ranks are sure to be on several nodes.
    network: bool = False
    features: tuple[str, ...] = ()
    # The nodes of --node, where none means any; those of --exclude; and those found to lack its working folder.
    only: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()
    without_folder: frozenset[str] = frozenset()

    @classmethod
    def of(cls, job: Job) -> "Needs":
        gpus = 1 if job.layout else job.gpus
        return cls(
            gpus,
            job.gpu_memory_bytes or 0,
            job.gpu_model or "",
            job.ttl_seconds or 0,
            job.user,
            round((job.cpus or 0) / gpus, 9),
            ((job.memory_bytes or 0) + gpus - 1) // gpus,
            job.layout,
            job.layout is not None and _spans_nodes(job.layout),
            features_of(job),
            _shared(job.node),
            _shared(job.exclude),
            _shared(missing_folder.nodes_without(job)),
        )

    def least(self, other: "Needs") -> "Needs":
        """Needs that fit wherever either of these two fits. Both must be of one user."""
        return Needs(
            min(self.gpus, other.gpus),
            min(self.memory_bytes, other.memory_bytes),
            self.model if self.model == other.model else "",
            min(self.seconds, other.seconds),
            self.user,
            min(self.cpus, other.cpus),
            min(self.host_memory_bytes, other.host_memory_bytes),
            self.layout and other.layout and _least_layout(self.layout, other.layout),
            self.network and other.network,
            tuple(it for it in self.features if it in other.features),
            self.only and other.only and self.only | other.only,
            self.excluded & other.excluded,
            self.without_folder & other.without_folder,
        )

    def rules_out(self, node: str) -> str | None:
        """Why a node's name rules it out. The words follow the name of one of its GPUs."""
        if node in self.excluded:
            return "is on a node that --exclude names"
        if self.only and node not in self.only:
            return "is on a node that --node does not name"
        if node in self.without_folder:
            return "is on a node that lacks its working folder or its environment (see --sync and --setup)"
        return None

    @property
    def least_gpus(self) -> int:
        """The fewest GPUs that the job can take. A layout may need more, on the nodes that it gets."""
        if self.layout is None or layouts.depends_on_node(self.layout):
            return self.gpus
        counts = layouts.resolve(self.layout, 1, 1)
        return max(counts.gpu_ranks * counts.gpus_per_rank, math.ceil(counts.ranks / counts.ranks_per_node))

    def unknown_to(self, node: NodeLimits) -> str:
        """The job's features that a node lacks, as text."""
        known = self.features if node.features is None else node.features
        unknown = [it for it in self.features if it not in known]
        return ", ".join(it for it in unknown if it.rpartition(".")[0] not in unknown)

    def suits_model(self, model: str) -> bool:
        """Whether the model asked for is part of this name, in any case. A number must be whole: an A10 is no A100."""
        wanted = self.model.lower()
        ending = r"(?!\d)" if wanted[-1:].isdigit() else ""
        return bool(re.search(re.escape(wanted) + ending, model.lower()))


@lru_cache(maxsize=256)
def _shared(names: tuple[str, ...]) -> frozenset[str]:
    """One set for all the jobs that name these nodes."""
    return frozenset(names)


def _spans_nodes(layout: Layout) -> bool:
    most = layout.ranks_per_node
    counts = (layout.cpu_processes, layout.gpu_processes)
    return isinstance(most, int) and any(isinstance(it, int) and it > most for it in counts)


def _least_layout(one: Layout, other: Layout) -> Layout:
    def smaller(name: str) -> Count:
        first, second = getattr(one, name), getattr(other, name)
        comparable = first == second or (isinstance(first, int) and isinstance(second, int))
        return cast(Count, min(first, second)) if comparable else 0

    per_node = one.ranks_per_node if one.ranks_per_node == other.ranks_per_node else None
    least = Layout(
        cpu_processes=smaller("cpu_processes"),
        cpu_threads=smaller("cpu_threads") or 1,
        gpu_processes=smaller("gpu_processes"),
        gpus_per_rank=smaller("gpus_per_rank"),
        ranks_per_node=per_node,
    )
    # Every job has at least one rank. An expression may come to none, so it cannot stand for that.
    if one != other and not (isinstance(least.cpu_processes, int) and least.cpu_processes):
        return replace(least, cpu_processes=1)
    return least


@lru_cache(maxsize=256)
def nominal_bytes(total_bytes: int) -> int:
    """The size that a card is sold as. Its driver reports up to a GiB less, or a sixteenth less under ECC."""
    with_ecc = total_bytes * 16 / 15 / _GIB
    if math.ceil(with_ecc) % 8 == 0 and math.ceil(with_ecc) - with_ecc < 0.1:
        return math.ceil(with_ecc) * _GIB
    return math.ceil(total_bytes / _GIB) * _GIB


class Rule(NamedTuple):
    allows: Callable[[Needs, Hardware, NodeLimits], bool]
    # Why one GPU fails it. The words follow the GPU's name.
    obstacle: Callable[[Needs, Hardware, NodeLimits], str]
    # Why a job is refused, when all of these GPUs fail it.
    refusal: Callable[[Needs, Collection[tuple[Hardware, NodeLimits]]], str]


RULES = (
    Rule(
        lambda needs, _, node: not needs.user or node.users is None or needs.user in node.users,
        lambda needs, *_: f"is on a node that does not run jobs of {needs.user}",
        lambda needs, _: f"no node runs jobs of {needs.user}; ask the admin (node.users, guest_users)",
    ),
    Rule(
        lambda needs, gpu, _: not (needs.model and gpu.model) or needs.suits_model(gpu.model),
        lambda _, gpu, __: f"is a {gpu.model}",
        lambda needs, gpus: (
            f"no GPU's model matches {needs.model!r}; the fleet has: "
            + ", ".join(sorted({gpu.model or "" for gpu, _ in gpus})[:20])
        ),
    ),
    Rule(
        lambda needs, gpu, _: (
            gpu.memory_bytes is None or needs.memory_bytes <= nominal_bytes(gpu.memory_bytes)
        ),
        lambda _, gpu, __: f"has only {format_size(nominal_bytes(gpu.memory_bytes or 0))}",
        lambda needs, gpus: (
            f"it asks for {format_size(needs.memory_bytes)} on a GPU, and the largest has "
            + format_size(max(nominal_bytes(gpu.memory_bytes or 0) for gpu, _ in gpus))
        ),
    ),
    Rule(
        lambda needs, _, node: not node.cpus_per_gpu or needs.cpus <= round(node.cpus_per_gpu, 9),
        lambda _, __, node: f"comes with only {node.cpus_per_gpu:g} cores",
        lambda needs, gpus: (
            f"it asks for {needs.cpus:g} cores for each GPU, and a GPU comes with only "
            f"{max(node.cpus_per_gpu or 0 for _, node in gpus):g}; lower --cpus"
        ),
    ),
    Rule(
        lambda needs, _, node: needs.host_memory_bytes <= (node.memory_per_gpu_bytes or math.inf),
        lambda _, __, node: f"comes with only {format_size(node.memory_per_gpu_bytes or 0)} of host memory",
        lambda needs, gpus: (
            f"it asks for {format_size(needs.host_memory_bytes)} of host memory for each GPU, and a GPU comes "
            f"with only {format_size(max(node.memory_per_gpu_bytes or 0 for _, node in gpus))}; lower --mem"
        ),
    ),
    Rule(
        lambda needs, _, node: node.lease_seconds is None or needs.seconds <= node.lease_seconds,
        lambda _, __, node: f"is lent for {format_duration(node.lease_seconds or 0)} at most",
        lambda needs, gpus: (
            f"it asks for {format_duration(needs.seconds)}, and a GPU is lent for "
            f"{format_duration(max(node.lease_seconds or 0 for _, node in gpus))} at most; lower --time"
        ),
    ),
    Rule(
        lambda needs, _, node: node.network or not needs.network,
        lambda *_: "is on a node whose sandbox gives ranks no network (guests.network)",
        lambda *_: (
            "its ranks need a network between nodes, and no node's sandbox gives them one (guests.network)"
        ),
    ),
    Rule(
        lambda needs, _, node: "image" not in needs.features or not lacks_apptainer(node.features or ()),
        lambda *_: "is on a node that has no Apptainer, which --image needs",
        lambda *_: (
            "--image needs Apptainer, and no node that could run it has that; "
            "ask the admin to put apptainer on a node's PATH, and to restart the node"
        ),
    ),
    # This comes last, so that an upgrade is advised only where it would help.
    Rule(
        lambda needs, _, node: not needs.unknown_to(node),
        lambda needs, _, node: f"is on a node whose Sublet lacks {needs.unknown_to(node)}; upgrade the node",
        lambda needs, gpus: (
            f"it uses {min((needs.unknown_to(node) for _, node in gpus), key=len)}, which is too new for "
            "every node that could run it; ask the admin to upgrade the nodes"
        ),
    ),
)


def broken_rule(needs: Needs, gpu: Hardware, node: NodeLimits) -> Rule | None:
    for rule in RULES:
        if not rule.allows(needs, gpu, node):
            return rule
    return None


class NodeKind(NamedTuple):
    """All that admission knows of a node. Nodes that are alike are judged once."""

    hardware: tuple[Hardware, ...]
    limits: NodeLimits
    # This is None until the node's executor has reported it.
    cores: int | None


def impossibility(needs: Needs, fleet: Mapping[NodeKind, int], cap: int | None) -> str | None:
    """Why no node ever seen could run the job, within its user's cap. `fleet` counts the nodes of each kind."""
    if (excess := _over_cap(needs.least_gpus, cap)) or not fleet:
        return excess
    suitable: dict[NodeKind, int] = {}
    for kind in fleet:
        if count := sum(not broken_rule(needs, gpu, kind.limits) for gpu in kind.hardware):
            if count >= needs.gpus and not needs.layout:
                return None
            suitable[kind] = count
    if not suitable:
        return _refusal(needs, {(gpu, kind.limits) for kind in fleet for gpu in kind.hardware})
    if needs.layout is None:
        what = "such GPUs" if any(len(it.hardware) >= needs.gpus for it in fleet) else "GPUs"
        return f"it asks for {needs.gpus} GPUs on one node, and no node has more {what} than {max(suitable.values())}"
    if any(kind.cores is None for kind in suitable):
        return None
    sizes = {kind: ((kind.cores or 0, len(kind.hardware)), count) for kind, count in suitable.items()}
    nodes = [size for kind, size in sizes.items() for _ in range(fleet[kind])]
    if (problem := _no_room_for(needs.layout, nodes, cap)) or all(kind.limits.network for kind in sizes):
        return problem
    # A node whose sandbox has no network can only run the whole job.
    joined = [size for kind, size in sizes.items() if kind.limits.network for _ in range(fleet[kind])]
    if any(not _no_room_for(needs.layout, it, cap) for it in (joined, *([size] for size in sizes.values()))):
        return None
    return "its ranks fit on no one node, and too few nodes' sandboxes give them a network (guests.network)"


def impossibility_by_name(needs: Needs, nodes: Mapping[str, NodeKind], cap: int | None) -> str | None:
    """Like `impossibility`, for a job that rules out some nodes. These are the nodes' kinds, by name."""
    if problem := impossibility(needs, Counter(nodes.values()), cap):
        return problem
    left = Counter(kind for name, kind in nodes.items() if not needs.rules_out(name))
    by = " and ".join(
        flag for flag, names in (("--node", needs.only), ("--exclude", needs.excluded)) if names
    )
    if not left:
        return f"no node is left for it{by and f' by {by}'}; see: sublet gpus" if nodes else None
    problem = impossibility(needs, left, cap)
    return problem and f"on the nodes that are left for it{by and f' by {by}'}, {problem}"


def unknown_node(job: Job, known: Collection[str]) -> str | None:
    """A misspelt name in --exclude would have the job run just where it should not."""
    for flag, names in (("--node", job.node), ("--exclude", job.exclude)):
        if known and (name := next((it for it in names if it not in known), None)):
            return f"there is no node {name!r} ({flag}); {did_you_mean(name, known, 'see: sublet gpus')}"
    return None


def _refusal(needs: Needs, gpus: Collection[tuple[Hardware, NodeLimits]]) -> str | None:
    """The words of the rule that rules out the last of these GPUs."""
    for rule in RULES:
        if not (passing := [it for it in gpus if rule.allows(needs, *it)]):
            return rule.refusal(needs, gpus)
        gpus = passing
    return None


def _over_cap(gpus: int, cap: int | None) -> str | None:
    over = cap is not None and gpus > cap
    return f"it needs {plural(gpus, 'GPU')}, and you may lease {cap} at once" if over else None


def _no_room_for(
    layout: Layout, sizes: Collection[tuple[tuple[int, int], int]], cap: int | None
) -> str | None:
    """Why a layout fits on no set of nodes. Each node is given by its size, and by how many of its GPUs suit the job."""
    problem = over_cap = None
    for size in sorted({size for size, _ in sizes}):
        alike = [(it[0], gpus) for it, gpus in sizes if it == size or not layouts.depends_on_node(layout)]
        try:
            needed = layouts.plan(layout, *size).nodes
            kind = f"{plural(size[0], 'core')} and {plural(size[1], 'GPU')}"
            problem = f"it needs {plural(needed, 'node')} with {kind}, and the fleet has fewer"
        except ValueError as error:
            problem = str(error)
        with suppress(ValueError):
            most_gpus_first = sorted(alike, key=lambda it: (it[1], it[0]), reverse=True)
            if shares := layouts.pack(layouts.resolve(layout, *size), most_gpus_first):
                if not (excess := _over_cap(sum(max(it.gpus, 1) for it in shares.values()), cap)):
                    return None
                over_cap = over_cap or excess
    return over_cap or f"its layout does not fit the fleet: {problem}"
