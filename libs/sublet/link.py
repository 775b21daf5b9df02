"""Lines over a Unix socket, with plain callbacks: nothing on a node's safety path waits for a task."""

import asyncio
import socket
from collections.abc import Callable

_MAX_BACKLOG_BYTES = 4 * 2**20


class Link:
    """Never blocks. A peer that stops reading, or sends an endless line, is cut off."""

    def __init__(
        self, sock: socket.socket, on_line: Callable[[bytes], None], on_close: Callable[[], None]
    ) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.closed = False
        self._on_line = on_line
        self._on_close = on_close
        self._received = b""
        self._unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock.fileno(), self._read)

    def send(self, line: bytes) -> None:
        if self.closed:
            return
        waiting = bool(self._unsent)
        self._unsent += line + b"\n"
        if len(self._unsent) > _MAX_BACKLOG_BYTES:
            self._unsent.clear()
            self.sock.shutdown(socket.SHUT_RDWR)  # the reader sees the end, and reports it
        elif not waiting and not self._write():
            self._loop.add_writer(self.sock.fileno(), self._writable)

    def catch_up(self) -> None:
        """Deliver now all that the peer has already sent."""
        while not self.closed and self._read():
            pass

    def close(self) -> None:
        """Close without calling `on_close`."""
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self.sock.fileno())
            self._loop.remove_writer(self.sock.fileno())
            self.sock.close()

    def _write(self) -> bool:
        try:
            del self._unsent[: self.sock.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        return not self._unsent

    def _writable(self) -> None:
        if self._write():
            self._loop.remove_writer(self.sock.fileno())

    def _read(self) -> bool:
        try:
            data = self.sock.recv(65536)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data or len(self._received) > _MAX_BACKLOG_BYTES:
            self.close()
            self._on_close()
            return False
        *lines, self._received = (self._received + data).split(b"\n")
        for line in lines:
            if not self.closed:
                self._on_line(line)
        return True
