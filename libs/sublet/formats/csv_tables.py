"""Reading and writing CSV tables, as spreadsheets save and open them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sublet.errors import SubletError
from sublet.formats.documents import read_text
from sublet.units import plural

_TITLE_LINES = 50


def _column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


class Table:
    """A CSV file, as a script or a spreadsheet saves it. Its header names each of `required`, and may come below a title."""

    def __init__(self, path: Path, kind: str, required: Sequence[str]) -> None:
        self._path = path
        self._lines = io.StringIO(read_text(path, kind, None)).readlines()
        headers = (
            (number, separator, names)
            for number, line in enumerate(self._lines[:_TITLE_LINES], 1)
            for separator in ",;\t|"
            if set(required) <= set(names := [_column_name(cell) for cell in line.split(separator)])
        )
        if not (header := next(headers, None)):
            raise SubletError(
                f"{path} has no header; its first line must name the columns {','.join(required)}"
            )
        self._header_line, self.separator, self.columns = header

    def rows(self, wanted: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
        """Each row's file and line, for use in errors, and its cells in the wanted columns."""
        if repeated := [name for name in wanted if self.columns.count(name) > 1]:
            raise SubletError(f"{self._path} has two columns named {repeated[0]}; delete one")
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
                if any(_column_name(cells[at]) != self.columns[at] for at in places):
                    yield where(), [cells[at] for at in places]
        except csv.Error as error:
            raise SubletError(f"{where()}: {error}; check its quotes") from None


def as_cell(text: str) -> str:
    """A user's text, escaped so that no spreadsheet takes it for a formula."""
    like_a_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if like_a_formula else text
