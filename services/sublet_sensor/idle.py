"""Whose a GPU is, and for how long it has been idle.

The idle clock counts time since the owner was last seen. What a guest does never resets it, nor does
what a guest leaves behind for a moment: its PID in the driver's list, its memory, its utilization.
Anything else that cannot be explained is the owner, and a failed or missing reading resets it too.
"""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.contracts.gpus import Gpu, GpuState
from sublet.contracts.health import Health
from sublet.contracts.health_api import GpuLoad, OwnerProcess
from sublet.contracts.leases import Drain
from sublet.contracts.sensor_link import STALE_READING_SECONDS, Guest, Holds, Offered, Reading
from sublet.units import format_duration, format_size
from sublet_sensor.drivers.interface import Identity, Process, Sample
from sublet_sensor.paused_owner import PausedOwner

# Utilization covers the driver's last sample period, which is up to a second.
LINGER_SECONDS = 2.0
# A guest's short-lived child can be dead before it is first seen, and its memory can outlast its
# entry in the list. For this long such traces on a leased GPU are taken to be the guest's.
BENEFIT_OF_DOUBT_SECONDS = 2.0
FIRST_LOOK_SECONDS = 0.5
# With the index, this stands in for the UUID of a GPU that has never answered.
NAMELESS = "unknown-"
_LAST_MOMENT_SECONDS = 0.1
_SILENT = "the driver has stopped answering"


class IdleRules(Struct, frozen=True, kw_only=True):
    idle_utilization_pct: float
    idle_window_seconds: float
    unexplained_memory_bytes: int
    display_programs: tuple[str, ...]
    display_memory_bytes: int
    # Lend a GPU whose owner is resident but quiet, less this much of the free memory.
    quiet: bool = False
    headroom_bytes: int = 0
    lend_exclusive: bool = False
    lend_in_pid_namespace: bool = False


class _Known(NamedTuple):
    lease_id: str
    start_ticks: int | None
    # Set for a PID that was already dead when first listed.
    doubted_since: float | None = None


class _Finding(Struct, frozen=True, kw_only=True):
    """What the latest sample showed. At most one of the three reasons is set."""

    unknown: str | None = None
    owner: str | None = None
    unfit: str | None = None
    guests: tuple[str, ...] = ()
    residue: bool = False
    # An owner is on the GPU, but paused.
    resident: bool = False
    # All that shows an owner is utilization, with no process and no memory behind it.
    phantom: bool = False


class Vacancy(NamedTuple):
    """Whether a pulse may have a GPU. Unlike a guest, it may have one that is quarantined or drained."""

    obstacle: str | None
    idle_seconds: float = 0
    # It is free, or all that is in the way is a first reading or the last pulse.
    passing: bool = True
    # No owner has been seen since the sensor started.
    untouched: bool = False
    drained: bool = False
    # A pulse's process is on it, and will not die.
    hung: bool = False

    def allows(self, quiet_seconds: float) -> bool:
        return self.obstacle is None and self.idle_seconds >= quiet_seconds

    def soon(self, quiet_seconds: float, within_seconds: float) -> bool:
        return self.passing and (
            self.obstacle is not None or self.idle_seconds + within_seconds >= quiet_seconds
        )


