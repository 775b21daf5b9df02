"""An executor's requests on `checkpoint.<node>`. Each message is one line of JSON, then any bytes that it carries."""

from typing import Annotated

from msgspec import Meta, Struct

from sublet.contracts.base import Id, Message
from sublet.contracts.rpc import Request

PIECE_BYTES = 2**18

_UploadId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]


class Checkpoint(Struct, frozen=True):
    """A tar file in the object store."""

    name: str
    size_bytes: int
    sha256: str
    attempt: int


class Answer(Message, frozen=True):
    cursor: int = 0
    # Set if asking again would not help.
    refusal: str | None = None
    # The request did not go through. An upload has to begin again.
    interrupted: bool = False


class PutPiece(Request[Answer], frozen=True):
    lease_id: Id
    upload: _UploadId
    offset: int


class Commit(Request[Answer], frozen=True):
    """Finish an upload. The reply comes once the job's record names it."""

    lease_id: Id
    upload: _UploadId
    size_bytes: int
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class GetPiece(Request[Answer], frozen=True):
    """Read the next piece of the checkpoint that the lease's job has."""

    lease_id: Id
    cursor: Annotated[int, Meta(ge=0, lt=2**62)] = 0
