"""Submissions, and the record of each job with its attempts and its output."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sublet.contracts.base import Versioned
from sublet.contracts.checkpoints import Checkpoint
from sublet.contracts.job_notices import JobNotice
from sublet.contracts.job_spec import JobSpec, Label
from sublet.contracts.layouts import Layout
from sublet.contracts.lease_usage import Usage
from sublet.contracts.leases import EndReason, LeaseEnded, LeaseStatus, OwnerSignal
from sublet.contracts.open_enum import Open
from sublet.contracts.snapshots import JobFiles, Snapshot

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled", "expired", "rejected"]
OutputStream = Literal["stdout", "stderr", "sublet"]

MAX_SUBMISSION_BYTES = 128 * 1024
# The limit for a submission that has lines.
MAX_SWEEP_BYTES = 512 * 1024

# Clients add these, so that `python` means on the node what it meant in the caller's shell.
CARRIED_VARIABLES = ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYENV_VERSION")


class Submission(JobSpec, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The body of `job.submit`. Admission parses the fields declared here into a job's `array` and `layout`."""

    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    # Tasks like "1-500%20". Their lines, if any, come as a list, or joined by newlines and packed with zlib.
    array: Annotated[str, Meta(max_length=2**16)] | None = None
    each_line: tuple[str, ...] | None = None
    packed_lines: bytes | None = None
    # A task for each combination of these values. Each replaces `{name}` in `command`, `env` and `keep`.
    grid: dict[str, tuple[str, ...]] | None = None
    # When more tasks than this have failed, the rest are cancelled.
    max_fails: Annotated[int, Meta(ge=0, le=10**9)] | None = None
    # In any of the spellings in docs/layouts.md.
    layout: dict[str, int | float | str | bool | None] | None = None
    v: Annotated[int, Meta(ge=1, le=1)] = 1

    def __post_init__(self) -> None:
        self.validate()


