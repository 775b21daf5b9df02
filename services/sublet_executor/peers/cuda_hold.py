"""The executor's end of the CUDA hold: it keeps the hold process running and its link in place, and tests that both work."""

import asyncio
import getpass
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from sublet.config.schema import Config
from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.contracts.gpus import HoldCoverage
from sublet.host import paths
from sublet.host.event_loop import first_of, in_thread
from sublet.host.line_socket import LineSocket
from sublet_executor import light_python
from sublet_executor.core.cuda_hold import Opener
from sublet_executor.hold.link import Link
from sublet_executor.peers.hold_claims import HoldClaims

log = logging.getLogger(__name__)

_FIRST_RESTART_SECONDS, _SLOWEST_RESTART_SECONDS = 0.05, 10.0
_CHECK_LINK_SECONDS = 2.0
_TRIAL_SECONDS = 30.0
_REMOVE_SECONDS = 2.0
_LOAD_CUDA = "import ctypes; cuda = ctypes.CDLL('libcuda.so.1')"
_START_CUDA = f"{_LOAD_CUDA}; cuda.cuInit(0)"
_START_NVML = (
    "import ctypes; nvml = ctypes.CDLL('libnvidia-ml.so.1'); nvml.nvmlInitWithFlags(0); "
    "nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(ctypes.c_void_p()))"
)
_START_SIMULATED = "import os, sys; os.open(sys.argv[1], os.O_RDONLY)"
_OFF = HoldCoverage(problem="harvest.cuda_hold is off")


class _Status(msgspec.Struct):
    ready: bool = False
    error: str = ""


