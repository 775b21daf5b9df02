"""Grids, and where an array's placeholders are replaced."""

import itertools
from pathlib import Path

import pytest

from sublet import SubletError
from sublet.contracts.base import encode
from sublet.contracts.leases import Grant
from sublet.jobspec import job_options
from sublet_cli import app
from sublet_scheduler import journal
from sublet_scheduler.jobs import arrays, length_forecast
from tests.support.samples import TRACE, admitted, at, body, gpu
from tests.support.scheduler import StoringScheduler

GRID = {"lr": ("0.1", "0.01"), "bs": ("8", "16")}
COMMAND = ["t.py", "lr={lr}", "bs={bs}"]


def submitted(*words):
    _, bound, _ = app.build("submit").parse_args(["submit", *map(str, words)], exit_on_error=False)
    return job_options.build(*bound.kwargs["flags"].job(bound.args))


def test_flags_job_files_and_python_give_the_same_grid(tmp_path):
    file = tmp_path / "job.toml"
    file.write_text(f"command = {COMMAND}\n[grid]\nlr = [0.1, 0.01]\nbs = '8, 16'\n")
    assert submitted("--grid", "lr=0.1,0.01", "--grid", "bs=8,16", "--", *COMMAND).grid == GRID
    assert submitted("--file", file).grid == GRID
    assert submitted("--file", file, "--grid", "lr=1e-3").grid == GRID | {"lr": ("1e-3",)}
    assert job_options.build(COMMAND, {"grid": {"lr": (0.1, 0.01), "bs": range(8, 17, 8)}}).grid == GRID
    assert job_options.build(["{a}"], {"grid": {"a": Path("x,y")}}).grid == {"a": ("x,y",)}
    assert submitted("--grid", "m.size=[1,2],(3,4),a=b", "--", "x").grid == {
        "m.size": ("[1,2]", "(3,4)", "a=b")
    }


def test_each_combination_runs_once_across_restarts_and_a_retry_keeps_its_values():
    scheduler = StoringScheduler(n1=[gpu(0), gpu(1)])
    scheduler.submit(command=COMMAND, grid=GRID, array="%1", env={"LR": "{lr}"}, keep=["out/{lr}-{bs}"])
    seen = []
    for index in range(1, 5):
        scheduler.take()
        scheduler.restart()
        (launch,) = [it.launch for it in scheduler.commands(Grant)]
        seen.append((*launch.command[1:], launch.env["LR"], *launch.keep))
        scheduler.end(f"1_{index}", *(("failed", "exited", 1) if index == 3 else ()))
    assert seen == [(f"lr={a}", f"bs={b}", a, f"out/{a}-{b}") for a, b in itertools.product(*GRID.values())]
    for number, retry in enumerate([{"retry": "1", "failed": True}, {"retry": "1_3"}], 2):
        scheduler.state.submit(number, "alice", encode(retry), TRACE, 0, at(scheduler.clock))
    again = [scheduler.ask().find(it) for it in ("2_3", "3")]
    assert {(*it.command, *it.grid_values.values()) for it in again} == {
        ("t.py", "lr=0.01", "bs=8", "0.01", "8")
    }


def test_the_journal_writes_a_grid_once():
    job = admitted("1", body(command=COMMAND, grid=GRID))
    assert (journal._shortened(job).array.grid, journal._completed(journal._shortened(job), job)) == ({}, job)


def test_a_key_is_not_shared_by_another_grid_or_another_order():
    scheduler = StoringScheduler()
    grids = [GRID, GRID, GRID | {"bs": ["8", "32"]}, dict(reversed(GRID.items()))]
    found = [scheduler.ask().find(scheduler.submit(command=COMMAND, grid=it, key="k")) for it in grids]
    assert [(it.id, it.state) for it in found] == [("1", "queued")] * 2 + [
        ("3", "rejected"),
        ("4", "rejected"),
    ]


def test_a_grids_tasks_teach_the_forecast_its_length():
    job = admitted("1", body(command=COMMAND, grid=GRID))
    assert length_forecast.kind_of(arrays.task(job, 2)) == length_forecast.kind_of(job)


