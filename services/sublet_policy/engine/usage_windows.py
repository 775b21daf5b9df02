"""Use over a sliding window.

Time that no report covers counts as no use. A gap can therefore hide a violation, and can never make one.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sublet.contracts.policies import Measure, Policy
from sublet.contracts.usage import Applied, HostUsage, ProgramUse, UserUse
from sublet_policy.engine import scope

# A window is kept in about so many pieces, however often hosts report.
_PIECES = 120
_PROGRAM_PIECES = 6
_PROGRAMS_SHOWN = 8
# A report this many intervals after the last still follows on from it.
JITTER = 1.5
_SILENT_INTERVALS = 3
_SILENT_SECONDS = 10

Piece = tuple[float, float, float]


class Series:
    """An amount, such as core-seconds, spread over time."""

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self.pieces = deque(pieces)
        self._sum = math.fsum(amount for _, _, amount in self.pieces)
        self._dropped = 0

    def add(self, start: float, end: float, amount: float, window: float) -> None:
        self._sum += amount
        if self.pieces and 0 < end - self.pieces[-1][0] <= window / _PIECES:
            start, _, earlier = self.pieces.pop()
            amount += earlier
        self.pieces.append((start, end, amount))

    def total(self, now: float, window: float) -> float:
        while self.pieces and self.pieces[0][1] <= now - window:
            self._sum -= self.pieces.popleft()[2]
            self._dropped += 1
        if self._dropped > len(self.pieces):  # before rounding errors add up
            self._sum, self._dropped = math.fsum(amount for _, _, amount in self.pieces), 0
        if self.pieces and (first := self.pieces[0])[0] < now - window:
            return self._sum - first[2] * (now - window - first[0]) / (first[1] - first[0])
        return self._sum


class UsageWindow:
    """One user on one host, as one policy counts them."""

    def __init__(self) -> None:
        self.heard_at = 0.0
        self._series: dict[Measure, Series] = {}
        # For each stretch of time: its start, and each program's core-seconds and byte-seconds.
        self._programs: deque[tuple[float, dict[tuple[str | None, str], tuple[float, float, int]]]] = deque()

    def add(self, policy: Policy, use: UserUse, seconds: float, now: float) -> None:
        self.heard_at, window = now, policy.window_seconds
        excused = [it for it in use.programs if scope.excuses(policy, it)]
        for measure in policy.above:
            if measure != "gpu_hours" and (value := getattr(use, measure)) is not None:
                # Exempt programs come off the user's total. The rest are judged together, never one by one.
                value = max(value - sum(getattr(it, measure, 0) for it in excused), 0)
                series = self._series.setdefault(measure, Series())
                series.add(now - seconds, now, value * seconds, window)
                series.total(now, window)
        while self._programs and self._programs[0][0] < now - window:
            self._programs.popleft()
        if not self._programs or now - self._programs[-1][0] > window / _PROGRAM_PIECES:
            self._programs.append((now - min(seconds, window), {}))
        latest = self._programs[-1][1]
        for it in use.programs:
            if it not in excused:
                cpu, memory, _ = latest.get((it.path, it.name), (0, 0, 0))
                part = min(seconds / window, 1)
                latest[it.path, it.name] = (
                    cpu + it.cpu_cores * part,
                    memory + it.memory_bytes * part,
                    it.processes,
                )

    def averages(self, policy: Policy, now: float) -> dict[Measure, float]:
        window = policy.window_seconds
        return {
            key: it.total(now, window) / window for key, it in self._series.items() if key in policy.above
        }

    def top_programs(self) -> tuple[ProgramUse, ...]:
        """The busiest and the largest, averaged over about the window."""
        sums: dict[tuple[str | None, str], tuple[float, float, int]] = {}
        for _, programs in self._programs:
            for key, (cpu, memory, processes) in programs.items():
                before = sums.get(key, (0, 0, 0))
                sums[key] = before[0] + cpu, before[1] + memory, processes
        every = [
            ProgramUse(
                path=path,
                name=name,
                processes=count,
                cpu_cores=min(cpu, 1e18),
                memory_bytes=min(memory, 1e18),
            )
            for (path, name), (cpu, memory, count) in sums.items()
        ]
        largest = sorted(every, key=lambda it: -it.memory_bytes)[: _PROGRAMS_SHOWN // 2]
        every.sort(key=lambda it: (it not in largest, -it.cpu_cores))
        return tuple(sorted(every[:_PROGRAMS_SHOWN], key=lambda it: -it.cpu_cores))


class Host(NamedTuple):
    """What a warden said last."""

    heard_at: float
    interval_seconds: float
    # For each policy, since when the host has been metered with no gap as long as the window.
    metered_since: Mapping[str, float]
    enforcing: bool
    applied: Mapping[str, Applied]
    groups: Mapping[str, tuple[str, ...]]

    def silent(self, now: float) -> bool:
        return now - self.heard_at > max(_SILENT_INTERVALS * self.interval_seconds, _SILENT_SECONDS)

    def wait(self, policy: Policy, now: float) -> float:
        """How long until a whole window has been seen."""
        return max(self.metered_since.get(policy.name, now) + policy.window_seconds - now, 0)


class UsageWindows:
    """All recent use. It is kept in memory only, and outlasts a connection to the broker."""

    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        # By policy, host and user.
        self.meters: dict[tuple[str, str, str], UsageWindow] = {}
        self._policies: dict[str, Policy] = {}

    def follow(self, policies: Iterable[Policy]) -> None:
        """Start again for each policy that now counts something else."""

        def counts(policy: Policy) -> object:
            return policy.kind, policy.window_seconds, policy.exempt_programs, policy.above.keys()

        before, self._policies = self._policies, {it.name: it for it in policies if not it.base}
        same = {
            name
            for name, it in self._policies.items()
            if name in before and counts(before[name]) == counts(it)
        }
        self.meters = {key: it for key, it in self.meters.items() if key[0] in same}
        for name, host in self.hosts.items():
            since = {policy: at for policy, at in host.metered_since.items() if policy in same}
            self.hosts[name] = host._replace(metered_since=since)

    def add(
        self, name: str, usage: HostUsage, now: float
    ) -> tuple[float, list[tuple[Policy, UserUse, UsageWindow]]]:
        """Returns the seconds that the report covers, and whom it was counted against.

        A report covers the time since the one before, so one that comes twice adds nothing.
        """
        before = self.hosts.get(name)
        gap = max(now - before.heard_at, 0) if before else math.inf
        seconds = gap if gap <= JITTER * usage.interval_seconds else usage.interval_seconds
        policies = [it for it in self._policies.values() if scope.covers(it, name)]
        since = {
            it.name: before.metered_since.get(it.name, now)
            if before and gap - seconds < it.window_seconds
            else now
            for it in policies
        }
        groups = {it.user: it.groups for it in usage.users if it.kind == "login"}
        applied = {it.user: it for it in usage.applied}
        self.hosts[name] = Host(now, usage.interval_seconds, since, usage.enforcing, applied, groups)
        counted = []
        for policy in policies if seconds else ():
            for use in {it.user: it for it in usage.users if it.kind == policy.kind}.values():
                if not scope.exemption(policy, use.user, use.groups):
                    if not (meter := self.meters.get((policy.name, name, use.user))):
                        meter = self.meters[policy.name, name, use.user] = UsageWindow()
                    meter.add(policy, use, seconds, now)
                    counted.append((policy, use, meter))
        return seconds, counted

    def forget_old(self, now: float) -> None:
        self.meters = {
            key: it
            for key, it in self.meters.items()
            if now - it.heard_at <= self._policies[key[0]].window_seconds
        }
