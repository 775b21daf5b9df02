"""Policies, violations and the limits on a user, as text for a person."""

import time
from typing import Any

from rich.table import Table

from sublet.contracts.policies import Held, Policies, Policy, Standing, Tier, Violation
from sublet.units import format_duration
from sublet_cli.render.tables import table
from sublet_policy.engine import describe


def parts(data: Any, view: str) -> list[Table | str]:
    match data:
        case [Policy(), *_]:
            rules = ([*_policy(it), describe.rule(it)] for it in data)
            return [table(["POLICY", "FOR", "HOSTS", "RULE"], rules)]
        case Policies(policies=[_, *_]):
            rows = (
                [*_policy(it.policy), it.hosts_reporting, describe.rule(it.policy)] for it in data.policies
            )
            problems = [f"{it.policy.name}: {it.problem}" for it in data.policies if it.problem]
            return [table(["POLICY", "FOR", "HOSTS", "REPORTING", "RULE"], rows), *problems]
        case [Violation(), *_] if view.endswith(":replay"):
            headings = ["START_S", "DURATION_S", "TIER", "POLICY", "USER", "HOST", "LIMITS", "REASON"]
            return [table(headings, map(_replayed, data))]
        case [Violation(), *_]:
            headings = ["ID", "POLICY", "USER", "HOST", "STARTED", "STATE", "TIER", "LIMITS", "REASON"]
            return [table(headings, map(_violation, data))]
        case Standing():
            return _standing(data)
    return ["no violations" if isinstance(data, list) else "no policies"]


def _policy(policy: Policy) -> list[object]:
    return [policy.name, ",".join(policy.users) or f"{policy.kind}s", ",".join(policy.hosts)]


def _replayed(it: Violation) -> list[object]:
    times = [f"{seconds:.3f}".rstrip("0").rstrip(".") for seconds in (it.start_s, it.duration_s)]
    return [*times, it.tier, it.policy, it.user, it.host, describe.limits(it.limits), it.reason]


def _violation(it: Violation) -> list[object]:
    state = f"{format_duration(it.end_s - time.time())} left" if it.state == "active" else it.state
    unsent = [f"{notice.channel} {notice.state}: {notice.error}" for notice in it.notices if notice.error]
    reason = "; ".join([it.reason, *([f"{it.state} ({it.note})"] if it.note else []), *unsent])
    started = time.strftime("%b %d %H:%M:%S", time.localtime(it.start_s))
    return [it.id, it.policy, it.user, it.host, started, state, it.tier, describe.limits(it.limits), reason]


def _held(it: Held) -> list[object]:
    left = "always" if it.until is None else format_duration(it.until - time.time())
    status = it.obstacle or "in force"
    if it.applied and (memory := it.applied.memory_bytes) and it.obstacle:
        status += f" (set: {describe.limits(Tier(cpu_cores=it.applied.cpu_cores, memory_bytes=int(memory)))})"
    return [it.host or "jobs", describe.limits(it.limits), left, ",".join(it.policies), status]


def _standing(standing: Standing) -> list[Table | str]:
    held = table(["WHERE", "LIMITS", "FOR", "POLICIES", "STATUS"], map(_held, standing.limits))
    rows = ([it.policy, it.host, it.reason] for it in standing.findings)
    findings = table(["POLICY", "HOST", "FINDING"], rows)
    return [
        held if standing.limits else f"no limit holds on {standing.user}",
        *(["", findings] if standing.findings else ["no policy is in force"]),
    ]
