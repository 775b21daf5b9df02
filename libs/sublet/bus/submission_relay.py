"""Keeps one sender's `Nats-Msg-Id` from displacing another's message. It runs beside each broker.

A stream drops a message whose id it has seen, whoever sent it and on whatever subject, and nats-server cannot
turn that off. Sublet's own programs choose random ids. Other programs' messages come here, and are given an id
that only their sender can repeat.
"""

import hmac
import json
from contextlib import suppress

import nats.errors
from nats.aio.msg import Msg

from sublet.bus.connection import MESSAGE_ID, Bus, is_premature
from sublet.contracts import subjects
from sublet.contracts.jobs import MAX_SWEEP_BYTES
from sublet.telemetry import tracing

# The broker adds this to a message that has come from another account.
_SENDER = "Nats-Request-Info"
_NO_STREAM = json.dumps(
    {"error": {"code": 503, "description": "the broker's disk is full, or no scheduler has ever run"}}
).encode()
_TRY_AGAIN = json.dumps(
    {"error": {"code": 503, "description": "an earlier copy is still being stored; send it again"}}
).encode()


async def start(bus: Bus, broker: str, secret: str) -> None:
    """Start the relay. It works for as long as the connection lasts."""
    inbox = bus.nats.new_inbox()

    def scoped(*parts: str) -> dict[str, str]:
        return {MESSAGE_ID: hmac.digest(secret.encode(), json.dumps(parts).encode(), "sha256").hex()}

    async def pass_on_submission(message: Msg) -> None:
        user, given = message.subject.rpartition(".")[2], message.headers or {}
        headers = scoped(user, given[MESSAGE_ID]) if given.get(MESSAGE_ID) else {}
        if traceparent := tracing.from_headers(given):
            headers[tracing.HEADER] = traceparent
        if len(message.data) > MAX_SWEEP_BYTES:
            headers = {}  # it will be rejected, and headers could take it over the limit
        # No client may ask for an answer to be sent to another account, so it comes back through here.
        reply = message.reply and f"{inbox}.{message.reply}"
        with suppress(nats.errors.Error):
            await bus.nats.publish(f"{subjects.SUBMIT}.{user}", message.data, reply, headers or None)

    async def pass_on_answer(message: Msg) -> None:
        answer = message.data or _NO_STREAM
        with suppress(nats.errors.Error):
            await bus.nats.publish(
                message.subject.removeprefix(f"{inbox}."),
                _TRY_AGAIN if is_premature(json.loads(answer)) else answer,
            )

    async def copy_training_event(message: Msg) -> None:
        """Send a copy under a scoped id. The original goes straight to its stream, since an eviction must not wait."""
        # Hearing an event twice does no harm.
        given = message.headers or {}
        if given.get(MESSAGE_ID) and _SENDER in given:
            with suppress(nats.errors.Error, ValueError, LookupError, TypeError):
                headers = scoped(json.loads(given[_SENDER])["acc"], message.subject, given[MESSAGE_ID])
                # A body that cannot be read stands for every GPU.
                await bus.nats.publish(message.subject, message.data[:MAX_SWEEP_BYTES], headers=headers)

    with bus.translating():
        await bus.nats.subscribe(f"{inbox}.>", cb=pass_on_answer)
        await bus.nats.subscribe(f"{subjects.RELAY}.{subjects.token(broker)}.*", cb=pass_on_submission)
        await bus.nats.subscribe("training.resumed.*", cb=copy_training_event)
    await bus.flush()
