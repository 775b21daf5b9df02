"""The sensor's shell: looks go into the idle clocks, and what they say goes to the executor and the fleet."""

import asyncio
import concurrent.futures
import logging
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from sublet import paths, sockets
from sublet.bus.session import stay_connected
from sublet.config import Config
from sublet.contracts.base import encode
from sublet.contracts.gpus import Gpu
from sublet.contracts.node import Holds
from sublet.errors import SubletError
from sublet.link import Link
from sublet.owner.lockfile import GuestMark
from sublet.service import Context, first_of
from sublet_sensor import metrics
from sublet_sensor.idle import IdleClock, Rules
from sublet_sensor.poller import Look, Poller
from sublet_sensor.publisher import Publisher
from sublet_sensor.samples import Driver

log = logging.getLogger(__name__)

# Listing processes takes the driver's global lock, so only a leased GPU is polled often.
_POLL_RETURNING_SECONDS = 0.02
_POLL_LEASED_SECONDS = 0.1
_POLL_IDLE_SECONDS = 0.5
_POLL_BUSY_SECONDS = 1.0
# The fleet hears of a change this much later than the executor, so as not to compete with a hand-back.
_SHOW_DELAY_SECONDS = 0.005
_OPEN_SECONDS = 60
_REDIAL_SECONDS = 0.05

_decode_holds = msgspec.json.Decoder(Holds).decode


class Sensor:
    def __init__(self, config: Config, driver: Driver, count: int) -> None:
        harvest = config.harvest
        rules = Rules(
            idle_utilization_pct=harvest.idle_utilization_pct,
            idle_window_seconds=harvest.idle_window,
            unexplained_memory_bytes=harvest.unexplained_memory,
            display_programs=harvest.display_programs,
            display_memory_bytes=harvest.display_memory,
            quiet=harvest.idle_rule == "quiet",
            headroom_bytes=harvest.quiet_headroom,
            lend_exclusive=harvest.lend_exclusive,
            lend_in_pid_namespace=harvest.lend_in_pid_namespace,
        )
        self._folder = config.node.directory
        self._link: Link | None = None
        self._guest_mark = GuestMark(self._folder)
        self._clocks = [IdleClock(config.node.name, index, rules, time.monotonic()) for index in range(count)]
        self._shown: dict[int, tuple[object, ...]] = {}
        self._announced: dict[int, str] = {}
        self.publisher = Publisher(config.node.name, self.gpus)
        self._poller = Poller(driver, count, self._on_looks)
        self._quiet = self._poller.per_process = rules.quiet
        self._show_timer: asyncio.TimerHandle | None = None

    def gpus(self) -> tuple[Gpu, ...]:
        now = time.monotonic()
        return tuple(clock.gpu(now) for clock in self._clocks)

    async def talk_to_executor(self) -> None:
        while True:
            try:
                sock = sockets.connect(self._folder, paths.SENSOR_SOCKET, timeout=0)
            except OSError:
                await asyncio.sleep(_REDIAL_SECONDS)
                continue
            closed = asyncio.Event()
            self._link = Link(sock, lambda line: self._on_holds(_decode_holds(line)), closed.set)
            await closed.wait()
            self._link = None
            self._on_holds(None)

    async def notice_hangs(self) -> None:
        """A GPU that hangs delivers nothing, so its change of state has to be looked for."""
        while True:
            await asyncio.sleep(_POLL_BUSY_SECONDS)
            self._tell(gpu.index for gpu in self.gpus() if gpu.state == "unknown")

    def _on_looks(self, looks: list[Look]) -> None:
        # The executor names a guest before the guest runs. Hear that before judging what was seen.
        if self._link:
            self._link.catch_up()
        for look in looks:
            clock = self._clocks[look.gpu_index]
            clock.identify(look.identity or clock.identity)
            clock.observe(look.sample, look.read_at)
        self._tell(look.gpu_index for look in looks)
        self._guest_mark.show(any(clock.shows_a_guest for clock in self._clocks))

    def _on_holds(self, holds: Holds | None) -> None:
        now = time.monotonic()
        look_now: list[int] = []
        changed: list[int] = []
        for index, clock in enumerate(self._clocks):
            before = clock.guest
            if clock.hold(holds, now):
                guest = clock.guest
                gone = guest and guest.phase == "returning" and guest != before
                (look_now if gone or (clock.offer and not guest) else changed).append(index)
        self._poller.per_process = self._quiet or bool(holds and holds.offered)
        if holds:  # while the executor is away, what was let go stays so
            self._poller.detached = frozenset(n for n, clock in enumerate(self._clocks) if clock.may_detach)
        self._tell(changed)
        self._poller.ask(at_once=look_now)

    def _tell(self, indices: Iterable[int]) -> None:
        now, lines = time.monotonic(), []
        for index in indices:
            clock = self._clocks[index]
            self._poller.pace(index, _poll_interval(clock))
            if reading := clock.reading(len(self._clocks), now):
                lines.append(encode(reading))
        if lines and self._link:
            self._link.send(b"\n".join(lines))
        self._show_soon()

    def _show_soon(self) -> None:
        if self._show_timer is None:
            self._show_timer = asyncio.get_running_loop().call_later(_SHOW_DELAY_SECONDS, self._show_all)

    def _show_all(self) -> None:
        self._show_timer = None
        for gpu in self.gpus():
            self._show(gpu)

    def _show(self, gpu: Gpu) -> None:
        # The reason of an idle GPU is a countdown. Only a countdown that starts again is news.
        began = round(time.monotonic() - (gpu.idle_seconds or 0))
        shown = (gpu.state, began if gpu.state == "idle" else gpu.reason, gpu.lease_id)
        if self._shown.get(gpu.index) == shown:
            return
        self._shown[gpu.index] = shown
        self.publisher.report_soon()
        state = "harvestable" if gpu.state == "leased" else gpu.state
        if self._announced.get(gpu.index, "unknown") != state:
            self._announced[gpu.index] = state
            self.publisher.announce("busy" if gpu.idle_seconds is None else "idle", gpu)
            log.info("gpu changed", extra={"gpu": gpu.index, "state": state, "reason": gpu.reason})


