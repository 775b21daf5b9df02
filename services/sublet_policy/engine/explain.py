"""Which limits hold on a user, or why none does."""

from collections.abc import Iterable, Iterator
from itertools import islice

from sublet.contracts.policies import Finding, Held, Policy, Standing
from sublet.units import format_duration
from sublet_policy.engine import describe, penalties, scope
from sublet_policy.engine.evaluator import Evaluator, spared_until
from sublet_policy.engine.usage_windows import Host

# Of each kind, so that the reply fits in a message.
_MAX_ROWS = 1000


def explain(judge: Evaluator, user: str, hosts: Iterable[str], now: float) -> Standing:
    """`hosts` are all that limits are written for, whether or not their wardens report."""
    held = (it for host in (None, *sorted(hosts)) if (it := _held(judge, user, host, now)))
    findings = (
        Finding(policy=policy.name, host=host, reason=reason)
        for policy in judge.policies.values()
        for host, reason in _findings(judge, policy, user, now)
    )
    return Standing(user, tuple(islice(held, _MAX_ROWS)), tuple(islice(findings, _MAX_ROWS)))


def reporting(judge: Evaluator, policy: Policy, now: float) -> dict[str, Host]:
    hosts = sorted(judge.meters.hosts.items())
    return {name: it for name, it in hosts if not it.silent(now) and scope.covers(policy, name)}


def problem(judge: Evaluator, policy: Policy, now: float) -> str | None:
    """What keeps a policy from finding violations, for anybody."""
    if judge.full(policy):
        return "it has as many active violations as policy.max_active allows, and makes no more"
    if policy.query:
        return judge.failures.get(policy.name)
    if not (reporting(judge, policy, now) or (policy.base and policy.kind == "guest")):
        return "no warden reports from a host that it covers"
    return None


def _held(judge: Evaluator, user: str, host: str | None, now: float) -> Held | None:
    seen = judge.meters.hosts.get(host or "")
    if not (asked := penalties.on_user(judge, user, host, seen.groups.get(user, ()) if seen else ())):
        return None
    return Held(
        host=host,
        limits=penalties.least(tier for _, tier, _ in asked),
        policies=tuple(dict.fromkeys(policy.name for policy, _, _ in asked)),
        until=min((until for _, _, until in asked if until is not None), default=None),
        applied=seen.applied.get(user) if seen and not seen.silent(now) else None,
        obstacle=_obstacle(seen, user, now) if host else None,
    )


def _obstacle(seen: Host | None, user: str, now: float) -> str | None:
    if seen is None or seen.silent(now):
        return "the host's warden does not report, so it is not known what is set"
    if not seen.enforcing:
        return "the host's warden only reports, and sets no limits"
    if user in seen.applied:
        return seen.applied[user].obstacle
    return (
        "the host's warden has not set it yet" if user in seen.groups else "they have nothing running there"
    )


def _findings(judge: Evaluator, policy: Policy, user: str, now: float) -> Iterator[tuple[str | None, str]]:
    if exempt := scope.exemption(policy, user):
        yield None, exempt
        return
    reasons: dict[str | None, str] = {}
    for name, host in reporting(judge, policy, now).items():
        meter = judge.meters.meters.get((policy.name, name, user))
        if exempt := scope.exemption(policy, user, host.groups.get(user, ())):
            reasons[name] = exempt
        elif meter and policy.above and "gpu_hours" not in policy.above:
            if wait := host.wait(policy, now):
                reasons[name] = (
                    f"not judged for {format_duration(wait)} more, until a whole window has been seen"
                )
            else:
                values = meter.averages(policy, now)
                reasons[name] = describe.use(policy, values) if values else "the warden cannot read their use"
    if "gpu_hours" in policy.above:
        reasons[None] = describe.use(policy, judge.spent(policy, user, now))
    last = {it.host: it for it in judge.by_user.get(user, {}).values() if it.policy == policy.name}
    for where, it in last.items():
        if it.state == "active":
            does = "is only watched" if policy.watcher else f"is at tier {it.tier}"
            reasons[where] = (
                f"violation {it.id} {does} for {format_duration(it.end_s - now)} more: {it.reason}"
            )
        elif not policy.base and (left := spared_until(policy, it) - now) > 0:
            reasons[where] = (
                f"in grace for {format_duration(left)} more, after violation {it.id} ({it.state})"
            )
    if trouble := problem(judge, policy, now):
        yield None, trouble
    elif not reasons:
        usual = (
            "its query does not name them" if policy.query else "they have used nothing on its hosts of late"
        )
        yield None, describe.rule(policy) if policy.base else usual
    yield from reasons.items()
