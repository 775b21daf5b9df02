"""Users' requests to the scheduler, sent to `api.<type>`. The reply is the type named, or a `Failure`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sublet.contracts.accounting import Transition, Use
from sublet.contracts.base import Message
from sublet.contracts.gpus import Gpu
from sublet.contracts.health import Pulse
from sublet.contracts.health_api import NodeHealth, PulseProgress, SensorRequest
from sublet.contracts.jobs import Job, JobState, LogChunk
from sublet.contracts.leases import Drain


class Failure(Message, frozen=True):
    code: Literal["not_found", "bad_request", "unavailable", "forbidden", "too_fast"]
    error: str


class GetJob(Message, frozen=True):
    """Replies with `Jobs`. Here and below, the id `last` is the caller's newest job."""

    job_id: str


class ListJobs(Message, frozen=True):
    """Replies with `Jobs`, newest first."""

    states: tuple[JobState, ...] = ()
    before: int | None = None
    limit: Annotated[int, Meta(ge=1)] | None = None
    only_mine: bool = False
    # Instead, the tasks of this array that have had their turn. `before` is then an index.
    array_id: str | None = None


class CancelJobs(Message, frozen=True):
    """Replies with `Cancelled`. If any id is unknown, nothing is cancelled."""

    job_ids: tuple[str, ...]
    reason: Annotated[str, Meta(max_length=200)] = ""


class ExplainJob(Message, frozen=True):
    """Replies with `Explanation`."""

    job_id: str


class ReadLog(Message, frozen=True):
    """Replies with `LogPage`."""

    job_id: str
    attempt: int
    cursor: Annotated[int, Meta(ge=0, lt=2**62)] = 0


class ListGpus(Message, frozen=True):
    """Replies with `Gpus`, in order of node."""

    after_node: str = ""


class GetStatus(Message, frozen=True):
    """Replies with `Status`."""


class DrainGpus(Message, frozen=True):
    """For admins. With no `gpus`, the whole node. Replies with `Drains`."""

    node: str
    gpus: Annotated[tuple[int, ...], Meta(max_length=64)] = ()
    reason: Annotated[str, Meta(max_length=200)] = ""
    detach: bool = False
    undo: bool = False


class ForgetNode(Message, frozen=True):
    """For admins. Its running attempts are lost. Replies with `Drains`."""

    node: str


class AskSensor(Message, frozen=True):
    """For admins. Replies as the node's sensor does."""

    node: str
    request: SensorRequest


class ListPulses(Message, frozen=True):
    """Replies with `Pulses`, oldest first."""

    node: Annotated[str, Meta(max_length=64)] = ""
    within_seconds: Annotated[float, Meta(ge=0, le=1e9)] = 1e9
    cursor: Annotated[int, Meta(ge=0, lt=2**62)] = 0


class ListTransitions(Message, frozen=True):
    """Replies with `Transitions`: the idle and busy events that are kept, oldest first."""

    cursor: Annotated[int, Meta(ge=0, lt=2**62)] = 0


class ListUses(Message, frozen=True):
    """Replies with `Uses`: the attempts that ran at or after this Unix time, newest job first."""

    since: float
    cursor: tuple[int, int] | None = None


class GetCaller(Message, frozen=True):
    """Replies with `Caller`."""


class Caller(Message, frozen=True):
    user: str
    admin: bool


class Uses(Message, frozen=True):
    uses: tuple[Use, ...]
    # Null on the last page.
    cursor: tuple[int, int] | None = None
    # Attempts that ended before this may have been dropped from history.
    kept_since: float = 0


class Transitions(Message, frozen=True):
    transitions: tuple[Transition, ...]
    cursor: int
    more: bool


class Pulses(Message, frozen=True):
    pulses: tuple[Pulse, ...]
    cursor: int
    more: bool


class Drains(Message, frozen=True):
    node: str
    drains: tuple[Drain, ...]


class Jobs(Message, frozen=True):
    jobs: tuple[Job, ...]
    more: bool = False


class Cancelled(Message, frozen=True):
    """The jobs that had not finished already."""

    job_ids: tuple[str, ...]


class GpuVerdict(Struct, frozen=True):
    node: str
    index: int
    # Why this GPU cannot take the job now. Null if it can.
    obstacle: str | None


class Explanation(Message, frozen=True):
    id: str
    state: JobState
    reason: str
    jobs_ahead: int = 0
    # The GPUs that come closest to taking the job.
    gpus: tuple[GpuVerdict, ...] = ()


class LogPage(Message, frozen=True):
    chunks: tuple[LogChunk, ...]
    cursor: int
    more: bool


class Gpus(Message, frozen=True):
    gpus: tuple[Gpu, ...]
    more: bool = False


class Service(Struct, frozen=True, kw_only=True):
    name: str
    pid: int | None
    running: bool
    node: str | None = None
    restarts: int | None = None
    metrics_url: str | None = None
    log: str | None = None


class Status(Message, frozen=True):
    services: tuple[Service, ...]


JobRequest = GetJob | ListJobs | CancelJobs | ExplainJob | ReadLog
Request = (
    JobRequest
    | ListGpus
    | GetStatus
    | DrainGpus
    | ForgetNode
    | AskSensor
    | ListPulses
    | ListTransitions
    | ListUses
    | GetCaller
)
Reply = (
    Failure
    | Jobs
    | Cancelled
    | Explanation
    | LogPage
    | Gpus
    | Status
    | Drains
    | NodeHealth
    | PulseProgress
    | Pulses
    | Transitions
    | Uses
    | Caller
)
