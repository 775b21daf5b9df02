"""The desk for users' requests. The broker puts the caller's name, and whether they are an admin, in the subject."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from sublet.bus.connection import Bus, Incoming, Refused
from sublet.contracts import policies, subjects
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.policies import PolicyReply
from sublet.contracts.scheduler_api import Failure
from sublet.errors import SubletError, Unreachable
from sublet.host.event_loop import now
from sublet_policy.engine.evaluator import Evaluator
from sublet_policy.engine.queries import Queries
from sublet_policy.inputs import policy_file
from sublet_policy.limits_publisher import LimitsPublisher

_WAITING_PER_CALLER = 32

_decode = msgspec.json.Decoder(policies.PolicyRequest).decode


class Routes:
    def __init__(
        self,
        bus: Bus,
        judge: Evaluator,
        bucket: LimitsPublisher,
        can_query: bool,
        committed: Callable[[], Awaitable[None]],
    ) -> None:
        self._bus = bus
        self._judge = judge
        self._bucket = bucket
        self._can_query = can_query
        self._committed = committed

    async def serve(self) -> None:
        """One request at a time, with a bound on each caller's, so that a flood of them delays no limit."""
        queue: asyncio.Queue[tuple[str, Incoming]] = asyncio.Queue()
        waiting: Counter[str] = Counter()

        def on_request(message: Incoming) -> None:
            caller = subjects.name_in(message.subject, 2)
            if message.reply and waiting[caller] < _WAITING_PER_CALLER:
                waiting[caller] += 1
                queue.put_nowait((caller, message))

        for admin in (False, True):
            await self._bus.subscribe(subjects.policy_desk("*", admin), on_request)
        while True:
            caller, message = await queue.get()
            admin = message.subject.split(".")[1] == subjects.ADMIN_API
            reply = self._answer(caller, admin, message.data)
            await self._committed()  # nobody is told what a crash could still take back
            with suppress(Unreachable, Refused):
                await self._bus.publish(message.reply, encode(reply))
            waiting[caller] -= 1

    def _answer(self, caller: str, admin: bool, data: bytes) -> PolicyReply:
        try:
            request: policies.PolicyRequest = _decode(data)
        except DECODE_ERRORS as error:
            return Failure("bad_request", f"the request is not valid: {str(error)[:300]}")
        moment = now().wall
        self._judge.tick(moment)
        answers = Queries(self._judge, caller, admin, moment)
        match request:
            case policies.ListPolicies():
                return answers.policies()
            case policies.ListViolations():
                return answers.violations(request)
            case policies.ExplainLimits():
                return answers.explain(request, self._bucket.hosts(self._judge))
            case policies.Pardon():
                return answers.pardon(request)
            case policies.ApplyPolicies():
                if not admin:
                    return Failure("forbidden", "only an admin may apply policies; ask one")
                return self._apply(request, caller, moment) or answers.policies()

    def _apply(self, request: policies.ApplyPolicies, caller: str, moment: float) -> Failure | None:
        try:
            parsed = policy_file.parse(request.document, "the file")
        except SubletError as error:
            return Failure("bad_request", str(error))
        for policy in (it for it in parsed if it.query and not self._can_query):
            return Failure(
                "bad_request",
                f"policy {policy.name!r} has a query, and there is no Prometheus to ask; set policy.prometheus",
            )
        self._judge.apply(parsed, caller, moment)
        return None
