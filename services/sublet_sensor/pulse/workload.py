"""The pulse's work, in CuPy.

Inputs are made in NumPy, so nothing is compiled at run time, and hold small whole numbers, so that the
product is exact in FP32 and can be checked.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, permutations
from typing import Any

import cupy
import numpy

from sublet.contracts.health import Copy, Run
from sublet_sensor.drivers.interface import PulseDevice
from sublet_sensor.pulse.protocol import Began, Copied, Copying, Line, Measured, Trouble

SIZE = 2048
PASSES = 5
COPY_BYTES = 100 * 2**20
_WARM_UP_MS = 500
_PASS_MS = 25
_MAX_PRODUCTS_PER_PASS = 150
_COPY_TRIES = 3
_PEER_ACCESS_ALREADY_ENABLED = 704


class _Products:
    """Matrix products on the current device."""

    def __init__(self, size: int) -> None:
        random = numpy.random.default_rng(0)
        a, b = (random.integers(-4, 5, (size, size)).astype(numpy.float32) for _ in range(2))
        # C = AB exactly when Cx = A(Bx), but for a chance of 1 in 65,536. That takes no product on the host.
        self._probe = random.integers(1, 2**16, size).astype(numpy.float64)
        self._expected = a @ (b @ self._probe)
        self._a, self._b = cupy.asarray(a), cupy.asarray(b)
        self._out = cupy.empty((size, size), dtype=numpy.float32)

    def time(self, products: int, passes: int, meanwhile: Callable[[], object] = lambda: None) -> list[float]:
        """Run `passes` passes of `products` products, and return each pass's milliseconds per product.

        One untimed pass goes first, and all are queued before any is waited for. So the GPU has work queued
        while the host is busy elsewhere, and a pause of the host is not mistaken for a pause of the GPU.
        """
        marks = [cupy.cuda.Event() for _ in range(passes + 1)]
        for mark in marks:
            for _ in range(products):
                cupy.dot(self._a, self._b, out=self._out)
            mark.record()
        meanwhile()
        marks[-1].synchronize()
        return [cupy.cuda.get_elapsed_time(start, end) / products for start, end in pairwise(marks)]

    def correct(self) -> bool:
        return bool(numpy.array_equal(cupy.asnumpy(self._out) @ self._probe, self._expected))


def _pci_address(text: str) -> tuple[int, ...]:
    """A PCI address as numbers, since CUDA and NVML pad the domain differently."""
    return tuple(int(part, 16) for part in text.replace(".", ":").split(":"))


def _runs(work: _Products, device: PulseDevice, count: int, progress: Callable[[], None]) -> Iterator[Run]:
    products, spent_ms = 1, 0.0
    while spent_ms < _WARM_UP_MS:
        (ms,) = work.time(products, 1)
        spent_ms += 2 * products * ms
        products = min(math.ceil(_PASS_MS / ms), _MAX_PRODUCTS_PER_PASS)
    clocks: list[tuple[int | None, int | None]] = []
    for _ in range(count):
        progress()
        passes_ms = work.time(products, PASSES, lambda: clocks.append(device.clock()))
        mhz, reasons = clocks[-1]
        yield Run(
            passes_ms=tuple(passes_ms),
            products=products,
            sm_clock_mhz=mhz,
            correct=work.correct(),
            clock_reasons=reasons,
            # A core does one multiplication and addition in each cycle.
            ideal_ms=SIZE**3 / (device.cores * mhz * 1000) if device.cores and mhz else None,
        )


def _allow_peer(own: int, other: int) -> bool:
    """Let one GPU reach another directly, and return whether it can. If not, a copy goes through the host."""
    if not cupy.cuda.runtime.deviceCanAccessPeer(own, other):
        return False
    with cupy.cuda.Device(own):
        try:
            cupy.cuda.runtime.deviceEnablePeerAccess(other)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            return bool(error.status == _PEER_ACCESS_ALREADY_ENABLED)
    return True


def _copy(source: int, target: int, data: Any) -> tuple[float, bool, bool]:
    """Copy between two GPUs. Returns the best speed in GB/s, whether it went directly, and whether it was intact."""
    direct = all([_allow_peer(source, target), _allow_peer(target, source)])
    with cupy.cuda.Device(target):
        received = cupy.asarray(numpy.zeros_like(data))
    with cupy.cuda.Device(source):
        sent = cupy.asarray(data)
    seconds = []
    for _ in range(_COPY_TRIES + 1):  # the first waits for the uploads, and sets up the path
        began = time.perf_counter()
        with cupy.cuda.Device(source):
            cupy.cuda.runtime.memcpyPeer(received.data.ptr, target, sent.data.ptr, source, data.nbytes)
        for device in (source, target):  # the call returns before the copy ends
            cupy.cuda.Device(device).synchronize()
        seconds.append(time.perf_counter() - began)
    with cupy.cuda.Device(target):
        intact = bool(numpy.array_equal(cupy.asnumpy(received), data))
    return data.nbytes / min(seconds[1:]) / 1e9, direct, intact


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:300]


def pulse(
    devices: Sequence[PulseDevice], runs: int, copies: bool, progress: Callable[[], None]
) -> Iterator[Line]:
    """Measure `devices`, which are in the order of CUDA_VISIBLE_DEVICES. Calls `progress` before each run."""
    sound = []
    for number, device in enumerate(devices):
        began = False
        try:
            with cupy.cuda.Device(number) as current:
                if device.pci_bus_id and _pci_address(current.pci_bus_id) != _pci_address(device.pci_bus_id):
                    where = f"{current.pci_bus_id}, not {device.pci_bus_id}"
                    raise LookupError(f"CUDA's device {number} is at {where}")
                work = _Products(SIZE)
                work.time(1, 1)  # loads cuBLAS
                began = True
                yield Began(device.uuid, device.conditions)
                yield Measured(device.uuid, tuple(_runs(work, device, runs, progress)))
            sound.append(number)
        except Exception as error:
            yield Trouble(device.uuid, _text(error), blameless=not began or isinstance(error, MemoryError))
            if began:  # after an error under load, CUDA refuses all further work in this process
                return
    if not copies or len(sound) < 2:
        return
    data = numpy.random.default_rng(0).integers(1, 2**63, COPY_BYTES // 8)
    for source, target in permutations(sound, 2):
        ends = devices[source].uuid, devices[target].uuid
        yield Copying(*ends)
        try:
            speed, direct, intact = _copy(source, target, data)
        except MemoryError as error:
            yield Trouble(None, _text(error), blameless=True)
            return
        except Exception:
            yield Copied(Copy(source=ends[0], target=ends[1], gb_per_second=None))
            return
        link = min(devices[end].pcie_gb_per_second or 0 for end in (source, target))
        yield Copied(
            Copy(
                source=ends[0],
                target=ends[1],
                gb_per_second=speed,
                peer_access=direct,
                intact=intact,
                pcie_gb_per_second=link or None,
            )
        )
