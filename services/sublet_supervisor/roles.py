"""Running one role of a fleet, such as a node or a scheduler, in the foreground. Logs go to standard error."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from sublet import console
from sublet.auth import credentials, logins
from sublet.config import load
from sublet.contracts.credentials import BrokerSettings
from sublet.daemon.main import StartupMessage
from sublet.errors import SubletError
from sublet.host.paths import BROKER_FILE
from sublet.host.tcp_listener import OFF
from sublet_supervisor import role_process
from sublet_supervisor.broker import nats_binary
from sublet_supervisor.broker.roster import RosterFollower
from sublet_supervisor.broker.server import Broker
from sublet_supervisor.supervisor import Supervisor


def _load(file: Path | None, flags: dict[str, object]) -> StartupMessage:
    config = load.load(file, defaults={"nats.url": os.environ.get("NATS_URL")}, flags=flags, say=console.note)
    secrets = [config.nats.credentials, config.auth_token_file]
    if file and (config.auth_token or "@" in (config.nats.url or "")):
        secrets.append(str(file.absolute()))
    return StartupMessage(
        config=config.for_services(),
        credentials=credentials.resolve(config.nats.url, config.nats.credentials),
        supervisor_id=os.urandom(8).hex(),
        secret_files=tuple(path for path in secrets if path),
    )


def node(file: Path | None, simulate: int | None) -> None:
    startup = _load(file, {"node.simulate": simulate})
    config = startup.config
    if not config.harvest.enabled and (config.harvest.allow_exec or not config.health.pulse):
        raise SubletError(
            "Sublet is off; set harvest.enabled to observe, and harvest.allow_exec as well to lend; "
            "health.pulse alone only checks the GPUs"
        )
    if config.harvest.allow_exec and not (
        startup.credentials.user if startup.credentials else config.token()
    ):
        raise SubletError(
            "harvest.allow_exec is refused without authentication; "
            "set nats.credentials, or auth_token for a node with no broker"
        )
    wanted = {
        "warden": config.warden.enabled,
        "sensor": True,
        "executor": True,
        "api": config.node.listen != OFF,
    }
    role_process.become([name for name in wanted if wanted[name]], startup)


def warden(file: Path | None) -> None:
    startup = _load(file, {})
    if not startup.config.warden.enabled:
        raise SubletError(
            "the warden is off; set warden.enabled to report, and warden.enforce as well to limit"
        )
    role_process.become(["warden"], startup)


def single_service(name: str, file: Path | None) -> None:
    """Run a role that needs a broker: the scheduler with its storage service, the gateway or the policy service."""
    startup = _load(file, {})
    if not startup.credentials:
        raise SubletError(
            "there is no broker to join; give --config from sublet init, or run everything: sublet up"
        )
    if name == "gateway" and startup.config.gateway.listen == OFF:
        raise SubletError("gateway.listen is off; set it to an address, like 127.0.0.1:9877")
    if name == "policy" and startup.credentials.user != logins.HUB:
        raise SubletError(
            "the policy service needs the scheduler's credentials; give --config from its folder"
        )
    role_process.become([name, "storage"] if name == "scheduler" else [name], startup)


def kube(file: Path | None) -> None:
    if not find_spec("lightkube"):
        raise SubletError(
            "the Kubernetes client is not installed; install Sublet with its extra: sublet[kube]"
        )
    role_process.become(["kube"], _load(file, {}))


async def broker(folder: Path, store: Path, accept_loss: bool) -> None:
    settings = credentials.read(folder / BROKER_FILE, BrokerSettings)
    follower = RosterFollower(folder, store)
    try:
        store.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SubletError(f"cannot use {store}: {error.strerror}; give another --store") from None
    program = nats_binary.find(
        True, console.note, nats_binary.OLDEST_FOR_A_CLUSTER if settings.routes else nats_binary.OLDEST
    )
    server, supervisor = Broker(program, settings, follower.roster, folder, store, log=None), Supervisor()
    server.accept_loss = accept_loss
    await supervisor.run(
        partial(supervisor.start, server), server.watch_storage, partial(follower.follow, server)
    )
