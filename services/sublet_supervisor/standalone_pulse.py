"""`sublet pulse` with no cluster: a sensor and an executor in a scratch folder, for as long as one pulse takes."""

import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sublet import console
from sublet.client import local_sensor
from sublet.config import load
from sublet.config.schema import Config
from sublet.contracts.gpus import Gpu
from sublet.contracts.health import Pulse
from sublet.contracts.health_api import GetHealth
from sublet.daemon.main import StartupMessage
from sublet.errors import SubletError
from sublet.host.event_loop import first_of
from sublet.units import format_duration
from sublet_supervisor.supervisor import SubletService, Supervisor


async def _let_cool(config: Config, gpus: Sequence[int]) -> None:
    """Wait until each hot GPU has cooled or has a fault. Heat is a fault only if it outlasts the cool-down."""

    def still_cooling(gpu: Gpu) -> bool:
        checked = config.health.check_temperature and (not gpus or gpu.index in gpus)
        hot = (gpu.health.temperature_c or 0) > config.health.idle_temp_max
        return checked and hot and gpu.idle_seconds is not None and not gpu.health.faults

    line = console.StatusLine()
    while True:
        found = await asyncio.to_thread(local_sensor.ask, config.node.directory, GetHealth())
        if hot := next(filter(still_cooling, found.gpus), None):
            limit = format_duration(config.health.cool_down)
            line.set(
                f"GPU {hot.index} is at {hot.health.temperature_c} °C; waiting up to {limit} for it to cool"
            )
        elif found.checked and not any("executor" in gpu.reason for gpu in found.gpus):
            line.clear()
            return
        await asyncio.sleep(0.05)


async def _fail_on_exit(service: SubletService) -> None:
    assert service.process
    await service.process.wait()
    raise SubletError(f"the {service.name} exited before the pulse began; run sublet pulse again")


async def run(file: Path | None, simulate: int | None, gpus: Sequence[int], runs: int | None) -> Pulse:
    with tempfile.TemporaryDirectory(prefix="sublet-pulse-") as folder:
        flags = {
            "node.simulate": simulate,
            "node.containment": "subreaper",
            "metrics_host": "127.0.0.1",
            "health.mode": "enforce",
            **dict.fromkeys(["node.directory", "health.directory"], folder),
            **dict.fromkeys(["harvest.allow_exec", "health.pulse", "health.require_pulse"], False),
            **dict.fromkeys(["ports.sensor", "ports.executor"], 0),
        }
        # In a container the owner's processes cannot be seen, but their memory still shows.
        defaults = {"harvest.lend_in_pid_namespace": True}
        config = load.load(file, defaults=defaults, flags=flags, say=console.note)
        startup = StartupMessage(config=config.for_services(), credentials=None, supervisor_id="pulse")
        services = [
            SubletService(name, startup, Path(folder, f"{name}.log"), 0) for name in ("sensor", "executor")
        ]
        try:
            await Supervisor().start(*services)
            await first_of(_let_cool(config, gpus), *map(_fail_on_exit, services))
            return await local_sensor.pulse_here(folder, gpus, runs)
        finally:
            for service in reversed(services):
                await service.stop()
                await service.log_written()
