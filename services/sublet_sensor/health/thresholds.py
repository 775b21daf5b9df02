"""The limits that the health checks use, and the function with which they make a `Fault`."""

from msgspec import Struct

from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.contracts.health import REASONS, Check, Clears, Fault

# The published limits on the time of one matrix product, by a word in the model's name.
_THRESHOLDS_MS = {"B200": 15.0, "H100": 35.0, "H200": 35.0, "A100": 100.0}
_OTHER_THRESHOLD_MS = 500.0


class Thresholds(Struct, frozen=True, kw_only=True):
    """The `health` settings. Durations are seconds."""

    enforcing: bool
    pulses: bool
    require_pulse: bool
    idle_window: float
    interval: float
    recheck: float
    clear_after: int
    runs: int
    max_lifetime_ecc: int
    idle_temp_max: float
    cool_down: float
    slowdown_for: float
    pulse_threshold_ms: float | None
    pulse_cv_max: float
    p2p_min_gbs: float
    min_clock_pct: float
    slow_pct: float
    # The checks that are switched off. It may also hold the comparisons `history` and `siblings`.
    off: frozenset[str]

    def threshold_ms(self, model: str | None) -> float:
        words = (model or "").upper().replace("-", " ").split()
        named = (it for name, it in _THRESHOLDS_MS.items() if name in words or f"G{name}" in words)
        return self.pulse_threshold_ms or next(named, _OTHER_THRESHOLD_MS)


def fault(check: Check, detail: str, clears: Clears = "passes", **measured: float) -> Fault:
    return Fault(
        check=check,
        reason=REASONS[check],
        detail=detail[:MAX_TEXT_CHARACTERS],
        measured={name: round(value, 4) for name, value in measured.items()},
        clears=clears,
    )
