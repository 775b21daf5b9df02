"""Measures how this machine's driver behaves where Sublet's design rests on an estimate. Nothing here passes or fails."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import mean, median, pstdev
from typing import Any

from inotify_simple import INotify, flags

from sublet.config.schema import Config
from sublet.contracts.gpus import Gpu
from sublet.errors import SubletError
from sublet_admin.selftest import programs
from sublet_executor.hold.link import Link
from sublet_sensor.drivers.interface import Sample
from sublet_sensor.service import driver_for

_PROGRAM_SECONDS = 45
_MONITOR_SECONDS = 10
_LISTINGS = 50
_AFTER_KILL_SECONDS = 2.0
_MOST_PINNED_BYTES = 4 * 2**30
_PYNVML = "import pynvml as n; n.nvmlInit(); n.nvmlDeviceGetUtilizationRates(n.nvmlDeviceGetHandleByIndex(0))"

_Running = tuple[asyncio.subprocess.Process, dict[str, Any]]


def _spread(seconds: list[float]) -> dict[str, float]:
    return {"median_seconds": median(seconds), "variation": pstdev(seconds) / mean(seconds)}


class Measurements:
    def __init__(self, config: Config, gpu: Gpu, results: dict[str, object], folder: Path) -> None:
        self._gpu, self._results, self._folder = gpu, results, folder
        self._unexplained_bytes = config.harvest.unexplained_memory
        self._driver = driver_for(config)
        self._driver.open()
        self._driver.identify(gpu.index)

    def steps(self) -> list[Callable[[], Awaitable[None]]]:
        """The last makes a context and closes it cleanly, which clears what a kill in mid-kernel can leave."""
        return [
            self.monitors,
            self.products,
            self.release_after_kill,
            self.kill_in_mid_kernel,
            self.files_of_a_context,
        ]

    def listed_pids(self) -> list[int]:
        return [it.pid for it in self._sample().processes or () if it.kind == "compute"]

    @asynccontextmanager
    async def program(
        self, name: str, *sizes: int, variables: Mapping[str, str] = {}
    ) -> AsyncIterator[_Running]:
        """Start one of `programs`, and give its process and its first line. It is killed at the end."""
        command, pipe = programs.command(self._gpu.simulated, name, *sizes), subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, env={**os.environ, **variables}
        )
        try:
            yield process, await self._next_line(process)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def monitors(self) -> None:
        """Whether each monitor reads the folder of profiles, and so would be taken for an owner."""
        link = Link(str(self._folder), for_all_users=False)
        link.target = str(self._folder / "profile")
        Path(link.target).touch()
        link.make()
        commands = {
            "nvidia-smi": ["nvidia-smi"],
            "dcgmi": ["dcgmi", "discovery", "-l"],
            "pynvml": [sys.executable, "-c", _PYNVML],
        }
        opens: dict[str, bool | None] = dict.fromkeys(commands)
        with INotify() as watcher:
            watcher.add_watch(link.target, flags.OPEN)
            for name, command in commands.items():
                if shutil.which(command[0]) and not self._gpu.simulated:
                    with suppress(subprocess.TimeoutExpired):
                        run = partial(subprocess.run, command, capture_output=True, timeout=_MONITOR_SECONDS)
                        worked = (await asyncio.to_thread(run)).returncode == 0
                        opens[name] = bool(watcher.read(timeout=0)) or (False if worked else None)
        self._results["monitor_opens_hold_file"] = opens

    async def products(self) -> None:
        async with self.program("time_products") as (process, alone):
            assert process.stdin
            listings = [self._timed_sample()[0] for _ in range(_LISTINGS)]
            with self._sampling_without_pause():
                process.stdin.write(b"again\n")
                disturbed = await self._next_line(process)
            process.stdin.close()
            await process.wait()
        self._results["product"] = {
            "cold": _spread(alone["cold"]),
            "warm": _spread(alone["warm"]),
            "beside_listings": _spread(disturbed["warm"]),
        }
        self._results["listing"] = _spread(listings)

    async def release_after_kill(self) -> None:
        pinned = min(_MOST_PINNED_BYTES, os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)
        pinned = 2**24 if self._gpu.simulated else pinned
        found = self._results["release_after_kill"] = []
        for most_bytes, pinned_bytes in ((2**30, 0), (2**62, 0), (2**62, pinned)):
            async with self.program("fill", most_bytes, pinned_bytes) as (process, said):
                sizes = {"size_bytes": said["filled_bytes"], "pinned_bytes": pinned_bytes}
                found.append(sizes | await self._kill_and_watch(process))

    async def kill_in_mid_kernel(self) -> None:
        self._driver.vitals(self._gpu.index)  # which begins to listen for Xids
        async with self.program("compute") as (process, _):
            await self._kill_and_watch(process)
        await asyncio.sleep(_AFTER_KILL_SECONDS)
        utilization_pct, xids = self._sample().utilization_pct, self._driver.vitals(self._gpu.index).xids
        self._results["after_kill_in_mid_kernel"] = {"utilization_pct": utilization_pct, "xids": xids}

    async def files_of_a_context(self) -> None:
        async with self.program("list_new_files") as (process, said):
            await process.wait()
        self._results["files_that_a_context_keeps_open"] = said["files"]

    async def _next_line(self, process: asyncio.subprocess.Process) -> dict[str, Any]:
        assert process.stdout
        line = b""
        with suppress(TimeoutError):
            line = await asyncio.wait_for(process.stdout.readline(), _PROGRAM_SECONDS)
        said: dict[str, Any] = json.loads(line or '{"error": "it died or hangs"}')
        if "error" in said:
            raise SubletError(f"a test program failed: {said['error']}")
        return said

    def _sample(self) -> Sample:
        return self._driver.sample(self._gpu.index, False)

    def _timed_sample(self) -> tuple[float, Sample]:
        began = time.perf_counter()
        sample = self._sample()
        return time.perf_counter() - began, sample

    @contextmanager
    def _sampling_without_pause(self) -> Iterator[None]:
        done = threading.Event()

        def sample() -> None:
            while not done.wait(0.001):
                self._sample()

        (thread := threading.Thread(target=sample)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    async def _kill_and_watch(self, process: asyncio.subprocess.Process) -> dict[str, float | None]:
        """Time what follows SIGKILL. A time is None if that did not happen within the wait."""
        times: dict[str, float | None] = dict.fromkeys(
            ["exited_seconds", "unlisted_seconds", "memory_free_seconds"]
        )
        slowest, began = 0.0, time.perf_counter()
        process.kill()
        while None in times.values() and time.perf_counter() - began < _PROGRAM_SECONDS:
            await asyncio.sleep(0.005)
            seconds, sample = await asyncio.to_thread(self._timed_sample)
            others = [it for it in sample.processes or () if it.pid != process.pid]
            unlisted_bytes = (sample.memory_used_bytes or 0) - sum(it.memory_bytes or 0 for it in others)
            happened = (
                process.returncode is not None,
                len(others) == len(sample.processes or ()),
                unlisted_bytes <= self._unexplained_bytes,
            )
            for name, has in zip(times, happened, strict=True):
                times[name] = times[name] or (time.perf_counter() - began if has else None)
            slowest = max(slowest, seconds)
        return times | {"slowest_listing_seconds": slowest}
