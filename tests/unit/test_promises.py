"""Promises 1 and 4, under repeated, late and reordered messages, and every order of a claim and a grant."""

import copy
from collections import Counter

import pytest

from sublet.contracts.owner_api import DeviceView
from sublet_executor.core import lease
from sublet_executor.core.node import NodeState
from sublet_scheduler.state import State
from tests.support import world
from tests.support.samples import DEV, at, grant, lease_rules, reading


def test_the_promises_hold_in_a_hostile_world():
    seen = sum((world.run(seed) for seed in range(40)), Counter())
    # The world must reach the cases that matter, or it proves nothing.
    for case in ("succeeded", "failed", "cancelled", "preempted", "lost", "claim met"):
        assert seen[case] >= 10, case


def forgets_its_start_id(monkeypatch):
    refusal = NodeState._refusal
    replace = lease.replace
    monkeypatch.setattr(
        NodeState, "_refusal", lambda self, it, now: refusal(self, replace(it, start_id=self._start_id), now)
    )


def does_not_wait_for_memory(monkeypatch):
    monkeypatch.setattr(NodeState, "is_met", lambda self, claim_id, now: True)


def trusts_the_scheduler(monkeypatch):
    monkeypatch.setattr(NodeState, "_unavailable", lambda *_: None)


def never_resends(monkeypatch):
    monkeypatch.setattr(State, "_reconcile", lambda *_: None)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (forgets_its_start_id, "twice"),
        (does_not_wait_for_memory, "returned too soon"),
        (trusts_the_scheduler, "under a claim|two guests"),
        (never_resends, "was lost"),
    ],
)
def test_the_world_catches_a_planted_fault(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        sum((world.run(seed) for seed in range(200)), Counter())


class Race:
    """One owner, one GPU, and a grant that arrives twice. Each move is one thing that can happen next."""

    def __init__(self):
        self.node = NodeState(lease_rules(), "boot", DEV, at(0))
        self.clock = 10
        self.node.reading(reading(0, 10, count=1), at(10))
        self.to_come = ["lock", "grant", "grant"]
        self.locked = self.executed = self.alive = self.memory = self.returned = False

    def play(self, move):
        self.to_come.remove(move)
        self.clock += 0.01
        now, effects = at(self.clock), []
        if move == "lock":
            self.locked = True
            self.to_come += ["claim", "scan"]
        if self.locked and move in ("claim", "scan", "contained"):
            effects += self.node.claim("c", "olga", DeviceView(dev_filesystem=DEV), now)
        if move == "grant":
            effects += self.node.command(grant(), now)
        if move == "contained":
            effects += self.node.step("a", lease.Prepared("keeper"), now)
        if move == "die":
            self.alive = False
            self.to_come += ["free", "read"]
            effects += self.node.step("a", lease.Gone(), now)
        if move == "free":
            self.memory = False
            self.to_come.append("read")
        if move == "read":
            effects += self.node.reading(reading(0, self.clock, count=1, guests=("a",) * self.memory), now)
        for effect in effects:
            if isinstance(effect, lease.Prepare):
                self.alive = True
                self.to_come.append("contained")
            elif isinstance(effect, lease.Execute):
                assert not self.locked, "the guest executed after the claim's lock was taken"
                assert not self.executed
                self.executed = self.memory = True
            elif isinstance(effect, lease.Kill):
                self.to_come.append("die")
        self.returned = self.returned or ("c" in self.node.claims.by_id and self.node.is_met("c", now))
        assert not (self.returned and (self.alive or self.memory)), (
            "a guest is there after the claim returned"
        )

    def endings(self):
        if not self.to_come:
            yield self
        for move in sorted(set(self.to_come)):
            branch = copy.copy(self)
            branch.to_come, branch.node = list(self.to_come), copy.copy(self.node)
            vars(branch.node).update({k: dict(v) for k, v in vars(self.node).items() if isinstance(v, dict)})
            branch.node.claims = copy.deepcopy(self.node.claims)
            branch.play(move)
            yield from branch.endings()


def test_every_interleaving_of_a_claim_with_a_grant_ends_with_the_owner_alone():
    endings = Counter((race.returned, race.executed, bool(race.node.leases)) for race in Race().endings())
    assert set(endings) == {(True, True, False), (True, False, False)}
