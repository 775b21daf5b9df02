"""What a Node should show: the condition says what the sensor found, and the taint acts on it.

All that must outlast a restart is on the Node itself, so each decision starts from what is there.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from msgspec import Struct

from sublet.contracts.gpus import Gpu
from sublet.contracts.health import THRESHOLD_CHECKS, Fault, trips_breaker
from sublet.contracts.health_api import NodeHealth

TAINT_KEY, TAINT_EFFECT = "sunk.coreweave.com/zombie-quarantine", "NoSchedule"
CONDITION = "GPUStraggler"
VALIDATED = "sublet/validated"

# A node first seen this long after it turned Ready is in service, and installing Sublet must not stop that.
_FRESH_SECONDS = 300
# With no fault, a GPU is quarantined while a process on it will not die.
_IN_DOUBT = ("unknown", "quarantined")
# Other nodes read these two parts of a message, for the breaker.
_OBSERVING = "Observing only."
_FAULT_LINE = re.compile(r"^GPU \d+ \[(\w+)\]", re.MULTILINE)


class Condition(Struct, frozen=True):
    status: str
    reason: str
    message: str


class KubeNode(Struct, frozen=True, kw_only=True):
    version: str = ""
    boot_id: str = ""
    # Null while it is not Ready.
    ready_since: float | None = None
    # The last `edge` that was dealt with.
    validated: str | None = None
    taints: tuple[Mapping[str, object], ...] = ()
    condition: Condition | None = None

    @property
    def edge(self) -> str | None:
        """Names this spell of being Ready. A quick reboot changes only the boot's id."""
        return None if self.ready_since is None else f"{self.boot_id}/{self.ready_since:.0f}"

    @property
    def tainted(self) -> bool:
        return any(map(_is_ours, self.taints))


def _is_ours(taint: Mapping[str, object]) -> bool:
    return (taint.get("key"), taint.get("effect")) == (TAINT_KEY, TAINT_EFFECT)


def taints(node: KubeNode, tainted: bool) -> list[Mapping[str, object]]:
    """The Node's whole list, which can only be written whole."""
    if tainted == node.tainted:
        return list(node.taints)
    others = [it for it in node.taints if not _is_ours(it)]
    return [*others, {"key": TAINT_KEY, "effect": TAINT_EFFECT}] if tainted else others


def arrival(node: KubeNode, done: str | None, wall: float) -> Literal["validate", "adopt"] | None:
    """What a Node needs for having turned Ready. `done` is an edge dealt with, but perhaps not yet recorded."""
    if node.ready_since is None or node.edge in (done, node.validated):
        return None
    in_service = not (done or node.validated or node.tainted) and wall - node.ready_since > _FRESH_SECONDS
    return "adopt" if in_service else "validate"


def _faults(health: NodeHealth) -> list[tuple[Gpu, Fault]]:
    """Those that quarantine come first."""
    found = [(gpu, fault) for gpu in health.gpus for fault in gpu.health.faults]
    return sorted(found, key=lambda it: not it[1].enforced)


def _name(gpu: Gpu) -> str:
    return f"{gpu.uuid}, simulated" if gpu.simulated else gpu.uuid


def _fault_line(gpu: Gpu, fault: Fault) -> str:
    values = "".join(f", {name}={value:g}" for name, value in fault.measured.items())
    return f"GPU {gpu.index} [{fault.check}] {' '.join(fault.detail.split())} ({_name(gpu)}{values})"


def _clean_line(gpu: Gpu) -> str:
    pulse = gpu.health.last_pulse
    if gpu.state in _IN_DOUBT:
        found = f"shows no fault, but its state is {gpu.state}"
    elif pulse and pulse.outcome == "passed":
        found = "passed its last pulse"
    else:
        found = "passed the passive checks" + (f"; no pulse: {pulse.detail}" if pulse else "")
    return f"GPU {gpu.index} {' '.join(found.split())} ({_name(gpu)})"


def condition(node: KubeNode, health: NodeHealth, validating: bool, overruled: Collection[str]) -> Condition:
    faults = _faults(health)
    if not (faults or health.checked) and node.condition and node.condition.status == "True":
        return node.condition  # a sensor that has just started has yet to show what it has kept
    if not faults and (validating or not health.checked):
        return Condition("Unknown", "validating", "The GPUs are being checked.")
    if not faults:
        in_doubt = any(gpu.state in _IN_DOUBT for gpu in health.gpus)
        status, reason = ("Unknown", "gpu_unknown") if in_doubt else ("False", "passed")
        return Condition(status, reason, "\n".join(map(_clean_line, health.gpus)))
    lines = [_fault_line(gpu, fault) for gpu, fault in faults]
    spared = sorted({it.check for _, it in faults if it.check in overruled or not it.enforced})
    if not health.enforcing:
        lines.insert(0, _OBSERVING)
    elif spared:
        lines.append(f"No taint for {', '.join(spared)}: too many nodes fail so. Check the limit.")
    return Condition("True", faults[0][1].reason, "\n".join(lines))


def tainted(node: KubeNode, health: NodeHealth, validating: bool, overruled: Collection[str]) -> bool:
    if not health.enforcing:
        return False
    quarantined = any(it.enforced and it.check not in overruled for _, it in _faults(health))
    return quarantined or validating or (node.tainted and not health.checked)


def without_sensor(node: KubeNode) -> tuple[Condition, bool]:
    """The condition and the taint once the sensor has long been silent. A known fault stands, and a hold ends."""
    if node.condition and node.condition.status == "True":
        return node.condition, node.tainted
    advice = "The node's sensor gives no verdict; see the log of Sublet's node container."
    return Condition("Unknown", "sensor_silent", advice), False


def may_be_overruled(health: NodeHealth) -> frozenset[str]:
    """The checks for which the other Nodes must be asked before this one is tainted."""
    enforced = (it.check for _, it in _faults(health) if it.enforced and health.enforcing)
    return frozenset(THRESHOLD_CHECKS.intersection(enforced))


def overruled(fleet: Iterable[KubeNode], breaker_pct: float) -> frozenset[str]:
    """The checks that too many Nodes fail. One that is down, or only observes, has no say."""
    messages = [
        it.condition.message
        for it in fleet
        if it.condition and it.edge and not it.condition.message.startswith(_OBSERVING)
    ]
    failing = Counter(check for message in messages for check in set(_FAULT_LINE.findall(message)))
    return frozenset(
        check
        for check in THRESHOLD_CHECKS
        if trips_breaker(failing[check], len(messages), failing[check], breaker_pct)
    )
