"""Each GPU's idle clock, and the state of the GPU that follows from it.

The clock counts time since the owner was last seen, and a failed or missing reading resets it too.
A stall of the whole driver only pauses it, and a guest never resets it. `attribution` decides which use is the owner's.
"""

from typing import TYPE_CHECKING, NamedTuple

from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.contracts.gpus import Gpu, GpuState
from sublet.contracts.health import Health
from sublet.contracts.health_api import GpuLoad, OwnerProcess
from sublet.contracts.leases import Drain
from sublet.contracts.sensor_link import STALE_READING_SECONDS, Guest, Holds, Offered, Reading, stall_excuses
from sublet.units import format_duration
from sublet_sensor.attribution import Attribution, Finding
from sublet_sensor.drivers.interface import Identity, Process, Sample

if TYPE_CHECKING:
    from sublet.config.schema import Harvest

_FIRST_READING_SECONDS = 0.5
# Followed by the index, this replaces the UUID of a GPU that has never answered.
NAMELESS = "unknown-"
_SHORTEST_WAIT_SECONDS = 0.1
_SILENT = "the driver has stopped answering"


class Availability(NamedTuple):
    """Whether a pulse may use a GPU. Unlike a guest, a pulse may use one that is quarantined or drained."""

    obstacle: str | None
    idle_seconds: float = 0
    # The GPU is free, or only waits for its first reading or for the last pulse to end.
    nearly_free: bool = True
    # No owner has been seen since the sensor started.
    owner_never_seen: bool = False
    drained: bool = False
    # A pulse's process is on the GPU, and will not die.
    hung: bool = False

    def allows(self, quiet_seconds: float) -> bool:
        return self.obstacle is None and self.idle_seconds >= quiet_seconds

    def allows_soon(self, quiet_seconds: float, within_seconds: float) -> bool:
        quiet_by_then = self.idle_seconds + within_seconds >= quiet_seconds
        return self.nearly_free and (self.obstacle is not None or quiet_by_then)


