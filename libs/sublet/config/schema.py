"""The settings: their names, types, defaults and limits."""

import json
import re
import socket
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
)

from sublet.contracts.health import MAX_RUNS
from sublet.contracts.leases import Pin
from sublet.contracts.placement import PolicyName
from sublet.errors import SubletError
from sublet.host import paths
from sublet.host.tcp_listener import OFF, split_address
from sublet.units import parse_duration, parse_size

_MAX_TOKEN_CHARACTERS = 8192
MAIL_ADDRESS = r"[A-Za-z0-9_][A-Za-z0-9_.+'-]{0,127}@[A-Za-z0-9][A-Za-z0-9.-]{0,252}"


def _split(value: object) -> object:
    """A variable gives a list as words between commas."""
    if isinstance(value, str):
        return [word.strip() for word in value.split(",") if word.strip()]
    return value


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _pairs(value: object) -> object:
    """A variable gives a table as `a=b,c=d`."""
    if isinstance(value, str):
        return {
            name.strip(): other.strip() for name, _, other in (it.partition("=") for it in value.split(","))
        }
    return value


def _listener(text: str) -> str:
    return OFF if text.strip().lower() == OFF else _address(text)


def _address(text: str) -> str:
    split_address(text)
    return text


def _trace_url(text: str) -> str:
    if not (text.startswith(("http://", "https://")) and "{trace_id}" in text):
        raise ValueError(f"{text!r} is not a URL like http://jaeger:16686/trace/{{trace_id}}")
    return text


def _absolute(text: str) -> str:
    if not text.startswith("/") or "\0" in text:
        raise ValueError(f"{text!r} is not an absolute path; write it like /scratch/sublet")
    return text


def _cgroup(text: str) -> str:
    if not text.strip("/") or "\0" in text or {".", ".."} & set(text.split("/")):
        raise ValueError(f"{text!r} is not a cgroup that holds users' slices; write it like /user.slice")
    if text.startswith("/sys/fs/cgroup"):
        raise ValueError(
            f"{text!r} includes the mount point; write it as /proc/PID/cgroup does, like /user.slice"
        )
    return text.rstrip("/")


def _like(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"write it like {example}")
        return text

    return AfterValidator(check)


