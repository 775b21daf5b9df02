"""Decoding a stored record whole, or not at all.

A reader of a stored record may write it again, so it must never drop a part that a newer Sublet wrote. Messages
in flight are decoded with msgspec alone, which skips unknown fields, so that a client can read a newer service.
"""

from collections.abc import Iterator
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Struct

from sublet.contracts.base import Versioned, encode
from sublet.errors import SubletError

_T = TypeVar("_T")


class NewerRecord(SubletError):
    def __init__(self, what: str, sign: str) -> None:
        super().__init__(f"{what} was written by a newer Sublet ({sign}); upgrade this one")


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
    except msgspec.ValidationError as error:
        if str(error).startswith(("Invalid enum value", "Invalid value")):  # of a `Literal`, or of a tag
            raise NewerRecord(what, str(error)) from None
        raise
    # The search is slow, and what this version wrote needs none.
    if encode(record) != data and (field := next(_unknown_fields(msgspec.json.decode(data), record), None)):
        raise NewerRecord(what, f"it has the unknown field `{field}`")
    return record


@cache
def _attributes(kind: type[Struct]) -> dict[str, str]:
    return dict(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))


def _unknown_fields(written: object, decoded: object, path: str = "$") -> Iterator[str]:
    """The path of each field in the plain JSON that the decoded value has no place for."""
    if isinstance(written, dict) and isinstance(decoded, Struct):
        attributes = _attributes(type(decoded))
        for name, value in written.items():
            if name not in attributes:
                if name != decoded.__struct_config__.tag_field:
                    yield f"{path}.{name}"
            elif value and isinstance(value, dict | list):
                yield from _unknown_fields(value, getattr(decoded, attributes[name]), f"{path}.{name}")
    elif isinstance(written, dict) and isinstance(decoded, dict):
        for name, item in zip(written, decoded.values(), strict=False):
            yield from _unknown_fields(written[name], item, f"{path}.{name}")
    elif isinstance(written, list) and isinstance(decoded, list | tuple):
        for index, (value, item) in enumerate(zip(written, decoded, strict=False)):
            yield from _unknown_fields(value, item, f"{path}[{index}]")