class IdleClock:
    """One GPU. Feed it `hold` and `observe`, and read `gpu` or `reading`."""

    def __init__(self, node: str, index: int, rules: IdleRules, now: float) -> None:
        self.identity = Identity(uuid=f"{NAMELESS}{index}")
        self.guest: Guest | None = None
        # The health checks set these two. `withheld` is why a sound GPU is not lent just yet.
        self.health = Health()
        self.withheld: str | None = None
        self._node = node
        self._index = index
        self._rules = rules
        self._holds: Holds | None = None
        self._sample: Sample | None = None
        self._finding = _Finding(unknown="waiting for the first reading")
        self._read_at: float | None = None
        self._began = self._idle_since = now
        self._known: dict[int, _Known] = {}
        self._last_guest_at: float | None = None
        self._residue_since: float | None = None
        self._lendable_memory: int | None = None
        self._pause = PausedOwner(rules.idle_utilization_pct)
        self._disturbed_at = now
        self._honoured: Offered | None = None
        self._untouched = True
        self._worked_at = now
        # Since when it has read 100% with no process and no memory, as a kill in mid-kernel can leave it.
        self.wedged_since: float | None = None

    @property
    def in_owners_use(self) -> bool:
        return self._finding.owner is not None

    @property
    def shows_a_guest(self) -> bool:
        """Whether the driver still shows a guest's process, or memory that one left."""
        return bool(self._finding.guests) or (self._finding.residue and self._last_guest_at is not None)

    @property
    def offer(self) -> Offered | None:
        return self._holds.offered.get(self.identity.uuid) if self._holds else None

    @property
    def owner_paused(self) -> bool:
        return self._finding.resident or self.offer is not None

    @property
    def drain(self) -> Drain | None:
        return (
            next((it for it in self._holds.drains if it.covers(self._index)), None) if self._holds else None
        )

    @property
    def may_detach(self) -> bool:
        return bool(self.drain and self.drain.detach and not self.guest)

    def unused_seconds(self, now: float) -> float:
        """Since anybody's work last warmed it."""
        return now - self._worked_at

    def silent(self, now: float) -> bool:
        return now - (self._began if self._read_at is None else self._read_at) > STALE_READING_SECONDS

    def vacancy(self, now: float) -> Vacancy:
        finding, guest, drain = self._finding, self.guest, self.drain
        if self._read_at is None and self.silent(now):
            return Vacancy(_SILENT, passing=False)
        if self._read_at is None or self._holds is None:
            return Vacancy("the node has only just started")
        if guest:
            hung = guest.pulse and guest.stuck and guest.phase == "stopping"
            return Vacancy(_free_state(guest, 0)[1], passing=guest.pulse and not guest.stuck, hung=hung)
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
        seen = self._holds.owner_seen_at.get(self.identity.uuid)
        since = max(self.wedged_since if wedged and self.wedged_since else self._idle_since, seen or 0)
        untouched = self._untouched and seen is None
        return Vacancy(obstacle, max(self._read_at - since, 0), not obstacle, untouched, drain is not None)

    def hold(self, holds: Holds | None, now: float) -> bool:
        """None means that the executor has gone. Returns whether anything changed for this GPU."""
        before = self._held()
        if self.guest:
            self._last_guest_at = now
        if self._claim():
            self._idle_since = now
        self._holds = holds
        self._find_guest()
        return self._held() != before

    def identify(self, identity: Identity) -> None:
        if identity is not self.identity:
            self.identity = identity
            self._find_guest()

    def observe(self, sample: Sample | str, read_at: float) -> None:
        """Take a sample, or the reason why there is none."""
        before = self._finding
        gap = self._read_at is None or read_at - self._read_at > STALE_READING_SECONDS
        self._read_at = read_at
        if isinstance(sample, str):
            self._sample, self._finding = None, _Finding(unknown=sample)
        else:
            self._sample, self._finding = sample, self._judge(sample, read_at)
            if not (self.guest or self._finding.guests):
                headroom = self._rules.headroom_bytes if self._finding.resident else 0
                self._lendable_memory = (sample.memory_free_bytes or 0) - headroom
            self._note_use(sample, read_at)
        if self._finding.unknown or self._finding.owner or self._finding.unfit:
            self._disturbed_at = read_at
        if gap or self._finding.unknown or (self._finding.unfit and self._sample and self._sample.processes):
            self._worked_at = read_at  # its work would not show
        # The owner may have been there until just before this reading.
        if gap or any(f.unknown or f.owner or f.unfit for f in (before, self._finding)):
            self._idle_since = max(self._idle_since, read_at)

    def gpu(self, now: float) -> Gpu:
        stale = self.silent(now)
        sample = None if stale else self._sample
        guest = self.guest
        idle_seconds = wait = None
        if obstacle := self._obstacle(stale):
            state, reason = obstacle
        else:
            seen = self._holds.owner_seen_at.get(self.identity.uuid, self._idle_since) if self._holds else now
            since, window = max(self._idle_since, seen), self._rules.idle_window_seconds
            idle_seconds = max(0.0, now - since)
            # Only a reading ends the window, so the executor always hears of it before the scheduler.
            over = self._read_at is not None and self._read_at - since >= window
            if (offer := self.offer) and offer == self._honoured and self._read_at is not None:
                last_sign = max(
                    self._disturbed_at,
                    self._holds.owner_seen_at.get(self.identity.uuid, 0) if self._holds else 0,
                )
                over = over or last_sign <= offer.since < self._read_at
            wait = 0.0 if over else max(window - idle_seconds, _LAST_MOMENT_SECONDS)
            state, reason = _free_state(guest, wait)
            if self.withheld and not wait:
                state, reason, wait = (state, reason, None) if guest else ("idle", self.withheld, None)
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
        )

    def reading(self, gpu_count: int, now: float, checked: bool = False) -> Reading | None:
        """A GPU that has never answered is reported too, so that the executor does not wait for it."""
        if self._read_at is None and now - self._began < FIRST_LOOK_SECONDS:
            return None
        return Reading(
            gpu=self.gpu(now),
            gpu_count=gpu_count,
            read_at=self._began if self._read_at is None else self._read_at,
            readable=self._finding.unknown is None,
            owner=None if self._finding.phantom else self._finding.owner or self._finding.unfit,
            guests=self._finding.guests,
            residue=self._finding.residue,
            checked=checked,
        )

    def load(self, now: float) -> GpuLoad:
        sample, uuid = self._sample, self.identity.uuid
        if sample is None or self._finding.unknown or self.silent(now):
            return GpuLoad(uuid=uuid)
        listed = [p for p in sample.processes or () if not _is_display(p, self._rules)]
        sizes = [p.memory_bytes for p in listed if self._is_guest(p, now)]
        return GpuLoad(
            uuid=uuid,
            utilization_pct=sample.utilization_pct,
            owners=tuple(OwnerProcess(p.pid, p.memory_bytes) for p in listed if not self._is_guest(p, now)),
            guests_memory_bytes=None if None in sizes else sum(filter(None, sizes)),
        )

    def _note_use(self, sample: Sample, now: float) -> None:
        finding, busy = self._finding, (sample.utilization_pct or 0) > self._rules.idle_utilization_pct
        self._untouched = self._untouched and not (finding.owner or finding.resident or self._claim())
        # A resident owner keeps the clocks up, and the GPU warm. A pulse is too short to matter.
        if not (self.guest and self.guest.pulse) and (
            busy or finding.owner or finding.guests or finding.resident
        ):
            self._worked_at = now
        if sample.utilization_pct != 100 or (not self.guest and (sample.processes or finding.residue)):
            self.wedged_since = None
        elif not self.guest:
            self.wedged_since = self.wedged_since or now
        elif not self.guest.pulse:
            self.wedged_since = None

    def _find_guest(self) -> None:
        guests = self._holds.guests if self._holds else ()
        self.guest = next((guest for guest in guests if self.identity.uuid in guest.gpus), None)

    def _held(self) -> object:
        return self._holds and (
            self.guest,
            self._claim(),
            self.offer,
            self.drain,
            self._holds.owner_seen_at.get(self.identity.uuid),
        )

    def _claim(self) -> str | None:
        return self._holds.claimed.get(self.identity.uuid) if self._holds else None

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
            return (
                "quarantined",
                f"stuck: {'the pulse' if guest.pulse else f'the guest of job {guest.job_id}'} {what}",
            )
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
        return None

    def _judge(self, sample: Sample, now: float) -> _Finding:
        rules, guest = self._rules, self.guest
        if blind := _blind_spot(sample, rules):
            return _Finding(unknown=blind)
        processes = sample.processes or ()
        self._known = {p.pid: known for p in processes if (known := self._attribute(p, now))}
        guests = tuple(sorted({known.lease_id for known in self._known.values()}))
        owners = [p for p in processes if not self._is_guest(p, now) and not _is_display(p, rules)]
        if guest or guests:
            self._last_guest_at = now

        # Managed memory is not counted per process, so any guest or owner may account for the excess.
        excess = (sample.memory_used_bytes or 0) - sum(p.memory_bytes or 0 for p in processes)
        residue = excess > rules.unexplained_memory_bytes and not (guests or owners)
        if not residue:
            self._residue_since = None
        elif self._residue_since is None:
            self._residue_since = now

        if unfit := _unfit(sample, rules):
            return _Finding(unfit=unfit, guests=guests, residue=residue)
        owner: str | None
        # An offer counts only from somebody whose GPU this is.
        offer = self.offer
        if offer and not ((owners or offer.claimed) and all(p.uid == offer.uid for p in owners)):
            offer = None
        self._honoured = offer
        if owners and (rules.quiet or offer):
            recent = self._last_guest_at is not None and now - self._last_guest_at <= LINGER_SECONDS
            stir = self._pause.stirring(owners, None if recent else sample.utilization_pct, offer, now)
            if not (stir or recent) and (sample.memory_free_bytes or 0) <= rules.headroom_bytes:
                stir = "there is no room beyond the headroom"
            self._last_guest_at = self._last_guest_at if recent else None
            return _Finding(owner=stir and f"{_describe(owners)}: {stir}", guests=guests, resident=True)
        self._pause.forget()
        if owners:
            owner, self._last_guest_at = _describe(owners), None
        elif residue and not self._maybe_guests(self._residue_since, now):
            owner = f"{format_size(excess)} is in use by no listed process"
        elif guest and guest.pulse and self._finding.phantom:  # only a look after the pulse can tell
            return replace(self._finding, guests=guests, residue=residue)
        else:
            owner = None if guest or guests else self._utilization(sample, now)
            return _Finding(
                owner=owner, guests=guests, residue=residue, phantom=bool(owner and not processes)
            )
        return _Finding(owner=owner, guests=guests, residue=residue)

    def _attribute(self, process: Process, now: float) -> _Known | None:
        """A guest's PID is remembered for as long as the driver lists it, unless it has been reused."""
        known = self._known.get(process.pid)
        if known and (process.start_ticks == known.start_ticks or process.start_ticks is None):
            return known
        for guest in self._holds.guests if self._holds else ():
            if guest.keeper_pid in process.ancestors or (process.pid == guest.pid and not process.exists):
                return _Known(guest.lease_id, process.start_ticks)
        if self.guest and not process.exists:
            return _Known(self.guest.lease_id, None, doubted_since=now)
        return None

    def _is_guest(self, process: Process, now: float) -> bool:
        known = self._known.get(process.pid)
        return known is not None and (
            known.doubted_since is None or self._maybe_guests(known.doubted_since, now)
        )

    def _maybe_guests(self, since: float | None, now: float) -> bool:
        """Whether a trace that names nobody can still be put down to this GPU's guest."""
        guest = self.guest
        if guest is None or since is None:
            return False
        return guest.phase in ("stopping", "returning") or now - since <= BENEFIT_OF_DOUBT_SECONDS

    def _utilization(self, sample: Sample, now: float) -> str | None:
        """Utilization above the threshold is the owner's, unless a guest left it behind."""
        recent = self._last_guest_at is not None and now - self._last_guest_at <= LINGER_SECONDS
        if (sample.utilization_pct or 0) <= self._rules.idle_utilization_pct:
            if not recent:
                self._last_guest_at = None
            return None
        # Killing a process mid-kernel can leave an empty GPU reading 100% until its next use.
        if not self._finding.phantom and (
            recent or (self._last_guest_at is not None and not sample.processes)
        ):
            return None
        self._last_guest_at = None
        if sample.processes:
            return f"utilization is {sample.utilization_pct}%"
        return (
            f"utilization reads {sample.utilization_pct}% with no process and no memory; "
            "if it stays so, a pulse or any other CUDA program resets the counter"
        )


