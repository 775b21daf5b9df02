"""Users' requests to the scheduler, sent to `api.<type>`. The job id `last` means the caller's newest job."""

from typing import Annotated, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from sublet.contracts.accounting import Transition, Use
from sublet.contracts.base import Message
from sublet.contracts.gpus import Gpu, NeedlessEviction
from sublet.contracts.health import Pulse
from sublet.contracts.health_api import NodeHealth, PulseProgress, SensorRequest
from sublet.contracts.jobs import Job, JobState, LogChunk
from sublet.contracts.leases import Drain
from sublet.contracts.rpc import Request

_Cursor = Annotated[int, Meta(ge=0, lt=2**62)]
_Reason = Annotated[str, Meta(max_length=200)]
_Word = Annotated[str, Meta(min_length=1, max_length=200)]
# Where a search has got to.
Place = tuple[_Cursor, Annotated[int, Meta(ge=0, le=2**62)]]

MOST_NAMED = 10_000


class Jobs(Message, frozen=True):
    jobs: tuple[Job, ...]
    more: bool = False


class GetJob(Request[Jobs], frozen=True):
    job_id: str


class ListJobs(Request[Jobs], frozen=True):
    """List jobs, newest first."""

    states: tuple[JobState, ...] = ()
    before: int | None = None
    limit: Annotated[int, Meta(ge=1)] | None = None
    only_mine: bool = False
    # List the tasks of this array that have had their turn instead. `before` is then an index.
    array_id: str | None = None

    def next_page(self, page: Jobs) -> Self | None:
        left = None if self.limit is None else self.limit - len(page.jobs)
        if not page.more or left == 0:
            return None
        number, index = page.jobs[-1].order
        return replace(self, before=number if self.array_id is None else index, limit=left)


