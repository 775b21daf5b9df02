"""A sensor and an executor with no broker, in a scratch folder, and requests to that executor."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from sublet.config.schema import Config
from sublet.contracts.control_api import DirectLease, EndDirectLease, GetOverview, StartDirectLease
from sublet.contracts.gpus import Gpu
from sublet.contracts.rpc import Reply, Request, encode_request, unwrap
from sublet.daemon.main import StartupMessage
from sublet.errors import SubletError
from sublet.host import paths, unix_sockets
from sublet_supervisor.supervisor import SubletService, Supervisor

_T = TypeVar("_T")

_ANSWER_SECONDS = 5.0
_POLL_SECONDS = 0.02


async def until(condition: Callable[[], Awaitable[_T | None]], seconds: float) -> _T | None:
    """The condition's first true value, or None if there is none in time."""
    deadline = asyncio.get_running_loop().time() + seconds
    while not (found := await condition()) and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    return found or None


class ScratchNode:
    def __init__(self, config: Config) -> None:
        self._config = config

    async def gpus(self) -> tuple[Gpu, ...]:
        return (await self.ask(GetOverview())).gpus

    async def start(self, command: tuple[str, ...], gpu_index: int, seconds: float) -> str:
        """Start a guest, and return its lease's id."""
        request = StartDirectLease(self._config.auth_user, command, gpu_index, "selftest", seconds)
        return (await self.ask(request)).id

    async def end(self, lease_id: str) -> None:
        await self.ask(EndDirectLease(lease_id))

    async def lease(self, lease_id: str) -> DirectLease:
        return next(it for it in (await self.ask(GetOverview(with_leases=True))).leases if it.id == lease_id)

    async def ask(self, request: Request[Reply]) -> Reply:
        def ask() -> bytes:
            sock = unix_sockets.connect(self._config.node.directory, paths.CONTROL_SOCKET, _ANSWER_SECONDS)
            return unix_sockets.ask_on(sock, encode_request(request))

        try:
            return unwrap(request.read_reply(await asyncio.to_thread(ask), "the self-test"))
        except OSError as error:
            raise SubletError(f"the test's own executor does not answer ({error}); run it again") from None


@asynccontextmanager
async def running(config: Config, holds_all_users: bool = False) -> AsyncIterator[ScratchNode]:
    startup = StartupMessage(
        config=config,
        credentials=None,
        supervisor_id="selftest",
        personal=True,
        holds_all_users=holds_all_users,
    )
    logs = Path(config.node.directory).parent
    services = [SubletService(name, startup, logs / f"{name}.log", 0) for name in ("sensor", "executor")]
    try:
        await Supervisor().start(*services)
        yield ScratchNode(config)
    finally:
        for service in reversed(services):
            await service.stop()
            await service.log_written()
