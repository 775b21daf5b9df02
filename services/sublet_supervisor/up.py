"""`sublet up`: a broker and every service, for one user on one machine."""

import asyncio
import getpass
import os
import shlex
import stat
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace

from sublet import console
from sublet.accounting.coverage import describe_coverage
from sublet.auth import logins, web_tokens
from sublet.client.aio import AsyncClient
from sublet.client.connection import ClusterConnection
from sublet.config import load
from sublet.config.schema import Config
from sublet.contracts.credentials import BrokerSettings, Credentials, Member, Roster
from sublet.contracts.gpus import Gpu
from sublet.contracts.scheduler_api import Status
from sublet.daemon.main import StartupMessage
from sublet.errors import SubletError, Unreachable
from sublet.host import paths, state_folder, tcp_listener
from sublet.host.event_loop import first_of
from sublet.host.state_folder import Connection
from sublet.host.tcp_listener import OFF
from sublet.units import format_duration, plural
from sublet_supervisor import visible_gpus
from sublet_supervisor.broker import nats_binary
from sublet_supervisor.broker.server import ANY_PORT, Broker
from sublet_supervisor.supervisor import SubletService, Supervisor, say
from sublet_supervisor.up_files import SECRETS_FILE, Contents, Secrets, UpFiles

_SIMULATED_IDLE_WINDOW_SECONDS = 2
_FIRST_READINGS_SECONDS = 5


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may have no name for its UID
        return str(os.getuid())


def load_config(
    file: Path | None, state: Path | None, *, simulate: int | None, observe: bool, idle_window: str | None
) -> Config:
    """The settings of a personal cluster. Running `sublet up` is what switches lending on."""
    if simulate is not None and simulate < 1:
        raise SubletError("--simulate needs at least 1 GPU; leave it out to use the real ones")
    defaults: dict[str, object] = {"harvest.enabled": True, "harvest.allow_exec": True}
    flags = {
        "node.simulate": simulate,
        "node.directory": os.path.join(paths.state_dir(state), paths.NODE_DIR),
        "harvest.allow_exec": False if observe else None,
        "harvest.idle_window": idle_window,
    }
    if load.load(file, defaults=defaults, flags=flags).node.simulate:
        defaults["harvest.idle_window"] = _SIMULATED_IDLE_WINDOW_SECONDS
    config = load.load(file, defaults=defaults, flags=flags, say=console.note)
    if not config.harvest.enabled:
        raise SubletError("harvest.enabled is false, so there is nothing to run; set it, or leave it out")
    return visible_gpus.limited_to(config, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _port_for(config: Config, name: str, earlier: int | None) -> int:
    """The configured port, or if that is taken or 0, the one that the service had in its place last time."""
    if listen := {"api": config.node.listen, "gateway": config.gateway.listen}.get(name):
        host, port = tcp_listener.split_address(listen)
    else:
        host, port = "127.0.0.1" if name == "nats" else config.metrics_host, getattr(config.ports, name)
    return earlier if earlier and not (port and tcp_listener.is_free(host, port)) else port


async def _first_readings(login: Credentials, lending: bool) -> list[Gpu]:
    """The GPUs, once each has been read and could be given a job. One that hangs is not waited for."""
    gpus: list[Gpu] = []
    async with AsyncClient(credentials=login) as client:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_READINGS_SECONDS):
                while not gpus or any(_not_ready(it) or (lending and not it.cuda_hold) for it in gpus):
                    await asyncio.sleep(0.02)
                    with suppress(Unreachable):
                        gpus = await client.gpus()
    return gpus


def _not_ready(gpu: Gpu) -> bool:
    if gpu.state == "unknown":
        return "executor" in gpu.reason or "first reading" in gpu.reason
    # A real pulse takes seconds, and jobs can queue meanwhile.
    pulsing = gpu.state == "leased" and gpu.job_id is None
    return gpu.simulated and (
        pulsing or (gpu.health.pulse_due and gpu.state == "idle" and not gpu.health.last_pulse)
    )


def _page_link(url: str, token: str) -> str:
    """The web page's address, with the token only for a terminal or a pipe, and never for a log file or journald."""
    if os.isatty(1) or stat.S_ISFIFO(os.fstat(1).st_mode):
        return web_tokens.link(url, token)
    return f"{url}/ (for a link that signs in, run: sublet web)"


