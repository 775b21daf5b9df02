"""The process that a role's command becomes, once it has checked the settings. It keeps the role's services running.

It stays for as long as the host is up, so it sheds the command-line parser and all else that the command imported.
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


def become(names: list[str], startup: StartupMessage) -> NoReturn:
    """Replace this process with one that runs these services. The message holds secrets, so it goes by descriptor."""
    with open(os.memfd_create("startup", 0), "w+b") as file:
        file.write(msgspec.json.encode(startup))
        file.seek(0)
        os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, str(file.fileno()), *names])


async def _supervise(descriptor: str, *names: str) -> None:
    with open(int(descriptor), "rb") as file:
        startup = msgspec.json.decode(file.read(), type=StartupMessage)
    supervisor, grace = Supervisor(), startup.config.harvest.stop_grace
    await supervisor.run(
        partial(supervisor.start, *(SubletService(name, startup, None, grace) for name in names))
    )


if __name__ == "__main__":
    sys.exit(console.exit_code_of(lambda: asyncio.run(_supervise(*sys.argv[1:])), console.wants_json(False)))
