"""Each user's usage on each host, over each policy's sliding window.

Time that no report covers counts as no usage. A gap can therefore hide a violation, but never cause one.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sublet.contracts.policies import Measure, Policy
from sublet.contracts.usage import Applied, HostUsage, ProgramUse, UserUse
from sublet_policy.engine import scope

# A window is kept in about this many pieces, however often hosts report.
_PIECES = 120
_PROGRAM_PIECES = 6
_PROGRAMS_SHOWN = 8
# A report that comes within this many intervals of the previous one leaves no gap.
MAX_GAP_INTERVALS = 1.5
_SILENT_INTERVALS = 3
_SILENT_SECONDS = 10

Piece = tuple[float, float, float]  # start, end and amount
# By path and name: a program's cores and bytes as parts of the window's average, and its processes.
_Programs = dict[tuple[str | None, str], tuple[float, float, int]]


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
    """One user's recent usage on one host, as one policy counts it."""

    def __init__(self) -> None:
        self.reported_at = 0.0
        self._series: dict[Measure, Series] = {}
        self._programs: deque[tuple[float, _Programs]] = deque()  # by the start of each stretch of time

    def add(self, policy: Policy, use: UserUse, seconds: float, now: float) -> None:
        self.reported_at, window = now, policy.window_seconds
        exempt = [it for it in use.programs if scope.exempts_program(policy, it)]
        for measure in policy.above:
            if measure != "gpu_hours" and (value := getattr(use, measure)) is not None:
                # Exempt programs are subtracted from the user's total. The rest count together, never one by one.
                value = max(value - sum(getattr(it, measure, 0) for it in exempt), 0)
                series = self._series.setdefault(measure, Series())
                series.add(now - seconds, now, value * seconds, window)
                series.total(now, window)
        while self._programs and self._programs[0][0] < now - window:
            self._programs.popleft()
        if not self._programs or now - self._programs[-1][0] > window / _PROGRAM_PIECES:
            self._programs.append((now - min(seconds, window), {}))
        latest, part = self._programs[-1][1], min(seconds / window, 1)
        for it in use.programs:
            if it not in exempt:
                key = it.path, it.name
                cpu, memory, _ = latest.get(key, (0, 0, 0))
                latest[key] = cpu + it.cpu_cores * part, memory + it.memory_bytes * part, it.processes

    def averages(self, policy: Policy, now: float) -> dict[Measure, float]:
        window = policy.window_seconds
        return {
            key: it.total(now, window) / window for key, it in self._series.items() if key in policy.above
        }

    def top_programs(self) -> tuple[ProgramUse, ...]:
        """The programs that used the most CPU or memory, averaged over about the window."""
        sums: _Programs = {}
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
    """The latest report from a host's warden."""

    reported_at: float
    interval_seconds: float
    # For each policy, since when the host has reported with no gap as long as the window.
    reporting_since: Mapping[str, float]
    enforcing: bool
    applied: Mapping[str, Applied]
    groups: Mapping[str, tuple[str, ...]]

    def silent(self, now: float) -> bool:
        return now - self.reported_at > max(_SILENT_INTERVALS * self.interval_seconds, _SILENT_SECONDS)

    def warmup_left(self, policy: Policy, now: float) -> float:
        """How long until a whole window has been seen."""
        return max(self.reporting_since.get(policy.name, now) + policy.window_seconds - now, 0)


class UsageWindows:
    """All recent usage. It is kept in memory only, and outlasts a connection to the broker."""

    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        # By policy, host and user.
        self.windows: defaultdict[tuple[str, str, str], UsageWindow] = defaultdict(UsageWindow)
        self._policies: dict[str, Policy] = {}

    def groups_of(self, host: str | None, user: str) -> tuple[str, ...] | None:
        """The user's groups on the host, or None if its latest report does not list the user."""
        report = self.hosts.get(host or "")
        return report.groups.get(user) if report else None

    def set_policies(self, policies: Iterable[Policy]) -> None:
        """Change the policies, and forget the usage of each that now counts something else."""

        def counts(policy: Policy) -> object:
            return policy.kind, policy.window_seconds, policy.exempt_programs, policy.above.keys()

        before, self._policies = self._policies, {it.name: it for it in policies if not it.base}
        kept = before.keys() & self._policies.keys()
        same = {name for name in kept if counts(before[name]) == counts(self._policies[name])}
        for key in [key for key in self.windows if key[0] not in same]:
            del self.windows[key]
        for name, host in self.hosts.items():
            since = {policy: at for policy, at in host.reporting_since.items() if policy in same}
            self.hosts[name] = host._replace(reporting_since=since)

    def add(
        self, name: str, usage: HostUsage, now: float
    ) -> tuple[float, list[tuple[Policy, UserUse, UsageWindow]]]:
        """Count a host's report. Returns the seconds that it covers, and each window that it was added to.

        A report covers the time since the previous one, so a duplicate adds nothing.
        """
        before = self.hosts.get(name)
        gap = max(now - before.reported_at, 0) if before else math.inf
        seconds = gap if gap <= MAX_GAP_INTERVALS * usage.interval_seconds else usage.interval_seconds
        policies = [it for it in self._policies.values() if scope.covers(it, name)]
        since = {it.name: now for it in policies}
        for it in policies:
            if before and gap - seconds < it.window_seconds:
                since[it.name] = before.reporting_since.get(it.name, now)
        groups = {it.user: it.groups for it in usage.users if it.kind == "login"}
        applied = {it.user: it for it in usage.applied}
        self.hosts[name] = Host(now, usage.interval_seconds, since, usage.enforcing, applied, groups)
        if not seconds:
            return 0, []
        counted = []
        for policy in policies:
            for use in {it.user: it for it in usage.users if it.kind == policy.kind}.values():
                if not scope.exemption(policy, use.user, use.groups):
                    recent = self.windows[policy.name, name, use.user]
                    recent.add(policy, use, seconds, now)
                    counted.append((policy, use, recent))
        return seconds, counted

    def forget_old(self, now: float) -> None:
        for key, usage in list(self.windows.items()):
            if now - usage.reported_at > self._policies[key[0]].window_seconds:
                del self.windows[key]