Url = Annotated[
    str, _like(r"https?://(?![^/]*@)[!-.0-~]+(/[!-~]*)?", "https://host:9090, with no password in it")
]
Mailbox = Annotated[str, _like(MAIL_ADDRESS, "alice@example.org")]
Folder = Annotated[str, AfterValidator(_absolute)]
Address = Annotated[str, AfterValidator(_address)]
Listener = Annotated[str, AfterValidator(_listener)]
Seconds = Annotated[float, BeforeValidator(parse_duration)]
Bytes = Annotated[int, BeforeValidator(parse_size)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split)]
Port = Annotated[int, Field(ge=0, le=65535)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_truth_for_a_number(cls, given: object, check: Callable[[object], object]) -> object:
        """`cap = false` would be a cap of 0, and `idle_temp_max = true` a limit of 1 °C."""
        value = check(given)
        pairs = (
            zip(given.values(), value.values(), strict=True)
            if isinstance(given, dict) and isinstance(value, dict)
            else [(given, value)]
        )
        for written, read in pairs:
            if isinstance(written, bool) and not isinstance(read, bool):
                raise ValueError(f"{str(written).lower()} is not a number; write one, or leave it out")
        return value


class Harvest(_Section):
    enabled: bool = False
    allow_exec: bool = False
    idle_utilization_pct: float = Field(default=5, ge=0, le=100)
    idle_window: Seconds = 300
    max_lease_ttl: Seconds = Field(default=1800, ge=1)
    renew: bool = True
    evict_grace: Seconds = 0
    stop_grace: Seconds = 10
    stuck_after: Seconds = Field(default=45, gt=0)
    start_timeout: Seconds = Field(default=60, gt=0)
    owners: Names | None = None
    pin: Pin = "uuid"
    max_log_size: Bytes = Field(default=16 * 2**20, ge=1024)
    unexplained_memory: Bytes = 64 * 2**20
    display_programs: Names = ("Xorg", "X", "Xwayland", "gnome-shell", "kwin_x11", "kwin_wayland")
    display_memory: Bytes = 256 * 2**20
    lend_exclusive: bool = False
    lend_in_pid_namespace: bool = False
    idle_rule: Literal["empty", "quiet"] = "empty"
    quiet_headroom: Bytes = 2 * 2**30


class Guests(_Section):
    allow_commands: Names | None = None
    sandbox: bool = False
    network: bool = False
    writable: Names = ()
    cpus_per_gpu: float | None = Field(default=None, ge=0, le=10**6)
    mem_per_gpu: Bytes | None = None
    max_processes: int | None = Field(default=None, ge=0, le=2**22)


class Health(_Section):
    mode: Literal["enforce", "observe"] = "enforce"
    # None follows harvest.allow_exec.
    pulse: bool | None = None
    require_pulse: bool = False
    interval: Seconds = 86400
    recheck: Seconds = Field(default=300, gt=0)
    clear_after: int = Field(default=2, ge=1, le=100)
    runs: int = Field(default=5, ge=1, le=MAX_RUNS)
    pulse_timeout: Seconds = Field(default=120, ge=1, le=86400)
    poll: Seconds = Field(default=5, ge=0.05, le=3600)
    directory: Folder | None = None
    breaker_pct: float = Field(default=25, ge=0, le=100)
    max_lifetime_ecc: int = Field(default=100, ge=0)
    idle_temp_max: float = Field(default=70, gt=0, le=200)
    cool_down: Seconds = 300
    slowdown_for: Seconds = 60
    # None takes the published limit for each model.
    pulse_threshold_ms: float | None = Field(default=None, gt=0, le=1e9)
    pulse_cv_max: float = Field(default=0.2, gt=0, le=100)
    p2p_min_gbs: float = Field(default=5, ge=0, le=1e6)
    min_clock_pct: float = Field(default=50, ge=0, le=100)
    slow_pct: float = Field(default=15, gt=0, le=1e6)
    check_ecc: bool = True
    check_lifetime_ecc: bool = True
    check_remap: bool = True
    check_xid: bool = True
    check_recovery: bool = True
    check_temperature: bool = True
    check_slowdown: bool = True
    check_lost: bool = True
    check_latency: bool = True
    check_variance: bool = True
    check_clock: bool = True
    check_copy: bool = True
    check_result: bool = True
    check_completion: bool = True
    check_history: bool = True
    check_siblings: bool = True


class Node(_Section):
    name: str = Field(
        default_factory=lambda: socket.gethostname().partition(".")[0], min_length=1, max_length=64
    )
    directory: str = Field(default_factory=paths.own_node_dir)
    simulate: int = Field(default=0, ge=0, le=64)
    containment: Literal["auto", "cgroup", "subreaper"] = "auto"
    users: Names | None = None
    listen: Listener = "127.0.0.1:9876"
    cores: int | None = Field(default=None, ge=0, le=2**16)
    address: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.:-]{1,253}$")


class Checkpoints(_Section):
    shared: Folder | None = None
    scratch: Folder | None = None
    max_size: Bytes = Field(default=256 * 2**20, ge=0)
    storage: Bytes = Field(default=4 * 2**30, ge=2**20)


class Scheduler(_Section):
    jobs_per_user: int = Field(default=100_000, ge=1)
    requests_per_second: int = Field(default=1000, ge=1)
    # Longer than a node may be quiet and still get grants, or a lost job would be sent straight back.
    node_timeout: Seconds = Field(default=60, ge=11)
    history: int = Field(default=100_000, ge=1)
    policy: PolicyName = "survival"
    reserve_after: Seconds = 10
    log_storage: Bytes = Field(default=2**30, ge=2**20)


class FairShare(_Section):
    half_life: Seconds = Field(default=86400, ge=1)
    weights: Annotated[dict[str, Annotated[float, Field(ge=1e-6, le=1e6)]], BeforeValidator(_pairs)] = {}
    cap: int | None = Field(default=None, ge=0)
    caps: Annotated[dict[str, Annotated[int, Field(ge=0)]], BeforeValidator(_pairs)] = {}


class Policies(_Section):
    enabled: bool = False
    keep: Seconds = 90 * 86400
    max_active: int = Field(default=1000, ge=1, le=4000)
    prometheus: Url | None = None
    prometheus_token_file: str | None = None
    query_interval: Seconds = Field(default=30, ge=0.1)
    ca_file: str | None = None


