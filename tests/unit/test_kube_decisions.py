import json

import pytest
from msgspec.structs import replace

from sublet.config.schema import Kube
from sublet.contracts.gpus import Gpu
from sublet.contracts.health import REASONS, Fault, Health, LastPulse
from sublet.contracts.health_api import NodeHealth
from sublet_kube import node_status, pods
from sublet_kube.node_status import Condition, KubeNode
from sublet_kube.pods import Pod

OURS = {"key": node_status.TAINT_KEY, "effect": "NoSchedule"}
READY = KubeNode(boot_id="b1", ready_since=1000)
HELD = replace(READY, taints=(OURS,))
PATTERNS = Kube().resources


def health(*checks, enforced=True, enforcing=True, checked=True, detail="bad", last_pulse=None):
    faults = tuple(
        Fault(check=it, reason=REASONS[it], detail=detail, measured={"mean_ms": 59.0}, enforced=enforced)
        for it in checks
    )
    shown = Health(faults=faults, last_pulse=last_pulse)
    gpu = Gpu(node="n", index=3, uuid="GPU-a", state="idle", reason="", health=shown)
    return NodeHealth((gpu,), pulses=True, enforcing=enforcing, checked=checked)


def showing(*checks, **options):
    return replace(READY, condition=node_status.condition(READY, health(*checks, **options), False, ()))


@pytest.mark.parametrize(
    ("node", "done", "wall", "expected"),
    [
        (READY, None, 1300, "validate"),
        (READY, None, 1301, "adopt"),
        (HELD, None, 9000, "validate"),
        (replace(READY, ready_since=None), None, 1001, None),
        (READY, READY.ready_period, 1001, None),
        (replace(READY, validated=READY.ready_period), None, 1001, None),
        (replace(READY, validated=READY.ready_period, ready_since=2000), None, 9000, "validate"),
        (replace(READY, validated=READY.ready_period, boot_id="b2"), None, 9000, "validate"),
    ],
)
def test_a_node_is_validated_once_for_each_boot_or_edge(node, done, wall, expected):
    assert node_status.action_on_ready(node, done, wall) == expected


@pytest.mark.parametrize(
    ("node", "found", "validating", "overruled", "expected"),
    [
        (HELD, health(), False, (), False),
        (READY, health(), True, (), True),
        (READY, health("latency"), False, (), True),
        (HELD, health("latency"), False, ("latency",), False),
        (READY, health("latency", "ecc"), False, ("latency",), True),
        (HELD, health("latency", enforced=False), False, (), False),
        (HELD, health("manual", enforcing=False), True, (), False),
        (HELD, health(checked=False), False, (), True),
        (READY, health(checked=False), False, (), False),
    ],
)
def test_when_a_node_is_tainted(node, found, validating, overruled, expected):
    assert node_status.should_taint(node, found, validating, overruled) is expected


def test_only_our_key_with_our_effect_is_touched():
    others = [{"key": "a", "value": "b", "effect": "NoSchedule"}, OURS | {"effect": "NoExecute"}]
    with_ours = KubeNode(taints=(OURS | {"value": "true"}, *others))
    assert node_status.taints(KubeNode(taints=tuple(others)), True) == [*others, OURS]
    assert node_status.taints(with_ours, True) == list(with_ours.taints)
    assert node_status.taints(with_ours, False) == others


def test_the_condition_gives_the_reason_and_the_measured_values():
    assert showing("variance").condition == Condition(
        "True", "high_variance", "GPU 3 [variance] bad (GPU-a, mean_ms=59)"
    )
    assert showing(last_pulse=LastPulse(0, "could_not_run", "no CuPy")).condition == Condition(
        "False", "passed", "GPU 3 passed the passive checks; no pulse: no CuPy (GPU-a)"
    )


@pytest.mark.parametrize("state", ["unknown", "quarantined"])
def test_a_gpu_that_cannot_be_read_or_is_stuck_has_not_passed(state):
    (gpu,) = health(last_pulse=LastPulse(0, "passed", "")).gpus
    shown = node_status.condition(READY, replace(health(), gpus=(gpu, replace(gpu, state=state))), False, ())
    assert (shown.status, shown.reason) == ("Unknown", "gpu_unknown")


