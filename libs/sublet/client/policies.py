"""Requests to the policy service."""

import asyncio
from typing import TypeVar

import msgspec

from sublet.bus.connection import NoResponders
from sublet.client.connection import ClusterConnection, encoded
from sublet.contracts import subjects
from sublet.contracts.policies import PolicyReply, PolicyRequest
from sublet.contracts.scheduler_api import Failure
from sublet.errors import SubletError, Unreachable

_R = TypeVar("_R", bound=PolicyReply)

_REQUEST_SECONDS = 10.0
# Long enough for a service that died to be started again.
_ABSENT_SECONDS = 2.0
_ABSENT = (
    "no policy service is running; on a fleet start one with: sublet policy serve, "
    "and for sublet up set policy.enabled"
)


async def ask(line: ClusterConnection, request: PolicyRequest, expected: type[_R]) -> _R:
    loop = asyncio.get_running_loop()
    subject, give_up_at = f"{subjects.POLICY}.{request.__struct_config__.tag}", loop.time() + _ABSENT_SECONDS
    while True:
        bus = await line.bus()
        try:
            answer = await bus.request(subject, encoded(request), _REQUEST_SECONDS)
            break
        except NoResponders:
            if loop.time() > give_up_at:
                raise Unreachable(_ABSENT) from None
            await asyncio.sleep(0.05)
        except Unreachable:
            await line.move_on()
            raise Unreachable("the policy service did not answer; see its log, and try again") from None
    reply = msgspec.json.decode(answer, type=PolicyReply)
    if isinstance(reply, Failure):
        raise SubletError(reply.error)
    if not isinstance(reply, expected):
        raise SubletError(f"the policy service answered with {type(reply).__name__}; upgrade this client")
    return reply
