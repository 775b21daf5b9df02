"""The limits that base policies and active violations ask for."""

from collections.abc import Iterable, Iterator, Sequence

from sublet.contracts.policies import Kind, Policy, Tier, Violation
from sublet.contracts.usage import GpuPenalty, Limit
from sublet_policy.engine import scope
from sublet_policy.engine.evaluator import Evaluator


def _limits(
    evaluator: Evaluator, kind: Kind, host: str | None, violations: Iterable[Violation]
) -> Iterator[tuple[Policy, str | None, Tier, float | None]]:
    """Yield each limit's policy, user, tier and end. A violation on one host limits all the policy's hosts."""
    of_kind = (it for it in evaluator.policies.values() if it.kind == kind)
    policies = {it.name: it for it in of_kind if not host or scope.covers(it, host)}
    for policy in policies.values():
        if policy.base:
            for user in policy.users or (None,):
                if user not in policy.exempt_users:
                    yield policy, user, policy.base, None
    if not policies:
        return
    for it in violations:
        if it.state == "active" and it.policy in policies and it.limits != Tier():
            yield policies[it.policy], it.user, it.limits, it.end_s


def on_host(evaluator: Evaluator, host: str) -> tuple[Limit, ...]:
    return tuple(
        Limit(
            user=user,
            cpu_cores=tier.cpu_cores,
            memory_bytes=tier.memory_bytes,
            until=until,
            policy=policy.name,
            named=user is not None and scope.names_exactly(policy, host, user),
            but_users=policy.exempt_users if user is None else (),
            but_groups=policy.exempt_groups,
        )
        for policy, user, tier, until in _limits(evaluator, "login", host, evaluator.active.values())
    )


def on_gpus(evaluator: Evaluator) -> tuple[GpuPenalty, ...]:
    return tuple(
        GpuPenalty(
            user=user,
            but_users=policy.exempt_users if user is None else (),
            max_gpus=tier.max_gpus,
            share=tier.share or 1.0,
            until=until,
            policy=policy.name,
        )
        for policy, user, tier, until in _limits(evaluator, "guest", None, evaluator.active.values())
    )


def on_user(
    evaluator: Evaluator, user: str, host: str | None, groups: Iterable[str]
) -> list[tuple[Policy, Tier, float | None]]:
    """The limits on a user at a host or, with no host, on the user's jobs."""
    theirs = evaluator.by_user.get(user, {}).values()
    return [
        (policy, tier, until)
        for policy, whom, tier, until in _limits(evaluator, "login" if host else "guest", host, theirs)
        if whom in (user, None) and not scope.exemption(policy, user, tuple(groups))
    ]


def strictest(tiers: Sequence[Tier]) -> Tier:
    values = {key: {getattr(tier, key) for tier in tiers} - {None} for key in Tier.__struct_fields__}
    return Tier(**{key: min(given) for key, given in values.items() if given})
