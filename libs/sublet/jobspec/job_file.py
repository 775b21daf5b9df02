"""Job files: the flags of `sublet submit`, and a layout's keys, in TOML or JSON."""

import difflib
import os
import re
from itertools import islice
from pathlib import Path
from typing import Any, cast

from sublet.errors import SubletError
from sublet.formats import documents
from sublet.jobspec import arrays, layout
from sublet.jobspec.job_options import JobOptions

_KEYS = ("command", "executable", "arguments", *JobOptions.__annotations__, *sorted(layout.KEYS))
_EXAMPLE = '{"command": ["python", "train.py"], "gpus": 2}'


def read_lines(path: Path) -> list[str]:
    """For `each_line`. Blank lines are left out, and so are spaces at the end of a line."""
    text = documents.read_text(path, "file of lines")
    kept = filter(None, (found[0].rstrip() for found in re.finditer(".+", text)))
    # One more than an array may have is enough for it to be refused.
    if not (lines := list(islice(kept, arrays.MAX_TASKS + 1))):
        raise SubletError(f"{path} has no lines; put one task on each")
    return lines


def _is_a_layouts(gpus: object) -> bool:
    return isinstance(gpus, str) and ("$" in gpus or ":" in gpus)


def read(path: str | os.PathLike[str]) -> tuple[list[str], JobOptions]:
    """The command, which may be empty, and the options of `Client.submit`. Paths are relative to the file."""
    path = Path(path)
    data = {key.replace("-", "_"): value for key, value in documents.read(path, "job file", _EXAMPLE).items()}

    def take(key: str, kind: Any, how: str, default: Any = None) -> Any:
        value = data.pop(key, None)
        if value is not None and not isinstance(value, kind):
            raise SubletError(f"{path}: {key} must be {how}")
        return default if value is None else value

    for key in data.keys() - set(_KEYS):
        close = difflib.get_close_matches(key, _KEYS, n=1)
        raise SubletError(
            f"{path}: unknown key {key!r}; {f'did you mean {close[0]}?' if close else 'see docs/sweeps.md'}"
        )
    words = 'a list of words, like ["python", "train.py"]'
    if "command" in data and data.keys() & {"executable", "arguments"}:
        raise SubletError(f"{path}: give command, or else executable and arguments")
    program = take("executable", str, "text")
    command = [
        *take("command", list, words, []),
        *([program] if program else []),
        *take("arguments", list, words, []),
    ]
    env = take("env", dict, 'a table, like {LR = "0.1"}', {})
    lines = take("each_line", str | list, "a file's name, or a list of lines")
    if lines in ("", []):
        raise SubletError(f"{path}: each_line is empty; give a file's name, or a list of lines")
    values = (*command, *env.values(), *(lines or ()))
    if not all(isinstance(it, str | int | float) and not isinstance(it, bool) for it in values):
        raise SubletError(
            f"{path}: command, env and each_line hold only text and numbers; put the rest in quotes"
        )
    options: dict[str, Any] = {"env": {name: str(value) for name, value in env.items()}}
    description = take("layout", dict, "a table, like {ranks = 4}", {})
    if description or data.keys() & (layout.KEYS - {"gpus"}) or _is_a_layouts(data.get("gpus")):
        inline = {key: data.pop(key) for key in [*data] if key in layout.KEYS}
        if both := inline.keys() & description.keys():
            raise SubletError(f"{path}: {min(both)} is given twice; leave one of them out")
        options["layout"] = description | inline
    if lines:
        options["each_line"] = (
            read_lines(path.parent / os.path.expanduser(lines)) if isinstance(lines, str) else lines
        )
    if cwd := take("cwd", str, "a folder's name"):
        options["cwd"] = path.absolute().parent / os.path.expanduser(cwd)
    if (array := take("array", str | int, 'text, like "1-500%20"')) is not None:
        options["array"] = str(array)
    return [str(word) for word in command], cast(
        JobOptions, options | {k: v for k, v in data.items() if v is not None}
    )
