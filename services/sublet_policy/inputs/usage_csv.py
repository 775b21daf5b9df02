"""Reads recorded usage from a CSV file, for `sublet policy replay`."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

from sublet.contracts.policies import Kind, Policy
from sublet.contracts.usage import ProgramUse, UserUse
from sublet.errors import SubletError
from sublet.formats import csv_tables
from sublet.units import parse_size
from sublet_policy.engine.simulator import Sample

_KEYS = ("time_s", "host", "user")
_AMOUNTS = ("cpu_cores", "memory_bytes", "gpus", "idle_gpus", "gpu_memory_bytes")
_COLUMNS = (*_KEYS, *_AMOUNTS, "kind", "groups", "program")
_UNKNOWN = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
# Like 1,234,567 or 1'234, where the marks cannot be a decimal point.
_WITH_THOUSANDS_MARKS = (
    r"[1-9]\d{0,2}(?:([,.' \u00a0\u202f])\d{3})(?:\1\d{3})+|[1-9]\d{0,2}[' \u00a0\u202f]\d{3}"
)

_Amounts = dict[str, float | None]


def read(path: Path, policies: Sequence[Policy], say: Callable[[str], None]) -> list[Sample]:
    """Read the file's samples. With no `kind` column, a row counts for policies of either kind."""
    needed: dict[str, str] = {
        ("gpus" if key == "gpu_hours" else key): it.name for it in policies for key in it.above
    }
    table = csv_tables.Table(path, "usage file", _KEYS)
    if missing := needed.keys() - set(table.columns):
        name = min(missing)
        raise SubletError(f"{path} has no column {name}, which policy {needed[name]!r} needs; add it")
    columns, separator = [it for it in _COLUMNS if it in table.columns], table.separator
    kinds = sorted({it.kind for it in policies}) or ["login"]
    # By time, host, user and kind: the groups, and each program's amounts.
    found: dict[tuple[float, str, str, Kind], tuple[tuple[str, ...], dict[str, _Amounts]]] = {}
    for where, cells in table.rows(columns):
        row = dict(zip(columns, cells, strict=True))
        try:
            time_s = _number("time_s", row["time_s"], separator)
            if time_s is None or not row["host"] or not row["user"]:
                raise ValueError("time_s, host and user must all be given; fill them in, or delete the row")
            amounts = {key: _number(key, row[key], separator) for key in _AMOUNTS if key in row}
            if (named := row.get("kind", "").lower()) not in ("", *get_args(Kind)):
                raise ValueError(f"kind is {named!r}; write login or guest")
            for kind in (it for it in kinds if named in ("", it)):
                groups = tuple(row.get("groups", "").split())
                _, programs = found.setdefault((time_s, row["host"], row["user"], kind), (groups, {}))
                if programs.setdefault(row.get("program", ""), amounts) != amounts:
                    raise ValueError(
                        f"{row['user']} on {row['host']} has other values at the same time_s, {row['time_s']}; "
                        "keep one row, or tell them apart with a program column"
                    )
        except ValueError as error:
            raise SubletError(f"{where}: {error}") from None
    if not found:
        say(f"{path} has no rows of use")
    return [Sample(at, host, _use(user, kind, *rest)) for (at, host, user, kind), rest in found.items()]


def _use(user: str, kind: Kind, groups: tuple[str, ...], programs: dict[str, _Amounts]) -> UserUse:
    def total(key: str) -> float | None:
        known = [value for it in programs.values() if (value := it.get(key)) is not None]
        return sum(known) if known else None

    return UserUse(
        kind=kind,
        user=user,
        groups=groups,
        cpu_cores=total("cpu_cores"),
        memory_bytes=total("memory_bytes"),
        gpus=total("gpus") or 0,
        idle_gpus=total("idle_gpus"),
        gpu_memory_bytes=total("gpu_memory_bytes"),
        programs=tuple(
            ProgramUse(
                path=path,
                name=path.rpartition("/")[2],
                cpu_cores=it.get("cpu_cores") or 0,
                memory_bytes=it.get("memory_bytes") or 0,
            )
            for path, it in programs.items()
            if path
        ),
    )


def _number(column: str, text: str, separator: str) -> float | None:
    if text.lower() in _UNKNOWN:
        return None
    plain = text
    if re.fullmatch(_WITH_THOUSANDS_MARKS, text):
        plain = re.sub(r"\D", "", text)
    elif re.fullmatch(r"[1-9]\d{0,2},\d{3}" if separator != ";" else r"[1-9]\d{0,2}[,.]\d{3}", text):
        raise ValueError(
            f"{column} is {text!r}, which may be thousands or a fraction; save the file with commas between "
            "cells, a point for fractions, and no marks for thousands"
        )
    try:
        value = float(plain.replace(",", "."))
    except ValueError:
        try:
            value = parse_size(text) if column.endswith("_bytes") else math.nan
        except ValueError:
            value = math.nan
    if not 0 <= value <= 1e18:
        example = "seconds from any start, like 600" if column == "time_s" else "a number from 0 up, like 1.5"
        raise ValueError(f"{column} is {text!r}; write {example}")
    return value
