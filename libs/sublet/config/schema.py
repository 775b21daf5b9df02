"""The settings: their names, types, defaults and limits. Every service imports this, so it stays light."""

import re
import socket
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import fields, replace

from sublet.contracts.destinations import MAIL_ADDRESS, MAIL_DOMAIN, webhook
from sublet.contracts.health import MAX_RUNS
from sublet.contracts.job_spec import Pin
from sublet.contracts.placement import PolicyName
from sublet.errors import SubletError
from sublet.formats.text import decode_text
from sublet.host import paths
from sublet.host.tcp_listener import OFF, split_address
from sublet.units import parse_duration, parse_size

_MAX_TOKEN_BYTES = 8192


class Parse(Struct, frozen=True):
    """An annotation: this function reads what was written, before the type is checked. It may raise `ValueError`."""

    function: Callable[[Any], object]


class Check(Struct, frozen=True):
    """An annotation: this function returns the text to keep, or raises `ValueError`."""

    function: Callable[[str], str]


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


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


def _store(text: str) -> str:
    text = text.removeprefix("file://")
    if not re.fullmatch(r"/[^\0]*|s3://[a-z0-9][a-z0-9.-]*(/[\w./-]*)?", text):
        raise ValueError("write it like /shared/sublet or s3://bucket/prefix, with no key or password in it")
    return text


def _cgroup(text: str) -> str:
    if not text.strip("/") or "\0" in text or {".", ".."} & set(text.split("/")):
        raise ValueError(f"{text!r} is not a cgroup that holds users' slices; write it like /user.slice")
    if text.startswith("/sys/fs/cgroup"):
        raise ValueError(
            f"{text!r} includes the mount point; write it as /proc/PID/cgroup does, like /user.slice"
        )
    return text.rstrip("/")


def _webhook(text: str) -> str:
    if not webhook(text) or "*" in text:
        raise ValueError("write it like https://hooks.example.org/services, with no password, * or .. in it")
    return text


def _short_host_name() -> str:
    return socket.gethostname().partition(".")[0]


def _like(pattern: str, example: str) -> Check:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"write it like {example}")
        return text

    return Check(check)


Url = Annotated[
    str, _like(r"https?://(?![^/]*@)[!-.0-~]+(/[!-~]*)?", "https://host:9090, with no password in it")
]
Mailbox = Annotated[str, _like(MAIL_ADDRESS, "alice@example.org")]
Sender = Annotated[str, _like(rf"{MAIL_ADDRESS}|[\w .-]* <{MAIL_ADDRESS}>", "Sublet <help@example.org>")]
Folder = Annotated[str, Check(_absolute)]
Address = Annotated[str, Check(_address)]
Listener = Annotated[str, Check(_listener)]
Seconds = Annotated[float, Parse(parse_duration)]
Bytes = Annotated[int, Parse(parse_size)]
Names = tuple[str, ...]
GpuName = Annotated[str, Parse(str), _like(r"(cuda:)?[0-9]{1,5}|GPU-[0-9a-fA-F-]+", "2 or GPU-8f6d21c4")]
Registry = Annotated[
    str,
    _like(r"(\*\.)?[A-Za-z0-9][A-Za-z0-9_.-]{0,252}(:[0-9]{1,5})?", "pypi.org, *.docker.io or mirror:8080"),
]
Percent = Annotated[float, Meta(ge=0, le=100)]
Port = Annotated[int, Meta(ge=0, le=65535)]


class Section(Struct, frozen=True, kw_only=True):
    """A group of settings. A field whose type is another section nests it, to any depth."""


class Harvest(Section, frozen=True):
    enabled: bool = False
    allow_exec: bool = False
    idle_utilization_pct: Percent = 5
    idle_window: Seconds = 300
    max_lease_ttl: Annotated[Seconds, Meta(ge=1)] = 1800
    renew: bool = True
    evict_grace: Seconds = 0
    stop_grace: Seconds = 10
    stuck_after: Annotated[Seconds, Meta(gt=0)] = 45
    start_timeout: Annotated[Seconds, Meta(gt=0)] = 60
    owners: Names | None = None
    cuda_hold: Literal["all", "named", "off"] = "all"
    pin: Pin = "index"
    max_log_size: Annotated[Bytes, Meta(ge=1024)] = 16 * 2**20
    unexplained_memory: Bytes = 64 * 2**20
    display_programs: Names = ("Xorg", "X", "Xwayland", "gnome-shell", "kwin_x11", "kwin_wayland")
    display_memory: Bytes = 256 * 2**20
    lend_exclusive: bool = False
    lend_in_pid_namespace: bool = False
    idle_rule: Literal["empty", "quiet"] = "empty"
    quiet_headroom: Bytes = 2 * 2**30


