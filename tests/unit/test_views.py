"""What `sublet top` and `sublet trace` draw, from values."""

import json

import pytest
from msgspec.structs import replace
from rich.console import Console

from sublet import SubletError
from sublet.contracts.cli_output import Overview
from sublet.contracts.jobs import Array, Attempt, Job
from sublet_cli import app
from sublet_cli.render import job_spans, tables, waterfall
from sublet_cli.top import feed, frame
from tests.support.samples import TRACE, gpu

HOSTILE = "[red]\x1b[2J\n"


def lines(drawn, width):
    console = Console(width=width, color_system=None)
    with console.capture() as captured:
        console.print(drawn)
    return [line.rstrip() for line in captured.get().splitlines()]


def job(number=1, state="queued", **fields):
    return Job(id=str(number), state=state, submitted_at=100, traceparent=TRACE, **{"user": "alice"} | fields)


def attempt(number, granted_at, started_at=None, ended_at=None, **fields):
    times = {"granted_at": granted_at, "started_at": started_at, "ended_at": ended_at}
    place = {"node": "n1", "gpus": (0,), "gpu_uuids": ("GPU-0",), "executor_start_id": "e"}
    return Attempt(number=number, lease_id="l", **times | place | fields)


def fleet(count, jobs=50):
    """Every 500th GPU is quarantined, and of the rest a quarter are lent."""
    states = ("quarantined" if at % 500 == 1 else "busy" if at % 4 else "leased" for at in range(count))
    gpus = (
        gpu(at % 8, node=f"n{at // 8:04}", state=state, model=f"H{at // 1000}00", reason=HOSTILE * 30)
        for at, state in enumerate(states)
    )
    running, queued = (
        tuple(job(at, state, name=HOSTILE * 30, user=HOSTILE, reason=HOSTILE * 30) for at in range(jobs))
        for state in ("running", "queued")
    )
    return Overview(at=200, gpus=tuple(gpus), running=running, queued=queued, more_queued=jobs == 50)


@pytest.mark.parametrize("count", [0, 8, 200, 10_000])
def test_a_frame_fits_the_screen_and_keeps_users_text_inert(count):
    view = fleet(count)
    for width, height in (80, 24), (140, 50), (40, 14):
        for lost in None, HOSTILE:
            drawn = lines(frame.draw(view, width, height, lost), width)
            assert len(drawn) <= height
            assert "\x1b" not in "".join(drawn)
            assert any(line.startswith("jobs: 50 running, 50+ queued") for line in drawn)
            assert drawn[0].startswith("LOST THE CLUSTER") == bool(lost)
            assert width < 80 or all(r"[red]\x1b[2J" in line for line in drawn[-2:])


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (8, ["8 GPUs on 1 node", "n0000 1 - - quarantined"]),
        (200, ["n0000 L!##L### n0001 L###L###", "n0024 L###L###", "n0000 1 quarantined"]),
        (
            10_000,
            [
                "# 7480 busy L 2500 leased ! 20 quarantined",
                "H000 1000 ####",
                "n0062 5 quarantined",
                "GPUs more",
            ],
        ),
    ],
)
def test_a_frame_shows_gpus_or_else_nodes_or_else_models(count, expected):
    text = " ".join(" ".join(lines(frame.draw(fleet(count, jobs=1), 80, 24), 80)).split())
    assert [it for it in expected if it not in text] == []


async def test_a_large_fleet_is_listed_less_often_than_the_queue_and_at_once_after_a_failure(monkeypatch):
    class Client:
        clock, listings, down = 0, 0, False

        async def jobs(self, **_):
            if self.down:
                raise SubletError("down")
            return []

        async def gpus(self):
            self.listings += 1
            return [gpu(0)] * 10_000

    client = Client()
    monkeypatch.setattr(feed, "monotonic", lambda: client.clock)
    reader = feed.Feed(client, "*")
    for client.clock in range(25):
        await reader.read()
    assert client.listings == 3
    client.down = True
    with pytest.raises(SubletError):
        await reader.read()
    client.down = False
    await reader.read()
    assert client.listings == 4
    assert [feed.pause_seconds(took) for took in (0.25, 9)] == [5, 30]


def spans(record, now=130):
    return [(it.phase, it.offset_seconds, it.seconds, it.ongoing) for it in job_spans.of(record, now).spans]


