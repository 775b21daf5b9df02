"""Job files: the flags of `sublet submit`, and a layout's keys, in TOML or JSON.

Only the keys whose form is special to files are read here. The rest become options as they are, and
`job_options.build` validates them as it does any submission.
"""

import os
import re
from itertools import islice
from pathlib import Path
from typing import Any, cast

import msgspec

from sublet.errors import SubletError
from sublet.formats import documents
from sublet.formats.suggest import did_you_mean
from sublet.jobspec import arrays, layout, radical_pilot, variables
from sublet.jobspec.job_options import JobOptions

_KEYS = ("command", "executable", "arguments", *JobOptions.__annotations__, *sorted(layout.KEYS))
_EXAMPLE = '{"command": ["python", "train.py"], "gpus": 2}'
_Word = str | int | float
_QUOTES = "; put anything but a number in quotes"


def read_lines(path: Path) -> list[str]:
    """Read a file for `each_line`, leaving out blank lines and the spaces at the end of a line."""
    text = documents.read_text(path, "file of lines")
    kept = filter(None, (found[0].rstrip() for found in re.finditer(".+", text)))
    # One more than an array may have is enough for it to be refused.
    if not (lines := list(islice(kept, arrays.MAX_TASKS + 1))):
        raise SubletError(f"{path} has no lines; put one task on each")
    return lines


def read(path: str | os.PathLike[str]) -> tuple[list[str], JobOptions]:
    """Read a job file's command, which may be empty, and its options. Paths are relative to the file."""
    path = Path(path)
    data = {key.replace("-", "_"): value for key, value in documents.read(path, "job file", _EXAMPLE).items()}
    if radical_pilot.is_description(data):
        try:
            data = radical_pilot.as_job_file(data)
        except ValueError as error:
            raise SubletError(f"{path}: {error}") from None

    def take(key: str, kind: Any, advice: str) -> Any:
        try:
            return msgspec.convert(data.pop(key, None), kind | None)
        except msgspec.ValidationError:
            raise SubletError(f"{path}: {key} must be {advice}") from None

    if unknown := data.keys() - _KEYS:
        key = min(unknown)
        raise SubletError(f"{path}: unknown key {key!r}; {did_you_mean(key, _KEYS, 'see docs/sweeps.md')}")
    if "command" in data and data.keys() & {"executable", "arguments"}:
        raise SubletError(f"{path}: give command, or else executable and arguments")
    words = f'a list of words, like ["python", "train.py"]{_QUOTES}'
    program = take("executable", str, "text")
    command = [program] if program else take("command", list[_Word], words) or []
    command += take("arguments", list[_Word], words) or []
    table_or_list = f'a table, like {{LR = "0.1"}}, or a list, like ["LR=0.1", "WANDB_*"]{_QUOTES}'
    env = take("env", dict[str, _Word] | list[str], table_or_list) or {}
    env = variables.from_words(env) if isinstance(env, list) else {name: str(it) for name, it in env.items()}
    options: dict[str, Any] = {"env": env}
    if files := take("env_file", str | list[str], "a file's name, or a list of them"):
        names = [files] if isinstance(files, str) else files
        options["env_file"] = [path.parent / os.path.expanduser(name) for name in names]
    if stdin := take("stdin", str, "a file's name"):
        options["stdin"] = path.parent / os.path.expanduser(stdin)
    # As text, a bare number is refused. Python takes a number for seconds or bytes.
    options |= {key: str(data.pop(key)) for key in ("time", "mem", "gpu_memory") if data.get(key) is not None}
    description = take("layout", dict, "a table, like {ranks = 4}") or {}
    gpus_is_an_expression = isinstance(gpus := data.get("gpus"), str) and ("$" in gpus or ":" in gpus)
    if description or data.keys() & (layout.KEYS - {"gpus"}) or gpus_is_an_expression:
        inline = {key: data.pop(key) for key in [*data] if key in layout.KEYS}
        if both := inline.keys() & description.keys():
            raise SubletError(f"{path}: {min(both)} is given twice; leave one of them out")
        options["layout"] = description | inline
    lines = take("each_line", str | list[_Word], f"a file's name, or a list of lines{_QUOTES}")
    if lines in ("", []):
        raise SubletError(f"{path}: each_line is empty; give a file's name, or a list of lines")
    options["each_line"] = (
        read_lines(path.parent / os.path.expanduser(lines)) if isinstance(lines, str) else lines
    )
    grid = f'a table, like {{lr = [0.1, 0.01], "model.name" = ["a", "b"]}}{_QUOTES}'
    options["grid"] = take("grid", dict[str, _Word | list[_Word]], grid)
    if cwd := take("cwd", str, "a folder's name"):
        options["cwd"] = path.absolute().parent / os.path.expanduser(cwd)
    if sync := take("sync", str, 'a folder\'s name, like "."'):
        options["sync"] = path.absolute().parent / os.path.expanduser(sync)
    if (array := take("array", str | int, 'text, like "1-500%20"')) is not None:
        options["array"] = str(array)
    given = {key: value for key, value in (options | data).items() if value is not None}
    return [str(word) for word in command], cast(JobOptions, given)
