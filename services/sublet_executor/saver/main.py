"""A saver's process. It serves one lease at a time, and exits when the executor closes its socket."""

import asyncio
import gc
import os
import signal
import socket
import sys

import msgspec
import uvloop

from sublet import __version__
from sublet.bus.connection import Bus, Refused
from sublet.contracts.base import encode
from sublet.contracts.shell import shell_of
from sublet.errors import Unreachable
from sublet.host import umask
from sublet.host.line_socket import LineSocket
from sublet.telemetry import logs
from sublet_executor.keeper.exec_guest import lower_priority
from sublet_executor.saver import protocol
from sublet_executor.saver.session import Session

_CONNECT_SECONDS = 5


class Saver:
    def __init__(self) -> None:
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        # Its threads may be stuck on a filesystem, so it does not wait for them.
        self._link = LineSocket(socket.socket(fileno=0), self._lines.put_nowait, lambda: os._exit(0))
        self._watches = socket.socket(fileno=protocol.WATCH_DESCRIPTOR)
        self._bus: Bus | None = None
        self._connecting = asyncio.Lock()

    async def run(self) -> None:
        self._setup = setup = msgspec.json.decode(await self._lines.get(), type=protocol.Setup)
        if setup.version != __version__:
            sys.exit("Sublet was upgraded on this node while it ran; restart the node")
        logs.start("saver", setup.log_level, setup.log_format)
        session, own_umask = None, umask.current()
        async with asyncio.TaskGroup() as sessions:
            while True:
                order = protocol.decode_order(await self._lines.get())
                if isinstance(order, protocol.Open):
                    _, (inotify,), _, _ = socket.recv_fds(self._watches, 1, 1)
                    if order.account:  # the session's threads take the account's UID and GID
                        os.setgroups(order.account[2])
                    mask = shell_of(order.launch.env).umask  # for the kept folders that it makes
                    os.umask(own_umask if mask is None else mask & 0o077)
                    session = Session(setup, order, inotify, self._connect, self._report)
                    sessions.create_task(session.run())
                elif session:
                    session.obey(order)

    def _report(self, report: protocol.Report) -> None:
        self._link.send(encode(report))

    async def _connect(self) -> Bus:
        async with self._connecting:
            if self._bus is None or self._bus.closed.is_set():
                try:
                    self._bus = await Bus.connect(self._setup.credentials, "saver", _CONNECT_SECONDS)
                except Refused as error:
                    raise Unreachable(str(error)) from None
            return self._bus


def main() -> None:
    # A node that is stopping still finishes its uploads. SIGIO comes when a writer opens a file under a read lease.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGIO):
        signal.signal(number, signal.SIG_IGN)
    lower_priority()
    gc.freeze()

    async def serve() -> None:
        await Saver().run()

    uvloop.run(serve())
