"""The process that a role's command becomes, once it has checked the settings. It keeps the role's services running.

It stays for as long as the host is up, so it sheds the parser and pydantic, which are over half of a command's memory.
"""

import asyncio
import os
import sys
from functools import partial
from typing import NoReturn

import msgspec

from sublet import console
from sublet.daemon.main import StartupMessage
from sublet_supervisor.supervisor import SubletService, Supervisor


def become(names: tuple[str, ...], orders: StartupMessage, stop_grace_seconds: float) -> NoReturn:
    """The orders hold secrets, so they go by descriptor."""
    with open(os.memfd_create("orders", 0), "w+b") as file:
        file.write(msgspec.json.encode((orders, stop_grace_seconds)))
        file.seek(0)
        os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, str(file.fileno()), *names])


async def _supervise(descriptor: str, *names: str) -> None:
    with open(int(descriptor), "rb") as file:
        orders, grace = msgspec.json.decode(file.read(), type=tuple[StartupMessage, float])
    supervisor = Supervisor()
    await supervisor.run(
        partial(supervisor.start, *(SubletService(name, orders, None, grace) for name in names))
    )


if __name__ == "__main__":
    sys.exit(console.exit_code_of(lambda: asyncio.run(_supervise(*sys.argv[1:])), console.wants_json(False)))
