"""One GPU's health over time: its faults, when they clear, and when it is due a pulse."""

from collections.abc import Collection
from typing import get_args

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from sublet.contracts.base import MAX_TEXT_CHARACTERS, Now
from sublet.contracts.health import (
    THRESHOLD_CHECKS,
    Check,
    Fault,
    GpuPulse,
    Health,
    LastPulse,
    PassiveCheck,
    Trigger,
    Vitals,
)
from sublet_sensor.health import pulse_checks
from sublet_sensor.health.passive_checks import Counts, PassiveChecks
from sublet_sensor.health.pulse_checks import Baseline
from sublet_sensor.health.thresholds import Thresholds, fault

_PASSIVE: frozenset[str] = frozenset(get_args(PassiveCheck))
# The passive checks that read a lasting state, and not an event.
_STATES = _PASSIVE - {"ecc", "xid"}
# The first few are kept for good, so that a slow decline cannot drag the yardstick along.
_FIRST_BASELINES = 5
_CLEARING = ("passes", "reset", "person")
# Pulses in a row that were cut short, after which the GPU is no longer held back for the next.
_INTERRUPTIONS = 3


class Kept(Struct, frozen=True, kw_only=True):
    """What is stored of a GPU."""

    boot_id: str
    faults: tuple[Fault, ...] = ()
    # States that a person has cleared, each with how grave it was. It stays cleared until it ends or worsens.
    forgiven: dict[Check, str] = {}
    ecc_volatile: int = 0
    ecc_lifetime: int | None = None
    baselines: tuple[Baseline, ...] = ()
    last_pulse: LastPulse | None = None
    # Why it must have a pulse before it is lent.
    owed: Trigger | None = None
    # Where it was last seen, unless another GPU has been seen there since.
    index: int | UnsetType = UNSET


