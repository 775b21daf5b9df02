"""Drains of different GPUs, of the whole node, and by different admins leave each other alone."""

import pytest

from sublet.contracts import scheduler_api
from tests.support.samples import gpu
from tests.support.scheduler import StoringScheduler


@pytest.fixture
def scheduler():
    return StoringScheduler(n1=[gpu(index) for index in range(3)])


def order(scheduler, *gpus, by="ann", **how):
    """Returns, after a restart, the reason that each drained GPU shows."""
    scheduler.ask(by, admin=True).drain(scheduler_api.DrainGpus("n1", gpus, **how))
    scheduler.take()
    scheduler.restart()
    drains = {index: scheduler.state.nodes["n1"].drain_on(index) for index in range(3)}
    return {index: it.reason.removeprefix("drained by ") for index, it in drains.items() if it}


def test_draining_and_undraining_a_node_leaves_a_gpus_own_drain(scheduler):
    order(scheduler, 1, reason="bad fan", detach=True)
    assert order(scheduler, reason="upgrade") == {0: "ann: upgrade", 1: "ann: bad fan", 2: "ann: upgrade"}
    assert scheduler.state.nodes["n1"].drain_on(1).detach
    assert order(scheduler, undo=True) == order(scheduler, undo=True) == {1: "ann: bad fan"}
    assert order(scheduler, 1, undo=True) == {}


def test_draining_a_gpu_leaves_the_nodes_drain_whole(scheduler):
    order(scheduler, reason="reset", detach=True)
    order(scheduler, 1, reason="bad fan")
    assert scheduler.state.nodes["n1"].drain_on(1).detach
    assert order(scheduler, undo=True) == {1: "ann: bad fan"}


def test_a_gpu_can_be_taken_out_of_a_nodes_drain_and_the_rest_is_still_the_nodes(scheduler):
    order(scheduler, 2, reason="bad fan"), order(scheduler)
    assert order(scheduler, 0, undo=True) == {1: "ann", 2: "ann: bad fan"}
    assert order(scheduler, undo=True) == {2: "ann: bad fan"}


@pytest.mark.parametrize("gpus", [(), (0, 1, 2)])
def test_an_admin_lifts_another_admins_drain_only_when_none_of_their_own_is_left(scheduler, gpus):
    order(scheduler, *gpus, by="bob", reason="no power")
    order(scheduler, *gpus, reason="first words"), order(scheduler, *gpus, reason="upgrade")
    assert {it.reason for it in scheduler.state.nodes["n1"].drains} == {
        "drained by bob: no power",
        "drained by ann: upgrade",
    }
    assert order(scheduler, *gpus, undo=True) == dict.fromkeys(range(3), "bob: no power")
    assert order(scheduler, *gpus, undo=True) == {}
