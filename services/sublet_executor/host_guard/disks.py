"""Decides which filesystems to watch, and holds each lease to its quota.

A filesystem is watched if the node's settings send guests' files there, or if a guest is seen to work there. A user's
path is matched to a mount by its text alone, since looking it up could hang.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import PurePath

from sublet.config.schema import Config
from sublet.host import cgroups
from sublet.host.event_loop import in_thread
from sublet.units import format_size
from sublet_executor.core import floors
from sublet_executor.core.lease import Cause
from sublet_executor.host_guard import disk_use
from sublet_executor.host_guard.disk_watch import DiskWatch
from sublet_executor.host_guard.watched import Guard, Measured, WatchedGuest

_MEASURE_SECONDS = 1.0
# Measuring a guest's folders takes this share of the time at most.
_MEASURING_SHARE = 0.05
_FIRST_LOOK_SECONDS = 1.0
# Kinds of filesystem that hold no files of the owner's. A call to FUSE can hang so that not even SIGKILL ends it.
_UNWATCHED_KINDS = ("fuse", "autofs", "proc", "sysfs", "dev", "cgroup", "mqueue", "hugetlbfs", "squashfs")


def _mounts() -> dict[str, str]:
    return {str(it.point): it.kind for it in cgroups.mounts()}


class Disks:
    def __init__(
        self,
        config: Config,
        scratch: str,
        guard: Guard,
        start: Callable[[Callable[[], None]], asyncio.Future[None]],
    ) -> None:
        self._settings = config.guests
        self._guard = guard
        self._start = start
        self._named = [it.partition("{user}")[0] for it in config.guests.writable]
        self._named += filter(None, [config.checkpoints.shared])
        self._configured = [scratch, *self._named]
        # The kind of each filesystem, by mount point.
        self._mounts = _mounts()
        self._watches: dict[str, DiskWatch] = {}

    async def follow_links(self) -> None:
        """Find where the folders that the settings name really are."""
        self.update()
        for folder in self._named:
            self._configured.append(await in_thread(partial(os.path.realpath, folder)))
            self.update()

    def update(self) -> None:
        """Watch the filesystems that now matter. Each watch ends by itself when its filesystem no longer does."""
        if self._settings.min_free_disk == 0:
            return
        guests = self._guard.guests
        configured = self._points(self._configured)
        used = self._points({folder for it in guests for folder in (*it.own_folders, *it.other_folders)})
        for point, watch in self._watches.items():
            watch.is_configured, watch.is_used = point in configured, point in used
        for point in (configured | used) - self._watches.keys():
            watch = DiskWatch(point, self._mounts[point], self._settings.min_free_disk, self._guard)
            watch.is_configured, watch.is_used = point in configured, point in used
            self._watches = self._watches | {point: watch}
            self._start(watch.run).add_done_callback(partial(self._forget, point))

    def _forget(self, point: str, _: object) -> None:
        self._watches = {other: it for other, it in self._watches.items() if other != point}

    def _points(self, folders: Iterable[str]) -> set[str]:
        points = filter(None, map(self._point_of, folders))
        return {it for it in points if not self._mounts[it].startswith(_UNWATCHED_KINDS) and it != "/dev/shm"}

    def _point_of(self, folder: str) -> str | None:
        path = PurePath(os.path.normpath(folder))
        return next((it for it in map(str, (path, *path.parents)) if it in self._mounts), None)

    def floor_of(self, guest: WatchedGuest, device: int, size_bytes: int, free_bytes: int) -> int | None:
        """The floor of the disk that holds a file. This is called from a thread, and may block."""
        watches = self._watches.values()
        for watch in watches:
            if not watch.has_looked.wait(_FIRST_LOOK_SECONDS):
                watch.has_looked.set()  # it hangs
        # On btrfs and overlays, a file's device is not that of its mount.
        same = [it for it in watches if it.device == device]
        if same := same or [it for it in watches if it.size_bytes == size_bytes]:
            return max(it.floor_bytes for it in same)
        if not os.major(device):  # memory, such as /dev/shm
            return None
        floor = self._settings.min_free_disk or floors.disk_floor(size_bytes, free_bytes)
        return guest.first_floors.setdefault(device, floor)

    async def keep_measuring(self, guest: WatchedGuest, gpu_count: int, over_cap: Callable[[], int]) -> None:
        """Measure a guest's folders for as long as it runs, and stop it if they pass its quota.

        `over_cap` gives what its cache holds over the cap, which counts too.
        """
        seconds = _MEASURE_SECONDS
        while True:
            await asyncio.sleep(seconds)
            began = time.monotonic()
            with suppress(OSError):  # /proc could not be read, and the next turn tries again
                self._mounts, use = await in_thread(lambda: (_mounts(), disk_use.measure(guest)))
                guest.other_folders |= self._points(use.writes_in)
                guest.measured = {
                    self._point_of(it.folder) or "": Measured(it.held_bytes, began) for it in use.own
                }
                self.update()
                for it in use.own:
                    self._check_quota(guest, it, gpu_count, over_cap())
            seconds = min(max(_MEASURE_SECONDS, (time.monotonic() - began) / _MEASURING_SHARE), 60)

    def _check_quota(
        self, guest: WatchedGuest, use: disk_use.FolderUse, gpu_count: int, over_cap: int
    ) -> None:
        each = self._settings.disk_per_gpu
        quota = (
            floors.disk_quota(use.disk_bytes, guest.gpus, gpu_count) if each is None else each * guest.gpus
        )
        if 0 < quota < use.held_bytes + over_cap:
            detail = (
                f"it passed its disk quota of {format_size(quota)} (guests.disk_per_gpu), "
                f"with {format_size(use.held_bytes)} in its own folders and in deleted files"
            )
            if over_cap:
                detail += f", and {format_size(over_cap)} more in its cache than guests.cache_per_user"
            self._guard.stop(guest.lease_id, Cause("failed", "over_limit", detail, 137))
