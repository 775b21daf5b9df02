"""Files that people write: text, TOML, JSON or CSV, from any editor."""

import csv
import io
import json
import tomllib
from collections.abc import Iterator, Sequence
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


def read_rows(path: Path, kind: str, columns: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each row's place, for an error, and its cells in the order of `columns`. Other columns are passed over."""
    text = read_text(path, kind).lstrip()
    separator = max(",;\t", key=text.partition("\n")[0].count)
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        heading = [cell.strip().lower() for cell in next(rows, [])]
        if any(heading.count(name) != 1 for name in columns):
            raise SubletError(f"{path}: its first line must name the columns {','.join(columns)}, once each")
        places = [heading.index(name) for name in columns]
        for row in rows:
            if any(map(str.strip, row)):
                if len(row) != len(heading):
                    raise SubletError(
                        f"{path}, line {rows.line_num}: {len(row)} cells, under {len(heading)} headings"
                    )
                yield f"{path}, line {rows.line_num}", [row[at].strip() for at in places]
    except csv.Error as error:
        raise SubletError(f"{path}, line {rows.line_num} is not CSV: {error}") from None


def as_cell(text: str) -> str:
    """Users' text, such that no spreadsheet takes it for a formula."""
    return (
        f"'{text}"
        if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
        else text
    )
