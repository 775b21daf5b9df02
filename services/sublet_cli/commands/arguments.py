"""Kinds of argument that several commands take."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sublet.errors import SubletError
from sublet.units import parse_duration

CommandWords = Annotated[str, Parameter(help="The program and its arguments, after `--`.")]
ConfigFile = Annotated[Path | None, Parameter(metavar="FILE", help="Settings, in TOML or JSON.")]
Simulate = Annotated[
    int | None, Parameter(metavar="N", help="Use this many simulated GPUs, and no real ones.")
]


def duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise SubletError(f"{flag}: {error}") from None
