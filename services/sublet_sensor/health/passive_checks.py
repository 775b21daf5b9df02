"""The passive checks, which find faults in one GPU's vitals without putting work on it."""

from collections.abc import Iterator
from typing import NamedTuple

from sublet.contracts.health import Check, Fault, Vitals
from sublet.units import format_duration, plural
from sublet_sensor.health.thresholds import Thresholds, fault

# From NVIDIA's catalog of Xids. After an Xid that is in neither list, such as 109, the GPU gets a pulse.
# NVLink's 74, 144 and 149 are in neither: some of their forms are harmless or the peer's fault, and NVML does not
# say which. A grave one also sets the driver's recovery action.
# Any kill can cause Xid 45, including Sublet's own evictions.
APPLICATION_XIDS = frozenset((8, 13, 31, 32, 38, 43, 45, 63, 68, 69, 92, 93, 121, 137))
HARDWARE_XIDS = frozenset((46, 48, 62, 64, 79, 95, 110, 119, 120, 140, 143))
CONTAINED_XID = 94

_SLOWDOWNS = {0x80: "the power brake", 0x40: "a hardware thermal slowdown", 0x8: "a hardware slowdown"}
_SOFTWARE_THERMAL = 0x20
_SLOWDOWN_READINGS = 3


class Counts(NamedTuple):
    """The counts of uncorrectable errors that have already been dealt with."""

    volatile: int = 0
    lifetime: int | None = None


class Findings(NamedTuple):
    # For each lasting state that could be read: its fault, or None if all is well.
    states: dict[Check, Fault | None]
    # Faults from things that happen once.
    events: list[Fault]
    notes: list[str]
    # Something happened that is no fault in itself, but calls for a pulse.
    suspicious: bool
    # The driver has reset this GPU since the last reading.
    was_reset: bool


class PassiveChecks:
    def __init__(self, rules: Thresholds, counts: Counts) -> None:
        self.counts = counts
        self._rules = rules
        self._slow: tuple[float, int] | None = None
        self._contained_before = False
        self._last_xid: str | None = None

    def check(self, vitals: Vitals, unused_seconds: float, now: float) -> Findings:
        """Check one reading. `unused_seconds` is how long the GPU has had no work from anybody."""
        xids = () if "xid" in self._rules.off else vitals.xids or ()
        was_reset = vitals.ecc_volatile is not None and vitals.ecc_volatile < self.counts.volatile
        events = [*self._new_errors(vitals, was_reset)]
        for xid in xids:
            if xid in HARDWARE_XIDS:
                events.append(fault("xid", f"Xid {xid}, a hardware fault; reset the GPU", "reset", xid=xid))
            else:
                kind = "an application's fault" if xid in APPLICATION_XIDS else "which a pulse looks into"
                self._last_xid = f"the last Xid was {xid}, {kind}"
        states = dict(self._states(vitals, unused_seconds, now))
        off = self._rules.off
        return Findings(
            {check: found for check, found in states.items() if check not in off},
            [found for found in events if found.check not in off],
            [*self._notes(vitals)],
            any(xid not in APPLICATION_XIDS | HARDWARE_XIDS for xid in xids),
            was_reset,
        )

    def _new_errors(self, vitals: Vitals, was_reset: bool) -> Iterator[Fault]:
        before, volatile, lifetime = self.counts, vitals.ecc_volatile, vitals.ecc_lifetime
        self.counts = Counts(
            before.volatile if volatile is None else volatile,
            before.lifetime if lifetime is None else lifetime,
        )
        # The Xid and the count can fall in neighbouring readings.
        contained_now = CONTAINED_XID in (vitals.xids or ())
        contained, self._contained_before = contained_now or self._contained_before, contained_now
        if (new := self.counts.volatile - (0 if was_reset else before.volatile)) > 0:
            text = plural(new, "new uncorrectable ECC error")
            if contained:
                yield fault("ecc", f"{text}, contained", new_errors=new)
            else:
                yield fault("ecc", f"{text}; reset the GPU", "reset", new_errors=new)
        elif before.lifetime is not None and (new := (lifetime or 0) - before.lifetime) > 0:
            text = plural(new, "new uncorrectable ECC error")
            yield fault("ecc", f"{text} in its lifetime count", new_errors=new)

    def _states(
        self, vitals: Vitals, unused_seconds: float, now: float
    ) -> Iterator[tuple[Check, Fault | None]]:
        rules = self._rules
        yield "lost", None
        if (count := vitals.ecc_lifetime) is not None:
            limit = rules.max_lifetime_ecc
            text = f"{count:,} uncorrectable ECC errors in its lifetime, over the limit of {limit}"
            found = fault("lifetime_ecc", text, "person", errors=count, limit_errors=limit)
            yield "lifetime_ecc", found if count > limit else None
        if vitals.remap_failed or vitals.sram_threshold_exceeded:
            what = "a row remapping failed" if vitals.remap_failed else "its SRAM errors passed the threshold"
            yield "remap", fault("remap", f"{what}; have the GPU serviced", "person")
        elif vitals.remap_pending is not None:
            found = fault("remap", "bad memory is waiting to be remapped; reset the GPU", "reset")
            yield "remap", found if vitals.remap_pending else None
        if (action := vitals.recovery_action) is not None:
            text = f"the driver asks for recovery action {action}; reset the GPU, or reboot"
            yield "recovery", fault("recovery", text, "reset", action=action) if action else None
        if (degrees := vitals.temperature_c) is not None:
            limit_c = rules.idle_temp_max
            if degrees <= limit_c:
                yield "temperature", None
            elif unused_seconds > rules.cool_down:
                text = f"{degrees} °C while idle, over the limit of {limit_c:g}"
                yield "temperature", fault("temperature", text, temperature_c=degrees, limit_c=limit_c)
        if vitals.clock_reasons is not None:
            yield from self._slowdown(vitals.clock_reasons, now)

    def _slowdown(self, reasons: int, now: float) -> Iterator[tuple[Check, Fault | None]]:
        """Check for a slowdown. Its bits flicker when clocks change, so only one that lasts is a fault."""
        name = next((name for bit, name in _SLOWDOWNS.items() if reasons & bit), None)
        if name is None:
            self._slow = None
            yield "slowdown", None
            return
        since, readings = self._slow or (now, 0)
        readings += 1
        self._slow = since, readings
        if readings >= _SLOWDOWN_READINGS and now - since >= self._rules.slowdown_for:
            text = f"{name} has lasted over {format_duration(self._rules.slowdown_for)}"
            yield "slowdown", fault("slowdown", text, reason_bits=reasons)

    def _notes(self, vitals: Vitals) -> Iterator[str]:
        if 0 < (count := vitals.ecc_lifetime or 0) <= self._rules.max_lifetime_ecc:
            yield f"{plural(count, 'uncorrectable ECC error')} in its lifetime"
        if (vitals.clock_reasons or 0) & _SOFTWARE_THERMAL:
            yield "the driver is slowing it to keep it cool"
        if self._last_xid:
            yield self._last_xid
        readings = {
            "ECC": vitals.ecc_volatile,
            "row remapping": vitals.remap_pending,
            "Xids": vitals.xids,
            "temperature": vitals.temperature_c,
            "slowdowns": vitals.clock_reasons,
        }
        if absent := [name for name, value in readings.items() if value is None]:
            yield f"not reported, so not checked: {', '.join(absent)}"
