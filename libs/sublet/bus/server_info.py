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
    # Whether it leads its cluster, or the leader hears from it. A lone broker always counts as heard.
    heard: bool = True


async def survey(bus: Bus, seconds: float = 1.0) -> list[BrokerInfo]:
    asked_at, found = time.time(), []
    answers, health = await asyncio.gather(
        *(bus.survey(it, bus.replicas, seconds) for it in (subjects.BROKER_INFO, subjects.BROKER_HEALTH))
    )
    # From 2.14 on, a failed write stops only its own stream, and shows only here.
    failed = {json.loads(it)["server"]["name"] for it in health if b"write error" in it}
    brokers = [json.loads(answer)["data"] for answer in answers]
    heard = set()
    for facts in brokers:
        cluster = facts.get("jetstream", {}).get("meta", {})
        if bus.replicas == 1 or cluster.get("leader") == facts["server_name"]:
            heard |= {
                facts["server_name"],
                *(it["name"] for it in cluster.get("replicas", ()) if it.get("current")),
            }
    for facts in brokers:
        storage = facts.get("jetstream", {}).get("config", {})
        skew = datetime.fromisoformat(facts["now"]).timestamp() - asked_at
        name = facts["server_name"]
        storing = bool(storage) and name not in failed
        syncs = bool(storage.get("sync_always"))
        found.append(BrokerInfo(name, facts["version"], storing, syncs, skew, name in heard))
    return sorted(found)
