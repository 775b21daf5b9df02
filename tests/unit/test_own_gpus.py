"""From CUDA_VISIBLE_DEVICES and `node.gpus` to the GPUs that a node lends."""

import pytest
from msgspec.structs import replace

from sublet import SubletError
from sublet.config import load
from sublet.config.schema import Config, Node
from sublet_sensor.drivers.interface import Identity
from sublet_sensor.own_gpus import exclusions
from sublet_supervisor.visible_gpus import limited_to

# CUDA's order is 1, 2, 0.
GPUS = [
    Identity(uuid=f"GPU-{name}", model="H100", pci_bus_id=bus)
    for name, bus in (("aa1", "90"), ("aa2", "10"), ("bb3", "20"))
]


def lent(names, gpus=GPUS, order=None):
    return [index for index, reason in enumerate(exclusions(names, gpus, order)) if reason is None]


def named_by(variable, **node):
    return limited_to(Config(node=Node(**node)), variable).node.gpus


@pytest.mark.parametrize(
    ("names", "indices"),
    [(None, [0, 1, 2]), ((), []), (("2", "0"), [0, 2]), (("GPU-BB", "7"), [2]), (("GPU-aa",), [])],
)
def test_the_setting_takes_the_nodes_indices_and_unique_prefixes_of_uuids(names, indices):
    assert lent(names) == indices


@pytest.mark.parametrize(
    ("variable", "indices"),
    [(None, [0, 1, 2]), ("2", [0]), ("0, GPU-bb", [1, 2]), ("0,-1,1", [1]), ("", []), ("NoDevFiles", [])],
)
def test_the_variable_means_what_it_does_to_cuda(variable, indices):
    assert lent(named_by(variable)) == indices


def test_an_index_of_cudas_that_is_in_doubt_lends_nothing_and_says_what_to_do():
    mixed, hung = [replace(GPUS[0], model="L4"), *GPUS[1:]], [Identity(uuid="unknown-0"), *GPUS[1:]]
    names = named_by("0")
    assert (lent(names, mixed), lent(names, mixed, "PCI_BUS_ID"), lent(names, hung)) == ([], [1], [])
    assert "set CUDA_DEVICE_ORDER=PCI_BUS_ID" in exclusions(names, mixed, None)[1]
    assert lent(named_by("GPU-bb"), hung) == [2]


def test_a_name_that_fits_no_gpu_is_pointed_out():
    assert exclusions(named_by("7"), GPUS, None)[0].endswith("only 7, and 7 is not one GPU of this node")


def test_the_variable_limits_simulated_gpus_only_if_it_can_mean_them():
    assert [named_by(it, simulate=2) for it in ("1", "5", "", "GPU-aa")] == [("cuda:1",), None, None, None]


def test_the_variable_and_the_setting_may_not_disagree():
    with pytest.raises(SubletError, match="unset one"):
        named_by("2", gpus=("0", "1"))


def test_a_file_may_give_indices_as_numbers_and_a_bad_name_is_refused(tmp_path):
    (file := tmp_path / "sublet.toml").write_text('node.gpus = [0, "GPU-aa"]')
    assert load.load(file).node.gpus == ("0", "GPU-aa")
    with pytest.raises(SubletError, match=r"node\.gpus: write it like"):
        load.load(flags={"node.gpus": "gpu0"})
