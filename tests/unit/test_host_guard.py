"""The rules that keep the host's CPU, disk and memory for its owner."""

import pytest

from sublet.config.schema import Guests
from sublet_executor.core import cpu_sharing, floors
from sublet_executor.core.cpu_sharing import GuestLoad, Sharing, Window, Yielding
from sublet_executor.core.floors import DiskLedger, GuestWrites
from sublet_executor.guests.guest_cgroups import highest_uncapped
from sublet_executor.guests.resource_limits import ResourceLimits
from tests.support.samples import GIB, grant
from tests.support.scheduler import VirtualScheduler

MIB, TIB = 2**20, 2**40


def shares(cpus, owner_alone, owner_beside, guest_beside, guest_cpus=None):
    """Run the rule for two minutes. Returns the share of its cores that the owner kept, and of its time the guest ran."""
    state, kept, ran = Sharing(), 0, 0
    for turn in range(1, 601):
        runs = not isinstance(state, Yielding)
        owner, guest = (owner_beside, guest_beside) if runs else (owner_alone, 0)
        idle = dict.fromkeys(range(cpus), 1 - (owner + guest) / cpus)
        loads = {"a": GuestLoad(guest, frozenset(guest_cpus or range(cpus)))}
        state = cpu_sharing.step(state, Window(turn / 5, 0.2, idle, loads))
        kept, ran = kept + (owner / owner_alone if owner_alone else 1), ran + runs
    return kept / 600, ran / 600


@pytest.mark.parametrize(("cpus", "alone", "beside"), [(1, 1, 0.5), (1, 1, 0.91), (2, 1, 0.66), (64, 64, 10)])
def test_a_guest_in_the_owners_way_is_paused_but_has_its_turns(cpus, alone, beside):
    kept, ran = shares(cpus, alone, beside, cpus - beside)
    assert (kept > 0.97, ran > 0.02) == (True, True)


@pytest.mark.parametrize(
    ("owner", "guest", "least"),
    [(0, 8, 1), (4, 2, 1), (8, 0, 1), (2, 6, 0.9)],
    ids=["alone", "room", "asleep", "fits"],
)
def test_a_guest_that_costs_the_owner_nothing_runs(owner, guest, least):
    assert shares(8, owner, owner, guest)[1] >= least


def test_a_guest_that_hardly_uses_the_cpu_is_not_paused_with_one_that_spins():
    loads = {"quiet": GuestLoad(0.004, frozenset({0})), "spins": GuestLoad(0.4, frozenset({0}))}
    assert cpu_sharing.step(Sharing(), Window(1, 0.2, {0: 0}, loads)).paused == {"spins"}


def test_guests_are_not_paused_for_each_other_and_only_those_on_the_busy_cpu_are():
    first, second = frozenset({0}), frozenset({1})
    loads = {"a": GuestLoad(0.5, first), "b": GuestLoad(0.5, first), "c": GuestLoad(0.5, second)}
    assert cpu_sharing.step(Sharing(), Window(1, 0.2, {0: 0, 1: 0, 2: 1}, loads)).paused == {"c"}


