"""Whether a node should be drained in Slurm.

Nothing is stored. A drain is Sublet's if its reason says so, and the breaker counts the other nodes'
reasons, so this works without a broker.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from sublet.contracts.health import THRESHOLD_CHECKS, trips_breaker
from sublet.contracts.health_api import NodeHealth

_OURS = re.compile(r"sublet: (\w+) on GPU \d+: ")
# Somebody else has taken a node in one of these states out of service, whatever its reason says.
_TAKEN_OUT = frozenset(("down", "fail", "reboot_requested", "reboot_issued"))


class SlurmNode(NamedTuple):
    states: frozenset[str]
    has_gpus: bool
    reason: str

    @property
    def drained_for(self) -> str | None:
        """The check for which Sublet drained the node, or None if Sublet did not."""
        found = _OURS.match(self.reason)
        return found[1] if found and "drain" in self.states else None


class Verdict(Struct, frozen=True):
    """What `sublet slurm health-check --json` prints. `held_back` means that the breaker spared a faulty node."""

    node: str
    action: Literal["drain", "resume", "held_back", "none"]
    reason: str


def by_name(rows: Iterable[Sequence[str]]) -> dict[str, SlurmNode]:
    """Parse the rows of `scontrol.nodes`."""
    nodes = {}
    for name, state, gres, reason in rows:
        states = frozenset(re.findall(r"\w+", state.lower()))
        nodes[name] = SlurmNode(states, bool(re.search(r"\bgpu\b", gres)), reason)
    return nodes


def decide(name: str, health: NodeHealth, nodes: Mapping[str, SlurmNode], breaker_pct: float) -> Verdict:
    node = nodes[name]
    ours = node.drained_for is not None
    if node.states & _TAKEN_OUT or ("drain" in node.states and not ours):
        return Verdict(name, "none", f"somebody else took it out of service: {node.reason}")

    faults = [(fault, gpu.index) for gpu in health.gpus for fault in gpu.health.faults if fault.enforced]
    faults.sort(key=lambda it: (it[0].check in THRESHOLD_CHECKS, it[0].check != node.drained_for, it[1]))
    spared = None
    for fault, index in faults if health.enforcing else ():
        head = f"sublet: {fault.check} on GPU {index}: "
        reason = head + " ".join("".join(it if it.isprintable() else " " for it in fault.text).split())
        if fault.check in THRESHOLD_CHECKS and _one_too_many(name, fault.check, nodes, breaker_pct):
            why = f"too many nodes are drained for {fault.check}; see health.breaker_pct ({reason})"
            spared = spared or why
        elif ours and node.reason.startswith(head):
            return Verdict(name, "none", f"it stays drained: {node.reason}")
        else:
            return Verdict(name, "drain", reason)

    if not health.checked:
        return Verdict(name, "none", "its GPUs have not been checked yet")
    why = spared or ("no GPU is quarantined" if health.enforcing else "health.mode is observe")
    if ours:
        return Verdict(name, "resume", why)
    return Verdict(name, "held_back" if spared else "none", why)


def _one_too_many(name: str, check: str, nodes: Mapping[str, SlurmNode], breaker_pct: float) -> bool:
    """Whether draining this node trips the breaker. If too many drained at once, the last by name are resumed."""
    drained = sorted(other for other, node in nodes.items() if node.drained_for == check)
    place = (drained.index(name) if name in drained else len(drained)) + 1
    return trips_breaker(place, sum(node.has_gpus for node in nodes.values()), place, breaker_pct)
