"""The NVIDIA driver, through nvidia-ml-py. Every quirk of it lives here."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref
from functools import partial
from typing import Any, Literal

import pynvml
from msgspec.structs import replace

from sublet.contracts.health import Conditions, Vitals
from sublet.errors import SubletError
from sublet.host import processes
from sublet_sensor.drivers.interface import Identity, Listings, Lost, Process, PulseDevice, Sample, Unreadable

# The kernel gives the host's PID namespace this fixed inode number.
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_RECENT_SECONDS = 1.0
_RECOVERY_ACTION_FIELD = 230
_XIDS_PER_READING = 64
# What one lane carries one way, by PCIe generation.
_LANE_GB_PER_SECOND = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_TRY_SIMULATED = "to try Sublet without one, run: sublet up --simulate 4"
_COMPUTE_MODES: dict[int | None, Literal["shared", "prohibited"]] = {
    None: "shared",
    pynvml.NVML_COMPUTEMODE_DEFAULT: "shared",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
}


def _if_supported(call: Callable[..., Any], *arguments: object) -> Any:
    """Call NVML. Returns None if the hardware or driver lacks the reading; other errors raise `Unreadable`."""
    tries = 4
    while True:
        try:
            return call(*arguments)
        except pynvml.NVMLError as error:
            if error.value in _UNSUPPORTED:
                return None
            tries -= 1
            # A process list can outgrow the buffer that was sized for it a moment ago.
            if error.value != pynvml.NVML_ERROR_INSUFFICIENT_SIZE or not tries:
                kind = Lost if error.value == pynvml.NVML_ERROR_GPU_IS_LOST else Unreadable
                raise kind(f"the driver says: {error}") from None


def _best_effort(name: str, *arguments: object) -> Any:
    """Take a reading that lending can do without, or None. It may need root, or be newer than this nvidia-ml-py."""
    try:
        return _if_supported(getattr(pynvml, name), *arguments) if hasattr(pynvml, name) else None
    except Lost:
        raise
    except Unreadable:
        return None


def _listen_for_xids(handle: object) -> object | None:
    """Start to collect a GPU's Xid errors, if the driver can. Earlier ones are never delivered."""
    supported = _best_effort("nvmlDeviceGetSupportedEventTypes", handle) or 0
    if not supported & pynvml.nvmlEventTypeXidCriticalError:
        return None
    events: object | None = _best_effort("nvmlEventSetCreate")
    try:
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
    except pynvml.NVMLError:
        _best_effort("nvmlEventSetFree", events)
        return None
    return events


def _xids(events: object) -> Iterator[int]:
    for _ in range(_XIDS_PER_READING):
        if (event := _best_effort("nvmlEventSetWait_v2", events, 0)) is None:  # a timeout is the usual answer
            return
        yield event.eventData


def _sram_threshold_exceeded(handle: object) -> bool | None:
    if not hasattr(pynvml, "c_nvmlEccSramErrorStatus_v1_t"):
        return None
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    answered = _best_effort("nvmlDeviceGetSramEccErrorStatus", handle, byref(status)) is not None
    return bool(status.bThresholdExceeded) if answered else None


def _either(new: str, old: str, *arguments: object) -> Any:
    reading = _best_effort(new, *arguments)
    return _best_effort(old, *arguments) if reading is None else reading


def _clock_reasons(handle: object) -> Any:
    return _either(
        "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons", handle
    )


def _vitals(handle: object, events: object | None) -> Vitals:
    def errors(counter: int) -> Any:
        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        return _best_effort("nvmlDeviceGetTotalEccErrors", handle, uncorrected, counter)

    # Before Ampere, GPUs retire bad pages instead of remapping rows.
    rows = _best_effort("nvmlDeviceGetRemappedRows", handle)
    pending = rows[2] if rows else _best_effort("nvmlDeviceGetRetiredPagesPendingStatus", handle)
    fields = _best_effort("nvmlDeviceGetFieldValues", handle, [_RECOVERY_ACTION_FIELD])
    has_action = fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS
    return Vitals(
        ecc_volatile=errors(pynvml.NVML_VOLATILE_ECC),
        ecc_lifetime=errors(pynvml.NVML_AGGREGATE_ECC),
        # Read after the counts, so that an error is never seen before the Xid that says it was contained.
        xids=None if events is None else tuple(_xids(events)),
        remap_pending=None if pending is None else bool(pending),
        remap_failed=bool(rows[3]) if rows else None,
        sram_threshold_exceeded=_sram_threshold_exceeded(handle),
        recovery_action=fields[0].value.uiVal if has_action else None,
        temperature_c=_either(
            "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature", handle, pynvml.NVML_TEMPERATURE_GPU
        ),
        clock_reasons=_clock_reasons(handle),
    )


def _clock(handle: object) -> tuple[int | None, int | None]:
    return _best_effort("nvmlDeviceGetClockInfo", handle, pynvml.NVML_CLOCK_SM), _clock_reasons(handle)


def _pcie_gb_per_second(handle: object) -> float | None:
    """An idle link drops to a lower generation, so this takes the highest. Its lanes are those that it has now."""
    lane = _LANE_GB_PER_SECOND.get(_best_effort("nvmlDeviceGetMaxPcieLinkGeneration", handle))
    lanes: int | None = _best_effort("nvmlDeviceGetCurrPcieLinkWidth", handle)
    return lane * lanes if lane and lanes else None


def listed_pids(uuid: str) -> set[int]:
    pynvml.nvmlInit()
    return {process.pid for process in _processes(pynvml.nvmlDeviceGetHandleByUUID(uuid)) or ()}