@pytest.mark.parametrize(
    ("size", "free", "floor"),
    [
        (64 * MIB, 60 * MIB, 30 * MIB),
        (200 * GIB, 90 * GIB, 20 * GIB),
        (10 * TIB, 5 * TIB, 100 * GIB),
        (10 * TIB, GIB, GIB // 2),
    ],
)
def test_the_default_floor_of_a_disk(size, free, floor):
    ledger = DiskLedger(None, size, free, 0)
    assert (ledger.floor_bytes, ledger.is_short) == (floor, False)


def look(ledger, now, free, **written):
    guests = {name: GuestWrites(size and size * GIB) for name, size in written.items()}
    return ledger.look(free * GIB, guests, list(guests), now)


def test_the_largest_guest_goes_first_and_the_next_only_if_that_did_not_help():
    ledger = DiskLedger(None, 200 * GIB, 100 * GIB, 0)
    assert look(ledger, 1, 60, a=30, b=10, c=0) == []
    assert look(ledger, 99, 19, a=30, b=10, c=0) == ["a"]
    assert look(ledger, 100, 18, b=10, c=0) == []
    assert look(ledger, 102, 18, b=10, c=0) == ["b"]
    assert look(ledger, 200, 0, c=0) == []


def test_a_smaller_guest_that_is_still_writing_goes_at_once():
    ledger = DiskLedger(None, 200 * GIB, 100 * GIB, 0)
    look(ledger, 1, 21, a=79, b=0)
    assert look(ledger, 2, 19, a=79, b=2) == ["a", "b"]


def test_a_guest_that_has_stopped_writing_is_not_taken_for_one_that_still_fills_the_disk():
    ledger = DiskLedger(None, 200 * GIB, 100 * GIB, 0)
    look(ledger, 1, 100, a=0, b=1)
    assert look(ledger, 2, 19, a=81, b=1) == ["a"]


def test_guests_one_after_another_cannot_each_take_half_of_what_is_left():
    ledger = DiskLedger(None, 200 * GIB, 10 * GIB, 0)
    assert look(ledger, 1, 4, a=6) == ["a"]
    look(ledger, 9, 4)
    assert (ledger.floor_bytes, ledger.is_short) == (5 * GIB, True)
    look(ledger, 10, 10)
    assert (ledger.taken_bytes, ledger.is_short) == (0, False)


def test_what_the_owner_takes_is_not_put_down_to_a_guest_that_wrote_elsewhere_earlier():
    ledger = DiskLedger(None, 200 * GIB, 100 * GIB, 0)
    look(ledger, 1, 100, a=500)
    assert (look(ledger, 200, 1, a=500), ledger.is_short) == ([], False)


def test_a_guest_whose_writes_cannot_be_read_answers_for_every_fall():
    assert look(DiskLedger(None, 200 * GIB, 100 * GIB, 0), 1, 19, a=None, b=0) == ["a"]


def test_a_floor_that_was_set_holds_whoever_filled_the_disk():
    ledger = DiskLedger(50 * GIB, 200 * GIB, 40 * GIB, 0)
    assert ledger.look(40 * GIB, {"a": GuestWrites(0), "b": GuestWrites(0, GIB, 1)}, "ab", 1) == ["b"]
    assert ledger.is_short


def test_the_default_floor_of_memory():
    assert [floors.memory_floor(it * GIB) for it in (1, 4, 80, 2048)] == [
        128 * MIB,
        256 * MIB,
        4 * GIB,
        16 * GIB,
    ]


@pytest.mark.parametrize(("setting", "cap"), [(None, 8 * 4096), (100, 100)])
def test_the_default_cap_on_processes_grows_with_the_gpus(setting, cap):
    caps = ResourceLimits(Guests(max_processes=setting), personal=False)
    assert caps.limits(grant().launch, gpus=8, gpu_count=8).processes == cap


@pytest.mark.parametrize(
    ("capped", "file", "value", "parent"),
    [
        ("system.slice", "cpu.max", "max 100000", ""),
        ("system.slice", "memory.max", "1000000", "system.slice"),
        ("system.slice/node.service", "cpu.cfs_quota_us", "50000", "system.slice/node.service"),
    ],
)
def test_a_guest_is_never_taken_out_from_under_a_cap(tmp_path, capped, file, value, parent):
    (own := tmp_path / "system.slice/node.service").mkdir(parents=True)
    for folder in (tmp_path, own.parent, own):
        (folder / "cgroup.procs").touch()
    (tmp_path / capped / file).write_text(value)
    assert highest_uncapped(own) == tmp_path / parent


def test_a_job_that_always_leaves_its_host_short_fails_in_the_end():
    scheduler, states = VirtualScheduler(), []
    scheduler.submit()
    for reason in [*["host_short"] * 4, "owner_resumed", *["host_short"] * 5]:
        assert scheduler.placed()
        states.append(scheduler.end("1", "preempted", reason, None).state)
    assert states == ["queued"] * 9 + ["failed"]


def test_guests_that_cost_nothing_while_they_started_are_paused_again_once_they_spin():
    both = frozenset({0, 1})

    def window(at, idle, cores):
        return Window(at, 0.2, {0: idle, 1: idle}, {"a": GuestLoad(cores, both)})

    state = cpu_sharing.step(Sharing(), window(1, 0, 0.1))
    resting = cpu_sharing.step(state, window(1.2, 0.5, 0))
    assert (type(state), resting.rests_until) == (Yielding, 4.2)
    assert cpu_sharing.step(resting, window(1.4, 0, 0.9)).paused == {"a"}
