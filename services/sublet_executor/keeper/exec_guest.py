"""What a guest's first process does between leave to run and `exec`. It runs in the keeper's child.

All that touches a user's paths happens here, under the guest's own account, and never in the executor.
The orders are a plain dict, made by `sublet_executor.guests.launch_plan`. Nothing is imported late,
since the guest's account may not be able to read this Python.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
from fnmatch import fnmatchcase

from sublet.host import processes
from sublet_executor.keeper import run_ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Not 19: a killed process needs the CPU to exit, and the owner is waiting for that.
_NICE = 10
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "ppc64le": 273, "s390x": 282}.get(os.uname().machine)
_LOWEST_BEST_EFFORT = 2 << 13 | 7
# Each makes a loader or an interpreter run code that the allowlist never saw.
_LOADER_PREFIXES = ("LD_", "BASH_FUNC_", "PERL5", "CUDA_INJECTION", "PYTHON")
_LOADER_NAMES = (
    *(
        "GLIBC_TUNABLES",
        "GCONV_PATH",
        "LOCPATH",
        "BASH_ENV",
        "ENV",
        "SHELLOPTS",
        "PS4",
        "NODE_OPTIONS",
        "NODE_PATH",
    ),
    *("HOME", "PERLLIB", "RUBYOPT", "RUBYLIB", "JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "OPENSSL_CONF"),
)
_HARMLESS = ("PYTHONUNBUFFERED", "PYTHONHASHSEED", "PYTHONFAULTHANDLER")


class CannotRun(Exception):
    """Its arguments are the lease's reason, a shell's exit code, and the text for the user."""


def node_failed(doing: str, error: OSError) -> CannotRun:
    """A shortage or a fault of the node's own sends the job back to the queue. Any other error fails it."""
    passing = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EIO, errno.EAGAIN)
    return CannotRun("refused" if passing else "could_not_start", 126, f"the node cannot {doing}: {error}")