def pulse_devices(uuids: Iterable[str], cupy_version: str) -> Iterator[PulseDevice]:
    pynvml.nvmlInit()
    for uuid in uuids:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        pci = _best_effort("nvmlDeviceGetPciInfo_v3", handle)
        milliwatts = _best_effort("nvmlDeviceGetEnforcedPowerLimit", handle)
        virtualization = _best_effort("nvmlDeviceGetVirtualizationMode", handle)
        conditions = Conditions(
            model=_best_effort("nvmlDeviceGetName", handle),
            driver=_best_effort("nvmlSystemGetDriverVersion"),
            cupy=cupy_version,
            max_sm_clock_mhz=_best_effort("nvmlDeviceGetMaxClockInfo", handle, pynvml.NVML_CLOCK_SM),
            power_limit_watts=milliwatts and milliwatts / 1000,
            shared=virtualization == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
        )
        cores, link = _best_effort("nvmlDeviceGetNumGpuCores", handle), _pcie_gb_per_second(handle)
        yield PulseDevice(uuid, pci.busId if pci else None, conditions, partial(_clock, handle), cores, link)


def _processes(handle: object) -> tuple[Process, ...] | None:
    """A GPU's processes of all three kinds. The calls without `_v3` raise an error that is no NVMLError."""
    compute = _if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    if compute is None:
        return None
    lists: list[tuple[Literal["graphics", "compute", "mps"], Any]] = [
        ("graphics", _if_supported(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle)),
        ("compute", compute),
        ("mps", _if_supported(pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, handle)),
    ]
    by_pid = {
        entry.pid: Process(pid=entry.pid, memory_bytes=entry.usedGpuMemory, kind=kind)
        for kind, entries in lists
        for entry in entries or ()
    }
    return tuple(by_pid.values())


def in_private_pid_namespace() -> bool:
    return os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE


def _with_utilization(handle: object, listed: tuple[Process, ...]) -> tuple[Process, ...]:
    def recent() -> Any:
        try:
            return pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - _RECENT_SECONDS) * 1e6))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_FOUND:  # no kernel has run
                return []
            raise

    if (found := _if_supported(recent)) is None:
        return listed
    # Some drivers give these PIDs from another PID namespace, so work by an unlisted PID could be any process's.
    pids = {process.pid for process in listed}
    unlisted = max((it.smUtil for it in found if it.pid not in pids and processes.exists(it.pid)), default=0)
    return tuple(
        replace(p, utilization_pct=max([unlisted, *(it.smUtil for it in found if it.pid == p.pid)]))
        for p in listed
    )


class Nvml:
    def __init__(self) -> None:
        self._handles: dict[int, object] = {}
        self._events: dict[int, object | None] = {}
        self._private_pids = in_private_pid_namespace()
        self._detached = False

    def detach(self) -> None:
        if not self._detached:
            for events in self._events.values():
                if events is not None:
                    _best_effort("nvmlEventSetFree", events)
            self._handles, self._events, self._detached = {}, {}, True
            _if_supported(pynvml.nvmlShutdown)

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
        if self._detached:
            _if_supported(pynvml.nvmlInitWithFlags, pynvml.NVML_INIT_FLAG_NO_ATTACH)
            self._detached = False
        handle = _if_supported(pynvml.nvmlDeviceGetHandleByIndex, index)
        uuid = None if handle is None else _if_supported(pynvml.nvmlDeviceGetUUID, handle)
        if uuid is None:
            raise Unreadable("the driver gives no UUID for it")
        self._handles[index] = handle
        pci = _if_supported(pynvml.nvmlDeviceGetPciInfo_v3, handle)
        return Identity(
            uuid=uuid,
            model=_if_supported(pynvml.nvmlDeviceGetName, handle),
            minor_number=_if_supported(pynvml.nvmlDeviceGetMinorNumber, handle),
            pci_bus_id=pci.busId if pci else None,
            serial=_best_effort("nvmlDeviceGetSerial", handle),
            vbios=_best_effort("nvmlDeviceGetVbiosVersion", handle),
        )

    def vitals(self, index: int) -> Vitals:
        handle = self._handles[index]
        if self._events.get(index) is None:  # try again, since a failure such as EMFILE can pass
            self._events[index] = _listen_for_xids(handle)
        return _vitals(handle, self._events[index])

    def sample(self, index: int, per_process: bool, last: Listings | None = None) -> Sample:
        handle = self._handles[index]
        mig = _if_supported(pynvml.nvmlDeviceGetMigMode, handle)
        mig_on = mig is not None and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        memory = listed = utilization = None
        if not mig_on:
            # Version 1 counts the driver's own reservation as used, so an empty GPU would look taken.
            memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
            # Memory first: a process that arrives between the two calls is then listed, not unexplained.
            used, list_now = memory.used if memory else None, partial(_processes, handle)
            listed = last.processes(used, time.monotonic(), list_now) if last else list_now()
            if listed and per_process:
                listed = _with_utilization(handle, listed)
            utilization = _if_supported(pynvml.nvmlDeviceGetUtilizationRates, handle)
        compute_mode = _if_supported(pynvml.nvmlDeviceGetComputeMode, handle)
        return Sample(
            processes=listed,
            utilization_pct=utilization.gpu if utilization else None,
            memory_total_bytes=memory.total if memory else None,
            memory_used_bytes=memory.used if memory else None,
            memory_free_bytes=memory.free if memory else None,
            mig=mig_on,
            compute_mode=_COMPUTE_MODES.get(compute_mode, "exclusive"),
            private_pids=self._private_pids,
        )
