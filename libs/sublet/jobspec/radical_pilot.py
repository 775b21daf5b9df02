"""Rewrites a RADICAL-Pilot task description with a job file's keys. Mistakes raise `ValueError`."""

import os
from typing import Any

import msgspec

from sublet.jobspec import layout, variables

_TWINS = (
    "uid",
    "mode",
    "timeout",
    "sandbox",
    "mem_per_rank",
    "mem_per_process",
    "pre_exec",
    "post_exec",
)
# They change nothing about how the command runs.
_IGNORED = ("restartable", "metadata", "cleanup", "stage_on_error")
# A description that sets one of these is refused, with this advice.
_NO_TWIN = {
    **dict.fromkeys(["stdout", "stderr"], "leave it out, and read the output with: sublet logs ID"),
    "input_staging": "send the working folder with sync",
    "output_staging": "name the folders of results in keep",
    **dict.fromkeys(["named_env", "pre_launch", "post_launch"], "use pre_exec and post_exec"),
    **dict.fromkeys(["function", "args", "kwargs", "code"], "run Python calls with sublet.Executor"),
    **dict.fromkeys(
        [
            *("lfs_per_rank", "lfs_per_process", "pre_exec_sync", "startup_timeout", "tags", "services"),
            *("info_pattern", "pilot", "slots", "partition", "scheduler", "worker_file", "worker_class"),
            *("raptor_id", "raptor_file", "raptor_class"),
        ],
        "leave it out",
    ),
}
_OWN_KEYS = {"environment", *_TWINS, *_IGNORED, *_NO_TWIN}
# RADICAL-Pilot writes 0 for these when they are not set.
_DEPRECATED_COUNTS = ("cpu_processes", "cpu_threads", "gpu_processes", "gpu_threads")
_SHELL_MODE = "task.shell"
_MODES = ("task.executable", "task.proc", _SHELL_MODE)


def is_description(data: dict[str, Any]) -> bool:
    return bool(data.keys() & {"executable", "mode"} and data.keys() & _OWN_KEYS)


def as_job_file(description: dict[str, Any]) -> dict[str, Any]:
    # `TaskDescription.as_dict()` has every key, and those that were not set are empty.
    may_be_zero = _OWN_KEYS.union(_DEPRECATED_COUNTS if "ranks" in description else ())
    data = {
        key: value
        for key, value in description.items()
        if value not in (None, "", [], {}) and not (key in may_be_zero and value == 0)
    }

    def take(key: str, kind: Any, advice: str) -> Any:
        try:
            return msgspec.convert(data.pop(key, None), kind | None)
        except msgspec.ValidationError:
            raise ValueError(f"{key} must be {advice}") from None

    def put(key: str, value: object, given_as: str) -> None:
        if key in data:
            raise ValueError(f"{given_as} and {key} mean the same; leave one of them out")
        data[key] = value

    if (mode := take("mode", str, "text") or _MODES[0]) not in _MODES:
        raise ValueError(f"Sublet has no mode {mode[:60]!r}; use one of: {', '.join(_MODES)}")
    if key := min(data.keys() & _NO_TWIN, default=None):
        raise ValueError(f"Sublet has nothing like RADICAL-Pilot's {key}; {_NO_TWIN[key]}")
    for key in _IGNORED:
        data.pop(key, None)
    for deprecated, key in (("cpu_processes", "ranks"), ("cpu_threads", "cores_per_rank")):
        if deprecated in data and data.get(key) == 1:
            del data[key]
    if "gpu_processes" in data and data.get("gpus_per_rank") == 0:
        del data["gpus_per_rank"]
    counted = layout.parse({key: data[key] for key in data.keys() & layout.KEYS})
    if (
        "ranks" in description
        and counted.cpu_processes != 1
        and not data.keys() & {"mpi", "use_mpi", "cpu_process_type"}
    ):
        data["mpi"] = True

    if uid := take("uid", str, "text"):
        data.setdefault("name", uid)
    if sandbox := take("sandbox", str, "a folder's name"):
        if "://" in sandbox:
            raise ValueError("sandbox is a URL; give the path of a folder")
        put("cwd", sandbox, "sandbox")
    if seconds := take("timeout", float, "a number of seconds"):
        put("time", f"{seconds:f}s", "timeout")
    for key in ("mem_per_rank", "mem_per_process"):
        if megabytes := take(key, float, "a number of megabytes"):
            if layout.depends_on_node(counted):
                raise ValueError(f"{key} needs counts that are numbers; give mem, which is for each node")
            counts = layout.resolve(counted, 1, 1)
            put("mem", f"{megabytes * min(counts.ranks, counts.ranks_per_node):f}MiB", key)
    if environment := take("environment", dict[str, str | int | float], 'a table, like {"LR": "0.1"}'):
        put("env", {name: _expanded(name, str(value)) for name, value in environment.items()}, "environment")

    before, after = (
        take(it, list[str], "a list of shell commands, for all ranks") or []
        for it in ("pre_exec", "post_exec")
    )
    if mode == _SHELL_MODE:
        put("executable", "bash", "command")
        data["arguments"] = ["-c", take("command", str, "a shell command") or ""]
        if not data["arguments"][1]:
            raise ValueError(f"the mode {_SHELL_MODE} needs a command")
    if before or after:
        if "executable" not in data:
            raise ValueError("pre_exec and post_exec need an executable")
        # Each step is a group on lines of its own, so that a comment or an `a && b` in it ends with it.
        steps = [*before, '"$@"' if after else 'exec "$@"', *after]
        script = "".join(f"{{ {step}\n}} || exit\n" for step in steps)
        words = take("arguments", list, "a list of words") or []
        data["executable"], data["arguments"] = "bash", ["-c", script, "bash", data["executable"], *words]
    return data


def _expanded(name: str, value: str) -> str:
    try:
        return variables.expand(value, os.environ, "to keep a $ as it is, put a backslash before it")
    except ValueError as error:
        raise ValueError(f"{name} in environment: {error}") from None
