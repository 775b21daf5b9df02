"""Reading the text, TOML and JSON files that people write."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

from sublet.errors import SubletError
from sublet.formats.text import decode_text
from sublet.units import format_size

_MOST_BYTES = 64 * 2**20
_MOST_PIPED_TABLE_BYTES = 256 * 2**20


def read_bytes(path: Path, kind: str, most_bytes: int | None = _MOST_BYTES) -> bytes:
    """Read a file up to a limit, since a device or a pipe may never end. With None, a real file may be of any size."""
    try:
        with path.open("rb") as file:
            limit = most_bytes or max(os.fstat(file.fileno()).st_size * 2, _MOST_PIPED_TABLE_BYTES)
            pieces, size = [], 0
            while size <= limit and (piece := file.read(2**20)):
                pieces.append(piece)
                size += len(piece)
    except OSError as error:
        raise SubletError(f"cannot read the {kind} {path}: {error.strerror}") from None
    if size > limit:
        raise SubletError(f"the {kind} {path} is over {format_size(limit)}; name a smaller file")
    return b"".join(pieces)


def read_text(path: Path, kind: str, most_bytes: int | None = _MOST_BYTES) -> str:
    try:
        text = decode_text(read_bytes(path, kind, most_bytes))
    except ValueError as error:
        raise SubletError(f"{path}: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
