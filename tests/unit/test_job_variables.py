"""What a job takes from its shell and from files of variables, and the units that people write."""

import os
import re

import pytest

from sublet.contracts.base import encode
from sublet.contracts.leases import Launch
from sublet.contracts.shell import SHELL_VARIABLE, Shell, shell_of, without_shell
from sublet.errors import SubletError
from sublet.jobspec import job_options
from sublet.units import parse_duration
from sublet_cli.commands.arguments import duration
from sublet_cli.commands.job_flags import JobFlags
from sublet_executor.guests import from_shell
from sublet_scheduler.api.queries import without_secrets
from tests.support.samples import TRACE, at
from tests.support.scheduler import StoringScheduler


@pytest.fixture(autouse=True)
def _bare_shell(_isolated_environment):
    os.environ.clear()


def submission(**flags):
    return job_options.build(*JobFlags(**flags).job(("true",)))


def variables(**flags):
    return without_shell(submission(**flags).env)


def from_file(tmp_path, text):
    (file := tmp_path / ".env").write_bytes(text if isinstance(text, bytes) else text.encode())
    return variables(env_file=[file])


def launch(command="true", **options):
    asked = job_options.build([command], options)
    return Launch(job_id="1", attempt=1, user="alice", command=asked.command, env=asked.env)


@pytest.mark.parametrize(
    ("option", "number", "readings"),
    [
        ("time", 30, "30m .* 30s"),
        ("time", 1.5, r"1\.5m .* 1\.5s"),
        ("gpu_memory", 16, "16GiB.*16MiB"),
        ("mem", 2**30, "4MiB .*4B"),
    ],
)
def test_a_bare_number_in_a_flag_or_a_job_file_is_refused_with_its_readings(
    tmp_path, option, number, readings
):
    (file := tmp_path / "job.toml").write_text(f"{option} = {number}")
    for flags in ({option: str(number)}, {"file": file}):
        with pytest.raises(
            SubletError, match=f"--{option.replace('_', '-')}: .* has no unit; write .*{readings}"
        ):
            submission(**flags)


def test_zero_needs_no_unit_and_python_takes_seconds_and_bytes():
    assert (
        submission(time="0").ttl_seconds,
        job_options.build_retry("1", False, False, "0", None).ttl_seconds,
    ) == (0, 0)
    asked = job_options.build(["true"], {"time": 30, "gpu_memory": 2**30})
    assert (asked.ttl_seconds, asked.gpu_memory_bytes) == (30, 2**30)
    with pytest.raises(SubletError, match="write 16GiB"):
        job_options.build(["true"], {"gpu_memory": 16})


def test_other_flags_refuse_a_bare_number_unless_it_can_only_be_seconds():
    assert duration("--timeout", "30") == 30
    with pytest.raises(SubletError, match="--since: 7 has no unit"):
        duration("--since", "7")
    with pytest.raises(SubletError, match="--time: 30 has no unit"):
        job_options.build_retry("1", False, False, "30", None)


@pytest.mark.parametrize(
    ("text", "hours"), [("1-12", 36), ("1-12:30", 36.5), ("2-0", 48), ("0-1:5:24", 1.09), ("36:30:00", 36.5)]
)
def test_slurms_times(text, hours):
    assert submission(time=text).ttl_seconds == pytest.approx(hours * 3600)


def test_a_time_with_one_colon_and_no_days_is_refused_with_both_readings():
    with pytest.raises(ValueError, match="write 12m30s, as Slurm reads it, or 12h30m"):
        parse_duration("12:30")


def test_search_paths_travel_unasked_and_nothing_else_does():
    paths = {"PATH": "/m/bin", "LD_LIBRARY_PATH": "/m/lib", "PYTHONPATH": "/m/py", "CUDA_HOME": "/m"}
    os.environ.update(
        paths, HF_TOKEN="hush", AWS_SECRET_ACCESS_KEY="hush", LD_PRELOAD="/x.so", SLURM_PROCID="0"
    )
    assert from_shell.job_variables(launch(), {}, has_allowlist=False) == paths


def test_an_allowlist_gets_only_the_search_paths_that_the_user_named():
    os.environ.update(LD_LIBRARY_PATH="/m/lib", PYTHONPATH="/m/py")
    job = launch(env={"PYTHONPATH": None})
    assert from_shell.job_variables(job, {"LD_LIBRARY_PATH": "/driver"}, has_allowlist=True) == {
        "PYTHONPATH": "/m/py"
    }
    assert (
        from_shell.job_variables(job, {"LD_LIBRARY_PATH": "/driver"}, has_allowlist=False)["LD_LIBRARY_PATH"]
        == "/m/lib:/driver"
    )


def test_a_pattern_passes_on_what_matches_and_a_value_beats_it(tmp_path):
    os.environ.update(WANDB_API_KEY="hush", WANDB_MODE="online", MY_WANDB_X="1")
    expected = {"WANDB_API_KEY": "hush", "WANDB_MODE": "offline"}
    (file := tmp_path / "job.toml").write_text('env = ["WANDB_*", "WANDB_MODE=offline"]')
    assert variables(env=["WANDB_MODE=offline", "WANDB_*"]) == variables(file=file) == expected
    assert without_shell(launch(env={"WANDB_*": None, "WANDB_MODE": "offline"}).env) == expected
    with pytest.raises(SubletError, match="no variable here matches"):
        variables(env=["WNDB_*"])


