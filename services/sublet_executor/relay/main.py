"""A relay's process. It serves one lease's workers on a Unix socket, and exits when the executor closes its own.

A guest can send only to the one subject in its ticket, in its user's account for tasks, and one request at a time.
"""

import asyncio
import gc
import os
import signal
import socket
import sys
from contextlib import ExitStack, closing, suppress

import msgspec
import uvloop

from sublet.host import unix_sockets
from sublet.host.line_socket import LineSocket
from sublet_executor.keeper.exec_guest import lower_priority
from sublet_executor.relay.order import Order
from sublet_executor.relay.uplink import Ended, Uplink
from sublet_worker.boot import HEADER, REPLY

# Under the broker's limit on a message.
_MAX_REQUEST_BYTES = 1_000_000
_CONNECTIONS_PER_RANK = 4


class Relay:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._uplink = Uplink(order)
        self._writers: set[asyncio.StreamWriter] = set()
        self._last_frame: bytes | None = None

    async def run(self) -> None:
        order = self._order
        try:
            listener = unix_sockets.listen(*os.path.split(order.path), 0o600)
            if order.account:
                os.chown(order.path, *order.account, follow_symlinks=False)
        except OSError as error:
            sys.exit(f"the relay of job {order.job_id} cannot listen at {order.path}: {error.strerror}")
        await asyncio.start_unix_server(self._serve, sock=listener, backlog=1024)
        try:
            await self._uplink.watch()
        except Ended as ended:
            self._end(ended)
        await asyncio.Future()  # a worker that is still starting must be told too

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with ExitStack() as at_end, suppress(ConnectionError, asyncio.IncompleteReadError):
            # Closing would keep the connection, and what is unsent, for as long as the guest did not read.
            at_end.callback(writer.transport.abort)
            if len(self._writers) >= _CONNECTIONS_PER_RANK * self._order.ranks:
                return
            self._writers.add(writer)
            if self._last_frame:
                writer.write(self._last_frame)
            try:
                while await self._pass_on(reader, writer):
                    await writer.drain()
            finally:
                self._writers.discard(writer)

    async def _pass_on(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        seconds, size = HEADER.unpack(await reader.readexactly(HEADER.size))
        if size > _MAX_REQUEST_BYTES:
            return False
        request = await reader.readexactly(size)
        try:
            if not self._last_frame:
                reply = await self._uplink.request(request, max(seconds, 1))
                if not writer.is_closing():
                    writer.write(_frame(REPLY, reply))
        except Ended as ended:
            self._end(ended)
        return not writer.is_closing()

    def _end(self, ended: Ended) -> None:
        """Tell every worker of the lease to exit."""
        if not self._last_frame:
            self._last_frame = _frame(ended.code, ended.reason.encode())
            for writer in self._writers:
                if not writer.is_closing():
                    writer.write(self._last_frame)


def _frame(kind: int, data: bytes) -> bytes:
    return HEADER.pack(kind, len(data)) + data


async def _run() -> None:
    lines: asyncio.Queue[bytes] = asyncio.Queue()
    with closing(LineSocket(socket.socket(fileno=0), lines.put_nowait, lambda: os._exit(0))):
        await Relay(msgspec.json.decode(await lines.get(), type=Order)).run()


def main() -> None:
    # A guest that is being stopped may still have a result to send.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    lower_priority()
    gc.freeze()
    uvloop.run(_run())
