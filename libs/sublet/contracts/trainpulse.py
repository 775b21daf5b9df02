"""The bodies of TrainPulse's routes, which the node's API and the gateway serve."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from sublet.contracts.gpus import Gpu
from sublet.contracts.jobs import Job, Submission
from sublet.contracts.leases import LeaseStatus

_Time = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]


class Candidate(Struct, frozen=True):
    gpu_index: int
    # Null where it could not be read.
    utilization: int | None
    idle_seconds: float
    harvestable: bool
    uuid: str
    state: str
    reason: str
    simulated: bool


def candidates(gpus: Iterable[Gpu]) -> list[Candidate]:
    return [
        Candidate(
            it.index,
            it.utilization_pct,
            it.idle_seconds or 0,
            it.state == "harvestable",
            it.uuid,
            it.state,
            it.reason,
            it.simulated,
        )
        for it in sorted(gpus, key=lambda gpu: gpu.index)
    ]


class Candidates(Struct, frozen=True):
    enabled: bool
    candidates: list[Candidate]


class LeaseRequest(Struct, frozen=True):
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    gpu_index: Annotated[int, Meta(ge=0, lt=1024)] | None = None
    owner: Annotated[str, Meta(max_length=200)] | None = None
    ttl_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None

    def __post_init__(self) -> None:
        Submission(command=self.command)  # this checks the command as a job's is checked


class Lease(Struct, frozen=True, kw_only=True):
    id: str
    gpu_index: int
    owner: str
    status: LeaseStatus
    claimed_at: _Time
    expires_at: _Time
    reason: str | None
    detail: str
    exit_code: int | None
    # The end of what it printed.
    output: str


class Leases(Struct, frozen=True):
    leases: list[Lease]


class ReleaseRequest(Struct, frozen=True):
    id: Annotated[str, Meta(max_length=200)]


class Accepted(Struct, frozen=True):
    status: str = "accepted"


class Series(Struct, frozen=True):
    metric: str
    value: float
    type: str
    tags: dict[str, str]


class Metrics(Struct, frozen=True):
    series: list[Series]


class PoolNode(Struct, frozen=True):
    name: str
    reachable: bool
    candidates: list[Candidate]


class Pool(Struct, frozen=True):
    nodes: list[PoolNode]


class JobList(Struct, frozen=True):
    jobs: list[Job]


class CancelRequest(Struct, frozen=True):
    id: Annotated[str, Meta(max_length=200)] | Annotated[int, Meta(ge=0, lt=2**62)]
    reason: Annotated[str, Meta(max_length=200)] = ""
