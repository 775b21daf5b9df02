"""A config file, Sublet's or TrainPulse's, as values by `section.name`. `sublet.config.schema` judges them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sublet.errors import SubletError
from sublet.formats import documents

_TRAINPULSE_ONLY = ("interval", "mode", "history_size", "rules", "diagnoses")
_FILE_SETTINGS = (
    "auth_token_file",
    "nats.credentials",
    "policy.prometheus_token_file",
    "policy.ca_file",
    "mail.password_file",
    "mail.webhook_token_file",
)


def read(path: Path, say: Callable[[str], None]) -> dict[str, Any]:
    data = documents.read(path, "config file", '{"harvest": {"enabled": true}}')
    if isinstance(data.get("policy"), list):
        raise SubletError(f"{path}: policies are not settings; give their file to: sublet policy apply")
    if data.keys() & {"addr", *_TRAINPULSE_ONLY}:
        data = _from_trainpulse(data, lambda text: say(f"{path}: {text}"))
    flat = _flatten(data)
    for key in _FILE_SETTINGS:  # a folder of settings can then be moved whole
        if isinstance(flat.get(key), str) and flat[key]:
            flat[key] = str(path.absolute().parent / os.path.expanduser(flat[key]))
    return flat


def _from_trainpulse(data: dict[str, Any], say: Callable[[str], None]) -> dict[str, Any]:
    if ignored := [key for key in _TRAINPULSE_ONLY if key in data]:
        say(f"these TrainPulse settings are ignored: {', '.join(ignored)}")
    # A Go program writes an empty string or null for a setting that it leaves at its default.
    flat = _flatten({key: value for key, value in data.items() if key not in ignored})
    flat = {key: value for key, value in flat.items() if value not in ("", None)}
    if "addr" in flat:
        flat["node.listen"] = flat.pop("addr")
    if "harvest.renew" not in flat:
        say("as in TrainPulse, leases are not renewed; set harvest.renew to let jobs outlast max_lease_ttl")
    if "harvest.idle_rule" not in flat:
        say(
            'a GPU with a paused trainer on it is not lent; harvest.idle_rule = "quiet" lends it, as TrainPulse does'
        )
    return {"harvest.renew": False} | flat


def _flatten(data: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in data.items():
        if isinstance(value, dict) and name != "guest_users":
            flat.update({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            flat[name] = value
    return flat
