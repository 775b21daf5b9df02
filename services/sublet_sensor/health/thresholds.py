"""The limits that the health checks use, and the function with which they make a `Fault`."""

from msgspec import Struct

from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.contracts.health import REASONS, Check, Clears, Copy, Fault, Run

# The published limits on the time of one matrix product, by a word in the model's name.
_THRESHOLDS_MS = {"B200": 15.0, "H100": 35.0, "H200": 35.0, "A100": 100.0}
_OTHER_THRESHOLD_MS = 500.0
# cuBLAS takes up to about twice the time that the cores' arithmetic needs.
_TIMES_IDEAL = 4.0
_PUBLISHED_GB_PER_SECOND = 5.0
# The share of its PCIe link that a copy must reach. One through the host crosses two links and the host's memory.
_DIRECT_SHARE, _THROUGH_HOST_SHARE = 0.25, 0.05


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
    p2p_min_gbs: float | None
    min_clock_pct: float
    slow_pct: float
    # The checks that are switched off. It may also hold the comparisons `history` and `siblings`.
    off: frozenset[str]

    def threshold_ms(self, model: str | None) -> float:
        words = (model or "").upper().replace("-", " ").split()
        named = (it for name, it in _THRESHOLDS_MS.items() if name in words or f"G{name}" in words)
        return self.pulse_threshold_ms or next(named, _OTHER_THRESHOLD_MS)

    def limit_ms(self, model: str | None, run: Run) -> float:
        """The fixed limit on a run's time. The published one alone would pass a hundredth of a GPU's speed."""
        if self.pulse_threshold_ms or not run.ideal_ms:
            return self.threshold_ms(model)
        return min(self.threshold_ms(model), run.ideal_ms * _TIMES_IDEAL)

    def limit_gb_per_second(self, copy: Copy) -> float:
        """The fixed limit on a copy's speed. The published one is more than a narrow link can carry."""
        if self.p2p_min_gbs is not None:
            return self.p2p_min_gbs
        if copy.pcie_gb_per_second is None:
            return _PUBLISHED_GB_PER_SECOND if copy.peer_access else 0
        share = _DIRECT_SHARE if copy.peer_access else _THROUGH_HOST_SHARE
        return min(_PUBLISHED_GB_PER_SECOND, copy.pcie_gb_per_second * share)


def fault(check: Check, detail: str, clears: Clears = "passes", **measured: float) -> Fault:
    return Fault(
        check=check,
        reason=REASONS[check],
        detail=detail[:MAX_TEXT_CHARACTERS],
        measured={name: round(value, 4) for name, value in measured.items()},
        clears=clears,
    )
