"""The executor's end of its keepers. Each lease has a keeper to itself, and a cgroup where there are any."""

import asyncio
import itertools
import logging
import marshal
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import sublet
import sublet_executor
from sublet.contracts.leases import EndReason
from sublet.host import processes
from sublet.host.line_socket import LineSocket
from sublet.owner import markers
from sublet.units import format_size
from sublet_executor.core import lease
from sublet_executor.core.lease import Cause, Stop
from sublet_executor.guests import lease_cgroups
from sublet_executor.guests.resource_limits import LeaseLimits
from sublet_executor.keeper import protocol

log = logging.getLogger(__name__)

_IDLE_KEEPER_SECONDS = 60
_ALIVE_SECONDS = 0.5
_FOLLOW_UP_SECONDS = 0.003
# A keeper that has not finished a kill by then may be stopped or starved, so the executor lends a hand.
_HELP_AFTER_SECONDS = 0.1
# A killed process that is still there by then is waiting in the kernel, as on a filesystem that does not answer.
_BLOCKED_AFTER_SECONDS = 0.5
# A keeper is set going again each time that it is found stopped. After this many ticks in a row, its guest ends.
_MOST_STOPS = 5

# Isolated and without site-packages, a keeper starts in milliseconds and stays a few MiB.
_PACKAGE_ROOTS = sorted({str(Path(it.__file__ or "").parents[1]) for it in (sublet, sublet_executor)})
_KEEPER_PROGRAM = (
    f"import sys; sys.path += {_PACKAGE_ROOTS!r}; from sublet_executor.keeper.main import main; main()"
)

_START_FAILURES: dict[str, EndReason] = {"not_allowed": "not_allowed", "refused": "refused"}

