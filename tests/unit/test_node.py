import json

import pytest

from sublet import __version__
from sublet.contracts import features
from sublet.contracts.base import encode
from sublet.contracts.health import Health
from sublet.contracts.leases import Hello, Recorded, Release, Renew, decode_command
from sublet.contracts.owner_api import DeviceView
from sublet.contracts.sensor_link import StartPulse
from sublet_executor.core.lease import Gone, Kill, Prepare, Prepared, Terminate
from sublet_executor.core.node import NodeState
from tests.support.samples import DEV, at, gpu, grant, lease_rules, reading

NOW = at(10)


def node_with(*leases, **rules):
    node = NodeState(lease_rules(**rules), "boot", DEV, at(0))
    for index in range(2):
        node.reading(reading(index, 10), NOW)
    for index, lease_id in enumerate(leases):
        node.command(grant(lease_id, [index]), NOW)
        node.step(lease_id, Prepared("keeper"), NOW)
    return node


def claim(node, *gpus):
    return node.claim("c", "olga", DeviceView(gpus=gpus or None, dev_filesystem=DEV), NOW)


def ending(node, lease_id="a"):
    ended = node.step(lease_id, Gone(), NOW)[0]
    return ended.status, ended.reason


def test_a_repeated_grant_starts_once():
    node = node_with()
    assert [node.command(grant(), NOW), node.command(grant(), NOW)] == [[Prepare("a")], []]


@pytest.mark.parametrize(
    ("prepare", "offered", "detail"),
    [
        (lambda node: None, grant(node_clock=-21), "the grant arrived too late"),
        (lambda node: None, grant(gpus=[0, 5]), "there is no fresh reading of GPU-5"),
        (lambda node: None, grant(gpus=[0, 0]), "the grant must name each of its GPUs once"),
        (lambda node: node.command(grant("b", [1]), NOW), grant(gpus=[0, 1]), "GPU 1 has a guest"),
        (lambda node: claim(node, "0"), grant(), "GPU 0 is claimed"),
        (
            lambda node: (claim(node), node.claims.end("c", NOW.clock)),
            grant(),
            "the owner of GPU 0 was just there",
        ),
        (lambda node: node.training([], 1, NOW), grant(), "the owner of GPU 0 was just there"),
        (lambda node: node.sensor_lost(NOW), grant(), "there is no fresh reading of GPU-0"),
        (lambda node: node.close(NOW), grant(), "the node is not lending"),
        (
            lambda node: node.reading(
                reading(0, 10, gpu=gpu(0, lendable_in_seconds=None, reason="in use")), NOW
            ),
            grant(),
            "GPU 0: in use",
        ),
    ],
)
def test_a_grant_is_refused_whole_and_for_good(prepare, offered, detail):
    node = node_with()
    prepare(node)
    (refusal,) = node.command(offered, NOW)
    assert (refusal.reason, refusal.detail) == ("refused", detail)
    assert (node.command(grant(), NOW), "a" in node.leases) == ([], False)


def test_a_node_that_only_observes_starts_nothing():
    assert node_with(lending=False).command(grant(), NOW)[0].reason == "refused"


def test_a_node_starts_only_the_jobs_of_its_own_users():
    (refusal,) = node_with(users=("bob",)).command(grant(), NOW)
    assert (refusal.reason, refusal.detail) == ("refused", "the node does not run jobs of alice")
    assert node_with(users=("alice",)).command(grant(), NOW) == [Prepare("a")]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda sent: sent["launch"].update(hologram="cuda:12"), "hologram"),
        (lambda sent: sent["launch"].update(pin="bus"), "bus"),
        (lambda sent: sent.update(deposit=1), "deposit"),
        (lambda sent: sent.update(v=99), "99"),
    ],
)
def test_a_grant_that_is_not_fully_understood_is_refused_for_good(change, named):
    node, sent = node_with(), json.loads(encode(grant()))
    change(sent)
    newer = decode_command(json.dumps(sent).encode())
    (refusal,) = node.command(newer, NOW)
    assert (refusal.lease_id, refusal.reason) == ("a", "refused")
    assert "upgrade the node" in refusal.detail
    assert named in refusal.detail
    assert (node.command(newer, NOW), node.command(grant(), NOW), node.leases) == ([], [], {})


def test_a_node_advertises_its_version_and_features(monkeypatch):
    monkeypatch.setattr(features, "KNOWN", ("image",))
    status = node_with().status(1, NOW)
    assert (status.version, status.features) == (__version__, ("image",))


def test_a_grant_made_for_an_earlier_executor_is_lost_since_it_may_have_run():
    assert node_with().command(grant(start_id="earlier"), NOW)[0].reason == "lost"


def test_a_deposed_leader_is_ignored():
    node = node_with("a")
    node.command(Hello(2), NOW)
    assert node.command(grant("b", [1]), NOW) + node.command(Release(1, "a", ""), NOW) == []


def test_a_release_that_overtakes_its_grant_keeps_it_from_starting():
    node = node_with()
    assert node.command(Release(1, "a", "cancelled"), NOW)[0].reason == "cancelled"
    assert node.command(grant(), NOW) == []


def test_a_lease_is_forgotten_only_when_its_grant_would_be_stale():
    node = node_with()
    node.command(Release(1, "a", ""), NOW)
    node.command(Recorded(1, "a"), NOW)
    node.tick(at(40))
    assert node.command(grant(), at(40)) == []
    node.tick(at(40.1))
    assert node.command(grant(), at(40.1))[0].detail == "the grant arrived too late"


