"""`sublet policy replay`, on recordings as scripts and spreadsheets save them."""

import json
from pathlib import Path

import pytest

from sublet_cli import app

POLICY = Path(__file__).parents[2] / "examples/policy.toml"
HEADER = "time_s,host,user,cpu_cores,memory_bytes\n"


def rows(times, user="alice", cores=2.5):
    return "".join(f"{it},login1,{user},{cores},1073741824\n" for it in times)


HOUR = HEADER + rows(range(0, 3600, 60))


@pytest.fixture
def replay(tmp_path, capsys):
    def run(content, *flags, policy=POLICY):
        (tmp_path / "usage.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        code = app.run(["policy", "replay", str(policy), str(tmp_path / "usage.csv"), "--json", *flags])
        printed = json.loads(capsys.readouterr().out)
        return printed["error"] if code else [(it["start_s"], it["duration_s"], it["tier"]) for it in printed]

    return run


@pytest.mark.parametrize("step", [10, 60, 300])
def test_the_worked_example(replay, step):
    found = replay(HEADER + rows(range(1_700_000_000, 1_700_000_000 + 330 * 60, step)))
    minutes = [((start - found[0][0]) / 60, duration / 60, tier) for start, duration, tier in found]
    assert minutes == [(0, 30, 1), (35, 60, 2), (100, 90, 3), (195, 90, 3), (290, 90, 3)]


@pytest.mark.parametrize(
    "content",
    [
        HOUR.replace("\n", "\r\n"),
        "\ufeffUse in May\n\n" + HOUR.replace("time_s", '"Time (s)"') + ",,,,\n",
        HOUR.replace(",", ";").replace("2.5", "2,5").replace("1073741824", "1.073.741.824"),
        HOUR.replace(",", "\t").replace("1073741824", "1 GiB"),
        HEADER + rows(range(3540, -1, -60)) + HOUR,
        HOUR + rows(range(7, 3600, 20), "bob", 0.9),
    ],
    ids=["CRLF", "titles", "semicolons", "tabs and units", "unsorted and repeated", "staggered users"],
)
def test_one_recording_in_other_forms(replay, content):
    assert replay(content) == [(600, 1800, 1), (2700, 3600, 2)]


def test_a_recording_in_another_encoding_is_refused_with_advice(replay):
    assert "save the file as UTF-8" in replay(HOUR.encode("utf-16"))


def test_gaps_and_blanks_are_not_use(replay):
    assert replay(HEADER + rows([0, 60, 120, 180, 7200, 14400], cores=64)) == []
    assert replay(HEADER + rows(range(0, 3600, 60), cores="")) == []
    assert replay(HEADER + rows(range(0, 3600, 300)), "--interval", "1m") == []


def test_a_user_with_no_rows_among_others_used_nothing(replay):
    assert replay(HEADER + rows(range(0, 3600, 60), "bob", 0) + rows(range(1800, 2100, 60))) == [
        (1980, 1800, 1)
    ]


def test_a_row_for_each_program_and_gpu_columns(replay, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(
        f'{POLICY.read_text()}exempt.programs = ["/usr/bin/cc"]\n'
        '[[policy]]\nname = "idle"\nabove.idle_gpus = 0.5\nwindow = "15m"\npenalty.tiers = [{max_gpus = 0}]'
    )
    content = "time_s,host,user,cpu_cores,idle_gpus,program\n" + "".join(
        f"{it},login1,alice,8,0,/usr/bin/cc\n{it},login1,alice,0.5,1,/bin/sh\n" for it in range(0, 1200, 60)
    )
    assert replay(content, policy=policy) == [(900, 1800, 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "must name the columns time_s,host,user"),
        ("time_s,host,user\n", "no column cpu_cores, which policy 'login-cpu' needs"),
        (HEADER + rows([0], cores="lots"), "line 2: cpu_cores is 'lots'"),
        (HEADER + rows([0], cores=-1), "line 2: cpu_cores is '-1'"),
        (HEADER + rows([0], cores='"1,250"'), "thousands or a fraction"),
        (HEADER + rows([0], cores="2,5"), "line 2: it has 6 cells"),
        (HEADER + rows([0]) + rows([0], cores=1), "line 3: alice on login1 has other values"),
        (HEADER + rows(["2026-01-01"]), "seconds from any start"),
    ],
)
def test_a_fault_in_a_recording_is_named(replay, content, message):
    assert message in replay(content)
