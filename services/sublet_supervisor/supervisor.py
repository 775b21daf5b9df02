"""Keeps processes running, and stops them in order."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sublet import console
from sublet.contracts.base import encode
from sublet.contracts.scheduler_api import Service
from sublet.daemon.main import EXIT_FOR_GOOD, StartupMessage
from sublet.errors import SubletError
from sublet.host import processes
from sublet.host.event_loop import first_of, in_thread
from sublet_supervisor import log_files

_STOP_SECONDS = 5
# A warden needs longer, since it lifts each of its limits with a call to systemd.
_WARDEN_STOP_SECONDS = 45
_LAST_LINES_SECONDS = 1
_MAX_RESTART_DELAY_SECONDS = 5


def say(text: str) -> None:
    """Write a note from a thread, since standard error can be a stopped terminal or a file on a frozen disk."""

    def write() -> None:
        with suppress(OSError):
            os.write(2, f"sublet: {console.escape_controls(text)}\n".encode(errors="replace"))

    in_thread(write)


class Child(ABC):
    """A process to keep running. Its log goes to a file, or else to the supervisor's standard error."""

    stop_seconds: float = _STOP_SECONDS
    # A Go program dies if it logs to a pipe with no reader, as it would after the supervisor was killed.
    # Holding the reading end too lets it stop cleanly.
    holds_log_reader = True

    def __init__(self, name: str, log: Path | None) -> None:
        self.name = name
        self.log = log
        self.process: asyncio.subprocess.Process | None = None
        self.ready = False
        self.restarts = 0
        self.metrics_url: str | None = None
        self.version: str | None = None
        # If set, it is called from a thread with each piece of the process's log.
        self.read_log: Callable[[bytes], None] | None = None
        self._log_copy: asyncio.Future[None] | None = None

    @abstractmethod
    async def start(self) -> None:
        """Start it and wait until it is ready. Raises `SubletError` if it exits first."""

    async def spawn(self, command: Sequence[str]) -> asyncio.subprocess.Process:
        self.ready = False
        processes.libc()  # loaded here, since the forked child may have no descriptor left to do it with
        with ExitStack() as pipe_ends:
            writer, inherited = None, []
            if self.log or self.read_log:
                reader, writer = os.pipe()
                pipe_ends.callback(os.close, writer)
                self._log_copy = in_thread(partial(log_files.copy, reader, self.log, self.read_log))
                inherited = [reader] if self.holds_log_reader else []
            # A session of its own keeps Ctrl-C from the child, so that the supervisor chooses the order of stopping.
            self.process = await asyncio.create_subprocess_exec(
                *command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=writer,
                pass_fds=inherited,
                start_new_session=True,
                preexec_fn=processes.stop_with_parent,
            )
        return self.process

    async def log_written(self) -> None:
        """After the process has exited, wait a moment for its last lines to reach the log."""
        if self._log_copy:
            await asyncio.wait([self._log_copy], timeout=_LAST_LINES_SECONDS)

    def signal(self, number: int) -> None:
        if self.process and self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    async def stop(self) -> None:
        if self.process:
            self.signal(signal.SIGTERM)
            self.signal(signal.SIGCONT)
            try:
                async with asyncio.timeout(self.stop_seconds) as limit:
                    await self._wait_for_exit(self.process, limit)
            except TimeoutError:
                self.signal(signal.SIGKILL)
                with suppress(TimeoutError):  # a process that hangs in the GPU driver outlasts SIGKILL
                    await asyncio.wait_for(self.process.wait(), _STOP_SECONDS)

    async def _wait_for_exit(self, process: asyncio.subprocess.Process, limit: asyncio.Timeout) -> None:
        await process.wait()

    async def exit_message(self) -> str:
        return f"{self.name} exited" + (f"; see {self.log}" if self.log else "")

    def describe(self, node: str | None) -> Service:
        return Service(
            name=self.name,
            pid=self.process.pid if self.process else None,
            running=self.ready,
            node=node,
            restarts=self.restarts,
            metrics_url=self.metrics_url,
            version=self.version,
            log=str(self.log) if self.log else None,
        )