# A scheduler that skipped a field of these would reach too far, so they refuse any that they do not know.
class JobFilter(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a job must be. All that is given must hold."""

    # The whole name, in which `*` stands for any text.
    name: _Word | None = None
    states: Annotated[tuple[JobState, ...], Meta(max_length=20)] = ()
    user: _Word | None = None
    # Where it runs, or where it ended. An array is on no node, and its tasks are taken one by one.
    node: _Word | None = None
    # When it was submitted, in Unix seconds.
    since: float | None = None
    before: float | None = None


class Found(Message, frozen=True):
    """A page may be empty, and still not be the last."""

    jobs: tuple[Job, ...]
    # Null on the last page.
    cursor: Place | None = None


class FindJobs(Request[Found], frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """List the jobs that pass a filter, newest first."""

    filter: JobFilter
    limit: Annotated[int, Meta(ge=1)] | None = None
    only_mine: bool = False
    # Look among this array's tasks that have had their turn.
    array_id: str | None = None
    # Look among these, in this order. Unknown ones are left out.
    job_ids: Annotated[tuple[str, ...], Meta(max_length=500)] | None = None
    cursor: Place | None = None

    def next_page(self, page: Found) -> Self | None:
        left = None if self.limit is None else self.limit - len(page.jobs)
        return replace(self, cursor=page.cursor, limit=left) if page.cursor and left != 0 else None


class Changed(Message, frozen=True):
    job_ids: tuple[str, ...]
    # For each array that was changed only in part: how many of its tasks were, before their turn.
    waiting_tasks: dict[str, int] = {}
    # Why some jobs were left as they were. Only the first few are given.
    refusals: tuple[str, ...] = ()
    # Null on the last page.
    cursor: int | None = None

    @property
    def touched(self) -> list[str]:
        return [*self.job_ids, *self.waiting_tasks]


class ChangeJobs(Request[Changed], frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Change the unfinished jobs that are named and pass the filter. If any id is unknown, nothing is changed.

    With no ids, the filter picks among the caller's jobs, or among those of the user that it names.
    """

    action: Literal["cancel", "hold", "release", "update"]
    job_ids: Annotated[tuple[str, ...], Meta(max_length=MOST_NAMED)] = ()
    filter: JobFilter | None = None
    reason: _Reason = ""
    # For an update. A time limit of 0 is none.
    priority: Annotated[int, Meta(ge=-(10**9), le=10**9)] | None = None
    ttl_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    cursor: _Cursor | None = None

    def next_page(self, page: Changed) -> Self | None:
        return None if page.cursor is None else replace(self, cursor=page.cursor)


class Cancelled(Message, frozen=True):
    """The jobs that had not finished already."""

    job_ids: tuple[str, ...]
    # As in `Changed`.
    waiting_tasks: dict[str, int] = {}


class CancelJobs(Request[Cancelled], frozen=True):
    """Cancel jobs. If any id is unknown, nothing is cancelled."""

    job_ids: tuple[str, ...]
    reason: _Reason = ""


class Discarded(Message, frozen=True):
    """The jobs that had files, and the size of their newest snapshots."""

    jobs: int
    size_bytes: int


class DiscardFiles(Request[Discarded], frozen=True):
    """Remove the stored files of finished jobs, and of the finished tasks of arrays."""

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


class ExplainJob(Request[Explanation], frozen=True):
    job_id: str


class LogPage(Message, frozen=True):
    chunks: tuple[LogChunk, ...]
    cursor: int
    more: bool


class ReadLog(Request[LogPage], frozen=True):
    job_id: str
    attempt: int
    cursor: _Cursor = 0


class Gpus(Message, frozen=True):
    gpus: tuple[Gpu, ...]
    more: bool = False


class ListGpus(Request[Gpus], frozen=True):
    """List GPUs, in order of node."""

    after_node: str = ""

    def next_page(self, page: Gpus) -> Self | None:
        return replace(self, after_node=page.gpus[-1].node) if page.more else None


class Service(Struct, frozen=True, kw_only=True):
    name: str
    pid: int | None
    running: bool
    node: str | None = None
    restarts: int | None = None
    metrics_url: str | None = None
    log: str | None = None
    # Sublet's version, or for the broker that of nats-server. Null if the service has not said.
    version: str | None = None


class Status(Message, frozen=True):
    services: tuple[Service, ...]


class GetStatus(Request[Status], frozen=True): ...


class Drains(Message, frozen=True):
    node: str
    drains: tuple[Drain, ...]


class DrainGpus(Request[Drains], frozen=True):
    """Take GPUs out of lending; with no `gpus`, the whole node. For admins."""

    node: str
    gpus: Annotated[tuple[int, ...], Meta(max_length=64)] = ()
    reason: _Reason = ""
    detach: bool = False
    undo: bool = False


class ForgetNode(Request[Drains], frozen=True):
    """Forget a node. Its running attempts are lost. For admins."""

    node: str


class AskSensor(Request[NodeHealth | PulseProgress], frozen=True):
    """Pass a request on to a node's sensor, and its reply back. For admins."""

    node: str
    request: SensorRequest


class Pulses(Message, frozen=True):
    pulses: tuple[Pulse, ...]
    cursor: int
    more: bool


class ListPulses(Request[Pulses], frozen=True):
    """List past pulses, oldest first."""

    node: Annotated[str, Meta(max_length=64)] = ""
    within_seconds: Annotated[float, Meta(ge=0, le=1e9)] = 1e9
    cursor: _Cursor = 0

    def next_page(self, page: Pulses) -> Self | None:
        return replace(self, cursor=page.cursor) if page.more else None


class Transitions(Message, frozen=True):
    transitions: tuple[Transition, ...]
    cursor: int
    more: bool


class ListTransitions(Request[Transitions], frozen=True):
    """List the idle and busy events that are kept, oldest first."""

    cursor: _Cursor = 0

    def next_page(self, page: Transitions) -> Self | None:
        return replace(self, cursor=page.cursor) if page.more else None


class NeedlessEvictions(Message, frozen=True):
    evictions: tuple[NeedlessEviction, ...]
    cursor: int
    more: bool


class ListNeedlessEvictions(Request[NeedlessEvictions], frozen=True):
    """List the times that the CUDA hold evicted guests for a program that then used no GPU, oldest first."""

    since: float = 0
    cursor: _Cursor = 0

    def next_page(self, page: NeedlessEvictions) -> Self | None:
        return replace(self, cursor=page.cursor) if page.more else None


class Uses(Message, frozen=True):
    uses: tuple[Use, ...]
    # Null on the last page.
    cursor: tuple[int, int] | None = None
    # Attempts that ended before this may have been dropped from history.
    kept_since: float = 0


class ListUses(Request[Uses], frozen=True):
    """List the attempts that ran at or after this Unix time, newest job first."""

    since: float
    cursor: tuple[int, int] | None = None

    def next_page(self, page: Uses) -> Self | None:
        return replace(self, cursor=page.cursor) if page.cursor else None


class Caller(Message, frozen=True):
    user: str
    admin: bool


class GetCaller(Request[Caller], frozen=True): ...