def test_a_pattern_leaves_out_credentials_and_ranks():
    os.environ.update(
        A="1", NATS_URL="hush", SUBLET_CREDENTIALS="/c", CUDA_VISIBLE_DEVICES="0", SLURM_PROCID="0"
    )
    assert variables(env=["*"]).keys() - {"PYTEST_CURRENT_TEST"} == {"A"}
    assert variables(env=["SLURM_PROCID"]) == {"SLURM_PROCID": "0"}
    with pytest.raises(SubletError, match="name each in full"):
        variables(env=["SLURM_*"])


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_file_of_variables_is_read_as_a_shell_would(tmp_path, start, newline):
    os.environ.update(SCRATCH="/s", MINE="mine")
    lines = [
        *(
            "# a comment",
            "",
            "export A=1",
            "B = two words # why",
            'C="x # y\\nz"',
            "D='pa$$word ${A}'",
            "E=",
            "MINE",
        ),
        *("F=$SCRATCH/hf", 'G="${A}${NONE:-0} \\$A 5$"', "H=a=b#c", 'I="one', 'two"', "A=é"),
    ]
    assert from_file(tmp_path, start + newline.join(lines)) == {
        "A": "é",
        "B": "two words",
        "C": "x # y\nz",
        "D": "pa$$word ${A}",
        "E": "",
        "MINE": "mine",
        "F": "/s/hf",
        "G": "10 $A 5$",
        "H": "a=b#c",
        "I": "one\ntwo",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('A=1\n\n\nB="hush', "line 4: write it as NAME=VALUE"),
        ("A: hush", "line 1: write it as NAME=VALUE"),
        ("$env:A=hush", "line 1: write it as NAME=VALUE"),
        ("hush", "line 1: it has no ="),
        ("A=pa$hush", "not set; .* single quotes"),
        ("A=$(cat hush)", "single quotes"),
        ("CUDA_VISIBLE_DEVICES=0", "line 1: CUDA_VISIBLE_DEVICES is set by Sublet"),
        ("A=hush".encode("utf-16"), "save the file as UTF-8"),
        pytest.param("A=hush\n" + "A=$A$A\n" * 99, "come to over 128 KiB", id="doubling"),
    ],
)
def test_a_mistake_in_a_file_of_variables_names_its_line_and_shows_no_value(tmp_path, text, message):
    with pytest.raises(SubletError, match=message) as raised:
        from_file(tmp_path, text)
    assert "hush" not in str(raised.value)


def test_flags_beat_a_job_file_and_env_beats_env_file(tmp_path):
    (tmp_path / "job.env").write_text("A=1\nB=1\nC=1\nD=1")
    (file := tmp_path / "job.toml").write_text('env_file = "job.env"\nenv = {B = 2, C = 2, D = 2}')
    (more := tmp_path / "more.env").write_text("C=3\nD=3")
    assert variables(file=file, env_file=[more], env=["D=4"]) == {"A": "1", "B": "2", "C": "3", "D": "4"}


def environment(folder, marker, *programs):
    (folder / "bin").mkdir(parents=True)
    (folder / marker).touch()
    for name in programs:
        (folder / "bin" / name).touch(0o755)
    return folder


def needed(job):
    return from_shell.plan(job, None, None)["programs"]


@pytest.mark.parametrize("marker", ["pyvenv.cfg", "conda-meta"])
def test_the_programs_of_an_environment_are_needed_whether_or_not_it_was_activated(tmp_path, marker):
    top = environment(tmp_path / "env", marker, "python3", "torchrun", "train", "other")
    own = environment(tmp_path / "local", "none", "uv")
    os.environ["PATH"] = f"{top}/bin:{own}/bin:/usr/bin"
    expected = {name: f"{top}/bin/{name}" for name in ("python3", "torchrun")}
    assert (needed(launch("uv")), needed(launch("train"))) == (
        expected,
        expected | {"train": f"{top}/bin/train"},
    )
    assert needed(launch("python3", env={"PATH": "/usr/bin", "VIRTUAL_ENV": str(top)})) == {}


@pytest.mark.parametrize(("variable", "path"), [("VIRTUAL_ENV", "/v/bin/python3"), ("CONDA_PREFIX", "/v")])
def test_an_active_environment_is_needed_though_its_client_said_nothing_of_it(variable, path):
    job = Launch(
        job_id="1", attempt=1, user="alice", command=("true",), env={variable: "/v", "PATH": "/v/bin:/bin"}
    )
    assert needed(job) == {"python": path, "python3": path}


@pytest.mark.parametrize(
    "text", ["", "[]", '{"umask": 4096}', '{"programs": {"../x": "/v"}}', '{"programs": {"x": "/\\u0000"}}']
)
def test_a_shell_that_makes_no_sense_is_no_shell(text):
    assert shell_of({SHELL_VARIABLE: text}) == Shell()


def test_a_key_is_repeated_from_another_shell_and_listings_hide_the_input():
    scheduler = StoringScheduler()
    for number, path in enumerate(("/a", "/b"), 1):
        os.environ["LD_LIBRARY_PATH"] = path
        asked = job_options.build(["true"], {"key": "k", "stdin": f"hush {path}"})
        scheduler.state.submit(number, "alice", encode(asked), TRACE, 0, at(0))
    (job,) = scheduler.state.jobs.values()
    assert (job.repeats, job.stdin) == (("2",), b"hush /a")
    assert (without_secrets(job).stdin, without_secrets(job).env) == (None, {"LD_LIBRARY_PATH": "***"})


def test_input_past_the_limit_is_refused_from_python_and_from_a_file():
    assert len(job_options.build(["true"], {"stdin": bytes(2**16)}).stdin) == 2**16
    for refused in (
        lambda: job_options.build(["true"], {"stdin": bytes(2**16 + 1)}),
        lambda: submission(stdin="/dev/zero"),
    ):
        with pytest.raises(SubletError, match=re.escape("is over 64 KiB")):
            refused()
