"""Who is on this host's GPUs. The node says, if there is one; otherwise device files do."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sublet.contracts.base import encode
from sublet.contracts.control_api import GetTenancy, Tenancy
from sublet.contracts.health_api import GetGpuUse, GpuLoad
from sublet.contracts.rpc import Failure, Reply, Request
from sublet.host import paths, unix_sockets
from sublet_warden import process_stats, usage
from sublet_warden.usage import GpuShare

_ANSWER_SECONDS = 1.0


class View(NamedTuple):
    tenancy: Tenancy
    gpus: Sequence[GpuLoad]
    # The sensor has a fresh list of every GPU's processes.
    complete: bool

    def gpus_of(self, pids: set[int]) -> tuple[GpuShare, ...]:
        listed = usage.shares_of(pids, self.gpus)
        unlisted = 0 if self.complete else len(process_stats.open_gpus(pids)) - len(listed)
        return listed + (GpuShare(None, None),) * unlisted

    def shield(self, pids: set[int]) -> str | None:
        """Why a limit on this slice could slow an owner, or None. A claim does not count, since anyone can make one."""
        if self.gpus_of(pids):
            return "the user has a process on a GPU"
        if self.tenancy.executor_pid in pids:
            return "the node, which gives GPUs back, runs in the user's slice"
        return None


class GpuUsers:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._last: dict[str, GpuLoad] = {}

    def view(self) -> View:
        tenancy = self._ask(paths.CONTROL_SOCKET, GetTenancy()) or Tenancy()
        use = self._ask(paths.HEALTH_SOCKET, GetGpuUse())
        fresh = {it.uuid: it for it in (use.gpus if use else ()) if it.owners is not None}
        # A trainer that was on a GPU is taken to be there still while that GPU cannot be read.
        self._last = {uuid: GpuLoad(uuid=uuid, owners=it.owners) for uuid, it in self._last.items()} | fresh
        return View(tenancy, list(self._last.values()), use is not None and len(fresh) == len(use.gpus))

    def _ask(self, socket_name: str, request: Request[Reply]) -> Reply | None:
        with suppress(ConnectionError, TimeoutError, BlockingIOError), process_stats.unless_gone():
            answer = unix_sockets.ask(self._folder, socket_name, encode(request), _ANSWER_SECONDS)
            reply = request.read_reply(answer)
            return None if isinstance(reply, Failure) else reply
        return None