def test_an_eviction_is_drawn_to_scale():
    evicted = attempt(
        1, 102, 103, 110, status="preempted", detail=HOSTILE, owner_signal="claim", handback_seconds=2
    )
    done = attempt(2, 114, 115, 123, status="released", detail="exited")
    life = job_spans.of(job(state="succeeded", attempts=(evicted, done), ended_at=123), now=999)
    assert lines(waterfall.draw(life, 80), 80) == [
        f"job 1: succeeded, 23s in all; trace {'a' * 32}",
        "",
        "TRY  PHASE      TIME  0                   23s  DETAIL",
        "1    queued     2s    ..",
        "1    starting   1s      +                      on GPU 0 of n1",
        r"1    running    7s       #######               preempted: [red]\x1b[2J\n",
        "1    hand-back  2s              <<             after a claim",
        "2    queued     4s              ....",
        "2    starting   1s                  +          on GPU 0 of n1",
        "2    running    8s                   ########  released: exited",
    ]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (job(), [("queued", 0, 30, True)]),
        (job(state="rejected", ended_at=100), [("queued", 0, 0, False)]),
        (job(attempts=(attempt(1, 101),)), [("queued", 0, 1, False), ("starting", 1, 29, True)]),
        (  # the oldest attempts are gone, and it was cancelled while it waited again
            job(state="cancelled", ended_at=120, attempts=(attempt(7, 110, None, 111, status="lost"),)),
            [("forgotten", 0, 10, False), ("starting", 10, 1, False), ("queued", 11, 9, False)],
        ),
        (  # the node's clock is behind
            job(state="succeeded", ended_at=55, attempts=(attempt(1, 101, 50, 55, status="released"),)),
            [("queued", 0, 1, False), ("starting", 1, 0, False), ("running", 1, 5, False)],
        ),
    ],
)
def test_every_kind_of_record_has_a_waterfall(record, expected):
    assert spans(record) == expected
    assert len(lines(waterfall.draw(job_spans.of(record, 130), 140), 140)) == 3 + len(expected)


def test_an_array_has_no_waterfall_of_its_own():
    with pytest.raises(SubletError, match="sublet jobs --array 1"):
        spans(replace(job(), array=Array(indices="1-2", size=2)))


@pytest.mark.parametrize(
    ("width", "expected"),
    [
        (30, ["NODE   USED   WHY", "節点1  1,234  in use by its", "              owner"]),
        (12, ["NODE   USED   WHY", "節点1  1,234  in use by its owner"]),
    ],
)
def test_a_narrow_terminal_loses_nothing_of_a_table(capsys, width, expected):
    tables.put(tables.table(["NODE", "USED", "WHY"], [["節点1", "1,234", "in use by its owner"]]), width)
    assert capsys.readouterr().out.splitlines() == expected


def test_a_small_replay_shows_its_figures_and_a_failed_chart_leaves_one_json_document(tmp_path, capsys):
    (trace := tmp_path / "t.csv").write_text("node,gpu,start_s,end_s\nn,0,36,100\n")
    assert app.run(["replay", str(trace)]) == 0
    printed = capsys.readouterr()
    assert ("0.01 GPU-hours, on 1 GPU" in printed.out, "no guest arrived" in printed.err) == (True, True)
    assert app.run(["replay", str(trace), "--json", "--chart", str(tmp_path / "none/c.svg")]) == 1
    assert "cannot write" in json.loads(capsys.readouterr().out)["error"]


def test_a_replay_says_how_often_its_jobs_saved(tmp_path, capsys):
    (trace := tmp_path / "t.csv").write_text("node,gpu,start_s,end_s\nn,0,36,100\n")
    command = ["replay", str(trace), "--checkpoint-every", "10m"]
    assert app.run([*command, "--chart", str(chart := tmp_path / "c.svg")]) == 0
    assert "with a checkpoint every 10m" in capsys.readouterr().out
    assert "with a checkpoint every 10m" in chart.read_text()
    assert app.run([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["checkpoint_seconds"] == 600


@pytest.mark.parametrize("value", ["0", "0.5s", "-10m", "often", "nan", "9999d", ""])
def test_a_replay_refuses_a_bad_time_between_checkpoints(capsys, value):
    assert app.run(["replay", "t.csv", "--json", f"--checkpoint-every={value}"]) == 1
    error = json.loads(capsys.readouterr().out)["error"]
    assert (error.startswith("--checkpoint-every"), "write it like" in error) == (True, True)
