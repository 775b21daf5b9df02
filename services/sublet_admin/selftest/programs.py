"""The self-test's guest and owner: ordinary CUDA programs, which know nothing of claims.

Arguments: `real` or `simulated`, the program's name, and its sizes in bytes. Each prints one line of JSON.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from sublet.errors import SubletError
from sublet_admin.selftest.devices import Cuda, Device, SimulatedCuda

# Left free, since a context's own size varies a little from one process to the next.
_MARGIN_BYTES = 256 * 2**20
_WARM_UP_SECONDS = 1.0
_PRODUCTS = 20


def command(simulated: bool, name: str, *sizes: int) -> tuple[str, ...]:
    return (
        sys.executable,
        "-P",
        "-m",
        __spec__.name,
        "simulated" if simulated else "real",
        name,
        *map(str, sizes),
    )


def _say(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


def _opened(start: Callable[[], Device]) -> Device:
    if not (device := start()).open():
        raise SubletError("there is no room on the GPU for a context")
    return device


def fill(start: Callable[[], Device], most_bytes: int = 2**62, pinned_bytes: int = 0) -> None:
    """Take the GPU's memory, and keep it until killed."""
    device = _opened(start)
    if not device.allocate(size := min(device.free_bytes() - _MARGIN_BYTES, most_bytes)):
        raise SubletError(f"cannot allocate {size} bytes that the driver says are free")
    if pinned_bytes:
        device.pin(pinned_bytes)
    _say(filled_bytes=size)
    signal.pause()


def own(start: Callable[[], Device], size_bytes: int) -> None:
    """Allocate at once, as a trainer that was never changed would."""
    began = time.perf_counter()
    device = start()
    started = time.perf_counter()
    _say(allocated=device.open() and device.allocate(size_bytes), start_seconds=started - began)


def time_products(start: Callable[[], Device]) -> None:
    """Print the times of some products, cold and then warm. Then do so again for each line of input."""
    device = _opened(start)
    cold = [device.multiply() for _ in range(_PRODUCTS)]
    warm_at = time.monotonic() + _WARM_UP_SECONDS
    while time.monotonic() < warm_at:
        device.multiply()
    _say(cold=cold, warm=[device.multiply() for _ in range(_PRODUCTS)])
    for _ in sys.stdin:
        _say(warm=[device.multiply() for _ in range(_PRODUCTS)])


def compute(start: Callable[[], Device]) -> None:
    """Run kernels until killed."""
    device = _opened(start)
    _say(seconds=device.multiply())
    while True:
        device.multiply()


def list_new_files(start: Callable[[], Device]) -> None:
    """Print the files that making a context opens and keeps. One of them could be a more exact place for a hold."""

    def files() -> set[str]:
        with open("/proc/self/maps") as maps:
            found = {line[line.index("/") :].strip() for line in maps if "/" in line}
        for name in os.listdir("/proc/self/fd"):
            with suppress(FileNotFoundError):
                found.add(os.readlink(f"/proc/self/fd/{name}"))
        return set(filter(os.path.isfile, found))

    device = start()
    before = files()
    device.open()
    _say(files=sorted(files() - before))


if __name__ == "__main__":
    kind, name, *sizes = sys.argv[1:]
    programs: list[Callable[..., None]] = [fill, own, time_products, compute, list_new_files]
    try:
        next(it for it in programs if it.__name__ == name)(
            SimulatedCuda if kind == "simulated" else Cuda, *map(int, sizes)
        )
    except SubletError as error:
        _say(error=str(error))
        sys.exit(1)
