"""The sensor process. It feeds polls to the idle clocks and health tracker, and tells the executor and the fleet."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace
from prometheus_client import REGISTRY

from sublet.bus.connection import Bus
from sublet.bus.reconnect import stay_connected
from sublet.config.schema import Config
from sublet.contracts.base import encode
from sublet.contracts.gpus import Gpu
from sublet.contracts.health_api import GpuUse
from sublet.contracts.sensor_link import Holds, ToSensor
from sublet.daemon.main import Context
from sublet.errors import SubletError
from sublet.host import paths, processes, unix_sockets
from sublet.host.event_loop import first_of, in_thread, now, pause
from sublet.host.line_socket import LineSocket
from sublet.owner import markers
from sublet_sensor import own_gpus
from sublet_sensor.driver_stall import DriverStall
from sublet_sensor.drivers.interface import Driver, Sample
from sublet_sensor.drivers.poller import DETACHED, Poll, Poller
from sublet_sensor.events import Events
from sublet_sensor.health import thresholds
from sublet_sensor.health.node_health import HealthTracker
from sublet_sensor.health.pulse_schedule import PulseSchedule
from sublet_sensor.health.saved_health import SavedHealth
from sublet_sensor.idle import IdleClock
from sublet_sensor.publisher import Publisher
from sublet_sensor.routes import Routes
from sublet_sensor.telemetry import GpuCollector

log = logging.getLogger(__name__)

# A poll reads the memory in use. `LastListing` decides whether it lists the processes too.
_POLL_RETURNING_SECONDS = 0.02
_POLL_LEASED_SECONDS = 0.1
_POLL_IDLE_SECONDS = 0.5
_POLL_BUSY_SECONDS = 1.0
# The fleet hears of a change this much later than the executor, so as not to compete with a hand-back.
_PUBLISH_DELAY_SECONDS = 0.005
_PUBLISH_EVERY_SECONDS = 0.05
_OPEN_SECONDS = 60
_SAVE_SECONDS = 2
_CRASH_MARKER_SECONDS = 10
_REDIAL_SECONDS = 0.05
_SIGN_OFF_SECONDS = 0.3

_decode = msgspec.json.Decoder(ToSensor).decode


def health_thresholds(config: Config) -> thresholds.Thresholds:
    given = asdict(config.health)
    off = (key.removeprefix("check_") for key, on in given.items() if key.startswith("check_") and not on)
    return thresholds.Thresholds(
        enforcing=config.health.mode == "enforce",
        pulses=config.pulses,
        idle_window=config.harvest.idle_window,
        off=frozenset(off),
        **{key: given[key] for key in thresholds.Thresholds.__struct_fields__ if key in given},
    )


class Sensor:
    def __init__(self, config: Config, driver: Driver, count: int) -> None:
        health, name = health_thresholds(config), config.node.name
        self._config = config
        self._folder = config.node.directory
        self._link: LineSocket | None = None
        gpu_kind = markers.SIMULATED if config.node.simulate else markers.REAL
        self._guests_marker = markers.for_guests(markers.key(self._folder), self._folder, gpu_kind)
        self._clocks = [IdleClock(name, index, config.harvest, time.monotonic()) for index in range(count)]
        self._exclude_others()
        self._stall = DriverStall(time.monotonic())
        self._store = SavedHealth(config)
        schedule = PulseSchedule(name, health, os.urandom(4).hex())
        self._tracker = HealthTracker(schedule, health, self._clocks, processes.boot_id(), self._store.saved)
        self.routes = Routes(config, self._tracker, self._store, self.gpus, self._advance, self._use)
        self._publisher = Publisher(name, self.gpus)
        self._events = Events(self._publisher)
        # This empty file exists until the sensor stops cleanly. Its modification time is when the GPUs were
        # last watched, so that time after a crash is not counted as idle.
        self._crash_marker = self._store.folder / "watching"
        with suppress(OSError):
            self._events.sensor_crashed(self.gpus(), self._crash_marker.stat().st_mtime)
        self._poller = Poller(driver, count, config.health.poll, self._on_polls)
        self._quiet = self._poller.per_process = config.harvest.idle_rule == "quiet"
        self._publish_timer: asyncio.TimerHandle | None = None
        self._next_publish_at = 0.0
        self._health_changed = asyncio.Event()

    async def sign_off(self, stopping: asyncio.Event) -> None:
        """On stopping, announce that the GPUs are not watched, so that reports do not count the gap as idle."""
        await stopping.wait()
        self._events.sensor_stopping(self.gpus())
        await self._publisher.all_sent.wait()
        with suppress(OSError):
            await in_thread(self._crash_marker.unlink)

    async def keep_crash_marker(self) -> None:
        """Keep the crash marker fresh, but only once any earlier crash has been announced."""
        await self._publisher.all_sent.wait()
        while True:
            with suppress(OSError):
                await in_thread(self._crash_marker.touch)
            await asyncio.sleep(_CRASH_MARKER_SECONDS)

    def gpus(self) -> tuple[Gpu, ...]:
        moment = time.monotonic()
        return tuple(clock.gpu(moment) for clock in self._clocks)

    def _use(self) -> GpuUse:
        return GpuUse(tuple(clock.load(time.monotonic()) for clock in self._clocks))

    async def session(self, bus: Bus) -> None:
        await first_of(self._publisher.session(bus), self.routes.session(bus))

    async def keep_saved(self) -> None:
        problem = None
        while True:
            await pause(self._health_changed, _SAVE_SECONDS)
            try:
                await self._store.save(self._tracker.kept)
            except SubletError as error:
                if str(error) != problem:
                    log.warning("cannot save the GPUs' health", extra={"error": str(error)})
                problem = str(error)
            else:
                problem = None

    async def talk_to_executor(self) -> None:
        while True:
            try:
                sock = unix_sockets.connect(self._folder, paths.SENSOR_SOCKET, timeout=0)
            except OSError:
                await asyncio.sleep(_REDIAL_SECONDS)
                continue
            closed = asyncio.Event()
            self._link = LineSocket(sock, self._on_line, closed.set)
            await closed.wait()
            self._link = None
            self._tracker.pulse_ended(None, now())
            self._on_holds(None)

    async def notice_hangs(self) -> None:
        """Report on unreadable GPUs from a timer, because a GPU that hangs delivers no poll."""
        while True:
            await asyncio.sleep(_POLL_BUSY_SECONDS)
            stalled = self._stall.check(moment := time.monotonic())
            for index, clock in enumerate(self._clocks):
                if stalled:
                    clock.stalled_at = moment
                if clock.silent(moment):  # its health is forgotten, so read that as soon as it answers
                    self._poller.want_vitals(index)
            self._send_readings(
                gpu.index
                for gpu in self.gpus()
                if stalled or gpu.utilization_pct is None or gpu.state == "unknown"
            )

    def _exclude_others(self) -> None:
        identities, order = [clock.identity for clock in self._clocks], os.environ.get("CUDA_DEVICE_ORDER")
        reasons = own_gpus.exclusions(self._config.node.gpus, identities, order)
        for clock, reason in zip(self._clocks, reasons, strict=True):
            clock.excluded = reason

    def _on_polls(self, polls: list[Poll]) -> None:
        # The executor names a guest before the guest runs. Read that first, or the guest would look like an owner.
        if self._link:
            self._link.catch_up()
        moment = now()
        for poll in polls:
            clock = self._clocks[poll.gpu_index]
            if poll.identity and poll.identity is not clock.identity:
                clock.identify(poll.identity)
                self._exclude_others()
            if isinstance(poll.sample, Sample) and poll.sample.processes is not None:
                self._stall.answered(poll.read_at)
            clock.observe(poll.sample, poll.read_at)
            faults, detached = clock.health.faults, poll.sample == DETACHED
            self._tracker.observe(poll.gpu_index, poll.vitals, moment, lost=poll.lost, detached=detached)
            if clock.health.faults != faults:
                self._health_changed.set()
        checked = [poll.gpu_index for poll in polls if poll.vitals]
        self._send_readings((poll.gpu_index for poll in polls), checked)
        if any(clock.shows_a_guest for clock in self._clocks):
            self._guests_marker.show()
        else:
            self._guests_marker.hide()

    def _on_line(self, line: bytes) -> None:
        if isinstance(message := _decode(line), Holds):
            self._on_holds(message)
        else:
            self._tracker.pulse_ended(message, now())
            self._advance()

    def _on_holds(self, holds: Holds | None) -> None:
        moment = time.monotonic()
        poll_now: list[int] = []
        changed: list[int] = []
        for index, clock in enumerate(self._clocks):
            before = clock.guest
            if clock.hold(holds, moment):
                guest = clock.guest
                if guest and guest.failed:
                    self._poller.want_vitals(index)
                just_exited = guest and guest.phase == "returning" and guest != before
                if just_exited or (clock.offer and not guest):
                    poll_now.append(index)
                else:
                    changed.append(index)
        self._poller.per_process = self._quiet or bool(holds and holds.offered)
        if holds:  # while the executor is away, detached GPUs stay detached
            self._poller.detached = frozenset(n for n, clock in enumerate(self._clocks) if clock.may_detach)
            self._tracker.overruled = frozenset(holds.overruled)
        self._send_readings(changed)
        self._poller.poll_due(at_once=poll_now)

    def _advance(self) -> None:
        changed, start = self._tracker.advance(now())
        if changed:
            self._health_changed.set()
            self._send_readings(changed)
        if start and self._link:
            timeout = math.ceil(self._config.health.pulse_timeout)
            start = replace(start, timeout_seconds=timeout, simulated=bool(self._config.node.simulate))
            self._link.send(encode(start))
        for pulse in self._tracker.schedule.take_finished():
            self._events.pulse_finished(pulse)

    def _send_readings(self, indices: Iterable[int], checked: Collection[int] = ()) -> None:
        moment, lines = time.monotonic(), []
        for index in indices:
            clock = self._clocks[index]
            interval = _poll_interval(clock)
            self._poller.set_interval(index, interval, awaiting_exit=interval == _POLL_RETURNING_SECONDS)
            if clock.guest and clock.guest.failed:
                self._poller.want_vitals(index)
            if reading := clock.reading(len(self._clocks), moment, index in checked):
                lines.append(encode(reading))
        if lines and self._link:
            self._link.send(b"\n".join(lines))
        self._publish_soon()

    def _publish_soon(self) -> None:
        if self._publish_timer is None:
            delay = max(_PUBLISH_DELAY_SECONDS, self._next_publish_at - time.monotonic())
            self._publish_timer = asyncio.get_running_loop().call_later(delay, self._publish)

    def _publish(self) -> None:
        self._advance()
        self._publish_timer, self._next_publish_at = None, time.monotonic() + _PUBLISH_EVERY_SECONDS
        for gpu in self.gpus():
            self._events.gpu_updated(gpu)


def _poll_interval(clock: IdleClock) -> float:
    if guest := clock.guest:
        returning = guest.phase == "returning" and not guest.stuck
        return _POLL_RETURNING_SECONDS if returning else _POLL_LEASED_SECONDS
    return _POLL_BUSY_SECONDS if clock.in_owners_use or clock.excluded else _POLL_IDLE_SECONDS


def driver_for(config: Config) -> Driver:
    node = config.node
    if node.simulate:
        from sublet_sensor.drivers.simulated import Simulated

        return Simulated(Path(node.directory, paths.SIMULATED_DIR), node.name, node.simulate)
    from sublet_sensor.drivers.nvml import Nvml

    return Nvml()


async def open_driver(driver: Driver, seconds: float = _OPEN_SECONDS) -> int:
    try:
        return await asyncio.wait_for(in_thread(driver.open), seconds)
    except TimeoutError:
        raise SubletError(f"the NVIDIA driver did not answer in {seconds:g}s; check nvidia-smi") from None


async def _run(context: Context) -> None:
    config = context.config
    driver = driver_for(config)
    sensor = Sensor(config, driver, await open_driver(driver))
    REGISTRY.register(GpuCollector(sensor.gpus))
    context.ready()
    await first_of(
        sensor.talk_to_executor(),
        sensor.notice_hangs(),
        sensor.keep_saved(),
        sensor.keep_crash_marker(),
        sensor.routes.listener.keep_in_place(),
        stay_connected(context.credentials, f"sensor {config.node.name}", sensor.session),
        sensor.sign_off(context.stopping),
    )


async def serve(context: Context) -> None:
    async def stop_deadline() -> None:
        await context.stopping.wait()
        await asyncio.sleep(_SIGN_OFF_SECONDS)

    await first_of(_run(context), stop_deadline())
