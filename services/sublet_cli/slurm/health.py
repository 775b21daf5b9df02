"""The health check: the sensor's verdict, carried to Slurm."""

from sublet import paths
from sublet.client import sensor
from sublet.contracts.sensor import GetHealth, NodeHealth
from sublet.errors import SubletError
from sublet_cli.slurm import controller, drains, hooks
from sublet_cli.slurm.drains import Verdict


def check(breaker_pct: float) -> Verdict:
    """If the sensor or Slurm does not answer, this raises and the node stays as it is."""
    name = hooks.node_name()
    health = sensor.ask(paths.own_node_dir(), GetHealth(), NodeHealth)
    verdict = _settle(name, health, breaker_pct)
    if verdict.action == "drain" and (again := _settle(name, health, breaker_pct)).action == "resume":
        return Verdict(name, "held_back", again.reason)  # others drained themselves at the same moment
    return verdict


def _settle(name: str, health: NodeHealth, breaker_pct: float) -> Verdict:
    nodes = drains.by_name(controller.nodes())
    if name not in nodes:
        raise SubletError(f"sinfo lists no node {name!r}; put it in a partition, or set SLURMD_NODENAME")
    verdict = drains.judge(name, health, nodes, breaker_pct)
    if verdict.action == "drain":
        controller.drain(name, verdict.reason)
    elif verdict.action == "resume":
        controller.undrain(name)
    return verdict
