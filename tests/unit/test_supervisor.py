"""The supervisor, with a real service and no broker."""

import asyncio

import pytest

from sublet.config.schema import Config
from sublet.daemon.main import StartupMessage
from sublet_supervisor.supervisor import SubletService


@pytest.mark.parametrize("turns", range(1, 12))
async def test_a_service_can_be_stopped_at_any_step_of_its_start(tmp_path, turns):
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, details: errors.append(details))
    startup = StartupMessage(config=Config(), credentials=None, supervisor_id="test")
    service = SubletService("gateway", startup, tmp_path / "gateway.log", 0)
    start = asyncio.create_task(service.start())
    for _ in range(turns):
        await asyncio.sleep(0)
    start.cancel()
    await asyncio.wait([start])
    await service.stop()
    await service.log_written()
    assert (start.cancelled(), errors) == (True, [])
