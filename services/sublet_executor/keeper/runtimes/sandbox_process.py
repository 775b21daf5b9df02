"""Has bubblewrap make an empty sandbox, and moves a guest's first process into it.

bubblewrap does not run the guest's command. The first process joins its namespaces, as `nsenter` would, and forks.
So all ranks share one sandbox, no variable of the job's reaches bubblewrap, and the command's own end is seen:
bubblewrap would turn a signal into an exit code.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys

from sublet.host import processes
from sublet_executor.keeper import run_ranks
from sublet_executor.keeper.runtimes.stand_in_mounts import checked

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_NAMESPACES = ("cgroup", "ipc", "net", "pid", "mnt", "user")
_NS_GET_USERNS = 0xB701 if not os.uname().machine.startswith("ppc") else 0x2000B701
_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 4, 24, 38
_PR_CAP_AMBIENT, _CLEAR_ALL = 47, 4
_CAPABILITY_HEADER = (0x20080522).to_bytes(4, sys.byteorder) + bytes(4)
_READY = b"\0"


class NoSandbox(Exception):
    """What bubblewrap or the kernel said."""


class Sandbox:
    """A sandbox that lasts until it is closed, or this process ends, and no orphan is left in it."""

    def __init__(self, command: list[str], env: dict[str, str]) -> None:
        """Run `command`, which is bubblewrap with its arguments. Raises `NoSandbox`."""
        processes.libc().prctl(_PR_CAP_AMBIENT, _CLEAR_ALL, 0, 0, 0)  # bubblewrap refuses to run with any
        (its_input, self._lifeline), (output, its_output) = os.pipe(), os.pipe()
        os.write(self._lifeline, _READY)
        pipes = [(its_input, 0), (its_output, 1), (its_output, 2)]
        # `cat` echoes the byte once all is mounted. It must outlive the SIGTERM that begins a guest's grace.
        self._pid = os.posix_spawn(
            command[0],
            [*command, "--", "cat"],
            env,
            file_actions=[(os.POSIX_SPAWN_DUP2, *it) for it in pipes],
            setsigmask=signal.valid_signals() - {signal.SIGCHLD},
        )
        os.close(its_input)
        os.close(its_output)
        said = b""
        while _READY not in said and (piece := os.read(output, 4096)):
            said += piece
        os.close(output)
        if _READY not in said:
            code = os.waitstatus_to_exitcode(self.close())
            raise NoSandbox(said.decode(errors="replace").strip() or f"bwrap ended with code {code}")

    def close(self) -> int:
        os.close(self._lifeline)
        return os.waitpid(self._pid, 0)[1]

    def join(self, mount_more: Callable[[], None] = lambda: None) -> None:
        """See the sandbox's files and network from now on, and put new children among its PIDs. Raises `NoSandbox`.

        `mount_more` is called while this process can still change the sandbox's mounts.
        """
        libc = processes.libc()
        try:
            theirs = f"/proc/{processes.children(self._pid)[0]}/ns"
            opened = {
                name: os.open(f"{theirs}/{name}", os.O_RDONLY)
                for name in _NAMESPACES
                if os.path.exists(f"{theirs}/{name}")
                and not os.path.samefile(f"{theirs}/{name}", f"/proc/self/ns/{name}")
            }
            # The other namespaces belong to this one. bubblewrap may have moved on to a second inside it.
            owner = fcntl.ioctl(opened["mnt"], _NS_GET_USERNS)
            if os.path.sameopenfile(owner, opened["user"]):
                os.close(opened.pop("user"))
            for name, descriptor in (("owner", owner), *opened.items()):
                checked(libc.setns(descriptor, 0))
                os.close(descriptor)
                if name == "mnt":
                    mount_more()
            _give_up_privileges()
        except (OSError, IndexError) as error:
            raise NoSandbox(f"cannot join bubblewrap's namespaces: {error}") from None

    def continue_inside(self) -> None:
        """Fork, and return in the child. The parent stays out of the guest's sight, and ends as the child does."""
        processes.stop_with_parent(signal.SIGKILL)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if (child := os.fork()) == 0:
            os.close(self._lifeline)
            processes.stop_with_parent(signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            return
        # Or a node that is not root could neither count the guest's writes, nor give its session its priority back.
        processes.libc().prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)
        run_ranks.close_gate(keep=self._lifeline)
        run_ranks.end_like(os.waitpid(child, 0)[1])


def _give_up_privileges() -> None:
    """Joining a user namespace grants every capability in it, with which a guest could undo the mounts."""
    libc = processes.libc()
    checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    checked(libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0))
    for capability in range(64):
        libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)  # it fails for those that the kernel does not have
    checked(libc.capset(_CAPABILITY_HEADER, bytes(24)))