class IdleClock:
    """The idle clock of one GPU. Its inputs are `hold` and `observe`; its outputs are `gpu` and `reading`."""

    def __init__(self, node: str, index: int, rules: "Harvest", now: float) -> None:
        self.identity = Identity(uuid=f"{NAMELESS}{index}")
        self.guest: Guest | None = None
        # Why the GPU is not this node's to lend, and when the whole driver was last found stalled.
        self.excluded: str | None = None
        self.stalled_at: float | None = None
        # The health tracker sets these three. `withheld` is why a healthy GPU is not lent yet, and `unusable`
        # is why no guest could work on it.
        self.health = Health()
        self.withheld: str | None = None
        self.unusable: str | None = None
        self._node = node
        self._index = index
        self._rules = rules
        self._holds: Holds | None = None
        self._sample: Sample | None = None
        self._attribution = Attribution(rules)
        self._finding = Finding(unknown="waiting for the first reading")
        self._has_reading = False
        self._read_at = self._idle_since = self._worked_at = now
        # The last reading that was unknown, or showed an owner or an unfit GPU.
        self._disturbed_at = now
        self._lendable_memory: int | None = None
        self._owner_never_seen = True
        # Since when utilization has read 100% with no process and no memory. A kill in mid-kernel can cause that.
        self.wedged_since: float | None = None

    @property
    def in_owners_use(self) -> bool:
        return self._finding.owner is not None

    @property
    def shows_a_guest(self) -> bool:
        """Whether the driver still shows a guest's process, or memory that one left."""
        left_memory = self._finding.residue and self._attribution.last_guest_at is not None
        return bool(self._finding.guests) or left_memory

    @property
    def offer(self) -> Offered | None:
        return self._holds.offered.get(self.identity.uuid) if self._holds else None

    @property
    def owner_paused(self) -> bool:
        return self._finding.resident or self.offer is not None

    @property
    def drain(self) -> Drain | None:
        drains = self._holds.drains if self._holds else ()
        return next((it for it in drains if it.covers(self._index)), None)

    @property
    def may_detach(self) -> bool:
        return bool(self.drain and self.drain.detach and not self.guest)

    def unused_seconds(self, now: float) -> float:
        """The time since anybody's work last warmed the GPU."""
        return now - self._worked_at

    def silent(self, now: float) -> bool:
        return now - self._read_at > STALE_READING_SECONDS

    def answers(self, now: float) -> bool:
        return self._sample is not None and not self.silent(now)

    def availability(self, now: float) -> Availability:
        finding, guest, drain = self._finding, self.guest, self.drain
        if self.excluded and self._has_reading:
            return Availability(self.excluded, nearly_free=False)
        if not self._has_reading and self.silent(now):
            return Availability(_SILENT, nearly_free=False)
        if not self._has_reading or self._holds is None:
            return Availability("the node has only just started")
        if guest:
            hung = guest.pulse and guest.stuck and guest.phase == "stopping"
            _, reason = _free_state(guest, 0)
            return Availability(reason, nearly_free=guest.pulse and not guest.stuck, hung=hung)
        wedged = finding.phantom and self.wedged_since is not None
        obstacle = (
            (_SILENT if self.silent(now) else None)
            or finding.unknown
            or self._claim()
            or (drain.reason if drain and drain.detach else None)
            or (None if wedged else finding.owner)
            or finding.unfit
            or ("its owner is paused on it" if finding.resident else None)
            or ("a guest's memory is still on it" if finding.guests else None)
        )
        seen = self._owner_seen_at()
        since = max(self.wedged_since if wedged and self.wedged_since else self._idle_since, seen or 0)
        idle_seconds, never_seen = max(self._read_at - since, 0), self._owner_never_seen and seen is None
        return Availability(obstacle, idle_seconds, not obstacle, never_seen, drained=drain is not None)

    def hold(self, holds: Holds | None, now: float) -> bool:
        """Take the executor's latest state (None if it has gone), and return whether this GPU's part changed."""
        before = self._executor_view()
        if self.guest:
            self._attribution.last_guest_at = now
        if self._claim():
            self._idle_since = now
        self._holds = holds
        self._find_guest()
        return self._executor_view() != before

    def identify(self, identity: Identity) -> None:
        if identity is not self.identity:
            self.identity = identity
            self._find_guest()

    def observe(self, sample: Sample | str, read_at: float) -> None:
        """Take a sample, or the reason why there is none."""
        before = self._finding
        gap = not self._has_reading or self.silent(read_at)
        stalled = self._has_reading and stall_excuses(self._read_at, self.stalled_at, read_at)
        if gap and stalled:
            self._idle_since = min(self._idle_since + read_at - self._read_at, read_at)
        self._read_at, self._has_reading = read_at, True
        if isinstance(sample, str):
            self._sample, self._finding = None, Finding(unknown=sample)
        else:
            self._sample = sample
            self._finding = self._attribution.examine(sample, before, self.offer, read_at)
            if not (self.guest or self._finding.guests):
                headroom = self._rules.quiet_headroom if self._finding.resident else 0
                self._lendable_memory = (sample.memory_free_bytes or 0) - headroom
            self._note_use(sample, read_at)
        if self._finding.resets_clock:
            self._disturbed_at = read_at
        if gap or self._finding.unknown or (self._finding.unfit and self._sample and self._sample.processes):
            self._worked_at = read_at  # work could have gone unseen
        # The owner may have been there until just before this reading.
        if (gap and not stalled) or before.resets_clock or self._finding.resets_clock:
            self._idle_since = max(self._idle_since, read_at)

    def gpu(self, now: float) -> Gpu:
        stale = self.silent(now)
        sample = None if stale else self._sample
        guest = self.guest
        idle_seconds = wait = None
        if obstacle := self._obstacle(stale):
            state, reason = obstacle
        else:
            since = max(self._idle_since, self._owner_seen_at() or 0)
            idle_seconds, window = max(0.0, now - since), self._rules.idle_window
            # Only a reading ends the window, so the executor always hears of it before the scheduler.
            over = self._read_at - since >= window or self._offer_skips_window()
            wait = 0.0 if over else max(window - idle_seconds, _SHORTEST_WAIT_SECONDS)
            state, reason = _free_state(guest, wait)
            if self.withheld and not wait:
                wait = None
                if not guest:
                    state, reason = "idle", self.withheld
        return Gpu(
            node=self._node,
            index=self._index,
            uuid=self.identity.uuid,
            state=state,
            reason=reason[:MAX_TEXT_CHARACTERS],
            model=self.identity.model,
            simulated=self.identity.simulated,
            utilization_pct=sample.utilization_pct if sample else None,
            memory_total_bytes=sample.memory_total_bytes if sample else None,
            memory_used_bytes=sample.memory_used_bytes if sample else None,
            lendable_memory_bytes=self._lendable_memory if sample else None,
            idle_seconds=idle_seconds,
            lendable_in_seconds=wait,
            lease_id=guest.lease_id if guest else None,
            job_id=guest.job_id if guest and not guest.pulse else None,
            drained=self.drain is not None,
            minor_number=self.identity.minor_number,
            pci_bus_id=self.identity.pci_bus_id,
            health=self.health,
            cuda_hold=self._holds.cuda_hold if self._holds else None,
        )

    def reading(self, gpu_count: int, now: float, checked: bool = False) -> Reading | None:
        """What to tell the executor. A GPU that never answers is reported too, so that nothing waits for it."""
        if not self._has_reading and now - self._read_at < _FIRST_READING_SECONDS:
            return None
        guests, owners = self._attribution.split((self._sample and self._sample.processes) or (), now)
        return Reading(
            gpu=self.gpu(now),
            gpu_count=gpu_count,
            read_at=self._read_at,
            readable=self._finding.unknown is None,
            owner=None if self._finding.phantom else self._finding.owner or self._finding.unfit,
            owner_pids=tuple(it.pid for it in owners),
            guests=self._finding.guests,
            residue=self._finding.residue,
            checked=checked,
            stalled_at=self.stalled_at,
            excluded=self.excluded is not None,
            guests_memory_bytes=_memory_of(guests) if guests else 0,
        )

    def load(self, now: float) -> GpuLoad:
        sample, uuid = self._sample, self.identity.uuid
        if sample is None or self._finding.unknown or self.silent(now):
            return GpuLoad(uuid=uuid)
        guests, owners = self._attribution.split(sample.processes or (), now)
        return GpuLoad(
            uuid=uuid,
            utilization_pct=sample.utilization_pct,
            owners=tuple(OwnerProcess(p.pid, p.memory_bytes) for p in owners),
            guests_memory_bytes=_memory_of(guests),
        )

    def _note_use(self, sample: Sample, now: float) -> None:
        finding, busy = self._finding, (sample.utilization_pct or 0) > self._rules.idle_utilization_pct
        if finding.owner or finding.resident or self._claim():
            self._owner_never_seen = False
        pulsing = self.guest is not None and self.guest.pulse
        # A resident owner keeps the GPU's clocks up, and so keeps it warm. A pulse is too short to matter.
        if not pulsing and (busy or finding.owner or finding.guests or finding.resident):
            self._worked_at = now
        empty = not (self.guest or sample.processes or finding.residue)
        if sample.utilization_pct != 100 or not (empty or pulsing):
            self.wedged_since = None
        elif empty:
            self.wedged_since = self.wedged_since or now

    def _find_guest(self) -> None:
        guests = self._holds.guests if self._holds else ()
        self.guest = next((guest for guest in guests if self.identity.uuid in guest.gpus), None)
        self._attribution.set_guests(self.guest, guests)

    def _executor_view(self) -> object:
        holds = self._holds
        return holds and (
            self.guest,
            self._claim(),
            self.offer,
            self.drain,
            self._owner_seen_at(),
            holds.cuda_hold,
        )

    def _claim(self) -> str | None:
        return self._holds.claimed.get(self.identity.uuid) if self._holds else None

    def _owner_seen_at(self) -> float | None:
        return self._holds.owner_seen_at.get(self.identity.uuid) if self._holds else None

    def _offer_skips_window(self) -> bool:
        """Whether the owner has offered the GPU, and the readings since then show no sign of its work."""
        offer = self.offer
        if offer is None or offer != self._attribution.accepted_offer:
            return False
        return max(self._disturbed_at, self._owner_seen_at() or 0) <= offer.since < self._read_at

    def _obstacle(self, stale: bool) -> tuple[GpuState, str] | None:
        finding, guest = self._finding, self.guest
        if found := self.health.quarantine:
            return "quarantined", found.text
        if stale:
            return "unknown", _SILENT
        if finding.unknown:
            return "unknown", f"{self.drain.reason}; {finding.unknown}" if self.drain else finding.unknown
        if guest and guest.stuck:
            what = "will not die" if guest.phase == "stopping" else "is gone, but its memory is not back"
            who = "the pulse" if guest.pulse else f"the guest of job {guest.job_id}"
            return "quarantined", f"stuck: {who} {what}"
        if self.excluded:
            return "busy", self.excluded
        if claim := self._claim():
            return "claimed", claim
        if self.drain:
            return "busy", self.drain.reason
        if reason := finding.owner or finding.unfit:
            return "busy", reason
        if finding.guests and not guest:
            return "busy", "a guest's memory is still on it"
        if self._holds is None:
            return "unknown", "the node's executor is not running"
        if self.unusable:
            return "unknown", self.unusable
        return None


def _memory_of(processes: list[Process]) -> int | None:
    sizes = [it.memory_bytes for it in processes]
    return None if None in sizes else sum(filter(None, sizes))


def _free_state(guest: Guest | None, wait: float) -> tuple[GpuState, str]:
    if guest and guest.pulse:
        return "leased", "running a health pulse"
    if guest:
        leaving = guest.phase in ("stopping", "returning")
        return "leased", f"job {guest.job_id} is leaving" if leaving else f"lent to job {guest.job_id}"
    if wait:
        return "idle", f"can be lent in {format_duration(wait)}"
    return "harvestable", "ready to lend"
