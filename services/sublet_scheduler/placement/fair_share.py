"""Fair share. A user's rank is their past use of GPUs, fading with time, over their weight. The lowest goes first."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sublet.contracts.base import Now
from sublet.contracts.jobs import Attempt
from sublet.contracts.usage import GpuPenalty
from sublet.units import format_duration, plural

# A GPU counts as used for this long when it is granted, so that users take turns within one moment too.
_GRANT_SECONDS = 60.0


class ShareRules(NamedTuple):
    half_life_seconds: float = 86400
    weights: Mapping[str, float] = {}
    # The most GPUs that a user may have leased: for each user named, and for the rest.
    caps: Mapping[str, int] = {}
    cap: int | None = None


class Shares:
    def __init__(self, rules: ShareRules) -> None:
        self._rules = rules
        self._fade_seconds = rules.half_life_seconds / math.log(2)
        self._penalties: dict[str | None, list[GpuPenalty]] = {}
        # For each user: faded GPU-seconds, as of when, and the GPUs that they hold.
        self._use: dict[str, tuple[float, float, int]] = {}

    def penalize(self, penalties: Iterable[GpuPenalty]) -> None:
        self._penalties = {}
        for penalty in penalties:
            self._penalties.setdefault(penalty.user, []).append(penalty)

    def fleet_cap(self, user: str) -> int | None:
        return self._rules.caps.get(user, self._rules.cap)

    def over_cap(self, user: str, more_gpus: int, now: Now) -> str | None:
        """Why the user may not lease this many more GPUs: the lowest of the fleet's cap and their penalties."""
        caps = [
            (it.max_gpus, _source(it, now)) for it in self._in_force(user, now) if it.max_gpus is not None
        ]
        if (usual := self.fleet_cap(user)) is not None:
            caps.append((usual, "the fleet's cap"))
        if (cap := min(caps, default=None)) is None or self.leased(user) + more_gpus <= cap[0]:
            return None
        return f"{user} may lease {plural(cap[0], 'GPU')} at once ({cap[1]}), and has {self.leased(user)}"

    def lowered(self, user: str, now: Now) -> str | None:
        worst = min(self._in_force(user, now), key=lambda it: it.share, default=None)
        if worst and worst.share < 1:
            return f"{user}'s share is lowered to {worst.share:.0%} ({_source(worst, now)})"
        return None

    def _in_force(self, user: str, now: Now) -> list[GpuPenalty]:
        every = (*self._penalties.get(user, ()), *self._penalties.get(None, ()))
        return [it for it in every if user not in it.but_users and (it.until is None or it.until > now.wall)]

    def leased(self, user: str) -> int:
        return self._use[user][2] if user in self._use else 0

    def used(self, user: str, now: float) -> float:
        seconds, at, gpus = self._use.get(user, (0.0, now, 0))
        left = math.exp((at - now) / self._fade_seconds)
        return seconds * left + gpus * self._fade_seconds * (1 - left)

    def rank(self, user: str, now: Now) -> float:
        share = min((it.share for it in self._in_force(user, now)), default=1.0)
        weight = self._rules.weights.get(user, 1.0) * share
        return (self.used(user, now.clock) + (self.leased(user) + 1) * _GRANT_SECONDS) / weight

    def add_leased(self, user: str, more_gpus: int, now: float) -> None:
        self._use[user] = self.used(user, now), now, self.leased(user) + more_gpus

    def add_past_use(self, user: str, attempt: Attempt, now: Now) -> None:
        """Count an attempt that was granted before this scheduler started."""
        times = attempt.granted_at, attempt.ended_at or now.wall
        earlier, later = (math.exp(min(at - now.wall, 0) / self._fade_seconds) for at in times)
        seconds = sum(len(it.gpus) for it in attempt.leases) * self._fade_seconds * max(later - earlier, 0)
        self._use[user] = self.used(user, now.clock) + seconds, now.clock, self.leased(user)


def _source(penalty: GpuPenalty, now: Now) -> str:
    left = "" if penalty.until is None else f", for {format_duration(penalty.until - now.wall)} more"
    return f"policy {penalty.policy}{left}"
