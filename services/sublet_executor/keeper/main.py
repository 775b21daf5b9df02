"""The keeper: a small process that is the parent of one guest at a time, and outlives the executor.

It is a subreaper, so no descendant can leave its tree, whatever it does with `setsid` or forks. The
guest is gone exactly when the keeper has no children. If the executor dies or goes silent, the keeper
kills the guest on its own.
"""

import _signal
import contextlib
import gc
import os
import resource  # noqa: F401  (or `os.wait4` would load it in the middle of a hand-back)
import select
import signal
import socket
import sys
import time

from sublet.host import processes
from sublet.owner import markers
from sublet_executor.keeper import allocation_filter, exec_guest, grace, protocol

# Signals whose handling the keeper, Python, or a shell that ran Sublet in the background may have changed.
_CHANGED_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGCHLD,
    signal.SIGPIPE,
    signal.SIGXFSZ,
)
# Children are killed at once. The walk of the whole tree waits this long, and is then rarely needed.
_SWEEP_SECONDS = 0.003
_SLOWEST_SWEEP_SECONDS = 1.0


def _become_guest(gate: int, stdout: int, stderr: int, cgroup: str) -> None:
    """Contain the forked child, and execute its plan. Returns only if the command did not execute.

    Each page that the child touches is copied, which costs more than the work, so it uses low-level calls.
    """
    try:
        try:
            signal.set_wakeup_fd(-1)
            for number in _CHANGED_SIGNALS:
                _signal.signal(number, _signal.SIG_DFL)
            os.setsid()
            if cgroup:
                processes.write(f"{cgroup}/cgroup.procs", "0")
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (stdout, 1), (stderr, 2)):
                os.dup2(source, target)
        except OSError as error:
            raise exec_guest.node_failed("contain the guest", error) from None
        os.write(gate, b"%d\n" % os.getpid())
        line = b""
        while not line.endswith(b"\n") and (piece := os.read(gate, 2**14)):
            line += piece
        if line.endswith(b"\n"):  # or else the lease was stopped first
            exec_guest.execute(protocol.decode_plan(line), gate)
    except protocol.CannotRun as error:
        os.write(gate, error.encode() + b"\n")


def _exceeded_cap(memory_bytes: int, most_processes: int) -> bytes | None:
    """Name the cap that the guest has passed, of those that no cgroup enforces."""
    pids = processes.descendants(os.getpid())
    if most_processes and len(pids) > most_processes:
        return b"processes"
    # Resident memory is cheap to read, but counts a shared page once for each process.
    pages = (processes.read(f"/proc/{pid}/statm").split()[1:2] for pid in pids)
    if memory_bytes and sum(int(it[0]) for it in pages if it) * os.sysconf("SC_PAGE_SIZE") > memory_bytes:
        shares = (
            processes.read(f"/proc/{pid}/smaps_rollup").partition(b"\nPss:")[2].split()[:1] for pid in pids
        )
        if sum(int(it[0]) for it in shares if it) * 1024 > memory_bytes:
            return b"memory"
    return None


