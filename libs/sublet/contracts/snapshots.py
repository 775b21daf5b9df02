"""What a job's record says of its files, and the manifests in which those are stored.

A snapshot has a manifest for each node of its attempt. A manifest lists files as runs of blobs, and is a blob itself.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sublet.contracts.base import Versioned

# A blob's SHA-256, and its size in bytes.
BLOB_NAME = r"[0-9a-f]{64}-[1-9][0-9]{0,6}"
Blob = Annotated[str, Meta(pattern=rf"^{BLOB_NAME}\Z")]
# From when to when, in Unix seconds.
Period = tuple[float, float]

PIECE_BYTES = 1_024_000
BLOB_BYTES = 8 * PIECE_BYTES
MAX_FILES = 100_000
# The name of SUBLET_CHECKPOINT_DIR among a manifest's folders. The others are named as in the job's `keep`.
CHECKPOINT_FOLDER = ""
# The name there of what a job made or changed in its copy of a sent folder, outside its kept folders.
CHANGES_FOLDER = ".sublet-changes"
# The one folder in the manifest of a sent folder.
SENT_FOLDER = ""

_Path = Annotated[str, Meta(max_length=4096, pattern=r"^[^\x00]*\Z")]


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """A file, a folder or a link."""

    kind: Literal["file", "folder", "link"]
    mode: Annotated[int, Meta(ge=0, le=0o777)]
    mtime_ns: Annotated[int, Meta(ge=-(2**62), le=2**62)]
    size: Annotated[int, Meta(ge=0)] = 0
    # A large file is these blobs, one after another. A small one lies at `offset` in one blob, beside others.
    blobs: tuple[Blob, ...] = ()
    offset: Annotated[int, Meta(ge=0)] = 0
    # A small file's SHA-256.
    digest: str = ""
    target: str = ""


class Manifest(Versioned, frozen=True, forbid_unknown_fields=True):
    # By kept folder, and then by path within it.
    folders: dict[str, dict[str, Entry]]


class SentFolder(Struct, frozen=True, kw_only=True):
    """A folder of the user's as it was when it was sent. Each attempt runs in a copy of it."""

    # Its real path on the machine that sent it.
    folder: _Path
    # Null until the client has sent it.
    manifest: Blob | None = None
    file_count: Annotated[int, Meta(ge=0, le=MAX_FILES)] = 0
    size_bytes: Annotated[int, Meta(ge=0, le=2**62)] = 0
    # Paths within it that go first on PYTHONPATH, so that Python does not import from the original.
    imports: Annotated[tuple[_Path, ...], Meta(max_length=64)] = ()

    def within(self, path: str | None) -> str | None:
        """The path inside the copy for one on the sender's machine, if it has one. Null stands for the top."""
        inner = f"{path or self.folder}/".removeprefix(f"{self.folder}/")
        return None if inner.startswith("/") or ".." in inner.split("/") else inner.rstrip("/")


class Snapshot(Struct, frozen=True, kw_only=True):
    """One whole saved state of a job's kept folders."""

    # It grows with each snapshot that has new work. One that holds only logs has 0.
    generation: int
    # One for each node, in order. Null is a node with no files.
    manifests: tuple[Blob | None, ...]
    size_bytes: int
    file_count: int
    saved_at: float
    attempt: int
    # Which of the nodes wrote its new work.
    writers: tuple[int, ...] = ()
    store_id: str = ""


class NodeSave(Struct, frozen=True, kw_only=True):
    """One node's part of the next snapshot."""

    manifest: Blob | None
    size_bytes: Annotated[int, Meta(ge=0, le=2**62)]
    file_count: Annotated[int, Meta(ge=0, le=2**31)]
    # The generation that the attempt began with, if any.
    resumed_from: int | None = None
    # When the newest work in it was written. Null if this attempt has saved none, or only logs.
    work_at: float | None = None
    # The node is not in the middle of writing more.
    settled: bool = True
    # The guest has gone, so the node will send no other. With `complete`, it exited with code 0.
    final: bool = False
    complete: bool = False


class JobFiles(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Two at most, newest first.
    snapshots: tuple[Snapshot, ...] = ()
    # Why the job's latest files are not being saved, or were not.
    unsaved: str | None = None
    # When the files of a finished job are removed, or were.
    kept_until: float | None = None
    # The generation from which an attempt failed at once, and whether the next one gets the older instead.
    suspect: int | None = None
    use_older: bool = False
    # Each node's latest save in the open attempt, and since when one has waited for the other nodes.
    saves: tuple[NodeSave | None, ...] = ()
    waiting_since: float | None = None
    # When the job, or one that it is a retry of, could write to its kept folders.
    wrote: tuple[Period, ...] = ()
    # The folders on nodes' disks that it keeps. No other job may keep one until it has finished.
    places: tuple[str, ...] = ()
    # A retry has the key of the first job, so that its checkpoint folder has the same path.
    key: str | None = None
    # For an array: those whose tasks' files its own tasks take over, newest first, each with whether they leave out
    # the snapshots.
    retry_of: tuple[tuple[str, bool], ...] = ()
    # The store keeps the folder that was sent with it. An array holds that of its tasks.
    holds_sent: bool = False


class Generation(Struct, frozen=True):
    number: int
    manifests: tuple[Blob | None, ...]


class Resume(Struct, frozen=True, kw_only=True):
    """What an attempt starts from."""

    # The node restores the first that is undamaged.
    generations: tuple[Generation, ...]
    # Only a file that was changed in one of these periods may be moved aside.
    wrote: tuple[Period, ...]
    # The attempt before failed at once on a newer generation.
    is_older: bool = False
