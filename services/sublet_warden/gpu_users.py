"""Who is on this host's GPUs. The node says, if there is one; otherwise markers, claim files and device files do."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sublet.contracts.base import encode
from sublet.contracts.control_api import Claimant, GetTenancy, Tenancy
from sublet.contracts.health_api import GetGpuUse, GpuLoad
from sublet.contracts.rpc import Failure, Reply, Request
from sublet.host import claim_reader, paths, unix_sockets
from sublet.owner import markers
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

    def shield(self, uid: int, pids: set[int]) -> str | None:
        """Why a limit on this slice could slow an owner, or None if it could not."""
        if any(it.uid == uid or it.pid in pids for it in self.tenancy.claimants):
            return "the user holds a claim on a GPU"
        if self.gpus_of(pids):
            return "the user has a process on a GPU"
        if self.tenancy.executor_pid in pids:
            return "the node, which gives GPUs back, runs in the user's slice"
        return None


class GpuUsers:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._last: dict[str, GpuLoad] = {}
        self._marked: dict[str, tuple[int, int] | None] = {}

    def view(self) -> View:
        tenancy = self._ask(paths.CONTROL_SOCKET, GetTenancy()) or Tenancy(claimants=self._claimants())
        use = self._ask(paths.HEALTH_SOCKET, GetGpuUse())
        fresh = {it.uuid: it for it in (use.gpus if use else ()) if it.owners is not None}
        # A trainer that was on a GPU is taken to be there still while that GPU cannot be read.
        self._last = {uuid: GpuLoad(uuid=uuid, owners=it.owners) for uuid, it in self._last.items()} | fresh
        return View(tenancy, list(self._last.values()), use is not None and len(fresh) == len(use.gpus))

    def _claimants(self) -> tuple[Claimant, ...]:
        """Who holds a claim, for when the executor cannot be asked. Raises `OSError` if unsure."""
        names = markers.names(f"claim/{markers.key(self._folder)}/", f"claim/{markers.MACHINE}/")
        self._marked = {name: self._marked.get(name) for name in names}
        for name in [name for name, holder in self._marked.items() if holder is None]:
            with suppress(BlockingIOError):  # it has been asked too often to say whose it is
                self._marked[name] = markers.taken_by(name)
        found = [Claimant(uid, pid) for pid, uid in filter(None, self._marked.values())]
        files = (claim_reader.read(self._folder, it) for it in claim_reader.names(self._folder))
        for file in filter(None, files):
            if file.locked or (file.request and claim_reader.follows_a_process(file.request)):
                found.append(Claimant(file.uid, file.request.pid if file.request else 0))
        return tuple(found)

    def _ask(self, socket_name: str, request: Request[Reply]) -> Reply | None:
        with suppress(ConnectionError, TimeoutError, BlockingIOError), process_stats.unless_gone():
            answer = unix_sockets.ask(self._folder, socket_name, encode(request), _ANSWER_SECONDS)
            reply = request.read_reply(answer)
            return None if isinstance(reply, Failure) else reply
        return None
