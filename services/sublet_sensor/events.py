"""Which changes are news, for the fleet's bucket, its events, the log and the metrics."""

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
        self._shown: dict[int, tuple[object, ...]] = {}
        self._states: dict[int, str] = {}
        self._faults: dict[int, tuple[Fault, ...]] = {}

    def of_gpu(self, gpu: Gpu) -> None:
        # The reason of an idle GPU is a countdown. Only a countdown that starts again is news.
        counting = gpu.state == "idle" and gpu.lendable_in_seconds
        reason = round(time.monotonic() - (gpu.idle_seconds or 0)) if counting else gpu.reason
        health = gpu.health
        shown = (
            gpu.state,
            reason,
            gpu.lease_id,
            gpu.lendable_in_seconds is None,
            health.faults,
            health.last_pulse,
        )
        if self._shown.get(gpu.index) == shown:
            return
        self._shown[gpu.index] = shown
        self._publisher.report_soon()
        self._of_faults(gpu)
        pulsing = gpu.state == "leased" and gpu.job_id is None
        if pulsing or (
            gpu.idle_seconds is not None and gpu.lendable_in_seconds is None
        ):  # no change of hands
            return
        state = gpu.unlent_state
        if self._states.get(gpu.index, "unknown") != state:
            self._states[gpu.index] = state
            self._publisher.announce("busy" if gpu.idle_seconds is None else "idle", gpu)
            log.info("gpu changed", extra={"gpu": gpu.index, "state": state, "reason": gpu.reason})

    def of_stop(self, gpus: Iterable[Gpu]) -> None:
        for gpu in gpus:
            unwatched = replace(gpu, idle_seconds=None, lendable_in_seconds=None)
            self.of_gpu(replace(unwatched, state="unknown", reason="the sensor has stopped"))

    def of_crash(self, unread: Iterable[Gpu], last_watched_at: float) -> None:
        for gpu in unread:
            self._publisher.announce(
                "busy", replace(gpu, reason="the sensor stopped without warning"), last_watched_at
            )

    def of_pulse(self, pulse: Pulse) -> None:
        self._publisher.announce("pulse", pulse)
        telemetry.note_pulse(pulse)
        for gpu in pulse.gpus:
            log.info("pulse", extra={"gpu": gpu.index, "outcome": gpu.outcome, "detail": gpu.detail})

    def _of_faults(self, gpu: Gpu) -> None:
        before, faults = self._faults.get(gpu.index, ()), gpu.health.faults
        if faults == before:
            return
        self._faults[gpu.index] = faults
        self._publisher.announce("quarantine", gpu)
        for fault in faults:
            if fault.since >= self._started_at and all(it.check != fault.check for it in before):
                telemetry.note_fault(fault)
        fields = {
            "gpu": gpu.index,
            "faults": [it.text for it in faults],
            "quarantined": bool(gpu.health.quarantine),
        }
        log.log(logging.WARNING if faults else logging.INFO, "health changed", extra=fields)
