"""Slurm's health check: drains or resumes this node as its sensor's health says."""

from sublet.client import local_sensor
from sublet.contracts.health_api import GetHealth, NodeHealth
from sublet.errors import SubletError
from sublet.host import paths
from sublet_slurm import drains, hooks, scontrol
from sublet_slurm.drains import Verdict


def check(breaker_pct: float) -> Verdict:
    """Check this node once. If the sensor or Slurm does not answer, this raises and the node stays as it is."""
    name = hooks.node_name()
    health = local_sensor.ask(paths.own_node_dir(), GetHealth())
    verdict = _drain_or_resume(name, health, breaker_pct)
    if verdict.action == "drain":
        again = _drain_or_resume(name, health, breaker_pct)
        if again.action == "resume":  # others drained themselves at the same moment
            return Verdict(name, "held_back", again.reason)
    return verdict


def _drain_or_resume(name: str, health: NodeHealth, breaker_pct: float) -> Verdict:
    nodes = drains.by_name(scontrol.nodes())
    if name not in nodes:
        raise SubletError(f"sinfo lists no node {name!r}; put it in a partition, or set SLURMD_NODENAME")
    verdict = drains.decide(name, health, nodes, breaker_pct)
    if verdict.action == "drain":
        scontrol.drain(name, verdict.reason)
    elif verdict.action == "resume":
        scontrol.undrain(name)
    return verdict
