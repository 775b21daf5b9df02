"""Drains of different GPUs, of the whole node, and by different admins leave each other alone."""

import pytest

from sublet.contracts import scheduler_api
from tests.support.samples import gpu
from tests.support.scheduler import StoringDesk


@pytest.fixture
def desk():
    return StoringDesk(n1=[gpu(index) for index in range(3)])


def order(desk, *gpus, by="ann", **how):
    """Returns, after a restart, the reason that each drained GPU shows."""
    desk.ask(by, admin=True).drain(scheduler_api.DrainGpus("n1", gpus, **how))
    desk.take()
    desk.restart()
    drains = {index: desk.state.nodes["n1"].drain_on(index) for index in range(3)}
    return {index: it.reason.removeprefix("drained by ") for index, it in drains.items() if it}


def test_draining_and_undraining_a_node_leaves_a_gpus_own_drain(desk):
    order(desk, 1, reason="bad fan", detach=True)
    assert order(desk, reason="upgrade") == {0: "ann: upgrade", 1: "ann: bad fan", 2: "ann: upgrade"}
    assert desk.state.nodes["n1"].drain_on(1).detach
    assert order(desk, undo=True) == order(desk, undo=True) == {1: "ann: bad fan"}
    assert order(desk, 1, undo=True) == {}


def test_draining_a_gpu_leaves_the_nodes_drain_whole(desk):
    order(desk, reason="reset", detach=True)
    order(desk, 1, reason="bad fan")
    assert desk.state.nodes["n1"].drain_on(1).detach
    assert order(desk, undo=True) == {1: "ann: bad fan"}


def test_a_gpu_can_be_taken_out_of_a_nodes_drain_and_the_rest_is_still_the_nodes(desk):
    order(desk, 2, reason="bad fan"), order(desk)
    assert order(desk, 0, undo=True) == {1: "ann", 2: "ann: bad fan"}
    assert order(desk, undo=True) == {2: "ann: bad fan"}


@pytest.mark.parametrize("gpus", [(), (0, 1, 2)])
def test_an_admin_lifts_another_admins_drain_only_when_none_of_their_own_is_left(desk, gpus):
    order(desk, *gpus, by="bob", reason="no power")
    order(desk, *gpus, reason="first words"), order(desk, *gpus, reason="upgrade")
    assert {it.reason for it in desk.state.nodes["n1"].drains} == {
        "drained by bob: no power",
        "drained by ann: upgrade",
    }
    assert order(desk, *gpus, undo=True) == dict.fromkeys(range(3), "bob: no power")
    assert order(desk, *gpus, undo=True) == {}
