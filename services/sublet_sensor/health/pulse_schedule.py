"""Which of a node's GPUs get a pulse, and when. One pulse runs at a time.

    due or requested -> first process -> (any suspect: second process) -> verdicts

A GPU that is due is not lent until it has had its pulse, so a full queue cannot put one off for ever.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sublet import __version__
from sublet.contracts.base import Now
from sublet.contracts.health import GpuPulse, Pulse, PulseOutcome, Trigger
from sublet.contracts.sensor_link import PulseEnded, StartPulse
from sublet_sensor.drivers.interface import Identity
from sublet_sensor.health.gpu_health import GpuHealth
from sublet_sensor.health.pulse_checks import PulseChecks
from sublet_sensor.health.thresholds import Thresholds
from sublet_sensor.idle import Availability
from sublet_sensor.pulse import protocol
from sublet_sensor.pulse.protocol import Measurements

# A requested pulse does not wait for the idle window, only for this long after the last sign of an owner.
_REQUEST_QUIET_SECONDS = 2.0
# How long a pulse waits for GPUs that are nearly free, as when the last process's memory is still leaving.
_SETTLE_SECONDS = 5.0
_TOGETHER_SECONDS = 1.5
_ANSWERS_KEPT = 16


class PulseCandidate(NamedTuple):
    """A GPU that a pulse might use, as it is now."""

    gpu_index: int
    identity: Identity
    record: GpuHealth
    availability: Availability


# By UUID.
Candidates = Mapping[str, PulseCandidate]


class _PulseRequest(Struct):
    trigger: Trigger
    runs: int
    uuids: tuple[str, ...]
    waiting_since: float
    request_id: str | None = None
    # The GPUs that the first process ran on, and what it found.
    taken: tuple[str, ...] = ()
    first: Measurements | None = None
    lease_id: str | None = None
    # The result of each GPU that was left out, which says why.
    left_out: dict[str, GpuPulse] = {}


def _blank_result(candidate: PulseCandidate) -> GpuPulse:
    identity = candidate.identity
    return GpuPulse(
        index=candidate.gpu_index,
        uuid=identity.uuid,
        model=identity.model,
        simulated=identity.simulated,
        pci_bus_id=identity.pci_bus_id,
        serial=identity.serial,
        vbios=identity.vbios,
        vitals=candidate.record.vitals,
        outcome="could_not_run",
    )


class PulseSchedule:
    def __init__(self, node: str, rules: Thresholds, start_id: str) -> None:
        # Finished pulses, by the id of their request.
        self.answers: dict[str, Pulse] = {}
        self._node = node
        self._rules = rules
        self._start_id = start_id
        self._started = 0
        self._current: _PulseRequest | None = None
        self._requests: dict[str, _PulseRequest] = {}
        self._finished: list[Pulse] = []
        self._due_since: float | None = None

    def wants(self, uuid: str) -> bool:
        """Whether a pulse is using this GPU, or is about to."""
        request = self._current
        return request is not None and uuid in (request.taken or request.uuids)

    def request(self, request_id: str, uuids: Iterable[str], runs: int | None, now: Now) -> None:
        under_way = self._current is not None and self._current.request_id == request_id
        if not (under_way or request_id in self.answers or request_id in self._requests):
            runs = runs or self._rules.runs
            self._requests[request_id] = _PulseRequest("request", runs, tuple(uuids), now.clock, request_id)

    def take_finished(self) -> list[Pulse]:
        finished, self._finished = self._finished, []
        return finished

    def next(self, candidates: Candidates, now: Now) -> StartPulse | None:
        """The pulse process to start now, if there is one."""
        request = self._current = self._current or self._next_request(candidates, now)
        if request is None or request.lease_id:
            return None
        quiet = min(self._rules.idle_window, _REQUEST_QUIET_SECONDS)
        wanted = [candidates[uuid] for uuid in request.taken or request.uuids if uuid in candidates]
        sound = [it for it in wanted if not it.record.blocking_fault]
        ready = [
            it for it in sound if it.availability.allows(0 if it.availability.owner_never_seen else quiet)
        ]
        nearly = any(it.availability.nearly_free and it not in ready for it in sound)
        if nearly and now.clock - request.waiting_since < _SETTLE_SECONDS:
            return None
        if request.first is None:
            # A GPU that has failed before goes last, so that the others have been measured if it hangs.
            ready.sort(key=lambda it: bool(it.record.status(now).faults))
            request.taken = tuple(it.identity.uuid for it in ready)
            request.left_out = {it.identity.uuid: _left_out(it, now) for it in wanted if it not in ready}
        elif hung := [it.identity.uuid for it in wanted if it.availability.hung]:
            # A second process cannot use these GPUs, and none is needed to show that the first has hung.
            why = "the pulse hung on this GPU, and its process will not die"
            failed = {uuid: why for uuid in hung if uuid in request.first.failed}
            found = Measurements(failed=failed, stopped="it hung", disturbed=True)
            self._finish(request, found, candidates, now)
            return None
        if not ready:
            found = Measurements(stopped="its GPUs were taken", disturbed=True)
            self._finish(request, found, candidates, now)
            return None
        self._started += 1
        request.lease_id = f"pulse_{self._start_id}_{self._started}"
        return StartPulse(
            lease_id=request.lease_id,
            gpus=tuple(it.identity.uuid for it in ready),
            runs=request.runs if request.first is None else 2 * request.runs,
            copies="copy" not in self._rules.off,
            decided_at=now.clock,
        )

    def ended(self, ended: PulseEnded | None, candidates: Candidates, now: Now) -> None:
        """Take the end of the pulse's process. None means that the executor has gone."""
        request = self._current
        if request is None or request.lease_id is None or (ended and ended.lease_id != request.lease_id):
            return
        lost = PulseEnded(lease_id=request.lease_id, reason="lost", detail="the node's executor stopped")
        found = protocol.read(ended or lost)
        for uuid in found.tried.keys() & candidates.keys():
            candidates[uuid].record.record_cuda_start(found.tried[uuid])
        if request.first is None and self._checks(candidates).suspects(found):
            request.first, request.lease_id, request.waiting_since = found, None, now.clock
        else:
            self._finish(request, found, candidates, now)

    def _next_request(self, candidates: Candidates, now: Now) -> _PulseRequest | None:
        if self._requests:
            return replace(self._requests.pop(next(iter(self._requests))), waiting_since=now.clock)
        window = self._rules.idle_window
        due = {uuid: trigger for uuid, it in candidates.items() if (trigger := it.record.due(now))}
        # After a join or a boot, a GPU that no owner has used yet skips the window, to be tested before one comes.
        free = set()
        for uuid, it in candidates.items():
            early = it.availability.owner_never_seen and due.get(uuid) in ("join", "boot")
            excluded = it.record.blocking_fault or it.availability.drained
            if not excluded and it.availability.allows(0 if early else window):
                free.add(uuid)
        if free.isdisjoint(due):
            self._due_since = None
            return None
        # GPUs that become free at about the same time are pulsed together, since a copy needs two.
        self._due_since = self._due_since or now.clock
        waiting = (candidates[uuid].availability for uuid in due.keys() - free)
        coming = any(it.allows_soon(window, _TOGETHER_SECONDS) for it in waiting)
        if coming and now.clock - self._due_since < _TOGETHER_SECONDS:
            return None
        self._due_since = None
        trigger = next(trigger for uuid, trigger in due.items() if uuid in free)
        uuids = [
            uuid
            for uuid, it in candidates.items()
            if uuid in free and (uuid in due or _joins_pulse(it.record, free.intersection(due), now))
        ]
        for uuid in free.intersection(due):
            for peer in set(candidates[uuid].record.awaited_peers).intersection(candidates):
                if peer not in free:
                    candidates[peer].record.owe_pulse()
                elif peer not in uuids:
                    uuids.append(peer)
        return _PulseRequest(trigger, self._rules.runs, tuple(uuids), waiting_since=now.clock)

    def _checks(self, candidates: Candidates) -> PulseChecks:
        return PulseChecks(self._rules, {uuid: it.record.baselines for uuid, it in candidates.items()})

    def _finish(self, request: _PulseRequest, last: Measurements, candidates: Candidates, now: Now) -> None:
        checks, results = self._checks(candidates), list(request.left_out.values())
        first, second = (last, None) if request.first is None else (request.first, last)
        for candidate in (candidates[uuid] for uuid in request.taken if uuid in candidates):
            results.append(checks.verdict(_blank_result(candidate), first, second))
            # A GPU that was only waiting behind a faulty one may have its next pulse at once.
            disturbed = last.disturbed or bool(last.failed and candidate.identity.uuid not in last.failed)
            if checks.newly_suspect(candidate.identity.uuid, first, second):
                disturbed = True
                candidate.record.owe_pulse()
            candidate.record.record_pulse(results[-1], now, disturbed=disturbed)
        pulse = Pulse(
            node=self._node,
            at=now.wall,
            trigger=request.trigger,
            outcome=_outcome(results),
            sublet_version=__version__,
            gpus=tuple(sorted(results, key=lambda it: it.index)),
        )
        self._current = None
        if request.taken or request.request_id:
            self._finished.append(pulse)
        if request.request_id:
            self.answers[request.request_id] = pulse
            if len(self.answers) > _ANSWERS_KEPT:
                del self.answers[next(iter(self.answers))]


def _joins_pulse(record: GpuHealth, due: set[str], now: Now) -> bool:
    """Whether a GPU that is not due joins a pulse. A sound one does, as a sibling and as an end for copies."""
    # A faulty one joins only to meet a peer that it waits for.
    stays_out = record.status(now).faults and due.isdisjoint(record.awaited_peers)
    return not (stays_out or record.backing_off(now))


def _left_out(candidate: PulseCandidate, now: Now) -> GpuPulse:
    blank = _blank_result(candidate)
    if found := candidate.record.blocking_fault:
        faults = candidate.record.status(now).faults
        return replace(blank, outcome="failed", reason=found.reason, detail=found.detail, faults=faults)
    return replace(blank, detail=candidate.availability.obstacle or "its owner was just there")


def _outcome(results: Iterable[GpuPulse]) -> PulseOutcome:
    outcomes = {it.outcome for it in results}
    if "failed" in outcomes:
        return "failed"
    return "passed" if "passed" in outcomes else "could_not_run"
