"""Files that people write: text, TOML, JSON or CSV, from any editor."""

import csv
import io
import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sublet.errors import SubletError
from sublet.units import format_size, plural

_TITLE_LINES = 50
_MOST_BYTES = 64 * 2**20
_MOST_PIPED_TABLE_BYTES = 256 * 2**20


def read_bytes(path: Path, kind: str, most_bytes: int | None = _MOST_BYTES) -> bytes:
    """Reading stops at the limit, since a device or a pipe may never end. With None, a real file may be of any size."""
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
    raw = read_bytes(path, kind, most_bytes)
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


def _column(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


class Table:
    """CSV, as a script or a spreadsheet saves it. Its header names each of `required`, and may come below a title."""

    def __init__(self, path: Path, kind: str, required: Sequence[str]) -> None:
        self._path = path
        self._lines = io.StringIO(read_text(path, kind, None)).readlines()
        headers = (
            (number, separator, names)
            for number, line in enumerate(self._lines[:_TITLE_LINES], 1)
            for separator in ",;\t|"
            if set(required) <= set(names := [_column(cell) for cell in line.split(separator)])
        )
        if not (header := next(headers, None)):
            raise SubletError(
                f"{path} has no header; its first line must name the columns {','.join(required)}"
            )
        self._header_line, self.separator, self.columns = header

    def rows(self, wanted: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
        """Each row's place, for an error, and its cells in these of its `columns`."""
        for name in (it for it in wanted if self.columns.count(it) > 1):
            raise SubletError(f"{self._path} has two columns named {name}; delete one")
        places = [self.columns.index(name) for name in wanted]
        body = self._lines[self._header_line :]
        reader = csv.reader(body, delimiter=self.separator, skipinitialspace=True, strict=True)

        def where() -> str:
            return f"{self._path}, line {self._header_line + reader.line_num}"

        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if not any(cells) or cells[0].startswith("# "):
                    continue
                if len(cells) <= max(places) or any(cells[len(self.columns) :]):
                    raise SubletError(
                        f"{where()}: it has {plural(len(cells), 'cell')} where the header has "
                        f"{len(self.columns)}; mend the row, or delete it"
                    )
                # Files that have been joined repeat the header.
                if any(_column(cells[at]) != self.columns[at] for at in places):
                    yield where(), [cells[at] for at in places]
        except csv.Error as error:
            raise SubletError(f"{where()}: {error}; check its quotes") from None


def read_rows(path: Path, kind: str, columns: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    return Table(path, kind, columns).rows(columns)


def as_cell(text: str) -> str:
    """Users' text, such that no spreadsheet takes it for a formula."""
    return (
        f"'{text}"
        if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
        else text
    )
