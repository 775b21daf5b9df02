"""The demo's script. It drives a real cluster through the public client, and reports what it measures."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

from sublet import AsyncClient, Gpu, Job, SubletError, console
from sublet.contracts.jobs import LogChunk
from sublet.host import paths, processes
from sublet.host.event_loop import first_of
from sublet.units import format_duration
from sublet_cli.demo.screen import Screen
from sublet_supervisor.broker import nats_binary

_SUBLET = (sys.executable, "-P", "-m", "sublet_cli")
_LEARNING_RATES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.01)
_OWNERS_GPU = 1
_STEP_SECONDS = 40


@asynccontextmanager
async def _running(*arguments: str) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(
        *_SUBLET,
        *arguments,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=processes.stop_with_parent,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


class Story:
    def __init__(self, client: AsyncClient, screen: Screen) -> None:
        self._client = client
        self._screen = screen
        self._gpus: list[Gpu] = []
        self._jobs: list[Job] = []
        self._progress: dict[str, str] = {}

    async def play(self) -> list[str]:
        """Run the demo, and return the lines of its summary."""
        say = self._screen.say
        await self._until(lambda: all(gpu.state == "harvestable" for gpu in self._gpus))
        say(f"Found {len(self._gpus)} idle GPUs, and watched them for the idle window.")
        say(f"A researcher submits a sweep of {len(_LEARNING_RATES)} learning rates.")
        work = [sys.executable, "-P", "-m", "sublet_cli.demo.work"]
        async with asyncio.TaskGroup() as readers:
            for rate in _LEARNING_RATES:
                job_id = await self._client.submit([*work, str(rate)], name=f"lr={rate}")
                readers.create_task(self._follow_progress(job_id))
            await self._until(lambda: self._epoch() >= 20)
            evicted_id = self._gpus[_OWNERS_GPU].job_id
            say(f"The owner of GPU {_OWNERS_GPU} starts a program that knows nothing of Sublet.", "magenta")
            async with _running(
                "occupy", "--gpu", str(_OWNERS_GPU), "--memory", "70GiB", "--", "sleep", "60"
            ):
                await self._until(lambda: self._job(evicted_id).attempts[0].handback_seconds is not None)
                first = self._job(evicted_id).attempts[0]
                if first.owner_signal != "cuda_init":
                    raise SubletError(
                        "the CUDA hold did not catch the demo's owner; see: sublet selftest --simulate 2"
                    )
                handback = format_duration(first.handback_seconds or 0)
                say(f"Handed back in {handback}, while the program waited for CUDA to start.", "bold green")
                await self._until(lambda: len(self._job(evicted_id).attempts) > 1)
                gpu = self._job(evicted_id).attempts[-1].gpus[0]
                say(f"Job {evicted_id} kept its place, and starts again on GPU {gpu}.")
                await self._until(lambda: all(job.finished for job in self._jobs))
        await self._until(lambda: not any(gpu.job_id for gpu in self._gpus))
        say("The sweep is done.")
        return self._summary(self._job(evicted_id), handback)

    def _job(self, job_id: str | None) -> Job:
        return next(job for job in self._jobs if job.id == job_id)

    def _epoch(self) -> int:
        """How far the guest on the owner's GPU has got."""
        line = self._progress.get(self._gpus[_OWNERS_GPU].job_id or "", "epoch 0/")
        return int(line.removeprefix("epoch ").partition("/")[0])

    def _summary(self, evicted: Job, handback: str) -> list[str]:
        if failed := [job for job in self._jobs if job.state != "succeeded"]:
            raise SubletError(f"the demo's job {failed[0].id} {failed[0].state}: {failed[0].reason}")
        attempts = [attempt for job in self._jobs for attempt in job.attempts]
        seconds = {
            status: sum((it.ended_at or 0) - (it.started_at or 0) for it in attempts if it.status == status)
            for status in ("released", "preempted")
        }
        losses = {job.name: float(self._progress[job.id].split()[-1]) for job in self._jobs}
        best = min(losses, key=lambda name: losses[name])
        first, last = evicted.attempts[0].gpus[0], evicted.attempts[-1].gpus[0]
        return [
            f"Jobs       {len(self._jobs)} succeeded; the best was {best}, with loss {losses[best]}",
            f"Evicted    job {evicted.id}, from GPU {first}; it finished on GPU {last}",
            f"Hand-back  {handback}; a real driver adds 0.4 s or more to free the memory",
            f"GPU time   {format_duration(seconds['released'])} put to use, "
            f"{format_duration(seconds['preempted'])} lost to the eviction",
        ]

    async def _follow_progress(self, job_id: str) -> None:
        async with aclosing(self._client.watch(job_id)) as updates:
            async for item in updates:
                if isinstance(item, LogChunk) and item.stream == "stdout":
                    for line in item.text.splitlines():
                        if line.startswith("epoch "):
                            self._progress[job_id] = line

    async def _until(self, happened: Callable[[], bool]) -> None:
        try:
            async with asyncio.timeout(_STEP_SECONDS) as limit:
                progress = dict(self._progress)
                while True:
                    if progress != self._progress:
                        progress = dict(self._progress)
                        limit.reschedule(asyncio.get_running_loop().time() + _STEP_SECONDS)
                    self._gpus, self._jobs = await self._client.gpus(), await self._client.jobs()
                    self._screen.draw(self._gpus, self._jobs, self._progress)
                    if happened():
                        return
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise SubletError(
                f"the demo made no progress for {_STEP_SECONDS}s; is the machine overloaded?"
            ) from None


async def _play(screen: Screen, state: str) -> None:
    async with _running("up", "--simulate", "4") as cluster, AsyncClient(state=state) as client:
        while not Path(state, paths.CONNECT_FILE).exists():
            if cluster.returncode is not None:
                raise SubletError("the demo's cluster did not start")
            await asyncio.sleep(0.05)
        with screen.live:
            screen.say("Started a broker, a scheduler, a sensor and an executor.")
            summary = await Story(client, screen).play()
    screen.print("" if sys.stdout.isatty() else "\n")
    for line in summary:
        screen.print(line, "bold")
    screen.print("\nThe GPUs were simulated, and nothing is left running.\nNext: sublet up --simulate 4")


async def tell() -> None:
    program = nats_binary.find(may_fetch=True, say=console.note)
    screen = Screen()
    screen.print("Sublet demo. The GPUs are simulated; the services, jobs and timings are real.\n", "bold")
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    with tempfile.TemporaryDirectory(prefix="sublet-demo-") as state:
        # The script depends on the default settings, and on seeing every GPU.
        for name in [name for name in os.environ if name.startswith(("SUBLET_", "CUDA_"))]:
            del os.environ[name]
        os.environ.update(SUBLET_STATE=state, SUBLET_NATS_SERVER=str(program))
        os.environ["SUBLET_GUESTS_CPU_PRIORITY"] = "low"  # by default, guests hardly run on a busy machine
        try:
            await first_of(_play(screen, state), stopping.wait())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
