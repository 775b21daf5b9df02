"""Forecasts of a job's length: what its kind took before, else its time limit, else an hour."""

import math
import re

from sublet.contracts.jobs import Job

UNKNOWN_SECONDS = 3600.0
_KINDS_KEPT = 10_000
_WEIGHT_OF_LATEST = 0.25
# A placeholder stands for a number.
_NUMBERS = re.compile(r"[0-9.]+|\{[\w.-]*\}")


def rounded_up(seconds: float) -> float:
    """Round up to an hour times a power of two, and to about a second at least. Zero stays zero."""
    return 3600 * 2.0 ** math.ceil(math.log2(max(seconds, 1) / 3600)) if seconds else 0.0


def kind_of(job: Job) -> str:
    """A job's kind: its user, its rough time limit, and its name or else its command, with numbers left out."""
    what = job.name or " ".join(job.command[:3])[:200]
    return f"{job.user} {rounded_up(job.ttl_seconds or 0)} {_NUMBERS.sub('', what)}"


class LengthForecast:
    def __init__(self) -> None:
        self._seen: dict[str, float] = {}

    def learn_from(self, job: Job) -> None:
        """A job's length is its last attempt, and the work that its earlier attempts saved."""
        if job.files and job.files.key:  # it is a retry, which resumed from another job's work
            return
        *earlier, last = job.attempts
        spans = [*((it.started_at, it.saved_at) for it in earlier), (last.started_at, last.ended_at)]
        self.succeeded(kind_of(job), sum(max((end or 0) - (start or math.inf), 0) for start, end in spans))

    def succeeded(self, kind: str, seconds: float) -> None:
        before = self._seen.pop(kind, seconds)
        self._seen[kind] = before + (seconds - before) * _WEIGHT_OF_LATEST
        if len(self._seen) > _KINDS_KEPT:
            del self._seen[next(iter(self._seen))]

    def expect(self, kind: str, limit_seconds: float, ran_seconds: float) -> float:
        """A job's expected length. `ran_seconds` is how long it has run before without finishing."""
        seconds = max(self._seen.get(kind, limit_seconds or UNKNOWN_SECONDS), ran_seconds, 0.001)
        return min(seconds, limit_seconds or seconds)
