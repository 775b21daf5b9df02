"""Requests to the storage service, and its own requests to the scheduler.

Each message to or from the service is one line of JSON, then any bytes that it carries.
"""

from typing import Annotated, Self

from msgspec import Meta
from msgspec.structs import replace

from sublet.contracts.base import Id, Message, Versioned
from sublet.contracts.rpc import Request
from sublet.contracts.snapshots import BLOB_BYTES, PIECE_BYTES, Blob, NodeSave

_PieceIndex = Annotated[int, Meta(ge=0, lt=BLOB_BYTES // PIECE_BYTES)]
_Places = Annotated[tuple[Annotated[str, Meta(max_length=5000)], ...], Meta(max_length=16)]


class Done(Message, frozen=True): ...


class BlobPlace(Message, frozen=True, kw_only=True):
    """Where a node can reach a blob directly. With neither a URL nor a folder, it goes through the service."""

    # For an upload: whether the store has it already.
    stored: bool = False
    url: str | None = None
    folder: str | None = None
    # The account that owns the folder.
    owner: tuple[int, int] | None = None


class Saved(Message, frozen=True):
    # Blobs that the manifest names and the store lacks. If there are any, nothing was recorded.
    missing: tuple[Blob, ...] = ()


# From nodes. Each names a lease, which must be the node's own and open, and reaches only the files of its user.
# A user who sends a folder uses the first two as well, with a random id in place of a lease's.


class OfferBlob(Request[BlobPlace], frozen=True, kw_only=True):
    """Ask for room for a blob. It is kept until the lease's next save is recorded, or a later save begins."""

    lease_id: Id
    save: int
    blob: Blob
    # How much this save has yet to send, with this blob.
    remaining_bytes: Annotated[int, Meta(ge=0, le=2**62)]
    direct: bool


class WritePiece(Request[Done], frozen=True):
    """Send a piece of an offered blob. The reply to the last piece comes once the blob is stored."""

    lease_id: Id
    blob: Blob
    index: _PieceIndex


class RecordSave(Request[Saved], frozen=True):
    """Finish a save. The reply comes once the job's record has it."""

    lease_id: Id
    save: NodeSave


class LocateBlob(Request[BlobPlace], frozen=True):
    lease_id: Id
    blob: Blob


class KeepPlaces(Request[Done], frozen=True):
    """Take these folders for the lease's job. It is refused if another unfinished job keeps one."""

    lease_id: Id
    places: _Places


# From nodes and users. A node gives `lease_id`. An admin may give `user`.


class Uptime(Message, frozen=True):
    """For how long the service has been serving. It has forgotten any request that was sent before."""

    seconds: float


class GetUptime(Request[Uptime], frozen=True): ...


class ReadPiece(Request[Done], frozen=True, kw_only=True):
    blob: Blob
    index: _PieceIndex
    # The snapshot that is being read, which is then kept for a minute more.
    manifests: Annotated[tuple[Blob, ...], Meta(max_length=1024)] = ()
    lease_id: Id | None = None
    user: str | None = None


class CheckBlob(Request[Done], frozen=True, kw_only=True):
    """Have a blob checked, and deleted if it is damaged, so that the next save sends it again."""

    blob: Blob
    lease_id: Id | None = None
    user: str | None = None


# From users and the hub.


class HoldManifest(Request[Saved], frozen=True):
    """Keep a sent folder until a job names it. This ends the offers that were made under `send_id`."""

    manifest: Blob
    send_id: Id = ""
    # A job that names it is about to be submitted. Otherwise it is kept for longer.
    for_a_job: bool = True


class Process(Message, frozen=True):
    pid: int
    version: str


class GetProcess(Request[Process], frozen=True):
    """Ask which process serves. It does not touch the store."""


class StoreUse(Message, frozen=True, kw_only=True):
    # Null for the broker's store.
    url: str | None
    used_bytes: int
    room_bytes: int
    # An admin is told of the whole store, and a user of their own share.
    is_share: bool


class CheckStore(Request[StoreUse], frozen=True):
    """Have a small blob written, read and deleted, and ask how full the store is."""


# From the storage service to the scheduler.


class Leader(Message, frozen=True):
    """The storage service beside the leading scheduler is the one that serves."""

    supervisor_id: str
    epoch: int
    # The store that jobs' snapshots name, if there are any.
    store_id: str | None


class GetLeader(Request[Leader], frozen=True): ...


class LeaseUser(Message, frozen=True):
    user: str


class GetLeaseUser(Request[LeaseUser], frozen=True):
    node: str
    lease_id: str


class SetPlaces(Request[Done], frozen=True):
    node: str
    request: KeepPlaces


class SetSave(Request[Done], frozen=True):
    node: str
    request: RecordSave
    epoch: int
    store_id: str


class WantedManifests(Message, frozen=True):
    manifests: tuple[Blob, ...]
    # Those of the request's leases that are still open.
    leases: tuple[str, ...]
    # Null on the last page.
    cursor: tuple[int, int] | None


class ListManifests(Request[WantedManifests], frozen=True):
    """List the manifests that a user's jobs name."""

    epoch: int
    user: str
    leases: tuple[str, ...]
    cursor: tuple[int, int] | None = None

    def next_page(self, page: WantedManifests) -> Self | None:
        return replace(self, cursor=page.cursor) if page.cursor else None


class DiskSpace(Versioned, frozen=True):
    """A broker's answer on `storage.disk`."""

    size_bytes: int
    free_bytes: int


class HeldManifests(Versioned, frozen=True):
    """One user's sent folders that no job may name yet, each with the Unix time at which its hold ends."""

    until: dict[Blob, float]


class StoreRecord(Versioned, frozen=True):
    """Where the fleet keeps its files. The id keeps apart fleets that were given the same `storage.url`."""

    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{12}\Z")]
    url: str | None
    # The store's own folder has been made in there. If it is missing now, its filesystem is not mounted.
    is_made: bool = False
