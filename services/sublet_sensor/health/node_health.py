"""The health of a whole node. Each poll updates a GPU's record, and the records decide what is lent.

Records are kept by UUID. A GPU whose UUID cannot be read is taken to be the one last seen at its index.
"""

from collections.abc import Mapping, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.health import Vitals
from sublet.contracts.health_api import ClearQuarantine, PulseProgress, RequestPulse, SetQuarantine
from sublet.contracts.owner_api import Denied
from sublet.contracts.sensor_link import PulseEnded, StartPulse
from sublet_sensor.health.gpu_health import GpuHealth, SavedGpuHealth
from sublet_sensor.health.pulse_schedule import Candidates, PulseCandidate, PulseSchedule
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
        kept: Mapping[str, SavedGpuHealth],
    ) -> None:
        self.schedule = schedule
        self._rules = rules
        self._clocks = clocks
        self._boot_id = boot_id
        # These two are by UUID, and include GPUs that are absent now.
        self._kept = dict(kept)
        self._by_uuid: dict[str, GpuHealth] = {}
        self._last_seen = {it.index: uuid for uuid, it in kept.items() if it.index is not UNSET}
        self._by_index: dict[int, GpuHealth] = {}
        self.overruled: frozenset[str] = frozenset()
        self._detached: set[int] = set()
        self._wedged: set[int] = set()

    @property
    def kept(self) -> dict[str, SavedGpuHealth]:
        indices = {uuid: index for index, uuid in self._last_seen.items()}
        every = self._kept | {uuid: it.kept for uuid, it in self._by_uuid.items()}
        return {
            uuid: replace(it, index=indices.get(uuid, UNSET))
            for uuid, it in every.items()
            if uuid in indices or not uuid.startswith(NAMELESS)
        }

    @property
    def checked(self) -> bool:
        """Whether every GPU has been polled once, or has been silent too long to wait for."""
        return len(self._by_index) == len(self._clocks)

    def observe(self, index: int, vitals: Vitals | None, now: Now, *, lost: bool, detached: bool) -> None:
        """Take a poll's health readings. The GPU's idle clock must have had the same poll already."""
        record = self._record(index, now)
        if detached:
            self._detached.add(index)
        elif lost:
            record.record_lost(now)
        elif vitals:
            if index in self._detached:  # a GPU is detached to be reset; pulses will show if that helped
                self._detached.remove(index)
                record.record_reset(now)
            record.observe(vitals, self._clocks[index].unused_seconds(now.clock), now)
        self._update_clock(index, record, now)

    def advance(self, now: Now) -> tuple[list[int], StartPulse | None]:
        """Let time pass. Returns the GPUs whose health or readiness has changed, and any pulse to start."""
        for index, clock in enumerate(self._clocks):
            if index in self._by_index or clock.silent(now.clock):
                self._record(index, now)
        uuids = {clock.identity.uuid for clock in self._clocks}
        all_named = not any(uuid.startswith(NAMELESS) for uuid in uuids)
        own = {clock.identity.uuid for clock in self._clocks if not clock.excluded}
        for index, record in self._by_index.items():
            record.overruled = self.overruled
            if all_named:
                record.drop_absent_peers(own)
            record.tick(now)
            # A pulse opens and closes a context, which resets a utilization counter that is stuck.
            if (since := self._clocks[index].wedged_since) is None:
                self._wedged.discard(index)
            elif index not in self._wedged and now.clock - since >= _WEDGED_SECONDS:
                self._wedged.add(index)
                record.owe_pulse()
        start = self.schedule.next(self._candidates(now), now)
        return [index for index, it in self._by_index.items() if self._update_clock(index, it, now)], start

    def pulse_ended(self, ended: PulseEnded | None, now: Now) -> None:
        """Take the end of a pulse's process. None means that the executor has gone."""
        self.schedule.ended(ended, self._candidates(now), now)

    def handle(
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
        if uuid not in self._by_uuid:
            self._by_uuid[uuid] = GpuHealth(self._rules, self._boot_id, self._kept.get(uuid), now)
            self._by_uuid[uuid].overruled = self.overruled
        self._by_index[index] = self._by_uuid[uuid]
        return self._by_index[index]

    def _candidates(self, now: Now) -> Candidates:
        candidates = {}
        for index, record in sorted(self._by_index.items()):
            identity, availability = self._clocks[index].identity, self._clocks[index].availability(now.clock)
            candidates[identity.uuid] = PulseCandidate(index, identity, record, availability)
        return candidates

    def _update_clock(self, index: int, record: GpuHealth, now: Now) -> bool:
        """Copy a GPU's health to its idle clock, and return whether that changed anything."""
        clock = self._clocks[index]
        if not clock.answers(now.clock):
            record.forget_vitals()
        health = record.status(now)
        if clock.excluded:
            health = replace(health, pulse_due=False)
        # No pulse runs beside a paused owner, so such a GPU is not held back for one.
        waits = (health.pulse_due or self.schedule.wants(clock.identity.uuid)) and not clock.owner_paused
        before = clock.health, clock.withheld, clock.unusable
        clock.health, clock.unusable = health, record.unusable
        clock.withheld = "waiting for a health pulse" if waits else record.why_pulse_required()
        return (clock.health, clock.withheld, clock.unusable) != before
