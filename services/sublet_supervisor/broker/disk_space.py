"""Tells the storage service how much room the broker's disk has, which nats-server does not."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from sublet.bus.connection import Bus, Incoming
from sublet.contracts import subjects
from sublet.contracts.base import encode
from sublet.contracts.storage import DiskSpace
from sublet.errors import SubletError
from sublet.host.event_loop import in_thread


async def answer_for(bus: Bus, store: Path) -> None:
    """Answer for as long as the connection lasts."""
    answering: set[asyncio.Task[None]] = set()

    async def answer(reply: str) -> None:
        with suppress(OSError, SubletError):
            disk = await in_thread(lambda: os.statvfs(store))
            await bus.publish(
                reply, encode(DiskSpace(disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize))
            )

    def on_request(message: Incoming) -> None:
        answering.add(task := asyncio.create_task(answer(message.reply)))
        task.add_done_callback(answering.discard)

    await bus.subscribe(subjects.STORAGE_DISK, on_request)
