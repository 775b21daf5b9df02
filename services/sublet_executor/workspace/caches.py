"""`Caches`: the folder of each user's that lasts between jobs, and keeping all of them within their room.

Nothing is deleted from a cache that a lease is using. If such a cache is over its cap, later leases get a new one,
and the old one is deleted when its last lease ends.
"""

import asyncio
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import quote

from sublet.config.schema import Config
from sublet.host import paths
from sublet.host.event_loop import in_thread
from sublet.units import format_size
from sublet_executor.core import cache_room, floors
from sublet_executor.core.cache_room import Part
from sublet_executor.core.lease import Cause
from sublet_executor.guests.accounts import Account
from sublet_executor.workspace import cache_parts, lease_folders

_TURN_SECONDS = 2.0
# Measuring a cache takes this share of the time at most.
_MEASURING_SHARE = 0.05
# A guest that is filling the disk has been evicted by then, so a shortage that lasts is the caches'.
_SHORT_SECONDS = 2 * floors.SETTLE_SECONDS
_NAME = re.compile(r"(.*)\.[0-9]{20}")


class _Cache:
    def __init__(self, path: str) -> None:
        self.path = path
        self.leases: set[str] = set()
        self.parts: list[Part] = []
        self.size_bytes = 0
        # Whether a lease has had it since it was last measured, and whether one has ended since then.
        self.has_changed, self.was_left = True, False
        self.measure_at = 0.0


class Caches:
    def __init__(self, config: Config, scratch: str) -> None:
        default = os.path.join(os.path.realpath(paths.persistent_dir(config.node.directory)), "cache")
        self.path = f"{scratch}-cache" if config.checkpoints.scratch else default
        self._settings = config.guests
        self._cap_bytes = 0
        self._short_since: float | None = None
        # Only threads take it. They hold it to give a cache to a lease, and to take anything out of one.
        self._lock = threading.Lock()
        self._all: list[_Cache] = []
        # The one that each user's next lease gets.
        self._current: dict[str, _Cache] = {}
        self._of_lease: dict[str, _Cache] = {}
        with suppress(OSError):
            lease_folders.make_root(self.path)
            for name in sorted(os.listdir(self.path)):
                self._all.append(_Cache(f"{self.path}/{name}"))
                if found := _NAME.fullmatch(name):
                    self._current[found[1]] = self._all[-1]

    def open(self, lease_id: str, user: str, account: Account | None) -> str:
        """Give a lease its user's cache until `close`. This blocks. Raises `OSError`."""
        name, uid = quote(user, safe=""), account.uid if account else os.geteuid()
        with self._lock:
            cache = None if self._settings.cache_per_user == 0 else self._current.get(name)
            if not (cache and os.path.isdir(cache.path) and os.lstat(cache.path).st_uid == uid):
                lease_folders.make_root(self.path)
                cache = _Cache(f"{self.path}/{name}.{time.time_ns():020}")
                os.close(lease_folders.make(cache.path, account))
                self._all.append(cache)
                self._current[name] = cache
            cache.leases.add(lease_id)
            cache.has_changed, self._of_lease[lease_id] = True, cache
            return cache.path

    def close(self, lease_id: str) -> None:
        if cache := self._of_lease.pop(lease_id, None):
            cache.has_changed = cache.was_left = True
            cache.leases.discard(lease_id)

    def excess_of(self, lease_id: str) -> int:
        """A lease's share of what its cache holds over the cap, which counts toward its quota."""
        cache = self._of_lease.get(lease_id)
        return max(cache.size_bytes - self._cap_bytes, 0) // max(len(cache.leases), 1) if cache else 0

    async def keep_tidy(self, stop: Callable[[str, Cause], None]) -> None:
        """`stop` is called from a thread, with a lease whose cache keeps the disk under its floor."""
        while True:
            await asyncio.sleep(_TURN_SECONDS)
            if self._all:
                with suppress(OSError):  # the next turn tries again
                    await in_thread(partial(self.tidy, stop))

    def tidy(self, stop: Callable[[str, Cause], None]) -> None:
        """Measure the caches that are due, and delete what there is no room for. This blocks."""
        disk = os.statvfs(self.path)
        self._cap_bytes = cache_room.cap(self._settings.cache_per_user, disk.f_blocks * disk.f_frsize)
        for cache in list(self._all):
            with self._lock:
                is_wanted = bool(cache.leases) or cache in self._current.values()
            if not is_wanted:
                # Under its own name, the next executor would give out what was left of it.
                lease_folders.remove(lease_folders.vacate(cache.path))
                self._all.remove(cache)
            elif (cache.has_changed or cache.leases) and time.monotonic() >= cache.measure_at:
                self._hold_to_cap(cache)
        self._hold_to_floor(stop)

    def _hold_to_cap(self, cache: _Cache) -> None:
        began, was_left = time.monotonic(), cache.was_left
        cache.has_changed = cache.was_left = False
        cache.parts = cache_parts.measure(cache.path)
        cache.size_bytes = sum(it.size_bytes for it in cache.parts)
        cache.measure_at = began + (time.monotonic() - began) / _MEASURING_SHARE
        parts = cache_room.to_delete(cache.parts, cache.size_bytes - self._cap_bytes, self._cap_bytes)
        if parts and not self._delete(cache, parts) and was_left:
            self._retire(cache)

    def _hold_to_floor(self, stop: Callable[[str, Cause], None]) -> None:
        disk, held = os.statvfs(self.path), sum(it.size_bytes for it in self._all)
        size, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        floor = cache_room.floor(self._settings.min_free_disk, size, free, held)
        idle = [it for it in self._all if not it.leases]
        excess = held - cache_room.room(floor, free, held)
        parts = cache_room.to_delete((part for it in idle for part in it.parts), excess, self._cap_bytes)
        for cache in idle:
            if own := [it for it in parts if it.cache == cache.path]:
                self._delete(cache, own)
        if parts or free >= floor:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = time.monotonic()
        elif time.monotonic() - self._short_since > _SHORT_SECONDS:
            self._short_since, by_path = None, {it.path: it for it in list(self._all)}
            for path in floors.largest({path: it.size_bytes for path, it in by_path.items()}):
                detail = (
                    f"its user's cache held {format_size(by_path[path].size_bytes)}, and that disk had "
                    f"{format_size(free)} free, under its floor of {format_size(floor)} (guests.min_free_disk)"
                )
                self._retire(by_path[path])
                for lease_id in list(by_path[path].leases):
                    stop(lease_id, Cause("preempted", "host_short", detail))

    def _retire(self, cache: _Cache) -> None:
        with self._lock:
            self._current = {name: it for name, it in self._current.items() if it is not cache}

    def _delete(self, cache: _Cache, parts: list[Part]) -> bool:
        """Returns False if a lease is using the cache."""
        bin_folder = f"{self.path}/removed-{os.urandom(8).hex()}"
        try:
            with self._lock:
                if cache.leases:
                    return False
                os.mkdir(bin_folder, 0o700)
                cache_parts.take_out(cache.path, (it.path for it in parts), bin_folder)
        except OSError:  # the disk is full, or a guest left a folder that cannot be moved
            self._retire(cache)
        lease_folders.remove(bin_folder)
        deleted = set(parts)
        cache.parts = [it for it in cache.parts if it not in deleted]
        cache.size_bytes, cache.has_changed = sum(it.size_bytes for it in cache.parts), True
        return True
