"""A node's `training.resumed` events, from the consumer that the hub made for it."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from nats.aio.msg import Msg

from sublet.bus.connection import Bus
from sublet.bus.streams import stored
from sublet.contracts import subjects
from sublet.errors import Unreachable

_PULL_SECONDS = 5
_RETRY_SECONDS = 0.25


async def follow_training(bus: Bus, node: str, handler: Callable[[bytes, float], None]) -> None:
    """Call `handler` with each event's body and its age in seconds by the broker's clock."""
    consumer = f"{subjects.TRAINING_STREAM}.{subjects.token(node)}"
    prefix = f"{subjects.HUB_API_PREFIX}.CONSUMER"
    pull = json.dumps({"batch": 1000, "expires": _PULL_SECONDS * 10**9}).encode()
    arrived: asyncio.Queue[Msg] = asyncio.Queue()
    inbox = bus.nats.new_inbox()

    async def broker_time() -> float | None:
        """The broker's time, or None until the scheduler has made the consumer."""
        info = json.loads(await bus.request(f"{prefix}.INFO.{consumer}", b"", _PULL_SECONDS))
        return None if "error" in info else datetime.fromisoformat(info["ts"]).timestamp()

    with bus.translating():
        await bus.nats.subscribe(inbox, cb=arrived.put)
    failures = 0
    while True:
        if await broker_time() is None:
            failures += 1
            if bus.replicas > 1 and failures * _RETRY_SECONDS > _PULL_SECONDS:
                raise Unreachable(f"the broker at {bus.address} may be cut off from its cluster")
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        failures = 0
        with bus.translating():
            await bus.nats.publish(f"{prefix}.MSG.NEXT.{consumer}", pull, reply=inbox)
        # The next pull goes out before this one expires, so that one is always waiting.
        renew_at = asyncio.get_running_loop().time() + _PULL_SECONDS - 1
        while True:
            try:
                async with asyncio.timeout_at(renew_at):
                    messages = [await arrived.get()]
            except TimeoutError:
                break
            messages += [arrived.get_nowait() for _ in range(arrived.qsize())]
            events = [message for message in messages if message.reply.startswith("$JS.ACK.")]
            if not events:
                continue
            now = None
            with suppress(Unreachable):
                now = await broker_time()
            for event in map(stored, events):
                handler(event.data, 0.0 if now is None else max(0.0, now - event.stored_at))
            await bus.publish(events[-1].reply, b"")
            if events[-1].metadata.num_pending:
                break
