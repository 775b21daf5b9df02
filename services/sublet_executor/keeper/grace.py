"""Who gets SIGTERM during a guest's grace, and when. A trainer needs its helpers alive while it saves.

SIGTERM goes to the topmost processes that handle it, here called savers, and to the processes above them. So a
script dies before its next command, and a plain program dies even if a helper of its own has a handler. The
processes below and beside a saver are spared until it exits. If nothing in a command handles SIGTERM, all of it gets it.
"""

from __future__ import annotations

import os
import signal

from sublet.host import processes

# Only a child's exit wakes the keeper, and a saver need not be its child.
POLL_SECONDS = 0.05
# After the last saver has exited, helpers may finish by themselves, as `tee` does. They then get SIGTERM, and SIGKILL.
_TERMINATE_HELPERS_SECONDS = 0.25
_KILL_HELPERS_SECONDS = 1.25

# These handle SIGTERM, but would pass it to whole process groups, or follow it with SIGKILL, or run one that does.
# So the commands that they run are signalled in their place. torchrun names itself pt_elastic.
_LAUNCHERS = frozenset(
    ("torchrun", "pt_elastic", "mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "timeout", "uv")
)
_SHELLS = frozenset(("sh", "ash", "bash", "dash", "ksh", "zsh", "busybox"))


def _may_be_spawned_by_torch(pid: int) -> bool:
    """`torch.multiprocessing.spawn` has the kernel interrupt each rank when its parent dies. /proc does not show that."""
    spawned = processes.read(f"/proc/{pid}/cmdline").endswith(b"--multiprocessing-fork\0")
    return spawned and b"/libtorch" in processes.read(f"/proc/{pid}/maps")


class _Scope:
    """Processes that all get SIGTERM, unless one of them or of their descendants handles it."""

    def __init__(self, spared: bool) -> None:
        self.spared = spared


class _Member:
    """One process of the guest, and its part in the tree."""

    def __init__(self, status: processes.Status, parent: _Member | None, main_pid: int, first: bool) -> None:
        self.status, self.parent = status, parent
        names = {status.name, processes.program(status.pid)}
        self.is_shell = bool(names & _SHELLS)
        # The sandbox's outer process and the parent of ranks are forks of the keeper that never execute.
        self.is_sublets: bool = status.is_fork and (parent.is_sublets if parent else status.pid == main_pid)
        self.is_sandbox: bool = status.name == "bwrap" or bool(
            parent and parent.is_sandbox and status.name == "cat"
        )
        # A fork that a saver has left behind only inherited its handler.
        own_handler = first or self.is_shell or not status.is_fork
        self.handles = (
            status.handles(signal.SIGTERM) and own_handler and not (self.is_sublets or self.is_sandbox)
        )
        self.is_launcher = self.handles and bool(names & _LAUNCHERS)
        self.is_saver: bool = self.handles and not self.is_launcher
        self.needs_parent = first and self.is_saver and _may_be_spawned_by_torch(status.pid)

    def is_shielded(self) -> bool:
        """Whether its parent is a saver that can act without it. A shell's trap waits for the foreground command."""
        if not (self.parent and self.parent.is_saver):
            return False
        in_background = self.status.ignores(signal.SIGINT) and self.status.ignores(signal.SIGQUIT)
        return in_background or not self.parent.is_shell


def _choose(members: list[_Member], main_pid: int, spare_helpers: bool) -> list[_Member]:
    """Pick whom to signal. Both lists have parents first, so the parent of ranks hears before any rank dies."""
    orphans = _Scope(spare_helpers)
    scopes: dict[_Member, _Scope] = {}
    foregrounds: dict[_Member, _Scope] = {}
    for member in members:
        parent = member.parent
        if member.status.pid == main_pid or (parent and (parent.is_sublets or parent.is_launcher)):
            scopes[member] = _Scope(spare_helpers)  # the command, or one rank
        elif parent is None or parent.is_sandbox:
            scopes[member] = orphans
        elif parent.is_saver:
            scopes[member] = foregrounds.setdefault(parent, _Scope(spared=False))
        else:
            scopes[member] = scopes[parent]
    leads_to_saver: set[_Member | None] = set()
    for member in reversed(members):
        if member.is_saver or member in leads_to_saver:
            leads_to_saver |= {member, member.parent}
            scopes[member].spared = orphans.spared = True
    leads_to_saver -= {it for it in members if it.is_launcher}
    leads_to_saver -= {it.parent for it in members if it.needs_parent}
    return [
        it
        for it in members
        if not it.is_sandbox and (it.is_sublets or not scopes[it].spared or it in leads_to_saver)
    ]


class Grace:
    """The grace of the guest of this process, which is its keeper."""

    def __init__(self, main_pid: int, now: float) -> None:
        self._main_pid = main_pid
        self._first = True
        # Processes, by their identity. None gets SIGTERM twice from the keeper.
        self._signalled: set[tuple[int, int]] = set()
        self._savers: set[tuple[int, int]] = set()
        # Those that may use the whole grace: savers, and whatever outlives the first SIGTERM.
        self._awaited: set[tuple[int, int]] = set()
        self._saver_seen_at = self._awaited_seen_at = now

    def advance(self, now: float) -> bool:
        """Signal the processes whose turn has come. Returns whether all that is left should be killed."""
        self._awaited = {it for it in self._awaited if _living(it)}
        self._savers &= self._awaited
        spare_helpers = not self._first and (
            bool(self._savers) or now - self._saver_seen_at < _TERMINATE_HELPERS_SECONDS
        )
        for member in _choose(self._members(), self._main_pid, spare_helpers):
            self._terminate(member)
        self._first = False
        if self._savers:
            self._saver_seen_at = now
        if self._awaited:
            self._awaited_seen_at = now
        return now - self._awaited_seen_at > _KILL_HELPERS_SECONDS

    def _members(self) -> list[_Member]:
        """List the guest's processes, parents first, without those that are a saver's to stop."""
        members = []
        found: list[tuple[int, _Member | None]] = [(pid, None) for pid in processes.children(os.getpid())]
        for pid, parent in found:
            status = processes.status(pid)
            # A saver may have given up its handler since it was signalled, so it is known by its identity.
            if status is None or status.identity in self._savers:
                continue
            if status.parent not in (os.getpid(), parent and parent.status.pid):
                continue  # the PID was reused, or the process was adopted and the next walk finds it
            member = _Member(status, parent, self._main_pid, self._first)
            if not member.is_shielded():
                members.append(member)
                found += [(child, member) for child in processes.children(pid)]
        return members

    def _terminate(self, member: _Member) -> None:
        identity = member.status.identity
        if identity not in self._signalled:
            with processes.Handle(member.status.pid) as handle:
                if _living(identity):
                    handle.signal(signal.SIGTERM)
            if not member.status.ignores(signal.SIGTERM):  # or else it may yet set a handler
                self._signalled.add(identity)
        if member.handles:
            self._savers.add(identity)
        if member.handles or (self._first and not member.is_sublets):
            self._awaited.add(identity)


def _living(identity: tuple[int, int]) -> bool:
    status = processes.status(identity[0])
    return status is not None and status.identity == identity
