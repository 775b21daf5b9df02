"""Says whom the nodes' CUDA holds cover."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from sublet.contracts.gpus import Gpu, HoldCoverage

_MOST_NAMED = 5


def nodes_by_coverage(gpus: Iterable[Gpu]) -> dict[HoldCoverage, str]:
    """Each coverage that some lending node has, with those nodes' names."""
    nodes = defaultdict[HoldCoverage, set[str]](set)
    for gpu in gpus:
        if gpu.cuda_hold:
            nodes[replace(gpu.cuda_hold, link=None)].add(gpu.node)
    return {
        coverage: ", ".join(sorted(names)[:_MOST_NAMED])
        + (f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else "")
        for coverage, names in nodes.items()
    }


def describe_coverage(coverage: HoldCoverage) -> str:
    return f"the CUDA hold covers {coverage.covers or f'nobody: {coverage.problem}'}"
