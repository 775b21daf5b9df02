"""Fair share. A user's rank is their past use of GPUs, fading with time, over their weight. The lowest goes first."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sublet.contracts.base import Now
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

    def cap(self, user: str, now: Now) -> tuple[int, str] | None:
        """The most GPUs that the user may have, and whose word that is."""
        caps = [(it.max_gpus, _whose(it, now)) for it in self._on(user, now) if it.max_gpus is not None]
        if (usual := self._rules.caps.get(user, self._rules.cap)) is not None:
            caps.append((usual, "the fleet's cap"))
        return min(caps, default=None)

    def over_cap(self, user: str, more_gpus: int, now: Now) -> str | None:
        if (cap := self.cap(user, now)) is None or self.leased(user) + more_gpus <= cap[0]:
            return None
        return f"{user} may lease {plural(cap[0], 'GPU')} at once ({cap[1]}), and has {self.leased(user)}"

    def lowered(self, user: str, now: Now) -> str | None:
        worst = min(self._on(user, now), key=lambda it: it.share, default=None)
        return (
            f"{user}'s share is lowered to {worst.share:.0%} ({_whose(worst, now)})"
            if worst and worst.share < 1
            else None
        )

    def _on(self, user: str, now: Now) -> list[GpuPenalty]:
        every = (*self._penalties.get(user, ()), *self._penalties.get(None, ()))
        return [it for it in every if user not in it.but_users and (it.until is None or it.until > now.wall)]

    def leased(self, user: str) -> int:
        return self._use[user][2] if user in self._use else 0

    def used(self, user: str, now: float) -> float:
        seconds, at, gpus = self._use.get(user, (0.0, now, 0))
        left = math.exp((at - now) / self._fade_seconds)
        return seconds * left + gpus * self._fade_seconds * (1 - left)

    def rank(self, user: str, now: Now) -> float:
        weight = self._rules.weights.get(user, 1.0) * min(
            (it.share for it in self._on(user, now)), default=1.0
        )
        return (self.used(user, now.clock) + (self.leased(user) + 1) * _GRANT_SECONDS) / weight

    def hold(self, user: str, more_gpus: int, now: float) -> None:
        self._use[user] = self.used(user, now), now, self.leased(user) + more_gpus

    def recall(self, user: str, gpus: int, began_ago: float, ended_ago: float, now: float) -> None:
        """Use from before this scheduler's time."""
        earlier, later = (math.exp(-max(ago, 0) / self._fade_seconds) for ago in (began_ago, ended_ago))
        self._use[user] = (
            self.used(user, now) + gpus * self._fade_seconds * max(later - earlier, 0),
            now,
            self.leased(user),
        )


def _whose(penalty: GpuPenalty, now: Now) -> str:
    left = "" if penalty.until is None else f", for {format_duration(penalty.until - now.wall)} more"
    return f"policy {penalty.policy}{left}"
