"""Turns submitit's parameters into the options of a job."""

from collections.abc import Mapping
from typing import Any

from sublet.errors import JobRejected
from sublet.jobspec import job_options
from sublet.units import parse_duration

# `AutoExecutor` passes these with no prefix.
_SHARED = ("timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node")
_OWN = ("stderr_to_stdout", "array_parallelism", "checkpoint_every")
# The executor makes the array itself. A key would return an earlier job, which belongs to other calls.
_JOB_OPTIONS = [
    it for it in job_options.JobOptions.__annotations__ if it not in ("array", "each_line", "grid", "key")
]

STDERR_VARIABLE = "SUBMITIT_STDERR_TO_STDOUT"
INTERVAL_VARIABLE = "SUBMITIT_CHECKPOINT_EVERY"


def check_names(parameters: Mapping[str, Any]) -> None:
    job_options.check_names(parameters, [*_JOB_OPTIONS, *_OWN, *_SHARED])


def task_count(parameters: Mapping[str, Any]) -> int:
    return int(parameters.get("nodes", 1) * parameters.get("tasks_per_node", 1))


def options_of(parameters: Mapping[str, Any], calls: int, timeouts: int) -> dict[str, Any]:
    """The options for so many calls, which may each be continued after so many timeouts. Sublet's own names win."""
    options: dict[str, Any] = {"name": "submitit"}
    if minutes := parameters.get("timeout_min"):
        options["time"] = minutes * 60 * (timeouts + 1)
    if gigabytes := parameters.get("mem_gb"):
        options["mem"] = int(gigabytes * 2**30)
    if "layout" in parameters:
        raise JobRejected(
            "submitit has its own words for a layout; give nodes, tasks_per_node and gpus_per_node"
        )
    if task_count(parameters) != 1:
        options["layout"] = _layout(parameters)
    else:
        options |= {"gpus": parameters.get("gpus_per_node") or 1, "cpus": parameters.get("cpus_per_task")}
    options |= {name: value for name, value in parameters.items() if name in _JOB_OPTIONS}
    if calls > 1:
        limit = parameters.get("array_parallelism")
        options["array"] = f"0-{calls - 1}" + (f"%{limit}" if limit else "")
    else:
        options.pop("max_fails", None)
    env = options["env"] = dict(options.get("env") or {})
    if parameters.get("stderr_to_stdout"):
        env[STDERR_VARIABLE] = "1"
    if interval := parameters.get("checkpoint_every"):
        env[INTERVAL_VARIABLE] = str(parse_duration(interval))
    return options


def _layout(parameters: Mapping[str, Any]) -> dict[str, int | bool]:
    """As under Slurm, each task sees all of the job's GPUs on its node."""
    tasks, gpus = parameters.get("tasks_per_node", 1), parameters.get("gpus_per_node", 0)
    layout = {
        "ranks": task_count(parameters),
        "ranks_per_node": tasks,
        "cores_per_rank": parameters.get("cpus_per_task", 1),
        "see_all_gpus": True,
    }
    if gpus < tasks == layout["ranks"]:
        return layout | {"gpu_processes": gpus or 1}
    if tasks < 1 or gpus % tasks:
        raise JobRejected(
            f"{gpus} GPUs cannot be shared evenly by {tasks} tasks; make gpus_per_node a multiple of tasks_per_node"
        )
    return layout | {"gpus_per_rank": gpus // tasks}
