"""What a guest's first process, the keeper's child, does between getting its launch plan and `exec`.

All that touches a user's paths happens here, under the guest's own account, and never in the executor.
Nothing is imported late, since the guest's account may not be able to read this Python.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
from fnmatch import fnmatchcase

from sublet.host import processes
from sublet_executor.keeper import like_shell, run_ranks
from sublet_executor.keeper.environments import prepare
from sublet_executor.keeper.environments.registry_proxy import RegistryProxy
from sublet_executor.keeper.protocol import PREPARING, CannotRun
from sublet_executor.keeper.runtimes.registry import RUNTIMES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sublet_executor.keeper.protocol import LaunchPlan

# Not 19: a killed process needs the CPU to exit, and the owner is waiting for that.
_NICE = 10
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "ppc64le": 273, "s390x": 282}.get(os.uname().machine)
_LOWEST_BEST_EFFORT = 2 << 13 | 7
# Each makes a loader or an interpreter run code that the allowlist never saw.
_LOADER_PREFIXES = ("LD_", "BASH_FUNC_", "PERL5", "CUDA_INJECTION", "PYTHON")
_LOADER_NAMES = (
    *("GLIBC_TUNABLES", "GCONV_PATH", "LOCPATH", "OPENSSL_CONF"),
    *("BASH_ENV", "ENV", "SHELLOPTS", "PS4", "HOME"),
    *("NODE_OPTIONS", "NODE_PATH", "PERLLIB", "RUBYOPT", "RUBYLIB", "JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS"),
)
_HARMLESS = ("PYTHONUNBUFFERED", "PYTHONHASHSEED", "PYTHONFAULTHANDLER")


def node_failed(doing: str, error: OSError) -> CannotRun:
    """A shortage or a fault of the node's own sends the job back to the queue. Any other error fails it."""
    temporary = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EIO, errno.EAGAIN)
    return CannotRun(f"the node cannot {doing}: {error}", "refused" if temporary else "could_not_start")


def lower_priority() -> None:
    """Put the owner first for the CPU, for the disk, and when memory runs out."""
    os.nice(max(_NICE - os.nice(0), 0))
    # With autogroups, a new session competes as one process, whatever the niceness inside it.
    for path, value in (("/proc/self/autogroup", _NICE), ("/proc/self/oom_score_adj", 1000)):
        with contextlib.suppress(OSError):
            processes.write(path, str(value))
    if _IOPRIO_SET:
        processes.libc().syscall(_IOPRIO_SET, 1, 0, _LOWEST_BEST_EFFORT)


def _confine(plan: LaunchPlan) -> None:
    for path, value in plan["cgroup_writes"]:
        try:
            processes.write(path, value)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            processes.write(path, value)
    if plan["cores"]:
        os.sched_setaffinity(0, plan["cores"])
    if plan["low_priority"]:
        lower_priority()
    elif os.sched_getscheduler(0) == os.SCHED_BATCH:  # as its keeper is
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    if plan["account"]:
        uid, gid, groups = plan["account"]
        RUNTIMES[plan["runtime"]].prepare_as_root(plan, uid, gid)
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    processes.stop_with_parent(signal.SIGKILL)  # after setuid, which clears it


def _allowed(program: str, patterns: list[str], variables: list[str]) -> str:
    """Check a program and variables against the allowlist. Returns the real path, which is what must be executed."""
    for name in variables:
        if (name.startswith(_LOADER_PREFIXES) or name in _LOADER_NAMES) and name not in _HARMLESS:
            raise CannotRun(f"this node has an allowlist, so a job may not set {name}", "not_allowed")
    real = os.path.realpath(program)
    if not any(fnmatchcase(real, os.path.realpath(pattern)) for pattern in patterns):
        raise CannotRun(f"{real} is not on this node's allowlist: {', '.join(patterns)}", "not_allowed")
    return real


def _prepare(plan: LaunchPlan, gate: int) -> None:
    """Isolate the guest, and only then touch its cache, which holds whatever earlier jobs left there."""
    wanted = plan["environment"]
    if plan["allowlist"] is not None:
        flag = "--image" if wanted["image"] else "--setup"
        raise CannotRun(f"this node has an allowlist, so a job may not have {flag}", "not_allowed")
    try:
        proxy = RegistryProxy(wanted["registries"])
        RUNTIMES[plan["runtime"]].isolate(plan, [])
        os.write(gate, PREPARING + b"\n")
        if not prepare.prepare(wanted, plan["env"], plan["command"], proxy):
            like_shell.require_programs(plan["shell"], plan["command"][0], plan["env"])
    except OSError as error:
        raise node_failed("prepare the job's environment", error) from None


def execute(plan: LaunchPlan, gate: int) -> None:
    """Confine this process and execute the plan's command. Returns only by raising `CannotRun`."""
    command, env, allowlist = plan["command"], plan["env"], plan["allowlist"]
    runtime = RUNTIMES[plan["runtime"]]
    try:
        _confine(plan)
    except OSError as error:
        raise node_failed("confine the guest", error) from None
    runtime.enter(plan)
    prepares = bool(plan["environment"]["setup"] or plan["environment"]["image"])
    # A set-up may make an environment in place of the user's, so the programs are looked for after it.
    like_shell.set_up({**plan["shell"], "programs": {}} if prepares else plan["shell"], command[0], env)
    prepare.link_cache(plan["environment"])
    if prepares:
        _prepare(plan, gate)

    def isolate(*programs: str) -> None:
        if not prepares:
            runtime.isolate(plan, list(programs))

    def run(program: str, words: list[str], more: dict[str, str], cores: list[int]) -> None:
        if cores:
            os.sched_setaffinity(0, cores)
        like_shell.open_stdin(plan["shell"])
        runtime.execute(plan, program, words, env | more)

    try:
        program = runtime.find_program(command[0], env)
        if allowlist is not None:
            program = _allowed(program, allowlist, plan["job_variables"])
            env["PATH"] = plan["node_path"]  # or an allowed script would run the job's own `python`
        if mpi := plan["mpi"]:
            try:
                mpirun = runtime.find_program("mpirun", env)
            except FileNotFoundError:
                raise CannotRun("an MPI job needs Open MPI's mpirun on its PATH", exit_code=127) from None
            if allowlist is not None:  # mpirun can be made to run anything
                _allowed(mpirun, allowlist, [])
            isolate(program, mpirun)
            env["SUBLET_RANK_PATH"] = env["PATH"]
            env.update({**mpi["defaults"], **env, **mpi["env"], "PATH": f"{mpi['folder']}:{env['PATH']}"})
            launcher = [mpirun, *mpi["arguments"], *(f"+{word}" for word in (program, *command[1:]))]
            run_ranks.run_mpi(mpi, launcher, lambda words, *rest: run(words[0], words, *rest), prepares)
        elif plan["ranks"]:
            isolate(program)
            run_ranks.run_ranks(plan["ranks"], command, lambda *rest: run(program, *rest))
        else:
            isolate(program)
            run(program, command, {}, [])
    except (OSError, ValueError) as error:
        exit_code, text = processes.exec_failure(command[0], error)
        raise CannotRun(text, exit_code=exit_code) from None
