"""The process that `StartPulse.command` starts. Its GPUs are those in its orders, and its findings are `lines`."""

import os
import signal
import sys
from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from sublet.contracts.base import encode
from sublet.contracts.sensor_link import StartPulse
from sublet_sensor.pulse.protocol import Line, Trouble


def _real(orders: StartPulse, progress: Callable[[], None]) -> Iterator[Line]:
    # TF32 would be faster, and no longer the work that the limits are for.
    os.environ.update(CUDA_VISIBLE_DEVICES=",".join(orders.gpus), CUPY_TF32="0", NVIDIA_TF32_OVERRIDE="0")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        import cupy
    except ImportError as error:
        advice = "install Sublet with its extra cuda12 or cuda13"
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = (
            "CuPy is not installed"
            if missing
            else f"CuPy does not load ({' '.join(str(error).split())[:200]})"
        )
        yield Trouble(None, f"{problem}; {advice}", blameless=True)
        return
    from sublet_sensor.drivers import nvml
    from sublet_sensor.pulse import workload

    devices = []
    for uuid, card in zip(orders.gpus, nvml.cards(orders.gpus), strict=True):
        conditions = replace(card.conditions, cupy=cupy.__version__)
        devices.append(workload.Device(uuid, card.pci_bus_id, conditions, card.sm_clock_mhz))
    yield from workload.pulse(devices, orders.runs, orders.copies, progress)


def main() -> None:
    orders = msgspec.json.decode(sys.argv[1], type=StartPulse)

    def progress() -> None:
        """A call that hangs in the driver never returns to Python, so it is the kernel that ends the process."""
        signal.alarm(orders.timeout_seconds)

    progress()
    if orders.simulated:
        from sublet_sensor.pulse import simulated

        lines = simulated.pulse(orders.gpus, orders.runs, orders.copies)
    else:
        lines = _real(orders, progress)
    for line in lines:
        sys.stdout.buffer.write(b"\n" + encode(line) + b"\n")
        sys.stdout.flush()
        progress()


main()
