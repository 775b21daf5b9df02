"""What the brokers say about themselves."""

import asyncio
import json
import time
from datetime import datetime
from typing import NamedTuple

from sublet.bus.connection import Bus
from sublet.contracts import subjects


class BrokerInfo(NamedTuple):
    name: str
    version: str
    # False once a write has failed, as on a full disk. It then stores nothing more until it is restarted.
    storing: bool
    syncs_each_write: bool
    # How far its clock is ahead of this host's.
    clock_skew_seconds: float


async def survey(bus: Bus, seconds: float = 1.0) -> list[BrokerInfo]:
    asked_at, found = time.time(), []
    answers, health = await asyncio.gather(
        *(bus.survey(it, bus.replicas, seconds) for it in (subjects.BROKER_INFO, subjects.BROKER_HEALTH))
    )
    # From 2.14 on, a failed write stops only its own stream, and shows only here.
    failed = {json.loads(it)["server"]["name"] for it in health if b"write error" in it}
    for answer in answers:
        facts = json.loads(answer)["data"]
        storage = facts.get("jetstream", {}).get("config", {})
        skew = datetime.fromisoformat(facts["now"]).timestamp() - asked_at
        name = facts["server_name"]
        storing = bool(storage) and name not in failed
        found.append(BrokerInfo(name, facts["version"], storing, bool(storage.get("sync_always")), skew))
    return sorted(found)
