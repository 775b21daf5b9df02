"""`UsageMeter`, which measures one running guest for `sublet job`.

It makes no call to the driver, and does nothing while an owner waits. Host memory is read in a thread, which only
a guest that lasts gets. The keeper adds the kernel's own peak for each process that it reaps.
"""

import threading
import time
from contextlib import suppress

from sublet.contracts.lease_usage import MAX_BYTES, Caps, Usage
from sublet.contracts.leases import LeaseEnded
from sublet_executor.core.gpu_use import GpuTally
from sublet_executor.core.lease import Lease
from sublet_executor.core.node import NodeState
from sublet_executor.guests.keeper_handle import KeeperHandle
from sublet_executor.guests.resident_memory import ResidentMemory
from sublet_executor.guests.resource_limits import Enforcement

_SAMPLE_SECONDS = 1.0
# Reading a guest's memory takes this share of a core at most.
_SAMPLING_SHARE = 0.002


class UsageMeter:
    def __init__(self, node: NodeState, lease: Lease, keeper: KeeperHandle, caps: Enforcement) -> None:
        self._node = node
        self._lease = lease
        self._keeper = keeper
        self._limits = caps.limits
        self._began = time.monotonic()
        self._gpus = GpuTally(lease.id, lease.grant.gpus, self._began)
        # The thread writes the first, and the event loop the second.
        self._sampled_bytes = self._reaped_bytes = 0
        self._sampling = self._gone = False

    def tick(self) -> None:
        if self._gone or self._node.owner_waits:
            return
        for reading in self._node.readings_of(self._lease.grant.gpus):
            self._gpus.add(reading)
        if not self._sampling and time.monotonic() - self._began >= _SAMPLE_SECONDS:
            with suppress(RuntimeError):  # there is no room for a thread, and the next tick tries again
                threading.Thread(target=self._sample_memory, daemon=True).start()
                self._sampling = True

    def guest_gone(self) -> None:
        """Call this before its keeper takes another guest."""
        if not self._gone:
            self._gone, self._reaped_bytes = True, self._keeper.peak_bytes

    def usage(self, outcome: LeaseEnded | None = None) -> Usage:
        """Its usage so far, or with an outcome, in all."""
        limits, peak_bytes = self._limits, max(self._sampled_bytes, self._reaped_bytes)
        # A sandbox that is killed loses the kernel's peaks of the processes in it.
        if not (self._sampled_bytes or (outcome and outcome.reason == "exited")):
            peak_bytes = 0
        # Several processes can reach the cap together between two samples.
        if outcome and outcome.reason == "over_limit" and "memory cap" in outcome.detail:
            peak_bytes = max(peak_bytes, limits.memory_bytes)
        return Usage(
            gpu_utilization_pct=self._gpus.utilization_pct,
            peak_gpu_memory_bytes=_bounded(self._gpus.peak_memory_bytes),
            peak_host_memory_bytes=_bounded(peak_bytes or None),
            caps=Caps(
                cpus=len(self._lease.cores) or limits.cpus or None,
                memory_bytes=_bounded(limits.memory_bytes or None),
                processes=limits.processes or None,
            ),
        )

    def _sample_memory(self) -> None:
        memory = ResidentMemory(self._keeper.pid, self._keeper.cgroup)
        while not self._gone:
            began = time.thread_time()
            if not self._node.owner_waits:
                with suppress(OSError):  # /proc could not be read, and the next turn tries again
                    size_bytes = memory.measure()
                    if not self._gone:
                        self._sampled_bytes = max(self._sampled_bytes, size_bytes)
            time.sleep(max(_SAMPLE_SECONDS, (time.thread_time() - began) / _SAMPLING_SHARE))


def _bounded(size_bytes: int | None) -> int | None:
    """The scheduler ignores an outcome that holds a figure out of range."""
    return size_bytes and min(size_bytes, MAX_BYTES)