def _free_state(guest: Guest | None, wait: float) -> tuple[GpuState, str]:
    if guest and guest.pulse:
        return "leased", "running a health pulse"
    if guest:
        leaving = guest.phase in ("stopping", "returning")
        return "leased", f"job {guest.job_id} is leaving" if leaving else f"lent to job {guest.job_id}"
    if wait:
        return "idle", f"can be lent in {format_duration(wait)}"
    return "harvestable", "ready to lend"


def _blind_spot(sample: Sample, rules: IdleRules) -> str | None:
    if sample.mig:
        return "MIG is on, which hides utilization and processes"
    if sample.private_pids and not rules.lend_in_pid_namespace:
        return (
            "Sublet is in a private PID namespace and would not see the owner's processes; "
            "use the host's (docker run --pid=host)"
        )
    for name, value in (
        ("its processes", sample.processes),
        ("utilization", sample.utilization_pct),
        ("memory in use", sample.memory_used_bytes),
    ):
        if value is None:
            return f"the driver does not report {name}"
    return None


def _unfit(sample: Sample, rules: IdleRules) -> str | None:
    # /proc cuts the name of another user's process to 15 characters.
    if any(p.kind == "mps" or p.program.startswith("nvidia-cuda-mps") for p in sample.processes or ()):
        return "MPS is running, and killing one of its clients can damage the others"
    if sample.compute_mode == "prohibited":
        return "its compute mode is PROHIBITED"
    if sample.compute_mode == "exclusive" and not rules.lend_exclusive:
        return (
            "it is in exclusive compute mode, so a guest would lock its owner out; "
            "if owners always claim first, set harvest.lend_exclusive"
        )
    return None


def _is_display(process: Process, rules: IdleRules) -> bool:
    return (
        process.kind == "graphics"
        and process.program in rules.display_programs
        and process.memory_bytes is not None
        and process.memory_bytes <= rules.display_memory_bytes
    )


def _describe(owners: list[Process]) -> str:
    first = owners[0]
    name = (first.program or "unknown program") if first.exists else "exited, but its memory is held"
    others = f" and {len(owners) - 1} more" if len(owners) > 1 else ""
    return f"in use by PID {first.pid} ({name}){others}"
