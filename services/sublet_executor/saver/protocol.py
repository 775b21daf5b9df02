"""What the executor and a saver say to each other, as lines of JSON on the saver's standard input.

The first line is a `Setup`. Then, for each lease, `Open` is answered with `Ready`, and `Close` with `Closed`.
"""

from typing import Literal

import msgspec
from msgspec import Struct

from sublet.config.schema import Checkpoints
from sublet.contracts.base import Message
from sublet.contracts.credentials import Credentials
from sublet.contracts.leases import EndReason, Launch

# A second socket, on which the lease's inotify instance comes with each `Open`.
WATCH_DESCRIPTOR = 3

# `stopped` is exit code 0 after SIGTERM, and `finished` is exit code 0 unasked.
Ending = Literal["killed", "stopped", "finished"]


class Setup(Struct, frozen=True, kw_only=True):
    version: str
    node: str
    credentials: Credentials
    settings: Checkpoints
    min_free_disk: int | None
    scratch: str
    log_level: str
    log_format: str


class Place(Struct, frozen=True):
    """Where one kept folder is."""

    name: str
    # The folder on the host, and the path at which the guest finds it.
    folder: str
    seen_as: str
    # It is the user's own, and not the lease's.
    own: bool = False


class Recorded(Message, frozen=True):
    """What this node has saved so far, so that another saver can go on from there."""

    resumed_from: int | None = None
    manifest: str | None = None
    work_at: float | None = None


class Open(Message, frozen=True, kw_only=True):
    lease_id: str
    launch: Launch
    # UID, GID and further groups. None is the node's own account.
    account: tuple[int, int, tuple[int, ...]] | None
    # What the sandbox shows, if there is one.
    view: list[tuple[str, str]] | None
    # The checkpoint folder, unless another node saves it.
    checkpoint: Place | None
    # For each folder in the launch's `keep`: the lease's own, which stands in if the guest cannot write to the user's.
    stand_ins: tuple[str, ...]
    # Where the job's copy of its sent folder goes. Its kept folders then lie inside that.
    copy: Place | None = None
    # Where a node that runs version 0.1 would have left the job's checkpoint on a shared filesystem.
    old_archives: str | None
    # Set if the guest may have begun. Nothing is restored then, and `places` are those that were found before.
    recorded: Recorded | None = None
    places: tuple[Place, ...] = ()


class Running(Message, frozen=True):
    keeper_pid: int


class Stopping(Message, frozen=True):
    """The guest has been told to stop, or has ended."""


class Close(Message, frozen=True):
    # None if the guest never ran.
    ending: Ending | None
    # The job is not expected to run again, so its changes to its copy of the sent folder are results.
    is_last: bool = False


class Located(Message, frozen=True):
    """The kept folders are found, and those of the user's own are this job's to write in."""

    places: tuple[Place, ...]


class Ready(Message, frozen=True):
    recorded: Recorded


class CannotStart(Message, frozen=True):
    reason: EndReason
    detail: str


class Note(Message, frozen=True):
    """A line for the job's log."""

    text: str


class Problem(Message, frozen=True):
    """Why files are not being saved. None says that they are again."""

    text: str | None


class Busy(Message, frozen=True):
    """Bytes are moving, or else the saver is waiting for the store."""

    moving: bool


class Closed(Message, frozen=True):
    # Why the last files were not saved.
    problem: str | None = None


Order = Open | Running | Stopping | Close
Report = Located | Ready | CannotStart | Recorded | Note | Problem | Busy | Closed

decode_order = msgspec.json.Decoder(Order).decode
decode_report = msgspec.json.Decoder(Report).decode
