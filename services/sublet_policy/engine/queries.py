"""The answers to users' requests. Only an admin sees, or changes, anything of another user's."""

from collections.abc import Collection

from msgspec.structs import replace

from sublet.contracts.policies import (
    ExplainLimits,
    ListViolations,
    Pardon,
    Policies,
    Policy,
    PolicyStatus,
    Standing,
    Violations,
)
from sublet.contracts.rpc import Failure, fill_page
from sublet_policy.engine import explain
from sublet_policy.engine.evaluator import Evaluator

_OWN_ONLY = Failure("forbidden", "only an admin may ask about another user; leave the name out")


class Queries:
    def __init__(self, evaluator: Evaluator, caller: str, admin: bool, now: float) -> None:
        self._evaluator = evaluator
        self._caller = caller
        self._admin = admin
        self._now = now

    def policies(self) -> Policies:
        evaluator, now = self._evaluator, self._now
        listed = (
            PolicyStatus(
                policy=self._without_others(it),
                hosts_reporting=len(explain.reporting(evaluator, it, now)),
                problem=explain.problem(evaluator, it, now),
            )
            for it in evaluator.policies.values()
            if self._admin or not it.users or self._caller in it.users
        )
        return Policies(tuple(listed), evaluator.applied.applied_at, evaluator.applied.applied_by)

    def violations(self, request: ListViolations) -> Violations | Failure:
        if not self._admin and request.user not in (None, self._caller):
            return _OWN_ONLY
        user = request.user if self._admin else self._caller
        every = self._evaluator.violations if user is None else self._evaluator.by_user.get(user, {})
        wanted = (
            it
            for it in reversed(every.values())
            if (request.before is None or it.id < request.before)
            and (it.state == "active" or not request.only_active)
        )
        return Violations(*fill_page(wanted))

    def explain(self, request: ExplainLimits, hosts: Collection[str]) -> Standing | Failure:
        if not self._admin and request.user not in (None, self._caller):
            return _OWN_ONLY
        return explain.explain(self._evaluator, request.user or self._caller, hosts, self._now)

    def pardon(self, request: Pardon) -> Violations | Failure:
        if (request.id is None) == (request.user is None):
            return Failure("bad_request", "give a violation's id, or else a user")
        chosen = [
            it for it in self._evaluator.active.values() if it.id == request.id or it.user == request.user
        ]
        if not chosen:
            whose = f"{request.user} has no active violation"
            cause = whose if request.id is None else f"there is no active violation {request.id}"
            return Failure("not_found", f"{cause}; see: sublet violations")
        pardoned = [self._evaluator.pardon(it, self._caller, request.reason, self._now) for it in chosen]
        return Violations(*fill_page(pardoned))

    def _without_others(self, policy: Policy) -> Policy:
        if self._admin:
            return policy
        own = {
            key: tuple(it for it in getattr(policy, key) if it == self._caller)
            for key in ("users", "exempt_users")
        }
        return replace(policy, **own)
