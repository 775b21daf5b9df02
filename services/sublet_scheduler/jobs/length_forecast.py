"""How long a job will run: as long as its kind did before, else its time limit, else an hour."""

import math
import re

from sublet.contracts.jobs import Job

UNKNOWN_SECONDS = 3600.0
_KINDS_KEPT = 10_000
_WEIGHT_OF_LATEST = 0.25
_NUMBERS = re.compile(r"[0-9.]+")


def rounded_up(seconds: float) -> float:
    """To an hour, doubled or halved, and to about a second at least."""
    return 3600 * 2.0 ** math.ceil(math.log2(max(seconds, 1) / 3600)) if seconds else 0.0


def kind_of(job: Job) -> str:
    """A user's jobs are of one kind if they have the same name, or else command, but for numbers."""
    what = job.name or " ".join(job.command[:3])[:200].replace("{}", "")
    return f"{job.user} {rounded_up(job.ttl_seconds or 0)} {_NUMBERS.sub('', what)}"


class LengthForecast:
    def __init__(self) -> None:
        self._seen: dict[str, float] = {}

    def succeeded(self, kind: str, seconds: float) -> None:
        before = self._seen.pop(kind, seconds)
        self._seen[kind] = before + (seconds - before) * _WEIGHT_OF_LATEST
        if len(self._seen) > _KINDS_KEPT:
            del self._seen[next(iter(self._seen))]

    def expect(self, kind: str, limit_seconds: float, ran_seconds: float) -> float:
        """`ran_seconds` is how long it has run before without finishing."""
        seconds = max(self._seen.get(kind, limit_seconds or UNKNOWN_SECONDS), ran_seconds, 0.001)
        return min(seconds, limit_seconds or seconds)
