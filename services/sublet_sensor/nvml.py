"""The NVIDIA driver, through nvidia-ml-py. Every quirk of it lives here."""

import os
import time
from collections.abc import Callable
from typing import Any, Literal

import pynvml
from msgspec.structs import replace

from sublet import procs
from sublet.errors import SubletError
from sublet_sensor.samples import Identity, Process, Sample, Unreadable

# The kernel gives the host's PID namespace this fixed inode number.
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_RECENT_SECONDS = 1.0
_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_TRY_SIMULATED = "to try Sublet without one, run: sublet up --simulate 4"
_COMPUTE_MODES: dict[int | None, Literal["shared", "prohibited"]] = {
    None: "shared",
    pynvml.NVML_COMPUTEMODE_DEFAULT: "shared",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
}


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    """None where the hardware or the driver lacks the reading. Any other error is `Unreadable`."""
    tries = 4
    while True:
        try:
            return call(*arguments)
        except pynvml.NVMLError as error:
            if error.value in _ABSENT:
                return None
            tries -= 1
            # A process list can outgrow the buffer that was sized for it a moment ago.
            if error.value != pynvml.NVML_ERROR_INSUFFICIENT_SIZE or not tries:
                raise Unreadable(f"the driver says: {error}") from None


def _processes(handle: object) -> tuple[Process, ...] | None:
    """The union of the three lists. The unversioned wrappers raise an error that is no NVMLError."""
    compute = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    if compute is None:
        return None
    lists: list[tuple[Literal["graphics", "compute", "mps"], Any]] = [
        ("graphics", _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle)),
        ("compute", compute),
        ("mps", _optional(pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, handle)),
    ]
    by_pid = {
        entry.pid: Process(pid=entry.pid, memory_bytes=entry.usedGpuMemory, kind=kind)
        for kind, entries in lists
        for entry in entries or ()
    }
    return tuple(by_pid.values())


def in_private_pid_namespace() -> bool:
    return os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE


def _with_utilization(handle: object, processes: tuple[Process, ...]) -> tuple[Process, ...]:
    def recent() -> Any:
        try:
            return pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - _RECENT_SECONDS) * 1e6))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_FOUND:  # no kernel has run
                return []
            raise

    if (found := _optional(recent)) is None:
        return processes
    # Some drivers number these by another PID namespace. Work by nobody listed could be anybody's.
    listed = {process.pid for process in processes}
    nobodys = max((it.smUtil for it in found if it.pid not in listed and procs.exists(it.pid)), default=0)
    return tuple(
        replace(
            process, utilization_pct=max([nobodys, *(it.smUtil for it in found if it.pid == process.pid)])
        )
        for process in processes
    )


class Nvml:
    def __init__(self) -> None:
        self._handles: dict[int, object] = {}
        self._private_pids = in_private_pid_namespace()
        self._let_go = False

    def let_go(self) -> None:
        if not self._let_go:
            self._handles, self._let_go = {}, True
            _optional(pynvml.nvmlShutdown)

    def open(self) -> int:
        try:
            pynvml.nvmlInit()
            count: int = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                raise SubletError(f"no NVIDIA driver found (libnvidia-ml.so.1); {_TRY_SIMULATED}") from None
            raise SubletError(
                f"the NVIDIA driver does not work ({error}); check it with nvidia-smi, or {_TRY_SIMULATED}"
            ) from None
        if not count:
            raise SubletError(f"the NVIDIA driver shows no GPU; {_TRY_SIMULATED}")
        return count

    def identify(self, index: int) -> Identity:
        if self._let_go:
            _optional(pynvml.nvmlInitWithFlags, pynvml.NVML_INIT_FLAG_NO_ATTACH)
            self._let_go = False
        handle = _optional(pynvml.nvmlDeviceGetHandleByIndex, index)
        uuid = None if handle is None else _optional(pynvml.nvmlDeviceGetUUID, handle)
        if uuid is None:
            raise Unreadable("the driver gives no UUID for it")
        self._handles[index] = handle
        pci = _optional(pynvml.nvmlDeviceGetPciInfo_v3, handle)
        return Identity(
            uuid=uuid,
            model=_optional(pynvml.nvmlDeviceGetName, handle),
            minor_number=_optional(pynvml.nvmlDeviceGetMinorNumber, handle),
            pci_bus_id=pci.busId if pci else None,
        )

    def sample(self, index: int, per_process: bool) -> Sample:
        handle = self._handles[index]
        mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
        mig_on = mig is not None and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        # Version 1 counts the driver's own reservation as used, so an empty GPU would look taken.
        memory = None if mig_on else _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        # Memory first: a process that arrives between the two calls is then listed, not unexplained.
        processes = None if mig_on else _processes(handle)
        if processes and per_process:
            processes = _with_utilization(handle, processes)
        utilization = None if mig_on else _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        return Sample(
            processes=processes,
            utilization_pct=utilization.gpu if utilization else None,
            memory_total_bytes=memory.total if memory else None,
            memory_used_bytes=memory.used if memory else None,
            memory_free_bytes=memory.free if memory else None,
            mig=mig_on,
            compute_mode=_COMPUTE_MODES.get(_optional(pynvml.nvmlDeviceGetComputeMode, handle), "exclusive"),
            private_pids=self._private_pids,
        )
