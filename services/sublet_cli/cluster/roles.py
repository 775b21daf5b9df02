"""One role of a fleet, against a broker that runs elsewhere. Logs go to standard error."""

import os
from pathlib import Path

from sublet import config as configuration
from sublet.bus.connection import has_credentials
from sublet.config import Config
from sublet.errors import SubletError
from sublet_cli.cluster.supervisor import SubletService, Supervisor


def _load(file: Path | None, flags: dict[str, object]) -> Config:
    config = configuration.load(file, defaults={"nats.url": os.environ.get("NATS_URL")}, flags=flags)
    if not config.nats.url:
        raise SubletError(
            "there is no broker to join; set nats.url or NATS_URL, or run a whole cluster: sublet up"
        )
    return config


async def _run(config: Config, *names: str) -> None:
    supervisor = Supervisor()
    await supervisor.run(lambda: supervisor.start(*(SubletService(name, config, None) for name in names)))


async def node(file: Path | None, simulate: int | None) -> None:
    config = _load(file, {"node.simulate": simulate})
    if not config.harvest.enabled:
        raise SubletError(
            "Sublet is off; set harvest.enabled to observe, and harvest.allow_exec as well to lend"
        )
    if config.harvest.allow_exec and not has_credentials(config.nats.url or ""):
        raise SubletError(
            "harvest.allow_exec is refused without authentication; give the node's credentials in nats.url"
        )
    await _run(config, "sensor", "executor")


async def scheduler(file: Path | None) -> None:
    await _run(_load(file, {}), "scheduler")
