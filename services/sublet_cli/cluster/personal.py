"""`sublet up`: a broker and every service, for one user on one machine."""

import asyncio
import fcntl
import getpass
import json
import os
import secrets
import shlex
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from sublet import config as configuration
from sublet import credentials, paths, signin
from sublet.bus import accounts
from sublet.client.aio import AsyncClient
from sublet.client.line import Line
from sublet.config import Config
from sublet.contracts.access import BrokerSettings, Credentials, Member, Roster
from sublet.contracts.api import Status
from sublet.contracts.base import DECODE_ERRORS, FORMAT_VERSION, Versioned, encode
from sublet.contracts.gpus import Gpu
from sublet.errors import SubletError, Unreachable
from sublet.listening import OFF
from sublet.service import Orders
from sublet.units import format_duration, plural
from sublet_cli import output
from sublet_cli.cluster import nats_server
from sublet_cli.cluster.broker import ANY_PORT, Broker
from sublet_cli.cluster.supervisor import Child, SubletService, Supervisor

_SIMULATED_IDLE_WINDOW_SECONDS = 2
_FIRST_READINGS_SECONDS = 5


class Secrets(Versioned, frozen=True):
    """Kept from one run to the next, so that a saved URL or token goes on working."""

    hub: str
    node: str
    user: str
    token: str


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may have no name for its UID
        return str(os.getuid())


def settle(
    file: Path | None, state: Path | None, *, simulate: int | None, observe: bool, idle_window: str | None
) -> Config:
    """The settings of a personal cluster. Running `sublet up` is what switches lending on."""
    if simulate is not None and simulate < 1:
        raise SubletError("--simulate needs at least 1 GPU; leave it out to use the real ones")
    defaults: dict[str, object] = {
        "harvest.enabled": True,
        "harvest.allow_exec": True,
    }
    flags = {
        "node.simulate": simulate,
        "node.directory": os.path.join(paths.state_dir(state), paths.NODE_DIR),
        "harvest.allow_exec": False if observe else None,
        "harvest.idle_window": idle_window,
    }
    if configuration.load(file, defaults=defaults, flags=flags).node.simulate:
        defaults["harvest.idle_window"] = _SIMULATED_IDLE_WINDOW_SECONDS
    config = configuration.load(file, defaults=defaults, flags=flags, say=output.note)
    if not config.harvest.enabled:
        raise SubletError("harvest.enabled is false, so there is nothing to run; set it, or leave it out")
    return config


def _take_state(state: Path) -> Secrets:
    """Lock the folder for as long as this process lives."""
    try:
        state.mkdir(parents=True, exist_ok=True)
        for private in ("broker", "logs"):
            (state / private).mkdir(0o700, exist_ok=True)
        lock = os.open(state / paths.SUPERVISOR_LOCK, os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _withdraw(state)
        file = state / "secrets.json"
        if not file.exists():
            paths.write_atomically(file, encode(Secrets(*(secrets.token_hex(24) for _ in range(4)))))
        stored = msgspec.json.decode(file.read_bytes(), type=Secrets)
    except BlockingIOError:
        raise SubletError(
            f"a cluster is already running in {state}; use it, or give another --state"
        ) from None
    except OSError as error:
        raise SubletError(f"cannot use {state}: {error.strerror}; give another --state") from None
    except DECODE_ERRORS as error:
        raise SubletError(
            f"{file} is damaged ({error}); delete it to get new credentials, no job is lost"
        ) from None
    if stored.v > FORMAT_VERSION:
        raise SubletError(f"{state} was written by a newer Sublet; upgrade this one, or give another --state")
    return stored


def _withdraw(state: Path) -> None:
    for name in (paths.CONNECT_FILE, paths.SERVICES_FILE):
        (state / name).unlink(missing_ok=True)


async def _first_readings(login: Credentials) -> list[Gpu]:
    """The GPUs, once each has been read and could be given a job. One that hangs is not waited for."""
    gpus: list[Gpu] = []
    async with AsyncClient(credentials=login) as client:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_READINGS_SECONDS):
                while not gpus or any(map(_settling, gpus)):
                    await asyncio.sleep(0.02)
                    with suppress(Unreachable):
                        gpus = await client.gpus()
    return gpus


def _settling(gpu: Gpu) -> bool:
    if gpu.state == "unknown":
        return "executor" in gpu.reason or "first reading" in gpu.reason
    # A real pulse takes seconds, and jobs can queue meanwhile.
    pulsing = gpu.state == "leased" and gpu.job_id is None
    return gpu.simulated and (
        pulsing or (gpu.health.pulse_due and gpu.state == "idle" and not gpu.health.last_pulse)
    )


