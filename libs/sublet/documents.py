"""Files that people write: text, TOML or JSON, from any editor."""

import json
import tomllib
from pathlib import Path
from typing import Any

from sublet.errors import SubletError


def read_text(path: Path, kind: str) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise SubletError(f"cannot read the {kind} {path}: {error.strerror}") from None
    try:
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise SubletError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None


def read(path: Path, kind: str, example: str) -> dict[str, Any]:
    text = read_text(path, kind)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        data = json.loads(text, object_pairs_hook=_no_repeats) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "" if is_json else '; text and durations need quotes, as in time = "5m"'
        raise SubletError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}{hint}") from None
    if not isinstance(data, dict):
        raise SubletError(f"{path} must hold one JSON object, like {example}")
    return data


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if key in seen:
            raise ValueError(f"{key!r} is given twice")
        seen[key] = value
    return seen
