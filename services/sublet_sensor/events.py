"""Turns changes in GPUs into fleet reports, events, log lines and metrics, and leaves out repeats."""

import logging
import time
from collections.abc import Iterable

from msgspec.structs import replace

from sublet.contracts.gpus import Gpu
from sublet.contracts.health import Fault, Pulse
from sublet_sensor import telemetry
from sublet_sensor.publisher import Publisher

log = logging.getLogger(__name__)


class Events:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._started_at = time.time()
        self._reported: dict[int, tuple[object, ...]] = {}
        self._states: dict[int, str] = {}
        self._faults: dict[int, tuple[Fault, ...]] = {}

    def gpu_updated(self, gpu: Gpu) -> None:
        # An idle GPU's reason is a countdown. It counts as a change only when the countdown restarts.
        counting = gpu.state == "idle" and gpu.lendable_in_seconds
        reason = round(time.monotonic() - (gpu.idle_seconds or 0)) if counting else gpu.reason
        faults, last_pulse = gpu.health.faults, gpu.health.last_pulse
        summary = (
            gpu.state,
            reason,
            gpu.lease_id,
            gpu.lendable_in_seconds is None,
            faults,
            last_pulse,
            gpu.cuda_hold,
        )
        if self._reported.get(gpu.index) == summary:
            return
        self._reported[gpu.index] = summary
        self._publisher.report_soon()
        self._report_faults(gpu)
        pulsing = gpu.state == "leased" and gpu.job_id is None
        withheld = gpu.idle_seconds is not None and gpu.lendable_in_seconds is None
        if pulsing or withheld:  # the owner has neither come nor gone
            return
        state = gpu.unlent_state
        if self._states.get(gpu.index, "unknown") != state:
            self._states[gpu.index] = state
            self._publisher.announce("busy" if gpu.idle_seconds is None else "idle", gpu)
            log.info("gpu changed", extra={"gpu": gpu.index, "state": state, "reason": gpu.reason})

    def sensor_stopping(self, gpus: Iterable[Gpu]) -> None:
        for gpu in gpus:
            unwatched = replace(gpu, idle_seconds=None, lendable_in_seconds=None)
            self.gpu_updated(replace(unwatched, state="unknown", reason="the sensor has stopped"))

    def sensor_crashed(self, gpus: Iterable[Gpu], last_watched_at: float) -> None:
        for gpu in gpus:
            unwatched = replace(gpu, reason="the sensor stopped without warning")
            self._publisher.announce("busy", unwatched, last_watched_at)

    def pulse_finished(self, pulse: Pulse) -> None:
        self._publisher.announce("pulse", pulse)
        telemetry.note_pulse(pulse)
        for gpu in pulse.gpus:
            log.info("pulse", extra={"gpu": gpu.index, "outcome": gpu.outcome, "detail": gpu.detail})

    def _report_faults(self, gpu: Gpu) -> None:
        before, faults = self._faults.get(gpu.index, ()), gpu.health.faults
        if faults == before:
            return
        self._faults[gpu.index] = faults
        self._publisher.announce("quarantine", gpu)
        for fault in faults:
            if fault.since >= self._started_at and all(it.check != fault.check for it in before):
                telemetry.note_fault(fault)
        texts, quarantined = [it.text for it in faults], bool(gpu.health.quarantine)
        fields = {"gpu": gpu.index, "faults": texts, "quarantined": quarantined}
        log.log(logging.WARNING if faults else logging.INFO, "health changed", extra=fields)
