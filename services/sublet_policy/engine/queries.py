"""The answers to users' requests. Only an admin sees, or changes, anything of another user's."""

from collections.abc import Collection

from msgspec.structs import replace

from sublet.contracts.base import encode
from sublet.contracts.policies import (
    ExplainLimits,
    ListViolations,
    Pardon,
    Policies,
    Policy,
    PolicyStatus,
    Standing,
    Violation,
    Violations,
)
from sublet.contracts.scheduler_api import Failure
from sublet_policy.engine import explain
from sublet_policy.engine.evaluator import Evaluator

_PAGE_BYTES = 2**19
_OWN_ONLY = Failure("forbidden", "only an admin may ask about another user; leave the name out")


class Queries:
    def __init__(self, judge: Evaluator, caller: str, admin: bool, now: float) -> None:
        self._judge = judge
        self._caller = caller
        self._admin = admin
        self._now = now

    def policies(self) -> Policies:
        judge, now = self._judge, self._now
        listed = (
            PolicyStatus(
                policy=self._without_others(it),
                hosts_reporting=len(explain.reporting(judge, it, now)),
                problem=explain.problem(judge, it, now),
            )
            for it in judge.policies.values()
            if self._admin or not it.users or self._caller in it.users
        )
        return Policies(tuple(listed), judge.applied.applied_at, judge.applied.applied_by)

    def violations(self, request: ListViolations) -> Violations | Failure:
        if not self._admin and request.user not in (None, self._caller):
            return _OWN_ONLY
        user = request.user if self._admin else self._caller
        every = self._judge.violations if user is None else self._judge.by_user.get(user, {})
        return _page(
            [
                it
                for it in reversed(every.values())
                if (request.before is None or it.id < request.before)
                and (it.state == "active" or not request.only_active)
            ]
        )

    def explain(self, request: ExplainLimits, hosts: Collection[str]) -> Standing | Failure:
        if not self._admin and request.user not in (None, self._caller):
            return _OWN_ONLY
        return explain.explain(self._judge, request.user or self._caller, hosts, self._now)

    def pardon(self, request: Pardon) -> Violations | Failure:
        if not self._admin:
            return Failure("forbidden", "only an admin may pardon; ask one")
        if (request.id is None) == (request.user is None):
            return Failure("bad_request", "give a violation's id, or else a user")
        chosen = [it for it in self._judge.active.values() if it.id == request.id or it.user == request.user]
        if not chosen:
            whose = f"{request.user} has no active violation"
            cause = whose if request.id is None else f"there is no active violation {request.id}"
            return Failure("not_found", f"{cause}; see: sublet violations")
        return _page([self._judge.pardon(it, self._caller, request.reason, self._now) for it in chosen])

    def _without_others(self, policy: Policy) -> Policy:
        if self._admin:
            return policy
        own = {
            key: tuple(it for it in getattr(policy, key) if it == self._caller)
            for key in ("users", "exempt_users")
        }
        return replace(policy, **own)


def _page(violations: list[Violation]) -> Violations:
    size = 0
    for count, violation in enumerate(violations):
        size += len(encode(violation))
        if count and size > _PAGE_BYTES:
            return Violations(tuple(violations[:count]), more=True)
    return Violations(tuple(violations))
