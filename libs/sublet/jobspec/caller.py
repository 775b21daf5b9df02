"""What a job takes, unasked, from the process that submits it."""

import os
import re
import resource
import shutil
from collections.abc import Mapping

from sublet.contracts.base import encode
from sublet.contracts.jobs import CARRIED_VARIABLES
from sublet.contracts.shell import PROGRAM_NAME, SEARCH_VARIABLES, SHELL_VARIABLE, Shell
from sublet.host import umask

_PYTHONS = ("python", "python3")
# A node may well have its own of these, which would run the node's Python.
_TOOLS = ("pip", "pip3", "torchrun", "accelerate", "deepspeed", "jupyter", "ipython", "pytest")
_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin")


def variables(program: str, given: Mapping[str, str], stdin_unsent: bool) -> dict[str, str]:
    """A job's whole `env`: the caller's search paths, then the variables that it was `given`, then its `Shell`."""
    carried = [name for name in SEARCH_VARIABLES if name in os.environ and name not in given]
    env = {name: os.environ[name] for name in (*CARRIED_VARIABLES, *carried) if name in os.environ} | {
        **given
    }
    shell = Shell(
        umask=umask.current(),
        stack_bytes=resource.getrlimit(resource.RLIMIT_STACK)[0],
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        carried=tuple(carried),
        programs=_programs(program, env.get("PATH", "")),
        stdin_unsent=stdin_unsent,
    )
    return env | {SHELL_VARIABLE: encode(shell).decode()}


def _programs(program: str, search_path: str) -> dict[str, str]:
    """Where `search_path` leads for a Python that is not the system's, and for the programs of its environment."""
    found = {}
    for name in (*_PYTHONS, *_TOOLS, *([program] if re.fullmatch(PROGRAM_NAME, program) else ())):
        folder = os.path.dirname(path := shutil.which(name, path=search_path) or "")
        if os.path.isabs(folder) and os.path.normpath(folder) not in _SYSTEM_FOLDERS:
            is_python = re.fullmatch(r"python[\d.]*", name)
            if is_python or any(os.path.exists(f"{folder}/../{it}") for it in ("pyvenv.cfg", "conda-meta")):
                found[name] = path
    return found
