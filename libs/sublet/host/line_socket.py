"""Lines over a Unix socket. It uses plain callbacks, so that nothing on a node's safety path waits for a task."""

import asyncio
import select
import socket
from collections.abc import Callable

_MAX_BACKLOG_BYTES = 4 * 2**20
_READ_BYTES = 2**16
# These reads take more than the kernel buffers for a socket, so only a peer that keeps writing has more.
_CATCH_UP_READS = 16


class LineSocket:
    """A connection that never blocks. A peer that stops reading, or sends an endless line, is cut off."""

    def __init__(
        self,
        sock: socket.socket,
        on_line: Callable[[bytes], None],
        on_close: Callable[[], None],
        max_line_bytes: int = _MAX_BACKLOG_BYTES,
    ) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.closed = False
        self._on_line = on_line
        self._on_close = on_close
        self._max_line_bytes = max_line_bytes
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
        for _ in range(_CATCH_UP_READS):
            if self.closed or not self._read():
                break

    def peer_has_left(self) -> bool:
        """Whether the peer has closed its end, even if that has not been read yet."""
        poll = select.poll()
        poll.register(self.sock, select.POLLHUP)
        return bool(poll.poll(0))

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
        except ConnectionError:
            self._unsent.clear()
        except OSError:  # the socket is full, or the kernel is short of memory
            pass
        return not self._unsent

    def _writable(self) -> None:
        if self._write():
            self._loop.remove_writer(self.sock.fileno())

    def _read(self) -> bool:
        """Read once and deliver any whole lines. Returns whether there may be more to read."""
        try:
            data = self.sock.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        except OSError:  # the data is still there for the next try
            return True
        if not data or len(self._received) > self._max_line_bytes:
            self.close()
            self._on_close()
            return False
        *lines, self._received = (self._received + data).split(b"\n")
        for line in lines:
            if not self.closed:
                self._on_line(line)
        return True