class Mail(_Section):
    smtp: Address | None = None
    tls: Literal["starttls", "tls", "none"] = "starttls"
    user: str | None = None
    password_file: str | None = None
    sender: (
        Annotated[str, _like(rf"{MAIL_ADDRESS}|[\w .-]* <{MAIL_ADDRESS}>", "Sublet <help@example.org>")]
        | None
    ) = None
    to: Annotated[str, _like(r"[\w.+-]*\{user\}[\w.+-]*(@[\w.-]+)?", "{user}@example.org")] | None = None
    addresses: Annotated[dict[str, Mailbox], BeforeValidator(_pairs)] = {}
    copies: Annotated[tuple[Mailbox, ...], BeforeValidator(_split)] = ()
    on_end: bool = False
    webhook: Url | None = None
    webhook_token_file: str | None = None


class Nats(_Section):
    url: str | None = None
    credentials: str | None = None


class Gateway(_Section):
    listen: Listener = "127.0.0.1:9877"
    trace_url: Annotated[str, AfterValidator(_trace_url)] | None = None


class Kube(_Section):
    resources: Names = ("nvidia.com/gpu*", "nvidia.com/mig-*")
    hold_limit: Seconds = Field(default=600, ge=1)
    checkpoint: str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"


class Warden(_Section):
    enabled: bool = False
    enforce: bool = False
    root: Annotated[str, AfterValidator(_cgroup)] = "/user.slice"
    min_uid: int = Field(default=1000, ge=0)
    interval: Seconds = Field(default=10, ge=0.05, le=3600)
    directory: Folder | None = None


class Ports(_Section):
    """For metrics, and the broker of `sublet up`. If a port is taken, or 0, any free one is used."""

    nats: Port = 4222
    policy: Port = 9882
    executor: Port = 9875
    sensor: Port = 9878
    scheduler: Port = 9879
    kube: Port = 9880
    warden: Port = 9881


class Config(_Section):
    log_level: Annotated[Literal["debug", "info", "warn", "warning", "error"], BeforeValidator(_lower)] = (
        "info"
    )
    log_format: Literal["json", "text"] = "json"
    auth_token: str = ""
    auth_token_file: str | None = None
    auth_user: str = "trainpulse"
    metrics_host: str = "127.0.0.1"
    metrics_namespace: str = Field(default="trainpulse", pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    guest_user: str | None = None
    guest_users: Annotated[dict[str, str], BeforeValidator(_pairs)] = {}
    trust_guests: bool = False
    checkpoints: Checkpoints = Checkpoints()
    guests: Guests = Guests()
    gateway: Gateway = Gateway()
    harvest: Harvest = Harvest()
    health: Health = Health()
    kube: Kube = Kube()
    warden: Warden = Warden()
    node: Node = Field(default_factory=Node)
    scheduler: Scheduler = Scheduler()
    fair_share: FairShare = FairShare()
    policy: Policies = Policies()
    mail: Mail = Mail()
    nats: Nats = Nats()
    ports: Ports = Ports()

    @property
    def pulses(self) -> bool:
        return self.harvest.allow_exec if self.health.pulse is None else self.health.pulse

    def for_services(self) -> str:
        """JSON, from which `sublet.daemon.main` makes an object with the same attributes, `pulses` and `token`."""
        sections = [name for name, value in self if isinstance(value, BaseModel)]
        return json.dumps(
            self.model_dump(mode="json")
            | {"pulses": self.pulses, "token": self.token(), "sections": sections}
        )

    def token(self) -> str | None:
        if not self.auth_token_file:
            return self.auth_token.strip() or None
        try:
            with open(self.auth_token_file, encoding="utf-8-sig") as file:
                if len(text := file.read(_MAX_TOKEN_CHARACTERS + 1)) > _MAX_TOKEN_CHARACTERS:
                    raise ValueError(
                        f"it has over {_MAX_TOKEN_CHARACTERS} characters, and should hold only the token"
                    )
            return text.strip() or None
        except (OSError, ValueError) as error:
            raise SubletError(f"auth_token_file: cannot read it ({error})") from None


def keys(model: type[BaseModel] = Config) -> Iterator[str]:
    """Every setting, as `section.name`."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{name}.{key}" for key in keys(field.annotation))
        else:
            yield name


def variable(key: str) -> str:
    return "SUBLET_" + key.replace(".", "_").upper()