class Guests(Section, frozen=True):
    allow_commands: Names | None = None
    # None is on for a fleet's node, and off for `sublet up`.
    sandbox: bool | None = None
    network: bool = False
    readable: Names = ()
    writable: Names = ()
    registries: tuple[Registry, ...] = ()
    cache_per_user: Bytes | None = None
    cpus_per_gpu: Annotated[float, Meta(ge=0, le=10**6)] | None = None
    mem_per_gpu: Bytes | None = None
    cpu_priority: Literal["idle", "low"] = "idle"
    disk_per_gpu: Bytes | None = None
    min_free_disk: Bytes | None = None
    min_free_memory: Bytes | None = None
    max_processes: Annotated[int, Meta(ge=0, le=2**22)] | None = None


class Health(Section, frozen=True):
    mode: Literal["enforce", "observe"] = "enforce"
    # None follows harvest.allow_exec.
    pulse: bool | None = None
    require_pulse: bool = False
    interval: Seconds = 86400
    recheck: Annotated[Seconds, Meta(gt=0)] = 300
    clear_after: Annotated[int, Meta(ge=1, le=100)] = 2
    runs: Annotated[int, Meta(ge=1, le=MAX_RUNS)] = 5
    pulse_timeout: Annotated[Seconds, Meta(ge=1, le=86400)] = 120
    poll: Annotated[Seconds, Meta(ge=0.05, le=3600)] = 5
    directory: Folder | None = None
    breaker_pct: Percent = 25
    max_lifetime_ecc: Annotated[int, Meta(ge=0)] = 100
    idle_temp_max: Annotated[float, Meta(gt=0, le=200)] = 70
    cool_down: Seconds = 300
    slowdown_for: Seconds = 60
    # None takes the published limit for each model.
    pulse_threshold_ms: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    pulse_cv_max: Annotated[float, Meta(gt=0, le=100)] = 0.2
    # None takes a limit that each copy's link can reach.
    p2p_min_gbs: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    min_clock_pct: Percent = 50
    slow_pct: Annotated[float, Meta(gt=0, le=1e6)] = 15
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


class Node(Section, frozen=True):
    name: Annotated[str, _like(r"(?s).{1,64}", "gpu07, in 1 to 64 characters")] = field(
        default_factory=_short_host_name
    )
    directory: str = field(default_factory=paths.own_node_dir)
    simulate: Annotated[int, Meta(ge=0, le=64)] = 0
    gpus: tuple[GpuName, ...] | None = None
    containment: Literal["auto", "cgroup", "subreaper"] = "auto"
    users: Names | None = None
    listen: Listener = "127.0.0.1:9876"
    cores: Annotated[int, Meta(ge=0, le=2**16)] | None = None
    address: Annotated[str, _like(r"[A-Za-z0-9_.:-]{1,253}", "10.0.0.7 or gpu07.example.org")] | None = None


class Checkpoints(Section, frozen=True):
    shared: Folder | None = None
    scratch: Folder | None = None
    max_size: Annotated[Bytes, Meta(ge=0)] | None = None
    # None follows the size of the store's disk.
    storage: Annotated[Bytes, Meta(ge=2**20)] | None = None
    wait_for_room: Seconds = 7 * 86400


class Storage(Section, frozen=True):
    url: Annotated[str, Check(_store)] | None = None
    share: Annotated[Bytes, Meta(ge=2**20)] | None = None
    keep: Seconds = 7 * 86400


class Scheduler(Section, frozen=True):
    jobs_per_user: Annotated[int, Meta(ge=1)] = 100_000
    requests_per_second: Annotated[int, Meta(ge=1)] = 1000
    # Longer than a node may be quiet and still get grants, or a lost job would be sent straight back.
    node_timeout: Annotated[Seconds, Meta(ge=11)] = 60
    history: Annotated[int, Meta(ge=1)] = 100_000
    policy: PolicyName = "survival"
    reserve_after: Seconds = 10
    log_storage: Annotated[Bytes, Meta(ge=2**20)] = 2**30


class FairShare(Section, frozen=True):
    half_life: Annotated[Seconds, Meta(ge=1)] = 86400
    weights: dict[str, Annotated[float, Meta(ge=1e-6, le=1e6)]] = {}
    cap: Annotated[int, Meta(ge=0)] | None = None
    caps: dict[str, Annotated[int, Meta(ge=0)]] = {}


class Policies(Section, frozen=True):
    enabled: bool = False
    keep: Seconds = 90 * 86400
    max_active: Annotated[int, Meta(ge=1, le=4000)] = 1000
    prometheus: Url | None = None
    prometheus_token_file: str | None = None
    query_interval: Annotated[Seconds, Meta(ge=0.1)] = 30
    ca_file: str | None = None


