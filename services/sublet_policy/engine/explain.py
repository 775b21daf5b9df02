"""Explains which limits apply to a user, or why none does."""

from collections.abc import Iterable, Iterator
from itertools import islice

from sublet.contracts.policies import Finding, Held, Policy, Standing
from sublet.units import format_duration
from sublet_policy.engine import describe, penalties, scope
from sublet_policy.engine.evaluator import Evaluator, grace_ends_at
from sublet_policy.engine.usage_windows import Host

# The most limits, and the most findings, so that the reply fits in a message.
_MAX_ROWS = 1000


def explain(evaluator: Evaluator, user: str, hosts: Iterable[str], now: float) -> Standing:
    """List a user's limits on jobs and on `hosts`, which includes hosts whose wardens do not report."""
    held = (it for host in (None, *sorted(hosts)) if (it := _limits_at(evaluator, user, host, now)))
    findings = (
        Finding(policy=policy.name, host=host, reason=reason)
        for policy in evaluator.policies.values()
        for host, reason in _findings(evaluator, policy, user, now)
    )
    return Standing(user, tuple(islice(held, _MAX_ROWS)), tuple(islice(findings, _MAX_ROWS)))


def reporting(evaluator: Evaluator, policy: Policy, now: float) -> dict[str, Host]:
    hosts = sorted(evaluator.meters.hosts.items())
    return {name: it for name, it in hosts if not it.silent(now) and scope.covers(policy, name)}


def problem(evaluator: Evaluator, policy: Policy, now: float) -> str | None:
    """Why the policy can find no violations by anybody, or None if it works."""
    if evaluator.at_max_active(policy):
        return "it has as many active violations as policy.max_active allows, and makes no more"
    if policy.query:
        return evaluator.failures.get(policy.name)
    if not (reporting(evaluator, policy, now) or (policy.base and policy.kind == "guest")):
        return "no warden reports from a host that it covers"
    return None


def _limits_at(evaluator: Evaluator, user: str, host: str | None, now: float) -> Held | None:
    report = evaluator.meters.hosts.get(host or "")
    if not (limits := penalties.on_user(evaluator, user, host, evaluator.meters.groups_of(host, user) or ())):
        return None
    return Held(
        host=host,
        limits=penalties.strictest([tier for _, tier, _ in limits]),
        policies=tuple(dict.fromkeys(policy.name for policy, _, _ in limits)),
        until=min((until for _, _, until in limits if until is not None), default=None),
        applied=report.applied.get(user) if report and not report.silent(now) else None,
        obstacle=_obstacle(report, user, now) if host else None,
    )


def _obstacle(report: Host | None, user: str, now: float) -> str | None:
    if report is None or report.silent(now):
        return "the host's warden does not report, so it is not known what is set"
    if not report.enforcing:
        return "the host's warden only reports, and sets no limits"
    if user in report.applied:
        return report.applied[user].obstacle
    if user in report.groups:
        return "the host's warden has not set it yet"
    return "they have nothing running there"


def _findings(
    evaluator: Evaluator, policy: Policy, user: str, now: float
) -> Iterator[tuple[str | None, str]]:
    if exempt := scope.exemption(policy, user):
        yield None, exempt
        return
    reasons: dict[str | None, str] = {}
    for name, host in reporting(evaluator, policy, now).items():
        recent = evaluator.meters.windows.get((policy.name, name, user))
        if exempt := scope.exemption(policy, user, host.groups.get(user, ())):
            reasons[name] = exempt
        elif recent and policy.above and "gpu_hours" not in policy.above:
            if wait := host.warmup_left(policy, now):
                left = format_duration(wait)
                reasons[name] = f"not judged for {left} more, until a whole window has been seen"
            else:
                values = recent.averages(policy, now)
                reasons[name] = describe.use(policy, values) if values else "the warden cannot read their use"
    if "gpu_hours" in policy.above:
        reasons[None] = describe.use(policy, evaluator.budget_used(policy, user, now))
    last = {it.host: it for it in evaluator.by_user.get(user, {}).values() if it.policy == policy.name}
    for where, it in last.items():
        if it.state == "active":
            status = "is only watched" if policy.watcher else f"is at tier {it.tier}"
            left = format_duration(it.end_s - now)
            reasons[where] = f"violation {it.id} {status} for {left} more: {it.reason}"
        elif not policy.base and (grace_end := grace_ends_at(policy, it)) > now:
            left = format_duration(grace_end - now)
            reasons[where] = f"in grace for {left} more, after violation {it.id} ({it.state})"
    if cause := problem(evaluator, policy, now):
        yield None, cause
    elif not reasons and policy.base:
        yield None, describe.rule(policy)
    elif not reasons and policy.query:
        yield None, "its query does not name them"
    elif not reasons:
        yield None, "they have used nothing on its hosts of late"
    yield from reasons.items()
