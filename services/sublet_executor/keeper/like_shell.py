"""Gives a guest's first process what the user's shell had: its umask, limits, Python environment and standard input."""

from __future__ import annotations

import contextlib
import os
import resource

from sublet.host import processes
from sublet_executor.keeper.protocol import CannotRun
from sublet_executor.keeper.runtimes import sandbox_mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class ShellPlan(TypedDict):
        umask: int | None
        stack_bytes: int
        open_files: int
        stdin: bytes | None
        stdin_unsent: bool
        # By name, a path that the guest must be able to reach, or else the name would lead to the node's own program.
        programs: dict[str, str]
        # An empty folder of the lease's, if it has one, and what its sandbox shows, if it has one.
        lacking_folder: str | None
        view: list[sandbox_mounts.Rule] | None


_OTHER_WAYS = "bring one with --setup or --image, or name the node's own program by its full path"


def set_up(shell: ShellPlan, program: str, env: dict[str, str]) -> None:
    """Call this under the guest's account, before `program` is looked for. Raises `CannotRun`."""
    if shell["umask"] is not None:
        os.umask(shell["umask"] & 0o077)
    _raise_limit(resource.RLIMIT_STACK, shell["stack_bytes"])
    _raise_limit(resource.RLIMIT_NOFILE, shell["open_files"])
    require_programs(shell, program, env)


def _raise_limit(kind: int, wanted: int) -> None:
    """Raise a soft limit as far as the hard one, as the guest could itself."""

    def size(limit: int) -> float:
        return float("inf") if limit == resource.RLIM_INFINITY else limit

    soft, hard = resource.getrlimit(kind)
    if (raised := min(max(soft, wanted, key=size), hard, key=size)) != soft:
        with contextlib.suppress(ValueError, OSError):  # the hard limit is above what the kernel now allows
            resource.setrlimit(kind, (raised, hard))


def require_programs(shell: ShellPlan, program: str, env: dict[str, str]) -> None:
    """Keep the node's own programs from running in place of those of an environment that it lacks.

    A job whose command is one of them does not start. Any other may never call them, so it starts, and finds
    under each name a script that fails and says why.
    """
    by_path = {path: _why_lacking(path, shell["view"]) for path in shell["programs"].values()}
    lacking = {
        name: f"cannot run {name}: {why}"
        for name, path in shell["programs"].items()
        if (why := by_path[path])
    }
    if not lacking:
        return
    folder = shell["lacking_folder"]
    if program in lacking or not (folder and _write_scripts(folder, lacking)):
        raise CannotRun(lacking.get(program) or min(lacking.values()), exit_code=127)
    env["PATH"] = f"{folder}:{env['PATH']}"


def _why_lacking(path: str, view: list[sandbox_mounts.Rule] | None) -> str | None:
    folder, real = os.path.dirname(path), os.path.realpath(path)
    environment = os.path.dirname(folder) if os.path.basename(folder) in ("bin", "shims") else path
    if not os.access(path, os.X_OK, effective_ids=True):
        what = (
            f"{real}, the Python of your environment" if os.path.islink(path) else "your Python environment"
        )
        return f"the node lacks {what} {environment}, or the job's account cannot read it; {_OTHER_WAYS}"
    for place, named in (
        (os.path.join(os.path.realpath(folder), os.path.basename(path)), environment),
        (real, real),
    ):
        if view is not None and not sandbox_mounts.is_shown(view, place):
            advice = f"ask the admin to list it in guests.readable, {_OTHER_WAYS}"
            return f"the node's sandbox hides {named}, of your Python environment; {advice}"
    return None


def _write_scripts(folder: str, messages: dict[str, str]) -> bool:
    """Returns whether they can be run. They cannot on a full disk, or on one that is mounted `noexec`."""
    try:
        for name, message in messages.items():
            quoted = message.replace("'", "'\\''")
            with open(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
                file.write(os.fsencode(f"#!/bin/sh\nprintf '%s\\n' '[sublet] {quoted}' >&2\nexit 127\n"))
    except OSError:
        return False
    return all(os.access(f"{folder}/{name}", os.X_OK) for name in messages)


def open_stdin(shell: ShellPlan) -> None:
    """Give this process its own copy of the job's input. Input that was not sent gives an error when it is read."""
    if shell["stdin"]:
        if (descriptor := processes.libc().memfd_create(b"stdin", 0)) < 0:
            raise CannotRun("the node has no memory or descriptor for the job's standard input", "refused")
        with open(descriptor, "wb", closefd=False) as file:
            file.write(shell["stdin"])
        os.lseek(descriptor, 0, os.SEEK_SET)
    elif shell["stdin_unsent"]:
        descriptor = os.open(os.devnull, os.O_WRONLY)
    else:
        return
    os.dup2(descriptor, 0)
    os.close(descriptor)
