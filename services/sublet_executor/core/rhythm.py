"""How long a file must rest to count as whole. One that is written again and again would never rest for long."""

from collections import defaultdict
from itertools import pairwise

QUIET_SECONDS = 5.0
# Long enough for a file to be seen twice.
LEAST_QUIET_SECONDS = 0.04
# Files that are written together, and more often than this, cannot be told to be of the same round.
_SHORTEST_ROUND_SECONDS = 0.2
# Files whose rounds differ by less than this factor are taken to be written together.
_ALIKE = 1.5
# A group with more series than this is many separate results.
_MOST_SERIES = 256


class Rhythm:
    """A series is one file, or the same file of every step. A family is one group of files, or that of every step."""

    def __init__(self) -> None:
        # When the last three writes of each series began, by family.
        self._begun: defaultdict[str, dict[str, list[float]]] = defaultdict(dict)
        self._quiet: dict[tuple[str, str], float] = {}

    def note_write(self, family: str, series: str, clock: float) -> None:
        begun = self._begun[family]
        times = begun.pop(series, [])
        begun[series] = times if times[-1:] == [clock] else [*times[-2:], clock]
        if len(begun) > _MOST_SERIES:
            del begun[next(iter(begun))]
        self._quiet.clear()

    def quiet_seconds(self, family: str, series: str) -> float:
        """Half of the time between two writes, if the files that are written as often are all of this round."""
        if (family, series) not in self._quiet:
            self._quiet[family, series] = self._work_out(self._begun[family], series)
        return self._quiet[family, series]

    def _work_out(self, begun: dict[str, list[float]], series: str) -> float:
        if len(own := begun.get(series, [])) < 3:
            return QUIET_SECONDS
        longest, shortest = max(_rounds(own)), min(_rounds(own))
        for times in (it for name, it in begun.items() if name != series and len(it) > 1):
            if min(_rounds(times)) < _ALIKE * longest and (
                shortest < _SHORTEST_ROUND_SECONDS or abs(times[-1] - own[-1]) > shortest / 2
            ):
                return QUIET_SECONDS
        return min(max(longest / 2, LEAST_QUIET_SECONDS), QUIET_SECONDS)


def _rounds(times: list[float]) -> list[float]:
    return [after - before for before, after in pairwise(times)]
