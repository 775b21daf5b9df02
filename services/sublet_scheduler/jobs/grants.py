"""The grant that a node is sent for one lease of a job, and the features that it takes to understand it."""

from sublet.contracts import features
from sublet.contracts.job_spec import RunSpec, spec_values
from sublet.contracts.jobs import Attempt, Job, Part
from sublet.contracts.leases import ExecutorStatus, Grant, Launch
from sublet.contracts.relay import TICKET_VARIABLE
from sublet_scheduler.jobs import multi_node, snapshots

# These stand in for an attempt while the job has not been placed.
_NOWHERE = Part(node="", lease_id="lease", gpus=(), gpu_uuids=(), executor_start_id="", ranks=(0,))
_TRIAL = Attempt(number=1, granted_at=0, parts=(_NOWHERE,), **_NOWHERE.location)


def lease_id_for(job: Job, epoch: int, serial: int) -> str:
    return f"lease_{job.id}_{epoch:x}_{serial}"


def job_id_in(lease_id: str) -> str:
    return lease_id.removeprefix("lease_").rsplit("_", 2)[0]


def grant(job: Job, part: Part, status: ExecutorStatus, epoch: int, shared_checkpoints: str | None) -> Grant:
    """The grant for one lease. Sent again, it still names the executor it was made for, so no other starts it."""
    return Grant(
        epoch,
        lease_id=part.lease_id,
        gpus=part.gpu_uuids,
        launch=_launch(job, job.attempts[-1], part, shared_checkpoints),
        start_id=part.executor_start_id,
        node_clock=status.node_clock,
        duration_seconds=status.max_lease_ttl_seconds,
        time_limit_seconds=job.ttl_seconds,
    )


def features_of(job: Job) -> tuple[str, ...]:
    return features.used_by(_launch(job, _TRIAL, _NOWHERE, None))


def _launch(job: Job, attempt: Attempt, part: Part, shared_checkpoints: str | None) -> Launch:
    return Launch(
        **spec_values(job, RunSpec),
        job_id=job.id,
        attempt=attempt.number,
        user=job.user,
        ranks=multi_node.ranks_of(job.layout, attempt, part) if job.layout else None,
        resume=snapshots.resume_of(job),
        checkpoint=job.checkpoint,
        shared_checkpoints=shared_checkpoints,
        checkpoint_key=snapshots.key_of(job),
        first_lease_id=attempt.lease_id,
        relay=TICKET_VARIABLE in job.env,
    )
