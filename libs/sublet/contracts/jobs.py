"""What a user asks for, and what became of it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sublet.contracts.base import FORMAT_VERSION, Versioned
from sublet.contracts.leases import EndReason, LeaseStatus, OwnerSignal, Pin

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled", "expired", "rejected"]
OutputStream = Literal["stdout", "stderr", "sublet"]

MAX_SUBMISSION_BYTES = 128 * 1024

# The node sets these for each attempt.
GUEST_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "SUBLET_JOB_ID",
    "SUBLET_ATTEMPT",
    "SUBLET_GUEST_OF",
    "TRACEPARENT",
)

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

    @property
    def place(self) -> str:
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
    # Progress.
    submitted_at: float
    ended_at: float | None = None
    retries_used: int = 0
    quick_evictions: int = 0
    cancel_reason: str | None = None
    traceparent: str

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

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")
