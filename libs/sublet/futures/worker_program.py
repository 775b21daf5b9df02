"""What a worker's job runs, the code that it is sent, and where it looks for modules."""

import io
import os
import re
import sys
import zipfile
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from importlib import resources
from typing import Any

from sublet_worker import script
from sublet_worker.calls import Imports

BOOT_VARIABLE = "SUBLET_WORKER_BOOT"
# The working folder leaves the import path first, so that no file there can stand in for a module.
_RUN_BOOT = (
    f"import os, sys; sys.path[:] = filter(None, sys.path); exec(os.environ.pop({BOOT_VARIABLE!r}), {{}})"
)
# A folder of the standard library, or of installed packages.
_INSTALLED = re.compile(r"/lib(64)?/python[\d.]+t?(\.zip)?(/|$)|/(site|dist)-packages(/|$)")
_real_path: Callable[[str], str] = lru_cache(1024)(os.path.realpath)


@cache
def code() -> bytes:
    """A zip file of the packages that a worker imports."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for package in ("sublet_worker", "cloudpickle"):
            for module in resources.files(package).iterdir():
                if module.name.endswith(".py"):
                    archive.writestr(f"{package}/{module.name}", module.read_bytes())
    return file.getvalue()


@cache
def boot(gang: bool) -> str:
    """The value of `BOOT_VARIABLE`."""
    source = resources.files("sublet_worker").joinpath("boot.py").read_text()
    return f"{source}start({sys.implementation.cache_tag!r}, {gang})"


def has_own_environment(job: Mapping[str, Any]) -> bool:
    """Whether the job brings its own Python and packages, in place of this program's."""
    return bool(job.get("setup") or job.get("image"))


def command(python: str | None, job: Mapping[str, Any]) -> list[str]:
    return [python or ("python3" if has_own_environment(job) else sys.executable), "-c", _RUN_BOOT]


def imports(python: str | None, job: Mapping[str, Any]) -> Imports:
    """This program's import path as it is now, in the form that a worker of this job needs."""
    path = [entry if entry.startswith("/") else os.path.abspath(entry) for entry in map(str, sys.path)]
    file, package = script.namespace().get("__file__"), script.namespace().get("__package__")
    if own := has_own_environment(job):
        path = [entry for entry in path if not _INSTALLED.search(entry)]
    if job.get("sync"):  # the worker knows the sent folder by its real path
        path, file = list(map(_real_path, path)), file and _real_path(os.path.abspath(file))
    # Another interpreter's packages must not be hidden by this one's.
    return Imports(path, own or python in (None, sys.executable), file, package)
