"""As much of CuPy as the pulse uses, on NumPy and the stand-in driver.

Each device has a clock of its own, which a product moves on by the GPU's file "product_ms". Its file
"pulse" may say "hang", "error", "wrong" or "bad_copy". "copy_seconds" is what a copy to it takes, and
"peer_access" may be 0. Every call is added to the driver's file "calls".
"""

import fcntl
import functools
import json
import os
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy

__version__ = "stand-in"

_root = Path(os.environ["STAND_IN_NVML"])
_by_uuid = {(it / "uuid").read_text(): it for it in _root.glob("gpu*")}
_gpus = [_by_uuid[uuid] for uuid in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
_current, _clocks, _products, _arrays, _peers, _seen = [0], {}, {}, {}, set(), set()


def _recorded(name):
    def wrap(function):
        @functools.wraps(function)
        def call(*arguments, **keywords):
            if (line := json.dumps([name, len(arguments), sorted(keywords)])) not in _seen:
                _seen.add(line)
                with open(_root / "calls", "a") as calls:
                    print(line, file=calls)
            return function(*arguments, **keywords)

        return call

    return wrap


@functools.cache
def _setting(device, name, default=""):
    file = _gpus[device] / name
    return file.read_text() if file.exists() else default


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status


class _Array:
    """An array on a device. Its values are computed only when the host asks for them."""

    def __init__(self, make):
        self.make, self.device, self.data = make, _current[-1], SimpleNamespace(ptr=id(self))
        _arrays[self.data.ptr] = self


@_recorded("asarray")
def asarray(array):
    return _Array(lambda: array)


@_recorded("empty")
def empty(shape, dtype):
    return _Array(lambda: numpy.full(shape, numpy.nan, dtype))


@_recorded("asnumpy")
def asnumpy(array):
    assert array.device == _current[-1]
    return array.make()


@_recorded("dot")
def dot(a, b, out):
    device = _current[-1]
    assert a.device == b.device == out.device == device
    count = _products[device] = _products.get(device, 0) + 1
    trouble = _setting(device, "pulse") if count > 10 else ""
    if trouble == "hang":
        time.sleep(170)
    if trouble == "error":
        raise CUDARuntimeError(700)
    # The first products are slow, as they are while cuBLAS loads and the clock rises.
    _clocks[device] += float(_setting(device, "product_ms", "0.4")) * (1 + 3 * (count < 100)) + 900 * (
        count == 1
    )
    if getattr(out, "of", None) != (a, b, trouble):
        out.of, out.make = (
            (a, b, trouble),
            functools.cache(lambda: _spoiled(_product(a.make(), b.make()), trouble == "wrong")),
        )


def _product(a, b):
    """Every pulse multiplies the same matrices, which takes a second, so the tests of a run share the product."""
    file = Path(os.environ["STAND_IN_PRODUCTS"], f"{zlib.crc32(a)}-{zlib.crc32(b)}.npy")
    if not file.exists():
        numpy.save(draft := file.with_stem(f"draft-{os.getpid()}"), a @ b)
        draft.rename(file)
    return numpy.load(file, mmap_mode="r")


def _spoiled(array, spoil):
    if spoil:
        array = array.copy()
        array.flat[array.size // 3] += 1
    return array


class Device:
    @_recorded("cuda.Device")
    def __init__(self, number):
        self._number = number

    @_recorded("cuda.Device.__enter__")
    def __enter__(self):
        if self._number not in _clocks:  # a context is made, and the driver lists the process
            _clocks[self._number] = 0.0
            context = os.open(_gpus[self._number] / f"compute/{os.getpid()}_500", os.O_CREAT | os.O_WRONLY)
            fcntl.flock(context, fcntl.LOCK_EX)
        _current.append(self._number)
        return self

    def __exit__(self, *_):
        _current.pop()

    @property
    @_recorded("cuda.Device.pci_bus_id")
    def pci_bus_id(self):
        return _setting(self._number, "cuda_pci", _setting(self._number, "pci")[4:])

    @_recorded("cuda.Device.synchronize")
    def synchronize(self):
        time.sleep(0.001)


class Event:
    @_recorded("cuda.Event")
    def __init__(self):
        self.at, self.done = None, False

    @_recorded("cuda.Event.record")
    def record(self):
        self.at = _clocks[_current[-1]]

    @_recorded("cuda.Event.synchronize")
    def synchronize(self):
        _clocks["waited"] = self.at


@_recorded("cuda.get_elapsed_time")
def _elapsed(start, end):
    assert start.at <= end.at <= _clocks["waited"], "cudaErrorNotReady"
    return end.at - start.at


@_recorded("cuda.runtime.deviceEnablePeerAccess")
def _enable(peer):
    if (_current[-1], peer) in _peers:
        raise CUDARuntimeError(704)
    _peers.add((_current[-1], peer))


@_recorded("cuda.runtime.memcpyPeer")
def _copy(to, to_device, source, source_device, size):
    assert (_arrays[to].device, _arrays[source].device) == (to_device, source_device)
    data = _arrays[source].make()
    assert size == data.nbytes
    time.sleep(float(_setting(to_device, "copy_seconds", "0")))
    _arrays[to].make = lambda: _spoiled(data, _setting(to_device, "pulse") == "bad_copy")


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    get_elapsed_time=_elapsed,
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        deviceCanAccessPeer=_recorded("cuda.runtime.deviceCanAccessPeer")(
            lambda device, peer: int(_setting(device, "peer_access", "1"))
        ),
        deviceEnablePeerAccess=_enable,
        memcpyPeer=_copy,
    ),
)
