"""The limits that base policies and active violations ask for."""

from collections.abc import Iterable, Iterator

from sublet.contracts.policies import Kind, Policy, Tier, Violation
from sublet.contracts.usage import GpuPenalty, Limit
from sublet_policy.engine import scope
from sublet_policy.engine.evaluator import Evaluator


def _asked(
    judge: Evaluator, kind: Kind, host: str | None, violations: Iterable[Violation]
) -> Iterator[tuple[Policy, str | None, Tier, float | None]]:
    """Each policy, user, limits and end. Offences count on one host, and limits hold on all that it covers."""
    policies = {
        name: it
        for name, it in judge.policies.items()
        if it.kind == kind and (not host or scope.covers(it, host))
    }
    for policy in policies.values():
        if policy.base:
            for user in policy.users or (None,):
                if user not in policy.exempt_users:
                    yield policy, user, policy.base, None
    for it in violations if policies else ():
        if it.state == "active" and it.policy in policies and it.limits != Tier():
            yield policies[it.policy], it.user, it.limits, it.end_s


def on_host(judge: Evaluator, host: str) -> tuple[Limit, ...]:
    return tuple(
        Limit(
            user=user,
            cpu_cores=tier.cpu_cores,
            memory_bytes=tier.memory_bytes,
            until=until,
            policy=policy.name,
            named=user is not None and scope.names(policy, host, user),
            but_users=policy.exempt_users if user is None else (),
            but_groups=policy.exempt_groups,
        )
        for policy, user, tier, until in _asked(judge, "login", host, judge.active.values())
    )


def on_gpus(judge: Evaluator) -> tuple[GpuPenalty, ...]:
    return tuple(
        GpuPenalty(
            user=user,
            but_users=policy.exempt_users if user is None else (),
            max_gpus=tier.max_gpus,
            share=tier.share or 1.0,
            until=until,
            policy=policy.name,
        )
        for policy, user, tier, until in _asked(judge, "guest", None, judge.active.values())
    )


def on_user(
    judge: Evaluator, user: str, host: str | None, groups: Iterable[str]
) -> list[tuple[Policy, Tier, float | None]]:
    """With no host, those on their jobs."""
    theirs = judge.by_user.get(user, {}).values()
    return [
        (policy, tier, until)
        for policy, whom, tier, until in _asked(judge, "login" if host else "guest", host, theirs)
        if whom in (user, None) and not scope.exemption(policy, user, tuple(groups))
    ]


def least(tiers: Iterable[Tier]) -> Tier:
    values = [(key, getattr(tier, key)) for tier in tiers for key in Tier.__struct_fields__]
    return Tier(**dict(sorted((it for it in values if it[1] is not None), key=lambda it: -it[1])))