class Retry(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A request on `job.submit` for a new job like one that has finished."""

    retry: Label
    # For an array: retry only the tasks that did not succeed.
    failed: bool = False
    # Start from nothing, and not from the old job's files.
    fresh: bool = False
    # These replace the old job's. A time limit of 0 is none.
    ttl_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    memory_bytes: Annotated[int, Meta(ge=2**24, le=2**60)] | None = None
    v: Annotated[int, Meta(ge=1, le=1)] = 1


class Held(Struct, frozen=True):
    """An order that a job starts no attempt. Only an admin can lift one that is not by the job's own user."""

    by: str
    reason: str = ""


class Array(Struct, frozen=True, kw_only=True):
    """An array's progress. A task gets a record of its own, with the id ARRAY_INDEX, when it is first placed."""

    indices: str
    size: int
    limit: int | None = None
    max_fails: int | None = None
    has_lines: bool = False
    grid: dict[str, tuple[str, ...]] = {}
    # Its tasks, by state. An expired one counts as failed.
    queued: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    # The first `reached` indices have records. So do those in `early`, which were cancelled ahead of their turn.
    reached: int = 0
    early: tuple[int, ...] = ()
    # The indices among the first `reached` that have no record after all, because they were held at their turn.
    passed_over: tuple[int, ...] = ()
    # Of the tasks with no record: those that are held singly, and by whom; and those let go while the array is held.
    held_tasks: tuple[int, ...] = ()
    tasks_held: Held | None = None
    released_tasks: tuple[int, ...] = ()
    # How many tasks have a record and are unfinished.
    active: int = 0
    # Why no more tasks will start.
    stopped: str | None = None
    # Whether that leaves the tasks that have a record to go on.
    lets_tasks_finish: bool = False

    @property
    def unrecorded(self) -> int:
        return self.size - self.reached - len(self.early) + len(self.passed_over)

    @property
    def tally(self) -> str:
        states = "running", "queued", "succeeded", "failed", "cancelled"
        return ", ".join(f"{getattr(self, state)} {state}" for state in states if getattr(self, state))


class _Located(Struct, frozen=True, kw_only=True):
    """A lease, and the GPUs and the executor that it was granted to."""

    node: str
    lease_id: str
    gpus: tuple[int, ...]
    gpu_uuids: tuple[str, ...]
    executor_start_id: str

    @property
    def location(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _Located.__struct_fields__}


class Part(_Located, frozen=True, kw_only=True):
    """An attempt's lease on one node."""

    ranks: tuple[int, ...] = ()
    cores: int = 0
    outcome: LeaseEnded | None = None


class Attempt(_Located, frozen=True, kw_only=True):
    """One try at running a job, with the lease on its first node. Times are Unix seconds."""

    number: int
    simulated: bool = False
    status: LeaseStatus | Literal["lost"] = "running"
    reason: Open[EndReason] | None = None
    detail: str = ""
    exit_code: int | None = None
    granted_at: float
    started_at: float | None = None
    ended_at: float | None = None
    owner_signal: Open[OwnerSignal] | None = None
    handback_seconds: float | None = None
    # When it wrote the newest work that was saved for the next attempt.
    saved_at: float | None = None
    # How many chunks of output it wrote, if its node reported that.
    output_chunks: int | None = None
    # For a job with a layout: a part for each node, `node` first, and the layout's counts on those nodes.
    parts: tuple[Part, ...] = ()
    gpu_ranks: int = 0
    gpus_per_rank: int = 0
    # What it used, or has used so far. Null if one of its nodes has not said.
    usage: Usage | None = None
    # The last lines that it wrote to standard error. Only a job's latest failure has them.
    stderr_tail: str | None = None

    @property
    def leases(self) -> tuple[Part, ...]:
        return self.parts or (Part(**self.location),)

    @property
    def place(self) -> str:
        if len(self.parts) > 1:
            names = [part.node for part in self.parts]
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            return ("simulated " if self.simulated else "") + f"nodes {', '.join(names[:4])}{more}"
        kind = ("simulated " if self.simulated else "") + ("GPU" if len(self.gpus) == 1 else "GPUs")
        return f"{kind} {','.join(map(str, self.gpus))} of {self.node}"

    @property
    def last_line(self) -> str:
        """The line that ends this attempt's log. It comes from the record, so a lost attempt has one too."""
        verb = {"released": "ended", "preempted": "was preempted", "lost": "was lost"}.get(self.status)
        return f"[sublet] attempt {self.number} on {self.place} {verb or self.status}: {self.detail}\n"


class Job(JobSpec, frozen=True, kw_only=True):
    """A job, as stored in the journal. Users get it with the values in `env`, and the paths of webhooks, hidden."""

    v: int = 1
    id: str
    user: str
    state: JobState
    reason: str = ""
    exit_code: int | None = None
    attempts: tuple[Attempt, ...] = ()
    # It is empty if the submission could not be decoded.
    command: tuple[str, ...] = ()
    layout: Layout | None = None
    array: Array | None = None
    # An array's packed lines. Users do not get them back, and the journal does not repeat them.
    lines: bytes | None = None
    # For a task of a grid: its value for each name.
    grid_values: dict[str, str] = {}
    submitted_at: float
    ended_at: float | None = None
    retries_used: int = 0
    quick_evictions: int = 0
    cancel_reason: str | None = None
    held: Held | None = None
    traceparent: str
    # The jobs in `after` that have yet to succeed.
    waiting_for: tuple[str, ...] = ()
    # The ids of the latest submissions that repeated its key. Each names this job too.
    repeats: tuple[str, ...] = ()
    files: JobFiles | None = None
    # Saved by a node that runs version 0.1. The job's first snapshot replaces it.
    checkpoint: Checkpoint | None = None
    # One for each of `notify`, once any has been tried.
    notices: tuple[JobNotice, ...] = ()

    @property
    def owed_notices(self) -> list[int]:
        """The indices in `notify` of the messages that are due."""
        if not (self.notify and self.finished) or self.state == "rejected":
            return []
        return [
            it for it in range(len(self.notify)) if not self.notices or self.notices[it].state == "pending"
        ]

    @property
    def snapshot(self) -> Snapshot | None:
        """The newest snapshot of its kept folders."""
        return self.files.snapshots[0] if self.files and self.files.snapshots else None

    @property
    def resumes_from(self) -> tuple[str, ...]:
        """For an unfinished retry of an array: the arrays whose snapshots its tasks take over."""
        earlier = self.files.retry_of if self.files and not self.finished else ()
        return tuple(job_id for job_id, fresh in earlier if not fresh)

    @property
    def unsaved(self) -> str | None:
        """Why its latest files are not being saved, or were not."""
        return self.files.unsaved if self.files else None

    @property
    def array_id(self) -> str | None:
        """The id of the array, if this job is one of its tasks."""
        return self.id.partition("_")[0] if "_" in self.id else None

    @property
    def order(self) -> tuple[int, int]:
        """The key that sorts jobs by age. An array comes after its tasks."""
        number, _, index = self.id.partition("_")
        return int(number), int(index) if index else 2**62

    @property
    def finished(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def open_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].status == "running" else None

    @property
    def open_parts(self) -> dict[str, Part]:
        """The leases of the open attempt that have not ended, by id."""
        attempt = self.open_attempt
        return {it.lease_id: it for it in attempt.leases if it.outcome is None} if attempt else {}

    @property
    def exit_status(self) -> int:
        """The code that `sublet run` and `sublet wait` exit with."""
        if self.state in ("succeeded", "failed") and self.exit_code is not None:
            return self.exit_code
        return {"expired": 124, "cancelled": 130}.get(self.state, 125)


class LogChunk(Versioned, frozen=True):
    """A piece of an attempt's output. `index` counts from 0. The stream `sublet` holds Sublet's own lines."""

    attempt: int
    index: int
    stream: OutputStream
    data: bytes
    # The node where it was printed. It is filled in for readers, from the subject.
    node: str = ""

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")
