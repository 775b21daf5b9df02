"""RADICAL-Pilot's task descriptions, as job files."""

import json
import subprocess

import pytest

from sublet.errors import SubletError
from sublet.jobspec import job_options, layout
from sublet_cli.commands.job_flags import JobFlags

# What `TaskDescription().as_dict()` gives in RADICAL-Pilot 1.103.
UNSET = {
    "mode": "task.executable",
    **dict.fromkeys(["ranks", "cores_per_rank"], 1),
    **dict.fromkeys(["use_mpi", "ranks_per_node", "partition"]),
    **{
        key: empty
        for empty, keys in (
            (
                "",
                "uid name executable info_pattern code function command sandbox named_env stdout stderr pilot",
            ),
            ("", "threading_type gpu_type cpu_process_type cpu_thread_type gpu_process_type gpu_thread_type"),
            ("", "scheduler worker_file worker_class raptor_id raptor_file raptor_class"),
            (
                [],
                "arguments args pre_launch pre_exec post_launch post_exec input_staging output_staging services slots",
            ),
            ({}, "kwargs environment tags metadata"),
            (False, "pre_exec_sync stage_on_error restartable cleanup"),
            (0, "priority lfs_per_rank mem_per_rank lfs_per_process mem_per_process"),
            (0, "cpu_processes cpu_threads gpu_processes gpu_threads"),
            (0.0, "gpus_per_rank timeout startup_timeout"),
        )
        for key in keys.split()
    },
}


@pytest.fixture(params=[{}, UNSET], ids=["as written", "as saved whole"])
def submit(request, tmp_path):
    def submit(**description):
        (file := tmp_path / "task.json").write_text(json.dumps(request.param | description))
        return job_options.build(*JobFlags(file=file).job(()))

    return submit


def test_each_key_with_a_twin_is_taken(submit, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/s")
    asked = submit(
        uid="task.0007",
        executable="./sim",
        arguments=["-n", 3],
        sandbox="/runs/7",
        priority=2,
        ranks=4,
        ranks_per_node=2,
        cores_per_rank=3,
        gpus_per_rank=1.0,
        mem_per_rank=512,
        threading_type="OpenMP",
        gpu_type="CUDA",
        timeout=90.0,
        restartable=True,
        environment={"LR": 0.1, "OUT": "$SCRATCH/out"},
        metadata={"for": "the paper"},
    )
    assert (asked.name, asked.command, asked.cwd, asked.priority) == (
        "task.0007",
        ("./sim", "-n", "3"),
        "/runs/7",
        2,
    )
    assert (asked.env["LR"], asked.env["OUT"], asked.ttl_seconds, asked.memory_bytes) == (
        "0.1",
        "/s/out",
        90,
        2**30,
    )
    found = layout.plan(layout.parse(asked.layout), 24, 8)
    assert (found.nodes, found.ranks, found.cores, found.gpus, found.mpi) == (2, 4, 12, 4, True)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"ranks": 1, "gpus_per_rank": 2}, (1, 2, False)),
        ({"ranks": 2, "gpus_per_rank": 0, "use_mpi": False}, (2, 0, False)),
        ({"cpu_processes": 6, "cpu_threads": 3, "gpu_processes": 2, "cpu_process_type": "MPI"}, (6, 2, True)),
    ],
)
def test_ranks_gpus_and_mpi(submit, keys, expected):
    found = layout.plan(layout.parse(submit(executable="x", uid="a", **keys).layout), 24, 8)
    assert (found.ranks, found.gpus, found.mpi) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            {
                "executable": "printenv",
                "arguments": ["A"],
                "pre_exec": ["export A='a b' # why"],
                "post_exec": ["echo end"],
            },
            (0, "a b\nend\n"),
        ),
        ({"executable": "echo", "arguments": ["$(x); y"], "pre_exec": ["true"]}, (0, "$(x); y\n")),
        ({"executable": "echo", "pre_exec": ["(exit 3) && true"]}, (3, "")),
        ({"executable": "false", "post_exec": ["echo end"]}, (1, "")),
        ({"mode": "task.shell", "command": "echo $A | rev", "pre_exec": ["export A=ab"]}, (0, "ba\n")),
    ],
)
def test_pre_exec_and_post_exec_share_a_shell_with_the_command(submit, keys, expected):
    done = subprocess.run(submit(**keys).command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stdout": "a.out"}, "nothing like RADICAL-Pilot's stdout; .* sublet logs"),
        ({"mode": "task.function", "function": "f"}, "no mode 'task.function'"),
        ({"mode": "task.shell", "executable": ""}, "needs a command"),
        ({"timeout": 5, "time": "5m"}, "timeout and time mean the same"),
        ({"timeout": "soon"}, "timeout must be a number of seconds"),
        ({"pre_exec": [{"0": "ls"}]}, "for all ranks"),
        ({"environment": {"A": "$RP_RANK"}}, "A in environment: .* not set"),
        ({"uid": "a", "gpus_per_rank": 0.5}, "nothing is shared"),
        ({"uid": "a", "enviroment": {"A": "1"}}, "unknown key 'enviroment'"),
    ],
)
def test_what_has_no_twin_is_refused_by_name(submit, keys, message):
    with pytest.raises(SubletError, match=message):
        submit(**{"executable": "x"} | keys)
