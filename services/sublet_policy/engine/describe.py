"""Describes policies, usage and limits in words, for mail, explanations and the command line."""

from sublet.contracts.policies import Measure, Policy, Tier
from sublet.units import format_duration, format_size, plural

_NOUNS: dict[Measure, str] = {
    "cpu_cores": "core",
    "gpus": "GPU",
    "idle_gpus": "idle GPU",
    "gpu_hours": "GPU-hour",
}


def amount(measure: Measure, value: float) -> str:
    if measure not in _NOUNS:
        return f"{format_size(round(value))} of {'GPU memory' if measure == 'gpu_memory_bytes' else 'memory'}"
    number = f"{value:.3g}" if value < 100 else f"{value:.0f}"
    return f"{number} {_NOUNS[measure]}{'' if number == '1' else 's'}"


def use(policy: Policy, values: dict[Measure, float]) -> str:
    """Describe usage, like `2 cores on average over 10m, against a threshold of 0.95 cores`."""
    used = " and ".join(amount(key, value) for key, value in values.items())
    allowed = " and ".join(amount(key, policy.above[key]) for key in values)
    how = "in" if "gpu_hours" in values else "on average over"
    return f"{used} {how} {format_duration(policy.window_seconds)}, against a threshold of {allowed}"


def limits(tier: Tier) -> str:
    parts = [
        tier.cpu_cores is not None and amount("cpu_cores", tier.cpu_cores),
        tier.memory_bytes is not None and amount("memory_bytes", tier.memory_bytes),
        tier.max_gpus is not None and f"{plural(tier.max_gpus, 'GPU')} at once",
        tier.share is not None and f"{tier.share * 100:.3g}% of the usual share of GPUs",
    ]
    return " and ".join(part for part in parts if part) or "none"


def rule(policy: Policy) -> str:
    if policy.base:
        return f"always: {limits(policy.base)}"
    above = " or ".join(amount(key, value) for key, value in policy.above.items())
    when = f"above {above} over {format_duration(policy.window_seconds)}" if above else f"when {policy.query}"
    if policy.watcher:
        return f"{when}: tell, and limit nothing"
    return f"{when}: {', then '.join(map(limits, policy.tiers))}; for {format_duration(policy.duration_seconds)} at first"
