"""Runs `sublet top` on the whole terminal, and restores the terminal afterwards."""

import asyncio
import os
import signal
import sys
import termios
import tty
from contextlib import ExitStack, suppress

from rich.console import Console
from rich.live import Live

from sublet.contracts.cli_output import Overview
from sublet.errors import SubletError
from sublet_cli.top import frame
from sublet_cli.top.feed import Feed


class Screen:
    def __init__(self, first: Overview) -> None:
        self._view = first
        self._error: str | None = None
        self._live = Live(console=Console(highlight=False), screen=True, auto_refresh=False)
        self._restore = ExitStack()
        self._loop = asyncio.get_running_loop()

    async def follow(self, feed: Feed, interval: float) -> None:
        """Redraw after each reading, until q, Ctrl-C or SIGTERM."""
        self._reading = asyncio.ensure_future(self._read(feed, interval))
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, self._reading.cancel)
        self._loop.add_signal_handler(signal.SIGWINCH, self._draw)
        self._loop.add_signal_handler(signal.SIGTSTP, self._suspend)
        with self._restore, suppress(asyncio.CancelledError):
            self._take_terminal()
            await self._reading

    async def _read(self, feed: Feed, interval: float) -> None:
        while True:
            await asyncio.sleep(max(interval, feed.pause))
            try:
                self._view, self._error = await feed.read(), None
            except SubletError as error:
                self._error = str(error)
            self._draw()

    def _take_terminal(self) -> None:
        if sys.stdin and sys.stdin.isatty():
            keys = sys.stdin.fileno()
            self._restore.callback(termios.tcsetattr, keys, termios.TCSAFLUSH, termios.tcgetattr(keys))
            tty.setcbreak(keys)
            self._loop.add_reader(keys, self._on_keys, keys)
            self._restore.callback(self._loop.remove_reader, keys)
        self._restore.enter_context(self._live)
        self._draw()

    def _on_keys(self, keys: int) -> None:
        pressed = os.read(keys, 1024)
        if not pressed or b"q" in pressed:
            self._reading.cancel()

    def _suspend(self) -> None:
        self._restore.close()
        signal.raise_signal(signal.SIGSTOP)
        self._take_terminal()

    def _draw(self) -> None:
        if self._live.is_started:
            self._live.update(frame.draw(self._view, *self._live.console.size, self._error), refresh=True)
