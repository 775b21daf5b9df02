"""Which hosts, users and programs a policy applies to."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from sublet.contracts.policies import Policy
from sublet.contracts.usage import ProgramUse


def covers(policy: Policy, host: str) -> bool:
    return any(pattern == host or re.fullmatch(pattern, host) for pattern in policy.hosts)


def names_exactly(policy: Policy, host: str, user: str) -> bool:
    """Whether the policy names both, with no pattern. Only then may a limit slow an owner's work on a GPU."""
    return user in policy.users and any(it.replace("\\.", ".") == host for it in policy.hosts)


def exemption(policy: Policy, user: str, groups: Collection[str] = ()) -> str | None:
    if policy.users and user not in policy.users:
        return "it is for other users"
    if user in policy.exempt_users:
        return f"{user} is exempt"
    return next((f"the group {it} is exempt" for it in policy.exempt_groups if it in groups), None)


def exempts_program(policy: Policy, program: ProgramUse) -> bool:
    """Whether a program is exempt. Its executable's path decides, since a process can give itself any name."""
    return any(fnmatchcase(program.path or "", pattern) for pattern in policy.exempt_programs)
