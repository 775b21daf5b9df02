"""TrainPulse's config file, translated into Sublet's settings."""

from collections.abc import Callable
from typing import Any

_IGNORED = ("interval", "mode", "history_size", "rules", "diagnoses")


def is_trainpulse(document: dict[str, Any]) -> bool:
    return any(key in document for key in ("addr", *_IGNORED))


def translate(settings: dict[str, Any], say: Callable[[str], None]) -> dict[str, Any]:
    """Sublet's settings for TrainPulse's, both by dotted key. `say` is told where the two differ."""
    sections = {key.partition(".")[0] for key in settings}
    if ignored := [name for name in _IGNORED if name in sections]:
        say(f"these TrainPulse settings are ignored: {', '.join(ignored)}")
    # A Go program writes an empty string or null for a setting that it leaves at its default.
    kept = {
        key: value
        for key, value in settings.items()
        if key.partition(".")[0] not in ignored and value not in ("", None)
    }
    if "addr" in kept:
        kept["node.listen"] = kept.pop("addr")
    if "harvest.renew" not in kept:
        say("as in TrainPulse, leases are not renewed; set harvest.renew to let jobs outlast max_lease_ttl")
    if "harvest.idle_rule" not in kept:
        say(
            'a GPU with a paused trainer on it is not lent; harvest.idle_rule = "quiet" lends it, as TrainPulse does'
        )
    return {"harvest.renew": False} | kept