class CudaHold:
    """`helpers` is kept up to date with the PIDs of the processes that this starts, which are no guests."""

    def __init__(
        self,
        config: Config,
        for_all_users: bool,
        claims: HoldClaims,
        helpers: set[int],
        on_coverage: Callable[[HoldCoverage], None],
    ) -> None:
        self._config = config
        self._claims = claims
        self._helpers = helpers
        self._on_coverage = on_coverage
        self._for_all_users = os.geteuid() == 0 and for_all_users
        self._link = None if config.node.simulate else Link(config.node.directory, self._for_all_users)
        self._linked = False
        self._path = self._link.target if self._link else os.path.join(config.node.directory, paths.HOLD_FILE)
        self._coverage: HoldCoverage | None = None
        self._trial: subprocess.Popen[bytes] | None = None
        self._trial_was_held = False

    async def keep_running(self) -> None:
        harvest, delay = self._config.harvest, _FIRST_RESTART_SECONDS
        if harvest.cuda_hold == "off" and harvest.allow_exec:
            self._report(_OFF)
        if harvest.cuda_hold == "off" or not harvest.allow_exec:
            return await asyncio.Future()
        loop = asyncio.get_running_loop()
        while True:
            began = loop.time()
            try:
                problem = await self._run_process()
            except OSError as error:
                problem = f"cannot set it up: {error}"
            self._report(HoldCoverage(problem=problem[:MAX_TEXT_CHARACTERS]))
            delay = _FIRST_RESTART_SECONDS if loop.time() - began > _SLOWEST_RESTART_SECONDS else delay
            await asyncio.sleep(delay)
            delay = min(2 * delay, _SLOWEST_RESTART_SECONDS)

    async def close(self) -> None:
        if self._link and self._linked:
            with suppress(OSError):
                await asyncio.wait_for(in_thread(self._link.remove), _REMOVE_SECONDS)

    def _report(self, coverage: HoldCoverage) -> None:
        if coverage != self._coverage:
            self._coverage = coverage
            failed = coverage.problem and coverage is not _OFF
            log.log(
                logging.WARNING if failed else logging.INFO,
                "CUDA hold",
                extra=msgspec.structs.asdict(coverage),
            )
            self._on_coverage(coverage)

    async def _run_process(self) -> str:
        """Run one hold process until it ends, and return why it did."""
        if self._link and not self._linked and await self._run_trial(_LOAD_CUDA):
            return "the node cannot load libcuda.so.1; install the whole of NVIDIA's driver"
        ready, ended, problem = (
            asyncio.Event(),
            asyncio.Event(),
            "its process ended, and is being started again",
        )

        def on_line(line: bytes) -> None:
            nonlocal problem
            if line.startswith(b'{"number"'):
                self._on_opener(msgspec.json.decode(line, type=Opener), link)
            elif (status := msgspec.json.decode(line, type=_Status)).ready:
                ready.set()
            else:
                problem = status.error

        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [
                *light_python.command("sublet_executor.hold.main"),
                self._path,
                self._config.node.directory,
            ]
            process = self._start(command, stdin=theirs.fileno())
            theirs.close()
            link = LineSocket(ours, on_line, ended.set)
            try:
                await first_of(ended.wait(), self._test_and_keep_link(ready))
            finally:
                link.close()  # at which the hold process exits, once nobody waits for a guest to go
                in_thread(process.wait).add_done_callback(lambda _: self._helpers.discard(process.pid))
        return problem

    def _on_opener(self, opener: Opener, link: LineSocket) -> None:
        if self._trial and opener.pid == self._trial.pid:
            self._trial_was_held = True
            self._trial.kill()  # before it reaches the driver
        self._claims.hold(opener, link.send)

    async def _test_and_keep_link(self, ready: asyncio.Event) -> None:
        await ready.wait()
        if self._link:
            self._linked = True
            await in_thread(self._link.make)
        self._report(await self._test())
        while self._link:
            await asyncio.sleep(_CHECK_LINK_SECONDS)
            await in_thread(self._link.make)
        await asyncio.Future()

    async def _test(self) -> HoldCoverage:
        """That `cuInit` reads the folder of profiles is only what drivers have been seen to do, so each node tries it."""
        await self._run_trial(_START_CUDA if self._link else _START_SIMULATED)
        if not self._trial_was_held:
            path = self._link.path if self._link else self._path
            return HoldCoverage(problem=f"this driver's cuInit does not open {path}"[:MAX_TEXT_CHARACTERS])
        covers = "programs that use its simulated GPUs"
        if self._link:
            await self._run_trial(_START_NVML)
            self._claims.nvml_starts_cuda = self._trial_was_held
            covers = f"the programs of {'all users' if self._for_all_users else _user_name()}"
            if not await in_thread(self._link.is_seen_from_the_host):
                covers += " in the node's own container"
        if self._config.harvest.cuda_hold == "named":
            covers += ", if they set CUDA_VISIBLE_DEVICES"
        elif self._claims.nvml_starts_cuda:
            covers += ", if they set CUDA_VISIBLE_DEVICES or do not use NVML"
        return HoldCoverage(covers=covers, link=self._link.path[:MAX_TEXT_CHARACTERS] if self._link else None)

    async def _run_trial(self, code: str) -> int | None:
        """Run a line of Python that sees no GPU, and return its exit code. None if it hangs."""
        self._trial_was_held = False
        trial = self._trial = self._start(
            [sys.executable, "-I", "-S", "-c", code, self._path], subprocess.DEVNULL
        )
        exited = in_thread(trial.wait)
        exited.add_done_callback(lambda _: self._helpers.discard(trial.pid))
        try:
            await asyncio.wait([exited], timeout=_TRIAL_SECONDS)
            return trial.returncode
        finally:
            trial.kill()
            self._trial = None

    def _start(self, command: list[str], stdin: int) -> subprocess.Popen[bytes]:
        errors = subprocess.DEVNULL if stdin == subprocess.DEVNULL else None
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        process = subprocess.Popen(command, stdin=stdin, stdout=subprocess.DEVNULL, stderr=errors, env=env)
        self._helpers.add(process.pid)
        return process


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may have no name for its UID
        return f"UID {os.getuid()}"
