"""A service's listening Unix socket. It outlasts a shortage of descriptors, and comes back if it is deleted."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from functools import partial

from sublet.host import unix_sockets
from sublet.host.event_loop import in_thread

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
_RETRY_SECONDS = 0.05


class Listener:
    def __init__(self, sock: socket.socket | None, on_connection: Callable[[socket.socket], None]) -> None:
        self._on_connection = on_connection
        self._loop = asyncio.get_running_loop()
        self._sock: socket.socket | None = None
        if sock:
            self._use(sock)

    def accept(self) -> bool:
        """Take one waiting connection, and return whether there was one. Raises `OSError`."""
        if self._sock is None:
            return False
        try:
            connection, _ = self._sock.accept()
        except BlockingIOError:
            return False
        self._on_connection(connection)
        return True

    def close(self) -> None:
        if self._sock:
            self._loop.remove_reader(self._sock.fileno())
            self._sock.close()
            self._sock = None

    def _use(self, sock: socket.socket) -> None:
        self.close()
        sock.setblocking(False)
        self._sock = sock
        self._watch()

    def _watch(self) -> None:
        if self._sock:
            self._loop.add_reader(self._sock.fileno(), self._on_readable, self._sock)

    def _on_readable(self, sock: socket.socket) -> None:
        try:
            self.accept()
        except OSError:  # the connection stays in the kernel's queue
            self._loop.remove_reader(sock.fileno())
            self._loop.call_later(_RETRY_SECONDS, self._watch)


class FolderListener(Listener):
    """A socket file in the node's folder. If it cannot be made now, `keep_in_place` makes it when it can."""

    def __init__(
        self, folder: str, name: str, mode: int, on_connection: Callable[[socket.socket], None]
    ) -> None:
        super().__init__(None, on_connection)
        self._path = os.path.join(folder, name)
        self._listen = partial(unix_sockets.listen, folder, name, mode)
        self._made: os.stat_result | None = None
        self._problem: str | None = None
        try:
            self._adopt(self._listen())
        except OSError as error:
            self._report(error)

    async def keep_in_place(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if not self._is_in_place():
                try:
                    self._adopt(await in_thread(self._listen))
                except OSError as error:
                    self._report(error)

    def _is_in_place(self) -> bool:
        try:
            return self._made is not None and os.path.samestat(self._made, os.lstat(self._path))
        except OSError:
            return False

    def _adopt(self, sock: socket.socket) -> None:
        self._use(sock)
        self._made, self._problem = os.lstat(self._path), None

    def _report(self, error: OSError) -> None:
        if self._problem != error.strerror:
            log.error(f"cannot listen on {self._path}, and will keep trying", extra={"error": error.strerror})
        self._problem = error.strerror
