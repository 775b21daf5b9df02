"""Serves users' requests to the policy service."""

from collections.abc import Awaitable, Callable

from sublet.bus.connection import Bus
from sublet.contracts import policies as api
from sublet.contracts import subjects
from sublet.contracts.rpc import Failure
from sublet.daemon.rpc import Envelope, Limits, Router
from sublet.errors import SubletError
from sublet.host.event_loop import now
from sublet_policy.engine.evaluator import Evaluator
from sublet_policy.engine.queries import Queries
from sublet_policy.inputs import policy_file
from sublet_policy.limits_publisher import LimitsPublisher

# So that a flood of requests delays neither a limit nor another caller for long.
_LIMITS = Limits(at_once=1, per_caller=32)


class Routes:
    def __init__(
        self,
        bus: Bus,
        evaluator: Evaluator,
        publisher: LimitsPublisher,
        can_query: bool,
        committed: Callable[[], Awaitable[None]],
    ) -> None:
        self._bus = bus
        self._evaluator = evaluator
        self._can_query = can_query
        queries = self._queries
        routes = [
            api.ListPolicies.route(lambda it, _: queries(it).policies(), commit=True),
            api.ListViolations.route(lambda it, request: queries(it).violations(request), commit=True),
            api.ExplainLimits.route(
                lambda it, request: queries(it).explain(request, publisher.hosts(evaluator)), commit=True
            ),
            api.Pardon.route(lambda it, request: queries(it).pardon(request), admin=True, commit=True),
            api.ApplyPolicies.route(self._apply, admin=True, commit=True),
        ]
        self.router = Router("the policy service", routes, _LIMITS, committed=committed)

    async def serve(self) -> None:
        users, admins = subjects.policy_requests("*", admin=False), subjects.policy_requests("*", admin=True)
        await self.router.serve_bus(self._bus, users=users, admins=admins)

    def _queries(self, envelope: Envelope) -> Queries:
        self._evaluator.tick(moment := now().wall)
        return Queries(self._evaluator, envelope.caller, envelope.admin, moment)

    def _apply(self, envelope: Envelope, request: api.ApplyPolicies) -> api.Policies | Failure:
        try:
            parsed = policy_file.parse(request.document, "the file")
        except SubletError as error:
            return Failure("bad_request", str(error))
        if not self._can_query and (name := next((it.name for it in parsed if it.query), None)):
            advice = "there is no Prometheus to ask; set policy.prometheus"
            return Failure("bad_request", f"policy {name!r} has a query, and {advice}")
        queries = self._queries(envelope)
        self._evaluator.apply(parsed, envelope.caller, now().wall)
        return queries.policies()
