"""Kinds of argument that several commands take."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sublet.errors import SubletError
from sublet.units import parse_duration, parse_written_duration

JsonFlag = Annotated[
    bool, Parameter(name="--json", help="Print JSON, errors included. SUBLET_JSON=1 does the same.")
]
CommandWords = Annotated[str, Parameter(help="The program and its arguments, after `--`.")]
ConfigFile = Annotated[Path | None, Parameter(metavar="FILE", help="A settings file, in TOML or JSON.")]
Gpus = Annotated[
    str | None, Parameter(metavar="LIST", help="GPU indices, like 0,1. Default: the whole node.")
]
Simulate = Annotated[
    int | None, Parameter(metavar="N", help="Use this many simulated GPUs, and no real ones.")
]

# A bare number is seconds for these, as it is for `timeout` and `watch`.
_IN_SECONDS = ("--timeout", "--interval")


def duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text) if flag in _IN_SECONDS else parse_written_duration(text)
    except ValueError as error:
        raise SubletError(f"{flag}: {error}") from None


def indices(text: str | None) -> list[int]:
    words = [] if text is None else [word.strip() for word in text.split(",")]
    if not all(word.isascii() and word.isdigit() and len(word) < 6 for word in words):
        raise SubletError(f"--gpu: {text!r} is not a list of indices, like 0,1")
    return [int(word) for word in words]
