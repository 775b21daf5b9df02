"""Loading the settings: a TOML or JSON file, overridden by SUBLET_* variables. A setting's key is `section.name`."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import fields

from sublet.config import trainpulse
from sublet.config.convert import InvalidSetting, convert
from sublet.config.schema import Config, is_section, keys, variable
from sublet.errors import SubletError
from sublet.formats import documents
from sublet.formats.suggest import did_you_mean

# Variables that GPU validators already go by. Sublet's own names override them.
_PUBLISHED_VARIABLES = ("IDLE_TEMP_MAX", "PULSE_THRESHOLD_MS", "PULSE_CV_MAX", "P2P_MIN_GBS")
# These are relative to the config file, so that a folder of settings can be moved whole.
_FILE_SETTINGS = (
    "auth_token_file",
    "nats.credentials",
    "policy.prometheus_token_file",
    "policy.ca_file",
    "mail.password_file",
    "mail.webhook_token_file",
)
_SEE_MANUAL = "docs/configuration.md lists the settings"


def load(
    path: Path | None = None,
    *,
    defaults: Mapping[str, object] | None = None,
    flags: Mapping[str, object] | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Config:
    """The checked settings. From weakest to strongest they come from `defaults`, the file, variables and `flags`."""
    types = keys(Config)
    layers = [
        ("the defaults", defaults or {}),
        (str(path), _from_file(path, types, say) if path else {}),
        *_from_environment(types),
        ("the command line", {key: value for key, value in (flags or {}).items() if value is not None}),
    ]
    strongest = {key: (origin, given) for origin, layer in layers for key, given in layer.items()}
    values, problems = {}, []
    for key, (origin, given) in strongest.items():
        if key not in types:
            raise SubletError(f"{origin}: unknown setting {key!r}; {did_you_mean(key, types, _SEE_MANUAL)}")
        try:
            values[key] = convert(given, types[key], key)
        except InvalidSetting as error:
            problems.append(f"{origin}: {error}")
    if problems:
        raise SubletError("\n".join(problems))
    config: Config = _build(Config, values)
    if config.health.require_pulse and config.harvest.allow_exec and not config.pulses:
        raise SubletError(
            "health.require_pulse with health.pulse = false would lend nothing; leave one of them out"
        )
    return config


def _build(section: Any, values: Mapping[str, object], prefix: str = "") -> Any:
    given = {}
    for field in fields(section):
        if is_section(field.type):
            given[field.name] = _build(field.type, values, f"{prefix}{field.name}.")
        elif prefix + field.name in values:
            given[field.name] = values[prefix + field.name]
    return section(**given)


def _from_file(path: Path, known: Mapping[str, object], say: Callable[[str], None]) -> dict[str, Any]:
    document = documents.read(path, "config file", '{"harvest": {"enabled": true}}')
    if isinstance(document.get("policy"), list):
        raise SubletError(f"{path}: policies are not settings; give their file to: sublet policy apply")
    settings = dict(_flatten(document, known))
    if trainpulse.is_trainpulse(document):
        settings = trainpulse.translate(settings, lambda text: say(f"{path}: {text}"))
    for key in _FILE_SETTINGS:
        if isinstance(settings.get(key), str) and settings[key]:
            settings[key] = str(path.absolute().parent / os.path.expanduser(settings[key]))
    return settings


def _flatten(
    table: dict[str, Any], known: Mapping[str, object], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """A document's values by key. An unknown table at the top is entered too, since whole keys get better advice."""
    for name, value in table.items():
        key = prefix + name
        is_parent = any(it.startswith(f"{key}.") for it in known)
        if isinstance(value, dict) and key not in known and (not prefix or is_parent):
            yield from _flatten(value, known, f"{key}.")
        else:
            yield key, value


def _from_environment(known: Mapping[str, object]) -> list[tuple[str, dict[str, str]]]:
    """One layer for each variable that is set, so that an error names it."""
    own = {variable(key): key for key in known}
    # SUBLET_NATS_ has variables that are no settings, and Kubernetes sets SUBLET_GATEWAY_PORT and its like.
    sections = {key.partition(".")[0] for key in known if "." in key} - {"nats", "gateway"}
    for name in os.environ:
        if name.startswith(tuple(variable(f"{it}.") for it in sections)) and name not in own:
            raise SubletError(f"unknown variable {name}; {did_you_mean(name, own, _SEE_MANUAL)}")
    variables = {name: f"health.{name.lower()}" for name in _PUBLISHED_VARIABLES} | own
    return [(name, {key: os.environ[name]}) for name, key in variables.items() if os.environ.get(name)]
