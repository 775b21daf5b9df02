"""What the brokers say about themselves."""

import json
import time
from datetime import datetime
from typing import NamedTuple

from sublet.bus.connection import Bus
from sublet.contracts import subjects


class BrokerInfo(NamedTuple):
    name: str
    version: str
    # False once it has turned JetStream off, as it does when its disk fills.
    storing: bool
    syncs_each_write: bool
    # How far its clock is ahead of this host's.
    clock_skew_seconds: float


async def survey(bus: Bus, seconds: float = 1.0) -> list[BrokerInfo]:
    asked_at, found = time.time(), []
    for answer in await bus.survey(subjects.BROKER_INFO, bus.replicas, seconds):
        facts = json.loads(answer)["data"]
        storage = facts.get("jetstream", {}).get("config", {})
        skew = datetime.fromisoformat(facts["now"]).timestamp() - asked_at
        found.append(
            BrokerInfo(
                facts["server_name"], facts["version"], bool(storage), bool(storage.get("sync_always")), skew
            )
        )
    return sorted(found)
