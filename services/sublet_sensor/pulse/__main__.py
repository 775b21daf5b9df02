"""The process that `StartPulse.command` starts. It measures the GPUs named there, and prints `protocol` lines."""

import os
import signal
import sys
from collections.abc import Callable, Iterator

import msgspec

from sublet.contracts.base import encode
from sublet.contracts.sensor_link import StartPulse
from sublet_sensor.pulse.protocol import Line, Trouble


def _real(request: StartPulse, progress: Callable[[], None]) -> Iterator[Line]:
    from sublet_sensor.drivers import nvml
    from sublet_sensor.pulse import cuda_start

    usable = []
    for tried in cuda_start.try_each(request.gpus, request.timeout_seconds):
        yield tried
        usable += [] if tried.problem else [tried.uuid]
    if not usable:
        return
    # TF32 would be faster, but the published limits are for FP32.
    os.environ.update(CUDA_VISIBLE_DEVICES=",".join(usable), CUPY_TF32="0", NVIDIA_TF32_OVERRIDE="0")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        import cupy
    except ImportError as error:
        problem = f"CuPy does not load ({' '.join(str(error).split())[:200]})"
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            problem = "CuPy is not installed"
        yield Trouble(None, f"{problem}; install Sublet with its extra cuda12 or cuda13", blameless=True)
        return
    from sublet_sensor.pulse import workload

    devices = list(nvml.pulse_devices(usable, cupy.__version__))
    yield from workload.pulse(devices, request.runs, request.copies, progress)


def main() -> None:
    request = msgspec.json.decode(sys.argv[1], type=StartPulse)

    def progress() -> None:
        """Restart the timeout. A call that hangs in the driver never returns to Python, so the kernel ends us."""
        signal.alarm(request.timeout_seconds)

    progress()
    if request.simulated:
        from sublet_sensor.pulse import simulated

        lines = simulated.pulse(request.gpus, request.runs, request.copies)
    else:
        lines = _real(request, progress)
    for line in lines:
        sys.stdout.buffer.write(b"\n" + encode(line) + b"\n")
        sys.stdout.flush()
        progress()


main()
