"""Converting one setting, as a file, variable or flag gives it, to the type that the schema declares.

`msgspec.convert` accepts fewer spellings than people use (`yes`, `a,b`, `a=1,b=2`), and words its errors for programmers.
"""

import operator
import re
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import Meta
from msgspec.structs import fields

from sublet.config.schema import Check, Parse, is_section
from sublet.formats.suggest import did_you_mean

_BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1", "1.0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0", "0.0"], False),
}
_BOUNDS = {"ge": "greater than or equal to", "gt": "greater than", "le": "less than or equal to"}


class InvalidSetting(Exception):
    """Its message begins with the key, which goes on into a table as far as the entry at fault."""


def convert(given: object, kind: Any, key: str) -> Any:
    try:
        return _convert(given, kind, key)
    except ValueError as error:
        raise InvalidSetting(f"{key}: {error}") from None


def _expected(what: str, given: object) -> ValueError:
    return ValueError(f"Input should be {what}, not {given!r}")


def _convert(given: object, kind: Any, key: str) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _annotated(given, parts[0], parts[1:], key)
    if origin in (Union, UnionType):  # only `X | None` is used
        return None if given is None else _convert(given, parts[0], key)
    if origin is Literal:
        if given not in parts:
            raise _expected(" or ".join(", ".join(map(repr, parts)).rsplit(", ", 1)), given)
        return given
    if origin is tuple:
        if isinstance(given, str):
            given = [word.strip() for word in given.split(",") if word.strip()]
        if not isinstance(given, list | tuple):
            raise _expected("a list", given)
        return tuple(_convert(item, parts[0], key) for item in given)
    if origin is dict:
        return {_text(name): convert(it, parts[1], f"{key}.{name}") for name, it in _table(given).items()}
    if is_section(kind):
        return _section(_table(given), kind, key)
    if kind is str:
        return _text(given)
    return _boolean(given) if kind is bool else _number(given, kind)


def _annotated(given: object, kind: Any, notes: tuple[object, ...], key: str) -> Any:
    parse = next((note.function for note in notes if isinstance(note, Parse)), None)
    value = _convert(parse(given) if parse else given, kind, key)
    for note in notes:
        if isinstance(note, Check):
            value = note.function(value)
        elif isinstance(note, Meta):
            for comparison, words in _BOUNDS.items():
                bound = getattr(note, comparison)
                if bound is not None and not getattr(operator, comparison)(value, bound):
                    raise _expected(f"{words} {bound:.12g}", given)
    return value


def _section(table: dict[str, object], kind: Any, key: str) -> Any:
    """A section that is an item of a list or table, and so has no keys or variables of its own."""
    known = {field.name: field for field in fields(kind)}
    if unknown := [name for name in table if name not in known]:
        advice = did_you_mean(unknown[0], known, f"the keys here are {', '.join(known)}")
        raise ValueError(f"unknown key {unknown[0]!r}; {advice}")
    if missing := [name for name, field in known.items() if field.required and name not in table]:
        raise ValueError(f"{missing[0]} is missing")
    return kind(**{name: convert(it, known[name].type, f"{key}.{name}") for name, it in table.items()})


def _table(given: object) -> dict[str, object]:
    if isinstance(given, str):
        pairs = (entry.partition("=") for entry in given.split(","))
        return {name.strip(): value.strip() for name, _, value in pairs}
    if not isinstance(given, dict):
        raise _expected("a table", given)
    return given


def _text(given: object) -> str:
    with suppress(UnicodeEncodeError):  # a variable may hold any bytes
        if isinstance(given, str):
            return given.encode().decode()
    raise _expected("a valid string", given)


def _boolean(given: object) -> bool:
    if (value := _BOOLEANS.get(str(given).lower())) is None:
        raise _expected("a valid boolean", given)
    return value


def _number(given: object, kind: type[int] | type[float]) -> float:
    # `cap = false` would be a cap of 0, and `idle_temp_max = true` a limit of 1 °C.
    if isinstance(given, bool):
        raise ValueError(f"{str(given).lower()} is not a number; write one, or leave it out")
    with suppress(ValueError, OverflowError):
        if isinstance(given, str | int | float):
            return float(given) if kind is float else int(re.sub(r"\.0+$", "", str(given).strip()))
    raise _expected("a valid integer" if kind is int else "a valid number", given)
