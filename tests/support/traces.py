"""Synthetic records of owners' activity, in several patterns."""

import random

from sublet.accounting.owner_activity import OwnerActivity

HOUR, DAY = 3600, 86400
# How long a GPU is then left idle, given the time and a number from 0 to 1 that is its node's own.
KINDS = {
    "heavy-tailed": lambda rng, now, node: rng.lognormvariate(8.5, 1.8),
    "memoryless": lambda rng, now, node: rng.expovariate(1 / (12 * HOUR)),
    "regular": lambda rng, now, node: rng.uniform(9, 11) * HOUR,
    "office hours": lambda rng, now, node: (
        rng.expovariate(1 / HOUR) + (DAY - now % DAY) * (now % DAY > 9 * HOUR)
    ),
    "mixed nodes": lambda rng, now, node: rng.expovariate(1 / (HOUR * 100**node)),
}


def generate(kind, gpus=256, days=14, seed=0):
    """Generate activity of one kind. Owners take four GPUs at a time."""
    rng, busy, end = random.Random(seed), {}, days * DAY
    for node in range(gpus // 4):
        spans, now, own = [], rng.uniform(0, DAY), rng.random()
        while now < end:
            spans.append((now, min(now + rng.expovariate(1 / (4 * HOUR)), end)))
            now = spans[-1][1] + KINDS[kind](rng, spans[-1][1], own)
        busy |= {(f"n{node}", index): spans for index in range(4)}
    return OwnerActivity(busy, end)
