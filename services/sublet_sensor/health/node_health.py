"""The health of a whole node: looks go into each GPU's record, and the records decide what is lent.

Records are kept by UUID. A GPU that the driver will not name is taken for the one last seen at its index.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.health import Vitals
from sublet.contracts.health_api import ClearQuarantine, PulseProgress, RequestPulse, SetQuarantine
from sublet.contracts.owner_api import Denied
from sublet.contracts.sensor_link import PulseEnded, StartPulse
from sublet_sensor.health.gpu_health import GpuHealth, Kept
from sublet_sensor.health.pulse_schedule import PulseCandidate, PulseSchedule
from sublet_sensor.health.thresholds import Thresholds
from sublet_sensor.idle import NAMELESS, IdleClock

# Utilization lags by up to a second, so 100% on an empty GPU means something only after this long.
_WEDGED_SECONDS = 3.0


class HealthTracker:
    def __init__(
        self,
        schedule: PulseSchedule,
        rules: Thresholds,
        clocks: Sequence[IdleClock],
        boot_id: str,
        kept: Mapping[str, Kept],
    ) -> None:
        self.schedule = schedule
        self._rules = rules
        self._clocks = clocks
        self._boot_id = boot_id
        # By UUID. These two have GPUs that are absent just now, too.
        self._kept = dict(kept)
        self._opened: dict[str, GpuHealth] = {}
        self._last_seen = {it.index: uuid for uuid, it in kept.items() if it.index is not UNSET}
        self._records: dict[int, GpuHealth] = {}
        self._overruled: frozenset[str] = frozenset()
        self._detached: set[int] = set()
        self._wedged: set[int] = set()

    @property
    def kept(self) -> dict[str, Kept]:
        indices = {uuid: index for index, uuid in self._last_seen.items()}
        every = self._kept | {uuid: it.kept for uuid, it in self._opened.items()}
        return {
            uuid: replace(it, index=indices.get(uuid, UNSET))
            for uuid, it in every.items()
            if uuid in indices or not uuid.startswith(NAMELESS)
        }

    @property
    def checked(self) -> bool:
        """Each GPU has had a look, or has been given up on."""
        return len(self._records) == len(self._clocks)

    def look(self, index: int, vitals: Vitals | None, now: Now, *, lost: bool, detached: bool) -> None:
        """After the GPU's clock has had the same look."""
        record = self._record(index, now)
        if detached:
            self._detached.add(index)
        elif lost:
            record.lost(now)
        elif vitals:
            if index in self._detached:  # which is done for a reset, and the pulses will show if it helped
                self._detached.remove(index)
                record.was_reset(now)
            record.observe(vitals, self._clocks[index].unused_seconds(now.clock), now)
        self._show(index, record, now)

    def overrule(self, checks: Iterable[str]) -> None:
        self._overruled = frozenset(checks)

    def advance(self, now: Now) -> tuple[list[int], StartPulse | None]:
        """The GPUs whose health or readiness has changed, and the process to start, if there is one."""
        for index, clock in enumerate(self._clocks):
            if index in self._records or clock.silent(now.clock):
                self._record(index, now)
        uuids = {clock.identity.uuid for clock in self._clocks}
        all_named = not any(uuid.startswith(NAMELESS) for uuid in uuids)
        for index, record in self._records.items():
            record.overruled = self._overruled
            if all_named:
                record.keep_peers(uuids)
            record.tick(now)
            # A pulse opens and closes a context, which resets a utilization counter that is stuck.
            if (since := self._clocks[index].wedged_since) is None:
                self._wedged.discard(index)
            elif index not in self._wedged and now.clock - since >= _WEDGED_SECONDS:
                self._wedged.add(index)
                record.suspect()
        start = self.schedule.next(self._candidates(now), now)
        return [index for index, it in self._records.items() if self._show(index, it, now)], start

    def pulse_ended(self, ended: PulseEnded | None, now: Now) -> None:
        """None means that the executor has gone."""
        if ended:
            self.schedule.ended(ended, self._candidates(now), now)
        else:
            self.schedule.executor_lost(self._candidates(now), now)

    def ask(
        self, request: RequestPulse | SetQuarantine | ClearQuarantine, now: Now
    ) -> PulseProgress | Denied | None:
        every = range(len(self._clocks))
        if unknown := set(request.gpus) - set(every):
            return Denied(f"there is no GPU {min(unknown)}; they are numbered 0 to {every[-1]}")
        indices = sorted(set(request.gpus or every))
        if isinstance(request, RequestPulse):
            for index in indices:
                self._record(index, now)
            uuids = (self._clocks[index].identity.uuid for index in indices)
            self.schedule.request(request.id, uuids, request.runs, now)
            return PulseProgress(self.schedule.answers.get(request.id))
        nameless = [index for index in indices if self._clocks[index].identity.uuid.startswith(NAMELESS)]
        if nameless and isinstance(request, SetQuarantine):
            return Denied(
                f"the driver does not answer for GPU {nameless[0]}, so it is not lent anyway; name the others"
            )
        for index in indices:
            if isinstance(request, SetQuarantine):
                self._record(index, now).quarantine(request.reason or "set by an admin", now)
            else:
                self._record(index, now).clear()
        return None

    def _record(self, index: int, now: Now) -> GpuHealth:
        uuid = self._clocks[index].identity.uuid
        if uuid.startswith(NAMELESS):
            uuid = self._last_seen.setdefault(index, uuid)
        elif self._last_seen.get(index) != uuid:
            self._last_seen = {at: it for at, it in self._last_seen.items() if it != uuid} | {index: uuid}
        if uuid not in self._opened:
            self._opened[uuid] = GpuHealth(self._rules, self._boot_id, self._kept.get(uuid), now)
            self._opened[uuid].overruled = self._overruled
        self._records[index] = self._opened[uuid]
        return self._records[index]

    def _candidates(self, now: Now) -> list[PulseCandidate]:
        return [
            PulseCandidate(
                index, self._clocks[index].identity, record, self._clocks[index].vacancy(now.clock)
            )
            for index, record in sorted(self._records.items())
        ]

    def _show(self, index: int, record: GpuHealth, now: Now) -> bool:
        clock, health = self._clocks[index], record.shown(now)
        # No pulse runs beside an owner who is paused, so none is waited for.
        waits = (health.pulse_due or self.schedule.wants(clock.identity.uuid)) and not clock.owner_paused
        before = clock.health, clock.withheld
        clock.health, clock.withheld = health, "waiting for a health pulse" if waits else record.unproven()
        return (clock.health, clock.withheld) != before
