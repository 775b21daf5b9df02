"""Configuration: a TOML or JSON file, overridden by SUBLET_* variables."""

import difflib
import json
import os
import socket
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from sublet import paths
from sublet.contracts.leases import Pin
from sublet.errors import SubletError
from sublet.units import parse_duration, parse_size


def _split(value: object) -> object:
    """A variable gives a list as words between commas."""
    if isinstance(value, str):
        return [word.strip() for word in value.split(",") if word.strip()]
    return value


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Seconds = Annotated[float, BeforeValidator(parse_duration)]
Bytes = Annotated[int, BeforeValidator(parse_size)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split)]
Port = Annotated[int, Field(ge=0, le=65535)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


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
    owners: Names | None = None
    pin: Pin = "uuid"
    max_log_size: Bytes = Field(default=16 * 2**20, ge=1024)
    unexplained_memory: Bytes = 64 * 2**20
    display_programs: Names = ("Xorg", "X", "Xwayland", "gnome-shell", "kwin_x11", "kwin_wayland")
    display_memory: Bytes = 256 * 2**20
    lend_exclusive: bool = False
    lend_in_pid_namespace: bool = False


def _default_node_dir() -> str:
    if os.environ.get("SUBLET_STATE"):
        return os.path.join(paths.state_dir(), paths.NODE_DIR)
    return paths.FLEET_NODE_DIR


class Node(_Section):
    name: str = Field(
        default_factory=lambda: socket.gethostname().partition(".")[0], min_length=1, max_length=64
    )
    directory: str = Field(default_factory=_default_node_dir)
    simulate: int = Field(default=0, ge=0, le=64)
    containment: Literal["auto", "cgroup", "subreaper"] = "auto"
    inherit_environment: bool = False


class Scheduler(_Section):
    admins: Names = ()
    node_timeout: Seconds = Field(default=60, ge=5)
    history: int = Field(default=100_000, ge=1)
    log_storage: Bytes = Field(default=2**30, ge=2**20)


class Nats(_Section):
    url: str | None = None


class Ports(_Section):
    """Where to listen on loopback, if the port is free. 0 takes any free port."""

    nats: Port = 4222
    executor: Port = 9876
    sensor: Port = 9878
    scheduler: Port = 9879


class Config(_Section):
    log_level: Annotated[Literal["debug", "info", "warn", "warning", "error"], BeforeValidator(_lower)] = (
        "info"
    )
    log_format: Literal["json", "text"] = "json"
    harvest: Harvest = Harvest()
    node: Node = Field(default_factory=Node)
    scheduler: Scheduler = Scheduler()
    nats: Nats = Nats()
    ports: Ports = Ports()


def keys(model: type[BaseModel] = Config) -> Iterator[str]:
    """Every setting, as `section.name`."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{name}.{key}" for key in keys(field.annotation))
        else:
            yield name


def variable(key: str) -> str:
    return "SUBLET_" + key.replace(".", "_").upper()


def load(
    path: Path | None = None,
    *,
    defaults: Mapping[str, object] | None = None,
    flags: Mapping[str, object] | None = None,
) -> Config:
    """From weakest to strongest: `defaults`, the file, variables, `flags`. Keys are `section.name`."""
    layers = [
        ("the defaults", defaults or {}),
        (str(path), _flatten(_read(path)) if path else {}),
        *((variable(key), {key: value}) for key, value in _from_environment().items()),
        ("the command line", {key: value for key, value in (flags or {}).items() if value is not None}),
    ]
    known = list(keys())
    origins: dict[str, str] = {}
    data: dict[str, Any] = {}
    for origin, layer in layers:
        for key, value in layer.items():
            if key not in known:
                raise SubletError(f"{origin}: unknown setting {key!r}; {_suggest(key, known)}")
            section, _, name = key.rpartition(".")
            (data.setdefault(section, {}) if section else data)[name] = value
            origins[key] = origin
    try:
        return Config.model_validate(data)
    except ValidationError as invalid:
        problems = []
        for error in invalid.errors():
            key = ".".join(str(part) for part in error["loc"][:2])
            cause = error.get("ctx", {}).get("error") or f"{error['msg']}, not {error['input']!r}"
            problems.append(f"{origins.get(key, 'config')}: {key}: {cause}")
        raise SubletError("\n".join(problems)) from None


def _suggest(name: str, known: list[str]) -> str:
    same_word = [key for key in known if key.rpartition(".")[2] == name.rpartition(".")[2]]
    close = same_word or difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else "docs/configuration.md lists the settings"


def _from_environment() -> dict[str, str]:
    known = {variable(key): key for key in keys()}
    for name in os.environ:
        if name.startswith(("SUBLET_HARVEST_", "SUBLET_SCHEDULER_")) and name not in known:
            raise SubletError(f"unknown variable {name}; {_suggest(name, list(known))}")
    return {key: os.environ[name] for name, key in known.items() if os.environ.get(name)}


def _read(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise SubletError(f"cannot read the config file {path}: {error.strerror}") from None
    try:
        text = raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise SubletError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        data = json.loads(text, object_pairs_hook=_no_repeats) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "" if is_json else '; text and durations need quotes, as in idle_window = "5m"'
        raise SubletError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}{hint}") from None
    if not isinstance(data, dict):
        raise SubletError(f'{path} must hold one JSON object, like {{"harvest": {{"enabled": true}}}}')
    return data


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if key in seen:
            raise ValueError(f"{key!r} is given twice")
        seen[key] = value
    return seen


def _flatten(data: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in data.items():
        if isinstance(value, dict):
            flat.update({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            flat[name] = value
    return flat
