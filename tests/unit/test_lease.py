from hypothesis import given
from hypothesis import strategies as st

from sublet.contracts.leases import LeaseEnded, LeaseReturned, LeaseStarted
from sublet_executor.core import lease
from sublet_executor.core.lease import (
    Cause,
    Execute,
    Executed,
    Exited,
    Gone,
    HandedBack,
    Kill,
    Prepared,
    Renewed,
    SeenClean,
    Stop,
    Terminate,
    Tick,
)
from tests.support.samples import at, grant, lease_rules

CONTAINED = Prepared("keeper")
OWNER = Stop(Cause("preempted", "owner_resumed", "back", owner_signal="claim"))
CANCEL = Stop(Cause("released", "cancelled", "no need"), grace_seconds=10)


class Life:
    """One lease. Every event is delivered twice, and the second must change nothing."""

    def __init__(self, running=True, gpus=(0,), limit=None, **rules):
        self.rules = lease_rules(**rules)
        self.lease, _ = lease.begin(grant(gpus=gpus, time_limit_seconds=limit), "job", self.rules, at(0))
        if running:
            assert self(0, CONTAINED) == [Execute("a")]
            assert self(0, Executed()) == [LeaseStarted("a", at(0).wall)]

    def __call__(self, clock, event):
        self.lease, effects = lease.step(self.lease, event, self.rules, at(clock))
        if self.lease:
            assert lease.step(self.lease, event, self.rules, at(clock)) == (self.lease, [])
        return effects

    def outcome(self, clock):
        ended = (self(clock, Gone()) or self(clock + 1, Tick()))[0]
        return ended.status, ended.reason, ended.exit_code


def test_an_owner_gets_the_gpu_back_after_a_reading_that_began_once_the_guest_was_gone():
    life = Life()
    assert life(1, OWNER) == [Kill("a")]
    assert life(2, SeenClean("GPU-0", read_at=2)) == []
    assert life.outcome(3) == ("preempted", "owner_resumed", None)
    assert life(4, SeenClean("GPU-0", read_at=2.9)) == []
    assert life(5, SeenClean("GPU-0", read_at=4)) == [LeaseReturned("a", 4), HandedBack("a", "claim", 4)]
    assert life.lease is None


def test_each_gpu_of_a_lease_is_returned_by_its_own_reading():
    life = Life(gpus=(0, 1))
    life(1, Exited(0))
    assert life.outcome(1) == ("released", "exited", 0)
    assert (life(2, SeenClean("GPU-1", 2)), life.lease.held) == ([], {"GPU-0"})
    assert life(2, SeenClean("GPU-0", 2)) == [LeaseReturned("a")]


def test_a_signal_is_reported_as_a_shell_would():
    life = Life()
    life(1, Exited(-11, "SIGSEGV"))
    assert life.outcome(1) == ("failed", "exited", 139)


def test_a_cancel_sends_sigterm_then_sigkill_after_the_grace():
    life = Life()
    assert [life(1, CANCEL), life(10.9, Tick()), life(11, Tick())] == [[Terminate("a")], [], [Kill("a")]]


def test_an_owner_cuts_the_grace_short_and_the_first_cause_stands():
    life = Life()
    life(1, CANCEL)
    assert life(2, OWNER) == [Kill("a")]
    assert life.outcome(2) == ("released", "cancelled", None)


def test_a_lease_evicted_before_it_executed_is_a_refusal_and_needs_no_reading():
    life = Life(running=False)
    assert life(0, OWNER) == [Kill("a")]
    assert life(0, CONTAINED) == []
    assert life.outcome(1) == ("failed", "refused", None)
    assert life.lease is None


@given(st.integers(1, 6).flatmap(lambda count: st.permutations([f"step {n}" for n in range(count)])))
def test_a_guest_executes_with_the_last_of_any_number_of_steps(order):
    life = Life(running=False, preparation=tuple(sorted(order)))
    assert life(0, Prepared("no such step")) == []
    assert [life(0, Prepared(step)) for step in order] == [[]] * (len(order) - 1) + [[Execute("a")]]


