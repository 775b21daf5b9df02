"""The Python options that describe a job, and the submission that is built from them.

Flags, job files, `Executor` and Parsl all end in `build`. An option that is not converted there goes to the
`Submission` field of the same name.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import msgspec

from sublet.contracts.job_spec import MAX_STDIN_BYTES, Pin
from sublet.contracts.jobs import Retry, Submission
from sublet.contracts.snapshots import SentFolder
from sublet.errors import JobRejected, SubletError
from sublet.formats import documents
from sublet.formats.suggest import did_you_mean
from sublet.jobspec import arrays, caller, grids, layout, sync_option, variables
from sublet.units import parse_written_duration, parse_written_size

_T = TypeVar("_T")

# More than a submission or a request has room for.
_MOST_ITEMS = 2**17
# The options that have units: the field that each one sets, and its parser.
_WITH_UNITS = {
    "gpu_memory": ("gpu_memory_bytes", parse_written_size),
    "mem": ("memory_bytes", parse_written_size),
    "time": ("ttl_seconds", parse_written_duration),
}

Command = Sequence[str | os.PathLike[str]]
# As `stdin`: there was input, but it could not be taken whole, so a job that reads it gets an error.
Unsent = Enum("Unsent", "UNSENT")
UNSENT = Unsent.UNSENT


class WorkerOptions(TypedDict, total=False):
    """The options that both a job and an `Executor`'s worker take. A size is bytes, or text like "16GiB"."""

    name: str | None
    gpus: int
    gpu_memory: int | str | None
    gpu_model: str | None
    node: str | Iterable[str]
    exclude: str | Iterable[str]
    cwd: str | os.PathLike[str] | None
    # A folder to send, or what `Client.send` returned.
    sync: str | os.PathLike[str] | SentFolder | None
    # None passes on the caller's own variable, or all that match a pattern like "WANDB_*".
    env: Mapping[str, str | None] | None
    env_file: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    pin: Pin | None
    cpus: float | None
    mem: int | str | None
    setup: str | None
    image: str | None
    layout: Mapping[str, int | float | str | bool | None] | None


class JobOptions(WorkerOptions, total=False):
    """The options of `Client.submit`, named as the flags of `sublet submit`. `time` is seconds, or text like "2h"."""

    time: float | str | None
    # The input itself, or the path of a file that holds it.
    stdin: bytes | str | os.PathLike[str] | Unsent | None
    retries: int
    requeue: bool
    array: str | None
    # The lines themselves, where the flag takes a file's name.
    each_line: Iterable[str] | None
    # Each name's values, like {"lr": [0.1, 0.01]}.
    grid: Mapping[str, Iterable[object]] | None
    max_fails: int | None
    after: Iterable[str | int]
    priority: int
    key: str | None
    notify: str | Sequence[str]
    keep: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def time_limit(given: Any) -> float:
    """The seconds in the option `time`. Raises `ValueError`."""
    return _WITH_UNITS["time"][1](given)


def listed(items: Iterable[_T], name: str, error: type[SubletError] = SubletError) -> tuple[_T, ...]:
    """The items of the argument `name`, as a tuple. An endless iterator is refused."""
    if len(found := tuple(islice(items, _MOST_ITEMS + 1))) > _MOST_ITEMS:
        raise error(f"{name} has over {_MOST_ITEMS:,} items; give a list of fewer")
    return found


def check_names(options: Mapping[str, object], known: Collection[str]) -> None:
    if unknown := min(options.keys() - known, default=None):
        raise TypeError(
            f"unknown option {unknown!r}; {did_you_mean(unknown, known, 'use ' + ', '.join(known))}"
        )


