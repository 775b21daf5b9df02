"""Use in, violations out. There is no I/O and no clock here, so a replay runs the same code as the service."""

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
from sublet_policy.engine import describe, scope
from sublet_policy.engine.usage_windows import Series, UsageWindows

_MAX_KEPT = 100_000
_MAX_DURATION_SECONDS = 10 * 365 * 86400
# Sums of floats must not carry use that is just at a threshold over it.
_ROUNDING = 1e-9


class EvaluatorRules(NamedTuple):
    channels: tuple[Channel, ...] = ()
    tell_of_end: bool = False
    keep_seconds: float = math.inf
    # For each policy.
    most_active: float = math.inf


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
        # By policy and user.
        self.tallies: dict[tuple[str, str], Series] = {}
        # Why a policy's last query gave no answer that could be used.
        self.failures: dict[str, str] = {}
        self._rules = rules
        self._active_count: Counter[str] = Counter()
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
        self._adopt(now)

    def apply(self, policies: Sequence[Policy], by: str, now: float) -> None:
        self.applied = self._changed[0] = PolicySet(tuple(policies), now, by)
        self.failures.clear()
        self._adopt(now)

    def observe(self, host: str, usage: HostUsage, now: float) -> None:
        seconds, counted = self.meters.add(host, usage, now)
        for policy, use, meter in counted:
            if "gpu_hours" in policy.above:
                if use.gpus:
                    tally = self.tallies.setdefault((policy.name, use.user), Series())
                    tally.add(now - seconds, now, use.gpus * seconds, policy.window_seconds)
                    self._changed_tallies.add((policy.name, use.user))
                    self._judge(policy, None, use.user, self.spent(policy, use.user, now), now)
            elif not self.meters.hosts[host].wait(policy, now):
                known = {k: v for k, v in meter.averages(policy, now).items() if getattr(use, k) is not None}
                self._judge(policy, host, use.user, known, now)

    def spent(self, policy: Policy, user: str, now: float) -> dict[Measure, float]:
        tally = self.tallies.get((policy.name, user), Series())
        return {"gpu_hours": tally.total(now, policy.window_seconds) / 3600}

    def answered(self, policy: Policy, rows: Iterable[Row], now: float) -> None:
        """Each row of a query's answer is a user who breaks the policy."""
        if self.policies.get(policy.name) != policy:
            return
        self.failures.pop(policy.name, None)
        for labels, value in rows:
            user, host = labels.get("user", ""), labels.get("host") or None
            if not user or (policy.kind == "login" and not host) or len(user + (host or "")) > 400:
                self.failures[policy.name] = (
                    "its query gave a series with no user or host; sum by (host, user)"
                )
                continue
            seen = self.meters.hosts.get(host or "")
            groups = seen.groups.get(user) if seen else None
            if (
                not math.isnan(value)
                and labels.get("kind", policy.kind) == policy.kind
                and (host is None or scope.covers(policy, host))
                and not (policy.exempt_groups and groups is None)
                and not scope.exemption(policy, user, groups or ())
            ):
                self._offend(policy, host, user, f"use that the policy's query measured as {value:.3g}", now)

    def pardon(self, violation: Violation, by: str, reason: str, now: float) -> Violation:
        return self._end(violation, "pardoned", now, f"by {by}" + (f": {reason}" if reason else ""))

    def tick(self, now: float) -> None:
        for violation in [it for it in self.active.values() if it.end_s <= now]:
            self._end(violation, "expired", violation.end_s)

    def noted(self, violation_id: int, notice: Notice) -> None:
        """What came of a try at sending."""
        violation, key = self.violations[violation_id], (notice.event, notice.channel)
        notices = tuple(notice if (it.event, it.channel) == key else it for it in violation.notices)
        self._put(replace(violation, notices=notices))

    def history(self, policy: Policy, host: str | None, user: str) -> list[Violation]:
        return [
            it for it in self.by_user.get(user, {}).values() if (it.policy, it.host) == (policy.name, host)
        ]

    def full(self, policy: Policy) -> bool:
        return self._active_count[policy.name] >= self._rules.most_active

    def take(self, with_tallies: bool = False) -> Changes:
        """What must be stored before anything is done about it."""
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

    def _adopt(self, now: float) -> None:
        """A penalty does not outlive the policy that asked for it."""
        self.policies = {it.name: it for it in self.applied.policies}
        self.meters.follow(self.applied.policies)
        self.tick(now)
        for name, user in list(self.tallies):
            if name not in self.policies or "gpu_hours" not in self.policies[name].above:
                self._drop_tally(name, user)
        for it in list(self.active.values()):
            policy, seen = self.policies.get(it.policy), self.meters.hosts.get(it.host or "")
            if policy is None:
                self._end(it, "withdrawn", now, "the policy was removed")
            elif (
                policy.base
                or policy.kind != it.kind
                or (policy.watcher and it.limits != Tier())
                or (it.host and not scope.covers(policy, it.host))
                or scope.exemption(policy, it.user, seen.groups.get(it.user, ()) if seen else ())
            ):
                self._end(it, "withdrawn", now, "the policy was changed")

    def _drop_tally(self, policy: str, user: str) -> None:
        del self.tallies[policy, user]
        self._dropped.append(Tally(policy, user, ()))

    def _judge(
        self, policy: Policy, host: str | None, user: str, values: dict[Measure, float], now: float
    ) -> None:
        over = {k: v for k, v in values.items() if v > policy.above[k] * (1 + _ROUNDING) + _ROUNDING}
        if over:
            self._offend(policy, host, user, describe.use(policy, over), now)

    def _offend(self, policy: Policy, host: str | None, user: str, reason: str, now: float) -> None:
        earlier = self.history(policy, host, user)
        if earlier and now < spared_until(policy, earlier[-1]):
            return
        self.tick(now)
        if self.full(policy):
            return
        repeats = _repeats(policy, earlier, now)
        tier = min(repeats + 1, len(policy.tiers) or repeats + 1)
        meter = self.meters.meters.get((policy.name, host or "", user))
        violation = Violation(
            id=next(reversed(self.violations), 0) + 1,
            policy=policy.name,
            kind=policy.kind,
            user=user,
            host=host,
            start_s=now,
            duration_s=min(policy.duration_seconds * (1 + policy.scale * repeats), _MAX_DURATION_SECONDS),
            offence=repeats + 1,
            tier=tier,
            limits=Tier() if policy.watcher else policy.tiers[tier - 1],
            reason=reason,
            programs=meter.top_programs() if meter else (),
            notices=self._notices("started"),
        )
        self._put(violation)

    def _end(
        self,
        violation: Violation,
        how: Literal["expired", "pardoned", "withdrawn"],
        at: float,
        note: str = "",
    ) -> Violation:
        notices = violation.notices + (self._notices("ended") if self._rules.tell_of_end else ())
        ended = replace(violation, state=how, ended_s=at, note=note, notices=notices)
        self._put(ended)
        return ended

    def _notices(self, event: Event) -> tuple[Notice, ...]:
        return tuple(Notice(event=event, channel=channel) for channel in self._rules.channels)

    def _put(self, violation: Violation) -> None:
        key, active = violation.id, violation.state == "active"
        self.violations[key] = self._changed[key] = violation
        self.by_user.setdefault(violation.user, {})[key] = violation
        self._active_count[violation.policy] += active - (key in self.active)
        pending = any(it.state == "pending" for it in violation.notices)
        for index, belongs in ((self.active, active), (self.pending_notices, pending)):
            if belongs:
                index[key] = violation
            else:
                index.pop(key, None)


def spared_until(policy: Policy, last: Violation) -> float:
    """The end of the grace. After a pardon it is at least a window, or the same use would be judged again."""
    return last.end_s + max(policy.grace_seconds, policy.window_seconds * (last.state == "pardoned"))


def _repeats(policy: Policy, earlier: Sequence[Violation], now: float) -> int:
    """Offences that began within the lookback.

    Long penalties push those out of it, so one who offends again at the first chance keeps their count.
    """
    counted = [it for it in earlier if it.state != "pardoned"]
    recent = sum(now - it.start_s <= policy.lookback_seconds for it in counted)
    never_stopped = counted and now <= spared_until(policy, counted[-1]) + policy.window_seconds
    return max(recent, counted[-1].offence - 1 if never_stopped else 0)