class GpuHealth:
    def __init__(self, rules: Thresholds, boot_id: str, kept: Kept | None, now: Now) -> None:
        kept = kept or Kept(boot_id=boot_id, owed="join")
        rebooted = kept.boot_id != boot_id
        self.vitals: Vitals | None = None
        self.baselines = kept.baselines
        self.overruled: frozenset[str] = frozenset()
        self._rules = rules
        self._boot_id = boot_id
        self._passive = PassiveChecks(rules, Counts(0 if rebooted else kept.ecc_volatile, kept.ecc_lifetime))
        self._faults = {it.check: it for it in kept.faults if it.check not in rules.off}
        self._forgiven = dict(kept.forgiven)
        self._notes: tuple[str, ...] = ()
        self._last_pulse = kept.last_pulse
        self._owed: Trigger | None = kept.owed or ("boot" if rebooted else None)
        self._pulsed_at = now.clock - max(now.wall - kept.last_pulse.at, 0) if kept.last_pulse else now.clock
        # The states that the readings show now.
        self._present: set[Check] = set()
        # For each fault: when it was last seen, and the pulses passed since.
        self._seen_at = dict.fromkeys(self._faults, now.clock)
        self._passes: dict[Check, int] = {}
        self._misses = self._interruptions = 0
        self._not_before = now.clock
        if rebooted:
            self.was_reset(now)

    @property
    def kept(self) -> Kept:
        return Kept(
            boot_id=self._boot_id,
            faults=tuple(self._faults.values()),
            forgiven=dict(self._forgiven),
            ecc_volatile=self._passive.counts.volatile,
            ecc_lifetime=self._passive.counts.lifetime,
            baselines=self.baselines,
            last_pulse=self._last_pulse,
            owed=self._owed,
        )

    @property
    def blocker(self) -> Fault | None:
        """A fault that makes a pulse pointless, or unwise."""
        held = (it for it in self._faults.values() if it.check in self._present or it.clears != "passes")
        return next((it for it in held if it.check in _PASSIVE and self._enforced(it)), None)

    @property
    def awaited_peers(self) -> tuple[str, ...]:
        """The GPUs of which one must be in a pulse with this one, if that is to clear it."""
        return self._faults["copy"].peers if "copy" in self._faults else ()

    def shown(self, now: Now) -> Health:
        faults = (replace(it, enforced=self._enforced(it)) for it in self._faults.values())
        return Health(
            faults=tuple(sorted(faults, key=lambda it: -_CLEARING.index(it.clears))),
            notes=self._notes,
            temperature_c=self.vitals.temperature_c if self.vitals else None,
            last_pulse=self._last_pulse,
            pulse_due=self.due(now) is not None,
        )

    def resting(self, now: Now) -> bool:
        """Its last pulse could not run, and it is too soon for another."""
        return now.clock < self._not_before

    def due(self, now: Now) -> Trigger | None:
        rules, waited = self._rules, now.clock - self._pulsed_at
        if not rules.pulses or self.blocker or self.resting(now):
            return None
        if self._owed:
            return self._owed
        if waited >= rules.recheck and any(map(self._may_clear, self._faults.values())):
            return "recheck"
        return "schedule" if rules.interval and waited >= rules.interval else None

    def unproven(self) -> str | None:
        """Why `require_pulse` keeps it from being lent."""
        if not (self._rules.require_pulse and self._owed):
            return None
        last = self._last_pulse
        why = f"; the last could not run: {last.detail}" if last and last.outcome == "could_not_run" else ""
        return f"health.require_pulse waits for a pulse{why}"

    # Events.

    def observe(self, vitals: Vitals, unused_seconds: float, now: Now) -> None:
        found = self._passive.check(vitals, unused_seconds, now.clock)
        self.vitals, self._notes = vitals, tuple(found.notes)
        if found.was_reset:
            self.was_reset(now)
        for check, state in found.states.items():
            self._state(check, state, now)
        for event in found.events:
            self._add(event, now)
        if found.suspicious:
            self.suspect()

    def lost(self, now: Now) -> None:
        if "lost" not in self._rules.off:
            self._state("lost", fault("lost", "the driver says that the GPU is lost; reboot", "reset"), now)

    def suspect(self) -> None:
        self._owed = self._owed or "event"

    def was_reset(self, now: Now) -> None:
        for check, found in self._faults.items():
            if found.clears == "reset" and check not in self._present:
                self._relent(check, now)

    def tick(self, now: Now) -> None:
        """Where no pulse can vouch for it, a passive fault clears by staying away a little longer."""
        if self.vitals is None:  # nobody has seen that it is away
            return
        patience = (self._rules.clear_after + 1) * self._rules.recheck
        for check, found in list(self._faults.items()):
            if check in _PASSIVE and self._may_clear(found) and now.clock - self._seen_at[check] >= patience:
                del self._faults[check]

    def pulsed(self, result: GpuPulse, now: Now, *, disturbed: bool) -> None:
        """After a pulse that was `disturbed`, the next one may come as soon as the GPU is free."""
        self._last_pulse = LastPulse(
            now.wall, result.outcome, result.detail[:MAX_TEXT_CHARACTERS], result.mean_ms, result.cv
        )
        if result.outcome == "could_not_run":
            self._interruptions += disturbed
            if not disturbed or self._interruptions >= _INTERRUPTIONS:
                pause = self._rules.recheck * 2 ** min(self._misses, 8)
                self._misses, self._not_before = self._misses + 1, now.clock + pause
            return
        self._owed, self._pulsed_at, self._misses, self._not_before = None, now.clock, 0, now.clock
        self._interruptions = 0
        for found in result.faults:
            self._add(found, now)
        if result.outcome == "failed":
            self._passes.clear()
            return
        partners = {end for copy in result.copies for end in (copy.source, copy.target)}
        for check, found in list(self._faults.items()):
            if self._may_clear(found) and (not found.peers or partners.intersection(found.peers)):
                self._passes[check] = self._passes.get(check, 0) + 1
                if self._passes[check] >= self._rules.clear_after:
                    del self._faults[check]
        self._learn(result)

    def keep_peers(self, present: Collection[str]) -> None:
        """No copy can be made to a GPU that has been taken out."""
        if (found := self._faults.get("copy")) and not all(it in present for it in found.peers):
            self._faults["copy"] = replace(found, peers=tuple(it for it in found.peers if it in present))

    def quarantine(self, reason: str, now: Now) -> None:
        self._faults.pop("manual", None)
        self._add(fault("manual", reason, "person"), now)

    def clear(self) -> None:
        """A person has looked. What the GPU used to do is forgotten if that is what it failed against."""
        lasting = self._present if self.vitals else _STATES
        self._forgiven |= {check: it.clears for check, it in self._faults.items() if check in lasting}
        if self._faults.keys() & {"latency", "clock", "copy"}:
            self.baselines = ()
        if self._faults.keys() - {"manual"}:
            self.suspect()
        self._faults.clear()
        self._present.clear()

    def _enforced(self, found: Fault) -> bool:
        overruled = found.check in self.overruled and found.check in THRESHOLD_CHECKS
        return found.check == "manual" or (self._rules.enforcing and not overruled)

    def _may_clear(self, found: Fault) -> bool:
        return found.clears == "passes" and found.check not in self._present

    def _state(self, check: Check, found: Fault | None, now: Now) -> None:
        if found is None:
            self._forgiven.pop(check, None)
            known = self._faults.get(check)
            # Bad memory does not heal, but the reading that shows it needs root, and can fail.
            for_good = known and (check, known.clears) == ("remap", "person")
            if known and not for_good and (check in self._present or known.clears != "passes"):
                self._relent(check, now)
            self._present.discard(check)
        elif self._forgiven.get(check) != found.clears:
            # While it lasts its wording stays, or each degree of temperature would be news.
            if check not in self._present or self._faults[check].clears != found.clears:
                self._add(found, now)
            self._present.add(check)

    def _relent(self, check: Check, now: Now) -> None:
        found = self._faults[check]
        self._faults[check] = replace(
            found, clears="passes", detail=f"earlier, {found.detail.partition(';')[0]}"
        )
        self._seen_at[check] = now.clock

    def _add(self, found: Fault, now: Now) -> None:
        known = self._faults.get(found.check)
        self._seen_at[found.check], self._passes[found.check] = now.clock, 0
        if known is None or _CLEARING.index(found.clears) >= _CLEARING.index(known.clears):
            self._faults[found.check] = replace(found, since=known.since if known else now.wall)

    def _learn(self, result: GpuPulse) -> None:
        if result.conditions is None or result.confirming_runs:
            return
        own = (copy for copy in result.copies if copy.source == result.uuid)
        alike = [it for it in self.baselines if it.conditions == result.conditions]
        self.baselines = (
            *alike[:_FIRST_BASELINES],
            pulse_checks.summary(result.conditions, result.runs, own),
        )