def build(command: Command, options: JobOptions) -> Submission:
    """The submission for a command, with the caller's folder and shell. Raises `JobRejected`."""
    check_names(options, JobOptions.__annotations__)
    if isinstance(command, str):
        raise JobRejected('give the command as a list of words, like ["python", "train.py"]')
    if not command:
        raise JobRejected("there is no command; give one after --, like: sublet run -- python train.py")
    fields: dict[str, Any] = dict(options)
    lines, after, description = fields.pop("each_line", None), fields.get("after") or (), fields.get("layout")
    if isinstance(lines, str | os.PathLike):
        raise JobRejected(
            'give each_line as a list of lines, like Path("rates.txt").read_text().splitlines()'
        )
    if not isinstance(description, Mapping | None):
        raise JobRejected('give layout as a dict, like {"ranks": 4, "gpus_per_rank": 1}')
    try:
        packed = fields["packed_lines"] = None if lines is None else arrays.pack(map(str, lines))
        if options.get("grid") is not None:
            grid = fields["grid"] = grids.from_option(options["grid"])
            arrays.parse(str(options.get("array") or ""), grids.size(grid), "grid's tasks")
        elif packed or options.get("array") is not None:
            arrays.parse(str(options.get("array") or ""), len(arrays.lines(packed)) if packed else None)
        if description is not None:
            layout.parse(description)
            fields["layout"] = dict(description)
        for option, (field, _) in _WITH_UNITS.items():
            if (value := fields.pop(option, None)) is not None:
                fields[field] = _with_unit(option, value)
        fields["command"] = [os.fspath(word) for word in listed(command, "command", JobRejected)]
        fields["cwd"] = os.path.abspath(os.path.expanduser(options.get("cwd") or "."))
        if (sync := options.get("sync")) is not None:
            fields["sync"], fields["cwd"] = sync_option.resolve(sync, options.get("cwd"))
        for name in fields.keys() & {"node", "exclude"}:
            given = fields[name] or ()
            fields[name] = [given] if isinstance(given, str) else listed(given, name, JobRejected)
        fields["keep"] = _kept_folders(fields.get("keep", ()), fields["cwd"])
        fields["stdin"], unsent = _input(options.get("stdin")), options.get("stdin") is UNSENT
        given = _given_variables(fields.pop("env_file", None), options.get("env"))
        fields["env"] = caller.variables(fields["command"][0], given, unsent)
        after = [after] if isinstance(after, str | int) else listed(after, "after", JobRejected)
        fields["after"] = [str(job_id) for job_id in after]
        notify = fields.get("notify") or ()
        fields["notify"] = [notify] if isinstance(notify, str) else notify
        msgspec.json.encode(fields)
        return msgspec.convert(fields, Submission)
    except UnicodeEncodeError:
        raise JobRejected(
            "the command, folder or environment has bytes that are not UTF-8; rename them"
        ) from None
    except FileNotFoundError:
        raise JobRejected("the current folder no longer exists; cd to another, or give --cwd") from None
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise JobRejected(_in_plain_words(str(error))) from None


def build_retry(
    job_id: str, failed: bool, fresh: bool, time: float | str | None, mem: int | str | None
) -> Retry:
    """Raises `JobRejected`."""
    try:
        limits = {
            "ttl_seconds": None if time is None else _with_unit("time", time),
            "memory_bytes": None if mem is None else _with_unit("mem", mem),
        }
        return msgspec.convert({"retry": job_id, "failed": failed, "fresh": fresh, **limits}, Retry)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise JobRejected(_in_plain_words(str(error))) from None


def _with_unit(option: str, value: Any) -> float:
    try:
        return _WITH_UNITS[option][1](value)
    except ValueError as error:
        raise ValueError(f"--{option.replace('_', '-')}: {error}") from None


def _input(given: Any) -> bytes | None:
    if isinstance(given, os.PathLike):
        given = documents.read_bytes(Path(given).expanduser(), "input file", MAX_STDIN_BYTES)
    if given is None or given is UNSENT:
        return None
    if not isinstance(given, str | bytes):
        raise JobRejected('give stdin as bytes, text or a path, like Path("prompts.txt")')
    return (given.encode() if isinstance(given, str) else given) or None


def _given_variables(files: Any, env: Mapping[str, str | None] | None) -> dict[str, str]:
    paths = [files] if isinstance(files, str | os.PathLike) else listed(files or (), "env_file", JobRejected)
    given = variables.read_files(paths) | variables.resolve(dict(env or {}))
    if wrong := [name for name, value in given.items() if not isinstance(value, str)]:
        raise JobRejected(f"env: the value of {wrong[0]} is not text; put it in quotes")
    return given


def _kept_folders(given: Any, cwd: str) -> list[str]:
    """The folders as plain paths from the working folder: `./out/` and `$PWD/out` are both `out`."""
    if not isinstance(given, str | os.PathLike | Iterable):
        raise JobRejected('keep must be a folder\'s name or a list of them, like ["out"]')
    paths = [given] if isinstance(given, str | os.PathLike) else listed(given, "keep", JobRejected)
    return list(
        dict.fromkeys(os.path.relpath(os.path.join(cwd, os.path.expanduser(it)), cwd) for it in paths)
    )


def _in_plain_words(problem: str) -> str:
    what, _, field = problem.partition(" - at `$.")
    return f"{field.rstrip('`')}: {what.replace('Expected', 'expected').replace('`', '')}" if field else what