@pytest.mark.parametrize(
    ("fields", "words", "expected"),
    [
        ({"grid": {"a": ["{b}"], "b": ["\\1 $(x)"]}}, ["{a}{b}", "{}"], ["{b}\\1 $(x)", "1"]),
        (
            {"grid": {"a": ["7"]}},
            ['{"a":{a}}', "${a}", "{epoch}", "d={}"],
            ['{"a":7}', "${a}", "{epoch}", "d={}"],
        ),
        ({"array": "7"}, ["out/{}", "{a}"], ["out/{}", "{a}"]),
        (
            {"array": "7", "keep": ["out/{}"]},
            ["--to=./out/{}/a", "x out/{} {}"],
            ["--to=./out/7/a", "x out/7 {}"],
        ),
        ({"array": "7", "keep": ["out/{}/best"]}, ["out/{}"], ["out/7"]),
        ({"array": "7", "keep": ["{}"]}, ["d={}"], ["d={}"]),
        ({"each_line": ["a b"], "keep": ["out/{}"]}, ["out/{}"], ["out/a b"]),
    ],
)
def test_what_is_replaced(fields, words, expected):
    job = admitted("1", body(command=["x", *words], **fields))
    assert list(arrays.task(job, arrays.next_index(job.array)).command[1:]) == expected


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("--array 1-2 --keep ./out/{}/ -- x out/{}", ""),
        ("--array 1-2 -- x out/{}", "use --grid seed=1,2,3"),
        ("--grid lr=1,2 -- x {lr} wd={wd}", "{wd} stays as it is"),
        ("--grid lr=1,2 -- x {lr} ${wd}", ""),
    ],
)
def test_what_is_not_replaced_is_warned_of(words, warning, capsys):
    submitted(*words.split())
    said = capsys.readouterr().err
    assert (warning in said, bool(said)) == (True, bool(warning))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid lr", "has no values"),
        ("--grid lr=1,", "empty value"),
        ("--grid lr=1 --grid lr=2", "given twice"),
        ("--grid lr=1,1", "the value '1' twice"),
        ("--grid 1r=1", "cannot be a name"),
        ("--grid lr=[1,2", "brackets"),
        ("--grid lr=1,2 --array 0-1", "numbered 1 to 2"),
    ],
)
def test_a_mistake_in_the_flags_is_named(flags, message):
    with pytest.raises(SubletError, match=message):
        submitted(*flags.split(), "--", "x", "{lr}")


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["lr=1,2"], "as a table"),
        ({}, "1 to 32 names"),
        ({"model": {"lr": [1]}}, "with a dot"),
        ({"lr": [[1, 2]]}, "as text"),
        ({"lr": itertools.count()}, "over 32,768 values"),
        (dict.fromkeys("abc", range(101)), "1,000,000 tasks at most"),
    ],
)
def test_a_mistake_in_python_is_named(grid, message):
    with pytest.raises(SubletError, match=message):
        job_options.build(["x"], {"grid": grid})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"grid": GRID | {"wd": ["0"]}}, "nothing uses the grid's wd"),
        ({"grid": GRID | {"lr": ["\0"]}}, "NUL"),
        ({"grid": GRID, "each_line": ["a"]}, "not both"),
        ({"grid": GRID, "keep": ["{seed}"]}, "the grid has no seed"),
        ({"grid": GRID | {"lr": ["a", "../b"]}, "keep": ["{lr}"]}, "not a folder inside"),
        ({"grid": GRID | {"lr": ["a", "b" * 999]}, "keep": ["out/{lr}"]}, "over 1000 characters"),
        ({"each_line": ["a", "b" * 999], "keep": ["out/{}"]}, "over 1000 characters"),
        ({"grid": {"a": ["b" * 9999]}, "command": ["{a}" * 20]}, "would add over 128 KiB"),
        ({"grid": {"a": ["b"]}, "command": ["{a}" * 1001]}, "move that text to a file"),
        ({"each_line": ["$(x)"], "keep": ["o/{}"], "command": ["sh", "-c", "ls o/{}"]}, "SUBLET_TASK_LINE"),
    ],
)
def test_admission_refuses_tasks_that_could_not_be_stored_or_run(fields, message):
    job = admitted("1", body(**{"command": COMMAND} | fields))
    assert (job.state, message in job.reason) == ("rejected", True)


@pytest.mark.parametrize(
    ("keep", "advice"),
    [("o/{lr}", "o/{lr}/{bs}"), ("o", "o/{lr}-{bs}"), ("o/{bs}/{lr}", None), ("o/{}", None)],
)
def test_tasks_that_would_share_a_folder_are_found(keep, advice):
    problem = arrays.folder_in_common(admitted("1", body(command=COMMAND, grid=GRID, keep=[keep])))
    assert (problem and problem.split()[-1]) == advice
