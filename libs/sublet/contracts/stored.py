"""Decoding a stored record whole, or not at all.

A reader of a stored record may write it again, so it must never drop a part that a newer Sublet wrote. Messages
in flight are decoded with msgspec alone, which skips unknown fields, so that a client can read a newer service.
"""

import re
from functools import cache
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin

import msgspec
from msgspec import Struct

from sublet.contracts.base import Versioned, encode
from sublet.errors import SubletError

_T = TypeVar("_T")


class NewerRecord(SubletError):
    def __init__(self, what: str, sign: str) -> None:
        advice = "upgrade this one, or if there is none newer, treat it as damaged"
        super().__init__(f"{what} was written by a newer Sublet ({sign}); {advice}")


class _Stamp(Versioned, frozen=True):
    """The fields that can be read from a record of any version."""

    type: Any = None


_decode_stamps = msgspec.json.Decoder(_Stamp | list[_Stamp]).decode


@cache
def _versions(kind: Any) -> dict[object, int]:
    """The current version of a record type, or of each type in a union or list, by its tag."""
    if isinstance(kind, type) and issubclass(kind, Versioned):
        (version,) = (it.default for it in msgspec.structs.fields(kind) if it.name == "v")
        return {kind.__struct_config__.tag: version}
    return {tag: version for part in get_args(kind) for tag, version in _versions(part).items()}


def check_version(data: bytes, kind: object, what: str) -> None:
    """Raise `NewerRecord`, which calls the record `what`, if its `v` is above that of its own type."""
    stamps, versions = _decode_stamps(data), _versions(kind)
    for stamp in stamps if isinstance(stamps, list) else [stamps]:
        known = versions.get(str(stamp.type), max(versions.values()))
        if stamp.v > known:
            raise NewerRecord(what, f"it has version {stamp.v}, and this one reads up to {known}")


def decode_stored(data: bytes, kind: type[_T] | UnionType, what: str) -> _T:
    """Decode a record. A newer version, field or value raises `NewerRecord`, and damage one of `DECODE_ERRORS`."""
    check_version(data, kind, what)
    try:
        record: _T = msgspec.json.decode(data, type=kind)
        if encode(record) != data:  # what this version wrote needs no second look
            msgspec.json.decode(data, type=_strict(cast(object, kind)))
    except msgspec.ValidationError as error:
        if unknown := re.fullmatch(r"(?s)Object contains unknown field `(.*?)`(?: - at `(.*)`)?", str(error)):
            raise NewerRecord(what, f"it has the unknown field `{unknown[2] or '$'}.{unknown[1]}`") from None
        if str(error).startswith(("Invalid enum value", "Invalid value")):  # of a `Literal`, or of a tag
            raise NewerRecord(what, str(error)) from None
        raise
    return record


@cache
def _strict(kind: Any) -> Any:
    """A type of the same shape, in which every struct refuses unknown fields."""
    if isinstance(kind, type) and issubclass(kind, Struct):
        fields = [(it.encode_name, _strict(it.type), None) for it in msgspec.structs.fields(kind)]
        kept = {name: getattr(kind.__struct_config__, name) for name in ("tag", "tag_field", "array_like")}
        return msgspec.defstruct(kind.__name__, fields, forbid_unknown_fields=True, gc=False, **kept)
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _strict(parts[0])
    if origin in (Union, UnionType, tuple, list, dict):
        return (Union if origin is UnionType else origin)[tuple(map(_strict, parts))]
    return kind
