"""Which GPUs a training sample speaks for."""

import json
from collections.abc import Collection
from typing import Any


def parse(body: bytes) -> dict[str, Any] | None:
    """Parse a sample leniently, since a trainer whose loss is NaN is still training."""
    try:
        sample = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return sample if isinstance(sample, dict) else None


def gpus_named(sample: dict[str, Any] | None, node_names: Collection[str]) -> tuple[int, ...]:
    """The GPUs of this node's ranks. None at all means every GPU, which is the answer in any doubt."""
    ranks = sample.get("ranks") if sample else None
    if not isinstance(ranks, list) or not all(isinstance(rank, dict) for rank in ranks):
        return ()
    here = [rank for rank in ranks if not rank.get("node") or str(rank["node"]) in node_names]
    indices = [rank.get("gpu_index") for rank in here]
    # Go leaves out an index of 0, and so does a trainer that never knew it.
    if not all(type(index) is int and 0 <= index < 1024 for index in indices):
        return ()
    return tuple(sorted(set(indices)))
