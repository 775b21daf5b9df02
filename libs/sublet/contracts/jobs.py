"""What a user asks for, and what became of it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sublet.contracts.base import FORMAT_VERSION, Versioned
from sublet.contracts.checkpoints import Checkpoint
from sublet.contracts.layouts import Layout
from sublet.contracts.leases import EndReason, LeaseEnded, LeaseStatus, OwnerSignal, Pin

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled", "expired", "rejected"]
OutputStream = Literal["stdout", "stderr", "sublet"]

MAX_SUBMISSION_BYTES = 128 * 1024
# For one that has lines.
MAX_SWEEP_BYTES = 512 * 1024

# The node sets these for each attempt.
GUEST_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "SUBLET_JOB_ID",
    "SUBLET_ATTEMPT",
    "SUBLET_CHECKPOINT_DIR",
    "SUBLET_GUEST_OF",
    "TRACEPARENT",
)

# Clients add these, so that `python` means on the node what it meant in the caller's shell.
CARRIED_VARIABLES = ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYENV_VERSION")

_Label = Annotated[str, Meta(max_length=200)]


class Submission(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The body of `job.submit`. Who submitted it comes from the credential: `owner` is only a label."""

    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    name: _Label | None = None
    owner: _Label | None = None
    gpus: Annotated[int, Meta(ge=1, le=1024)] = 1
    gpu_memory_bytes: Annotated[int, Meta(ge=0, le=2**60)] | None = None
    gpu_model: _Label | None = None
    # The time limit of each attempt. Null or 0 is none.
    ttl_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    cwd: str | None = None
    env: dict[str, str] = {}
    retries: Annotated[int, Meta(ge=0, le=1000)] = 0
    requeue: bool = True
    pin: Pin | None = None
    # Caps on the host's cores and memory. Null takes the node's default.
    cpus: Annotated[float, Meta(ge=0.01, le=10**6)] | None = None
    memory_bytes: Annotated[int, Meta(ge=2**24, le=2**60)] | None = None
    # Tasks like "1-500%20". Each may have a line: given as they are, or joined by newlines and packed with zlib.
    array: Annotated[str, Meta(max_length=2**16)] | None = None
    each_line: tuple[str, ...] | None = None
    packed_lines: bytes | None = None
    # When more tasks than this have failed, the rest are cancelled.
    max_fails: Annotated[int, Meta(ge=0, le=10**9)] | None = None
    after: Annotated[tuple[_Label, ...], Meta(max_length=1000)] = ()
    # Among the user's own jobs, the higher goes first.
    priority: Annotated[int, Meta(ge=-(10**9), le=10**9)] = 0
    # A second submission of the user's with this key is the first one's job.
    key: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    # In any of the spellings in docs/layouts.md.
    layout: dict[str, int | float | str | bool | None] | None = None
    v: Annotated[int, Meta(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION

    def __post_init__(self) -> None:
        if any("\0" in text for text in (*self.command, *self.env, *self.env.values(), self.cwd or "")):
            raise ValueError("`command`, `cwd` and `env` cannot hold a NUL character")
        if self.command and not self.command[0]:
            raise ValueError("the first word of `command` is empty; it must name a program")
        if self.cwd is not None and not self.cwd.startswith("/"):
            raise ValueError("`cwd` must be an absolute path")
        for name in self.env:
            if not name or "=" in name:
                raise ValueError(f"{name!r} in `env` is not a variable's name")
            if name in GUEST_VARIABLES:
                raise ValueError(f"{name} is set by Sublet for each attempt; leave it out of `env`")


class Retry(Struct, frozen=True, forbid_unknown_fields=True):
    """Also a body of `job.submit`: a new job like one that has finished."""

    retry: _Label
    # Of an array, only the tasks that did not succeed.
    failed: bool = False
    v: Annotated[int, Meta(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION


class Array(Struct, frozen=True, kw_only=True):
    """An array's progress. A task gets a record of its own, with the id ARRAY_INDEX, when its turn comes."""

    indices: str
    size: int
    limit: int | None = None
    max_fails: int | None = None
    has_lines: bool = False
    # Its tasks, by state. An expired one counts as failed.
    queued: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    # How many of the indices have had their turn, those after them that have a record even so, and
    # how many records are unfinished.
    reached: int = 0
    early: tuple[int, ...] = ()
    active: int = 0
    # Why no more tasks will start.
    stopped: str | None = None

    @property
    def unrecorded(self) -> int:
        return self.size - self.reached - len(self.early)

    @property
    def tally(self) -> str:
        counts = {
            name: getattr(self, name) for name in ("running", "queued", "succeeded", "failed", "cancelled")
        }
        return ", ".join(f"{count} {name}" for name, count in counts.items() if count)


class Part(Struct, frozen=True, kw_only=True):
    """An attempt's lease on one node."""

    node: str
    lease_id: str
    gpus: tuple[int, ...]
    gpu_uuids: tuple[str, ...]
    executor_start_id: str
    ranks: tuple[int, ...] = ()
    cores: int = 0
    outcome: LeaseEnded | None = None


class Attempt(Struct, frozen=True, kw_only=True):
    """One try at running a job. Times are Unix seconds."""

    number: int
    lease_id: str
    node: str
    gpus: tuple[int, ...]
    gpu_uuids: tuple[str, ...]
    simulated: bool = False
    status: LeaseStatus | Literal["lost"] = "running"
    reason: EndReason | None = None
    detail: str = ""
    exit_code: int | None = None
    granted_at: float
    started_at: float | None = None
    ended_at: float | None = None
    owner_signal: OwnerSignal | None = None
    handback_seconds: float | None = None
    # How many chunks of output it wrote, if its node lived to say.
    output_chunks: int | None = None
    executor_start_id: str
    # For a job with a layout: every node, with the one named above first; and what the layout came to there.
    parts: tuple[Part, ...] = ()
    gpu_ranks: int = 0
    gpus_per_rank: int = 0

    @property
    def leases(self) -> tuple[Part, ...]:
        return self.parts or (
            Part(
                node=self.node,
                lease_id=self.lease_id,
                gpus=self.gpus,
                gpu_uuids=self.gpu_uuids,
                executor_start_id=self.executor_start_id,
            ),
        )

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


class Job(Versioned, frozen=True, kw_only=True):
    """A job, as stored in the journal. Users get it with the values in `env` hidden."""

    id: str
    user: str
    state: JobState
    reason: str = ""
    exit_code: int | None = None
    attempts: tuple[Attempt, ...] = ()
    # As submitted.
    command: tuple[str, ...] = ()
    name: str | None = None
    owner: str | None = None
    gpus: int = 1
    gpu_memory_bytes: int | None = None
    gpu_model: str | None = None
    ttl_seconds: float | None = None
    cwd: str | None = None
    env: dict[str, str] = {}
    retries: int = 0
    requeue: bool = True
    pin: Pin | None = None
    cpus: float | None = None
    memory_bytes: int | None = None
    priority: int = 0
    key: str | None = None
    after: tuple[str, ...] = ()
    layout: Layout | None = None
    array: Array | None = None
    # An array's packed lines. Users do not get them back, and the journal does not repeat them.
    lines: bytes | None = None
    # Progress.
    submitted_at: float
    ended_at: float | None = None
    retries_used: int = 0
    quick_evictions: int = 0
    cancel_reason: str | None = None
    traceparent: str
    # Those of `after` that have yet to succeed.
    waiting_for: tuple[str, ...] = ()
    # The ids of the latest submissions that repeated its key. Each names this job too.
    repeats: tuple[str, ...] = ()
    checkpoint: Checkpoint | None = None

    @property
    def array_id(self) -> str | None:
        """Of the array that this is a task of."""
        return self.id.partition("_")[0] if "_" in self.id else None

    @property
    def order(self) -> tuple[int, int]:
        """By age. An array comes after its tasks."""
        number, _, index = self.id.partition("_")
        return int(number), int(index) if index else 2**62

    @property
    def finished(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def open_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].status == "running" else None

    @property
    def exit_status(self) -> int:
        """What `sublet run` and `sublet wait` exit with."""
        if self.state in ("succeeded", "failed") and self.exit_code is not None:
            return self.exit_code
        return {"expired": 124, "cancelled": 130}.get(self.state, 125)


class LogChunk(Versioned, frozen=True):
    """A piece of an attempt's output. `index` counts from 0. The stream `sublet` holds Sublet's own lines."""

    attempt: int
    index: int
    stream: OutputStream
    data: bytes
    # Where it was printed. Set for readers, from the subject.
    node: str = ""

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")