class Keeper:
    def __init__(self, executor: socket.socket, marker: markers.Marker, cgroup: str, filters: bool) -> None:
        self._filter_due = filters
        self._executor = executor
        self._cgroup = cgroup
        self._marker = marker
        self._main_pid: int | None = None
        self._caps = (0, 0)
        self._peak_kib = 0
        self._grace: grace.Grace | None = None
        self._signals_due: list[signal.Signals] = []
        self._sweep_seconds: float | None = None
        self._sweep_at = 0.0
        self._unsent: list[bytes] = []
        self._heard_at = 0.0
        self._orphaned = False

    def run(self) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while self._main_pid is not None or not self._orphaned:
            watched = [woken] if self._orphaned else [woken, self._executor.fileno()]
            turn_seconds = self._sweep_seconds or (grace.POLL_SECONDS if self._grace else 1.0)
            timeout = None if self._main_pid is None and not self._unsent else turn_seconds
            ready, _, _ = select.select(watched, [], [], timeout)
            if woken in ready:
                os.read(woken, 4096)
            if self._executor.fileno() in ready:
                self._listen()
            if self._main_pid is not None:
                with contextlib.suppress(OSError):  # /proc could not be read, and the next turn tries again
                    self._reap_and_kill()
                    if self._grace and not self._sweep_seconds and self._grace.advance(time.monotonic()):
                        self._kill_all(after_seconds=0)
                    while self._signals_due:
                        processes.signal_descendants(os.getpid(), self._signals_due[-1])
                        self._signals_due.pop()
            else:
                self._send_lines()

    def _listen(self) -> None:
        try:
            orders, descriptors, _, _ = socket.recv_fds(self._executor, 4096, 3)
        except ConnectionError:
            orders, descriptors = b"", []
        except OSError:  # the message is still there for the next turn
            return
        self._heard_at = time.monotonic()
        self._orphaned = not orders
        for index in range(len(orders)):
            order = orders[index : index + 1]
            if order == protocol.FORK:
                self._caps = protocol.decode_fork(orders[index:])
                self._fork(descriptors)
            elif order == protocol.ALIVE and any(self._caps) and self._main_pid and not self._sweep_seconds:
                with contextlib.suppress(OSError):
                    if cap := _exceeded_cap(*self._caps):
                        self._unsent.append(protocol.OVER + b" " + cap)
                        self._kill_all(after_seconds=0)
            elif order == protocol.TERMINATE and self._main_pid is not None:
                self._grace = self._grace or grace.Grace(self._main_pid, time.monotonic())
                self._signals_due = [signal.SIGCONT]
            elif (
                order == protocol.PAUSE
            ):  # a second walk finds the processes that were forked during the first
                self._signals_due = [signal.SIGSTOP] * 2
            elif order == protocol.CONTINUE:
                self._signals_due = [signal.SIGCONT]
            elif order == protocol.HARMLESS:
                self._marker.hide()
            elif order == protocol.KILL and self._main_pid is not None:
                self._kill_all(after_seconds=0)

    def _fork(self, descriptors: list[int]) -> None:
        gate, stdout, stderr = descriptors
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if self._filter_due:
            self._filter_allocations()
        self._marker.show()
        self._sweep_seconds, self._signals_due, self._peak_kib = None, [], 0
        self._main_pid = os.fork()
        if self._main_pid == 0:
            try:
                self._executor.close()
                os.close(protocol.LISTENER_DESCRIPTOR)
                self._marker.close_copy()
                _become_guest(gate, stdout, stderr, self._cgroup)
            finally:
                os._exit(126)
        for descriptor in descriptors:
            os.close(descriptor)

    def _filter_allocations(self) -> None:
        if (listener := allocation_filter.install()) is not None:
            with socket.socket(fileno=os.dup(protocol.LISTENER_DESCRIPTOR)) as link:
                socket.send_fds(link, [b"."], [listener])
            os.close(listener)
            self._filter_due = False

    def _kill_all(self, after_seconds: float) -> None:
        if self._sweep_seconds is None:
            self._sweep_seconds, self._sweep_at = _SWEEP_SECONDS, time.monotonic() + after_seconds

    def _reap_and_kill(self) -> None:
        """Reap children, and kill those that are left if the guest's time is up."""
        now = time.monotonic()
        if self._orphaned:
            self._kill_all(after_seconds=0)
        elif self._sweep_seconds is None and now - self._heard_at > protocol.SILENCE_SECONDS:
            self._unsent.append(protocol.STALLED)
            self._kill_all(after_seconds=0)
        try:
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                self._peak_kib = max(self._peak_kib, reaped[2].ru_maxrss)
                if reaped[0] == self._main_pid:
                    self._unsent.append(b"%s %d" % (protocol.EXITED, os.waitstatus_to_exitcode(reaped[1])))
                    # A wrapper may die of SIGTERM while the program under it is still saving its work.
                    if not self._grace:
                        self._kill_all(after_seconds=_SWEEP_SECONDS)
        except ChildProcessError:
            self._main_pid = self._grace = None
            self._marker.hide()
            self._unsent.append(b"%s %d" % (protocol.GONE, self._peak_kib * 1024))
        else:
            if self._sweep_seconds and time.monotonic() < self._sweep_at:
                # The PID of a child that has not been reaped cannot have been reused.
                for child in processes.children_of_thread(os.getpid(), os.getpid()):
                    with contextlib.suppress(PermissionError):
                        os.kill(child, signal.SIGKILL)
                return
            if self._sweep_seconds:
                self._sweep(self._sweep_seconds)
        self._send_lines()

    def _send_lines(self) -> None:
        try:
            if self._unsent:
                self._executor.send(b"\n".join(self._unsent) + b"\n", socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass
        except OSError:  # the next turn tries again
            return
        self._unsent.clear()

    def _sweep(self, interval_seconds: float) -> None:
        if self._cgroup:
            with contextlib.suppress(OSError):
                processes.write(f"{self._cgroup}/cgroup.kill", "1")
        processes.signal_descendants(os.getpid(), signal.SIGKILL)
        self._sweep_at = time.monotonic() + interval_seconds
        self._sweep_seconds = min(interval_seconds * 1.2, _SLOWEST_SWEEP_SECONDS)


def main() -> None:
    """Run a keeper. Standard input is its socket to the executor.

    Arguments: the protocol's version, the node's key, folder and kind of GPU, "filter" if guests' `fallocate` calls
    are to be held or else "", a cgroup or "", and any v1 cgroups.
    """
    if sys.argv[1] != protocol.VERSION:
        sys.exit("Sublet was upgraded on this node while it ran; restart the node")
    processes.become_subreaper()
    # A guest under the same account can stop its keeper. The executor undoes that, and so does its death.
    processes.stop_with_parent(signal.SIGCONT)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # A batch process that wakes takes the CPU from nobody. So the first guest to die, and its keeper, do not
    # delay the killing of the others, and a guest, which inherits this, interrupts no owner.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.freeze()
    node_key, node_dir, gpus, filters, *cgroups = sys.argv[2:]
    try:
        executor = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        Keeper(executor, markers.for_guests(node_key, node_dir, gpus), cgroups[0], bool(filters)).run()
    except OSError as error:  # the executor sees the keeper die, and kills any guest that it had
        sys.exit(f"a keeper cannot go on: {error}")
    for folder in filter(None, cgroups):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
