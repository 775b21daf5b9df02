"""The executor's end of its savers. One is started when a lease needs it, used again, and closed when idle a while."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack

from sublet.contracts.base import encode
from sublet.host.line_socket import LineSocket
from sublet_executor import helper_processes
from sublet_executor.saver import protocol

_IDLE_SECONDS = 60
# With -P, a file in the working folder cannot stand in for a module.
_COMMAND = [sys.executable, "-P", "-m", "sublet_executor.saver"]

# Takes None when the saver has died.
OnReport = Callable[[protocol.Report | None], None]


class SaverHandle:
    def __init__(self, setup: protocol.Setup, on_death: Callable[["SaverHandle"], None]) -> None:
        self.on_report: OnReport = lambda _: None
        self.idle_timer: asyncio.TimerHandle | None = None
        with ExitStack() as on_failure, ExitStack() as its_ends:
            ours, theirs = socket.socketpair()
            on_failure.enter_context(ours)
            its_ends.enter_context(theirs)
            self._watches, its_watches = socket.socketpair()
            on_failure.enter_context(self._watches)
            its_ends.enter_context(its_watches)
            streams = [(theirs.fileno(), 0), (2, 1), (its_watches.fileno(), protocol.WATCH_DESCRIPTOR)]
            actions = [(os.POSIX_SPAWN_DUP2, *it) for it in streams]
            self.pid = os.posix_spawn(_COMMAND[0], _COMMAND, os.environ, file_actions=actions, setsid=True)
            on_failure.pop_all()
        self._link = LineSocket(
            ours, lambda it: self.on_report(protocol.decode_report(it)), lambda: on_death(self)
        )
        self._link.send(encode(setup))

    def open(self, order: protocol.Open, inotify: int) -> None:
        try:
            socket.send_fds(self._watches, [b"."], [inotify])
        except OSError:  # its socket is about to say that it has died
            os.kill(self.pid, signal.SIGKILL)
        self.send(order)

    def send(self, order: protocol.Order) -> None:
        self._link.send(encode(order))

    def close(self) -> None:
        self._link.close()
        self._watches.close()


class SaverPool:
    """`helpers` has the PIDs of the executor's children that are not guests."""

    def __init__(self, setup: protocol.Setup, helpers: set[int]) -> None:
        self._setup = setup
        self._helpers = helpers
        self._idle: list[SaverHandle] = []

    def take(self, on_report: OnReport) -> SaverHandle:
        """Raises `OSError` if none can be started."""
        saver = self._idle.pop() if self._idle else SaverHandle(self._setup, self._on_death)
        self._helpers.add(saver.pid)
        if saver.idle_timer:
            saver.idle_timer.cancel()
        saver.on_report = on_report
        return saver

    def give_back(self, saver: SaverHandle) -> None:
        saver.on_report = lambda _: None
        saver.idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.kill, saver)
        self._idle.append(saver)

    def kill(self, saver: SaverHandle) -> None:
        if saver in self._idle:
            self._idle.remove(saver)
        if saver.idle_timer:
            saver.idle_timer.cancel()
        saver.close()
        helper_processes.kill(saver.pid, self._helpers)

    def _on_death(self, saver: SaverHandle) -> None:
        self.kill(saver)
        saver.on_report(None)