OnEvent = Callable[[lease.Event], None]


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class KeeperHandle:
    """One keeper, and the guest that it has now."""

    def __init__(
        self,
        node: Sequence[str],
        cgroup: Path | None,
        others: Sequence[Path],
        on_death: Callable[["KeeperHandle"], None],
    ) -> None:
        self.guest_pid: int | None = None
        self.idle_since = 0.0
        self.cgroup = cgroup
        self._on_event: OnEvent | None = None
        self._gate: LineSocket | None = None
        self._executing = False
        self._reaped = False
        self._limits = LeaseLimits(0, 0, 0)
        self._killed_at: float | None = None
        self._in_grace = False
        self._survivors: set[int] = set()
        self._stops = 0
        self._follow_up: asyncio.TimerHandle | None = None
        self._kill_switch: int | None = None
        arguments = ["-I", "-S", "-c", _KEEPER_PROGRAM, *node, str(cgroup or ""), *map(str, others)]
        env = {name: value for name, value in os.environ.items() if name.startswith(("LC_", "LANG", "LD_"))}
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            if cgroup:
                cgroup.mkdir(parents=True, exist_ok=True)
                self._kill_switch = os.open(cgroup / "cgroup.kill", os.O_WRONLY)
                on_failure.callback(os.close, self._kill_switch)
            streams = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
            self.pid = os.posix_spawn(sys.executable, [sys.executable, *arguments], env, file_actions=streams)
            on_failure.pop_all()
        self._link = LineSocket(ours, self._on_keeper_line, lambda: on_death(self))

    @property
    def alive(self) -> bool:
        return not self._link.closed

    @property
    def occupied(self) -> bool:
        return self._on_event is not None

    def contain(self, stdout: int, stderr: int, watched: LeaseLimits, on_event: OnEvent) -> None:
        """Have a process made and contained. It waits for `execute`. Raises `OSError`, having started nothing."""
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            socket.send_fds(
                self._link.sock,
                [b"%s%d,%d;" % (protocol.FORK, watched.memory_bytes, watched.processes)],
                [theirs.fileno(), stdout, stderr],
            )
            on_failure.pop_all()
        self._gate = LineSocket(ours, self._on_gate_line, self._on_gate_closed)
        self._on_event, self._executing, self._killed_at, self.guest_pid = on_event, False, None, None
        self._in_grace, self._survivors = False, set()

    def execute(self, orders: dict[str, Any], limits: LeaseLimits) -> None:
        if self._gate:
            self._executing, self._limits = True, limits
            self._gate.send(marshal.dumps(orders).hex().encode())

    def terminate(self) -> None:
        self._in_grace = True
        self.order(protocol.TERMINATE)

    def send_kill(self) -> None:
        """Send SIGKILL only. `follow_up` is separate, so that all guests are killed before any other work."""
        if self.occupied and self.alive:
            if self._kill_switch is None:
                with suppress(OSError):  # the keeper has descriptors of its own, and is told next
                    processes.kill_children(self.pid)
            self._kill_cgroup()

    def follow_up(self) -> None:
        """The deaths wake the keeper, which is told only if that is not the end."""
        if self.occupied and self.alive:
            if self.guest_pid and not self._reaped:
                processes.hurry(self.guest_pid)
            self._killed_at = time.monotonic()
            self._follow_up = asyncio.get_running_loop().call_later(
                _FOLLOW_UP_SECONDS, self.order, protocol.KILL
            )

    def order(self, order: bytes) -> None:
        if self.alive:
            with suppress(OSError):
                self._link.sock.send(order, socket.MSG_NOSIGNAL)

    def watch(self, now: float) -> None:
        """Do what a keeper that is stopped, starved or up against the kernel cannot."""
        if self.alive:
            self._undo_stop()
        if self.alive and self._killed_at is not None and now - self._killed_at > _HELP_AFTER_SECONDS:
            self.order(protocol.KILL)
            with suppress(OSError):
                self._kill_survivors(now - self._killed_at)

    def _undo_stop(self) -> None:
        stopped = False
        with suppress(ChildProcessError):  # it has died, and its socket is about to say so
            stopped = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG) is not None
        self._stops = self._stops + 1 if stopped else 0
        if stopped:
            os.kill(self.pid, signal.SIGCONT)
        if self._stops >= _MOST_STOPS:
            self._emit(
                Stop(
                    Cause("failed", "keeper_died", "it kept stopping the Sublet process that watched over it")
                )
            )

    def _kill_survivors(self, after_seconds: float) -> None:
        """A process that has been sent SIGKILL never runs its own code again, so two equal passes found them all."""
        before, signalled = self._survivors, processes.signal_descendants(self.pid, signal.SIGKILL)
        self._survivors = {pid for pid, killed in signalled.items() if killed}
        all_killed = bool(before) and before == self._survivors == signalled.keys()
        if not all_killed or after_seconds < _BLOCKED_AFTER_SECONDS:
            return
        # One that is exiting may be freeing GPU memory that the driver no longer lists under its PID.
        if {state for pid in before for state in processes.thread_states(pid)} - {"dead"} == {"living"}:
            self._emit(lease.Blocked())

    def abandon(self, on_gone: Callable[[], None]) -> None:
        """The lease is over, but a killed process of it is still waiting in the kernel."""
        self._on_event = lambda event: on_gone() if isinstance(event, lease.Gone) else None
        self._killed_at = None
        self.order(protocol.HARMLESS)

    def keeper_died(self) -> None:
        self._kill_cgroup()
        if self._executing:
            self._emit(
                Stop(Cause("failed", "keeper_died", "the Sublet process that watched over it was killed"))
            )
        else:
            self._emit(
                Stop(Cause("failed", "refused", "the node's keeper process ended before the command ran"))
            )

    def gone(self) -> None:
        if self._follow_up:
            self._follow_up.cancel()
        if self._gate:
            self._gate.close()
        on_event, self._on_event, self._gate, self._killed_at = self._on_event, None, None, None
        if on_event:
            on_event(lease.Gone())

    def close(self) -> None:
        """The keeper kills any guest that it has, and exits."""
        self._link.close()
        if self._kill_switch is not None:
            os.close(self._kill_switch)
            self._kill_switch = None

    def _kill_cgroup(self) -> None:
        if self._kill_switch is not None:
            with suppress(OSError):
                os.write(self._kill_switch, b"1")

    def _emit(self, event: lease.Event) -> None:
        if self._on_event:
            self._on_event(event)

    def _on_gate_line(self, line: bytes) -> None:
        if line.isdigit():
            self.guest_pid, self._reaped = int(line), False
            self._emit(lease.Contained())
        else:
            reason, code, text = line.decode(errors="replace").split(" ", 2)
            self._executing = False
            self._emit(
                Stop(
                    Cause(
                        "failed",
                        _START_FAILURES.get(reason, "could_not_start"),
                        text,
                        int(code),
                    )
                )
            )

    def _on_gate_closed(self) -> None:
        if self._executing:
            self._emit(lease.Executed())

    def _on_keeper_line(self, line: bytes) -> None:
        if self._gate:  # what came through the gate happened first
            self._gate.catch_up()
        word, _, code = line.partition(b" ")
        memory = format_size(self._limits.memory_bytes)
        if word == protocol.EXITED:
            number, self._reaped = -int(code), True
            if (
                self._killed_at is None and not self._in_grace
            ):  # the keeper kills what the command left behind
                self._killed_at = time.monotonic()
            maybe_capped = number == signal.SIGKILL and self._limits.memory_bytes
            remark = f", as happens at its memory cap of {memory} (--mem)" if maybe_capped else ""
            self._emit(lease.Exited(-number, _signal_name(number) if number > 0 else "", remark))
        elif word == protocol.OVER:
            cap = (
                f"memory cap of {memory} (--mem)"
                if code == b"memory"
                else f"cap of {self._limits.processes} processes"
            )
            self._emit(Stop(Cause("failed", "over_limit", f"it passed its {cap}", 137)))
        elif word == protocol.STALLED:
            self._emit(Stop(Cause("preempted", "executor_stalled", "the node's executor stopped answering")))
        else:
            self.gone()


