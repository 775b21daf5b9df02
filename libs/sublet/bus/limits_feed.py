"""Following a host's own key in the `limits` bucket."""

import asyncio
import json
import math
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from sublet.bus.connection import Bus
from sublet.contracts import subjects
from sublet.errors import Unreachable
from sublet.host.event_loop import pause

_ANSWER_SECONDS = 2.0
_FIRST_POLL_SECONDS = 0.01
_LAST_POLL_SECONDS = 10.0
_NO_BUCKET_SECONDS = 1.0


class Entry(NamedTuple):
    sequence: int
    # Empty if the key was deleted.
    data: bytes
    # These two go by the brokers' clocks.
    stored_at: float
    age_seconds: float


async def _get(bus: Bus, host: str) -> Entry | None:
    subject = f"{subjects.HUB_API_PREFIX}.{subjects.get_limits(host)}"
    with bus.translating():
        reply = await bus.nats.request(subject, b"", _ANSWER_SECONDS)
    headers = reply.headers or {}
    if headers.get("Status") == "404":
        return None
    if "Nats-Sequence" not in headers:
        raise Unreachable(f"the broker could not read this host's limits: {headers.get('Description')}")
    stored_at = datetime.fromisoformat(headers["Nats-Time-Stamp"]).timestamp()
    return Entry(int(headers["Nats-Sequence"]), reply.data, stored_at, 0)


async def _broker_time(bus: Bus) -> float:
    info = json.loads(await bus.request(subjects.BROKER_INFO, b"", _ANSWER_SECONDS))
    return datetime.fromisoformat(info["data"]["now"]).timestamp()


async def follow_limits(bus: Bus, host: str, handler: Callable[[Entry | None], None]) -> None:
    """Call `handler` with the key's entry, or None if there is none, at first and on each change.

    A write is heard before it is stored, and any replica may answer a read. So it is only a cue to read
    the key often for a while.
    """
    written = asyncio.Event()
    delay = _FIRST_POLL_SECONDS

    def on_write(_: object) -> None:
        nonlocal delay
        delay = _FIRST_POLL_SECONDS
        written.set()

    await bus.subscribe(subjects.limits_key(host), on_write)
    loop = asyncio.get_running_loop()
    known: Entry | None = None
    polled_at = -math.inf
    while True:
        longest, asked_at = _NO_BUCKET_SECONDS, loop.time()
        with suppress(Unreachable):  # the scheduler may not have made the bucket yet
            entry = await _get(bus, host)
            if entry is None:
                if known or polled_at < 0:
                    handler(known := None)
            elif not known or entry.sequence > known.sequence or entry.stored_at > known.stored_at:
                # Brokers' clocks may differ, but the entry is no older than the last poll, which lacked it.
                age = min(await _broker_time(bus) - entry.stored_at, loop.time() - polled_at)
                handler(known := entry._replace(age_seconds=max(age, 0)))
            longest, polled_at = _LAST_POLL_SECONDS, asked_at
        delay = min(delay * 2, longest)
        await pause(written, delay)
