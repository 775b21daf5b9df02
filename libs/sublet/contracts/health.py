"""What is wrong with a GPU, and what a pulse measured."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sublet.contracts.base import Id, Text, UnixTime, Versioned
from sublet.contracts.open_enum import Open

PassiveCheck = Literal["ecc", "lifetime_ecc", "remap", "xid", "recovery", "temperature", "slowdown", "lost"]
PulseCheck = Literal["latency", "variance", "clock", "copy", "result", "completion"]
Check = Literal[PassiveCheck, PulseCheck, "manual"]
FaultReason = Literal[
    "pre_flight_failure",
    "hardware_fault",
    "hardware_slowdown",
    "latency_threshold_exceeded",
    "high_variance",
    "clock_degraded",
    "interconnect_degraded",
    "wrong_result",
    "pulse_error",
    "manual",
]
# What a fault can wait for, from the mildest to the gravest.
Clears = Literal["passes", "reset", "person"]
PulseOutcome = Literal["passed", "failed", "could_not_run"]
Trigger = Literal["join", "boot", "schedule", "event", "recheck", "request"]

REASONS: dict[Check, FaultReason] = {
    "ecc": "pre_flight_failure",
    "lifetime_ecc": "pre_flight_failure",
    "remap": "pre_flight_failure",
    "temperature": "pre_flight_failure",
    "xid": "hardware_fault",
    "recovery": "hardware_fault",
    "lost": "hardware_fault",
    "slowdown": "hardware_slowdown",
    "latency": "latency_threshold_exceeded",
    "variance": "high_variance",
    "clock": "clock_degraded",
    "copy": "interconnect_degraded",
    "result": "wrong_result",
    "completion": "pulse_error",
    "manual": "manual",
}
# These checks depend on a number that somebody chose, so a breaker may overrule them. The hardware reports the rest.
THRESHOLD_CHECKS: frozenset[Check] = frozenset(
    ("lifetime_ecc", "temperature", "latency", "variance", "clock", "copy", "completion")
)
MAX_RUNS = 100


def trips_breaker(failing: int, total: int, failing_nodes: int, breaker_pct: float) -> bool:
    """Whether so many GPUs or nodes fail one check that the check is likelier to be wrong than the hardware."""
    return failing_nodes >= 2 and failing * 100 > total * breaker_pct


class Fault(Struct, frozen=True, kw_only=True):
    check: Open[Check]
    reason: Open[FaultReason]
    detail: Text
    # The values and limits behind the fault. Each name ends in its unit.
    measured: Annotated[dict[Id, float], Meta(max_length=8)] = {}
    since: UnixTime = 0
    # What clears the fault. Once the reset has happened, or the bad reading has ended, this becomes `passes`.
    clears: Open[Clears] = "passes"
    # False while the node only observes, or the breaker overrules this check.
    enforced: bool = True
    # For a failed copy: the GPUs at the other end.
    peers: Annotated[tuple[Id, ...], Meta(max_length=64)] = ()

    @property
    def text(self) -> str:
        return f"{self.reason}: {self.detail}"


class LastPulse(Struct, frozen=True):
    at: UnixTime
    outcome: Open[PulseOutcome]
    detail: Text
    mean_ms: float | None = None
    cv: float | None = None


class Health(Struct, frozen=True, kw_only=True):
    """A GPU's health. The GPU is quarantined while it has a fault that is enforced."""

    faults: Annotated[tuple[Fault, ...], Meta(max_length=16)] = ()
    # Observations that are worth knowing, but do not stop lending.
    notes: Annotated[tuple[Text, ...], Meta(max_length=8)] = ()
    temperature_c: int | None = None
    last_pulse: LastPulse | None = None
    pulse_due: bool = False

    @property
    def quarantine(self) -> Fault | None:
        return next((fault for fault in self.faults if fault.enforced), None)


class Vitals(Struct, frozen=True, kw_only=True):
    """The driver's readings on a GPU's health. One that the hardware does not have is null."""

    # Uncorrectable errors since the driver was loaded, and over the GPU's life.
    ecc_volatile: int | None = None
    ecc_lifetime: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    sram_threshold_exceeded: bool | None = None
    recovery_action: int | None = None
    temperature_c: int | None = None
    clock_reasons: int | None = None
    # The Xid errors since the last reading.
    xids: tuple[int, ...] | None = None


class Run(Struct, frozen=True, kw_only=True):
    """Five timed passes. A pass is `products` matrix products, and its time is the time per product."""

    passes_ms: Annotated[tuple[Annotated[float, Meta(gt=0)], ...], Meta(min_length=2)]
    products: int = 1
    sm_clock_mhz: int | None = None
    correct: bool = True
    # NVML's bits for why the clock was no higher.
    clock_reasons: int | None = None
    # The time of one product if every core did nothing else, at that clock.
    ideal_ms: float | None = None


class Copy(Struct, frozen=True, kw_only=True):
    source: Id
    target: Id
    # Null if the copy did not finish.
    gb_per_second: float | None
    peer_access: bool = False
    intact: bool = True
    # What the slower of the two ends' PCIe links can carry one way.
    pcie_gb_per_second: float | None = None


class Conditions(Struct, frozen=True, kw_only=True):
    """What sets a healthy GPU's speed. Only pulses under equal conditions are compared."""

    model: str | None = None
    driver: str | None = None
    cupy: str | None = None
    max_sm_clock_mhz: int | None = None
    power_limit_watts: float | None = None
    # A vGPU shares its hardware, so its times say nothing about its health.
    shared: bool = False


class GpuPulse(Struct, frozen=True, kw_only=True):
    """One GPU's result in a pulse: the verdict, and the measurements behind it."""

    index: int
    uuid: Id
    model: str | None = None
    simulated: bool = False
    pci_bus_id: str | None = None
    serial: str | None = None
    vbios: str | None = None
    outcome: PulseOutcome
    # The reason of the first fault, if the GPU failed.
    reason: FaultReason | None = None
    detail: str = ""
    faults: tuple[Fault, ...] = ()
    # Medians over the runs.
    mean_ms: float | None = None
    cv: float | None = None
    sm_clock_mhz: float | None = None
    limits: dict[str, float] = {}
    # Checks that were switched off, or had no measurement to check.
    skipped: tuple[Check, ...] = ()
    conditions: Conditions | None = None
    vitals: Vitals | None = None
    runs: tuple[Run, ...] = ()
    copies: tuple[Copy, ...] = ()
    # From the second process, which runs only when the first found something.
    confirming_runs: tuple[Run, ...] = ()
    confirming_copies: tuple[Copy, ...] = ()


class Pulse(Versioned, frozen=True, kw_only=True):
    """The body of `gpu.pulse.<node>`, and what `sublet pulse --json` prints."""

    node: Text
    at: UnixTime
    trigger: Trigger
    # Failed if any GPU failed, else passed if any passed.
    outcome: PulseOutcome
    sublet_version: str
    gpus: tuple[GpuPulse, ...]
