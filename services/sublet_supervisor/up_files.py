"""The files of `sublet up` outside node/ and broker/. While it runs, they are written again from memory."""

import asyncio
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sublet.contracts.base import Versioned
from sublet.contracts.scheduler_api import Status
from sublet.errors import SubletError
from sublet.host import paths
from sublet.host.event_loop import in_thread, pause
from sublet.host.folder_lock import FolderLock
from sublet.host.state_file import SetAside, StateFile
from sublet.host.state_folder import WRITTEN_AGAIN, Connection
from sublet_supervisor import log_files

SECRETS_FILE, PORTS_FILE = "secrets.json", "ports.json"
_CHECK_SECONDS = 1.0
# The names of Sublet's own entries, up to the first dot.
_OWN_NAMES = {"broker", "connect", "logs", "node", "ports", "secrets", "services", "stored", "supervisor"}


class Secrets(Versioned, frozen=True):
    """The passwords and the token. They last from run to run, so that a saved URL or token goes on working."""

    hub: str
    node: str
    user: str
    token: str


class Ports(Versioned, frozen=True):
    """The port that each service last had, by the service's name."""

    ports: dict[str, int]


class Contents(NamedTuple):
    """What the files should hold now."""

    status: Status
    ports: dict[str, int]
    # None until the cluster is ready.
    connection: Connection | None


class UpFiles:
    def __init__(self, state: Path) -> None:
        """Lock the folder for as long as this process lives, and read what an earlier run left."""
        self.changed = asyncio.Event()
        self._state = state
        self._lock = FolderLock(state / paths.SUPERVISOR_LOCK)
        self._secrets_file = StateFile(
            state / SECRETS_FILE, Secrets, SetAside("the cluster gets new passwords and a new token")
        )
        self._ports_file = StateFile(state / PORTS_FILE, Ports, SetAside("services may take other ports"))
        self._services_file = StateFile(state / paths.SERVICES_FILE, Status, WRITTEN_AGAIN)
        self._connect_file = StateFile(state / paths.CONNECT_FILE, Connection, WRITTEN_AGAIN, indented=True)
        self._saving = asyncio.Lock()
        self._writing = threading.Lock()
        self._closed = False
        try:
            self._lock.hold()
            for private in ("broker", "logs"):
                (state / private).mkdir(0o700, exist_ok=True)
            self._remove_running_files()
        except BlockingIOError:
            raise SubletError(
                f"a cluster is already running in {state}; use it, or give another --state"
            ) from None
        except OSError as error:
            raise SubletError(
                f"cannot use {error.filename or state}: {error.strerror}; give another --state"
            ) from None
        stored = self._secrets_file.read()
        self.secrets = stored or Secrets(*(secrets.token_hex(24) for _ in range(4)))
        if not stored:
            self._secrets_file.write(self.secrets)
        self.earlier_ports = (self._ports_file.read() or Ports({})).ports

    def secret_paths(self) -> tuple[str, ...]:
        """The paths that a sandbox hides.

        A file that is written again would reappear there, so the whole folder is hidden too, unless the user keeps
        other things in it.
        """
        shared = any(name.partition(".")[0] not in _OWN_NAMES for name in os.listdir(self._state))
        private = (self._state / name for name in (SECRETS_FILE, "broker", "logs", paths.CONNECT_FILE))
        return tuple(map(str, private if shared else (self._state, *private)))

    async def keep(self, current: Callable[[], Contents], say: Callable[[str], None]) -> None:
        """Keep the files equal to `current()` until cancelled. Each new problem is said once."""
        problems: Sequence[str] = ()
        while True:
            known, problems = problems, await self.save(current)
            for problem in set(problems).difference(known):
                say(f"{problem}; trying again")
            await pause(self.changed, _CHECK_SECONDS)

    async def save(self, current: Callable[[], Contents]) -> Sequence[str]:
        """Write each file that differs, in a thread. Returns what went wrong."""
        async with self._saving:
            return await in_thread(partial(self._write, current()))

    def close(self) -> None:
        """Remove the files that say that a cluster runs."""
        with self._writing, suppress(OSError):
            self._closed = True
            self._remove_running_files()

    def _write(self, contents: Contents) -> Sequence[str]:
        status, ports, connection = contents
        logs = [Path(it.log) for it in status.services if it.log]
        steps: list[Callable[[], None]] = [
            self._lock.hold,
            partial(self._secrets_file.write, self.secrets),
            partial(self._services_file.write, status),
            *(partial(log_files.append, log, b"") for log in logs if not os.path.exists(log)),
        ]
        if connection:  # it goes last, since programs take it for the sign that all is ready
            steps.append(partial(self._ports_file.write, Ports(self.earlier_ports | ports)))
            steps.append(partial(self._connect_file.write, connection))
        problems = []
        with self._writing:
            for step in () if self._closed else steps:
                try:
                    step()
                except SubletError as error:
                    problems.append(str(error))
                except OSError as error:
                    problems.append(f"cannot use {error.filename or self._state}: {error.strerror}")
        return problems

    def _remove_running_files(self) -> None:
        for file in (self._connect_file, self._services_file):
            file.path.unlink(missing_ok=True)