def _page(url: str, token: str) -> str:
    """The token goes to a terminal or a pipe, and never to a log file or the system's journal."""
    if os.isatty(1) or stat.S_ISFIFO(os.fstat(1).st_mode):
        return signin.link(url, token)
    return f"{url}/ (for a link that signs in, run: sublet web)"


def _greet(config: Config, gpus: list[Gpu], state: Path, told_state: bool, page: str | None) -> None:
    count = plural(len(gpus), "simulated GPU" if config.node.simulate else "GPU")
    window = format_duration(config.harvest.idle_window)
    lending = config.harvest.allow_exec
    does = (
        f"Each is lent once it has been idle for {window}."
        if lending
        else "It only observes, and lends none."
    )
    lines = [f"Sublet is up on {config.node.name} with {count}. {does}"]
    lines += [
        f"  GPU {gpu.index} cannot be lent now: {gpu.reason}" for gpu in gpus if gpu.idle_seconds is None
    ]
    lines += ["", f"In a browser: {page}"] if page else []
    lines += ["", "In another terminal:"]
    lines += [f"  export SUBLET_STATE={shlex.quote(str(state))}"] if told_state else []
    lines += ["  sublet gpus"]
    lines += ["  sublet run -- python my.py", "  sublet claim -- python train.py"] if lending else []
    lines += ["", f"Logs are in {state / 'logs'}. Ctrl-C stops the cluster and keeps its queue."]
    print("\n".join(map(output.inert, lines)), flush=True)


def hub(state: Path) -> Credentials | None:
    """The hub's credentials, if a personal cluster is running there."""
    if not (state / paths.CONNECT_FILE).exists():
        return None
    stored = credentials.read(state / "secrets.json", Secrets)
    return replace(Line(None, state, None).personal(), user=accounts.HUB, password=stored.hub)


async def run(config: Config, may_fetch: bool) -> None:
    state = Path(config.node.directory).parent
    program = nats_server.find(may_fetch, output.note)
    stored = _take_state(state)
    user, node = Member(_user(), "admin", stored.user), Member(config.node.name, "node", stored.node)
    token = config.token() or stored.token
    config = config.model_copy(update={"auth_token": token, "auth_token_file": None, "auth_user": user.name})
    told_state = bool(os.environ.get("SUBLET_STATE")) or str(state) != paths.state_dir()
    os.environ["SUBLET_STATE"] = str(state)

    def list_services(children: Sequence[Child]) -> None:
        listed = Status(tuple(child.describe(node.name) for child in children))
        with suppress(OSError):  # a full disk must not stop a restart
            paths.write_atomically(state / paths.SERVICES_FILE, encode(listed))

    as_hub = Credentials(urls=(), user=accounts.HUB, password=stored.hub)
    settings = BrokerSettings(
        name="personal", listen="127.0.0.1", port=config.ports.nats or ANY_PORT, hub=as_hub
    )
    broker = Broker(program, settings, Roster((user, node)), state, state / "broker", state / "logs/nats.log")
    broker.may_move = True
    supervisor = Supervisor(list_services)

    def login(member: Member | None) -> Credentials:
        return (
            replace(broker.hub, user=accounts.login(member), password=member.password)
            if member
            else broker.hub
        )

    def service(name: str, member: Member | None) -> SubletService:
        orders = Orders(
            config_json=config.for_services(),
            credentials=login(member),
            supervisor_id="personal",
            personal=True,
            secret_files=tuple(
                str(state / name) for name in ("secrets.json", "broker", "logs", paths.CONNECT_FILE)
            ),
        )
        return SubletService(name, orders, state / f"logs/{name}.log", config.harvest.stop_grace)

    async def bring_up() -> None:
        await supervisor.start(broker)
        if config.warden.enabled:
            await supervisor.start(service("warden", node))
        api, gateway = service("api", node), service("gateway", user)
        http = [api] * (config.node.listen != OFF) + [gateway] * (config.gateway.listen != OFF)
        await supervisor.start(
            service("scheduler", None), service("sensor", node), service("executor", node), *http
        )
        if config.policy.enabled:
            await supervisor.start(service("policy", None))
        gpus = await _first_readings(login(user))
        connect = {
            "v": FORMAT_VERSION,
            "nats_url": f"nats://{quote(accounts.login(user))}:{user.password}@127.0.0.1:{broker.settings.port}",
            "node_url": api.url,
            "gateway_url": gateway.url,
            "token": token,
        }
        paths.write_atomically(state / paths.CONNECT_FILE, json.dumps(connect, indent=2).encode())
        _greet(config, gpus, state, told_state, gateway.url and _page(gateway.url, token))

    try:
        await supervisor.run(bring_up, broker.mind_storage)
    finally:
        _withdraw(state)
