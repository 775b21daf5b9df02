"""Many nodes in one process, on one of the hub's connections. They speak the real protocol, and run nothing.

    python -m tests.support.light_nodes HUB_URL_OR_CREDENTIALS_FILE NODES [BUSY_SHARE]

A job whose command is `sleep N` lasts that long, and any other ends at once. With a busy share, so many of the GPUs
are their owners'. Each line that it prints has the grants and the messages so far, and their bytes.
"""

import asyncio
import random
import sys
import time
from contextlib import suppress
from functools import partial

import msgspec
import uvloop

from sublet.auth.credentials import resolve
from sublet.bus.reconnect import stay_connected
from sublet.contracts import features, subjects
from sublet.contracts.base import encode
from sublet.contracts.gpus import HEARTBEAT_SECONDS, Gpu, NodeReport
from sublet.contracts.leases import (
    ExecutorStatus,
    Grant,
    HeldLease,
    Hello,
    LeaseCommand,
    LeaseEnded,
    LeaseReturned,
    LeaseStarted,
    Recorded,
    Release,
)

GPUS, MEMORY = 8, 80 * 2**30
decode = msgspec.json.Decoder(LeaseCommand).decode


class LightNode:
    def __init__(self, name, send, busy_share):
        chance = random.Random(name)
        self.name, self._send = name, send
        self._busy = range(GPUS * (chance.random() < busy_share))
        self._since = time.monotonic() - 300 * 2 ** chance.uniform(0, 9)
        self._leases, self._outcomes, self._answered = {}, {}, set()

    def beat(self):
        now = time.monotonic()
        self._send(
            subjects.fleet_key(self.name), NodeReport(tuple(map(self._gpu, range(GPUS))), "light", 1, now)
        )
        leases = tuple(HeldLease(it.lease_id, it.gpus, "running") for it in self._leases.values())
        facts = {
            "start_id": "light",
            "pid": 1,
            "features": features.KNOWN,
            "lending": True,
            "renews": True,
            "max_lease_ttl_seconds": 1800,
        }
        self._tell(*self._outcomes.values(), ExecutorStatus(node_clock=now, leases=leases, cores=64, **facts))

    def hear(self, command):
        """Returns whether it was a new grant."""
        if isinstance(command, Hello):
            self.beat()
        elif isinstance(command, Recorded):
            self._outcomes.pop(command.lease_id, None)
        elif isinstance(command, Release):
            self._end(command.lease_id, "cancelled")
        elif isinstance(command, Grant) and command.lease_id not in self._answered:
            self._answered.add(command.lease_id)
            self._leases[command.lease_id], (program, *words) = command, command.launch.command
            self._tell(LeaseStarted(command.lease_id, time.time()))
            seconds = float(words[0]) if program == "sleep" else 0
            asyncio.get_running_loop().call_later(seconds, self._end, command.lease_id, "exited")
            return True
        return False

    def _end(self, lease_id, reason):
        if self._leases.pop(lease_id, None):
            times = {"node_clock": time.monotonic(), "ended_at": time.time()}
            self._outcomes[lease_id] = LeaseEnded(
                lease_id=lease_id,
                status="released",
                reason=reason,
                detail=reason,
                exit_code=0,
                output_chunks=0,
                **times,
            )
            self._tell(self._outcomes[lease_id], LeaseReturned(lease_id))

    def _tell(self, *events):
        for event in events:
            self._send(subjects.lease_event(self.name), event)

    def _gpu(self, index):
        busy = index in self._busy
        return Gpu(
            node=self.name,
            index=index,
            uuid=f"GPU-{self.name:0>30}-{index}",
            state="busy" if busy else "harvestable",
            reason="in use by PID 7 (python)" if busy else "ready to lend",
            model="Simulated GPU",
            simulated=True,
            utilization_pct=97 * busy,
            memory_total_bytes=MEMORY,
            memory_used_bytes=MEMORY // 2 * busy,
            lendable_memory_bytes=MEMORY,
            idle_seconds=None if busy else time.monotonic() - self._since,
            lendable_in_seconds=None if busy else 0,
        )


async def run(url, count, busy_share=0.0):
    unsent, totals = asyncio.Queue(), [0, 0, 0]
    names = (f"gpu{number:04}" for number in range(count))
    nodes = {name: LightNode(name, lambda *it: unsent.put_nowait(it), busy_share) for name in names}

    def count_one(data):
        totals[1:] = totals[1] + 1, totals[2] + len(data)

    def hear(message):
        if node := nodes.get(subjects.name_in(message.subject, 2)):
            count_one(message.data)
            totals[0] += node.hear(decode(message.data))

    async def session(bus):
        await bus.subscribe("lease.command.*", hear)
        while True:
            subject, message = await unsent.get()
            count_one(data := encode(message))
            await bus.publish(subject, data)

    def beat(node):
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, beat, node)
        node.beat()

    def say():
        asyncio.get_running_loop().call_later(1, say)
        with suppress(OSError):
            print(*totals, flush=True)

    for number, node in enumerate(nodes.values()):
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS * number / count, partial(beat, node))
    say()
    await stay_connected(resolve(url, None) if "://" in url else resolve(None, url), "light nodes", session)


if __name__ == "__main__":
    uvloop.run(run(sys.argv[1], int(sys.argv[2]), *map(float, sys.argv[3:])))
