"""Finds violations in reports of usage. It has no I/O and no clock, so a replay runs the service's own code."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from sublet.contracts.policies import (
    Channel,
    Event,
    Measure,
    Notice,
    Policy,
    PolicySet,
    Record,
    Tally,
    Tier,
    Violation,
)
from sublet.contracts.usage import HostUsage
from sublet.units import MAX_SECONDS
from sublet_policy.engine import describe, scope
from sublet_policy.engine.usage_windows import Series, UsageWindows

_MAX_KEPT = 100_000
# A margin, so that rounding errors do not push usage that equals a threshold over it.
_ROUNDING = 1e-9
_UNLABELLED_SERIES = "its query gave a series with no user or host; sum by (host, user)"

_Ending = Literal["expired", "pardoned", "withdrawn"]


class EvaluatorRules(NamedTuple):
    channels: tuple[Channel, ...] = ()
    notify_on_end: bool = False
    keep_seconds: float = math.inf
    max_active_per_policy: float = math.inf


class Row(NamedTuple):
    """One series in the answer to a policy's query."""

    labels: Mapping[str, str]
    value: float


class Changes(NamedTuple):
    write: list[Record]
    drop: list[Record]


class Evaluator:
    def __init__(
        self, rules: EvaluatorRules, meters: UsageWindows, records: Iterable[Record] = (), now: float = 0
    ) -> None:
        self.meters = meters
        self.applied = PolicySet()
        self.policies: dict[str, Policy] = {}
        # These three are in order of id.
        self.violations: dict[int, Violation] = {}
        self.by_user: dict[str, dict[int, Violation]] = {}
        self.active: dict[int, Violation] = {}
        # Violations with a notice still to be sent.
        self.pending_notices: dict[int, Violation] = {}
        # GPU-seconds used against a budget, by policy and user.
        self.tallies: dict[tuple[str, str], Series] = {}
        # Why a policy's last query gave no answer that could be used.
        self.failures: dict[str, str] = {}
        self._rules = rules
        self._active_count: Counter[str] = Counter()
        # Records to store: violations by id, and the policies under 0.
        self._changed: dict[int, Record] = {}
        self._changed_tallies: set[tuple[str, str]] = set()
        self._dropped: list[Record] = []
        for record in sorted(records, key=lambda it: it.id if isinstance(it, Violation) else 0):
            match record:
                case PolicySet():
                    self.applied = record
                case Violation():
                    self._put(record)
                case Tally():
                    self.tallies[record.policy, record.user] = Series(record.pieces)
        self._changed.clear()
        self._activate_policies(now)

    def apply(self, policies: Sequence[Policy], by: str, now: float) -> None:
        self.applied = self._changed[0] = PolicySet(tuple(policies), now, by)
        self.failures.clear()
        self._activate_policies(now)

    def observe(self, host: str, usage: HostUsage, now: float) -> None:
        seconds, counted = self.meters.add(host, usage, now)
        for policy, use, recent in counted:
            if "gpu_hours" in policy.above:
                if use.gpus:
                    tally = self.tallies.setdefault((policy.name, use.user), Series())
                    tally.add(now - seconds, now, use.gpus * seconds, policy.window_seconds)
                    self._changed_tallies.add((policy.name, use.user))
                    self._check(policy, None, use.user, self.budget_used(policy, use.user, now), now)
            elif not self.meters.hosts[host].warmup_left(policy, now):
                averages = recent.averages(policy, now)
                known = {key: value for key, value in averages.items() if getattr(use, key) is not None}
                self._check(policy, host, use.user, known, now)

    def budget_used(self, policy: Policy, user: str, now: float) -> dict[Measure, float]:
        tally = self.tallies.get((policy.name, user), Series())
        return {"gpu_hours": tally.total(now, policy.window_seconds) / 3600}

    def observe_query(self, policy: Policy, rows: Iterable[Row], now: float) -> None:
        """Take the result of a policy's query, in which each row names a user who breaks the policy."""
        if self.policies.get(policy.name) != policy:
            return
        self.failures.pop(policy.name, None)
        for labels, value in rows:
            user, host = labels.get("user", ""), labels.get("host") or None
            if not user or (policy.kind == "login" and not host) or len(user + (host or "")) > 400:
                self.failures[policy.name] = _UNLABELLED_SERIES
                continue
            groups = self.meters.groups_of(host, user)
            if (
                not math.isnan(value)
                and labels.get("kind", policy.kind) == policy.kind
                and (host is None or scope.covers(policy, host))
                and not (policy.exempt_groups and groups is None)
                and not scope.exemption(policy, user, groups or ())
            ):
                reason = f"use that the policy's query measured as {value:.3g}"
                self._start_violation(policy, host, user, reason, now)

    def pardon(self, violation: Violation, by: str, reason: str, now: float) -> Violation:
        return self._end(violation, "pardoned", now, f"by {by}" + (f": {reason}" if reason else ""))

    def tick(self, now: float) -> None:
        for violation in [it for it in self.active.values() if it.end_s <= now]:
            self._end(violation, "expired", violation.end_s)

    def record_notice(self, violation_id: int, notice: Notice) -> None:
        """Record the result of a try at sending a notice."""
        violation, key = self.violations[violation_id], (notice.event, notice.channel)
        notices = tuple(notice if (it.event, it.channel) == key else it for it in violation.notices)
        self._put(replace(violation, notices=notices))

    def at_max_active(self, policy: Policy) -> bool:
        return self._active_count[policy.name] >= self._rules.max_active_per_policy

    def take(self, with_tallies: bool = False) -> Changes:
        """Return the changes since the last call. They must be stored before anything acts on them."""
        write = [self._changed[key] for key in sorted(self._changed)]
        if with_tallies:
            keys, self._changed_tallies = sorted(self._changed_tallies & self.tallies.keys()), set()
            write += [Tally(*key, tuple(self.tallies[key].pieces)) for key in keys]
        changes, self._changed, self._dropped = Changes(write, self._dropped), {}, []
        return changes

    def forget_old(self, now: float) -> None:
        self.meters.forget_old(now)
        for (name, user), tally in list(self.tallies.items()):
            if tally.total(now, self.policies[name].window_seconds) <= 0:
                self._drop_tally(name, user)
        # The newest always stays, so that no id is used twice.
        for violation in list(self.violations.values())[:-1]:
            policy = self.policies.get(violation.policy)
            counts_for = (
                policy.lookback_seconds + policy.grace_seconds + policy.window_seconds if policy else 0
            )
            old = now - violation.end_s > max(self._rules.keep_seconds, counts_for)
            in_use = violation.id in self.active or violation.id in self.pending_notices
            if not in_use and (old or len(self.violations) > _MAX_KEPT):
                del self.violations[violation.id], self.by_user[violation.user][violation.id]
                self._dropped.append(violation)
        self.by_user = {user: theirs for user, theirs in self.by_user.items() if theirs}

    def _activate_policies(self, now: float) -> None:
        """Put the applied policies in force, and withdraw the violations that they no longer support."""
        self.policies = {it.name: it for it in self.applied.policies}
        self.meters.set_policies(self.applied.policies)
        self.tick(now)
        for name, user in list(self.tallies):
            if name not in self.policies or "gpu_hours" not in self.policies[name].above:
                self._drop_tally(name, user)
        for it in list(self.active.values()):
            policy = self.policies.get(it.policy)
            if policy is None:
                self._end(it, "withdrawn", now, "the policy was removed")
            elif (
                policy.base
                or policy.kind != it.kind
                or (policy.watcher and it.limits != Tier())
                or (it.host and not scope.covers(policy, it.host))
                or scope.exemption(policy, it.user, self.meters.groups_of(it.host, it.user) or ())
            ):
                self._end(it, "withdrawn", now, "the policy was changed")

    def _drop_tally(self, policy: str, user: str) -> None:
        del self.tallies[policy, user]
        self._dropped.append(Tally(policy, user, ()))

    def _check(
        self, policy: Policy, host: str | None, user: str, values: dict[Measure, float], now: float
    ) -> None:
        over = {k: v for k, v in values.items() if v > policy.above[k] * (1 + _ROUNDING) + _ROUNDING}
        if over:
            self._start_violation(policy, host, user, describe.use(policy, over), now)

    def _start_violation(self, policy: Policy, host: str | None, user: str, reason: str, now: float) -> None:
        """Start a violation, unless the user has one or is in its grace, or the policy is at its limit."""
        theirs = self.by_user.get(user, {}).values()
        earlier = [it for it in theirs if (it.policy, it.host) == (policy.name, host)]
        if earlier and now < grace_ends_at(policy, earlier[-1]):
            return
        self.tick(now)
        if self.at_max_active(policy):
            return
        repeats = _repeats(policy, earlier, now)
        tier = min(repeats + 1, len(policy.tiers) or repeats + 1)
        recent = self.meters.windows.get((policy.name, host or "", user))
        violation = Violation(
            id=next(reversed(self.violations), 0) + 1,
            policy=policy.name,
            kind=policy.kind,
            user=user,
            host=host,
            start_s=now,
            duration_s=min(policy.duration_seconds * (1 + policy.scale * repeats), MAX_SECONDS),
            offence=repeats + 1,
            tier=tier,
            limits=Tier() if policy.watcher else policy.tiers[tier - 1],
            reason=reason,
            programs=recent.top_programs() if recent else (),
            notices=self._notices("started"),
        )
        self._put(violation)

    def _end(self, violation: Violation, how: _Ending, at: float, note: str = "") -> Violation:
        notices = violation.notices + (self._notices("ended") if self._rules.notify_on_end else ())
        ended = replace(violation, state=how, ended_s=at, note=note, notices=notices)
        self._put(ended)
        return ended

    def _notices(self, event: Event) -> tuple[Notice, ...]:
        return tuple(Notice(event=event, channel=channel) for channel in self._rules.channels)

    def _put(self, violation: Violation) -> None:
        key, active = violation.id, violation.state == "active"
        self.violations[key] = self._changed[key] = violation
        self.by_user.setdefault(violation.user, {})[key] = violation
        self._active_count[violation.policy] += int(active) - int(key in self.active)
        pending = any(it.state == "pending" for it in violation.notices)
        for index, belongs in ((self.active, active), (self.pending_notices, pending)):
            if belongs:
                index[key] = violation
            else:
                index.pop(key, None)


def grace_ends_at(policy: Policy, last: Violation) -> float:
    # After a pardon it lasts at least a window, or the same usage would count again.
    at_least = policy.window_seconds if last.state == "pardoned" else 0
    return last.end_s + max(policy.grace_seconds, at_least)


def _repeats(policy: Policy, earlier: Sequence[Violation], now: float) -> int:
    """Count the earlier offences that began within the lookback.

    Long penalties push offences out of it, so a user who offends again at the first chance keeps their count.
    """
    counted = [it for it in earlier if it.state != "pardoned"]
    recent = sum(now - it.start_s <= policy.lookback_seconds for it in counted)
    never_stopped = counted and now <= grace_ends_at(policy, counted[-1]) + policy.window_seconds
    return max(recent, counted[-1].offence - 1 if never_stopped else 0)
