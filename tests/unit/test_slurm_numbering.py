import pytest
from msgspec import convert

from sublet.contracts.owner_api import DeviceView, SlurmGpus
from sublet_executor.core.devices import seen_by
from sublet_slurm import conf
from tests.support.samples import DEV, gpu

# By NVML's index a b c, by PCI address b c a, by device file c a b.
SHUFFLED = [
    gpu(0, uuid="GPU-a", pci_bus_id="0000:30", minor_number=1),
    gpu(1, uuid="GPU-b", pci_bus_id="0000:10", minor_number=2),
    gpu(2, uuid="GPU-c", pci_bus_id="0000:20", minor_number=0),
]
ALL_FILES = "Name=gpu File=/dev/nvidia[0-2]"


@pytest.fixture
def select(tmp_path, monkeypatch):
    """What the prolog reads from these files, and what the node then makes of it."""

    def select(gres_conf, indices=(0,), gres="gpu:3", plugin="task/cgroup", constrain="yes", gpus=SHUFFLED):
        nodes = f"NodeName=DEFAULT Gres={gres}\nNodeName=cpu1 Gres=nic:1\nNodeName=gpu[01-20] CPUs=8"
        (tmp_path / "slurm.conf").write_text(f"TaskPlugin=task/affinity,{plugin}\ninclude nodes.conf")
        (tmp_path / "nodes.conf").write_text(nodes)
        (tmp_path / "gres.conf").write_text(gres_conf)
        (tmp_path / "cgroup.conf").write_text(f"ConstrainDevices={constrain}")
        monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
        job = convert({"indices": indices, **conf.numbering("gpu07")}, SlurmGpus)
        found = seen_by(DeviceView(in_slurm=True, slurm_gpus=job), gpus, len(gpus), DEV)
        return "".join(sorted(uuid[-1] for uuid in found.uuids)), found.doubt

    return select


@pytest.mark.parametrize(
    ("gres_conf", "options", "expected"),
    [
        (ALL_FILES, {}, "c"),
        (ALL_FILES, {"indices": [1, 2]}, "ab"),
        ("Name=gpu File=/dev/nvidia[2,0,1]", {}, "b"),
        ("Name=gpu File=/dev/nvidia[1-2]", {"gres": "gpu:2"}, "a"),
        ("AutoDetect=nvml", {}, "a"),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0,2]", {"gres": "gpu:2"}, "b"),
        (f"NodeName=gpu[05-09] AutoDetect=off {ALL_FILES}\nAutoDetect=nvml", {}, "c"),
        (f"NodeName=gpu[1-9] Name=gpu File=/dev/nvidia2\nNodeName=x,gpu07 {ALL_FILES}", {}, "c"),
        ('# Name=gpu File=/dev/nvidia2\nname=GPU \\\n  file="/dev/nvidia[0-2]" # Type=x', {}, "c"),
        (f"{ALL_FILES}\nName=shard Count=12\nName=nic File=/dev/mlx0", {"gres": "gpu:3,shard:12"}, "c"),
        (
            "Name=gpu Type=x File=/dev/nvidia[0-1]\nName=gpu Type=y File=/dev/nvidia2",
            {"gres": "gpu:y,gpu:x:2"},
            "b",
        ),
        ("Name=gpu File=/dev/nvidia[2,0,1]", {"constrain": "no", "indices": [0, 1]}, "bc"),
    ],
)
def test_slurms_index_is_a_place_in_its_own_list(select, gres_conf, options, expected):
    assert select(gres_conf, **options) == (expected, None)


@pytest.mark.parametrize(
    ("gres_conf", "options", "expected", "advice"),
    [
        (ALL_FILES, {"constrain": "no"}, "bc", "set ConstrainDevices=yes"),
        (ALL_FILES, {"plugin": "task/none"}, "bc", "set ConstrainDevices=yes"),
        ("AutoDetect=nvidia", {}, "ac", "set AutoDetect=nvml"),
        ("AutoDetect=nvml", {"gres": "gpu:2"}, "abc", "name each with File="),
        ("Name=gpu File=/dev/nvidia[1-3]", {}, "abc", "no GPU's"),
        (ALL_FILES, {"indices": [3]}, "abc", "not among the 3"),
        (ALL_FILES, {"indices": [-1]}, "abc", "not among the 3"),
        (ALL_FILES, {"gpus": [*SHUFFLED[:2], gpu(2, uuid="unknown-c")]}, "abc", "identified"),
        (
            ALL_FILES,
            {"gpus": [*SHUFFLED[:2], gpu(2, uuid="GPU-c", minor_number=0, model="T4")], "constrain": "no"},
            "abc",
            "by speed",
        ),
    ],
)
def test_in_doubt_every_gpu_that_may_be_meant_is_claimed(select, gres_conf, options, expected, advice):
    uuids, doubt = select(gres_conf, **options)
    assert (uuids, advice in doubt) == (expected, True)


@pytest.mark.parametrize(
    ("gres_conf", "complaint"),
    [
        ("", "names no GPU's File"),
        ("Name=gpu File=/dev/dri/card0", "no /dev/nvidiaN"),
        ("Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap21", "MultipleFiles"),
        (f"{ALL_FILES}\nName=shard Count=4 File=/dev/nvidia2", "other files for shard"),
        ("Include gres.conf", "includes itself"),
    ],
)
def test_a_numbering_that_cannot_be_known_is_not_guessed(select, gres_conf, complaint):
    with pytest.raises(ValueError, match=complaint):
        select(gres_conf)


def test_a_host_list_keeps_its_order_and_its_zeros():
    assert conf.expand("a[09-10,7],b,r[1-2]n[3]") == ["a09", "a10", "a7", "b", "r1n3", "r2n3"]
