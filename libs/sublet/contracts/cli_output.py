"""Results that commands build themselves: checks, members, `sublet get`, `sublet top` and `sublet trace`."""

from typing import Literal

from msgspec import Struct

from sublet.contracts.credentials import Role
from sublet.contracts.gpus import Gpu
from sublet.contracts.jobs import Job, JobState


class Check(Struct, frozen=True):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str | None = None


class Listed(Struct, frozen=True):
    """A member of the fleet, and where the admin's folder keeps its credentials."""

    name: str
    role: Role
    folder: str


Phase = Literal["queued", "starting", "running", "hand-back", "forgotten"]


class Overview(Struct, frozen=True, kw_only=True):
    """The fleet, and the newest of the unfinished jobs that the caller may see, oldest first."""

    at: float
    gpus: tuple[Gpu, ...]
    running: tuple[Job, ...]
    queued: tuple[Job, ...]
    more_running: bool = False
    more_queued: bool = False


class Span(Struct, frozen=True, kw_only=True):
    """One phase of a job. `forgotten` is the time before the oldest attempt that the job's record keeps."""

    phase: Phase
    attempt: int | None = None
    # When it began, counted from the job's submission.
    offset_seconds: float
    seconds: float
    ongoing: bool = False
    detail: str = ""


class Lifecycle(Struct, frozen=True, kw_only=True):
    id: str
    state: JobState
    trace_id: str
    submitted_at: float
    seconds: float
    spans: tuple[Span, ...]


class Fetched(Struct, frozen=True):
    """What `sublet get` wrote. `unchanged` counts the files that were there already."""

    job_id: str
    folder: str
    files: int
    size_bytes: int
    unchanged: int
    # For an array: its tasks that have saved nothing, or whose files have been removed.
    tasks_with_no_files: int = 0
    # When results are brought back to a sent folder: the paths that were not written, each with why.
    left: dict[str, str] = {}
    # Where it moved the local files that it replaced.
    set_aside: str | None = None
