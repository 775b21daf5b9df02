"""Decides what a Node should show. The condition says what the sensor found, and the taint keeps pods off.

All that must outlast a restart is stored on the Node itself, so each decision starts from what is there.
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

# A node first seen this long after it turned Ready is already in service, and installing Sublet must not taint it.
_FRESH_SECONDS = 300
# A GPU can be quarantined without a fault, while a process on it will not die.
_IN_DOUBT = ("unknown", "quarantined")
# Other nodes parse these two parts of a condition's message, to count for the breaker.
_OBSERVING = "Observing only."
_FAULT_LINE = re.compile(r"^GPU \d+ \[(\w+)\]", re.MULTILINE)


class Condition(Struct, frozen=True):
    status: str
    reason: str
    message: str


class KubeNode(Struct, frozen=True, kw_only=True):
    version: str = ""
    boot_id: str = ""
    # None while the Node is not Ready.
    ready_since: float | None = None
    # The last `ready_period` that was validated or adopted.
    validated: str | None = None
    taints: tuple[Mapping[str, object], ...] = ()
    condition: Condition | None = None

    @property
    def ready_period(self) -> str | None:
        """A name for the current period of being Ready. It has the boot's id, since a quick reboot changes only that."""
        return None if self.ready_since is None else f"{self.boot_id}/{self.ready_since:.0f}"

    @property
    def tainted(self) -> bool:
        return any(map(_is_ours, self.taints))


def _is_ours(taint: Mapping[str, object]) -> bool:
    return (taint.get("key"), taint.get("effect")) == (TAINT_KEY, TAINT_EFFECT)


def taints(node: KubeNode, tainted: bool) -> list[Mapping[str, object]]:
    """The Node's taints, with Sublet's added or removed. The API can only write the whole list."""
    if tainted == node.tainted:
        return list(node.taints)
    others = [it for it in node.taints if not _is_ours(it)]
    return [*others, {"key": TAINT_KEY, "effect": TAINT_EFFECT}] if tainted else others


def action_on_ready(node: KubeNode, done: str | None, wall: float) -> Literal["validate", "adopt"] | None:
    """What a Node needs after turning Ready. `done` is a period that was handled, but perhaps not yet recorded."""
    if node.ready_since is None or node.ready_period in (done, node.validated):
        return None
    in_service = not (done or node.validated or node.tainted) and wall - node.ready_since > _FRESH_SECONDS
    return "adopt" if in_service else "validate"


def _faults(health: NodeHealth) -> list[tuple[Gpu, Fault]]:
    """All faults on the node, those that quarantine first."""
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
        return node.condition  # a sensor that has just started has not shown its saved faults yet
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


def should_taint(node: KubeNode, health: NodeHealth, validating: bool, overruled: Collection[str]) -> bool:
    if not health.enforcing:
        return False
    quarantined = any(it.enforced and it.check not in overruled for _, it in _faults(health))
    return quarantined or validating or (node.tainted and not health.checked)


def without_sensor(node: KubeNode) -> tuple[Condition, bool]:
    """The condition and taint after a long silence of the sensor. A known fault stays; a validation's taint ends."""
    if node.condition and node.condition.status == "True":
        return node.condition, node.tainted
    advice = "The node's sensor gives no verdict; see the log of Sublet's node container."
    return Condition("Unknown", "sensor_silent", advice), False


def may_be_overruled(health: NodeHealth) -> frozenset[str]:
    """The checks for which the other Nodes must be asked before this one is tainted."""
    enforced = (it.check for _, it in _faults(health) if it.enforced and health.enforcing)
    return frozenset(THRESHOLD_CHECKS.intersection(enforced))


def overruled(all_nodes: Iterable[KubeNode], breaker_pct: float) -> frozenset[str]:
    """The checks that too many Nodes fail. A Node that is down, or only observes, is not counted."""
    messages = [
        it.condition.message
        for it in all_nodes
        if it.condition and it.ready_period and not it.condition.message.startswith(_OBSERVING)
    ]
    failing = Counter(check for message in messages for check in set(_FAULT_LINE.findall(message)))
    return frozenset(
        check
        for check in THRESHOLD_CHECKS
        if trips_breaker(failing[check], len(messages), failing[check], breaker_pct)
    )
