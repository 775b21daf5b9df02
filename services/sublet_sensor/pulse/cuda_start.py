"""Checks that a guest could work on each GPU: that CUDA starts there, and that the driver lists the process.

It asks the driver's own library, so it needs no CuPy. Each GPU gets a process of its own, because one bad
GPU makes `cuInit` fail for all that a process can see.
"""

import ctypes
import os
import signal
from collections.abc import Iterator, Sequence

from sublet_sensor.drivers import nvml
from sublet_sensor.pulse.protocol import Tried

# The pulse as a whole must outlive a process that hangs, to report it.
_SHARE_OF_TIMEOUT = 0.8
_SYSTEM_NOT_READY = 802
_CANNOT_START = "CUDA cannot start on it"
_UNLISTED = (
    "the driver does not list Sublet's processes under their own PIDs, so a guest would be taken for the owner; "
    "use the host's PID namespace (docker run --pid=host), or driver 535.183 or later without gVisor"
)


class _CudaError(Exception): ...


def _call(cuda: ctypes.CDLL, function: str, *arguments: object) -> None:
    if code := getattr(cuda, function)(*arguments):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(code, ctypes.byref(name))
        fix = "start nvidia-fabricmanager" if code == _SYSTEM_NOT_READY else "check nvidia-smi and dmesg"
        raise _CudaError(f"{function} gave {(name.value or b'error').decode()} ({code}); {fix}")


def _problem(uuid: str) -> str | None:
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return f"{_CANNOT_START}: libcuda.so.1 does not load; install the whole of NVIDIA's driver"
    device, context = ctypes.c_int(), ctypes.c_void_p()
    try:
        _call(cuda, "cuInit", 0)
        _call(cuda, "cuDeviceGet", ctypes.byref(device), 0)
        _call(cuda, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    except _CudaError as error:
        return f"{_CANNOT_START}: {error}"
    try:
        return None if os.getpid() in nvml.listed_pids(uuid) else _UNLISTED
    finally:
        cuda.cuDevicePrimaryCtxRelease_v2(device)


def _fork(uuid: str, seconds: float) -> tuple[int, int]:
    """Start one GPU's process. Returns its PID, and a pipe that gives the problem, if there is one."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return pid, reader
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        os.write(writer, (_problem(uuid) or "").encode())
    except Exception as error:
        os.write(writer, f"the check that CUDA starts on it failed: {error!r}"[:300].encode())
    finally:
        os._exit(0)


def try_each(uuids: Sequence[str], timeout_seconds: int) -> Iterator[Tried]:
    """Call this before the process has used CUDA or NVML, which do not survive a fork."""
    seconds = timeout_seconds * _SHARE_OF_TIMEOUT
    for uuid, (pid, reader) in [(uuid, _fork(uuid, seconds)) for uuid in uuids]:
        with open(reader) as pipe:
            problem = pipe.read()
        if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            how = f"it hung for {seconds:g} s" if code == -signal.SIGALRM else f"it died of signal {-code}"
            problem = f"{_CANNOT_START}: {how}; check nvidia-smi and dmesg"
        yield Tried(uuid, problem or None)