def _poll_interval(clock: IdleClock) -> float:
    if guest := clock.guest:
        return (
            _POLL_RETURNING_SECONDS
            if guest.phase == "returning" and not guest.stuck
            else _POLL_LEASED_SECONDS
        )
    return _POLL_BUSY_SECONDS if clock.in_owners_use else _POLL_IDLE_SECONDS


def _driver(config: Config) -> Driver:
    node = config.node
    if node.simulate:
        from sublet_sensor.simulated import Simulated

        return Simulated(Path(node.directory, paths.SIMULATED_DIR), node.name, node.simulate)
    from sublet_sensor.nvml import Nvml

    return Nvml()


async def open_driver(driver: Driver, seconds: float = _OPEN_SECONDS) -> int:
    """In a daemon thread, since a call that hangs in an executor's thread would block the exit."""
    count: concurrent.futures.Future[int] = concurrent.futures.Future()
    count.set_running_or_notify_cancel()

    def work() -> None:
        try:
            count.set_result(driver.open())
        except Exception as error:
            count.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(count), seconds)
    except TimeoutError:
        raise SubletError(f"the NVIDIA driver did not answer in {seconds:g}s; check nvidia-smi") from None


async def _sense(context: Context) -> None:
    config = context.config
    driver = _driver(config)
    sensor = Sensor(config, driver, await open_driver(driver))
    metrics.export(sensor.gpus)
    context.ready()
    await first_of(
        sensor.talk_to_executor(),
        sensor.notice_hangs(),
        stay_connected(context.credentials, f"sensor {config.node.name}", sensor.publisher.session),
    )


async def serve(context: Context) -> None:
    await first_of(_sense(context), context.stopping.wait())
