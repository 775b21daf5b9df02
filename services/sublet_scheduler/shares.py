"""Fair share. A user's rank is their past use of GPUs, fading with time, over their weight. The lowest goes first."""

import math
from collections.abc import Mapping

# A GPU counts as used for this long when it is granted, so that users take turns within one moment too.
_GRANT_SECONDS = 60.0


class Shares:
    def __init__(self, half_life_seconds: float, weights: Mapping[str, float]) -> None:
        self._fade_seconds = half_life_seconds / math.log(2)
        self._weights = weights
        # For each user: faded GPU-seconds, as of when, and the GPUs that they hold.
        self._use: dict[str, tuple[float, float, int]] = {}

    def leased(self, user: str) -> int:
        return self._use[user][2] if user in self._use else 0

    def used(self, user: str, now: float) -> float:
        seconds, at, gpus = self._use.get(user, (0.0, now, 0))
        left = math.exp((at - now) / self._fade_seconds)
        return seconds * left + gpus * self._fade_seconds * (1 - left)

    def rank(self, user: str, now: float) -> float:
        return (self.used(user, now) + self.leased(user) * _GRANT_SECONDS) / self._weights.get(user, 1.0)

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
