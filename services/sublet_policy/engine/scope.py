"""Whom and what a policy is about."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from sublet.contracts.policies import Policy
from sublet.contracts.usage import ProgramUse


def covers(policy: Policy, host: str) -> bool:
    return any(pattern == host or re.fullmatch(pattern, host) for pattern in policy.hosts)


def names(policy: Policy, host: str, user: str) -> bool:
    """Both are written out, with no pattern. Only then may a limit touch an owner's work on a GPU."""
    return user in policy.users and any(it.replace("\\.", ".") == host for it in policy.hosts)


def exemption(policy: Policy, user: str, groups: Collection[str] = ()) -> str | None:
    if policy.users and user not in policy.users:
        return "it is for other users"
    if user in policy.exempt_users:
        return f"{user} is exempt"
    return next((f"the group {it} is exempt" for it in policy.exempt_groups if it in groups), None)


def excuses(policy: Policy, program: ProgramUse) -> bool:
    """By the executable's path. A process can give itself any name."""
    return any(fnmatchcase(program.path or "", pattern) for pattern in policy.exempt_programs)
