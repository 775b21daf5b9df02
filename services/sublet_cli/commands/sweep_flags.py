"""Reading `--grid`, and warning of placeholders that an array will not replace."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sublet import console
from sublet.errors import SubletError
from sublet.jobspec import grids
from sublet.jobspec.placeholders import Texts


def grid(flags: Iterable[str]) -> dict[str, list[str]]:
    try:
        return grids.from_flags(flags)
    except ValueError as error:
        raise SubletError(f"--grid: {error}") from None


def warn_of_placeholders(command: Sequence[str], options: Mapping[str, Any]) -> None:
    if options.keys() & {"array", "each_line", "grid"}:
        keep = options.get("keep")
        paths = [os.path.normpath(str(it)) for it in (keep if isinstance(keep, list) else [keep])]
        for warning in Texts(command, {}, paths).warnings(options.get("grid") or ()):
            console.note(warning)
