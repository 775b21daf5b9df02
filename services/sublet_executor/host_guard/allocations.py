"""Answers the `fallocate` calls that `keeper.allocation_filter` holds. One that would cross a disk's floor fails."""

import array
import errno
import fcntl
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
# The call's id, its thread, and the first four arguments.
_CALL = struct.Struct("=QI20x4Q16x")
_ANSWER = struct.Struct("=QqiI")
_CONTINUE = 1
# Modes that take no room: punching a hole, collapsing a range, and inserting one.
_TAKES_NO_ROOM = 0x02 | 0x08 | 0x20
# A call that was let through is taken to show in the disk's free space after this long.
_IN_FLIGHT_SECONDS = 0.1
_RETRY_SECONDS = 0.1

# Takes a keeper's PID, a device, and the disk's size and free bytes. Returns the floor, or None if it has none.
FloorOf = Callable[[int, int, int, int], int | None]


def _receive_listener(link: socket.socket) -> int | None:
    """Wait for a keeper's listener. Peeking keeps it from being lost while this process has no descriptor free."""
    while True:
        with suppress(OSError):
            data, extras, _, _ = link.recvmsg(
                1, socket.CMSG_LEN(4), socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC
            )
            if not data:
                return None
            if extras and extras[0][2]:
                return array.array("i", extras[0][2])[0]
        time.sleep(_RETRY_SECONDS)


class Allocations:
    def __init__(self, floor_of: FloorOf, on_allowed: Callable[[int, int], None]) -> None:
        self._floor_of = floor_of
        self._on_allowed = on_allowed
        self._lock = threading.Lock()
        # By thread: when its last call was let through, on which device, and for how many bytes.
        self._in_flight: dict[int, tuple[float, int, int]] = {}

    def serve(self, keeper_pid: int, link: socket.socket) -> None:
        """Answer for one keeper's guests, in a thread of their own, until the keeper closes `link`."""
        threading.Thread(target=self._serve, args=(keeper_pid, link), daemon=True).start()

    def _serve(self, keeper_pid: int, link: socket.socket) -> None:
        with link:
            if (listener := _receive_listener(link)) is None:
                return
            watched = select.poll()
            watched.register(listener, select.POLLIN)
            watched.register(link, select.POLLRDHUP)
            while watched.poll() == [(listener, select.POLLIN)]:
                with suppress(OSError):  # the caller was interrupted or killed
                    self._answer(keeper_pid, listener)
            os.close(listener)

    def _answer(self, keeper_pid: int, listener: int) -> None:
        call = bytearray(_CALL.size)
        fcntl.ioctl(listener, _RECEIVE, call)
        call_id, thread, descriptor, mode, offset, length = _CALL.unpack(call)
        allowed = True
        with suppress(OSError):  # the call itself will fail, or else the watch on free space must do
            file = f"/proc/{thread}/fd/{descriptor & 0xFFFFFFFF}"
            allowed = bool(mode & _TAKES_NO_ROOM) or self._fits(keeper_pid, thread, file, offset, length)
        answer = (0, _CONTINUE) if allowed else (-errno.ENOSPC, 0)
        fcntl.ioctl(listener, _SEND, _ANSWER.pack(call_id, 0, *answer))

    def _fits(self, keeper_pid: int, thread: int, file: str, offset: int, length: int) -> bool:
        found = os.stat(file)
        needed = min(length, offset + length - found.st_blocks * 512)
        while needed > 0:
            looked_at, disk = time.monotonic(), os.statvfs(file)
            free = disk.f_bavail * disk.f_frsize
            if (
                floor := self._floor_of(keeper_pid, found.st_dev, disk.f_blocks * disk.f_frsize, free)
            ) is None:
                break
            if free - needed < floor:
                return False
            with self._lock:
                self._in_flight = {
                    other: it
                    for other, it in self._in_flight.items()
                    if other != thread and it[0] > looked_at - _IN_FLIGHT_SECONDS
                }
                promised = sum(size for _, device, size in self._in_flight.values() if device == found.st_dev)
                if free - promised - needed >= floor:
                    self._in_flight[thread] = time.monotonic(), found.st_dev, needed
                    self._on_allowed(keeper_pid, needed)
                    break
            time.sleep(_IN_FLIGHT_SECONDS)
        return True
