"""The executor's end of one keeper: its orders, its reports, and the killing of its guest."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from sublet.contracts.leases import EndReason, Outcome
from sublet.host import processes
from sublet.host.line_socket import LineSocket
from sublet.units import format_size
from sublet_executor.core import lease
from sublet_executor.core.lease import Cause, Stop
from sublet_executor.guests import oom_kills
from sublet_executor.guests.cpu_priority import CpuPriority
from sublet_executor.guests.guest_cgroups import GuestCgroups
from sublet_executor.guests.resource_limits import Enforcement, LeaseLimits
from sublet_executor.keeper import protocol

_FOLLOW_UP_SECONDS = 0.003
# A keeper that has not finished a kill by then may be stopped or starved, so the executor kills too.
_HELP_AFTER_SECONDS = 0.1
# A killed process that is still there by then is waiting in the kernel, as on a filesystem that does not answer.
_BLOCKED_AFTER_SECONDS = 0.5
# A keeper gets SIGCONT each time that it is found stopped. After this many ticks in a row, its guest ends.
_MOST_STOPS = 5
OnEvent = Callable[[lease.Event], None]
OnDeath = Callable[["KeeperHandle"], None]
# Takes a keeper's PID, and the socket on which it sends the listener for its guests' `fallocate` calls.
ServeAllocations = Callable[[int, socket.socket], None]


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class KeeperHandle:
    """One keeper, and the guest that it has now."""

    def __init__(
        self,
        command: list[str],
        cgroup: GuestCgroups,
        idle: bool,
        serve: ServeAllocations | None,
        on_death: OnDeath,
    ) -> None:
        self.guest_pid: int | None = None
        self.idle_since = 0.0
        # Once its guest has gone: the most resident memory that one process had, or 0 if that is unknown.
        self.peak_bytes = 0
        self.cgroup = cgroup
        self._on_event: OnEvent | None = None
        self._on_contained: Callable[[], None] = lambda: None
        self._gate: LineSocket | None = None
        # Whether the guest has its plan, and whether it has begun its set-up or its command.
        self._executing = self._has_begun = False
        self._reaped = False
        self._limits = LeaseLimits(0, 0, 0)
        self._killed_at: float | None = None
        self._in_grace = False
        self._survivors: set[int] = set()
        self._stops = 0
        self._follow_up: asyncio.TimerHandle | None = None
        self._kill_switch: int | None = None
        self._priority = CpuPriority(cgroup) if idle and "cpu" in cgroup.folders else None
        # Whether the guest gives way to others now, whether it is to be paused for them, and whether it is.
        self._yields = self._to_pause = self._paused = False
        self._oom_before = oom_kills.OomCounts()
        env = {name: value for name, value in os.environ.items() if name.startswith(("LC_", "LANG", "LD_"))}
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            if cgroup.unified:
                cgroup.unified.mkdir(exist_ok=True)
                self._kill_switch = os.open(cgroup.unified / "cgroup.kill", os.O_WRONLY)
                on_failure.callback(os.close, self._kill_switch)
            streams = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
            calls, their_calls = socket.socketpair()
            on_failure.callback(calls.close)
            with their_calls:
                streams.append((os.POSIX_SPAWN_DUP2, their_calls.fileno(), protocol.LISTENER_DESCRIPTOR))
                self.pid = os.posix_spawn(command[0], command, env, file_actions=streams)
            on_failure.pop_all()
        if serve:
            serve(self.pid, calls)
        else:
            calls.close()
        self._link = LineSocket(ours, self._on_keeper_line, lambda: on_death(self))

    @property
    def alive(self) -> bool:
        return not self._link.closed

    @property
    def occupied(self) -> bool:
        return self._on_event is not None

    def contain(
        self, pipes: Sequence[int], caps: Enforcement, on_contained: Callable[[], None], on_event: OnEvent
    ) -> None:
        """Have a process forked and contained. It waits for `execute`. Raises `OSError`, having started nothing."""
        order = protocol.encode_fork(caps.watched.memory_bytes, caps.watched.processes)
        self._oom_before = oom_kills.read(self.cgroup)
        if self._priority:
            self._priority.lift()
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            socket.send_fds(self._link.sock, [order], [theirs.fileno(), *pipes])
            on_failure.pop_all()
        self._gate = LineSocket(ours, self._on_gate_line, self._on_begun)
        self._on_contained, self._on_event, self._limits = on_contained, on_event, caps.limits
        self._executing, self._killed_at, self.guest_pid = False, None, None
        self._in_grace, self._has_begun, self._survivors, self.peak_bytes = False, False, set(), 0
        self._yields = self._to_pause = self._paused = False

    def execute(self, plan: protocol.LaunchPlan) -> None:
        if self._gate:
            self._executing, self._yields = True, plan["low_priority"]
            self._gate.send(protocol.encode_plan(plan))

    def pause(self, paused: bool) -> None:
        """Pause or continue a guest whose command has begun, unless it is being stopped."""
        self._to_pause = paused
        self._give_way()

    def _give_way(self) -> None:
        """Lower a running guest's priority, and pause or continue it. Each tick makes good what failed here."""
        if self._yields and self._gate and self._has_begun and self._killed_at is None:
            if self._priority:
                self._priority.lower()
            if self._paused != self._to_pause and self.order(
                protocol.PAUSE if self._to_pause else protocol.CONTINUE
            ):
                self._paused = self._to_pause

    def terminate(self) -> None:
        """Send SIGTERM, and give the guest the CPU to save its work with. The keeper continues a paused one."""
        self._in_grace, self._yields = True, False
        if self._priority:
            self._priority.lift()
        self._undo_niceness()
        self.order(protocol.TERMINATE)

    def send_kill(self) -> None:
        """Send SIGKILL only. `follow_up` is separate, so that all guests are killed before any other work."""
        if self.occupied and self.alive:
            if self._kill_switch is None:
                with suppress(OSError):  # the keeper has descriptors of its own, and is told next
                    processes.kill_children(self.pid)
            self._kill_cgroup()

    def follow_up(self) -> None:
        """Hurry a killed guest. Its death wakes the keeper, which gets an order only if processes remain."""
        if self.occupied and self.alive:
            self._hurry()
            self._killed_at = time.monotonic()
            loop = asyncio.get_running_loop()
            self._follow_up = loop.call_later(_FOLLOW_UP_SECONDS, self.order, protocol.KILL)

    def _hurry(self) -> None:
        self._yields = False
        if self._priority:
            self._priority.hurry(capped=bool(self._limits.cpus))
        self._undo_niceness()

    def _undo_niceness(self) -> None:
        if self.guest_pid and not self._reaped:
            processes.restore_priority(self.guest_pid)

    def order(self, order: bytes) -> bool:
        """Returns whether the order was sent."""
        if self.alive:
            with suppress(OSError):
                return bool(self._link.sock.send(order, socket.MSG_NOSIGNAL))
        return False

    def watch(self, now: float) -> None:
        """Resume a stopped keeper, and finish a kill that the keeper is slow to finish."""
        if self.alive:
            self._undo_stop()
            self._give_way()
        if self.alive and self._killed_at is not None and now - self._killed_at > _HELP_AFTER_SECONDS:
            self._hurry()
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
            self._stop("failed", "keeper_died", "it kept stopping the Sublet process that watched over it")

    def _kill_survivors(self, after_seconds: float) -> None:
        """Kill the keeper's descendants. A killed process never forks again, so two equal passes found them all."""
        before, signalled = self._survivors, processes.signal_descendants(self.pid, signal.SIGKILL)
        self._survivors = {pid for pid, killed in signalled.items() if killed}
        all_killed = bool(before) and before == self._survivors == signalled.keys()
        # On a busy host, one that has left the command's process group is still at a low priority.
        for pid in (starved := list(filter(processes.is_runnable, self._survivors))):
            processes.restore_priority(pid)
        if starved or not all_killed or after_seconds < _BLOCKED_AFTER_SECONDS:
            return
        # One that is exiting may be freeing GPU memory that the driver no longer lists under its PID.
        if {state for pid in before for state in processes.thread_states(pid)} - {"dead"} == {"living"}:
            self._emit(lease.Blocked())

    def abandon(self, on_gone: Callable[[], None]) -> None:
        """Give up on a killed guest that still waits in the kernel. `on_gone` is called if it ever ends."""
        self._on_event = lambda event: on_gone() if isinstance(event, lease.Gone) else None
        self._killed_at = None
        self.order(protocol.HARMLESS)

    def keeper_died(self) -> None:
        self._kill_cgroup()
        self._hurry()
        if self._executing:
            self._stop("failed", "keeper_died", "the Sublet process that watched over it was killed")
        else:
            self._stop("failed", "refused", "the node's keeper process ended before the command ran")

    def gone(self) -> None:
        if self._follow_up:
            self._follow_up.cancel()
        if self._gate:
            self._gate.close()
        on_event, self._on_event, self._gate, self._killed_at = self._on_event, None, None, None
        if on_event:
            on_event(lease.Gone())

    def close(self) -> None:
        """Close the keeper's socket, at which it kills any guest that it has, and exits."""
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

    def _stop(self, status: Outcome, reason: EndReason, detail: str, exit_code: int | None = None) -> None:
        self._emit(Stop(Cause(status, reason, detail, exit_code)))

    def _on_gate_line(self, line: bytes) -> None:
        if line.isdigit():
            self.guest_pid, self._reaped = int(line), False
            self._on_contained()
        elif line == protocol.PREPARING:
            self._on_begun()
        else:
            failure, self._executing = protocol.CannotRun.decode(line), False
            if self._has_begun:
                self._blame_memory(137)
            self._stop("failed", failure.reason, failure.text, failure.exit_code)

    def _on_begun(self) -> None:
        if self._executing:
            self._has_begun = True
            self._give_way()
            self._emit(lease.Executed())

    @property
    def _memory_cap(self) -> str:
        return f"memory cap of {format_size(self._limits.memory_bytes)} (--mem)"

    def _blame_memory(self, exit_code: int) -> None:
        """Name the cause of a failure, if the kernel killed any process of the guest for lack of memory."""
        with suppress(OSError):
            counts = oom_kills.read(self.cgroup)
            if counts.kills > self._oom_before.kills:
                if self._limits.memory_bytes and counts.at_cap > self._oom_before.at_cap:
                    self._stop("failed", "over_limit", f"it passed its {self._memory_cap}", exit_code)
                else:
                    self._stop("preempted", "host_short", "the host ran out of memory", exit_code)

    def _on_keeper_line(self, line: bytes) -> None:
        if self._gate:  # what came through the gate happened first
            self._gate.catch_up()
        word, _, code = line.partition(b" ")
        if word == protocol.EXITED:
            number, self._reaped = -int(code), True
            # The keeper kills what the command left behind.
            if self._killed_at is None and not self._in_grace:
                self._killed_at = time.monotonic()
                if number:
                    self._blame_memory(128 + number if number > 0 else -number)
            self._emit(lease.Exited(-number, _signal_name(number) if number > 0 else ""))
        elif word == protocol.OVER:
            cap = self._memory_cap if code == b"memory" else f"cap of {self._limits.processes} processes"
            self._stop("failed", "over_limit", f"it passed its {cap}", 137)
        elif word == protocol.STALLED:
            self._stop("preempted", "executor_stalled", "the node's executor stopped answering")
        else:
            self.peak_bytes = int(code or 0)
            self.gone()
