"""From a choice of GPUs to an attempt, and from each of its leases to the grant that its node is sent."""

from collections.abc import Iterator

from msgspec.structs import replace

from sublet.contracts.base import Now
from sublet.contracts.jobs import Attempt, Job, Part
from sublet.contracts.leases import ExecutorStatus, Grant, Launch
from sublet_scheduler.jobs import lifecycle, multi_node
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
    """A grant sent again still names the executor it was made for, so that no other starts it."""
    attempt = job.attempts[-1]
    launch = Launch(
        job_id=job.id,
        attempt=attempt.number,
        user=job.user,
        command=job.command,
        cwd=job.cwd,
        env=job.env,
        pin=job.pin,
        cpus=job.cpus,
        memory_bytes=job.memory_bytes,
        ranks=multi_node.ranks_of(job.layout, attempt, part) if job.layout else None,
        checkpoint=job.checkpoint,
        shared_checkpoints=shared_checkpoints,
        # With the time in it, a job of another cluster that has the same id has another key.
        checkpoint_key=f"{job.id}-{int(job.submitted_at * 1000):x}",
        first_lease_id=attempt.lease_id,
    )
    return Grant(
        epoch,
        lease_id=part.lease_id,
        gpus=part.gpu_uuids,
        launch=launch,
        start_id=part.executor_start_id,
        node_clock=status.node_clock,
        duration_seconds=status.max_lease_ttl_seconds,
        time_limit_seconds=job.ttl_seconds,
    )