def _greeting(
    config: Config, gpus: list[Gpu], state: Path, needs_state_variable: bool, page: str | None
) -> str:
    count = plural(len(gpus), "simulated GPU" if config.node.simulate else "GPU")
    window = format_duration(config.harvest.idle_window)
    lending = config.harvest.allow_exec
    mode = (
        f"Each is lent once it has been idle for {window}."
        if lending
        else "It only observes, and lends none."
    )
    lines = [f"Sublet is up on {config.node.name} with {count}. {mode}"]
    lines += [
        f"  GPU {gpu.index} cannot be lent now: {gpu.reason}" for gpu in gpus if gpu.idle_seconds is None
    ]
    if hold := gpus and gpus[0].cuda_hold:
        text = describe_coverage(hold)
        lines += [f"{text[0].upper()}{text[1:]}."] + (
            [f"Until Sublet stops, it keeps a link at {hold.link}."] if hold.link else []
        )
    lines += ["", f"In a browser: {page}"] if page else []
    lines += ["", "In another terminal:"]
    lines += [f"  export SUBLET_STATE={shlex.quote(str(state))}"] if needs_state_variable else []
    lines += ["  sublet gpus"]
    lines += ["  sublet run -- python my.py"] if lending else []
    lines += ["", f"Logs are in {state / 'logs'}. Ctrl-C stops the cluster and keeps its queue."]
    return "\n".join(map(console.escape_controls, lines))


def hub(state: Path) -> Credentials | None:
    """The hub's credentials, if a personal cluster is running there."""
    if not state_folder.has_cluster(state):
        return None
    stored = state_folder.read(state, SECRETS_FILE, Secrets)
    return replace(ClusterConnection(None, state, None).personal(), user=logins.HUB, password=stored.hub)


async def run(config: Config, may_fetch: bool, accept_loss: bool) -> None:
    state = Path(config.node.directory).parent
    program = nats_binary.find(may_fetch, console.note)
    files = UpFiles(state)
    stored, earlier_ports, secret_files = files.secrets, files.earlier_ports, files.secret_paths()
    user, node = Member(_user_name(), "admin", stored.user), Member(config.node.name, "node", stored.node)
    token = config.token() or stored.token
    config = replace(config, auth_token=token, auth_token_file=None, auth_user=user.name)
    needs_state_variable = bool(os.environ.get("SUBLET_STATE")) or str(state) != paths.state_dir()
    os.environ["SUBLET_STATE"] = str(state)

    as_hub = Credentials(urls=(), user=logins.HUB, password=stored.hub)
    port = _port_for(config, "nats", earlier_ports.get("nats")) or ANY_PORT
    settings = BrokerSettings(name="personal", listen="127.0.0.1", port=port, hub=as_hub)
    broker = Broker(program, settings, Roster((user, node)), state, state / "broker", state / "logs/nats.log")
    broker.may_move, broker.accept_loss = True, accept_loss
    supervisor = Supervisor(files.changed.set)
    services: dict[str, SubletService] = {}
    ready = False

    def login(member: Member | None) -> Credentials:
        return (
            replace(broker.hub, user=logins.login(member), password=member.password) if member else broker.hub
        )

    def service(name: str, member: Member | None) -> SubletService:
        startup = StartupMessage(
            config=config,
            credentials=login(member),
            supervisor_id="personal",
            personal=True,
            secret_files=secret_files,
        )
        child = SubletService(name, startup, state / f"logs/{name}.log", config.harvest.stop_grace)
        child.port = _port_for(config, name, earlier_ports.get(name))
        services[name] = child
        return child

    def url_of(name: str) -> str | None:
        return services[name].url if name in services else None

    def contents() -> Contents:
        port = broker.settings.port
        nats_url = f"nats://{quote(logins.login(user))}:{user.password}@127.0.0.1:{port}"
        return Contents(
            Status(tuple(child.describe(node.name) for child in supervisor.children)),
            {"nats": port} | {name: it.port for name, it in services.items() if it.port},
            Connection(nats_url, url_of("api"), url_of("gateway"), token) if ready else None,
        )

    async def bring_up() -> None:
        nonlocal ready
        await supervisor.start(broker)
        if config.warden.enabled:
            await supervisor.start(service("warden", node))
        together = [service(name, None) for name in ("scheduler", "storage")]
        together += [service(name, node) for name in ("sensor", "executor")]
        if config.node.listen != OFF:
            together.append(service("api", node))
        if config.gateway.listen != OFF:
            together.append(service("gateway", user))
        await supervisor.start(*together)
        if config.policy.enabled:
            await supervisor.start(service("policy", None))
        gpus = await _first_readings(login(user), config.harvest.allow_exec)
        ready = True
        await files.save(contents)
        page = url_of("gateway")
        print(
            _greeting(config, gpus, state, needs_state_variable, page and _page_link(page, token)), flush=True
        )

    try:
        await first_of(supervisor.run(bring_up, broker.watch_storage), files.keep(contents, say))
    finally:
        files.close()
