"""The variables that a user gives a job: by value, by name, by pattern, or in a file."""

import io
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from sublet.contracts.job_spec import GUEST_VARIABLES
from sublet.contracts.jobs import MAX_SUBMISSION_BYTES
from sublet.contracts.shell import is_a_launchers
from sublet.errors import JobRejected
from sublet.formats import documents
from sublet.units import format_size

# A pattern never matches Sublet's own settings, which include the user's credentials.
_OWN_PREFIXES = ("SUBLET_", "NATS_")
_NAME = r"[A-Za-z_]\w*"
_REFERENCE = re.compile(rf"\\(\$)|\$({_NAME})|\$\{{({_NAME})(?::-([^{{}}$]*))?\}}|\$[({{]")
_KEEP_IT = "to keep a $ as it is, put the value in single quotes"


def from_words(words: Iterable[str]) -> dict[str, str | None]:
    """The `env` option for words like `NAME=VALUE`, `NAME` and `WANDB_*`."""
    parts = (word.partition("=") for word in words)
    return {name: value if has_value else None for name, has_value, value in parts}


def resolve(env: Mapping[str, str | None]) -> dict[str, str]:
    """Replace each name or pattern that has no value by the caller's own variables. A value beats a pattern."""
    found: dict[str, str] = {}
    for name, value in env.items():
        if value is None:
            found |= _callers(name)
    return found | {name: value for name, value in env.items() if value is not None}


def _callers(wanted: str) -> dict[str, str]:
    if not {"*", "?", "["}.intersection(wanted):
        if wanted not in os.environ:
            raise JobRejected(f"--env {wanted}: there is no such variable here; write --env {wanted}=VALUE")
        return {wanted: os.environ[wanted]}
    names = [name for name in os.environ if fnmatchcase(name, wanted)]
    if not names:
        raise JobRejected(f"--env {wanted}: no variable here matches it; export one, or leave it out")
    taken = [
        it
        for it in names
        if not (it in GUEST_VARIABLES or it.startswith(_OWN_PREFIXES) or is_a_launchers(it))
    ]
    if not taken:
        raise JobRejected(
            f"--env {wanted}: a pattern leaves out Sublet's and launchers' variables, like {min(names)}; name each in full"
        )
    return {name: os.environ[name] for name in taken}


def read_files(paths: Iterable[str | os.PathLike[str]]) -> dict[str, str]:
    """Read files of `NAME=VALUE` lines, in order. No error shows a value, since it may be a secret."""
    found: dict[str, str] = {}
    for path in paths:
        _read_file(Path(os.path.expanduser(path)), found)
    return found


def _read_file(path: Path, found: dict[str, str]) -> None:
    from dotenv.parser import parse_stream  # most jobs have no such file

    text = documents.read_text(path, "file of variables", MAX_SUBMISSION_BYTES)
    room = MAX_SUBMISSION_BYTES
    for name, value, (written, first_line), is_wrong in parse_stream(io.StringIO(text)):
        line = first_line + written.count("\n", 0, len(written) - len(written.lstrip()))
        try:
            if is_wrong or (name is not None and not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII)):
                raise ValueError("write it as NAME=VALUE, and close any quotes")
            if name is None:
                continue
            if name in GUEST_VARIABLES:
                raise ValueError(f"{name} is set by Sublet for each attempt; leave it out")
            if value is None and name not in os.environ:
                raise ValueError("it has no =, and names none of your variables; write it as NAME=VALUE")
            if value is None:
                value = os.environ[name]
            elif not written.partition("=")[2].lstrip().startswith("'"):
                value = expand(value, ChainMap(found, os.environ), _KEEP_IT)
            if (room := room - len(value)) < 0:
                raise _too_long()
            found[name] = value
        except ValueError as error:
            raise JobRejected(f"{path}, line {line}: {error}") from None


def expand(value: str, known: Mapping[str, str], advice: str) -> str:
    """Replace `$NAME`, `${NAME}` and `${NAME:-default}` as a shell would. One that is not set raises `ValueError`."""
    size = 0

    def replacement(reference: re.Match[str]) -> str:
        nonlocal size
        escaped, bare, braced, default = reference.groups()
        if not (escaped or bare or braced):
            raise ValueError(f"only $NAME, ${{NAME}} and ${{NAME:-default}} are replaced; {advice}")
        text = escaped or known.get(bare or braced)
        if default is not None:
            text = text or default
        if text is None:
            raise ValueError(f"a $ in the value names a variable that is not set; set it, or {advice}")
        if (size := size + len(text)) > MAX_SUBMISSION_BYTES:
            raise _too_long()
        return text

    return _REFERENCE.sub(replacement, value)


def _too_long() -> ValueError:
    return ValueError(
        f"the values come to over {format_size(MAX_SUBMISSION_BYTES)}; have the job read them from a file"
    )
