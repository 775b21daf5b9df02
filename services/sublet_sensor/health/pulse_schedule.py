"""Which of a node's GPUs get a pulse, and when. One pulse runs at a time.

    due or requested -> first process -> (any suspect: second process) -> verdicts

A GPU that is due is not lent until it has had its pulse, so a full queue cannot put one off for ever.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sublet import __version__
from sublet.contracts.base import Now
from sublet.contracts.health import GpuPulse, Pulse, PulseOutcome, Trigger, Vitals
from sublet.contracts.sensor_link import PulseEnded, StartPulse
from sublet_sensor.drivers.interface import Identity
from sublet_sensor.health.gpu_health import GpuHealth
from sublet_sensor.health.pulse_checks import PulseChecks
from sublet_sensor.health.thresholds import Thresholds
from sublet_sensor.idle import Vacancy
from sublet_sensor.pulse import protocol
from sublet_sensor.pulse.protocol import Measurements

# A pulse that somebody asked for does not wait out the idle window, only this long after an owner's last sign.
_REQUEST_QUIET_SECONDS = 2.0
# How long a pulse waits for GPUs that are nearly free, as when the last process's memory is still leaving.
_SETTLE_SECONDS = 5.0
_TOGETHER_SECONDS = 1.5
_ANSWERS_KEPT = 16


class PulseCandidate(NamedTuple):
    """One GPU, as it is now."""

    gpu_index: int
    identity: Identity
    record: GpuHealth
    vacancy: Vacancy


class _PulseRequest(Struct, kw_only=True):
    trigger: Trigger
    runs: int
    uuids: tuple[str, ...]
    waiting_since: float
    request_id: str | None = None
    # The GPUs that the first process had, and what it found.
    taken: tuple[str, ...] = ()
    first: Measurements | None = None
    lease_id: str | None = None
    # Why each of the others was left out.
    left_out: dict[str, GpuPulse] = {}


def entry(index: int, identity: Identity, vitals: Vitals | None, detail: str = "") -> GpuPulse:
    return GpuPulse(
        index=index,
        uuid=identity.uuid,
        model=identity.model,
        simulated=identity.simulated,
        pci_bus_id=identity.pci_bus_id,
        serial=identity.serial,
        vbios=identity.vbios,
        vitals=vitals,
        outcome="could_not_run",
        detail=detail,
    )


class PulseSchedule:
    def __init__(self, node: str, rules: Thresholds, start_id: str) -> None:
        # Finished pulses, by the id of their request.
        self.answers: dict[str, Pulse] = {}
        self._node = node
        self._rules = rules
        self._start_id = start_id
        self._started = 0
        self._case: _PulseRequest | None = None
        self._requests: dict[str, _PulseRequest] = {}
        self._finished: list[Pulse] = []
        self._due_since: float | None = None

    def wants(self, uuid: str) -> bool:
        """Whether a pulse has this GPU, or is about to take it."""
        case = self._case
        return case is not None and uuid in (case.taken or case.uuids)

    def request(self, request_id: str, uuids: Iterable[str], runs: int | None, now: Now) -> None:
        if request_id not in self.answers and request_id != (self._case and self._case.request_id):
            case = _PulseRequest(
                trigger="request",
                runs=runs or self._rules.runs,
                uuids=tuple(uuids),
                waiting_since=now.clock,
                request_id=request_id,
            )
            self._requests.setdefault(request_id, case)

    def take_finished(self) -> list[Pulse]:
        finished, self._finished = self._finished, []
        return finished

    def next(self, candidates: Sequence[PulseCandidate], now: Now) -> StartPulse | None:
        """The process to start now, if there is one."""
        by_uuid = {it.identity.uuid: it for it in candidates}
        case = self._case = self._case or self._open(by_uuid, now)
        if case is None or case.lease_id:
            return None
        quiet = min(self._rules.idle_window, _REQUEST_QUIET_SECONDS)
        wanted = [by_uuid[uuid] for uuid in case.taken or case.uuids if uuid in by_uuid]
        ready = [
            it
            for it in wanted
            if it.vacancy.allows(0 if it.vacancy.untouched else quiet) and not it.record.blocker
        ]
        nearly = any(it.vacancy.passing and it not in ready and not it.record.blocker for it in wanted)
        if nearly and now.clock - case.waiting_since < _SETTLE_SECONDS:
            return None
        if case.first is None:
            # One that has failed before goes last, so that if it hangs the others have been measured.
            ready.sort(key=lambda it: bool(it.record.shown(now).faults))
            case.taken = tuple(it.identity.uuid for it in ready)
            case.left_out = {it.identity.uuid: _left_out(it, now) for it in wanted if it not in ready}
        elif hung := [it.identity.uuid for it in wanted if it.vacancy.hung]:
            # No second process can have these GPUs, and none is needed to show that the first has hung.
            why = "the pulse hung on this GPU, and its process will not die"
            broke = {uuid: why for uuid in hung if uuid in case.first.broke}
            self._close(case, Measurements(broke=broke, stopped="it hung", disturbed=True), by_uuid, now)
            return None
        if not ready:
            self._close(case, Measurements(stopped="its GPUs were taken", disturbed=True), by_uuid, now)
            return None
        self._started += 1
        case.lease_id = f"pulse_{self._start_id}_{self._started}"
        return StartPulse(
            lease_id=case.lease_id,
            gpus=tuple(it.identity.uuid for it in ready),
            runs=case.runs if case.first is None else 2 * case.runs,
            copies="copy" not in self._rules.off,
            decided_at=now.clock,
        )

    def ended(self, ended: PulseEnded, candidates: Sequence[PulseCandidate], now: Now) -> None:
        case, by_uuid = self._case, {it.identity.uuid: it for it in candidates}
        if case is None or case.lease_id != ended.lease_id:
            return
        found = protocol.read(ended)
        if case.first is None and self._judge(by_uuid).suspects(found):
            case.first, case.lease_id, case.waiting_since = found, None, now.clock
        else:
            self._close(case, found, by_uuid, now)

    def executor_lost(self, candidates: Sequence[PulseCandidate], now: Now) -> None:
        if self._case and self._case.lease_id:
            lost = PulseEnded(
                lease_id=self._case.lease_id, reason="lost", detail="the node's executor stopped"
            )
            self.ended(lost, candidates, now)

    def _open(self, candidates: Mapping[str, PulseCandidate], now: Now) -> _PulseRequest | None:
        if self._requests:
            return replace(self._requests.pop(next(iter(self._requests))), waiting_since=now.clock)
        window = self._rules.idle_window
        due = {uuid: trigger for uuid, it in candidates.items() if (trigger := it.record.due(now))}
        # Just after a boot no owner has been yet, and the GPUs are best tried before one comes.
        free = {
            uuid
            for uuid, it in candidates.items()
            if not (it.record.blocker or it.vacancy.drained)
            and it.vacancy.allows(0 if it.vacancy.untouched and due.get(uuid) in ("join", "boot") else window)
        }
        if free.isdisjoint(due):
            self._due_since = None
            return None
        # GPUs that come free together go together, since a copy needs two.
        self._due_since = self._due_since or now.clock
        coming = any(candidates[uuid].vacancy.soon(window, _TOGETHER_SECONDS) for uuid in due.keys() - free)
        if coming and now.clock - self._due_since < _TOGETHER_SECONDS:
            return None
        self._due_since = None
        trigger = next(trigger for uuid, trigger in due.items() if uuid in free)
        uuids = [
            uuid
            for uuid, it in candidates.items()
            if uuid in free and (uuid in due or _comes_along(it.record, free.intersection(due), now))
        ]
        for uuid in free.intersection(due):
            for peer in set(candidates[uuid].record.awaited_peers).intersection(candidates):
                if peer not in free:
                    candidates[peer].record.suspect()
                elif peer not in uuids:
                    uuids.append(peer)
        return _PulseRequest(
            trigger=trigger, runs=self._rules.runs, uuids=tuple(uuids), waiting_since=now.clock
        )

    def _judge(self, candidates: Mapping[str, PulseCandidate]) -> PulseChecks:
        return PulseChecks(self._rules, {uuid: it.record.baselines for uuid, it in candidates.items()})

    def _close(
        self, case: _PulseRequest, last: Measurements, candidates: Mapping[str, PulseCandidate], now: Now
    ) -> None:
        judge, results = self._judge(candidates), list(case.left_out.values())
        first, second = (last, None) if case.first is None else (case.first, last)
        for candidate in (candidates[uuid] for uuid in case.taken if uuid in candidates):
            blank = entry(candidate.gpu_index, candidate.identity, candidate.record.vitals)
            results.append(judge.verdict(blank, first, second))
            # A GPU that was only waiting behind a faulty one loses no turn.
            disturbed = last.disturbed or bool(last.broke and candidate.identity.uuid not in last.broke)
            if judge.newly_suspect(candidate.identity.uuid, first, second):
                disturbed = True
                candidate.record.suspect()
            candidate.record.pulsed(results[-1], now, disturbed=disturbed)
        pulse = Pulse(
            node=self._node,
            at=now.wall,
            trigger=case.trigger,
            outcome=_outcome(results),
            sublet_version=__version__,
            gpus=tuple(sorted(results, key=lambda it: it.index)),
        )
        self._case = None
        if case.taken or case.request_id:
            self._finished.append(pulse)
        if case.request_id:
            self.answers = dict([*self.answers.items()][1 - _ANSWERS_KEPT :]) | {case.request_id: pulse}


def _comes_along(record: GpuHealth, due: set[str], now: Now) -> bool:
    """A sound GPU does, as a sibling and as an end for copies. A faulty one only to meet a peer that it awaits."""
    return not record.resting(now) and not (record.shown(now).faults and due.isdisjoint(record.awaited_peers))


def _left_out(candidate: PulseCandidate, now: Now) -> GpuPulse:
    blank = entry(candidate.gpu_index, candidate.identity, candidate.record.vitals)
    if found := candidate.record.blocker:
        faults = candidate.record.shown(now).faults
        return replace(blank, outcome="failed", reason=found.reason, detail=found.detail, faults=faults)
    return replace(blank, detail=candidate.vacancy.obstacle or "its owner was just there")


def _outcome(results: Iterable[GpuPulse]) -> PulseOutcome:
    outcomes = {it.outcome for it in results}
    return "failed" if "failed" in outcomes else "passed" if "passed" in outcomes else "could_not_run"
