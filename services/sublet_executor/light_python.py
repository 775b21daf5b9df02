"""The command for a keeper or the hold process. Without site-packages, it starts in milliseconds and stays a few MiB."""

import sys
from pathlib import Path

import sublet

_PACKAGE_ROOTS = sorted({str(Path(it or "").parents[1]) for it in (sublet.__file__, __file__)})


def command(module: str) -> list[str]:
    program = f"import sys; sys.path += {_PACKAGE_ROOTS!r}; from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", program]