def test_a_renewal_for_another_executors_clock_is_ignored():
    node = node_with("a")
    node.command(Renew(1, ("a",), "earlier", 50, 100), at(50))
    assert node.leases["a"].expires_at == 110
    node.command(Renew(1, ("a",), "boot", 45, 100), at(50))
    assert node.leases["a"].expires_at == 145


def test_a_claim_evicts_its_gpus_and_waits_for_their_memory():
    node = node_with("a", "b")
    assert claim(node, "1") == [Kill("b")]
    assert node.still_held("c", NOW) == ["GPU 1 still has processes of job 7"]
    node.step("b", Gone(), NOW)
    for lingering in ({"guests": ("b",)}, {"residue": True}):
        node.reading(reading(1, 11, **lingering), at(11))
        assert node.still_held("c", at(11)) == ["GPU 1 still has memory of job 7"]
    node.reading(reading(1, 12), at(12))
    assert node.is_met("c", at(12))


def test_a_claim_on_a_gpu_with_no_guest_is_met_at_once_even_with_no_sensor():
    node = node_with()
    node.sensor_lost(NOW)
    assert (claim(node), node.is_met("c", NOW)) == ([], True)


def test_a_claim_found_before_the_gpus_are_known_covers_them_once_they_are():
    node = NodeState(lease_rules(), "boot", DEV, NOW)
    claim(node, "1")
    assert not node.is_met("c", NOW)
    for index in range(2):
        node.reading(reading(index, 10), NOW)
    assert (node.claims.by_id["c"].selection.uuids, node.is_met("c", NOW)) == ({"GPU-1"}, True)


def test_a_node_may_give_its_guests_a_grace():
    assert claim(node_with("a", evict_grace_seconds=2)) == [Terminate("a")]


def test_an_owners_process_evicts_that_gpu_alone():
    assert node_with("a", "b").reading(reading(1, 10, owner="in use"), NOW) == [Kill("b")]


@pytest.mark.parametrize(
    ("named", "age", "killed"),
    [([1], 0, "b"), (["GPU-0"], 0, "a"), ([], 0, "ab"), ([0, 7], 0, "ab"), ([], 5, "ab"), ([], 5.1, "")],
)
def test_a_training_event_evicts_what_it_names_or_all_in_doubt_unless_it_is_old(named, age, killed):
    node = node_with("a", "b")
    assert node.training(named, age, NOW) == [Kill(lease_id) for lease_id in killed]
    assert node.training(named, age, NOW) == []


def test_a_guest_on_a_gpu_it_did_not_lease_is_stopped_and_that_gpus_own_guest_is_not():
    node = node_with("a", "b")
    assert node.reading(reading(1, 10, guests=("a", "b")), NOW) == [Kill("a")]
    assert node.leases["a"].held == {"GPU-0", "GPU-1"}
    assert ending(node) == ("failed", "wrong_gpu")


@pytest.mark.parametrize(
    "blind",
    [
        lambda node: node.sensor_lost(NOW),
        lambda node: node.tick(at(15.1)),
        lambda node: node.reading(reading(0, 10, readable=False), NOW),
    ],
)
def test_a_node_that_cannot_see_a_gpu_evicts_its_guest(blind):
    node = node_with("a")
    assert blind(node) == [Kill("a")]
    assert ending(node) == ("preempted", "gpu_unreadable")


def stalled_until(second):
    """A node with a guest, whose sensor has said every second that the whole driver is stalled."""
    node = node_with("a")
    for now in range(13, second + 1):
        assert node.reading(reading(0, 10, stalled_at=now), at(now)) + node.tick(at(now)) == []
    return node


def test_a_stall_of_the_whole_driver_evicts_after_30_seconds_and_nothing_starts_meanwhile():
    node = stalled_until(40)
    node.reading(reading(1, 10, stalled_at=40), at(40))
    assert node.command(grant("b", [1], node_clock=40), at(40))[0].reason == "refused"
    assert node.tick(at(40.1)) == [Kill("a")]


@pytest.mark.parametrize(
    "event",
    [
        lambda node: node.tick(at(25.1)),
        lambda node: node.sensor_lost(at(20)),
        lambda node: node.claim("c", "olga", DeviceView(dev_filesystem=DEV), at(20)),
    ],
    ids=["sensor frozen", "sensor killed", "claim"],
)
def test_a_stall_keeps_no_guest_from_an_owner_or_a_failed_sensor(event):
    assert event(stalled_until(20)) == [Kill("a")]


def test_a_gpu_that_is_not_the_nodes_own_is_neither_locked_nor_pulsed():
    node, left_out = node_with(), reading(1, 10, excluded=True)
    assert (node.changes_gpus(left_out), node.changes_gpus(reading(1, 10))) == (True, False)
    node.reading(left_out, NOW)
    asked = StartPulse(lease_id="p", gpus=("GPU-1",), runs=1, copies=False, decided_at=10)
    assert (node.own_gpus, node.pulse_grant(asked, "python", NOW)) == (
        [gpu(0)],
        "it is not this node's to lend",
    )


def test_a_stale_reading_shows_no_measurement():
    node = node_with()
    node.reading(reading(0, 10, gpu=gpu(0, memory_used_bytes=5, health=Health(temperature_c=40))), NOW)
    shown = next(node.shown(at(16)))
    assert (shown.memory_used_bytes, shown.health.temperature_c) == (None, None)
