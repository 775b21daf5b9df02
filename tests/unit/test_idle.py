import pytest

from sublet.contracts.sensor_link import Guest, Holds, Offered
from sublet_sensor.drivers.interface import Identity, Process, Sample
from sublet_sensor.idle import IdleClock
from tests.support.samples import GIB, idle_rules

MIB = 2**20
KEEPER = 50
OWNER = Process(pid=9, memory_bytes=GIB, program="python", start_ticks=1, ancestors=(1,))
GUEST = Process(pid=60, memory_bytes=GIB, start_ticks=7, ancestors=(55, KEEPER, 1))
DEAD_GUEST = Process(pid=60, memory_bytes=GIB, exists=False)


class Watched:
    """One GPU, empty and read every second until second 10."""

    def __init__(self, **rules):
        self.clock = IdleClock("n1", 0, idle_rules(**rules), 0)
        self.clock.identify(Identity(uuid="GPU-0"))
        self.clock.hold(Holds(), 0)
        for second in range(11):
            self.see(second)

    def see(self, now, *processes, unlisted=0, **changes):
        used = unlisted + sum(it.memory_bytes or 0 for it in processes)
        usual = {"processes": processes, "utilization_pct": 0, "memory_used_bytes": used}
        self.clock.observe(
            Sample(memory_total_bytes=80 * GIB, memory_free_bytes=80 * GIB - used, **usual | changes), now
        )
        self.reading = self.clock.reading(1, now)
        return self.reading.gpu.state, self.reading.gpu.idle_seconds

    def lease(self, now, phase="running"):
        guest = Guest(lease_id="a", job_id="7", gpus=("GPU-0",), phase=phase, keeper_pid=KEEPER, pid=55)
        self.clock.hold(Holds((guest,) if phase else ()), now)


def test_the_window_runs_from_the_first_reading_without_the_owner():
    gpu = Watched()
    assert [gpu.see(11, OWNER), gpu.see(12), gpu.see(16.5), gpu.see(17)] == [
        ("busy", None),
        ("idle", 0),
        ("idle", 4.5),
        ("harvestable", 5),
    ]


def test_time_alone_does_not_end_the_window():
    gpu = Watched(idle_window=10.5)
    assert (gpu.clock.gpu(11).state, gpu.see(11)[0]) == ("idle", "harvestable")


def test_utilization_at_the_threshold_is_idle_and_above_it_is_not():
    assert Watched().see(11, utilization_pct=5) == ("harvestable", 11)
    assert Watched().see(11, utilization_pct=6) == ("busy", None)


def test_a_foreign_process_or_foreign_memory_blocks_lending_at_no_utilization():
    """AndPuQing/gflow#208"""
    assert Watched().see(11, OWNER) == Watched().see(11, unlisted=65 * MIB) == ("busy", None)
    assert Watched().see(11, unlisted=64 * MIB) == ("harvestable", 11)


@pytest.mark.parametrize(
    ("kind", "program", "memory", "state"),
    [
        ("graphics", "Xorg", 30 * MIB, "harvestable"),
        ("graphics", "Xorg", GIB, "busy"),
        ("graphics", "Xorg", None, "busy"),
        ("graphics", "blender", 30 * MIB, "busy"),
        ("compute", "Xorg", 30 * MIB, "busy"),
    ],
)
def test_only_a_small_known_graphics_process_is_tolerated(kind, program, memory, state):
    """Tencent/PocketFlow#34"""
    assert Watched().see(11, Process(pid=3, memory_bytes=memory, kind=kind, program=program))[0] == state


@pytest.mark.parametrize("missing", ["processes", "utilization_pct", "memory_used_bytes"])
def test_a_missing_reading_is_unknown_and_resets_the_clock(missing):
    gpu = Watched()
    assert [gpu.see(11, **{missing: None}), gpu.see(12)] == [("unknown", None), ("idle", 0)]


def test_a_stale_reading_is_unknown_and_the_gap_resets_the_clock():
    gpu = Watched()
    stale = gpu.clock.gpu(15.1)
    assert (stale.state, stale.utilization_pct, gpu.see(16)) == ("unknown", None, ("idle", 0))


def test_a_claim_or_a_training_event_resets_the_clock():
    gpu = Watched()
    gpu.clock.hold(Holds(claimed={"GPU-0": "claimed by olga"}), 10)
    assert gpu.see(11) == ("claimed", None)
    gpu.clock.hold(Holds(), 12)
    assert gpu.see(13) == ("idle", 1)
    gpu.clock.hold(Holds(owner_seen_at={"GPU-0": 13.5}), 14)
    assert gpu.see(14) == ("idle", 0.5)


def test_nothing_that_a_guest_does_or_leaves_resets_the_clock():
    gpu = Watched()
    gpu.lease(10)
    assert gpu.see(11, GUEST, utilization_pct=100, unlisted=GIB) == ("leased", 11)
    assert gpu.reading.gpu.lendable_memory_bytes == 80 * GIB
    gpu.lease(11, "returning")
    assert (gpu.see(15, DEAD_GUEST), gpu.reading.guests) == (("leased", 15), ("a",))
    assert (gpu.see(19, unlisted=GIB), gpu.reading.residue) == (("leased", 19), True)
    assert (gpu.see(22), gpu.reading.guests, gpu.reading.residue) == (("leased", 22), (), False)
    gpu.lease(22, None)
    assert [gpu.see(23, utilization_pct=60), gpu.see(25)] == [("harvestable", 23), ("harvestable", 25)]
    assert gpu.see(26, utilization_pct=60) == ("busy", None)