def test_renewal_moves_the_deadline_but_never_past_the_cap_nor_back():
    life = Life()
    life(50, Renewed(until=1000))
    life(60, Renewed(until=120))
    assert [life(149, Tick()), life(150, Tick())] == [[], [Terminate("a")]]
    assert life.outcome(151) == ("expired", "not_renewed", None)


def test_a_node_that_does_not_renew_keeps_its_hard_cap():
    life = Life(renew=False)
    life(50, Renewed(until=150))
    assert life(100, Tick()) == [Terminate("a")]
    assert life.outcome(101) == ("expired", "lease_cap", None)


def test_restoring_uses_none_of_the_time_limit():
    life = Life(running=False, limit=2)
    assert (life(5, Tick()), life(5, CONTAINED)) == ([], [Execute("a")])
    assert [life(6, Tick()), life(7, Tick())] == [[], [Terminate("a")]]


def test_the_jobs_time_limit_outranks_renewal():
    life = Life(limit=120)
    life(90, Renewed(until=190))
    assert [life(119, Tick()), life(120, Tick())] == [[], [Terminate("a")]]
    assert life.outcome(121) == ("expired", "time_limit", None)


def test_a_guest_that_will_not_die_is_reported_once_and_keeps_its_gpu():
    life = Life()
    life(1, OWNER)
    assert (life(45.9, Tick()), life.lease.stuck) == ([], False)
    assert ([type(it) for it in life(46, Tick())], life.lease.stuck) == ([LeaseEnded], True)
    assert (life(100, Gone()), life.lease.held) == ([], {"GPU-0"})


EVENTS = [
    CONTAINED,
    Prepared("workspace"),
    Executed(),
    Exited(0),
    Exited(1),
    OWNER,
    CANCEL,
    Gone(),
    Tick(),
    Renewed(200),
    "clean",
]
PHASES = ["starting", "running", "stopping", "returning"]


@given(st.lists(st.tuples(st.sampled_from([0, 0.1, 11, 60]), st.sampled_from(EVENTS)), max_size=30))
def test_in_any_order_a_lease_runs_once_ends_once_and_yields_to_its_owner(script):
    life, clock, effects = Life(running=False, preparation=("keeper", "workspace")), 0, []
    for pause, event in script:
        clock += pause
        before = life.lease
        effects += life(clock, SeenClean("GPU-0", clock) if event == "clean" else event)
        kinds = [type(effect) for effect in effects]
        assert max(kinds.count(kind) for kind in (Execute, LeaseEnded, LeaseReturned)) <= 1
        assert Kill not in kinds or Execute not in kinds[kinds.index(Kill) :]
        if life.lease is None:
            assert kinds.index(LeaseEnded) < kinds.index(LeaseReturned)
            break
        assert PHASES.index(life.lease.phase_name) >= PHASES.index(before.phase_name)
        if event is OWNER:
            assert life.lease.phase_name == "returning" or life.lease.phase.killed


QUARANTINE = Stop(Cause("preempted", "quarantined", "Xid 79"), grace_seconds=10)


def test_a_failure_is_reported_once_a_reading_has_cleared_the_gpu_of_blame():
    life = Life()
    assert life(1, Exited(1)) + life(1, Gone()) + life(1.5, Tick()) == []
    ended, returned = life(1.6, SeenClean("GPU-0", 1.5))
    assert (ended.reason, ended.exit_code, returned) == ("exited", 1, LeaseReturned("a"))


def test_a_fault_of_the_gpu_excuses_a_failure_whichever_is_heard_of_first():
    for events in (
        [QUARANTINE, Exited(1), Gone()],
        [Exited(1), QUARANTINE, Gone()],
        [Exited(1), Gone(), QUARANTINE],
    ):
        life = Life()
        effects = [effect for event in events for effect in life(1, event)]
        assert (effects[-1].status, effects[-1].reason) == ("preempted", "quarantined")
        assert life(3, SeenClean("GPU-0", 2)) == [LeaseReturned("a")]


def test_a_quarantine_does_not_take_back_a_success():
    life = Life()
    life(1, Exited(0))
    life(1, QUARANTINE)
    assert life.outcome(1) == ("released", "exited", 0)
