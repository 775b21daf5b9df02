"""Making an attempt from a choice of GPUs, and a grant from each of its leases."""

from collections.abc import Iterator

from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.jobs import Attempt, Job, Part
from sublet.contracts.leases import ExecutorStatus, Grant
from sublet_scheduler.jobs import lifecycle
from sublet_scheduler.jobs.launch import launch_of
from sublet_scheduler.placement.choose import Choice


def new_attempt(job: Job, choice: Choice, epoch: int, serials: Iterator[int], now: Now) -> Attempt:
    parts = []
    for node, gpus, share in choice.picks:
        part = Part(
            node=node.name,
            lease_id=f"lease_{job.id}_{epoch:x}_{next(serials)}",
            gpus=tuple(it.index for it in gpus),
            gpu_uuids=tuple(it.uuid for it in gpus),
            executor_start_id=node.status.start_id if node.status else "",
        )
        parts.append(replace(part, ranks=share.ranks, cores=share.cores) if share else part)
    first, counts = parts[0], choice.counts
    attempt = Attempt(
        number=lifecycle.next_attempt_number(job),
        lease_id=first.lease_id,
        node=first.node,
        gpus=first.gpus,
        gpu_uuids=first.gpu_uuids,
        simulated=choice.picks[0].gpus[0].simulated,
        granted_at=now.wall,
        executor_start_id=first.executor_start_id,
    )
    if counts is None:
        return attempt
    return replace(
        attempt, parts=tuple(parts), gpu_ranks=counts.gpu_ranks, gpus_per_rank=counts.gpus_per_rank
    )


def job_of(lease_id: str) -> str:
    return lease_id.removeprefix("lease_").rsplit("_", 2)[0]


def grant(job: Job, part: Part, status: ExecutorStatus, epoch: int, shared_checkpoints: str | None) -> Grant:
    """The grant for one lease. Sent again, it still names the executor it was made for, so no other starts it."""
    return Grant(
        epoch,
        lease_id=part.lease_id,
        gpus=part.gpu_uuids,
        launch=launch_of(job, job.attempts[-1], part, shared_checkpoints),
        start_id=part.executor_start_id,
        node_clock=status.node_clock,
        duration_seconds=status.max_lease_ttl_seconds,
        time_limit_seconds=job.ttl_seconds,
    )
