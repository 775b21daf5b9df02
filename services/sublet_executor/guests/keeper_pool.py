"""The node's keepers. Each lease has a keeper to itself, and a cgroup where there are any."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import secrets
import signal
import time
from contextlib import suppress

from sublet.host import processes
from sublet.owner import markers
from sublet_executor import light_python
from sublet_executor.guests import lease_cgroups
from sublet_executor.guests.guest_cgroups import NodeCgroups
from sublet_executor.guests.keeper_handle import KeeperHandle, ServeAllocations
from sublet_executor.keeper import protocol

log = logging.getLogger(__name__)
_IDLE_KEEPER_SECONDS = 60
_ALIVE_SECONDS = 0.5
_KEEPER_COMMAND = (*light_python.command("sublet_executor.keeper.main"), protocol.VERSION)


class KeeperPool:
    """The node's keepers. One is started when needed, used again, and closed when it has been idle a while."""

    def __init__(
        self,
        node_dir: str,
        gpus: str,
        cgroups: NodeCgroups,
        idle: bool,
        serve: ServeAllocations | None,
        helpers: set[int],
    ) -> None:
        """`helpers` has the executor's other children, which are neither keepers nor guests."""
        # If a keeper is killed, its guest's processes come here rather than to init.
        processes.become_subreaper()
        self._command = [*_KEEPER_COMMAND, markers.key(node_dir), node_dir, gpus, "filter" if serve else ""]
        self._cgroups = cgroups
        self._idle_priority = idle
        self._serve = serve
        # An earlier executor's keeper goes on killing its cgroup while its guest hangs, so no name is used again.
        self._numbers = itertools.count(secrets.randbelow(10**12))
        self._all: list[KeeperHandle] = []
        self._idle: list[KeeperHandle] = []
        # Dead keepers whose guests may remain, and the PIDs of keepers that are still to be reaped.
        self._dead: list[KeeperHandle] = []
        self._unreaped: set[int] = set()
        self._alive_sent_at = 0.0
        self._helpers = helpers

    def take(self) -> KeeperHandle:
        if self._idle:
            return self._idle.pop()
        cgroup = self._cgroups.of_keeper(next(self._numbers))
        others = {str(folder) for folder in cgroup.folders.values() if folder != cgroup.unified}
        command = [*self._command, str(cgroup.unified or ""), *others]
        self._all.append(KeeperHandle(command, cgroup, self._idle_priority, self._serve, self._on_death))
        return self._all[-1]

    def give_back(self, keeper: KeeperHandle) -> None:
        if keeper.occupied:
            keeper.abandon(lambda: self.give_back(keeper))
        elif keeper.alive:
            keeper.idle_since = time.monotonic()
            self._idle.append(keeper)

    def is_guest(self, pid: int) -> bool:
        return any(keeper.occupied for keeper in self._all) and os.getpid() in processes.ancestors(pid)

    def tick(self, now: float) -> None:
        alive_due = now - self._alive_sent_at >= _ALIVE_SECONDS
        if alive_due:
            self._alive_sent_at = now
        for keeper in list(self._all):
            if keeper.occupied:
                keeper.watch(now)
                if alive_due:
                    keeper.order(protocol.ALIVE)
        while self._idle and now - self._idle[0].idle_since > _IDLE_KEEPER_SECONDS:
            self._drop(self._idle[0])
        if self._dead or self._unreaped:
            self._reap()

    async def close(self) -> None:
        for keeper in list(self._all):
            self._drop(keeper)
        for _ in range(100):
            self._reap()
            if not self._unreaped:
                break
            await asyncio.sleep(0.01)
        self._cgroups.remove_empty()

    def _drop(self, keeper: KeeperHandle) -> None:
        keeper.close()
        self._all.remove(keeper)
        self._unreaped.add(keeper.pid)
        if keeper in self._idle:
            self._idle.remove(keeper)

    def _on_death(self, keeper: KeeperHandle) -> None:
        log.warning("a keeper died", extra={"keeper_pid": keeper.pid})
        self._dead.append(keeper)
        keeper.keeper_died()
        self._drop(keeper)
        self._reap()

    def _reap(self) -> None:
        """Reap keepers that have gone, and kill and reap any guest that a dead keeper left here."""
        with suppress(OSError):  # /proc could not be read, and the next tick tries again
            self._reap_strays(frozenset(self._helpers.union(keeper.pid for keeper in self._all)))

    def _reap_strays(self, keepers: frozenset[int]) -> None:
        if self._dead:
            processes.signal_descendants(os.getpid(), signal.SIGKILL, spare=keepers)
        for pid in set(processes.children(os.getpid())) - keepers:
            with suppress(ChildProcessError):
                if os.waitpid(pid, os.WNOHANG)[0]:
                    self._unreaped.discard(pid)
        if set(processes.children(os.getpid())) <= keepers:
            while self._dead:
                keeper = self._dead.pop()
                for folder in filter(None, {keeper.cgroup.unified, *keeper.cgroup.folders.values()}):
                    lease_cgroups.remove(folder)
                keeper.gone()