def test_a_fault_stands_until_a_restarted_sensor_has_looked():
    failed = showing("ecc")
    assert node_status.condition(failed, health(checked=False), True, ()) == failed.condition
    assert node_status.condition(failed, health(), False, ()).reason == "passed"


def test_a_silent_sensor_ends_a_hold_and_not_a_quarantine():
    failed = replace(showing("ecc"), taints=(OURS,))
    assert node_status.without_sensor(failed) == (failed.condition, True)
    condition, tainted = node_status.without_sensor(HELD)
    assert (condition.status, tainted) == ("Unknown", False)


@pytest.mark.parametrize(
    ("fleet", "expected"),
    [
        ([showing("latency")], set()),
        ([showing("latency")] * 2 + [showing()] * 6, set()),
        ([showing("latency")] * 2 + [showing()] * 5 + [READY] * 50, {"latency"}),
        ([showing("latency", enforced=False), showing("latency", "clock")], {"latency"}),
        ([showing("latency"), showing("clock")], set()),
        ([showing("ecc", "lifetime_ecc")] * 2, {"lifetime_ecc"}),
        ([showing("latency"), showing("latency", enforcing=False)], set()),
        ([showing("latency"), replace(showing("latency"), ready_since=None)], set()),
        ([showing("manual", detail="see\nGPU 1 [latency]")] * 2, set()),
    ],
)
def test_the_breaker_counts_each_threshold_over_the_nodes_that_report(fleet, expected):
    assert node_status.overruled(fleet, 25) == expected


def pod(*resources, uid="p", phase="Running", **fields):
    return Pod(uid=uid, name=uid, phase=phase, resources=frozenset(resources), **fields)


def checkpoint(**given):
    entries = [
        {"PodUID": uid, "ContainerName": name, "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"-1": [name]}}
        for uid, names in given.items()
        for name in names
    ]
    return json.dumps({"Data": {"PodDeviceEntries": entries or None}, "Checksum": 1}).encode()


def test_which_pods_are_owners():
    owners = [
        pod("nvidia.com/gpu.shared"),
        pod("nvidia.com/mig-1g.10gb", phase="Unknown"),
        pod(has_resource_claims=True),
    ]
    others = [
        pod("cpu", "nvidia.com/hostdev"),
        *(pod("nvidia.com/gpu", phase=it) for it in ("Succeeded", "Failed")),
    ]
    assert [it for it in owners + others if pods.is_owner(it, PATTERNS)] == owners


def test_running_pods_are_owed_what_the_kubelet_gave_them():
    owners = [pod("nvidia.com/gpu", "cpu"), pod("nvidia.com/gpu", uid="q")]
    record = checkpoint(p=["GPU-a", "GPU-b"], q=["GPU-c::2"], gone=["GPU-d"])
    assert pods.gpus_needed(owners, PATTERNS, record) == {"GPU-a", "GPU-b", "GPU-c"}


@pytest.mark.parametrize(
    ("owner", "record"),
    [
        (pod("nvidia.com/gpu", phase="Pending"), checkpoint(p=["GPU-a"])),
        (pod("nvidia.com/gpu", has_resource_claims=True), checkpoint(p=["GPU-a"])),
        (pod("nvidia.com/gpu", "nvidia.com/gpu.shared"), checkpoint(p=["GPU-a"])),
        (pod("nvidia.com/gpu"), checkpoint(p=["GPU-a", "MIG-b"])),
        (pod("nvidia.com/gpu"), checkpoint(q=["GPU-a"])),
        (pod("nvidia.com/gpu"), checkpoint()),
        (pod("nvidia.com/gpu"), checkpoint(p=["GPU-a"])[:-9]),
        (pod("nvidia.com/gpu"), b""),
    ],
)
def test_in_doubt_every_gpu_is_owed(owner, record):
    assert pods.gpus_needed([owner], PATTERNS, record) is None
