"""What the self-test's programs do with a GPU, through NVIDIA's driver API or on a simulated one."""

import ctypes
import mmap
import time
from typing import Protocol

from sublet import simulated
from sublet.errors import SubletError
from sublet_sensor.drivers.simulated import memory_in_use

_OUT_OF_MEMORY = 2
_SIDE = 2048
_BLOCK_SIDE = 16
# The plainest product of a 2048 by 2048 matrix of floats with itself. The driver compiles it, so no toolkit is needed.
KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry multiply(.param .u64 input, .param .u64 output) {
    .reg .pred more;
    .reg .f32 sum, left, right;
    .reg .u32 row, column, block, thread, k;
    .reg .u64 matrix, along, down, result;
    mov.u32 block, %ctaid.y; mov.u32 thread, %tid.y; mad.lo.u32 row, block, 16, thread;
    mov.u32 block, %ctaid.x; mov.u32 thread, %tid.x; mad.lo.u32 column, block, 16, thread;
    ld.param.u64 matrix, [input];
    mad.wide.u32 along, row, 8192, matrix;
    mad.wide.u32 down, column, 4, matrix;
    mov.f32 sum, 0f00000000;
    mov.u32 k, 0;
next:
    ld.global.f32 left, [along];
    ld.global.f32 right, [down];
    fma.rn.f32 sum, left, right, sum;
    add.u64 along, along, 4;
    add.u64 down, down, 8192;
    add.u32 k, k, 1;
    setp.lt.u32 more, k, 2048;
    @more bra next;
    ld.param.u64 result, [output];
    mad.wide.u32 result, row, 8192, result;
    mad.wide.u32 result, column, 4, result;
    st.global.f32 [result], sum;
    ret;
}
"""


class Device(Protocol):
    """The first visible GPU. Making one starts CUDA."""

    def open(self) -> bool:
        """Make a context. Returns False if there is no room for one."""

    def free_bytes(self) -> int: ...

    def allocate(self, size_bytes: int) -> bool:
        """Returns False if there is no room."""

    def pin(self, size_bytes: int) -> None:
        """Allocate page-locked host memory, which makes a process slower to die."""

    def multiply(self) -> float:
        """Multiply two matrices, and return the seconds that it took."""


class Cuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise SubletError(f"cannot load NVIDIA's library: {error}") from None
        self._kernel = ctypes.c_void_p()
        self._matrices = ctypes.c_uint64(), ctypes.c_uint64()
        self._call("cuInit", 0)

    def _call(self, name: str, *arguments: object, may_lack_room: bool = False) -> bool:
        code = getattr(self._library, name)(*arguments)
        if code and not (may_lack_room and code == _OUT_OF_MEMORY):
            text = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(text))
            raise SubletError(f"{name} failed with {(text.value or b'an unknown error').decode()} ({code})")
        return not code

    def open(self) -> bool:
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuDeviceGet", ctypes.byref(device), 0)
        retained = self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device, may_lack_room=True)
        return retained and self._call("cuCtxSetCurrent", context)

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def allocate(self, size_bytes: int) -> bool:
        address = ctypes.c_uint64()
        return self._call(
            "cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size_bytes), may_lack_room=True
        )

    def pin(self, size_bytes: int) -> None:
        self._call("cuMemAllocHost_v2", ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size_bytes))

    def multiply(self) -> float:
        if not self._kernel:
            module = ctypes.c_void_p()
            self._call("cuModuleLoadData", ctypes.byref(module), KERNEL)
            self._call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"multiply")
            for matrix in self._matrices:
                self._call("cuMemAlloc_v2", ctypes.byref(matrix), ctypes.c_size_t(4 * _SIDE**2))
                self._call("cuMemsetD32_v2", matrix, 0, ctypes.c_size_t(_SIDE**2))
            self._call("cuCtxSynchronize")
        parameters = (ctypes.c_void_p * 2)(*map(ctypes.addressof, self._matrices))
        grid, block = (_SIDE // _BLOCK_SIDE,) * 2, (_BLOCK_SIDE,) * 2
        began = time.perf_counter()
        self._call("cuLaunchKernel", self._kernel, *grid, 1, *block, 1, 0, None, parameters, None)
        self._call("cuCtxSynchronize")
        return time.perf_counter() - began


class SimulatedCuda:
    def __init__(self) -> None:
        self._folder = simulated.visible_folders()[0]
        simulated.start_cuda([self._folder])
        self._computing: list[int] = []
        self._pinned: list[mmap.mmap] = []

    def open(self) -> bool:
        return True

    def free_bytes(self) -> int:
        return simulated.MEMORY_BYTES - memory_in_use(self._folder)

    def allocate(self, size_bytes: int) -> bool:
        return size_bytes <= self.free_bytes() and bool(simulated.occupy(memory_bytes=size_bytes))

    def pin(self, size_bytes: int) -> None:
        self._pinned.append(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))

    def multiply(self) -> float:
        """A small product on the CPU."""
        self._computing = self._computing or simulated.occupy()
        rows, began = [[float(i + j) for j in range(24)] for i in range(24)], time.perf_counter()
        for row in rows:
            for column in rows:
                sum(a * b for a, b in zip(row, column, strict=True))
        return time.perf_counter() - began
