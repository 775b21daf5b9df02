"""Decides what a guest gets of the shell that its job came from, and of the one that started the node."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sublet.contracts.jobs import CARRIED_VARIABLES
from sublet.contracts.leases import Launch
from sublet.contracts.shell import SHELL_VARIABLE, shell_of, without_shell

if TYPE_CHECKING:
    from sublet_executor.keeper.like_shell import ShellPlan

# The lease's folder for the scripts that take the place of programs that the node lacks.
LACKING_FOLDER = "lacking"


def inherited(node_env: Mapping[str, str], launch: Launch) -> dict[str, str]:
    """The node's variables that a job starts from. A job with its own `PATH` is not in the node's virtualenv."""
    left_out = CARRIED_VARIABLES if "PATH" in launch.env else ()
    return {name: value for name, value in node_env.items() if name not in left_out}


def job_variables(launch: Launch, node_env: Mapping[str, str], has_allowlist: bool) -> dict[str, str]:
    """A job's own variables. An allowlist would refuse the search paths that its client added, so they are dropped."""
    if launch.image:  # the submitter's software is no use there
        return {name: it for name, it in without_shell(launch.env).items() if name not in CARRIED_VARIABLES}
    env = without_shell(launch.env) if has_allowlist else dict(launch.env)
    env.pop(SHELL_VARIABLE, None)
    if launch.setup and "PYTHONHOME" in shell_of(launch.env).carried:
        env.pop("PYTHONHOME", None)
    if launch.setup and "PATH" in env:  # a set-up may need programs that only the node has
        env["PATH"] = ":".join(dict.fromkeys(f"{env['PATH']}:{node_env['PATH']}".split(":")))
    node_libraries = node_env.get("LD_LIBRARY_PATH")
    # The driver may be among the node's libraries, so a job's own folders go before these and do not replace them.
    if node_libraries and (own := env.get("LD_LIBRARY_PATH")) and own != node_libraries:
        env["LD_LIBRARY_PATH"] = f"{own}:{node_libraries}"
    return env


def plan(launch: Launch, temporary: str | None, view: list[tuple[str, str]] | None) -> ShellPlan:
    shell = shell_of(launch.env)
    return {
        "umask": shell.umask,
        "stack_bytes": shell.stack_bytes,
        "open_files": shell.open_files,
        "stdin": launch.stdin,
        "stdin_unsent": shell.stdin_unsent,
        "programs": {} if launch.image else _needed_programs(launch),
        "lacking_folder": temporary and f"{temporary}/{LACKING_FOLDER}",
        "view": view,
    }


def _needed_programs(launch: Launch) -> dict[str, str]:
    """The programs that must come from the user's Python environment, each with a path that the node must have."""
    found = shell_of(launch.env).programs
    # An active environment counts even if the client did not look into it, or could not.
    # One of conda's may have no Python, so only its folder is looked for.
    active = {
        f"{top}/bin": top + within
        for variable, within in (("VIRTUAL_ENV", "/bin/python3"), ("CONDA_PREFIX", ""))
        if (top := launch.env.get(variable, "")).startswith("/")
    }
    known = {os.path.dirname(path) for path in found.values()}
    for folder in launch.env.get("PATH", "").split(":"):
        if folder in known:
            break
        if folder in active:
            return found | dict.fromkeys(("python", "python3"), active[folder])
    return found
