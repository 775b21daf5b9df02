"""`HostGuard`, which tells the watching threads of guests, and carries out what they decide in the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from weakref import WeakSet

from sublet.config.schema import Config
from sublet.host.event_loop import in_thread, now
from sublet_executor.core.lease import Cause, Running, Stop, Stopping
from sublet_executor.effect_queue import EffectQueue
from sublet_executor.host_guard import cpu, memory
from sublet_executor.host_guard.allocations import Allocations
from sublet_executor.host_guard.disks import Disks
from sublet_executor.host_guard.watched import WatchedGuest
from sublet_executor.lease_runner import ExecutorParts

log = logging.getLogger(__name__)

# A guest that has gone stays listed until each disk's watch has seen what it wrote.
_LINGER_SECONDS = 3.0
_LEAST_WRITTEN_BYTES = 2**18


class HostGuard:
    """The `watched.Guard`. Its methods from `new_alarm` on are for threads."""

    def __init__(self, config: Config, scratch: str, parts: ExecutorParts, effects: EffectQueue) -> None:
        self.guests: tuple[WatchedGuest, ...] = ()
        self.allocations = Allocations(self._floor_of, self._note_allocated)
        self._settings = config.guests
        self._parts = parts
        assert parts.caches
        self._caches = parts.caches
        self._effects = effects
        self._loop = asyncio.get_running_loop()
        self._disks = Disks(config, scratch, self, self._start)
        self._alarms: WeakSet[threading.Event] = WeakSet()
        self._alarms_lock = threading.Lock()
        self._shortages: dict[str, str] = {}
        self._measuring: dict[WatchedGuest, asyncio.Task[None]] = {}
        self._threads: set[asyncio.Future[None]] = set()
        self._failure: asyncio.Future[None] = self._loop.create_future()

    async def keep_watch(self, kernel_shares_cpu: bool) -> None:
        """Watch until cancelled. An unexpected error in any thread is raised here."""
        if self._settings.min_free_memory != 0:
            self._start(partial(memory.keep_floor, self, self._settings.min_free_memory))
        if self._settings.cpu_priority == "idle" and not kernel_shares_cpu:
            self._start(partial(cpu.keep_sharing, self))
        following = asyncio.create_task(self._disks.follow_links())
        following.add_done_callback(self._on_done)
        tidying = asyncio.create_task(self._caches.keep_tidy(self.stop))
        tidying.add_done_callback(self._on_done)
        try:
            await self._failure
        finally:
            for work in (following, tidying, *self._threads, *self._measuring.values()):
                work.cancel()

    def admit(self, lease_id: str) -> None:
        """Watch a guest that is about to execute."""
        lease, runner = self._parts.node.leases[lease_id], self._effects.runners[lease_id]
        if lease.kind == "pulse" or not runner.keeper:
            return
        launch, folders = lease.grant.launch, runner.folders
        account = self._parts.accounts.account_of(launch.user)
        # The checkpoint folder may be on NFS, where root is nobody. The temporary folder is the node's own.
        owners = ((folders.checkpoint, account), (folders.temporary, None))
        own = {folder: owner for folder, owner in owners if folder}
        self.tick()
        guest = WatchedGuest(lease_id, runner.keeper.pid, len(lease.grant.gpus), own)
        guest.other_folders = frozenset(filter(None, (launch.cwd, "/tmp")))
        self.guests += (guest,)
        self._disks.update()
        over_cap = partial(self._caches.excess_of, lease_id)
        measuring = self._disks.keep_measuring(guest, self._parts.node.gpu_count, over_cap)
        self._measuring[guest] = asyncio.create_task(measuring)
        self._measuring[guest].add_done_callback(self._on_done)
        with self._alarms_lock:
            for alarm in self._alarms:
                alarm.set()

    def tick(self) -> None:
        """Take note of the guests that have been killed, or have gone."""
        moment, kept = time.monotonic(), []
        for guest in self.guests:
            lease = self._parts.node.leases.get(guest.lease_id)
            phase = lease.phase if lease else None
            guest.running = isinstance(phase, Running) or (isinstance(phase, Stopping) and not phase.killed)
            if guest.gone_at is None and (lease is None or lease.phase_name == "returning"):
                self._measuring.pop(guest).cancel()
                guest.note_gone(moment)
                if (written := guest.written()) and max(written) < _LEAST_WRITTEN_BYTES:
                    continue
            if guest.gone_at is None or moment < guest.gone_at + _LINGER_SECONDS:
                kept.append(guest)
        if len(kept) < len(self.guests):
            self.guests = tuple(kept)
            self._disks.update()

    def _start(self, work: Callable[[], None]) -> asyncio.Future[None]:
        self._threads.add(thread := in_thread(work))
        thread.add_done_callback(self._on_done)
        return thread

    def _on_done(self, work: asyncio.Future[None]) -> None:
        self._threads.discard(work)
        if not (work.cancelled() or self._failure.done()) and (error := work.exception()):
            self._failure.set_exception(error)

    def _stop(self, lease_id: str, cause: Cause) -> None:
        self._effects.apply(self._parts.node.step(lease_id, Stop(cause), now()))
        self.tick()

    def _pause_only(self, lease_ids: frozenset[str]) -> None:
        for lease_id, runner in self._effects.runners.items():
            if runner.keeper:
                runner.keeper.pause(lease_id in lease_ids)

    def _set_shortage(self, of_what: str, text: str | None) -> None:
        if bool(text) != (of_what in self._shortages):
            self._parts.scheduler.status_soon()
            if text:
                log.warning("no guest starts for now", extra={"error": text})
        if text:
            self._shortages[of_what] = text
        else:
            self._shortages.pop(of_what, None)
        self._parts.node.note_shortage(next(iter(self._shortages.values()), None))

    def new_alarm(self) -> threading.Event:
        alarm = threading.Event()
        alarm.set()  # for a guest that came first
        with self._alarms_lock:
            self._alarms.add(alarm)
        return alarm

    def stop(self, lease_id: str, cause: Cause) -> None:
        self._loop.call_soon_threadsafe(self._stop, lease_id, cause)

    def pause_only(self, lease_ids: frozenset[str]) -> None:
        self._loop.call_soon_threadsafe(self._pause_only, lease_ids)

    def set_shortage(self, of_what: str, text: str | None) -> None:
        if text != self._shortages.get(of_what):
            self._loop.call_soon_threadsafe(self._set_shortage, of_what, text)

    def _guest_of(self, keeper_pid: int) -> WatchedGuest | None:
        return next((it for it in self.guests if it.keeper_pid == keeper_pid and it.gone_at is None), None)

    def _floor_of(self, keeper_pid: int, device: int, size_bytes: int, free_bytes: int) -> int | None:
        guest = self._guest_of(keeper_pid)
        return self._disks.floor_of(guest, device, size_bytes, free_bytes) if guest else None

    def _note_allocated(self, keeper_pid: int, size_bytes: int) -> None:
        if guest := self._guest_of(keeper_pid):
            guest.allocated_bytes += size_bytes