class KeeperPool:
    """The keepers. One is started when needed, used again, and let go when it has been idle a while."""

    def __init__(self, node_dir: str, gpus: str, cgroup: Path | None, other_cgroups: Sequence[Path]) -> None:
        # If a keeper is killed, its guest's processes come here rather than to init.
        processes.become_subreaper()
        self._node = markers.key(node_dir), node_dir, gpus
        self._cgroup = cgroup
        self._other_cgroups = other_cgroups
        self._numbers = itertools.count()
        self._all: list[KeeperHandle] = []
        self._idle: list[KeeperHandle] = []
        self._bereaved: list[KeeperHandle] = []
        self._let_go: set[int] = set()
        self._alive_sent_at = 0.0

    def take(self) -> KeeperHandle:
        if self._idle:
            return self._idle.pop()
        cgroup = self._cgroup / f"guest-{next(self._numbers)}" if self._cgroup else None
        others = [folder / cgroup.name for folder in self._other_cgroups] if cgroup else []
        self._all.append(KeeperHandle(self._node, cgroup, others, self._on_death))
        return self._all[-1]

    def give_back(self, cell: KeeperHandle) -> None:
        if cell.occupied:
            cell.abandon(lambda: self.give_back(cell))
        elif cell.alive:
            cell.idle_since = time.monotonic()
            self._idle.append(cell)

    def is_guest(self, pid: int) -> bool:
        return any(cell.occupied for cell in self._all) and os.getpid() in processes.ancestors(pid)

    def tick(self, now: float) -> None:
        alive_due = now - self._alive_sent_at >= _ALIVE_SECONDS
        if alive_due:
            self._alive_sent_at = now
        for cell in list(self._all):
            if cell.occupied:
                cell.watch(now)
                if alive_due:
                    cell.order(protocol.ALIVE)
        while self._idle and now - self._idle[0].idle_since > _IDLE_KEEPER_SECONDS:
            self._drop(self._idle[0])
        if self._bereaved or self._let_go:
            self._reap()

    async def close(self) -> None:
        for cell in list(self._all):
            self._drop(cell)
        for _ in range(100):
            self._reap()
            if not self._let_go:
                break
            await asyncio.sleep(0.01)
        for folder in filter(None, (self._cgroup, *self._other_cgroups)):
            lease_cgroups.remove(folder)

    def _drop(self, cell: KeeperHandle) -> None:
        cell.close()
        self._all.remove(cell)
        self._let_go.add(cell.pid)
        if cell in self._idle:
            self._idle.remove(cell)

    def _on_death(self, cell: KeeperHandle) -> None:
        log.warning("a keeper died", extra={"keeper_pid": cell.pid})
        self._bereaved.append(cell)
        cell.keeper_died()
        self._drop(cell)
        self._reap()

    def _reap(self) -> None:
        """Reap keepers that have gone, and kill and reap any guest that a dead keeper left here."""
        with suppress(OSError):  # /proc could not be read, and the next tick tries again
            self._reap_strays(frozenset(cell.pid for cell in self._all))

    def _reap_strays(self, keepers: frozenset[int]) -> None:
        if self._bereaved:
            processes.signal_descendants(os.getpid(), signal.SIGKILL, spare=keepers)
        for pid in set(processes.children(os.getpid())) - keepers:
            with suppress(ChildProcessError):
                if os.waitpid(pid, os.WNOHANG)[0]:
                    self._let_go.discard(pid)
        if set(processes.children(os.getpid())) <= keepers:
            while self._bereaved:
                cell = self._bereaved.pop()
                if cell.cgroup:
                    lease_cgroups.remove(cell.cgroup)
                cell.gone()
