import pytest

from sublet.contracts.health import REASONS, Fault, Health
from sublet.contracts.health_api import NodeHealth
from sublet_slurm.drains import by_name, decide
from tests.support.samples import gpu

SLOW = ("idle+drain", "sublet: latency on GPU 1: latency_threshold_exceeded: as before")


def fault(check, detail="bad", **fields):
    return Fault(check=check, reason=REASONS[check], detail=detail, **fields)


def verdict(*faults, state=("idle", "none"), others=(), name="n4", total=8, checked=True, enforcing=True):
    """`others` are the states of n0, n1 and so on. Nodes with no GPUs do not count towards the breaker."""
    states = {f"n{number}": ("idle", "none") for number in range(total)}
    states |= {f"n{number}": it for number, it in enumerate(others)} | {name: state}
    rows = [(node, it[0], "gpu:h100:8(S:0-1)", it[1]) for node, it in states.items()]
    rows += [(f"cpu{number}", "idle", "(null)", "none") for number in range(50)]
    health = NodeHealth((gpu(0), gpu(1, health=Health(faults=faults))), False, enforcing, checked)
    return decide(name, health, by_name(rows * 2), 25)


def test_the_reason_names_the_check_and_the_gpu_on_one_line():
    found = verdict(fault("manual", "fan\n\x1b rattles"))
    assert (found.action, found.reason) == ("drain", "sublet: manual on GPU 1: manual: fan rattles")


@pytest.mark.parametrize(
    ("faults", "options", "action"),
    [
        ([], {}, "none"),
        ([], {"state": SLOW}, "resume"),
        ([], {"state": SLOW, "checked": False}, "none"),
        ([fault("latency")], {"state": SLOW}, "none"),
        ([fault("ecc")], {"state": SLOW}, "drain"),
        ([fault("ecc")], {"checked": False}, "drain"),
        ([fault("latency", enforced=False)], {}, "none"),
        ([fault("manual")], {"enforcing": False}, "none"),
        ([fault("latency")], {"state": SLOW, "enforcing": False}, "resume"),
    ],
)
def test_a_node_is_drained_while_a_gpu_is_quarantined(faults, options, action):
    assert verdict(*faults, **options).action == action


def test_a_gpu_with_no_name_and_no_fault_does_not_keep_a_node_drained():
    nodes = by_name([("n0", SLOW[0], "gpu:2", SLOW[1])])
    gpus = (gpu(0, uuid="unknown-0", state="unknown"), gpu(1))
    assert decide("n0", NodeHealth(gpus, False, True, True), nodes, 25).action == "resume"


@pytest.mark.parametrize("faults", [[], [fault("ecc")]])
@pytest.mark.parametrize(
    "state",
    [
        ("mixed+drain", "new fans"),
        ("idle+drain", "sublet: upgrading it"),
        ("down+not_responding", "Not responding"),
        ("down+drain", SLOW[1]),
        ("idle+drain+reboot_requested", SLOW[1]),
    ],
)
def test_what_somebody_else_did_is_left_alone(state, faults):
    assert verdict(*faults, state=state).action == "none"


@pytest.mark.parametrize(
    ("checks", "options", "action"),
    [
        (["latency"], {"others": [SLOW]}, "drain"),
        (["latency"], {"others": [SLOW] * 2}, "held_back"),
        (["variance"], {"others": [SLOW] * 2}, "drain"),
        (["latency", "ecc"], {"others": [SLOW] * 2}, "drain"),
        (["ecc"], {"others": [("idle+drain", "sublet: ecc on GPU 0: x")] * 4}, "drain"),
        (["latency"], {"name": "n0", "total": 1}, "drain"),
        # Four drained at once, and the first two by name stay so.
        (["latency"], {"others": [SLOW] * 4, "state": SLOW, "name": "n1"}, "none"),
        (["latency"], {"others": [SLOW] * 4, "state": SLOW, "name": "n2"}, "resume"),
    ],
)
def test_one_threshold_drains_no_more_than_its_share_of_the_cluster(checks, options, action):
    assert verdict(*map(fault, checks), **options).action == action
