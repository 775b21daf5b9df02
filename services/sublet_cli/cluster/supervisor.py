"""Keeps processes running, and stops them in order."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from sublet import procs
from sublet.contracts.api import Service
from sublet.contracts.base import encode
from sublet.errors import SubletError
from sublet.service import EXIT_FOR_GOOD, Orders, first_of
from sublet_cli import output

_STOP_SECONDS = 5
# A warden lifts its limits as it stops, with a call to systemd for each.
_LIFT_SECONDS = 45
_LOG_BYTES = 16 * 2**20
_MAX_RESTART_DELAY_SECONDS = 5


class Child(ABC):
    """A process to keep running. Its log goes to a file, or else to the supervisor's standard error."""

    stop_seconds: float = _STOP_SECONDS

    def __init__(self, name: str, log: Path | None) -> None:
        self.name = name
        self.log = log
        self.process: asyncio.subprocess.Process | None = None
        self.ready = False
        self.restarts = 0
        self.metrics_url: str | None = None

    @abstractmethod
    async def start(self) -> None:
        """Start it and wait until it is ready. Raises `SubletError` if it exits first."""

    async def spawn(self, command: Sequence[str]) -> asyncio.subprocess.Process:
        self.ready = False
        with open(self.log, "ab") if self.log else nullcontext() as log:
            # In a session of its own, Ctrl-C does not reach it: the supervisor chooses the order.
            self.process = await asyncio.create_subprocess_exec(
                *command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
                preexec_fn=procs.stop_with_parent,
            )
        return self.process

    def signal(self, number: int) -> None:
        if self.process and self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    async def stop(self) -> None:
        if self.process:
            self.signal(signal.SIGTERM)
            self.signal(signal.SIGCONT)
            try:
                await asyncio.wait_for(self.process.wait(), self.stop_seconds)
            except TimeoutError:
                self.signal(signal.SIGKILL)
                with suppress(TimeoutError):  # a call into the driver can outlast even that
                    await asyncio.wait_for(self.process.wait(), _STOP_SECONDS)

    async def last_words(self) -> str:
        return f"{self.name} exited" + (f"; see {self.log}" if self.log else "")

    def describe(self, node: str | None) -> Service:
        return Service(
            name=self.name,
            pid=self.process.pid if self.process else None,
            running=self.ready,
            node=node,
            restarts=self.restarts,
            metrics_url=self.metrics_url,
            log=str(self.log) if self.log else None,
        )


class SubletService(Child):
    """One of Sublet's own. `sublet.service` is the other half of this."""

    def __init__(self, name: str, orders: Orders, log: Path | None, guests_grace_seconds: float) -> None:
        super().__init__(name, log)
        self.url: str | None = None
        self._orders = orders
        self._error: str | None = None
        if name == "executor":
            self.stop_seconds += guests_grace_seconds
        elif name == "warden":
            self.stop_seconds = _LIFT_SECONDS

    async def start(self) -> None:
        # With -P, a file in the working folder cannot stand in for a module.
        process = await self.spawn([sys.executable, "-P", "-m", f"sublet_{self.name}"])
        assert process.stdin
        process.stdin.write(encode(self._orders))
        process.stdin.close()
        news = await self._hear()
        if "metrics_url" not in news:
            await process.wait()
            raise SubletError(await self.last_words())
        self.metrics_url, self.url = news["metrics_url"], news.get("url")

    async def last_words(self) -> str:
        await self._hear()
        return self._error or await super().last_words()

    async def _hear(self) -> dict[str, str]:
        assert self.process
        assert self.process.stdout
        async for line in self.process.stdout:
            if line.startswith(b'{"'):
                news: dict[str, str] = json.loads(line)
                self._error = news.get("error")
                return news
        return {}


class Supervisor:
    def __init__(self, on_change: Callable[[Sequence[Child]], None] = lambda _: None) -> None:
        self._children: list[Child] = []
        self._on_change = on_change

    async def start(self, *children: Child) -> None:
        """Start these together. They are stopped in the reverse of the order given."""
        self._children += children
        starts = [asyncio.ensure_future(self._start(child)) for child in children]
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()

    async def run(
        self, bring_up: Callable[[], Awaitable[None]], *minders: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        """Bring everything up, and keep it up until a signal. A second signal does not wait for guests."""
        stopping = asyncio.Event()

        def on_signal() -> None:
            if stopping.is_set():
                for child in self._children:
                    if child.name == "executor":
                        child.signal(signal.SIGKILL)
            stopping.set()

        async def serve() -> None:
            await bring_up()
            await first_of(
                self._trim_logs(), *(minder() for minder in minders), *map(self._keep_alive, self._children)
            )

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                asyncio.get_running_loop().add_signal_handler(number, on_signal)
        try:
            await first_of(serve(), stopping.wait())
        finally:
            for child in reversed(self._children):
                await child.stop()

    async def _start(self, child: Child) -> None:
        while True:
            try:
                await child.start()
                break
            except SubletError:
                # One that was killed on its way up has said nothing against the settings.
                if not (child.process and child.process.returncode == -signal.SIGKILL):
                    raise
                child.process = None
        child.ready = True
        self._on_change(self._children)

    async def _keep_alive(self, child: Child) -> None:
        loop = asyncio.get_running_loop()
        delay, started_at = 0.0, loop.time()
        while child.process:
            code = await child.process.wait()
            if code == EXIT_FOR_GOOD and child.ready:
                raise SubletError(await child.last_words())
            child.ready = False
            child.restarts += 1
            self._on_change(self._children)
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            with suppress(OSError):
                output.note(
                    f"{child.name} {how}; starting it again" + (f" (log: {child.log})" if child.log else "")
                )
            delay = (
                0.0 if loop.time() - started_at > 2 else min(max(delay * 2, 0.1), _MAX_RESTART_DELAY_SECONDS)
            )
            await asyncio.sleep(delay)
            try:
                await self._start(child)
            except SubletError as error:
                output.note(str(error))
            started_at = loop.time()

    async def _trim_logs(self) -> None:
        """Each log has one older generation. The file is cut in place, since its writer keeps it open."""
        while True:
            for log in (child.log for child in self._children if child.log):
                with suppress(OSError):
                    if log.stat().st_size > _LOG_BYTES:
                        shutil.copyfile(log, f"{log}.1")
                        os.truncate(log, 0)
            await asyncio.sleep(10)
