"""The programs that a guest's first process runs, and waits for, before the job's command."""

from __future__ import annotations

import os
import signal

from sublet.host import processes
from sublet_executor.keeper.protocol import CannotRun
from sublet_executor.keeper.run_ranks import exit_code, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


def start(
    command: list[str], env: dict[str, str], first: Callable[[], object] = lambda: None, output: int = 2
) -> int:
    """Fork, call `first`, and execute a command. Its output goes with the job's errors, so the job's own stays clean."""
    if pid := os.fork():
        return pid
    try:
        processes.stop_with_parent(signal.SIGKILL)
        os.dup2(output, 1)
        os.closerange(3, 2**16)
        first()
        os.execve(command[0], command, env)
    except CannotRun as error:
        say(error.text)
    except (OSError, ValueError) as error:
        say(f"cannot run {command[0]}: {error}")
    finally:
        os._exit(126)


def wait(pid: int) -> int:
    return exit_code(os.waitpid(pid, 0)[1])


def output_of(
    command: list[str], env: dict[str, str], first: Callable[[], object] = lambda: None
) -> bytes | None:
    """What a command printed, or None if it failed."""
    ours, theirs = os.pipe()
    pid = start(command, env, first, theirs)
    os.close(theirs)
    with open(ours, "rb") as pipe:
        printed = pipe.read()
    return None if wait(pid) else printed


def succeeds(script: str, *arguments: str) -> bool:
    """Run a line of the host's shell."""
    return not wait(start(["/bin/sh", "-c", script, "sh", *arguments], {"PATH": SYSTEM_PATH}))


def run_tool(script: str, *arguments: str) -> None:
    if not succeeds(script, *arguments):
        raise OSError("files could not be copied or removed, and the job's log says why")


def remove(path: str) -> None:
    run_tool('rm -rf "$1" 2>/dev/null || { chmod -R u+rwX "$1" && rm -rf "$1"; }', path)