def write(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def _give_way() -> None:
    """To the owner: for the CPU, for the disk, and when memory runs out."""
    os.nice(max(_NICE - os.nice(0), 0))
    # With autogroups, a new session competes as one process, whatever the niceness inside it.
    for path, value in (("/proc/self/autogroup", _NICE), ("/proc/self/oom_score_adj", 1000)):
        try:
            write(path, str(value))
        except OSError:
            continue
    if _IOPRIO_SET:
        processes.libc().syscall(_IOPRIO_SET, 1, 0, _LOWEST_BEST_EFFORT)


def _make_for(folder: str, uid: int, gid: int) -> None:
    """As root, make a user's folder in one that only root may write to. The guest's account tries next."""
    with contextlib.suppress(OSError):
        os.mkdir(folder, 0o700)
        os.chown(folder, uid, gid, follow_symlinks=False)


def _make_writable_folders(folders: list[tuple[str, str]]) -> None:
    for top, folder in folders:
        try:
            if not os.path.isdir(top):  # the folder above it is the admin's to make, or to mount
                os.mkdir(top, 0o700)
            os.makedirs(folder, 0o700, exist_ok=True)
        except OSError as error:
            raise CannotRun(
                "could_not_start",
                126,
                f"cannot make {folder}: {error.strerror}; ask the admin to make it, or to correct guests.writable",
            ) from None


def _confine(orders: dict[str, Any]) -> None:
    for path, value in orders["writes"]:
        try:
            write(path, value)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write(path, value)
    if orders["cores"]:
        os.sched_setaffinity(0, orders["cores"])
    if orders["gives_way"]:
        _give_way()
    elif os.sched_getscheduler(0) == os.SCHED_BATCH:  # as its keeper is
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    if orders["account"] and orders["sandbox"]:
        for top, _ in orders["sandbox"]["users_folders"]:
            _make_for(top, *orders["account"][:2])
    if orders["account"]:
        uid, gid, groups = orders["account"]
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    processes.stop_with_parent(signal.SIGKILL)  # after setuid, which clears it


def _find(name: str, env: dict[str, str]) -> str:
    candidates = [name] if "/" in name else [f"{folder or '.'}/{name}" for folder in env["PATH"].split(":")]
    for path in candidates:
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    files = [path for path in candidates if os.path.isfile(path)]
    if not files and not os.path.lexists(candidates[0]):
        raise FileNotFoundError
    return (files or candidates)[0]


def _allowed(program: str, patterns: list[str], variables: list[str]) -> str:
    """The program's real path, which is what is then executed."""
    for name in variables:
        if (name.startswith(_LOADER_PREFIXES) or name in _LOADER_NAMES) and name not in _HARMLESS:
            raise CannotRun("not_allowed", 126, f"this node has an allowlist, so a job may not set {name}")
    real = os.path.realpath(program)
    if not any(fnmatchcase(real, os.path.realpath(pattern)) for pattern in patterns):
        raise CannotRun("not_allowed", 126, f"{real} is not on this node's allowlist: {', '.join(patterns)}")
    return real


def _sandboxed(sandbox: dict[str, Any], program: str, command: list[str], env: dict[str, str]) -> list[str]:
    """The job's variables go in by file. In bubblewrap's own environment they would load code outside."""
    arguments = list(sandbox["mounts"])
    # A folder that is inside a hidden one is hidden with it.
    covers: list[str] = []
    for path, is_folder in sorted(sandbox["hidden"]):
        if os.path.exists(path) and not any(f"{path}/".startswith(f"{cover}/") for cover in covers):
            arguments += ["--tmpfs", path] if is_folder else ["--ro-bind", os.devnull, path]
            covers += [path] if is_folder else []
    arguments += [word for folder in sandbox["own"] for word in ("--bind", folder, folder)]
    arguments += sandbox["devices"]
    visible = [it for it in sandbox["read_only"] if not any(it.startswith(f"{cover}/") for cover in covers)]
    arguments += [word for folder in (*visible, *covers) for word in ("--remount-ro", folder)]
    arguments += ["--chdir", os.getcwd()]
    arguments += ["--argv0", command[0]] if sandbox["sets_argv0"] else []
    for name, value in env.items():
        arguments += ["--setenv", name, value]
    descriptor = os.memfd_create("sandbox", 0)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(b"".join(os.fsencode(argument) + b"\0" for argument in arguments))
        file.seek(0)
    return [sandbox["program"], "--args", str(descriptor), "--", program, *command[1:]]


def execute(orders: dict[str, Any]) -> None:
    """Returns only by raising `CannotRun`."""
    command, env = orders["command"], orders["env"]
    try:
        _confine(orders)
    except OSError as error:
        raise node_failed("confine the guest", error) from None
    if orders["sandbox"]:
        _make_writable_folders(orders["sandbox"]["users_folders"])
    try:
        os.chdir(orders["cwd"] or (env["HOME"] if os.access(env.get("HOME", ""), os.X_OK) else "/"))
    except OSError as error:
        raise CannotRun(
            "could_not_start", 126, f"cannot enter the working folder {orders['cwd']}: {error.strerror}"
        ) from None
    env["PWD"] = orders["cwd"] or os.getcwd()

    def become(program: str, words: list[str], more: dict[str, str], cores: list[int]) -> None:
        if cores:
            os.sched_setaffinity(0, cores)
        if sandbox := orders["sandbox"]:
            os.execve(sandbox["program"], _sandboxed(sandbox, program, words, env | more), sandbox["env"])
        os.execve(program, words, env | more)

    try:
        program = _find(command[0], env)
        if orders["allow"] is not None:
            program = _allowed(program, orders["allow"], orders["asked_for"])
            env["PATH"] = orders["node_path"]  # or an allowed script would run the job's own `python`
        if mpi := orders["mpi"]:
            try:
                mpirun = _find("mpirun", env)
            except FileNotFoundError:
                raise CannotRun(
                    "could_not_start", 127, "an MPI job needs Open MPI's mpirun on its PATH"
                ) from None
            if orders["allow"] is not None:  # it can be made to run anything
                _allowed(mpirun, orders["allow"], [])
            env["SUBLET_RANK_PATH"] = env["PATH"]
            env.update({**mpi["defaults"], **env, **mpi["env"], "PATH": f"{mpi['folder']}:{env['PATH']}"})
            run_ranks.run_mpi(
                mpi,
                [mpirun, *mpi["arguments"], *(f"+{word}" for word in (program, *command[1:]))],
                lambda words, *rest: become(words[0], words, *rest),
            )
        elif orders["ranks"]:
            run_ranks.run_ranks(orders["ranks"], command, lambda *rest: become(program, *rest))
        else:
            become(program, command, {}, [])
    except (OSError, ValueError) as error:
        raise CannotRun("could_not_start", *processes.exec_failure(command[0], error)) from None