def test_utilization_that_sticks_after_a_kill_does_not_take_the_gpu_out_of_use():
    """Datura-ai/lium-io#1142"""
    gpu = Watched()
    gpu.lease(10)
    gpu.lease(10.5, None)
    assert {gpu.see(second, utilization_pct=100)[0] for second in range(11, 100)} == {"harvestable"}
    assert gpu.see(100, OWNER, utilization_pct=100) == ("busy", None)
    assert gpu.see(101, utilization_pct=100) == ("busy", None)
    assert "no process and no memory" in gpu.reading.gpu.reason


def test_a_dead_listed_pid_is_not_idle():
    """GaTech-RL2/EgoVerse#682"""
    gpu = Watched()
    assert gpu.see(11, DEAD_GUEST) == ("busy", None)
    assert gpu.reading.gpu.reason == "in use by PID 60 (exited, but its memory is held)"


def test_a_stranger_on_a_leased_gpu_is_the_owner_at_once():
    gpu = Watched()
    gpu.lease(10)
    gpu.see(11, GUEST, OWNER)
    assert (gpu.reading.owner, gpu.reading.guests) == ("in use by PID 9 (python)", ("a",))


def test_a_guests_pid_that_is_reused_is_no_longer_the_guests():
    gpu = Watched()
    gpu.lease(10)
    gpu.see(11, GUEST)
    assert gpu.see(12, Process(pid=60, memory_bytes=GIB, start_ticks=8, ancestors=(1,))) == ("busy", None)


@pytest.mark.parametrize("trace", [{"processes": (DEAD_GUEST,), "unlisted": GIB}, {"unlisted": GIB}])
def test_a_trace_that_names_nobody_is_the_guests_only_for_a_moment(trace):
    gpu = Watched()
    gpu.lease(10)
    assert [gpu.see(now, **trace)[0] for now in (11, 13, 13.1)] == ["leased", "leased", "busy"]


def test_exclusive_mode_and_a_private_namespace_can_be_allowed():
    assert Watched().see(11, compute_mode="exclusive")[0] == "busy"
    assert Watched(lend_exclusive=True).see(11, compute_mode="exclusive")[0] == "harvestable"
    assert Watched().see(11, private_pids=True)[0] == "unknown"
    assert Watched(lend_in_pid_namespace=True).see(11, private_pids=True)[0] == "harvestable"


@pytest.mark.parametrize("quiet", [False, True])
@pytest.mark.parametrize(
    ("uid", "resident", "state"), [(1000, True, "harvestable"), (2000, True, "busy"), (1000, False, "idle")]
)
def test_an_offer_counts_only_from_the_gpus_own_owner(quiet, uid, resident, state):
    gpu = Watched(idle_rule="quiet" if quiet else "empty")
    trainer = Process(pid=9, memory_bytes=GIB, utilization_pct=100, uid=1000)
    gpu.see(11, trainer, utilization_pct=100)
    gpu.clock.hold(Holds(offered={"GPU-0": Offered(uid, 11.5)}), 11.5)
    assert gpu.see(12, *[trainer] * resident, utilization_pct=100 * resident)[0] == state


BIG_GUEST = Process(pid=60, memory_bytes=60 * GIB, start_ticks=7, ancestors=(55, KEEPER, 1))


def after_a_big_process():
    gpu = Watched()
    gpu.lease(10)
    gpu.see(11, BIG_GUEST)
    return gpu


def test_memory_that_a_guests_process_left_is_the_guests_until_it_is_stuck():
    """sgl-project/sglang#32829"""
    gpu = after_a_big_process()
    assert {gpu.see(now, unlisted=60 * GIB + 200 * MIB)[0] for now in range(12, 60)} == {"leased"}
    assert gpu.see(60, unlisted=60 * GIB)[0] == "busy"


def test_what_several_of_a_guests_processes_left_adds_up():
    gpu = after_a_big_process()
    gpu.see(12, unlisted=60 * GIB)
    gpu.see(13, Process(pid=61, memory_bytes=10 * GIB, ancestors=(KEEPER,)), unlisted=60 * GIB)
    assert {gpu.see(now, unlisted=70 * GIB)[0] for now in range(14, 30)} == {"leased"}


@pytest.mark.parametrize("sizes", [[70], [60, 20, 21], [60, 0, 30]], ids=["more", "grows", "was freed"])
def test_memory_that_a_guests_exit_does_not_explain_is_the_owners(sizes):
    gpu = after_a_big_process()
    for now, size in enumerate(sizes, 12):
        gpu.see(now, unlisted=size * GIB)
    assert gpu.see(now + 2.1, unlisted=size * GIB)[0] == "busy"


def test_a_slow_exit_excuses_no_listed_owner_and_no_later_lease():
    assert after_a_big_process().see(12, OWNER, unlisted=59 * GIB)[0] == "busy"
    gpu = after_a_big_process()
    gpu.lease(11, None)
    gpu.lease(11)
    assert [gpu.see(now, unlisted=GIB)[0] for now in (12, 14.1)] == ["leased", "busy"]


@pytest.mark.parametrize(
    ("stalled_at", "now", "after"),
    [(29, 30, ("harvestable", 10)), (20, 30, ("idle", 0)), (40, 41, ("idle", 0))],
    ids=["stalled", "no longer stalled", "too long"],
)
def test_a_stall_of_the_whole_driver_stops_lending_and_only_pauses_the_clock(stalled_at, now, after):
    gpu = Watched()
    gpu.clock.stalled_at = stalled_at
    assert (gpu.clock.gpu(now).state, gpu.see(now)) == ("unknown", after)
