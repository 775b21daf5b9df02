"""An executor's requests on `checkpoint.<node>`. Each message is one line of JSON, then any bytes that it carries."""

from typing import Annotated

from msgspec import Meta, Struct

from sublet.contracts.base import Id, Message

PIECE_BYTES = 2**18

_Upload = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]


class Checkpoint(Struct, frozen=True):
    """A tar file in the object store."""

    name: str
    size_bytes: int
    sha256: str
    attempt: int


class PutPiece(Message, frozen=True):
    lease_id: Id
    upload: _Upload
    offset: int


class Commit(Message, frozen=True):
    """Answered once the job's record names this upload."""

    lease_id: Id
    upload: _Upload
    size_bytes: int
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class GetPiece(Message, frozen=True):
    """Of the checkpoint that the lease's job has."""

    lease_id: Id
    cursor: Annotated[int, Meta(ge=0, lt=2**62)] = 0


class Answer(Message, frozen=True):
    cursor: int = 0
    # Set if asking again would not help.
    refusal: str | None = None
    # The upload has to begin again.
    interrupted: bool = False


CheckpointRequest = PutPiece | Commit | GetPiece
