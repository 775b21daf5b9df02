"""One GPU's health over time: its faults, when they clear, and when it needs a pulse."""

from collections.abc import Collection
from typing import get_args

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from sublet.contracts.base import MAX_TEXT_CHARACTERS, Now
from sublet.contracts.health import (
    THRESHOLD_CHECKS,
    Check,
    Clears,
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
# The first few baselines are never replaced, so that a slow decline cannot shift what counts as usual.
_FIRST_BASELINES = 5
_CLEARING = get_args(Clears)
# After this many interrupted pulses in a row, the GPU is no longer held back for the next one.
_INTERRUPTIONS = 3
# CUDA often starts a little later, as when Fabric Manager is still coming up after a boot.
_FIRST_RETRY_SECONDS = 10.0


class SavedGpuHealth(Struct, frozen=True, kw_only=True):
    """One GPU's entry in health.json."""

    boot_id: str
    faults: tuple[Fault, ...] = ()
    # States that a person has cleared, each with its `clears`. One stays cleared until it ends or worsens.
    forgiven: dict[Check, str] = {}
    ecc_volatile: int = 0
    ecc_lifetime: int | None = None
    baselines: tuple[Baseline, ...] = ()
    last_pulse: LastPulse | None = None
    # Why the GPU must have a pulse before it is lent.
    owed: Trigger | None = None
    # The index where the GPU was last seen, unless another GPU has been seen there since.
    index: int | UnsetType = UNSET


class GpuHealth:
    def __init__(self, rules: Thresholds, boot_id: str, kept: SavedGpuHealth | None, now: Now) -> None:
        kept = kept or SavedGpuHealth(boot_id=boot_id, owed="join")
        rebooted = kept.boot_id != boot_id
        self.vitals: Vitals | None = None
        # Why no guest could work on the GPU. It is no fault, since the cause is usually the host's software.
        self.unusable: str | None = None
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
        self._backoffs = self._interruptions = 0
        self._not_before = now.clock
        if rebooted:
            self.record_reset(now)

    @property
    def kept(self) -> SavedGpuHealth:
        return SavedGpuHealth(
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
    def blocking_fault(self) -> Fault | None:
        """An enforced passive fault that makes a pulse pointless or unwise."""
        held = (it for it in self._faults.values() if it.check in self._present or it.clears != "passes")
        return next((it for it in held if it.check in _PASSIVE and self._enforced(it)), None)

    @property
    def awaited_peers(self) -> tuple[str, ...]:
        """The other ends of this GPU's failed copies. Only a pulse that includes one of them can clear the fault."""
        return self._faults["copy"].peers if "copy" in self._faults else ()

    def status(self, now: Now) -> Health:
        faults = (replace(it, enforced=self._enforced(it)) for it in self._faults.values())
        return Health(
            faults=tuple(sorted(faults, key=lambda it: -_CLEARING.index(it.clears))),
            notes=self._notes,
            temperature_c=self.vitals.temperature_c if self.vitals else None,
            last_pulse=self._last_pulse,
            pulse_due=self.due(now) is not None,
        )

    def backing_off(self, now: Now) -> bool:
        """Whether the last pulse could not run, and it is too soon to try another."""
        return now.clock < self._not_before

    def due(self, now: Now) -> Trigger | None:
        rules, waited = self._rules, now.clock - self._pulsed_at
        if not rules.pulses or self.blocking_fault or self.backing_off(now):
            return None
        if self._owed:
            return self._owed
        if waited >= rules.recheck and any(map(self._may_clear, self._faults.values())):
            return "recheck"
        return "schedule" if rules.interval and waited >= rules.interval else None

    def why_pulse_required(self) -> str | None:
        """Why `require_pulse` keeps the GPU from being lent, if it does."""
        if not (self._rules.require_pulse and self._owed):
            return None
        last = self._last_pulse
        why = f"; the last could not run: {last.detail}" if last and last.outcome == "could_not_run" else ""
        return f"health.require_pulse waits for a pulse{why}"

    def observe(self, vitals: Vitals, unused_seconds: float, now: Now) -> None:
        found = self._passive.check(vitals, unused_seconds, now.clock)
        self.vitals, self._notes = vitals, tuple(found.notes)
        if found.was_reset:
            self.record_reset(now)
        for check, state in found.states.items():
            self._update_state(check, state, now)
        for event in found.events:
            self._add(event, now)
        if found.suspicious:
            self.owe_pulse()

    def forget_vitals(self) -> None:
        self.vitals = None

    def record_cuda_start(self, problem: str | None) -> None:
        """Take what a pulse found when it tried CUDA. The pulse that is owed outlasts a restart."""
        self.unusable = problem
        if problem:
            self.owe_pulse()

    def record_lost(self, now: Now) -> None:
        if "lost" not in self._rules.off:
            found = fault("lost", "the driver says that the GPU is lost; reboot", "reset")
            self._update_state("lost", found, now)

    def owe_pulse(self) -> None:
        self._owed = self._owed or "event"

    def record_reset(self, now: Now) -> None:
        for check, found in self._faults.items():
            if found.clears == "reset" and check not in self._present:
                self._downgrade(check, now)

    def tick(self, now: Now) -> None:
        """Clear passive faults that have stayed away a little longer than pulses would take to clear them."""
        if self.vitals is None:  # without a reading, nothing shows that a fault is gone
            return
        wait = (self._rules.clear_after + 1) * self._rules.recheck
        for check, found in list(self._faults.items()):
            if check in _PASSIVE and self._may_clear(found) and now.clock - self._seen_at[check] >= wait:
                del self._faults[check]

    def record_pulse(self, result: GpuPulse, now: Now, *, disturbed: bool) -> None:
        """Take this GPU's result. After a pulse that was `disturbed`, the next may start once the GPU is free."""
        self._last_pulse = LastPulse(
            now.wall, result.outcome, result.detail[:MAX_TEXT_CHARACTERS], result.mean_ms, result.cv
        )
        if result.outcome == "could_not_run":
            if disturbed:
                self._interruptions += 1
            if not disturbed or self._interruptions >= _INTERRUPTIONS:
                pause = self._rules.recheck * 2 ** min(self._backoffs, 8)
                if self.unusable:
                    pause = min(_FIRST_RETRY_SECONDS * 2 ** min(self._backoffs, 8), self._rules.recheck)
                self._backoffs, self._not_before = self._backoffs + 1, now.clock + pause
            return
        self._owed, self._pulsed_at, self._backoffs, self._not_before = None, now.clock, 0, now.clock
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
        self._add_baseline(result)

    def drop_absent_peers(self, present: Collection[str]) -> None:
        """Stop waiting for copies to GPUs that have been taken out of the machine, or out of `node.gpus`."""
        if (found := self._faults.get("copy")) and not all(it in present for it in found.peers):
            self._faults["copy"] = replace(found, peers=tuple(it for it in found.peers if it in present))

    def quarantine(self, reason: str, now: Now) -> None:
        self._faults.pop("manual", None)
        self._add(fault("manual", reason, "person"), now)

    def clear(self) -> None:
        """Clear all faults on an admin's word. If the GPU failed against its baselines, forget those too."""
        lasting = self._present if self.vitals else _STATES
        self._forgiven |= {check: it.clears for check, it in self._faults.items() if check in lasting}
        if self._faults.keys() & {"latency", "clock", "copy"}:
            self.baselines = ()
        if self._faults.keys() - {"manual"}:
            self.owe_pulse()
        self._faults.clear()
        self._present.clear()

    def _enforced(self, found: Fault) -> bool:
        overruled = found.check in self.overruled and found.check in THRESHOLD_CHECKS
        return found.check == "manual" or (self._rules.enforcing and not overruled)

    def _may_clear(self, found: Fault) -> bool:
        return found.clears == "passes" and found.check not in self._present

    def _update_state(self, check: Check, found: Fault | None, now: Now) -> None:
        if found is None:
            self._forgiven.pop(check, None)
            known = self._faults.get(check)
            # Bad memory does not heal, but the reading that shows it needs root, and can fail.
            for_good = known and (check, known.clears) == ("remap", "person")
            if known and not for_good and (check in self._present or known.clears != "passes"):
                self._downgrade(check, now)
            self._present.discard(check)
        elif self._forgiven.get(check) != found.clears:
            # A lasting fault keeps its first wording, or each degree of temperature would be reported as a change.
            if check not in self._present or self._faults[check].clears != found.clears:
                self._add(found, now)
            self._present.add(check)

    def _downgrade(self, check: Check, now: Now) -> None:
        """Turn a fault whose cause has gone into one that passed pulses can clear."""
        found = self._faults[check]
        detail = f"earlier, {found.detail.partition(';')[0]}"
        self._faults[check] = replace(found, clears="passes", detail=detail)
        self._seen_at[check] = now.clock

    def _add(self, found: Fault, now: Now) -> None:
        known = self._faults.get(found.check)
        self._seen_at[found.check], self._passes[found.check] = now.clock, 0
        if known is None or _CLEARING.index(found.clears) >= _CLEARING.index(known.clears):
            self._faults[found.check] = replace(found, since=known.since if known else now.wall)

    def _add_baseline(self, result: GpuPulse) -> None:
        if result.conditions is None or result.confirming_runs:
            return
        own = (copy for copy in result.copies if copy.source == result.uuid)
        alike = [it for it in self.baselines if it.conditions == result.conditions]
        latest = pulse_checks.summary(result.conditions, result.runs, own)
        self.baselines = (*alike[:_FIRST_BASELINES], latest)
