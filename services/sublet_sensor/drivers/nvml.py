"""The NVIDIA driver, through nvidia-ml-py. Every quirk of it lives here."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref
from functools import partial
from typing import Any, Literal, NamedTuple

import pynvml
from msgspec.structs import replace

from sublet.contracts.health import Conditions, Vitals
from sublet.errors import SubletError
from sublet.host import processes as host_processes
from sublet_sensor.drivers.interface import Identity, Lost, Process, Sample, Unreadable

# The kernel gives the host's PID namespace this fixed inode number.
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_RECENT_SECONDS = 1.0
_RECOVERY_ACTION_FIELD = 230
_XIDS_PER_READING = 64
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
                kind = Lost if error.value == pynvml.NVML_ERROR_GPU_IS_LOST else Unreadable
                raise kind(f"the driver says: {error}") from None


def _extra(name: str, *arguments: object) -> Any:
    """A reading that lending can do without. It may need root, or be newer than this nvidia-ml-py."""
    try:
        return _optional(getattr(pynvml, name), *arguments) if hasattr(pynvml, name) else None
    except Lost:
        raise
    except Unreadable:
        return None


def _listen_for_xids(handle: object) -> object | None:
    """Xids from before this call are never delivered."""
    if not (_extra("nvmlDeviceGetSupportedEventTypes", handle) or 0) & pynvml.nvmlEventTypeXidCriticalError:
        return None
    events: object | None = _extra("nvmlEventSetCreate")
    try:
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
    except pynvml.NVMLError:
        _extra("nvmlEventSetFree", events)
        return None
    return events


def _xids(events: object) -> Iterator[int]:
    for _ in range(_XIDS_PER_READING):
        if (event := _extra("nvmlEventSetWait_v2", events, 0)) is None:  # a timeout is the usual answer
            return
        yield event.eventData


def _sram_threshold_exceeded(handle: object) -> bool | None:
    if not hasattr(pynvml, "c_nvmlEccSramErrorStatus_v1_t"):
        return None
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    answered = _extra("nvmlDeviceGetSramEccErrorStatus", handle, byref(status)) is not None
    return bool(status.bThresholdExceeded) if answered else None


def _vitals(handle: object, events: object | None) -> Vitals:
    def errors(counter: int) -> Any:
        return _extra(
            "nvmlDeviceGetTotalEccErrors", handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, counter
        )

    def either(new: str, old: str, *arguments: object) -> Any:
        reading = _extra(new, handle, *arguments)
        return _extra(old, handle, *arguments) if reading is None else reading

    # Before Ampere, bad pages are retired instead.
    rows = _extra("nvmlDeviceGetRemappedRows", handle)
    pending = rows[2] if rows else _extra("nvmlDeviceGetRetiredPagesPendingStatus", handle)
    fields = _extra("nvmlDeviceGetFieldValues", handle, [_RECOVERY_ACTION_FIELD])
    return Vitals(
        ecc_volatile=errors(pynvml.NVML_VOLATILE_ECC),
        ecc_lifetime=errors(pynvml.NVML_AGGREGATE_ECC),
        # After the counts, so that the Xid which says that an error was contained never comes later than it.
        xids=None if events is None else tuple(_xids(events)),
        remap_pending=None if pending is None else bool(pending),
        remap_failed=bool(rows[3]) if rows else None,
        sram_threshold_exceeded=_sram_threshold_exceeded(handle),
        recovery_action=fields[0].value.uiVal
        if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS
        else None,
        temperature_c=either(
            "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU
        ),
        clock_reasons=either(
            "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
        ),
    )


class Card(NamedTuple):
    """A GPU, as the pulse's process needs it."""

    pci_bus_id: str | None
    conditions: Conditions
    sm_clock_mhz: Callable[[], int | None]


def cards(uuids: Iterable[str]) -> Iterator[Card]:
    pynvml.nvmlInit()
    for uuid in uuids:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        pci, milliwatts = (
            _extra("nvmlDeviceGetPciInfo_v3", handle),
            _extra("nvmlDeviceGetEnforcedPowerLimit", handle),
        )
        conditions = Conditions(
            model=_extra("nvmlDeviceGetName", handle),
            driver=_extra("nvmlSystemGetDriverVersion"),
            max_sm_clock_mhz=_extra("nvmlDeviceGetMaxClockInfo", handle, pynvml.NVML_CLOCK_SM),
            power_limit_watts=milliwatts and milliwatts / 1000,
            shared=_extra("nvmlDeviceGetVirtualizationMode", handle)
            == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
        )
        clock = partial(_extra, "nvmlDeviceGetClockInfo", handle, pynvml.NVML_CLOCK_SM)
        yield Card(pci.busId if pci else None, conditions, clock)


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
    nobodys = max(
        (it.smUtil for it in found if it.pid not in listed and host_processes.exists(it.pid)), default=0
    )
    return tuple(
        replace(
            process, utilization_pct=max([nobodys, *(it.smUtil for it in found if it.pid == process.pid)])
        )
        for process in processes
    )


class Nvml:
    def __init__(self) -> None:
        self._handles: dict[int, object] = {}
        self._events: dict[int, object | None] = {}
        self._private_pids = in_private_pid_namespace()
        self._let_go = False

    def let_go(self) -> None:
        if not self._let_go:
            for events in self._events.values():
                if events is not None:
                    _extra("nvmlEventSetFree", events)
            self._handles, self._events, self._let_go = {}, {}, True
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
            serial=_extra("nvmlDeviceGetSerial", handle),
            vbios=_extra("nvmlDeviceGetVbiosVersion", handle),
        )

    def vitals(self, index: int) -> Vitals:
        handle = self._handles[index]
        if (
            self._events.get(index) is None
        ):  # a failure to listen may pass, as one for lack of descriptors does
            self._events[index] = _listen_for_xids(handle)
        return _vitals(handle, self._events[index])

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
