"""When the sensor lists a GPU's processes, and when it takes silence for a stall of the whole driver."""

import pytest

from sublet_sensor.driver_stall import DriverStall
from sublet_sensor.drivers.interface import Process, Unreadable
from sublet_sensor.drivers.last_listing import LastListing

GUEST = Process(pid=60, memory_bytes=1000)


def listed_at(looks, processes=(GUEST,), awaiting_exit=False):
    """`looks` has the memory in use at each tenth of a second. Returns the tenths at which the driver was asked."""
    last, asked = LastListing(), []
    last.awaiting_exit = awaiting_exit
    for tenth, used in enumerate(looks):
        found = last.processes(used, tenth / 10, lambda tenth=tenth: asked.append(tenth) or processes)
        assert found == processes
    return asked


def test_steady_memory_is_listed_once_a_second_and_a_change_at_once_and_again():
    assert listed_at([1000] * 25) == [0, 1, 11, 21]
    assert listed_at([1000] * 5 + [1001] * 5) == [0, 1, 5, 6]


def test_no_list_is_reused_when_the_memory_or_the_list_is_unknown():
    assert listed_at([None] * 4) == listed_at([1000] * 4, processes=None) == [0, 1, 2, 3]


def test_a_failed_listing_is_not_covered_by_the_one_before():
    def fail():
        raise Unreadable

    last = LastListing()
    for now in (0, 0.1):
        last.processes(1000, now, tuple)
    for now, used in ((0.2, 2000), (0.3, 1000)):
        with pytest.raises(Unreadable):
            last.processes(used, now, fail)


@pytest.mark.parametrize(
    ("size", "used", "listings"), [(1000, 1000, 2), (1000, 3, 5), (0, 3, 5), (None, 3, 5)]
)
def test_an_awaited_exit_is_listed_at_every_look_unless_the_memory_would_show_it(size, used, listings):
    assert len(listed_at([used] * 5, (Process(pid=60, memory_bytes=size),), awaiting_exit=True)) == listings


def test_the_driver_is_stalled_only_while_no_gpu_answers():
    stall = DriverStall(0)
    assert [stall.check(now) for now in (1, 2, 3, 4)] == [False, False, True, True]
    stall.answered(0.1)  # a look that began before the stall
    assert stall.check(5)
    stall.answered(5.5)
    assert not stall.check(6)


def test_a_sensor_that_was_frozen_does_not_blame_the_driver():
    stall = DriverStall(0)
    assert [stall.check(now) for now in (1, 10, 11)] == [False] * 3
    stall.answered(1.1)
    assert not stall.check(12)
    stall.answered(12)
    assert [stall.check(now) for now in (13, 14, 15)] == [False, False, True]
