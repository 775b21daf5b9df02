"""How long GPUs stay idle, learned from the past alone.

An idle period's age falls in bands that double. Each band's hazard is the owners who came back in it, over the
time that GPUs spent in it, periods still under way included. A band with little data follows the one before
it, at a lower rate. So with no data at all, the longest idle is the safest.
"""

import bisect
import math
from collections.abc import Hashable, Iterator

from sublet.contracts.placement import Learned

# The bands' edges, from 19 s to 114 days.
EDGES = (0.0, *(300 * 2.0**power for power in range(-4, 16)), math.inf)
_BANDS = range(len(EDGES) - 1)
_HALF_LIFE_SECONDS = 14 * 86400
_REFIT_SECONDS = 600
# A band's prior is this share of the hazard before it, and counts as so many returns.
_FIRST_HAZARD, _DECLINE, _PRIOR_RETURNS = 1 / 900, 0.7, 4
# A GPU's risk is its mean hazard over this long.
_HORIZON_SECONDS = 4 * 3600
# In ranking, each doubling of age multiplies the risk by this, so that noise does not reorder bands.
_AGE_BIAS = 0.85
# Reports are not exact about when an idle period began.
_SAME_PERIOD_SECONDS = 5.0


def band(age: float) -> int:
    return max(bisect.bisect_right(EDGES, age) - 1, 0)


def _overlaps(age: float, until: float) -> Iterator[tuple[int, float]]:
    """Each band between two ages, and how long is spent in it."""
    while age < until:
        end = min(EDGES[(at := band(age)) + 1], until)
        yield at, end - age
        age = end


class IdleForecast:
    def __init__(self, learned: Learned | None, now: float) -> None:
        fits = learned is not None and len(learned.returns) == len(learned.seconds) == len(_BANDS)
        self._returns = list(learned.returns) if learned and fits else [0.0] * len(_BANDS)
        self._seconds = list(learned.seconds) if learned and fits else [0.0] * len(_BANDS)
        # When each GPU's idle period began, and up to what age it has been counted.
        self._under_way: dict[Hashable, tuple[float, float]] = {}
        self._fitted_at = now
        self._fit()

    def idle(self, gpu: Hashable, since: float, now: float) -> None:
        """Note that a GPU can be lent now, or is lent."""
        if (known := self._under_way.get(gpu)) and since > known[0] + _SAME_PERIOD_SECONDS:
            self.idle_ended(gpu, since, by_owner=True)
        self._under_way.setdefault(gpu, (since, now - since))

    def idle_ended(self, gpu: Hashable, now: float, *, by_owner: bool) -> None:
        if known := self._under_way.pop(gpu, None):
            self._count(known[1], now - known[0])
            self._returns[band(now - known[0])] += by_owner

    def tick(self, now: float) -> None:
        if now - self._fitted_at < _REFIT_SECONDS:
            return
        fade, self._fitted_at = 0.5 ** ((now - self._fitted_at) / _HALF_LIFE_SECONDS), now
        self._returns = [it * fade for it in self._returns]
        self._seconds = [it * fade for it in self._seconds]
        for gpu, (since, counted) in self._under_way.items():
            self._count(counted, now - since)
            self._under_way[gpu] = since, now - since
        self._fit()

    def _count(self, age: float, until: float) -> None:
        for at, seconds in _overlaps(age, until):
            self._seconds[at] += seconds

    def _fit(self) -> None:
        hazards, before = [], _FIRST_HAZARD
        for returns, seconds in zip(self._returns, self._seconds, strict=True):
            before = (returns + _PRIOR_RETURNS) / (seconds + _PRIOR_RETURNS / (before * _DECLINE))
            hazards.append(before)
        # Each band's risk, in returns a second.
        self.risks = []
        for age in (edge * math.sqrt(2) for edge in EDGES[:-1]):
            ahead = _overlaps(age, age + _HORIZON_SECONDS)
            self.risks.append(sum(hazards[at] * seconds for at, seconds in ahead) / _HORIZON_SECONDS)
        # How far the risks rest on data rather than on the prior, from 0 to 1.
        self.confidence = (seen := sum(self._returns)) / (seen + 2 * _PRIOR_RETURNS)
        # Every age, safest first, as ranges from older to younger.
        self.order: list[tuple[float, float]] = []
        for at in sorted(_BANDS, key=lambda at: self.risks[at] * _AGE_BIAS**at):
            adjoins = self.order and self.order[-1][1] == EDGES[at + 1]
            older = self.order.pop()[0] if adjoins else EDGES[at + 1]
            self.order.append((older, EDGES[at]))
        self.learned = Learned(tuple(self._returns), tuple(self._seconds))
