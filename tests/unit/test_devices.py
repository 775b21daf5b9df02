import pytest

from sublet.contracts.owner_api import DeviceView
from sublet_executor.core.devices import seen_by
from tests.support.samples import DEV, gpu

# NVML's order, the PCI order and the device files' order all differ.
SHUFFLED = [
    gpu(0, uuid="GPU-aa", pci_bus_id="0000:30", minor_number=1),
    gpu(1, uuid="GPU-bb", pci_bus_id="0000:10", minor_number=2),
    gpu(2, uuid="GPU-cc", pci_bus_id="0000:20", minor_number=0),
]


def select(gpus=SHUFFLED, count=3, named=None, **view):
    found = seen_by(DeviceView(gpus=named, **{"dev_filesystem": DEV} | view), gpus, count, DEV)
    return "".join(sorted(uuid[-1] for uuid in found.uuids)), found.doubt is not None


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ({}, "abc"),
        ({"named": ()}, ""),
        ({"named": ("0",)}, "b"),
        ({"named": ("GPU-c", "2")}, "ac"),
        ({"cuda_visible_devices": "2, 1"}, "ac"),
        ({"cuda_visible_devices": "2,1", "named": ("0",)}, "a"),
        ({"cuda_visible_devices": "GPU-cc", "named": ("0",), "in_slurm": True}, "c"),
        ({"named": ("GPU-aa",), "dev_filesystem": 99}, "a"),
    ],
)
def test_a_claim_means_what_its_caller_sees(view, expected):
    assert select(**view) == (expected, False)


def test_slurms_gpu_0_is_found_through_its_device_file():
    """PrincetonUniversity/jobstats#34"""
    assert select(in_slurm=True, minor_numbers=(1,), cuda_visible_devices="0") == ("a", False)
    assert select(dev_filesystem=99, minor_numbers=(0, 1), named=("0",)) == ("c", False)


@pytest.mark.parametrize(
    "view",
    [
        {"named": ("0",), "in_slurm": True},
        {"cuda_visible_devices": "0", "dev_filesystem": 99},
        {"named": ("3",)},
        {"named": ("-1",)},
        {"named": ("²",)},
        {"named": ("",)},
        {"named": ("GPU-",)},
        {"cuda_visible_devices": ""},
        {"cuda_visible_devices": "MIG-1234"},
        {"named": ("0",), "count": 4},
    ],
)
def test_in_doubt_a_claim_takes_every_gpu_and_says_so(view):
    assert select(**view) == ("abc", True)


def test_mixed_models_can_be_numbered_only_in_pci_order():
    mixed = [gpu(0, uuid="GPU-a", model="T4"), gpu(1, uuid="GPU-b")]
    assert select(mixed, 2, ("0",)) == ("ab", True)
    assert select(mixed, 2, ("0",), cuda_device_order="PCI_BUS_ID") == ("a", False)