class SubletService(Child):
    """One of Sublet's services. `sublet.daemon.main` reads its start-up message, and reports when it is ready."""

    holds_log_reader = False

    def __init__(
        self, name: str, startup: StartupMessage, log: Path | None, guests_grace_seconds: float
    ) -> None:
        super().__init__(name, log)
        self.url: str | None = None
        # The port to listen on in place of the configured one. A restart keeps the port that it had.
        self.port: int | None = None
        self._startup = startup
        self._error: str | None = None
        if name == "executor":
            self.stop_seconds += guests_grace_seconds
        elif name == "warden":
            self.stop_seconds = _WARDEN_STOP_SECONDS

    async def start(self) -> None:
        # With -P, a file in the working folder cannot stand in for a module.
        package = "sublet_node_api" if self.name == "api" else f"sublet_{self.name}"
        process = await self.spawn([sys.executable, "-P", "-m", package])
        assert process.stdin
        process.stdin.write(
            encode(self._startup.with_port(self.name, self.port) if self.port else self._startup)
        )
        process.stdin.close()
        with suppress(BrokenPipeError):  # it has died already, which the lack of a report shows
            # Cancelling this wait would make asyncio log an InvalidStateError when the pipe closes.
            await asyncio.shield(process.stdin.wait_closed())
        report = await self._read_report()
        if "metrics_url" not in report:
            await process.wait()
            raise SubletError(await self.exit_message())
        self.metrics_url, self.url, self.version = report["metrics_url"], report.get("url"), report["version"]
        self.port = urlsplit(self.metrics_url).port

    async def exit_message(self) -> str:
        await self._read_report()
        return self._error or await super().exit_message()

    async def _wait_for_exit(self, process: asyncio.subprocess.Process, limit: asyncio.Timeout) -> None:
        """A service that says that it is still busy gets more time."""
        said = False
        while busy := (await self._read_report()).get("busy"):
            limit.reschedule(asyncio.get_running_loop().time() + self.stop_seconds)
            if not said:
                say(f"{busy}; a second signal stops at once")
            said = True
        await process.wait()

    async def _read_report(self) -> dict[str, str]:
        assert self.process
        assert self.process.stdout
        async for line in self.process.stdout:
            if line.startswith(b'{"'):
                report: dict[str, str] = json.loads(line)
                self._error = report.get("error")
                return report
        return {}


class Supervisor:
    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self.children: list[Child] = []
        self._on_change = on_change

    async def start(self, *children: Child) -> None:
        """Start these together. They are stopped in the reverse of the order given."""
        self.children += children
        starts = [asyncio.ensure_future(self._start(child)) for child in children]
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()

    async def run(
        self, bring_up: Callable[[], Awaitable[None]], *watchers: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        """Bring everything up, and keep it up until a signal. A second signal does not wait for guests.

        SIGHUP never counts as the second, since one lost terminal sends it twice: from the shell and from the kernel.
        """
        stopping = asyncio.Event()

        def on_signal() -> None:
            if stopping.is_set():
                for child in self.children:
                    if child.name == "executor":
                        child.signal(signal.SIGKILL)
            stopping.set()

        async def serve() -> None:
            await bring_up()
            await first_of(*map(_retry_after_os_errors, watchers), *map(self._keep_alive, self.children))

        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # respect nohup
            loop.add_signal_handler(signal.SIGHUP, stopping.set)
        try:
            await first_of(serve(), stopping.wait())
        finally:
            for child in reversed(self.children):
                await child.stop()
            await asyncio.gather(*(child.log_written() for child in self.children))

    async def _start(self, child: Child) -> None:
        """Raises `SubletError` if the child cannot be started."""
        while True:
            earlier = child.process
            try:
                await child.start()
                break
            except (OSError, subprocess.SubprocessError) as error:
                await child.stop()
                raise SubletError(f"cannot start {child.name}: {error}") from None
            except SubletError:
                # A child that was killed while starting is tried again. Any other failure is its own.
                process = child.process
                if not (process and process is not earlier and process.returncode == -signal.SIGKILL):
                    raise
        child.ready = True
        self._on_change()

    async def _keep_alive(self, child: Child) -> None:
        loop = asyncio.get_running_loop()
        delay = 0.0
        while child.process:
            started_at = loop.time()
            code = await child.process.wait()
            if code == EXIT_FOR_GOOD:
                raise SubletError(await child.exit_message())
            child.ready = False
            child.restarts += 1
            self._on_change()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            say(f"{child.name} {how}; starting it again" + (f" (log: {child.log})" if child.log else ""))
            delay = 0.0 if loop.time() - started_at > 2 else _back_off(delay)
            while not child.ready:
                await asyncio.sleep(delay)
                try:
                    await self._start(child)
                except SubletError as error:
                    say(str(error))
                    delay = _back_off(delay)


def _back_off(delay: float) -> float:
    return min(max(delay * 2, 0.1), _MAX_RESTART_DELAY_SECONDS)


async def _retry_after_os_errors(watcher: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """A lost file or a lack of descriptors in a watcher must not stop every service."""
    while True:
        try:
            return await watcher()
        except OSError as error:
            say(f"{error}; trying again")
        await asyncio.sleep(_MAX_RESTART_DELAY_SECONDS)