class Mail(Section, frozen=True):
    smtp: Address | None = None
    tls: Literal["starttls", "tls", "none"] = "starttls"
    user: str | None = None
    password_file: str | None = None
    sender: Sender | None = None
    to: Annotated[str, _like(r"[\w.+-]*\{user\}[\w.+-]*(@[\w.-]+)?", "{user}@example.org")] | None = None
    addresses: dict[str, Mailbox] = {}
    copies: tuple[Mailbox, ...] = ()
    on_end: bool = False
    webhook: Url | None = None
    webhook_token_file: str | None = None


class Notify(Section, frozen=True):
    """Where jobs may send word that they have ended, besides their users' own addresses."""

    addresses: tuple[Annotated[str, _like(rf"{MAIL_ADDRESS}|\*@{MAIL_DOMAIN}", "*@example.org")], ...] = ()
    webhooks: tuple[Annotated[str, Check(_webhook)], ...] = ()


class Nats(Section, frozen=True):
    url: str | None = None
    credentials: str | None = None


class Gateway(Section, frozen=True):
    listen: Listener = "127.0.0.1:9877"
    trace_url: Annotated[str, Check(_trace_url)] | None = None


class Kube(Section, frozen=True):
    resources: Names = ("nvidia.com/gpu*", "nvidia.com/mig-*")
    hold_limit: Annotated[Seconds, Meta(ge=1)] = 600
    checkpoint: str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"


class Warden(Section, frozen=True):
    enabled: bool = False
    enforce: bool = False
    root: Annotated[str, Check(_cgroup)] = "/user.slice"
    min_uid: Annotated[int, Meta(ge=0)] = 1000
    interval: Annotated[Seconds, Meta(ge=0.05, le=3600)] = 10
    directory: Folder | None = None


class Ports(Section, frozen=True):
    """The ports for metrics, and for the broker of `sublet up`. If a port is taken, or 0, any free one is used."""

    nats: Port = 4222
    policy: Port = 9882
    executor: Port = 9875
    sensor: Port = 9878
    scheduler: Port = 9879
    kube: Port = 9880
    warden: Port = 9881
    storage: Port = 9883


class Config(Section, frozen=True):
    log_level: Annotated[Literal["debug", "info", "warn", "warning", "error"], Parse(_lower)] = "info"
    log_format: Literal["json", "text"] = "json"
    auth_token: str = ""
    auth_token_file: str | None = None
    auth_user: str = "trainpulse"
    metrics_host: str = "127.0.0.1"
    metrics_namespace: Annotated[str, _like(r"[A-Za-z_][A-Za-z0-9_]*", "my_cluster")] = "trainpulse"
    guest_user: str | None = None
    guest_users: dict[str, str] = {}
    trust_guests: bool = False
    checkpoints: Checkpoints = Checkpoints()
    storage: Storage = Storage()
    guests: Guests = Guests()
    gateway: Gateway = Gateway()
    harvest: Harvest = Harvest()
    health: Health = Health()
    kube: Kube = Kube()
    warden: Warden = Warden()
    node: Node = field(default_factory=Node)
    scheduler: Scheduler = Scheduler()
    fair_share: FairShare = field(default_factory=FairShare)
    policy: Policies = Policies()
    mail: Mail = field(default_factory=Mail)
    notify: Notify = Notify()
    nats: Nats = Nats()
    ports: Ports = Ports()

    @property
    def pulses(self) -> bool:
        return self.harvest.allow_exec if self.health.pulse is None else self.health.pulse

    def for_services(self) -> Self:
        """A copy that holds the token itself, so that no service needs to read its file."""
        return replace(self, auth_token=self.token() or "", auth_token_file=None)

    def token(self) -> str | None:
        if not self.auth_token_file:
            return self.auth_token.strip() or None
        try:
            with open(self.auth_token_file, "rb") as file:
                if len(raw := file.read(_MAX_TOKEN_BYTES + 1)) > _MAX_TOKEN_BYTES:
                    raise ValueError(f"it has over {_MAX_TOKEN_BYTES} bytes, and should hold only the token")
            return decode_text(raw).strip() or None
        except (OSError, ValueError) as error:
            raise SubletError(f"auth_token_file: cannot read it ({error})") from None


def is_section(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def keys(section: type[Section] = Config, prefix: str = "") -> dict[str, Any]:
    """Every setting's key, `section.name`, with its type."""
    found: dict[str, Any] = {}
    for it in fields(section):
        found |= keys(it.type, f"{prefix}{it.name}.") if is_section(it.type) else {prefix + it.name: it.type}
    return found


def variable(key: str) -> str:
    return "SUBLET_" + key.replace(".", "_").upper()
