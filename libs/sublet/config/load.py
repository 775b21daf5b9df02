"""Loading the settings: a TOML or JSON file, overridden by SUBLET_* variables."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import (
    ValidationError,
)

from sublet.config import file
from sublet.config.schema import Config, keys, variable
from sublet.errors import SubletError
from sublet.formats.suggest import did_you_mean

# Variables that GPU validators already go by. Sublet's own names override them.
_PUBLISHED_VARIABLES = ("IDLE_TEMP_MAX", "PULSE_THRESHOLD_MS", "PULSE_CV_MAX", "P2P_MIN_GBS")


def load(
    path: Path | None = None,
    *,
    defaults: Mapping[str, object] | None = None,
    flags: Mapping[str, object] | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Config:
    """From weakest to strongest: `defaults`, the file, variables, `flags`. Keys are `section.name`."""
    layers = [
        ("the defaults", defaults or {}),
        (str(path), file.read(path, say) if path else {}),
        *(
            (it, {f"health.{it.lower()}": os.environ[it]})
            for it in _PUBLISHED_VARIABLES
            if os.environ.get(it)
        ),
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
        config = Config.model_validate(data)
    except ValidationError as invalid:
        problems = []
        for error in invalid.errors():
            key = ".".join(str(part) for part in error["loc"][:2])
            cause = error.get("ctx", {}).get("error") or f"{error['msg']}, not {error['input']!r}"
            entry = "".join(f".{part}" for part in error["loc"][2:] if isinstance(part, str))
            problems.append(f"{origins.get(key, 'config')}: {key}{entry}: {cause}")
        raise SubletError("\n".join(problems)) from None
    if config.health.require_pulse and config.harvest.allow_exec and not config.pulses:
        raise SubletError(
            "health.require_pulse with health.pulse = false would lend nothing; leave one of them out"
        )
    return config


def _suggest(name: str, known: list[str]) -> str:
    return did_you_mean(name, known, "docs/configuration.md lists the settings")


def _from_environment() -> dict[str, str]:
    known = {variable(key): key for key in keys()}
    # SUBLET_NATS_ has variables that are no settings, and Kubernetes sets SUBLET_GATEWAY_PORT and its like.
    sections = {key.partition(".")[0] for key in known.values() if "." in key} - {"nats", "gateway"}
    for name in os.environ:
        if name.startswith(tuple(variable(f"{it}.") for it in sections)) and name not in known:
            raise SubletError(f"unknown variable {name}; {_suggest(name, list(known))}")
    return {key: os.environ[name] for name, key in known.items() if os.environ.get(name)}
