"""Replays recorded usage through the evaluator, as the reports that wardens would have sent."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from msgspec.structs import replace

from sublet.contracts.policies import Policy, Violation
from sublet.contracts.usage import HostUsage, UserUse
from sublet_policy.engine.evaluator import Evaluator, EvaluatorRules
from sublet_policy.engine.usage_windows import MAX_GAP_INTERVALS, UsageWindows

_ENOUGH_GAPS = 3

# One user's samples on one host, by time.
_Track = dict[float, list[UserUse]]


class Sample(NamedTuple):
    time_s: float
    host: str
    use: UserUse


def replay(
    policies: Sequence[Policy], samples: Iterable[Sample], interval: float | None = None
) -> list[Violation]:
    """Find the violations. A sample is an average over the `interval` before it (default: the user's usual gap).

    Users are evaluated one at a time, since a recording need not sample them all at the same moments.
    """
    tracks: dict[str, dict[str, _Track]] = {}
    moments: dict[str, set[float]] = {}
    for time_s, host, use in sorted(samples, key=lambda it: it.time_s):
        tracks.setdefault(use.user, {}).setdefault(host, {}).setdefault(time_s, []).append(use)
        moments.setdefault(host, set()).add(time_s)
    sampled = {host: sorted(times) for host, times in moments.items()}
    every_gap = [gap for hosts in tracks.values() for track in hosts.values() for gap in _gaps(track)]
    usual = median_low(every_gap or [1.0])
    window = max((it.window_seconds for it in policies), default=0)
    end = max((times[-1] for times in sampled.values()), default=0)
    found: list[Violation] = []
    for hosts in tracks.values():
        reports = []
        for host, track in hosts.items():
            step = interval or (median_low(gaps) if len(gaps := _gaps(track)) >= _ENOUGH_GAPS else usual)
            reports += [(at, host, usage) for at, usage in _reports(track, sampled[host], step, window)]
        evaluator = Evaluator(EvaluatorRules(), UsageWindows())
        evaluator.apply(policies, "replay", 0)
        for at, host, usage in sorted(reports, key=lambda it: it[:2]):
            evaluator.observe(host, usage, at)
        evaluator.tick(end)
        found += evaluator.violations.values()
    found.sort(key=lambda it: (it.start_s, it.host or "", it.user))
    return [replace(it, id=number) for number, it in enumerate(found, 1)]


def _gaps(track: _Track) -> list[float]:
    return [later - earlier for earlier, later in pairwise(track)]


def _reports(
    track: _Track, sampled: Sequence[float], step: float, window: float
) -> Iterator[tuple[float, HostUsage]]:
    """Yield a user's reports. Where only other users of the host have samples, the user used nothing."""
    previous = float("-inf")
    for at, uses in track.items():
        if at - previous > MAX_GAP_INTERVALS * step:
            first = max(bisect_left(sampled, at - window) - 1, bisect_right(sampled, previous))
            for quiet in sampled[first : bisect_right(sampled, at - step)]:
                yield quiet, HostUsage(interval_seconds=step, users=())
        yield at, HostUsage(interval_seconds=step, users=tuple(uses))
        previous = at
