"""The base types of all messages and stored records."""

import re
from typing import Annotated, NamedTuple

import msgspec

# All that `msgspec.json` raises for bytes from outside.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

# Bounds on what a node may send, since the scheduler stores it and sends it on.
Id = Annotated[str, msgspec.Meta(max_length=64, pattern=r"^[ -~]*$")]
MAX_TEXT_CHARACTERS = 400
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_CHARACTERS)]
UnixTime = Annotated[float, msgspec.Meta(ge=0, le=1e11)]

encode = msgspec.json.encode


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Versioned(msgspec.Struct, frozen=True, kw_only=True):
    """A message or stored record. The default of `v` is the current version of that one type.

    To raise a type's version, declare `v: int = 2` in it, or in a base of its own. That class must be `kw_only`.
    """

    v: int = 1


class Message(Versioned, frozen=True, tag_field="type", tag=_snake_case):
    """A message that shares its subject or socket with others, and so names its type."""


class Now(NamedTuple):
    """The time, handed to deciding code. Deadlines use `clock`. `wall` is only ever shown to people."""

    clock: float
    wall: float


def trace_id(traceparent: str) -> str:
    return traceparent.split("-")[1]
