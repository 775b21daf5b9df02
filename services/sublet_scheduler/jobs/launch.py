"""The `Launch` that a node is sent for a job, and the features that it takes to understand it."""

from sublet.contracts import features
from sublet.contracts.job_spec import RunSpec, spec_values
from sublet.contracts.jobs import Attempt, Job, Part
from sublet.contracts.leases import Launch
from sublet_scheduler.jobs import multi_node

# These stand in for an attempt while the job has not been placed.
_NOWHERE = Part(node="", lease_id="lease", gpus=(), gpu_uuids=(), executor_start_id="", ranks=(0,))
_TRIAL = Attempt(
    number=1,
    lease_id="lease",
    node="",
    gpus=(),
    gpu_uuids=(),
    granted_at=0,
    executor_start_id="",
    parts=(_NOWHERE,),
)


def launch_of(job: Job, attempt: Attempt, part: Part, shared_checkpoints: str | None) -> Launch:
    return Launch(
        **spec_values(job, RunSpec),
        job_id=job.id,
        attempt=attempt.number,
        user=job.user,
        ranks=multi_node.ranks_of(job.layout, attempt, part) if job.layout else None,
        checkpoint=job.checkpoint,
        shared_checkpoints=shared_checkpoints,
        # With the time in it, a job of another cluster that has the same id has another key.
        checkpoint_key=f"{job.id}-{int(job.submitted_at * 1000):x}",
        first_lease_id=attempt.lease_id,
    )


def features_of(job: Job) -> tuple[str, ...]:
    return features.used_by(launch_of(job, _TRIAL, _NOWHERE, None))
