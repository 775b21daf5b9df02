"""From a caller's arguments and surroundings to the body of a submission."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import TypedDict, TypeVar

import msgspec

from sublet.contracts.jobs import CARRIED_VARIABLES, Submission
from sublet.contracts.leases import Pin
from sublet.errors import JobRejected, SubletError
from sublet.jobspec import arrays, layout
from sublet.units import parse_duration, parse_size

_T = TypeVar("_T")

# More than a submission or a request has room for.
_MOST_ITEMS = 2**17

Command = Sequence[str | os.PathLike[str]]


class JobOptions(TypedDict, total=False):
    """The flags of `sublet submit`. `time` is seconds or text like "2h"; `gpu_memory` is bytes or "16GiB"."""

    name: str | None
    gpus: int
    gpu_memory: int | str | None
    gpu_model: str | None
    time: float | str | None
    cwd: str | os.PathLike[str] | None
    env: Mapping[str, str] | None
    retries: int
    requeue: bool
    pin: Pin | None
    cpus: float | None
    mem: int | str | None
    array: str | None
    # The lines themselves.
    each_line: Iterable[str] | None
    max_fails: int | None
    after: Iterable[str | int]
    priority: int
    key: str | None
    layout: Mapping[str, int | float | str | bool | None] | None


def listed(items: Iterable[_T], name: str, error: type[SubletError] = SubletError) -> tuple[_T, ...]:
    """An argument's items. An endless iterator is refused."""
    if len(found := tuple(islice(items, _MOST_ITEMS + 1))) > _MOST_ITEMS:
        raise error(f"{name} has over {_MOST_ITEMS:,} items; give a list of fewer")
    return found


def build(command: Command, options: JobOptions) -> Submission:
    if unknown := options.keys() - JobOptions.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; use {', '.join(JobOptions.__annotations__)}")
    if isinstance(command, str):
        raise JobRejected('give the command as a list of words, like ["python", "train.py"]')
    if not command:
        raise JobRejected("there is no command; give one after --, like: sublet run -- python train.py")
    memory, time, mem = options.get("gpu_memory"), options.get("time"), options.get("mem")
    lines, after, description = options.get("each_line"), options.get("after") or (), options.get("layout")
    if isinstance(lines, str | os.PathLike):
        raise JobRejected(
            'give each_line as a list of lines, like Path("rates.txt").read_text().splitlines()'
        )
    if not isinstance(description, Mapping | None):
        raise JobRejected('give layout as a dict, like {"ranks": 4, "gpus_per_rank": 1}')
    try:
        packed = None if lines is None else arrays.pack(map(str, lines))
        if packed or options.get("array") is not None:
            arrays.parse(str(options.get("array") or ""), len(arrays.lines(packed)) if packed else None)
        if description is not None:
            layout.parse(description)
        fields = {
            **{key: value for key, value in options.items() if key in Submission.__struct_fields__},
            "command": [os.fspath(word) for word in listed(command, "command", JobRejected)],
            "cwd": os.path.abspath(os.path.expanduser(options.get("cwd") or ".")),
            "env": {name: os.environ[name] for name in CARRIED_VARIABLES if name in os.environ}
            | dict(options.get("env") or {}),
            "each_line": None,
            "packed_lines": packed,
            "after": [
                str(it)
                for it in ([after] if isinstance(after, str | int) else listed(after, "after", JobRejected))
            ],
            "layout": None if description is None else dict(description),
            "gpu_memory_bytes": None if memory is None else parse_size(memory),
            "memory_bytes": None if mem is None else parse_size(mem),
            "ttl_seconds": None if time is None else parse_duration(time),
        }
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


def _in_plain_words(problem: str) -> str:
    what, _, field = problem.partition(" - at `$.")
    return f"{field.rstrip('`')}: {what.replace('Expected', 'expected').replace('`', '')}" if field else what
